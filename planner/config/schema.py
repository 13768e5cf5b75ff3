"""The types that a config's settings are made of. `formats/common/decode.py` checks values against them."""

from fractions import Fraction
from typing import Annotated

import msgspec
from msgspec import Meta

from planfeed.formats.shards.shard import MAX_TOKEN_ID
from planfeed.planner.config.condition import parse_condition

Count = Annotated[int, Meta(ge=1, le=2**62)]
Number = Annotated[int, Meta(ge=0, le=2**62)]
Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Bytes = Annotated[int, Meta(ge=0, le=2**62, extra={"in_bytes": True})]  # `512B` is 512
ByteLimit = Annotated[int, Meta(ge=1, le=2**62, extra={"in_bytes": True})]
TokenId = Annotated[int, Meta(ge=0, le=MAX_TOKEN_ID)]
Name = Annotated[str, Meta(min_length=1)]
Uri = Annotated[str, Meta(min_length=1, extra={"variables": True})]  # `${NAME}` is replaced in it
ConditionText = Annotated[str, Meta(min_length=1, extra={"check": parse_condition})]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    def _at_most_one(self, *names: str) -> None:
        given = [f"`{name}`" for name in names if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} exclude each other. Keep one.")


def exact(number: float) -> Fraction:
    """The decimal that the user wrote: 0.1 is one tenth."""
    return Fraction(str(number))
