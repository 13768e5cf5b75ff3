"""The hashes behind every order, digest and checksum. Changing one changes every plan.

A hash is an int64 wherever it is passed or stored, because numba and NumPy turn a mix of signed and
unsigned 64-bit integers into floats.
"""

import json

import numpy as np
import xxhash

from planfeed.formats.common.intrinsics import int64
from planfeed.formats.common.jit import helper

# SplitMix64's increment and its two multipliers.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)


@helper
def fold(state: int, value: int) -> int:
    """Hash `value` into `state`: one step of SplitMix64 on their exclusive or."""
    x = (np.uint64(state) ^ np.uint64(value)) + _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * _FIRST
    x = (x ^ (x >> np.uint64(27))) * _SECOND
    return int64(x ^ (x >> np.uint64(31)))


def digest_of(*parts: object) -> str:
    """Hash some JSON values to 32 hex digits. The order of a mapping's keys does not matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())


def key_of(*parts: object) -> int:
    """Derive the 64-bit key for one decision, such as `key_of(seed, "order", "web")`."""
    return int.from_bytes(bytes.fromhex(digest_of(*parts))[:8], "big", signed=True)


def as_hex(value: int) -> str:
    return f"{int(value) % 2**64:016x}"
