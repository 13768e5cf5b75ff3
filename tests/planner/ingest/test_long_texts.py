"""A record that the process has no memory for is refused with the remedy, before the tokenizer aborts."""

import resource
import sys
from contextlib import contextmanager

import psutil
import pytest
from support import data_files as write
from support import records_of, write_jsonl
from support.chats import Reference, chat, write_tokenizer

from planfeed.formats import PlanfeedError
from planfeed.planner import build_plan
from planfeed.planner.tokenizer import long_texts

MIB = 1 << 20
TEXT = "what is the weather in Paris\n\n" * 50_000  # 1.5 MB
REFUSAL = "may need .* bytes, and this process has .* to spare.*`records: paragraph`"
SOURCES = {
    "a.txt": lambda: write.save("a.txt", TEXT),
    "a.jsonl": lambda: write.jsonl("a.jsonl", [{"text": "fine"}, {"text": TEXT}]),
    # A text that is no Unicode has the others tried one by one.
    "b.jsonl": lambda: write_jsonl("b.jsonl", [{"prompt": "\ud800" + TEXT, "response": TEXT}]),
    "chat.jsonl": lambda: write.jsonl("chat.jsonl", [{"messages": chat(TEXT, "fine")}]),
    "pairs.parquet": lambda: write.parquet("pairs.parquet", [{"prompt": "what", "response": TEXT}]),
}


def dry_run(source, **config):
    shape = {"seq_len": 4096, "global_batch_size": 1, "stages": {"steps": 1}}
    return build_plan({"sources": {"a": source}, **shape, **config}, None, workers=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_a_text_that_the_tokenizer_has_no_memory_for_is_refused_and_not_skipped(name, monkeypatch):
    monkeypatch.setattr(long_texts, "spare_memory", lambda: 64 * MIB)
    with pytest.raises(PlanfeedError, match=f"{name}: Tokenizing a text of 1,500,... characters {REFUSAL}"):
        dry_run({"files": SOURCES[name](), "on_error": "skip"}, tokenizer=write_tokenizer("gemma"))


@pytest.mark.slow
def test_the_remedy_works_in_that_memory(monkeypatch):
    monkeypatch.setattr(long_texts, "spare_memory", lambda: 64 * MIB)
    source = {"files": write.save("a.txt", TEXT), "records": "paragraph"}
    assert dry_run(source, tokenizer=write_tokenizer("gemma")).sources["a"].records == 50_000


@pytest.mark.slow
def test_long_texts_that_fit_one_at_a_time_take_turns_and_keep_their_ids(monkeypatch):
    tokenizer, texts = write_tokenizer("gemma"), [TEXT, TEXT + "42"]
    expected = [[0, *Reference(tokenizer).encode(text), 1] for text in texts]
    cost = "planfeed.planner.tokenizer.load._memory_cost"
    monkeypatch.setattr(cost, lambda _: long_texts.Cost(per_byte=100, per_token=0))
    monkeypatch.setattr(long_texts, "spare_memory", lambda: 150 * len(TEXT))
    names = [write.save(f"{number}.txt", text) for number, text in enumerate(texts)]
    assert records_of({"files": names}, tokenizer=tokenizer, seq_len=2**21, global_batch_size=1) == expected


@contextmanager
def address_space(more):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
def test_the_limit_on_address_space_is_heeded_however_high_memory_bytes_is():
    dry_run(write.save("warm.txt", TEXT), tokenizer="bytes")
    write.save("a.txt", "a" * 40 * MIB)
    with address_space(1024 * MIB), pytest.raises(PlanfeedError, match=f"a.txt: .*{REFUSAL}"):
        dry_run("a.txt", tokenizer="bytes", limits={"memory_bytes": 2**40})
