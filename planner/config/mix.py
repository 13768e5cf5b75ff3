"""A stage's mix, as the config writes it. steps/weights.py turns a mix into weights."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Annotated, NamedTuple

from msgspec import Meta

from planfeed.formats.common.decode import ConfigValue
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.config.schema import Settings, exact

Weight = Annotated[float, Meta(ge=0)]


class GroupWeight(Settings, frozen=True, kw_only=True):
    """A group's weight, and how it is divided among its members."""

    weight: Weight
    temperature: Annotated[float, Meta(gt=0)] | None = None
    mix: "Mix | None" = None  # Its names leave out the group's.

    def __post_init__(self) -> None:
        self._at_most_one("temperature", "mix")

    @staticmethod
    def expand(given: ConfigValue) -> dict[str, ConfigValue]:
        """The top level's `mix` is a default for stages, and must not become a group's inner one."""
        if not given.is_mapping:
            raise given.error(f"expected a number (at least 0){given.instead}.")
        return {"mix": ConfigValue(None, given.path)} | given.entries()


Mix = dict[str, Weight | GroupWeight]


class MixEntry(NamedTuple):
    """One source or group that a mix names."""

    key_path: str
    name: str  # in full
    share: Fraction  # of the whole stage
    temperature: float | None
    has_inner_mix: bool  # If so, the entries that follow divide its share.


def entries_of(
    mix: Mapping[str, float | GroupWeight], key_path: str, group: MixEntry | None = None
) -> Iterator[MixEntry]:
    """The entries of a mix and of its inner mixes. `group` is the entry that holds `mix`, if any does."""
    weights = {
        key: value if isinstance(value, GroupWeight) else GroupWeight(weight=value)
        for key, value in mix.items()
    }
    total = sum(exact(given.weight) for given in weights.values())
    if not total:
        raise PlanfeedError(f"{key_path}: no source has a weight above 0.")
    for key, given in weights.items():
        entry = MixEntry(
            key_path=f"{key_path}.{key}",
            name=f"{group.name}/{key}" if group else key,
            share=exact(given.weight) / total * (group.share if group else 1),
            temperature=given.temperature,
            has_inner_mix=given.mix is not None,
        )
        yield entry
        if given.mix is not None:
            yield from entries_of(given.mix, f"{entry.key_path}.mix", entry)
