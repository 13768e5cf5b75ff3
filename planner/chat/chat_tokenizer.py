"""A tokenizer as fine-tuning uses it: with its special tokens, and the templates that write them."""

import re
from collections.abc import Mapping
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


def make_chat_tokenizer(
    encode: Encode,
    spec: Mapping[str, Any],
    templates: Mapping[str, str],
    settings: Mapping[str, Mapping[str, Any]],
    named_ids: Mapping[str, int | None],
) -> ChatTokenizer:
    """`spec` is tokenizer.json, and `settings` has the JSON files beside it, by name.

    `named_ids` gives the ids of `bos_token` and `eos_token`, for use where no settings file spells them.
    """
    added = {token["id"]: token for token in spec.get("added_tokens") or []}
    config = settings.get("tokenizer_config.json", {})
    legacy = {} if "added_tokens_decoder" in config else settings.get("special_tokens_map.json", {})
    names = {name: added[number]["content"] for name, number in named_ids.items() if number in added}
    for values in config, legacy:  # The later overrides the earlier, as in transformers.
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
    locator = TokenLocator(spell_vocabulary(spec), encode)
    return ChatTokenizer(encode, locator, re.compile(special or _MATCHES_NOTHING), names, templates)


def byte_chat_tokenizer(encode: Encode) -> ChatTokenizer:
    """For the tokenizer `bytes`, which has no special tokens and no templates."""
    locator = TokenLocator([bytes([byte]) for byte in range(256)], encode)
    return ChatTokenizer(encode, locator, re.compile(_MATCHES_NOTHING), names={}, templates={})
