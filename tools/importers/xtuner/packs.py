"""XTuner's preset packs and order, mapped and checked a chunk at a time.

boundaries.npy  [packs + 1]
samples.npy     [slices, 6]: path, sample, start and end in characters or -1, start and end in tokens
paths.json      a list of paths
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, explaining

PATH, SAMPLE, CHAR_START, CHAR_END, TOKEN_START, TOKEN_END = range(6)
_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Packs:
    folder: Path
    boundaries: Array
    samples: Array
    paths: list[str]
    order: Array

    def __len__(self) -> int:
        return len(self.boundaries) - 1

    def error(self, row: int, problem: str) -> PlanfeedError:
        """The error for a row of samples.npy."""
        return PlanfeedError(
            f"{self.folder / 'samples.npy'}, row {row} {self.samples[row].tolist()}: {problem}."
        )


def chunks(array: Array, overlap: int = 0) -> Iterator[tuple[int, Array]]:
    """Yield int64 copies of a mapped array's items, chunk at a time, each with its first item's index."""
    for first in range(0, len(array) - overlap, _AT_ONCE):
        yield first, array[first : first + _AT_ONCE + overlap].astype(np.int64)


def open_packs(folder: Path, order_path: Path) -> Packs:
    boundaries = _map(folder / "boundaries.npy", ())
    samples = _map(folder / "samples.npy", (6,))
    packs = Packs(folder, boundaries, samples, _read_paths(folder), _map(order_path, ()))
    rises = all((np.diff(chunk) >= 0).all() for _, chunk in chunks(boundaries, 1))
    if len(boundaries) < 2 or boundaries[0] != 0 or boundaries[-1] != len(samples) or not rises:
        raise PlanfeedError(
            f"{folder / 'boundaries.npy'} must rise from 0 to {len(samples):,}, the rows of samples.npy."
        )
    _check_samples(packs)
    for first, chunk in chunks(packs.order):
        if (is_wrong := (chunk < 0) | (chunk >= len(packs))).any():
            raise PlanfeedError(
                f"{order_path}, entry {first + is_wrong.argmax()}: there is no pack {chunk[is_wrong][0]}. "
                f"There are {len(packs):,}, numbered from 0."
            )
    return packs


def _check_samples(packs: Packs) -> None:
    for first, chunk in chunks(packs.samples):
        path, sample, char_start, char_end, start, end = chunk.T
        is_plain = (char_start == -1) & (char_end == -1)
        is_range = (char_start >= 0) & (char_start < char_end)
        rules = {
            f"paths.json has {len(packs.paths):,} paths": (path >= 0) & (path < len(packs.paths)),
            "the sample's number is out of range": (sample >= 0) & (sample < 2**32),
            "tokens must have 0 <= start < end": (start >= 0) & (start < end) & (end < 2**32),
            "characters must be -1 and -1, or have 0 <= start < end": is_plain | is_range,
        }
        for problem, is_right in rules.items():
            if not is_right.all():
                raise packs.error(first + int(is_right.argmin()), problem)


def _map(path: Path, trailing: tuple[int, ...]) -> Array:
    """Map an NPY file of integers, whose shape after the first dimension must be `trailing`."""
    try:
        with explaining("read", path):
            array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, SyntaxError, OverflowError) as error:
        raise PlanfeedError(
            f"{path} is not a whole NPY array of numbers ({error}). Pickles are never loaded: save plain "
            "integers with numpy.save."
        ) from error
    if array.dtype.kind not in "iu" or array.ndim != 1 + len(trailing) or array.shape[1:] != trailing:
        shape = ", ".join(["n", *map(str, trailing)])
        raise PlanfeedError(
            f"{path} holds {array.dtype} of shape {array.shape}, and must hold integers of [{shape}]."
        )
    return np.asarray(array)


def _read_paths(folder: Path) -> list[str]:
    path = folder / "paths.json"
    if not path.exists() and (folder / "paths.npy").exists():
        raise PlanfeedError(
            f"{folder / 'paths.npy'} is a pickle, and is never loaded. Save the list as paths.json."
        )
    try:
        with explaining("read", path):
            paths = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PlanfeedError(f"{path} is not JSON: {error}.") from error
    if not isinstance(paths, list) or not all(isinstance(each, str) and "\0" not in each for each in paths):
        raise PlanfeedError(f"{path} must hold a list of paths.")
    return paths
