"""datatrove's files. The .ds is bare uint16 or uint32, and the .ds.index the u64 end of each document.

A .ds.loss has a byte for each token. A .ds.metadata begins with the line `tokenizer|bytes a token`.
"""

import re
from collections.abc import Iterator

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.readers.base import DataFile, TokenFormat, TokenLayout
from planfeed.formats.storage.locations import Location
from planfeed.formats.storage.npy import map_file

_SIDECARS = (".index", ".loss", ".metadata")


def _tokens_of(path: Location) -> Location:
    """The .ds file that a path names or lies beside."""
    return path.with_suffix("") if path.suffix.lower() in _SIDECARS else path


def _beside(tokens: Location, suffix: str) -> Location:
    return tokens.with_name(tokens.name + (suffix.upper() if tokens.suffix.isupper() else suffix))


def _claims(path: Location) -> bool:
    tokens = _tokens_of(path)
    return tokens.suffix.lower() == ".ds" and (path != tokens or _beside(tokens, ".index").is_file())


def _parts(path: Location) -> list[Location]:
    index, *others = (_beside(_tokens_of(path), suffix) for suffix in _SIDECARS)
    return [index, *(each for each in others if each.is_file()), _tokens_of(path)]


def _part(file: DataFile, suffix: str) -> Location | None:
    return next((part for part in file.parts if part == _beside(file.path, suffix)), None)


def _layout(file: DataFile) -> TokenLayout:
    index_path = file.parts[0]
    mask = _part(file, ".loss")
    metadata = _part(file, ".metadata")
    index = map_file(file.copy(index_path))
    size = file.path.stat().st_size
    ends = index[: len(index) // 8 * 8].view("<i8")
    tokens = int(ends[-1]) if len(ends) else 0
    widths = [2, 4]
    if metadata:
        with explaining("read", metadata):
            stated = re.match(rb".*\|([24])\r?\n", file.copy(metadata).read_bytes())
        widths = [int(stated[1])] if stated else widths
    width = next((each for each in widths if size == tokens * each), 0)
    if len(index) % 8 or not width or (mask and mask.stat().st_size != tokens):
        raise PlanfeedError(
            f"{index_path} describes {tokens:,} tokens, which does not fit the size of {file.path.name}, "
            f"{size:,} bytes, or of a file beside it. One is cut short, or they are no set. Copy them again."
        )

    def lengths() -> Iterator[Array]:
        at_once = file.chunk_numbers
        for at in range(0, len(ends), at_once):
            chunk = ends[at : at + at_once]
            sizes = np.diff(chunk, prepend=ends[at - 1] if at else 0)
            if (sizes < 0).any() or not 0 <= chunk.min() <= chunk.max() <= tokens:
                raise file.damaged(f"the documents in {index_path.name} are out of order")
            yield sizes

    return TokenLayout(file.path, np.dtype(f"<u{width}"), 0, tokens, lengths, mask)


FORMAT = TokenFormat(layout=_layout, suffixes=(), claims=_claims, parts=_parts, options=("dtype",))
