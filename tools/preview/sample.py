"""A sample of an input's records, encoded as ingest would encode them. It touches no store.

Compressed files can only be read from their start. So that all formats are sampled alike, and in a time that
does not depend on their size, the sample is the first records of several files.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import Chunk, DataFile, Records, TokenFormat, Wanted
from planfeed.formats.storage.locations import read_range
from planfeed.formats.storage.remote import Remote
from planfeed.planner.config.inputs import Limits
from planfeed.planner.discovery.declared import refuse_lfs_pointer
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.encoders.documents import Encoded
from planfeed.planner.ingest.encoders.fields import Projected
from planfeed.planner.ingest.ingested_file import CUT_BY_DEFAULT
from planfeed.planner.ingest.recipe import Recipe
from planfeed.planner.ingest.record_files import ALL_COLUMNS, column_names, encode_records, recipe_and_notes
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.ingest.token_files import as_chunks, recipe_of_token_file
from planfeed.planner.tokenizer.long_texts import TextTooLongError

# The sample is shared among so many files. If they are too small to fill it, more are read.
_FILES = 8
_MOST_FILES = 200
_MOST_URLS = 16
# These bound the time, in bytes.
_MEAN_RECORD = 8 << 10  # A sample of larger records has fewer.
LARGEST_RECORD = 8 << 20
_LARGEST_READ = 1 << 28  # to find a record's end, or the list in a file that `records_key` reads whole
_ROOM = 1 << 18

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class SampledChunk:
    encoded: Encoded | Projected
    first_record: int  # in its file
    lines: Sequence[int] | None


@dataclass
class FileSample:
    """The first records of one file."""

    file: ListedFile
    chunks: list[SampledChunk] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    records: int = 0
    size: int = 0  # of those records, in bytes
    is_whole: bool = False  # whether the file has no more
    met_large_record: bool = False  # which ended the sample


class _TooLargeError(Exception):
    """A record is larger than is worth sampling."""


def _spread_over(count: int, most: int = _MOST_FILES) -> list[int]:
    """Up to `most` numbers below `count`, in an order whose every beginning covers the range evenly.

    >>> _spread_over(1000, 4), _spread_over(3)
    ([0, 618, 236, 854], [0, 1, 2])
    """
    return list(dict.fromkeys(int(count * (n * _GOLDEN_RATIO % 1)) for n in range(3 * most)))[:most]


def sample_files(
    files: Sequence[ListedFile], resources: Resources, limits: Limits, records: int
) -> list[FileSample]:
    """Samples of some of an input's files, in the files' order, with up to `records` records in all."""
    is_remote = any(isinstance(file.path, Remote) for file in files)
    numbers = _spread_over(len(files), _MOST_URLS if is_remote else _MOST_FILES)
    size = max(LARGEST_RECORD, records * _MEAN_RECORD)
    samples = {}
    for done, number in enumerate(numbers):
        if records <= 0 or size <= 0:
            break
        sharing = max(1, min(_FILES, len(numbers)) - done)
        sample = _sample_file(files[number], resources, limits, math.ceil(records / sharing), size / sharing)
        records -= sample.records
        size -= sample.size + LARGEST_RECORD // 2 * sample.met_large_record
        samples[number] = sample
    return [samples[number] for number in sorted(samples)]


def _sample_file(
    file: ListedFile, resources: Resources, limits: Limits, most_records: int, most_bytes: float
) -> FileSample:
    path = file.declared.path
    refuse_lfs_pointer(path, path.stat().st_size, lambda start: read_range(path, 0, len(start)) == start)
    sample = FileSample(file)
    data = _data_file(file, limits, most_bytes)
    try:
        recipe, read = _recipe_and_reader(sample, data, resources)
        noting = dataclasses.replace(data, note=lambda name: sample.notes.update([name]))
        for chunk in read(noting, ALL_COLUMNS if recipe.preprocess else recipe.columns):
            if sample.records == most_records or sample.size >= most_bytes:
                return sample
            if chunk.size > LARGEST_RECORD:
                raise _TooLargeError
            decoded = chunk.decode()
            records = _first(decoded, most_records - sample.records)
            encoded = encode_records(records, recipe, resources, file.settings)
            sample.chunks.append(SampledChunk(encoded, sample.records, records.lines))
            sample.notes.update(encoded.notes)
            sample.records += records.count
            sample.size += chunk.size * records.count // max(1, decoded.count)
            if records.count < decoded.count:
                return sample
        sample.is_whole = True
    except _TooLargeError:
        sample.met_large_record = True
    except TextTooLongError as error:
        raise PlanfeedError(f"{file.path}: {error}") from error
    return sample


def _data_file(file: ListedFile, limits: Limits, most_bytes: float) -> DataFile:
    """The file as readers take it, with callbacks that end a long search for the end of a record."""
    is_remote = isinstance(file.path, Remote)

    def hold(name: str, size: int) -> None:
        if name in ("a record", "a paragraph") and size > (
            2 * LARGEST_RECORD if is_remote else _LARGEST_READ
        ):
            raise _TooLargeError

    def advance(share: float) -> None:
        if (
            file.options.separator is not None
            and share * file.path.stat().st_size > most_bytes + LARGEST_RECORD
        ):
            raise _TooLargeError

    return DataFile(
        path=file.path,
        options=file.options,
        max_record_bytes=limits.max_record_bytes,
        max_row_group_bytes=limits.max_row_group_bytes,
        room=_ROOM,
        hold=hold,
        advance=advance,
        parts=file.parts,
        by_range=is_remote,
    )


def _recipe_and_reader(
    sample: FileSample, data: DataFile, resources: Resources
) -> tuple[Recipe, Callable[[DataFile, Wanted], Iterator[Chunk]]]:
    """The file's recipe, and what reads its records. The notes on the file as a whole go to `sample`."""
    file = sample.file
    reader = FORMATS[file.format]
    if isinstance(reader, TokenFormat):
        layout = reader.layout(data)
        sample.notes[CUT_BY_DEFAULT] += layout.is_cut_by_default
        recipe = recipe_of_token_file(file, layout.dtype.name, resources, is_masked=bool(layout.mask))
        return recipe, partial(as_chunks, layout)

    def look(sample: Callable[[DataFile], list[str] | None], *more: object) -> list[str] | None:
        return sample(data)

    recipe, notes = recipe_and_notes(file, column_names(file, resources, look), resources, look)
    sample.notes.update(notes)
    return recipe, reader.read


def _first(records: Records, count: int) -> Records:
    return Records(
        min(count, records.count),
        {name: column[:count] for name, column in records.columns.items()},
        {position: reason for position, reason in records.faults.items() if position < count},
        records.lines,
    )
