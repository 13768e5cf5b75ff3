"""Numbers as people write them, the same in a config, a flag and an argument."""

import re
from fractions import Fraction
from numbers import Real

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?([a-z]*)", re.ASCII)
_LONGEST = 400  # characters; Python refuses to convert very long numbers
_UNITS = {"": 1, "b": 10**9} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in [("", 1000), ("b", 1000), ("ib", 1024)]
}
_BYTE_UNITS = _UNITS | {"b": 1}


def read_number(value: object, *, in_bytes: bool = False) -> Fraction | None:
    """The number, or None if the value spells none. `B` is a billion in a count, and one in a size in bytes.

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
