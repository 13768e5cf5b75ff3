"""docs/pre-training.md, run as it is written, on documents of random digits."""

import re
import shlex
from collections import Counter, defaultdict
from contextlib import chdir
from pathlib import Path
from random import Random
from shutil import copytree

import pytest
from support import blocks, steps_of, write_jsonl
from support.chats import Reference, write_tokenizer
from support.commands import ask, call
from support.data_files import parquet

from planfeed.executor import Loader
from planfeed.tools import open_plan

pytestmark = pytest.mark.slow

PAGE = "docs/pre-training.md"
CONFIG, NEW_SOURCE, NEW_STAGES, FIM_SOURCE = blocks(PAGE, "yaml")
PLANNING, JOINING, SHRINKING = blocks(PAGE, "")
LOSS_BY_SOURCE, FIM_FUNCTION = blocks(PAGE, "python")
TOKENIZER = "bigcode/starcoder2-3b"  # A folder goes before a hub name.
MARKERS = {"<|im_start|>": "<fim_prefix>", "<tool_call>": "<fim_suffix>", "</tool_call>": "<fim_middle>"}
QUESTION = "QUESTION:HOW-MANY-APPLES?"
FIRST_CRAWL, SECOND_CRAWL = "web/2026-49", "web/2026-50"
MAIN, RAMP, ANNEAL, LONG = range(200), range(200, 250), range(250, 280), range(280, 290)


def make_records(seed, count, shortest, longest, **columns):
    """Every 50th record holds the test question."""
    random = Random(seed)
    records = []
    for number in range(count):
        length = random.randint(shortest, longest)
        text = QUESTION * (number % 50 == 0) + str(random.getrandbits(4 * length)).zfill(length)
        records.append({"text": text[:length], **{key: random.choice(each) for key, each in columns.items()}})
    return records


SCORES = [1.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0]
RECORDS = {
    FIRST_CRAWL: make_records(0, 5000, 30, 200, score=SCORES),
    SECOND_CRAWL: make_records(1, 2500, 30, 200, score=SCORES),
    "wiki": make_records(2, 4200, 30, 200, language=["en"] * 16 + ["fr"] * 4 + ["sw"]),
    "code": make_records(3, 3000, 30, 300),
    "books": make_records(4, 500, 1200, 2047),
}


def run_commands(text):
    for line in text.splitlines():
        program, *words = shlex.split(line)
        answer = call(*words)
        assert (program, answer.code) == ("planfeed", 0), (line, answer)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("pre-training")):
        Path(TOKENIZER).parent.mkdir()
        spec = Path(write_tokenizer("qwen", TOKENIZER), "tokenizer.json")
        for old, new in MARKERS.items():
            spec.write_text(spec.read_text().replace(old, new))
        for name, records in RECORDS.items():
            Path("data", name).mkdir(parents=True)
            if name in ("code", "books"):
                write_jsonl(f"data/{name}/0.jsonl", records)
            else:
                parquet(f"data/{name}/0.parquet", records)
        write_jsonl("test-set.jsonl", [{"question": QUESTION}])
        Path("run.yaml").write_text(CONFIG)
        run_commands(PLANNING)
        return Path.cwd()


@pytest.fixture
def run(planned):
    """A copy of the planned run, in the test's own folder."""
    copytree(planned, ".", dirs_exist_ok=True)


def slices_of(plan, steps):
    """Each slice of some steps, with its record's columns and its length."""
    found = open_plan(plan).slices(steps=steps).to_pylist()
    for each in found:
        records = RECORDS["wiki" if each["source"].startswith("wiki") else each["source"]]
        each |= records[each["record"]] | {"length": each["end"] - each["start"]}
    return found


def shares_of(slices):
    """The share of tokens of each source and group."""
    tokens = Counter()
    for each in slices:
        tokens.update(dict.fromkeys([each["source"], each["source"].split("/")[0]], each["length"]))
    return {name: count / sum(each["length"] for each in slices) for name, count in tokens.items()}


def size_of(records):
    """In characters, which are in proportion to tokens."""
    return sum(len(each["text"]) + 1 for each in records if QUESTION not in each["text"])


def texts_of(plan):
    decode = Reference(TOKENIZER).decode
    return [decode(ids) for step in steps_of(plan, rank=0, mesh={"dp": 1}) for row in step for ids in row]


def test_the_config_is_short_and_needs_no_python():
    assert len(CONFIG.splitlines()) < 40
    assert "preprocess" not in CONFIG


def test_shares_follow_the_weights_the_temperature_and_the_ramp(run):
    sizes = {
        name: size_of(each for each in RECORDS["wiki"] if each["language"] == name)
        for name in ("en", "fr", "sw")
    }
    roots = {f"wiki/{name}": size**0.5 for name, size in sizes.items()}
    expected = {name: 0.2 * root / sum(roots.values()) for name, root in roots.items()}
    expected |= {FIRST_CRAWL: 0.68, "web": 0.68, "wiki": 0.2, "code": 0.1, "books": 0.02}
    assert shares_of(slices_of("plan", MAIN)) == pytest.approx(expected, abs=0.001)

    code = [shares_of(slices_of("plan", RAMP[first : first + 10]))["code"] for first in range(0, 50, 10)]
    assert code == pytest.approx([0.13, 0.19, 0.25, 0.31, 0.37], abs=0.012)
    assert shares_of(slices_of("plan", ANNEAL))["code"] == pytest.approx(0.4, abs=0.005)


def test_scores_filter_upsample_and_anneal(run):
    pages = [each for each in slices_of("plan", MAIN) if each["source"] == FIRST_CRAWL]
    seen = Counter(each["score"] for each in pages)
    held = Counter(each["score"] for each in RECORDS[FIRST_CRAWL])
    times = {score: seen[score] / held[score] / (seen[3.0] / held[3.0]) for score in SCORES}
    assert times == pytest.approx({1.0: 0, 2.5: 0, 3.0: 1, 3.5: 1, 4.0: 2, 4.5: 2, 5.0: 2}, rel=0.1)

    for steps, lowest in (ANNEAL, 4.5), (LONG, 3.0):
        assert (
            min(each["score"] for each in slices_of("plan", steps) if each["source"] == FIRST_CRAWL) == lowest
        )


def test_no_test_question_is_trained_on(run):
    assert not any(QUESTION in text for text in texts_of("plan"))
    Path("run.yaml").write_text(CONFIG.replace("    exclude: [{from: hits.parquet}]\n", ""))
    run_commands("planfeed plan run.yaml -o contaminated")
    assert any(QUESTION in text for text in texts_of("contaminated"))


def test_books_that_were_not_begun_come_whole_and_ranks_are_balanced(run):
    begun = {each["record"] for each in slices_of("plan", range(LONG[0])) if each["source"] == "books"}
    slices = slices_of("plan", LONG)
    fresh = [each for each in slices if each["source"] == "books" and each["record"] not in begun]
    assert len(fresh) > 100
    encode = Reference(TOKENIZER).encode
    assert [each["length"] for each in fresh] == [len(encode(each["text"])) + 1 for each in fresh]

    costs = defaultdict(Counter)
    for each in slices:
        costs[each["step"]][each["rank"]] += 6 * 256 * each["length"] + each["length"] ** 2
    slowest = sum(max(ranks.values()) for ranks in costs.values())
    assert slowest / sum(ranks.total() / 8 for ranks in costs.values()) < 1.07


def test_a_crawl_joins_and_the_past_is_kept(run):
    config = CONFIG.replace("\nstages:", NEW_SOURCE + "\nstages:")
    config = re.sub(r"  - name: main\n(    .*\n)+", NEW_STAGES, config)
    Path("run.yaml").write_text(config)
    run_commands(JOINING)

    old, new = (steps_of(plan, rank=0, mesh={"dp": 1}) for plan in ("plan", "plan2"))
    assert old[:120] == new[:120]
    assert len(old) == len(new)
    Loader("plan2", rank=0).load_state_dict(Loader("plan", rank=0).state_dict(after=120))
    assert not any(QUESTION in text for text in texts_of("plan2"))

    first, second = (
        sum(size_of(each for each in RECORDS[name] if each["score"] >= lowest) for lowest in (3, 4))
        for name in (FIRST_CRAWL, SECOND_CRAWL)
    )
    shares = shares_of(slices_of("plan2", range(120, 200)))
    assert (shares["web"], shares[SECOND_CRAWL]) == pytest.approx(
        (0.68, 0.68 * second / (first + second)), abs=0.002
    )

    Path("run.yaml").write_text(config.replace("    since: more\n", ""))
    answer = call("plan", "run.yaml", "-o", "plan3", "--keep", "plan:120")
    assert (answer.code, "since" in answer.out + answer.err) == (1, True)


def test_loss_is_summed_by_source(run):
    import torch

    # The model is as sure of each token in any context, so the loss follows from the targets alone.
    logits = torch.randn(512, generator=torch.Generator().manual_seed(0))
    scope = {"rank": 3, "model": lambda ids, positions: logits.expand(*ids.shape, -1)}
    exec(LOSS_BY_SOURCE, scope)

    loss_of = (-logits.log_softmax(0)).numpy()
    reference = Reference(TOKENIZER)
    losses = defaultdict(list)
    for each in slices_of("plan", range(LONG.stop)):
        if each["rank"] == 3:
            ids = reference.encode(each["text"] + "<|im_end|>")
            losses[each["source"]] += loss_of[ids[each["start"] + 1 : each["end"]]].tolist()
    assert scope["loss_by_source"] == pytest.approx(
        {name: sum(of) / len(of) for name, of in losses.items()}, rel=1e-5
    )


def test_a_small_run_repeats_its_data_as_the_full_one_does(run):
    run_commands(SHRINKING)
    full, small = (
        {name: source["selection"] for name, source in ask("info", plan)["sources"].items()}
        for plan in ("plan", "small")
    )
    for name in FIRST_CRAWL, "wiki/en", "wiki/sw", "code":
        assert small[name]["records_after"] == pytest.approx(full[name]["records_after"] / 4, rel=0.25)
        assert small[name]["times_seen"] == pytest.approx(full[name]["times_seen"], rel=0.25)


def test_half_of_the_code_is_filled_in_the_middle(run):
    Path("fim.py").write_text(FIM_FUNCTION)
    Path("run.yaml").write_text(CONFIG.replace("  code: data/code/*.jsonl\n", FIM_SOURCE))
    run_commands("planfeed plan run.yaml -o fim")

    reference = Reference(TOKENIZER)
    (middle_marker,) = reference.encode("<fim_middle>")
    files = {each["text"] for each in RECORDS["code"] if QUESTION not in each["text"]}
    slices = [ids for step in steps_of("fim", rank=0, mesh={"dp": 1}) for row in step for ids in row]
    rearranged = [reference.decode(ids) for ids in slices if middle_marker in ids]
    for text in rearranged:
        parts = re.fullmatch(r"<fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)<\|im_end\|>", text)
        assert parts[1] + parts[3] + parts[2] in files
    of_code = sum(each["source"] == "code" for each in slices_of("fim", range(LONG.stop)))
    assert len(rearranged) / of_code == pytest.approx(0.5, abs=0.04)

    run_commands("planfeed plan run.yaml --set store=other --workers 1 -o again")
    assert open_plan("again").info()["fingerprint"] == open_plan("fim").info()["fingerprint"]
