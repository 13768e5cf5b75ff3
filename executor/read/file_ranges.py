"""Reading byte ranges of many files in one kernel call.

Python releases the GIL for each system call, and a busy thread can then keep it for milliseconds.
"""

import errno
import os
from collections.abc import Sequence

import numpy as np

from planfeed.executor.read.libc import close_file, last_error, open_file, pread
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import lean_kernel

_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_NO_SUCH_FILE = errno.ENOENT
_ABSENT = -1  # in place of a count of bytes
_START, _SIZE, _OUT_OFFSET = range(3)  # the columns of `jobs`


def read_ranges(paths: Sequence[str], starts: Array, sizes: Array) -> list[memoryview | None]:
    """Read one range of each file. A missing file gives None, and a short or unreadable one fewer bytes."""
    names = np.frombuffer(b"".join([os.fsencode(path) + b"\0" for path in paths]), np.uint8)
    jobs = np.stack([starts, sizes, np.cumsum(sizes) - sizes], axis=1, dtype=np.int64)
    out = np.empty(sizes.sum(), np.uint8)
    counts = np.empty(len(paths), np.int64)
    _read(names, jobs, out, counts)
    results = zip(jobs[:, _OUT_OFFSET].tolist(), counts.tolist(), strict=True)
    return [None if count == _ABSENT else out.data[at : at + count] for at, count in results]


@lean_kernel
def _read(names: Array, jobs: Array, out: Array, counts: Array) -> None:
    """Read each job's range into `out`, and note the bytes read. `names` holds paths that end in NUL."""
    name_start = 0
    for i in range(len(jobs)):
        descriptor = open_file(int64(names.ctypes.data) + name_start, _OPEN_FLAGS)
        if descriptor < 0:
            counts[i] = _ABSENT if last_error() == _NO_SUCH_FILE else 0
        else:
            address = int64(out.ctypes.data) + jobs[i, _OUT_OFFSET]
            counts[i] = max(0, pread(descriptor, address, jobs[i, _SIZE], jobs[i, _START]))
            close_file(descriptor)
        while names[name_start]:
            name_start += 1
        name_start += 1
