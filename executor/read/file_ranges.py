"""Ranges of many files in one kernel call.

Python gives up the GIL for each system call, and beside a busy thread waits milliseconds to get it back.
"""

import errno
import os
from collections.abc import Sequence

import numpy as np

from planfeed.executor.read.libc import close_file, last_error, open_file, pread
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import int64, lean_kernel

_READING, _NO_FILE = os.O_RDONLY | os.O_CLOEXEC, errno.ENOENT
_ABSENT = -1


def read_ranges(paths: Sequence[str], starts: Array, sizes: Array) -> list[memoryview | None]:
    """None for a file that is absent. A range is short if its file is, or cannot be read."""
    names = np.frombuffer(b"".join([os.fsencode(path) + b"\0" for path in paths]), np.uint8)
    jobs = np.stack([starts, sizes, np.cumsum(sizes) - sizes], axis=1, dtype=np.int64)
    out, counts = np.empty(sizes.sum(), np.uint8), np.empty(len(paths), np.int64)
    _read(names, jobs, out, counts)
    places = zip(jobs[:, 2].tolist(), counts.tolist(), strict=True)
    return [None if count == _ABSENT else out.data[at : at + count] for at, count in places]


@lean_kernel
def _read(names: Array, jobs: Array, out: Array, counts: Array) -> None:
    """Each name ends in NUL. A job has a range's start and size, and its place in `out`."""
    name = 0
    for i in range(len(jobs)):
        descriptor = open_file(int64(names.ctypes.data) + name, _READING)
        if descriptor < 0:
            counts[i] = _ABSENT if last_error() == _NO_FILE else 0
        else:
            counts[i] = max(0, pread(descriptor, int64(out.ctypes.data) + jobs[i, 2], jobs[i, 1], jobs[i, 0]))
            close_file(descriptor)
        while names[name]:
            name += 1
        name += 1
