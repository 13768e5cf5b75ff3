"""Computing a condition over some records' columns, with `pyarrow.compute`.

Null follows SQL's logic: most operators give null for it, and a record passes only where the whole
condition is true. Whole numbers stay exact and round down as Python's do. Dividing by zero gives null.
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import brief
from planfeed.planner.config.condition import Condition, ConditionError, Term

Value: TypeAlias = Any  # an Arrow array with one element a record, or an Arrow scalar for a literal

_TEXT = "text"
_NUMBER = "a number"
_BOOLEAN = "true or false"
_ANY_INTEGER = pa.decimal128(20, 0)  # holds both int64 and uint64


class _MisuseError(Exception):
    """An operator got values that it cannot take. `_value` adds its position in the condition."""


def passing(condition: Condition, columns: Mapping[str, Value], count: int) -> Array:
    """Whether each of `count` records passes. `columns` has an array for each of `condition.names`."""
    result = _value(condition, condition.root, columns)
    if _kind(result) not in (_BOOLEAN, None):
        problem = (
            f"this is {_kind(result)}, and a condition must be true or false. Compare it with something."
        )
        raise ConditionError(condition.text, condition.root.position, problem)
    if isinstance(result, pa.Scalar):
        return np.full(count, bool(result.as_py()))
    return np.asarray(result.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False))


def check_types(condition: Condition, types: Mapping[str, pa.DataType]) -> None:
    """Raise the `ConditionError` that columns of these types would cause, before any is read."""
    passing(condition, {name: pa.array([], types[name]) for name in condition.names}, 0)


def _value(condition: Condition, term: Term, columns: Mapping[str, Value]) -> Value:
    if term.operator == "column":
        return columns[term.value]
    if term.operator == "literal":
        return _scalar(term.value)
    # A generator, so that a long chain of `or` holds two operands at a time.
    operands = (_value(condition, operand, columns) for operand in term.operands)
    try:
        if term.operator in _BINARY:
            return reduce(_BINARY[term.operator], operands)
        return _UNARY[term.operator](next(operands), *term.value or ())
    except _MisuseError as error:
        raise ConditionError(condition.text, term.position, f"`{term.operator}` {error}.") from None
    except pa.ArrowInvalid as error:
        problem = (
            f"`{term.operator}` gives a whole number that does not fit in 64 bits. Multiply by 1.0 first."
        )
        raise ConditionError(condition.text, term.position, problem) from error


def _scalar(literal: Any) -> Value:
    return pa.scalar(literal, pa.uint64() if isinstance(literal, int) and literal >= 2**63 else None)


def _kind(value: Value) -> str | None:
    """None for a column that holds only nulls, which fits every operator."""
    if pa.types.is_null(value.type):
        return None
    if pa.types.is_boolean(value.type):
        return _BOOLEAN
    return _NUMBER if pa.types.is_integer(value.type) or pa.types.is_floating(value.type) else _TEXT


def _expect(kind: str, value: Value) -> Value:
    if _kind(value) is None:
        return value.cast({_TEXT: pa.string(), _NUMBER: pa.int64(), _BOOLEAN: pa.bool_()}[kind])
    if _kind(value) != kind:
        raise _MisuseError(f"needs {kind}, and gets {_kind(value)}")
    return value


def _logic(function: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
    return function(_expect(_BOOLEAN, left), _expect(_BOOLEAN, right))


def _compare(function: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
    if _kind(left) is None or _kind(right) is None:
        return pa.scalar(None, pa.bool_())
    if _kind(left) != _kind(right):
        raise _MisuseError(f"cannot compare {_kind(left)} with {_kind(right)}")
    if _kind(left) == _NUMBER:
        left, right = _in_one_type(left, right, mixed_integers=_ANY_INTEGER)
    return function(left, right)


def _in_one_type(left: Value, right: Value, mixed_integers: pa.DataType) -> tuple[Value, Value]:
    """Two numbers in a common type. A literal takes a float column's, so a float32 0.7 equals `0.7`."""
    columns = [value for value in (left, right) if not isinstance(value, pa.Scalar)]
    literals = [value for value in (left, right) if isinstance(value, pa.Scalar)]
    if columns and all(column.type == pa.float32() for column in columns):
        common = pa.float32()
    elif pa.types.is_floating(left.type) or pa.types.is_floating(right.type):
        common = pa.float64()
    elif left.type == right.type:
        return left, right
    elif len(columns) == 1 and columns[0].type == pa.uint64() and (literals[0].as_py() or 0) >= 0:
        common = pa.uint64()
    else:
        common = mixed_integers
    may_round = pa.types.is_floating(common)
    return left.cast(common, safe=not may_round), right.cast(common, safe=not may_round)


def _arithmetic(function: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
    return function(*_in_one_type(_expect(_NUMBER, left), _expect(_NUMBER, right), mixed_integers=pa.int64()))


def _as_float(number: Value) -> Value:
    return number if pa.types.is_floating(number.type) else number.cast(pa.float64(), safe=False)


def _null_for_zero(divisor: Value) -> Value:
    return pc.if_else(pc.equal(divisor, pa.scalar(0, divisor.type)), pa.scalar(None, divisor.type), divisor)


def _divide(left: Value, right: Value) -> Value:
    return pc.divide(_as_float(left), _as_float(_null_for_zero(right)))


def _floor_divide(left: Value, right: Value) -> Value:
    if pa.types.is_floating(left.type):
        return pc.floor(_divide(left, right))
    toward_zero = pc.divide_checked(left, _null_for_zero(right))
    zero = pa.scalar(0, left.type)
    is_inexact = pc.not_equal(pc.multiply(toward_zero, right), left)
    is_negative = pc.xor(pc.less(left, zero), pc.less(right, zero))
    return pc.subtract(toward_zero, pc.and_(is_inexact, is_negative).cast(left.type))


def _remainder(left: Value, right: Value) -> Value:
    return pc.subtract(left, pc.multiply(_floor_divide(left, right), right))


def _is_fixed(value: Value) -> bool:
    """Whether a value is the same for every record, and not null."""
    return isinstance(value, pa.Scalar) and value.is_valid


def _power(base: Value, exponent: Value) -> Value:
    """A whole number to a fixed power of 0 to 63 stays whole, or `id % 2**4` would lose its low bits."""
    if pa.types.is_integer(base.type) and _is_fixed(exponent) and 0 <= exponent.as_py() < 64:
        if not _is_fixed(base):
            return pc.power_checked(base, exponent)
        if -(2**63) <= (power := base.as_py() ** exponent.as_py()) < 2**64:
            return _scalar(power)
    return pc.power(_as_float(base), _as_float(exponent))


def _is_in(value: Value, *literals: Any) -> Value:
    """As SQL's `IN`: null for a null value, and for one that is not found if the list holds a null."""
    if (kind := _kind(value)) is None:
        return pa.scalar(None, pa.bool_())
    members = [literal for literal in literals if literal is not None]
    for member in {type(member): member for member in members}.values():
        if _kind(_scalar(member)) != kind:
            raise _MisuseError(f"cannot compare {kind} with {brief(member)}")
    if pa.types.is_floating(value.type):
        value = pc.add(value, pa.scalar(0, value.type))  # `is_in` tells -0.0 from 0.0, and this does not.
        members = [float(member) + 0.0 for member in members]
    elif kind == _NUMBER:
        limits = np.iinfo(str(value.type))
        members = [
            int(member) for member in members if limits.min <= member <= limits.max and member % 1 == 0
        ]
    found = pc.is_in(value, value_set=pa.array(members, value.type))
    is_known = found if None in literals else pc.is_valid(value)
    return pc.if_else(is_known, found, pa.scalar(None, pa.bool_()))


def _matches(function: Callable[..., Value], text: Value, *patterns: str) -> Value:
    return reduce(pc.or_kleene, (function(_expect(_TEXT, text), pattern) for pattern in patterns))


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "and": partial(_logic, pc.and_kleene),
    "or": partial(_logic, pc.or_kleene),
    "==": partial(_compare, pc.equal),
    "!=": partial(_compare, pc.not_equal),
    "<": partial(_compare, pc.less),
    "<=": partial(_compare, pc.less_equal),
    ">": partial(_compare, pc.greater),
    ">=": partial(_compare, pc.greater_equal),
    "+": partial(_arithmetic, pc.add_checked),
    "-": partial(_arithmetic, pc.subtract_checked),
    "*": partial(_arithmetic, pc.multiply_checked),
    "/": partial(_arithmetic, _divide),
    "//": partial(_arithmetic, _floor_divide),
    "%": partial(_arithmetic, _remainder),
    "**": partial(_arithmetic, _power),
}
# These take one value, and then the term's literals.
_UNARY: dict[str, Callable[..., Value]] = {
    "not": lambda value: pc.invert(_expect(_BOOLEAN, value)),
    "is None": pc.is_null,
    "in": _is_in,
    "startswith": partial(_matches, pc.starts_with),
    "endswith": partial(_matches, pc.ends_with),
    "contains": partial(_matches, pc.match_substring),
}
