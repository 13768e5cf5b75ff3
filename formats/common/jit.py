"""How kernels are compiled, and the few machine operations that numba lacks."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from planfeed.formats.common.kernel_cache import KernelCache, source_hash

F = TypeVar("F", bound=Callable[..., Any])


def helper(function: F) -> F:
    """Compile a function that only kernels call, and that allocates and returns no array.

    Such a function needs no reference counts on its arguments, which would cost more than its work.
    """
    return cast(F, _compile(function, _nrt=False, no_cpython_wrapper=True))


def kernel(function: F) -> F:
    """Compile a function that Python calls and that runs without the GIL. Its code is cached on disk."""
    return _cached_kernel(function, allocates=True)


def lean_kernel(function: F) -> F:
    """Compile a kernel that allocates no array. It is quicker to compile, to load and to call."""
    return _cached_kernel(function, allocates=False)


def _cached_kernel(function: F, *, allocates: bool) -> F:
    compiled = _compile(function, _nrt=allocates, nogil=True)
    compiled._cache = KernelCache(function, [__file__], allocates=allocates)  # in place of `cache=True`
    return cast(F, compiled)


def _compile(function: Callable[..., Any], **options: bool) -> Any:
    # Hash the file as it is imported, since an upgrade may replace it before the first call compiles it.
    source_hash(function.__code__.co_filename)
    return numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)


def _operation(result: Any, arguments: list[Any], emit: Callable[..., Any]) -> Callable[..., Any]:
    """An operation for kernels, whose instructions `emit(builder, *values)` writes."""

    def describe(_context: Any, *given: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            unpacked = (builder.extract_value(values[0], i) for i in range(len(arguments)))
            return emit(builder, *map(context.cast, [builder] * len(given), unpacked, given, arguments))

        return result(types.StarArgTuple.from_types(given)), generate

    return cast(Callable[..., Any], intrinsic(describe))


def _product(builder: Any, a: Any, b: Any) -> Any:
    return builder.mul(builder.zext(a, ir.IntType(128)), builder.zext(b, ir.IntType(128)))


def _high_half(builder: Any, a: Any, b: Any) -> Any:
    return builder.trunc(builder.lshr(_product(builder, a, b), ir.IntType(128)(64)), ir.IntType(64))


def _product_below(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    return builder.icmp_unsigned("<", _product(builder, a, b), _product(builder, c, d))


def _prefetch(builder: Any, address: Any) -> Any:
    bytes_, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [bytes_, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, bytes_), word(0), word(3), word(1)])  # read, keep, data
    return address


def _array_at(_context: Any, address: Any, count: Any, dtype: Any) -> Any:
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        size = context.get_constant(_I64, context.get_abi_sizeof(item))
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[values[1]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(_I64, _I64, dtype), generate


_I64 = types.int64

# Kernels convert with this before arithmetic on unsigned values, where a mix can become a float.
int64 = cast(Callable[[Any], int], np.int64)

# scale(hash, n): a 64-bit hash as a number in [0, n), with no division.
scale: Callable[[int, int], int] = _operation(_I64, [_I64] * 2, _high_half)
# product_below(a, b, c, d): whether a * b < c * d, exactly. None may be negative.
product_below = _operation(types.boolean, [_I64] * 4, _product_below)
# lowest_bit(word): the number of the lowest bit that is set.
lowest_bit: Callable[[int], int] = _operation(
    _I64, [_I64], lambda builder, word: builder.cttz(word, ir.IntType(1)(0))
)
# prefetch(address): start loading a cache line. It never faults.
prefetch = _operation(_I64, [_I64], _prefetch)
# array_at(address, count, dtype): memory that something else keeps alive, as an array.
array_at: Callable[[int, int, Any], Any] = intrinsic(_array_at)
