"""Reading and checking the values that users give, in the same way for a config, a flag and an argument."""

import re
from collections.abc import Collection, Iterable
from fractions import Fraction
from numbers import Integral, Real

from planfeed.formats.errors import PlanfeedError, brief, choices

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?([a-z]*)", re.ASCII)
_LONGEST = 400  # characters; Python refuses to convert very long numbers
_UNITS = {"": 1, "b": 10**9} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in [("", 1000), ("b", 1000), ("ib", 1024)]
}
_BYTE_UNITS = _UNITS | {"b": 1}


def read_number(value: object, *, in_bytes: bool = False) -> Fraction | None:
    """Parse a number that may have a unit, or return None if the value is no number.

    `B` means a billion in a count, and bytes in a size.

    >>> int(read_number("512B")), int(read_number("512B", in_bytes=True))
    (512000000000, 512)
    >>> [int(read_number(each)) for each in ("1_000", 1e3, "2.5k", "1KiB")], read_number("1,5")
    ([1000, 1000, 2500, 1024], None)
    """
    if isinstance(value, bool) or not isinstance(value, str | Real):
        return None
    try:
        text = str(value).strip().lower().replace("_", "")
    except ValueError:  # It is too long even to print.
        return None
    match = _NUMBER.fullmatch(text) if len(text) <= _LONGEST else None
    units = _BYTE_UNITS if in_bytes else _UNITS
    return Fraction(match[1]) * units[match[2]] if match and match[2] in units else None


def whole_number(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PlanfeedError(f"{name} must be a whole number of at least {least}, not {brief(value)}.")
    return int(value)


def names_in(argument: str, value: object) -> tuple[str, ...]:
    """Accept one name or a list of names, and return a tuple."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise PlanfeedError(f"{argument} must be a name or a list of names, not {brief(value)}.")
    return tuple(map(str, names))


def one_of(argument: str, value: object, valid: Collection[str]) -> None:
    """Refuse a value that is not among the `valid` names."""
    if not isinstance(value, str) or value not in valid:
        raise PlanfeedError(f"{argument}: {brief(value)} is not a choice here. {choices(value, valid)}")
