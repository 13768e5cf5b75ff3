"""The part of the config that ingest reads: which files, and what their records hold."""

import math
import re
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from planfeed.formats.common.decode import ConfigValue, fields
from planfeed.formats.readers.charsets import check_encoding
from planfeed.formats.shards.shard import FIELD_DTYPES
from planfeed.planner.config.column_patterns import columns_in, is_pattern
from planfeed.planner.config.roles import check_roles
from planfeed.planner.config.schema import (
    ByteLimit,
    Bytes,
    ConditionText,
    Count,
    Name,
    Number,
    Settings,
    Size,
    TokenId,
    Uri,
)
from planfeed.planner.layouts import LAYOUTS

Factor = Annotated[float, Meta(gt=0, le=10**9)]

# The three ways to say where an input's files are, and the other keys that go with each way.
_FILE_KEYS = {
    "files": (),
    "manifest": ("split", "curriculum_stages"),
    "dataset": ("split", "subset", "revision"),
}
_MAX_DIMS = 30  # of a field
_TOKEN_KEYS = ("text", "tokens", "loss_mask", "labels", "prompt", "messages", "turns", "tools", "bos", "eos")
PATTERN_KEYS = ("prompt", "response", "chosen", "rejected", "system")


class FileEntry(Settings, frozen=True, kw_only=True):
    """An entry of `files`: a path, folder or glob, or one file with what is declared of it."""

    uri: Uri
    size_bytes: Bytes | None = None
    rows: Number | None = None
    etag: str | None = None

    @staticmethod
    def expand(given: ConfigValue) -> dict[str, ConfigValue]:
        return given.entries() if given.is_mapping else {"uri": given}


class Field(Settings, frozen=True, kw_only=True):
    """One array of a batch, and the column that it comes from."""

    name: Name
    from_: Name | None = msgspec.field(name="from", default=None)
    dtype: Literal["i32", "i64", "f32", "f64", "bool"]
    length: Size | None = None
    shape: Annotated[list[Size], Meta(min_length=1)] | None = None
    pad: bool | int | float = 0

    def __post_init__(self) -> None:
        self._at_most_one("length", "shape")
        if math.prod(self.dims) >= 2**31 or len(self.dims) > _MAX_DIMS:
            raise ValueError(f"a shape of {list(self.dims)} is too large. Keep it under 2^31 values.")
        if self.dtype[0] == "i":
            limits = np.iinfo(FIELD_DTYPES[self.dtype])
            if not limits.min - 1 < self.pad < limits.max + 1:
                raise ValueError(f"`pad` is {self.pad}, which does not fit {self.dtype}.")

    @property
    def column(self) -> str:
        return self.from_ or self.name

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape of one record's value; () for a scalar."""
        return (self.length,) if self.length else tuple(self.shape or ())


class ChatColumns(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """A conversation made of plain columns. Each message is a column, or text with {columns} in it."""

    system: Name | None = None
    history: Name | None = None  # a column of earlier turns, as [question, answer]
    user: Name
    assistant: Name | None = None  # A pair has `chosen` and `rejected` in its place.

    def __post_init__(self) -> None:
        _check_patterns(self, ("system", "user", "assistant"))
        if is_pattern(self.history or ""):
            raise ValueError("`history` is the name of a column, and takes no braces.")


def _check_patterns(settings: Settings, names: tuple[str, ...]) -> None:
    for name in names:
        try:
            columns_in(getattr(settings, name) or "")
        except ValueError as error:
            raise ValueError(
                f"`{name}` is not text with {{columns}} in it: {error}. Write a plain brace twice."
            ) from None


class InputOptions(Settings, frozen=True, kw_only=True):
    """Keys of an input that may also stand in its source or at the top level."""

    format: Name | None = None
    fields: Annotated[list[Field], Meta(min_length=1)] | None = None
    bos: bool | TokenId | None = None
    eos: bool | TokenId | None = None
    special_tokens: bool | None = None
    strip_tokens: list[TokenId] = []
    min_tokens: Number = 1
    too_long: Literal["split", "truncate", "drop", "error"] | None = None
    on_error: Literal["fail", "skip"] = "fail"
    identity: Literal["content", "index"] = "content"
    preprocess: Name | None = None
    columns: list[Name] | None = None
    subsample: Annotated[float, Meta(gt=0, le=1)] | None = None
    holdout_by: Name | None = None
    layout: Literal["decoder_only", "encoder_decoder", "preference"] = "decoder_only"
    target_responses: Literal["all", "last"] | None = None
    target_prompts: Name = "none"
    split_turns: bool = False
    roles: dict[str, Name] = {}
    chat_template: Name | None = None
    template_kwargs: dict[str, Any] = {}
    # The keys below apply to some formats only.
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"] | None = None
    separator: TokenId | None = None
    record_length: Size | None = None
    records: Literal["file", "paragraph", "line"] | None = None
    delimiter: Name | None = None
    header_line: Size | None = None
    quotes: bool | None = None
    encoding: Name | None = None
    records_key: Name | None = None


class SharedInputOptions(InputOptions, frozen=True, kw_only=True):
    """Keys of an input that may also stand in its source."""

    upsample: dict[ConditionText, Factor] | None = None


class Input(SharedInputOptions, frozen=True, kw_only=True):
    files: Annotated[list[FileEntry], Meta(min_length=1)] = []
    manifest: Uri | None = None
    dataset: Uri | None = None
    split: Name | None = None
    curriculum_stages: list[Name] = []
    subset: Name | None = None
    revision: Name | None = None
    text: Name | None = None
    tokens: Name | None = None
    loss_mask: Name | None = None
    labels: Name | None = None
    prompt: Name | None = None
    response: Name | None = None
    messages: ChatColumns | Annotated[list[Name], Meta(min_length=1)] | None = None
    system: Name | None = None
    chosen: Name | None = None
    rejected: Name | None = None
    tools: Name | None = None
    turns: Name | None = None
    attributes: Annotated[list[Uri], Meta(min_length=1)] | None = None
    where: ConditionText | None = None
    repeat: Factor | None = None
    choose: Count | None = None

    def __post_init__(self) -> None:
        self._at_most_one("text", "tokens", "prompt", "messages", "turns")
        self._at_most_one("text", "prompt", "messages", "turns", "loss_mask", "labels")
        self._check_examples()
        for name in "repeat", "upsample", "subsample":
            self._at_most_one(name, "choose")
        check_roles(self.roles)
        self._at_most_one("separator", "record_length")
        if self.delimiter and (len(self.delimiter) > 1 or self.delimiter in '"\r\n'):
            raise ValueError(
                f"`delimiter` is {self.delimiter!r}. Give one character, and no quote or line end."
            )
        if self.encoding:
            check_encoding(self.encoding)
        if self.fields:
            for name in *_TOKEN_KEYS, "system", "special_tokens":
                self._at_most_one("fields", name)
            if self.strip_tokens or self.min_tokens > 1:
                raise ValueError("`fields` have no tokens, so `strip_tokens` and `min_tokens` do not apply.")

    def _check_examples(self) -> None:
        if LAYOUTS[self.layout].holds_pairs:
            self._check_pairs()
        else:
            self._check_single_responses()
        _check_patterns(self, PATTERN_KEYS)
        if isinstance(self.messages, ChatColumns) and self.messages.system and self.system:
            raise ValueError("`system` and `messages.system` exclude each other. Keep one.")
        if not re.fullmatch(r"none|all|length>=[1-9]\d{0,17}", self.target_prompts, re.ASCII):
            raise ValueError(
                f"`target_prompts` is {self.target_prompts!r}. Give none, all, or length>=N with N above 0."
            )
        if self.split_turns:
            self._check_split_turns()
        LAYOUTS[self.layout].check_input(self)

    def _check_single_responses(self) -> None:
        if self.chosen or self.rejected:
            raise ValueError("`chosen` and `rejected` make pairs. Set `layout: preference` at the top level.")
        for name in "text", "tokens", "prompt", "turns", "loss_mask", "labels":
            self._at_most_one("tools", name)
            self._at_most_one("system", name)
        if (self.prompt is None) != (self.response is None):
            raise ValueError("`prompt` and `response` go together. Give both.")
        if isinstance(self.messages, ChatColumns) and not self.messages.assistant:
            raise ValueError("`messages` needs `assistant`, the column of the response.")

    def _check_pairs(self) -> None:
        if (self.chosen is None) != (self.rejected is None):
            raise ValueError("`chosen` and `rejected` go together. Give both.")
        if self.chosen and self.chosen == self.rejected:
            raise ValueError(f"`chosen` and `rejected` are both {self.chosen!r}. Give two columns.")
        names = ("text", "tokens", "loss_mask", "labels", "turns", "response", "target_responses")
        misplaced = [name for name in names if getattr(self, name)]
        if self.target_prompts != "none":
            misplaced.append("target_prompts")
        if isinstance(self.messages, ChatColumns) and self.messages.assistant:
            misplaced.append("messages.assistant")
        if misplaced:
            raise ValueError(
                f"`{misplaced[0]}` does not apply with `layout: preference`, whose targets are the answers "
                "in `chosen` and `rejected`. Leave it out."
            )

    def _check_split_turns(self) -> None:
        if self.fields:
            raise ValueError("`fields` hold no conversations, so `split_turns` does not apply. Leave it out.")
        if self.layout != "decoder_only":
            raise ValueError(
                f"with `layout: {self.layout}` only the last turn is a target, so `split_turns` does not "
                "apply. Leave it out."
            )
        if self.target_prompts != "none":
            raise ValueError(
                "`split_turns` repeats earlier turns as prompts, and `target_prompts` "
                "would train on every copy. Keep one of the two."
            )

    @staticmethod
    def expand(given: ConfigValue) -> dict[str, ConfigValue]:
        entries = given.entries() if given.is_mapping else {"files": given}
        present = [name for name, entry in entries.items() if entry.value is not None]
        if set(entries) <= fields(Input).keys():  # Otherwise the decoder reports the unknown key instead.
            given_ways = [name for name in _FILE_KEYS if name in present]
            if not given_ways:
                raise given.error("`files` is missing. Give it, or a `manifest` or a `dataset`.")
            if len(given_ways) > 1:
                raise given.error(f"`{given_ways[0]}` and `{given_ways[1]}` exclude each other. Keep one.")
            for name in present:
                owners = [f"`{way}`" for way, keys in _FILE_KEYS.items() if name in keys]
                if owners and name not in _FILE_KEYS[given_ways[0]]:
                    raise entries[name].error(
                        f"this key goes with {' or '.join(owners)}, not `{given_ways[0]}`."
                    )
        return entries


class Limits(Settings, frozen=True, kw_only=True):
    memory_bytes: ByteLimit | None = None
    max_record_bytes: ByteLimit = 1 << 30
    max_row_group_bytes: ByteLimit = 1 << 34
    plan_bytes: ByteLimit | None = None
