"""A disk cache for kernels that never serves stale code, and never fails.

numba's own cache watches only the kernel's file, although helpers and constants from other files are
compiled in. It also has no lock, so two compilations that share a name can get each other's code.
Here a file's name is a hash of all that decides the machine code, so equal names mean equal code.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numba
import xxhash
from numba.core.caching import FunctionCache, NullCache
from numba.extending import is_jitted


@cache
def source_hash(path: str) -> int:
    """Hash a source file. Later calls return the same hash, even if the file has changed."""
    return xxhash.xxh3_64_intdigest(Path(path).read_bytes())


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache of one kernel. A failure to load is a miss, and a failure to save costs only time."""

    def __init__(self, function: Callable[..., Any], shared_sources: list[int], *, allocates: bool) -> None:
        """`shared_sources` has the hashes of the source files that go into every kernel."""
        self._function = function
        self._shared_sources = shared_sources
        self._allocates = allocates

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):  # A damaged pickle can raise anything.
            files = self._files(signature, context)
            if self._allocates:
                return files.load_overload(signature, context)
            # The public method first imports all that numba can compile, which takes a quarter of a
            # second. Only code that allocates needs any of it.
            return files._load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(RuntimeError, OSError):  # No folder is writable, or the disk is full.
            files = self._files(signature, compiled.target_context)
            files.flush()  # The index may be damaged, and saving would read it.
            files.save_overload(signature, compiled)

    def _files(self, signature: Any, context: Any) -> Any:
        """Open numba's cache for one signature.

        numba names its files after the function, so it gets a copy whose name includes our hash.
        """
        machine = context.codegen().magic_tuple()  # the CPU's name and features
        settings = numba.__version__, numba.config.BOUNDSCHECK
        arguments = [_describe_type(each) for each in signature]
        ingredients = [machine, settings, arguments, self._shared_sources, *_ingredients(self._function)]
        tag = xxhash.xxh3_64_hexdigest(repr(ingredients).encode())
        renamed = FunctionType(self._function.__code__, self._function.__globals__)
        renamed.__qualname__ = f"{self._function.__name__}_{tag}"
        return FunctionCache(renamed)


def _describe_type(kind: Any) -> object:
    """Describe an argument's type, with the order of a named tuple's fields, which numba's name omits."""
    if isinstance(kind, numba.types.BaseNamedTuple):
        return kind.fields, [_describe_type(each) for each in kind]
    return str(kind)


def _ingredients(kernel: Callable[..., Any]) -> Iterator[object]:
    """The source files of a kernel and of all that it calls, and the constants that they use."""
    functions = [kernel]
    for function in functions:
        yield source_hash(function.__code__.co_filename)
        for value in _globals_used(function):
            if is_jitted(value):
                if value.py_func not in functions:
                    functions.append(value.py_func)
            elif isinstance(value, type):
                yield value.__name__, getattr(value, "_fields", None)
            elif not callable(value) and not isinstance(value, ModuleType):
                yield pickle.dumps(value)


def _globals_used(function: Callable[..., Any]) -> list[Any]:
    """The values of the global names in a function, and of those that it takes from a module."""
    names = function.__code__.co_names
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(value) for value in values if isinstance(value, ModuleType)]
    return values + [module[name] for module in modules for name in names if name in module]
