"""Random runs with groups, `split_by` and `since`. Every token id is unique, so it tells its record."""

from collections import Counter
from random import Random

import pytest
from support import numbered, plan, write_jsonl

from planfeed.executor import Loader
from planfeed.planner import build_plan

SEQ_LEN = 16
BATCH = 4
STAGES = ["a", "b", "c"]


def random_run(random):
    """A config, each source's tokens, and the number of the stage in which each source joins."""
    config_sources = {}
    tokens_of = {}
    since = {}
    for number, name in enumerate(["web/0", "web/1/x", "web/1/y", "web/2", "code", "math"]):
        lengths = [random.randint(1, 40) for _ in range(random.randint(5, 60))]
        records = [
            {"tokens": tokens, "kind": random.choice("pqr"), "score": random.randrange(4)}
            for tokens in numbered(lengths, 5000 * number + 1)
        ]
        records[0] |= {"kind": "p", "score": 1}
        records[1] |= {"kind": "q", "score": 1}
        source = config_sources[name] = {
            "files": write_jsonl(f"{number}.jsonl", records),
            "where": "score > 0",
        }
        first_stage = random.randrange(3) if name in ("web/1/y", "web/2") else 0
        source["since"] = STAGES[first_stage]
        if name in ("code", "web/2"):
            source["split_by"] = "kind"
        for record in records:
            if record["score"]:
                member = f"{name}/{record['kind']}" if "split_by" in source else name
                tokens_of.setdefault(member, set()).update(record["tokens"])
                since[member] = first_stage
    config = {
        "seed": random.randrange(100),
        "sources": config_sources,
        "stages": [
            {"name": name, "steps": random.randint(2, 25), "mix": random_mix(random)} for name in STAGES
        ],
        "seq_len": SEQ_LEN,
        "global_batch_size": BATCH,
        "packing": random.choice(["best_fit", "concat", "none"]),
        "pack_window": random.choice([3, 1000]),
    }
    return config, tokens_of, since


def random_mix(random):
    def group(inner):
        weight = random.choice([1, 0.3, 7])
        how = random.choice([{}, {"temperature": random.choice([0.7, 2, 3.3])}, {"mix": inner}])
        return {"weight": weight, **how} if how else weight

    return {
        "web": group({"0": 1, "1": group({"x": 1})}),
        "code": group({"p": 3, "q": 1}),
        "math": random.choice([0, 1]),
    }


def expected_shares(mix, sizes, prefix=""):
    entries = {
        prefix + key: each if isinstance(each, dict) else {"weight": each} for key, each in mix.items()
    }
    total = sum(each["weight"] for each in entries.values())
    shares = {}
    for name, each in entries.items():
        if "mix" in each:
            parts = expected_shares(each["mix"], sizes, name + "/")
        else:
            exponent = 1 / each.get("temperature", 1)
            parts = {
                source: size**exponent
                for source, size in sizes.items()
                if f"{source}/".startswith(f"{name}/")
            }
        shares |= {
            source: each["weight"] / total * part / sum(parts.values()) for source, part in parts.items()
        }
    return shares


def rows_by_step(folder, ranks=1):
    """For each step, its rows as (source, tokens), in the order of the ranks."""
    steps = {}
    for rank in range(ranks):
        loader = Loader(folder, outputs=["input_ids", "source_id"], data_rank=rank, data_parallel_size=ranks)
        for batch in loader:
            for source, ids in zip(batch["source_id"], batch["input_ids"], strict=True):
                steps.setdefault(batch.step, []).append((loader.sources[source], ids[ids > 0].tolist()))
    return list(steps.values())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_groups_keep_the_promises(seed):
    random = Random(seed)
    config, tokens_of, since = random_run(random)
    manifest = plan(**config)
    steps = rows_by_step("plan")

    # No token comes again before all of its source's have come.
    seen = {source: set() for source in tokens_of}
    for step in steps:
        for source, tokens in step:
            assert tokens_of[source].issuperset(tokens)
            if seen[source] == tokens_of[source]:
                seen[source].clear()
            assert seen[source].isdisjoint(tokens)
            seen[source].update(tokens)

    mix_before = None
    for number, (stage, planned) in enumerate(zip(config["stages"], manifest["stages"], strict=True)):
        sizes = {source: len(tokens) for source, tokens in tokens_of.items() if since[source] <= number}
        shares = expected_shares(stage["mix"], sizes)
        if planned["mix"] != mix_before:  # Under the same weights, the count goes on.
            given = Counter()
        mix_before = planned["mix"]
        for step in steps[planned["first_step"] :][: stage["steps"]]:
            for source, tokens in step:
                assert shares[source] > 0
                given[source] += len(tokens)
            assert all(
                abs(given[source] - share * given.total()) <= 2 * SEQ_LEN for source, share in shares.items()
            )

    plan("meshed", **config, mesh={"dp": 2})
    assert list(map(sorted, rows_by_step("meshed", ranks=2))) == list(map(sorted, steps))

    # Cut the run at any step, and go on otherwise, with new data in a group that was in use.
    cut = random.randrange(3)
    stages = [
        *config["stages"][:cut],
        config["stages"][cut] | {"steps": random.randint(1, config["stages"][cut]["steps"])},
    ]
    kept = sum(stage["steps"] for stage in stages)
    stages += [{"name": name, "steps": 3, "mix": random_mix(random)} for name in [*STAGES[cut + 1 :], "d"]]
    new = {"files": write_jsonl("new.jsonl", [{"tokens": [50_000] * 900}]), "since": stages[cut + 1]["name"]}
    build_plan(
        config | {"stages": stages, "sources": config["sources"] | {"web/3": new}}, "new", keep=("plan", kept)
    )
    assert rows_by_step("new")[:kept] == steps[:kept]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "fingerprint"),
    [(0, "6e205286e647be6a"), (1, "944f2d642d6ea8ad"), (2, "acad37259777f2f8"), (3, "5256db5c7dda953e")],
)
def test_the_order_under_groups_is_the_same_in_every_release(seed, fingerprint):
    assert plan(**random_run(Random(seed))[0])["fingerprint"] == fingerprint
