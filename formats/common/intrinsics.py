"""Machine operations that numba lacks, for use in kernels. The end of the file lists them."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I64 = types.int64


def _operation(result: Any, arguments: list[Any], emit: Callable[..., Any]) -> Callable[..., Any]:
    """Make an intrinsic. `emit(builder, *values)` writes its LLVM instructions."""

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
    pointer = ir.IntType(8).as_pointer()
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    # The flags say: for reading, into every level of the cache, as data.
    builder.call(function, [builder.inttoptr(address, pointer), flag(0), flag(3), flag(1)])
    return address


def _array_at(_context: Any, address: Any, count: Any, dtype: Any) -> Any:
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        item = context.get_data_type(kind.dtype)
        size = context.get_constant(_I64, context.get_abi_sizeof(item))
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[values[1]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(_I64, _I64, dtype), generate


# Kernels convert with this before arithmetic on unsigned values, where a mix can become a float.
int64 = cast(Callable[[Any], int], np.int64)

# scale(hash, n): a 64-bit hash as a number in [0, n), with no division.
scale: Callable[[int, int], int] = _operation(_I64, [_I64] * 2, _high_half)
# product_below(a, b, c, d): whether a * b < c * d, without overflow. No argument may be negative.
product_below = _operation(types.boolean, [_I64] * 4, _product_below)
# lowest_bit(word): the number of the lowest bit that is set.
lowest_bit: Callable[[int], int] = _operation(
    _I64, [_I64], lambda builder, word: builder.cttz(word, ir.IntType(1)(0))
)
# prefetch(address): start loading a cache line. It never faults.
prefetch = _operation(_I64, [_I64], _prefetch)
# array_at(address, count, dtype): memory that something else keeps alive, as an array.
array_at: Callable[[int, int, Any], Any] = intrinsic(_array_at)
