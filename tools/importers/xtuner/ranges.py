"""Samples that are character ranges of a record's text.

XTuner tokenizes each range alone, which gives other tokens than the whole text does. So a file that has
ranges gets a new shard, in which a record keeps its number and holds the tokens of its ranges end to end.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import DataFile, Options, RecordFormat
from planfeed.formats.readers.columnar.arrow_columns import plain_values
from planfeed.formats.shards.shard import ShardWriter, read_shard
from planfeed.formats.shards.store import shard_name
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.ingest.versions import with_versions
from planfeed.tools.importers.xtuner.packs import CHAR_END, CHAR_START, PATH, SAMPLE, Packs, chunks

_READ_BUFFER_BYTES = 1 << 23
_RANGE = np.dtype([(name, "i8") for name in ("shard", "sample", "start", "end")])


@dataclasses.dataclass(frozen=True)
class Ranges:
    """Where the tokens of each distinct character range lie in the new shards."""

    keys: Array  # of _RANGE, sorted
    slices: Array  # [keys, 3]: the record of each, and where its tokens start and end there

    def slices_of(self, samples: Array) -> Array:
        """Look up rows of samples.npy that have ranges. Their PATH column must hold shard numbers."""
        return self.slices[np.searchsorted(self.keys, _keys(samples))]


def _keys(samples: Array) -> Array:
    return np.ascontiguousarray(samples[:, : CHAR_END + 1]).view(_RANGE).ravel()


def with_ranges(
    corpus: Corpus, packs: Packs, shard_of: Array, sample_index: str | None
) -> tuple[Corpus, Ranges]:
    """The corpus with new shards for the files that have ranges, and where the ranges lie in them."""
    ingested_files = list(corpus.ingested_files)
    found = [np.zeros((0, CHAR_END + 1), np.int64)]
    has_plain = np.zeros(len(ingested_files), bool)  # whether a file has a sample without a range
    for _, chunk in chunks(packs.samples):
        chunk[:, PATH] = shard_of[chunk[:, PATH]]
        is_range = chunk[:, CHAR_START] >= 0
        found.append(np.unique(chunk[is_range, : CHAR_END + 1], axis=0))
        has_plain[chunk[~is_range, PATH]] = True
    ranges = np.unique(np.concatenate(found), axis=0)
    slices = np.zeros((len(ranges), 3), np.int64)
    for shard in np.unique(ranges[:, PATH]).tolist():
        ingested = ingested_files[shard]
        if has_plain[shard]:
            raise PlanfeedError(
                f"{ingested.path}: some of its samples have character ranges, and some do not."
            )
        of_shard = slice(*np.searchsorted(ranges[:, PATH], [shard, shard + 1]))
        records = _records_of(ranges[of_shard, SAMPLE:], ingested, sample_index)
        ingested_files[shard], tokens = _shard_of_ranges(
            corpus, ingested, records, ranges[of_shard, CHAR_START:]
        )
        slices[of_shard] = np.column_stack([records, tokens])
    return dataclasses.replace(corpus, ingested_files=ingested_files), Ranges(_keys(ranges), slices)


def _records_of(ranges: Array, ingested: IngestedFile, sample_index: str | None) -> Array:
    """The record of each of a file's distinct, sorted (sample, start, end) ranges.

    XTuner numbers such samples by chunk and not by line. A chunk that starts at character 0 starts
    a line, so lines can be counted only if no chunk is missing.
    """
    sample, start, end = ranges.T
    if sample_index == "line" or (sample_index is None and len(np.unique(sample)) < len(sample)):
        return np.asarray(sample)
    follows = (start == 0) | (start == np.append(-1, end[:-1]))
    if not (follows.all() and (sample == np.arange(len(sample))).all()):
        raise PlanfeedError(
            f"{ingested.path}: the packs lack some of its chunks, so the line of each cannot be told. Put "
            "all in the packs (the order may leave them out), or pass --sample-index line if that is true."
        )
    return np.asarray(np.cumsum(start == 0) - 1)


def _shard_of_ranges(
    corpus: Corpus, ingested: IngestedFile, records: Array, ranges: Array
) -> tuple[IngestedFile, Array]:
    """Tokenize a file's ranges into a new shard.

    Returns the file with that shard, and the start and end of each range's tokens in their record.
    """
    recipe = ingested.shard.recipe
    tokenizer = corpus.tokenizer
    is_altered = recipe.get("strip") or recipe.get("preprocess") or recipe.get("special_tokens")
    if not (tokenizer and recipe.get("text")) or recipe["format"] != "jsonl" or is_altered:
        raise PlanfeedError(
            f"{ingested.path} has character ranges, so it must be JSON Lines read with `text`, and with "
            "neither `preprocess`, `strip_tokens` nor `special_tokens`."
        )
    if records[-1] >= ingested.shard.records:
        raise PlanfeedError(
            f"{ingested.path} has {ingested.shard.records:,} records, and the packs use record {records[-1]}."
        )
    recipe = with_versions({**recipe, "ranges": digest_of(records.tolist(), ranges.tolist())})
    key = digest_of(ingested.key, recipe)
    token_ranges = np.zeros((len(ranges), 2), np.int64)
    corpus.store.use([shard_name(key)])
    with corpus.store.making(key) as draft:
        writer = ShardWriter(draft, masked=False)
        for texts in _texts(corpus, ingested):
            numbers = range(*np.searchsorted(records, [writer.records, writer.records + len(texts)]))
            lengths = np.zeros(len(texts), np.int64)
            tokens = [np.zeros(0, np.int64)]
            for number in numbers:
                position = records[number] - writer.records
                text = texts[position]
                start, end = ranges[number].tolist()
                if not isinstance(text, str) or end > len(text):
                    raise PlanfeedError(
                        f"{ingested.path}, record {records[number]}: it has no characters {start}:{end}."
                    )
                before = recipe.get("before", []) if start == 0 else []
                after = recipe.get("after", []) if end == len(text) else []
                tokens.append(np.array([*before, *tokenizer.encode([text[start:end]])[1], *after], np.int64))
                token_ranges[number] = lengths[position], lengths[position] + len(tokens[-1])
                lengths[position] += len(tokens[-1])
            writer.add(lengths, np.concatenate(tokens))
        writer.finish(ingested.shard.origin, recipe, tokenizer.file_digest)
    folder = corpus.store.folder(key)
    return dataclasses.replace(ingested, key=key, folder=folder, shard=read_shard(folder)), token_ranges


def _texts(corpus: Corpus, ingested: IngestedFile) -> Iterator[list[object]]:
    """The texts of a JSON Lines file's records, some at a time."""
    reader = FORMATS["jsonl"]
    limits = corpus.config.limits
    column = ingested.shard.recipe["text"]
    assert isinstance(reader, RecordFormat)
    most = limits.max_record_bytes, limits.max_row_group_bytes
    file = DataFile(ingested.path, Options(), *most, room=_READ_BUFFER_BYTES)
    for chunk in reader.read(file, {column: "text"}):
        yield plain_values(chunk.decode().columns[column], column, {})
