"""A tokenizer as fine-tuning uses it: with its special tokens, and the templates that write them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from planfeed.planner.chat.char_to_token import Encode, TokenLocator, spell_vocabulary

_MATCHES_NOTHING = "(?!)"


@dataclass(frozen=True)
class ChatTokenizer:
    encode: Encode  # Text that spells a special token becomes that token.
    locator: TokenLocator
    special_pattern: re.Pattern[str]  # matches the text of any special token
    names: Mapping[str, str]  # `bos_token` and the like, which templates see as variables
    templates: Mapping[str, str]  # the Jinja of each, by name
    adds_space: bool = False  # before a text's first word


def make_chat_tokenizer(
    encode: Encode,
    spec: Mapping[str, Any],
    templates: Mapping[str, str],
    settings: Sequence[Mapping[str, Any]],
    named_ids: Mapping[str, int | None],
) -> ChatTokenizer:
    """`spec` is tokenizer.json, and `settings` are the files beside it. A later one overrides an earlier.

    `named_ids` gives the ids of `bos_token` and `eos_token`, for use where no settings file spells them.
    """
    added = {token["id"]: token for token in spec.get("added_tokens") or []}
    names = {name: added[number]["content"] for name, number in named_ids.items() if number in added}
    for values in settings:
        extra = values.get("extra_special_tokens")
        listed = {name: token for name, token in values.items() if name.endswith("_token")}
        for name, token in (listed | (extra if isinstance(extra, dict) else {})).items():
            if isinstance(token, dict):
                token = token.get("content")
            if isinstance(token, str):
                names[name] = token
            elif token is None:
                names.pop(name, None)
    special = "|".join(re.escape(token["content"]) for token in added.values() if token.get("special"))
    spellings = spell_vocabulary(spec)
    adds_space = any(spellings[token].startswith(b" ") for token in encode(["a"])[1][:1])
    special_pattern = re.compile(special or _MATCHES_NOTHING)
    return ChatTokenizer(
        encode, TokenLocator(spellings, encode), special_pattern, names, templates, adds_space
    )


def byte_chat_tokenizer(encode: Encode) -> ChatTokenizer:
    """For the tokenizer `bytes`, which has no special tokens and no templates."""
    locator = TokenLocator([bytes([byte]) for byte in range(256)], encode)
    return ChatTokenizer(encode, locator, re.compile(_MATCHES_NOTHING), names={}, templates={})
