"""What fine-tuning needs of a tokenizer: special tokens as text, and the templates that write them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from planfeed.formats.common.arrays import Array
from planfeed.planner.chat.char_to_token import Ruler, spell_vocabulary

Encode = Callable[[list[str]], tuple[Array, Array]]

_NOTHING = "(?!)"


@dataclass(frozen=True)
class ChatTokenizer:
    encode: Encode  # Text that spells a special token becomes that token.
    ruler: Ruler
    special: re.Pattern[str]  # any special token
    names: Mapping[str, str]  # `bos_token` and the like, which templates see as variables
    templates: Mapping[str, str]


def make_chat_tokenizer(
    encode: Encode,
    spec: Mapping[str, Any],
    templates: Mapping[str, str],
    settings: Mapping[str, Mapping[str, Any]],
    known: Mapping[str, int | None],
) -> ChatTokenizer:
    """`settings` holds the files beside tokenizer.json, and `known` the ids of some named tokens."""
    added = {token["id"]: token for token in spec.get("added_tokens") or []}
    config = settings.get("tokenizer_config.json", {})
    legacy = {} if "added_tokens_decoder" in config else settings.get("special_tokens_map.json", {})
    names = {name: added[number]["content"] for name, number in known.items() if number in added}
    for values in config, legacy:  # in transformers' order
        extra = values.get("extra_special_tokens")
        listed = {name: token for name, token in values.items() if name.endswith("_token")}
        for name, token in (listed | (extra if isinstance(extra, dict) else {})).items():
            if isinstance(token := token.get("content") if isinstance(token, dict) else token, str):
                names[name] = token
            elif token is None:
                names.pop(name, None)
    special = "|".join(re.escape(token["content"]) for token in added.values() if token.get("special"))
    ruler = Ruler(spell_vocabulary(spec), encode)
    return ChatTokenizer(encode, ruler, re.compile(special or _NOTHING), names, templates)


def byte_chat_tokenizer(encode: Encode) -> ChatTokenizer:
    return ChatTokenizer(
        encode, Ruler([bytes([byte]) for byte in range(256)], encode), re.compile(_NOTHING), {}, {}
    )
