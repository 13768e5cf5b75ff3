"""XTuner's character ranges. Each is tokenized alone, so a file that has them gets a shard of its own.

In that shard a record keeps its number, and holds the tokens of its ranges end to end.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import DataFile, Options, RecordFormat
from planfeed.formats.shards.shard import ShardWriter, read_shard
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.ingest.versions import with_versions
from planfeed.tools.importers.xtuner.packs import CHAR_END, CHAR_START, PATH, SAMPLE, Packs, pieces

_ROOM = 1 << 23  # bytes for the reader's buffers
_RANGE = np.dtype([(name, "i8") for name in ("shard", "sample", "start", "end")])


@dataclasses.dataclass(frozen=True)
class Ranges:
    keys: Array  # of _RANGE, sorted
    slices: Array  # [keys, 3]: the record of each, and where its tokens start and end there

    def slices_of(self, samples: Array) -> Array:
        """For lines of samples.npy that have character ranges, and a shard in place of their path."""
        return self.slices[np.searchsorted(self.keys, _keys(samples))]


def _keys(samples: Array) -> Array:
    return np.ascontiguousarray(samples[:, : CHAR_END + 1]).view(_RANGE).ravel()


def with_ranges(corpus: Corpus, packs: Packs, shard_of: Array, meaning: str | None) -> tuple[Corpus, Ranges]:
    """The corpus with new shards for the files that have ranges. `meaning` is --sample-index."""
    ingested_files = list(corpus.ingested_files)
    found, has_plain = [np.zeros((0, CHAR_END + 1), np.int64)], np.zeros(len(ingested_files), bool)
    for _, some in pieces(packs.samples):
        some[:, PATH] = shard_of[some[:, PATH]]
        is_range = some[:, CHAR_START] >= 0
        found.append(np.unique(some[is_range, : CHAR_END + 1], axis=0))
        has_plain[some[~is_range, PATH]] = True
    ranges = np.unique(np.concatenate(found), axis=0)
    slices = np.zeros((len(ranges), 3), np.int64)
    for shard in np.unique(ranges[:, PATH]).tolist():
        member = ingested_files[shard]
        if has_plain[shard]:
            raise PlanfeedError(f"{member.path}: some of its samples have character ranges, and some do not.")
        own = slice(*np.searchsorted(ranges[:, PATH], [shard, shard + 1]))
        records = _records_of(ranges[own, SAMPLE:], member, meaning)
        ingested_files[shard], tokens = _shard_of_ranges(corpus, member, records, ranges[own, CHAR_START:])
        slices[own] = np.column_stack([records, tokens])
    return dataclasses.replace(corpus, ingested_files=ingested_files), Ranges(_keys(ranges), slices)


def _records_of(ranges: Array, member: IngestedFile, meaning: str | None) -> Array:
    """The record of each of a file's distinct, sorted (sample, start, end) ranges.

    XTuner numbers such samples by chunk and not by line. A chunk that starts at character 0 starts
    a line, so lines can be counted only if no chunk is missing.
    """
    sample, start, end = ranges.T
    if meaning == "line" or (meaning is None and len(np.unique(sample)) < len(sample)):
        return np.asarray(sample)
    follows = (start == 0) | (start == np.append(-1, end[:-1]))
    if not (follows.all() and (sample == np.arange(len(sample))).all()):
        raise PlanfeedError(
            f"{member.path}: the packs lack some of its chunks, so the line of each cannot be told. Put all "
            "in the packs (the order may leave them out), or pass --sample-index line if that is true."
        )
    return np.asarray(np.cumsum(start == 0) - 1)


def _shard_of_ranges(
    corpus: Corpus, member: IngestedFile, records: Array, ranges: Array
) -> tuple[IngestedFile, Array]:
    """The file's new member, and where each range's tokens lie in their record, as `[n, 2]`."""
    recipe, tokenizer = member.shard.recipe, corpus.tokenizer
    is_altered = recipe.get("strip") or recipe.get("preprocess")
    if not (tokenizer and recipe.get("text")) or recipe["format"] != "jsonl" or is_altered:
        raise PlanfeedError(
            f"{member.path} has character ranges, so it must be JSON Lines read with `text`, and with "
            "neither `preprocess` nor `strip_tokens`."
        )
    if records[-1] >= member.shard.records:
        raise PlanfeedError(
            f"{member.path} has {member.shard.records:,} records, and the packs use record {records[-1]}."
        )
    recipe = with_versions({**recipe, "ranges": digest_of(records.tolist(), ranges.tolist())})
    key, places = digest_of(member.key, recipe), np.zeros((len(ranges), 2), np.int64)
    with corpus.store.making(key) as draft:
        writer = ShardWriter(draft, masked=False)
        for texts in _texts(corpus, member):
            own = range(*np.searchsorted(records, [writer.records, writer.records + len(texts)]))
            lengths, tokens = np.zeros(len(texts), np.int64), [np.zeros(0, np.int64)]
            for number in own:
                place, (start, end) = records[number] - writer.records, ranges[number].tolist()
                if not isinstance(text := texts[place], str) or end > len(text):
                    raise PlanfeedError(
                        f"{member.path}, record {records[number]}: it has no characters {start}:{end}."
                    )
                before = recipe.get("before", []) if start == 0 else []
                after = recipe.get("after", []) if end == len(text) else []
                tokens.append(np.array([*before, *tokenizer.encode([text[start:end]])[1], *after], np.int64))
                places[number] = lengths[place], lengths[place] + len(tokens[-1])
                lengths[place] += len(tokens[-1])
            writer.add(lengths, np.concatenate(tokens))
        writer.finish(member.shard.origin, recipe, tokenizer.digest)
    folder = corpus.store.folder(key)
    return dataclasses.replace(member, key=key, folder=folder, shard=read_shard(folder)), places


def _texts(corpus: Corpus, member: IngestedFile) -> Iterator[list[object]]:
    reader, limits, column = FORMATS["jsonl"], corpus.config.limits, member.shard.recipe["text"]
    assert isinstance(reader, RecordFormat)
    most = limits.max_record_bytes, limits.max_row_group_bytes
    file = DataFile(member.path, Options(), *most, room=_ROOM, hold=lambda *_: None, advance=lambda _: None)
    for chunk in reader.read(file, {column: "text"}):
        yield list(chunk.decode().columns[column])
