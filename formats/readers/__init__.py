"""Readers of users' data files. A new format is one module, and one line of `FORMATS` below.

Start with base.py, which says what a reader is given and returns, and then jsonl.py.

    jsonl, json_array, csv_tsv, text, mds, zstf   formats whose records are read one by one
    record_codec                                  what those share: batching, dotted paths, bad records
    json_text                                     a column of text from JSON Lines, by a kernel
    columnar/                                     Parquet and Arrow
    tokens/                                       files of token ids, which training maps in place
    compression, archives                         a file as decompressed bytes
    text_stream, charsets                         those bytes as UTF-8, and as lines
"""

from planfeed.formats.readers import csv_tsv, json_array, jsonl, mds, text, zstf
from planfeed.formats.readers.base import RecordFormat, TokenFormat
from planfeed.formats.readers.columnar import arrow, parquet
from planfeed.formats.readers.compression import COMPRESSED
from planfeed.formats.readers.tokens import datatrove, flat, megatron
from planfeed.formats.storage.locations import Location

# By the name that `format:` gives.
FORMATS: dict[str, RecordFormat | TokenFormat] = {
    "jsonl": jsonl.FORMAT,
    "json": json_array.FORMAT,
    "csv": csv_tsv.CSV,
    "tsv": csv_tsv.TSV,
    "text": text.FORMAT,
    "parquet": parquet.FORMAT,
    "arrow": arrow.FORMAT,
    "mds": mds.FORMAT,
    "msgpack.zstf": zstf.FORMAT,
    "megatron": megatron.FORMAT,
    "datatrove": datatrove.FORMAT,
    "flat": flat.FORMAT,
}


def format_by_suffix(name: str) -> str | None:
    """The format that a file's name implies.

    >>> format_by_suffix("Part-0.JSONL.gz"), format_by_suffix("notes.docx")
    ('jsonl', None)
    """
    stem, dot, suffix = name.lower().rpartition(".")
    ending = stem if dot + suffix in COMPRESSED else name.lower()
    return next((key for key, each in FORMATS.items() if ending.endswith(each.suffixes)), None)


def format_named(word: str) -> str | None:
    """The format that a user means by its name or by a suffix, such as `npy` or `jsonl.gz`."""
    return word if word in FORMATS else format_by_suffix(f".{word}")


def detect(path: Location) -> str | None:
    """The format of a file, by the files beside it or else by its name. None if it is unknown."""
    return next((key for key, each in FORMATS.items() if each.claims(path)), format_by_suffix(path.name))
