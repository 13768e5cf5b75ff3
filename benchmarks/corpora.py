"""The corpora that the benchmarks share. The synthetic ones are written once as Megatron files."""

import json
import os
import struct
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

ROOT = Path(__file__).parent.parent
FOLDER = Path(os.environ.get("PLANFEED_BENCH_DIR", ROOT / "build" / "bench"))
OUTSIDE_DATA = Path(os.environ.get("PLANFEED_TEST_DATA", ROOT.parent / "shared" / "data"))
WIKIPEDIA = "real/wikipedia-bert-lengths.json"
EOS = 50_256
SEQ_LEN, BATCH_SIZE = 4096, 8


def web_lengths(records, rng):
    """Record lengths like those of web text: a median of 403 tokens and a long tail."""
    return np.clip(rng.lognormal(6.0, 1.1, records), 8, 32_768).astype(np.int32)


def short_lengths(records, rng):
    """Record lengths like those of fine-tuning data: a median of 245 tokens, and none over 2,048."""
    return np.clip(rng.lognormal(5.5, 0.8, records), 1, 2048).astype(np.int32)


def long_lengths(records, rng):
    """Record lengths for a long context: a median of 1,808 tokens, and up to a million."""
    return np.clip(rng.lognormal(7.5, 1.7, records), 8, 1_000_000).astype(np.int32)


def write_index(path, lengths):
    with open(path, "wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(lengths) + 1))
        lengths.tofile(file)
        (2 * (np.cumsum(lengths, dtype=np.int64) - lengths)).tofile(file)
        np.arange(len(lengths) + 1).tofile(file)


def corpus(name, records, *, sparse=False, make_lengths=web_lengths):
    """The prefix of a corpus. A sparse one has true lengths, and zeros for tokens."""
    prefix = FOLDER / name
    if not prefix.with_suffix(".idx").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        lengths = make_lengths(records, rng)
        with open(prefix.with_suffix(".bin"), "wb") as file:
            for some in [] if sparse else np.array_split(lengths, 100):
                tokens = rng.integers(0, EOS, some.sum(), np.uint16)
                tokens[np.cumsum(some) - 1] = EOS
                tokens.tofile(file)
            file.truncate(2 * int(lengths.sum(dtype=np.int64)))
        write_index(prefix.with_suffix(".part"), lengths)
        prefix.with_suffix(".part").rename(prefix.with_suffix(".idx"))
    return prefix


def corpus_w():
    """400,000 records, 295 million tokens."""
    return corpus("W", 400_000)


def corpus_of_small_files():
    """2,000 files of 40 records like W's. Returns the folder."""
    folder, rng = FOLDER / "small-files", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in [] if (folder / "1999.idx").exists() else range(2000):
        lengths = web_lengths(40, rng)
        rng.integers(0, EOS, lengths.sum(), np.uint16).tofile(folder / f"{number}.bin")
        write_index(folder / f"{number}.idx", lengths)
    return folder


def corpus_w10():
    return corpus("W10", 10_000_000, sparse=True)


def corpus_w100():
    return corpus("W100", 100_000_000, sparse=True)


def corpus_s():
    return corpus("S", 400_000, sparse=True, make_lengths=short_lengths)


def corpus_l():
    return corpus("L", 400_000, sparse=True, make_lengths=long_lengths)


def corpus_wikipedia():
    """The lengths of BERT's pre-training sequences, up to 512. None if their histogram is absent."""
    if not (OUTSIDE_DATA / WIKIPEDIA).exists():
        return None
    counts = json.loads((OUTSIDE_DATA / WIKIPEDIA).read_text())["count_of_length_from_1"]

    def lengths(_, rng):
        return rng.permutation(np.repeat(np.arange(1, len(counts) + 1, dtype=np.int32), counts))

    return corpus("wikipedia", sum(counts), sparse=True, make_lengths=lengths)


@cache
def corpus_r(count):
    """Real text: distinct documents of up to 4,000 characters, cut from the peers' Python files."""
    documents = {}
    for path in sorted((ROOT / ".venv-peers" / "lib").rglob("*.py")):
        text = path.read_bytes().decode(errors="replace")
        documents |= dict.fromkeys(text[at : at + 4000] for at in range(0, len(text), 4000))
        if len(documents) >= count:
            break
    return list(documents)[:count]


@cache
def _words_of_prose():
    return [word for topic in topics.values() for word in topic.split() if any(map(str.isalpha, word))]


def passage(words, rng):
    """Real prose: that many consecutive words from anywhere in Python's help text."""
    prose = _words_of_prose()
    start = rng.integers(len(prose) - words)
    return " ".join(prose[start : start + words])


def plan_config(prefix, **keys):
    return {
        "seq_len": SEQ_LEN,
        "global_batch_size": BATCH_SIZE,
        "store": str(FOLDER / "store"),
        "sources": {"web": f"{prefix}.idx"},
        **keys,
    }
