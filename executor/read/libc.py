"""The C library's calls for files and maps, from Python and from kernels.

Python's own `mmap` holds a descriptor for each map, and those run out long before maps do.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from planfeed.formats.common.intrinsics import array_at, int64
from planfeed.formats.common.jit import helper

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_descriptor(descriptor: int, size: int) -> int:
    """Map a file read-only, and return the address."""
    address = int(_libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0))
    if address == -1:
        raise OSError(ctypes.get_errno(), "mmap")
    # By default a page fault also reads many neighbouring pages, which a shuffled order does not use.
    _libc.madvise(address, size, mmap.MADV_RANDOM)
    return address


def unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)


_INT, _LONG = types.int32, types.int64
pread: Callable[..., int] = types.ExternalFunction("pread", _LONG(_INT, _LONG, _LONG, _LONG))
open_file: Callable[..., int] = types.ExternalFunction("open", _INT(_LONG, _INT))
close_file: Callable[..., int] = types.ExternalFunction("close", _INT(_INT))
_errno_at = types.ExternalFunction("__error" if sys.platform == "darwin" else "__errno_location", _LONG())
_madvise = types.ExternalFunction("madvise", _INT(_LONG, _LONG, _INT))
_fadvise = types.ExternalFunction("posix_fadvise", _INT(_INT, _LONG, _LONG, _INT))
_WILL_NEED = mmap.MADV_WILLNEED


@helper
def last_error() -> int:
    return int64(array_at(_errno_at(), 1, np.int32)[0])


@helper
def will_need_memory(address: int, size: int, page: int) -> None:
    _madvise(address - address % page, size + address % page, _WILL_NEED)


def _will_need_file(descriptor: int, offset: int, size: int) -> None:
    _fadvise(descriptor, offset, size, _FILE_WILL_NEED)


def _no_advice(descriptor: int, offset: int, size: int) -> None:
    """macOS has no `posix_fadvise`."""


_FILE_WILL_NEED: Any = getattr(os, "POSIX_FADV_WILLNEED", None)
will_need_file = helper(_no_advice if _FILE_WILL_NEED is None else _will_need_file)
