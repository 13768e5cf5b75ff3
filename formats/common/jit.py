"""How kernels are compiled. A kernel is a function that numba turns into machine code."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from planfeed.formats.common import intrinsics
from planfeed.formats.common.kernel_cache import KernelCache, source_hash

F = TypeVar("F", bound=Callable[..., Any])

# An edit to either file may change the machine code of any kernel.
_SHARED_SOURCES = [source_hash(__file__), source_hash(intrinsics.__file__)]


def helper(function: F) -> F:
    """Compile a function that only kernels call, and that allocates and returns no array.

    Such a function needs no reference counts on its arguments, which would cost more than its work.
    """
    return cast(F, _compile(function, _nrt=False, no_cpython_wrapper=True))


def inlined_helper(function: F) -> F:
    """Compile a helper that is always inlined, since passing it a tuple of many arrays would be slow."""
    return cast(F, _compile(function, _nrt=False, no_cpython_wrapper=True, forceinline=True))


def kernel(function: F) -> F:
    """Compile a function that Python calls and that runs without the GIL. Its code is cached on disk."""
    return _cached_kernel(function, allocates=True)


def lean_kernel(function: F) -> F:
    """Compile a kernel that allocates no array. It is quicker to compile, to load and to call."""
    return _cached_kernel(function, allocates=False)


def _cached_kernel(function: F, *, allocates: bool) -> F:
    compiled = _compile(function, _nrt=allocates, nogil=True)
    compiled._cache = KernelCache(function, _SHARED_SOURCES, allocates=allocates)  # in place of `cache=True`
    # Before it looks in the cache, numba would import every installed extension, such as Awkward Array's.
    # That slows each rank's start, and no kernel takes their types. A real compilation still imports them.
    compiled._compilation_chain_init_hook = lambda: None
    return cast(F, compiled)


def _compile(function: Callable[..., Any], **options: bool) -> Any:
    # Hash the file as it is imported, since an upgrade may replace it before the first call compiles it.
    source_hash(function.__code__.co_filename)
    return numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)
