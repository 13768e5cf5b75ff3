"""Comparing settings in the JSON form in which plans and locks record them."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from planfeed.formats.common.hashing import digest_of

_MOST_SHOWN = 200  # characters of a value, in a message


def is_same_setting(before: Any, after: Any) -> bool:
    return digest_of(before) == digest_of(after)  # With `==`, `eos: 0` would equal `eos: false`.


def changed_settings(
    before: Mapping[str, Any], after: Mapping[str, Any], ignored: Collection[str] = ()
) -> Iterator[tuple[str, Any, Any]]:
    """Each key whose value differs, with its old and new value. A missing key counts as None.

    >>> list(changed_settings({"eos": 0, "bos": None, "seed": 1}, {"eos": False}, ignored=["seed"]))
    [('eos', 0, False)]
    """
    for key in {**before, **after}:
        if key not in ignored and not is_same_setting(before.get(key), after.get(key)):
            yield key, before.get(key), after.get(key)


def shown(value: Any) -> str:
    return json.dumps(value)[:_MOST_SHOWN]
