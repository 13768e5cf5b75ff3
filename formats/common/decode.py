"""Decoding plain values, as YAML gives them, into typed settings. Errors give the key's path.

A struct that lists a class in `passes_down` also accepts that class's keys, as defaults for the
structs inside it. A type's `Meta(extra=...)` may have one of these:

    variables   `${NAME}` in the text is replaced by that environment variable
    in_bytes    the number is a size, so `512B` is 512
    unit        what the number counts, for errors
    or_digit    the switch may be 1 or 0
    as_given    the keys and values are passed on unchecked
    check       a function that raises `PlanfeedError` for a bad value
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, TypeVar, cast

from msgspec import inspect

from planfeed.formats.common.values import read_number
from planfeed.formats.errors import PlanfeedError, brief, choices

T = TypeVar("T")

_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?", re.ASCII)
_DIGITS = re.compile(r"[0-9]{1,20}")
_SWITCHES = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_NOT_FINITE = ("nan", "inf", "-inf")  # YAML writes them with a dot.
_MISFIT = object()  # what `_fit` returns for a value that is not of the type
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_KEY_LIKE = re.compile(r"[a-z]+([A-Z_-][a-z]+)*")


class Pairs(list[tuple[str, Any]]):
    """A mapping as it was written, so that a repeated key can be reported with its path."""


class Unquoted(str):
    """Text that had no quotes in its file, and so may be meant as a number."""


@dataclass(frozen=True)
class ConfigValue:
    """A value, and where the user wrote it."""

    value: Any
    path: str  # the key path, such as sources.web.files[0]
    is_secret: bool = False  # If so, errors quote no value, nor a key that may be a misplaced secret.

    @property
    def instead(self) -> str:
        """The end of an "expected X" error, which quotes the value that was found."""
        return "" if self.is_secret else f", not {brief(self.value)}"

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, Mapping | Pairs)

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, list | tuple | range) and not self.is_mapping

    @property
    def text(self) -> str:
        try:
            return str(self.value)
        except ValueError:  # Python prints no integer of over 4,300 digits.
            raise self.error("a number here has too many digits.") from None

    def error(self, problem: str) -> PlanfeedError:
        return PlanfeedError(f"{self.path or 'The config'}: {problem}")

    def entries(self) -> dict[str, "ConfigValue"]:
        if not self.is_mapping:
            raise self.error(f"expected keys and values{self.instead}.")
        entries: dict[str, ConfigValue] = {}
        for key, value in self.value if isinstance(self.value, Pairs) else self.value.items():
            name = ConfigValue(key, self.path).text
            entry = ConfigValue(value, self._path_of(name), self.is_secret)
            if entries.setdefault(name, entry) is not entry:
                raise entry.error("this key is repeated. Keep one.")
        return entries

    def _path_of(self, key: str) -> str:
        if self.is_secret and not _KEY_LIKE.fullmatch(key):
            return self.path
        return f"{self.path}.{key}" if self.path else key


def build(kind: type[T], given: ConfigValue, defaults: Mapping[str, ConfigValue]) -> T:
    """Decode `given` as the struct or dataclass `kind`. `defaults` has the keys that its parents pass down.

    If `kind` has a method `expand(given)`, that turns a short form, such as a bare path, into entries.
    """
    entries = cast(dict[str, ConfigValue], getattr(kind, "expand", ConfigValue.entries)(given))
    declared = fields(cast(type, kind))
    passed = {
        name: field for inner in getattr(kind, "passes_down", ()) for name, field in fields(inner).items()
    }
    for name, entry in entries.items():
        if name not in declared | passed:
            raise entry.error(f"unknown key. {choices(name, declared | passed)}")
        if name not in declared:  # Check it even if everything below overrides it.
            _convert(passed[name].type, entry, {})
    below = {**defaults, **{name: entry for name, entry in entries.items() if name in passed}}

    values = {}
    for name, field in declared.items():
        if found := entries.get(name) or defaults.get(name):
            values[field.name] = _convert(field.type, found, below)
        elif field.required:
            raise given.error(f"`{name}` is missing.")
    try:
        return kind(**values)
    except ValueError as error:  # from the struct's own checks
        raise given.error(str(error)) from error


@cache
def fields(kind: type) -> dict[str, inspect.Field]:
    return {field.encode_name: field for field in cast(inspect.StructType, inspect.type_info(kind)).fields}


@contextmanager
def naming_key(key_path: str) -> Iterator[None]:
    """Start the message of a `PlanfeedError` with the path of the key that caused it."""
    try:
        yield
    except PlanfeedError as error:
        raise PlanfeedError(f"{key_path}: {error}") from None


def expand_variables(text: str, key_path: str) -> str:
    """Replace each `${NAME}` by that environment variable."""

    def value_of(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise PlanfeedError(f"{key_path}: the environment variable {match[1]} is not set. Set it.")
        return os.environ[match[1]]

    return _VARIABLE.sub(value_of, text)


def _convert(kind: inspect.Type, given: ConfigValue, defaults: Mapping[str, ConfigValue]) -> Any:
    """Decode a value as the first type of a union that it fits, or raise an error that lists the types."""
    options = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    for option in options:
        if (value := _fit(option, given, defaults)) is not _MISFIT:
            return value
    wanted = " or ".join(_describe(option) for option in options if not isinstance(option, inspect.NoneType))
    # A mapping is never quoted: it may be a login that was put under `store` instead of `storage`.
    instead = ", not keys and values" if given.is_mapping else given.instead
    remedy = " Text with braces or a colon needs quotes." if given.is_mapping and wanted == "text" else ""
    raise given.error(f"expected {wanted}{instead}.{remedy}")


def _fit(kind: inspect.Type, given: ConfigValue, defaults: Mapping[str, ConfigValue]) -> Any:
    """Decode a value as one type, or return `_MISFIT`."""
    value = os.fspath(given.value) if isinstance(given.value, os.PathLike) else given.value
    match kind:
        case inspect.Metadata(type=inspect.IntType() as whole, extra={"in_bytes": True}):
            return _fit_number(whole, read_number(value, in_bytes=True))
        case inspect.Metadata(extra={"or_digit": True}):
            return {"0": False, "1": True}.get(given.text, _fit(kind.type, given, defaults))
        case inspect.Metadata(extra={"as_given": True}):
            return value if given.is_mapping else _MISFIT
        case inspect.Metadata(extra={"variables": True}):
            text = _fit(kind.type, given, defaults)
            return text if text is _MISFIT else expand_variables(text, given.path)
        case inspect.Metadata(extra={"check": check}):
            if (fitted := _fit(kind.type, given, defaults)) is not _MISFIT:
                with naming_key(given.path):
                    check(fitted)
            return fitted
        case inspect.Metadata():
            return _fit(kind.type, given, defaults)
        case inspect.AnyType():
            return plain(given)
        case inspect.NoneType() if value is None:
            return None
        case inspect.BoolType():
            return _SWITCHES.get(given.text.lower(), _MISFIT)
        case inspect.StrType() if isinstance(value, str) and "\0" not in value:
            return str(value) if len(value) >= (kind.min_length or 0) else _MISFIT
        case inspect.FloatType(ge=None, gt=None) if given.text.lower().replace(".", "") in _NOT_FINITE:
            return float(given.text.replace(".", ""))
        case inspect.IntType() | inspect.FloatType():
            return _fit_number(kind, read_number(value))
        case inspect.LiteralType() if value is not None:
            if matches := [option for option in kind.values if str(option) == given.text]:
                return matches[0]
            subject = "its value" if given.is_secret else brief(value)
            raise given.error(f"{subject} is unknown. {choices(value, map(str, kind.values))}")
        case inspect.StructType() if given.is_mapping or (value is not None and hasattr(kind.cls, "expand")):
            return build(kind.cls, given, defaults)
        case inspect.DictType() if given.is_mapping:
            for key in given.entries() if isinstance(kind.key_type, inspect.Metadata) else ():
                _convert(kind.key_type, ConfigValue(key, given.path), defaults)
            return {key: _convert(kind.value_type, entry, defaults) for key, entry in given.entries().items()}
        case inspect.TupleType() if given.is_list and len(value) == len(kind.item_types):
            return tuple(map(_convert, kind.item_types, _items(given), [defaults] * len(value)))
        case inspect.ListType() if given.is_list and (integers := _fitting_integers(kind.item_type, value)):
            return integers
        case inspect.ListType() if value is not None:
            items = _items(given) if given.is_list else [given]  # One item needs no brackets.
            if len(items) < (kind.min_length or 0):
                raise given.error("the list is empty.")
            return [_convert(kind.item_type, item, defaults) for item in items]
    return _MISFIT


def plain(given: ConfigValue) -> Any:
    """Convert a value that has no declared type to what JSON can hold."""
    if given.is_mapping:
        return {key: plain(entry) for key, entry in given.entries().items()}
    if given.is_list:
        return list(map(plain, _items(given)))
    if isinstance(given.value, Unquoted) and _JSON_NUMBER.fullmatch(given.value):
        return json.loads(given.value)
    if not isinstance(given.value, str | int | float | None):
        raise given.error(f"expected text, a number, a list or keys and values{given.instead}.")
    text = given.text  # This refuses a number with too many digits to be written as JSON.
    return text if isinstance(given.value, str) else given.value


def _fitting_integers(kind: inspect.Type, values: Any) -> list[int] | None:
    """A quick way through a list of plain integers, which may hold millions of record numbers.

    Returns None if the items have to be converted one by one, as for `2k` or to report an error.
    """
    if not isinstance(kind, inspect.IntType):
        return None
    types = set(map(type, values))
    if types != {int} and not (types == {Unquoted} and all(map(_DIGITS.fullmatch, values))):
        return None
    integers = list(map(int, values))
    extremes = min(integers), max(integers)
    return integers if all(_fit_number(kind, Fraction(each)) is not _MISFIT for each in extremes) else None


def _fit_number(kind: inspect.IntType | inspect.FloatType, number: Fraction | None) -> Any:
    if number is None or abs(number) >= 2**64:
        return _MISFIT
    if number.denominator != 1 and isinstance(kind, inspect.IntType):
        return _MISFIT
    value = int(number) if number.denominator == 1 else float(number)
    too_low = (kind.ge is not None and value < kind.ge) or (kind.gt is not None and value <= kind.gt)
    return _MISFIT if too_low or (kind.le is not None and value > kind.le) else value


def _describe(kind: inspect.Type, unit: str | None = None) -> str:
    """Say in words which values a type accepts, for an error."""
    match kind:
        case inspect.Metadata():
            return _describe(kind.type, (kind.extra or {}).get("unit"))
        case inspect.IntType() | inspect.FloatType():
            limits = {"at least": kind.ge, "above": kind.gt, "at most": kind.le}
            bounds = " and ".join(f"{words} {n:,}" for words, n in limits.items() if n is not None)
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            noun += f" of {unit}" if unit else ""
            return f"{noun} ({bounds})" if bounds else noun
        case inspect.LiteralType():
            return " or ".join(map(str, kind.values))
        case inspect.StructType():
            keys = (f"{field.encode_name}: ..." for field in kind.fields if field.required)
            return "{" + ", ".join(keys) + "}"
        case inspect.TupleType():
            return f"a list of {len(kind.item_types)} items"
    nouns = {inspect.BoolType: "true or false", inspect.StrType: "text", inspect.ListType: "a list"}
    return nouns.get(type(kind), "keys and values")


def _items(given: ConfigValue) -> list[ConfigValue]:
    return [ConfigValue(item, f"{given.path}[{i}]", given.is_secret) for i, item in enumerate(given.value)]
