"""A disk cache for kernels that never serves stale code, and never fails.

numba's own cache watches only the kernel's file, although helpers and constants from other files are
compiled in. It also has no lock, so two compilations that share a name can get each other's code.
Here a file's name covers all that decides its machine code, so one name only ever has one content.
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
    """The hash of a source file when it was first asked for."""
    return xxhash.xxh3_64_intdigest(Path(path).read_bytes())


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache of one kernel. A failure to load is a miss, and a failure to save costs only time."""

    def __init__(self, function: Callable[..., Any], also: list[str], *, allocates: bool) -> None:
        """`also` lists the source files that go into every kernel."""
        self._function = function
        self._also = [source_hash(path) for path in also]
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
        """numba's cache for one signature. It takes the files' name from the function that it is given."""
        machine = context.codegen().magic_tuple()  # the CPU's name and features
        settings = numba.__version__, numba.config.BOUNDSCHECK
        arguments = [_describe_type(each) for each in signature]
        ingredients = [machine, settings, arguments, self._also, *_ingredients(self._function)]
        tag = xxhash.xxh3_64_hexdigest(repr(ingredients).encode())
        renamed = FunctionType(self._function.__code__, self._function.__globals__)
        renamed.__qualname__ = f"{self._function.__name__}_{tag}"
        return FunctionCache(renamed)


def _describe_type(kind: Any) -> object:
    """An argument's type. numba's name for a named tuple leaves out the order of its fields."""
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
