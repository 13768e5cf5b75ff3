"""What the JSON files beside a tokenizer.json say of its tokens, read as transformers reads them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from planfeed.planner.chat.char_to_token import vocabulary_of

Json = dict[str, Any]

LISTED_TOKENS = "added_tokens_decoder"
_USUAL_NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_USUAL_EOS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"}


def heeded_settings(files: Mapping[str, Json]) -> list[Json]:
    """The files that name special tokens. A later one overrides an earlier one."""
    config = files.get("tokenizer_config.json", {})
    return [config] if LISTED_TOKENS in config else [config, files.get("special_tokens_map.json", {})]


def changed_tokens(spec: Json, heeded: Sequence[Json]) -> list[Json]:
    """The added tokens that the settings give and tokenizer.json lacks, or has with other flags."""
    present = {token["content"]: token for token in spec.get("added_tokens") or []}
    listed = heeded[0].get(LISTED_TOKENS) or {}
    asked = {listed[key]["content"]: _with_flags(listed[key]) for key in sorted(listed, key=int)}
    for token in _special_tokens({key: value for values in heeded for key, value in values.items()}):
        if token["content"] not in present:
            asked.setdefault(token["content"], _with_flags(token | {"special": True}))

    ids = vocabulary_of(spec) | {content: token["id"] for content, token in present.items()}
    # The library gives a new token the next free id, whatever id the settings list it under.
    new = [content for content in asked if content not in ids]
    ids |= {content: number for number, content in enumerate(new, max(ids.values(), default=-1) + 1)}
    numbered = ({"id": ids[content], **token} for content, token in asked.items())
    return [token for token in numbered if token != present.get(token["content"])]


def with_tokens(spec: Json, tokens: Sequence[Json]) -> Json:
    """A tokenizer.json with these added tokens, each in place of any that has its id."""
    by_id = {token["id"]: token for token in [*(spec.get("added_tokens") or []), *tokens]}
    return spec | {"added_tokens": [by_id[number] for number in sorted(by_id)]} if tokens else spec


def named_token(role: str, settings: Sequence[Json], spec: Json) -> int | None:
    """The id of the `eos`, `bos`, `pad` or `unk` token, from the first of `settings` that gives it."""
    vocabulary = vocabulary_of(spec)
    added = {token["content"]: token["id"] for token in spec.get("added_tokens") or []}
    for values in settings:
        token = values.get(f"{role}_token")
        number = values.get(f"{role}_token_id")
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str):
            number = added.get(token, vocabulary.get(token))
        if isinstance(number, list) and number:  # A model may stop at several.
            number = number[0]
        if isinstance(number, int) and number >= 0:
            return number
    return None


def find_eos(settings: Sequence[Json], spec: Json, after: tuple[int, ...]) -> int | None:
    """The EOS that the settings name, or the last id put `after` a text, or the only one of a usual name."""
    if (named := named_token("eos", settings, spec)) is not None:
        return named
    if after:
        return after[-1]
    usual = [token["id"] for token in spec.get("added_tokens") or [] if token["content"] in _USUAL_EOS]
    return usual[0] if len(usual) == 1 else None


def _special_tokens(values: Json) -> Iterator[Json]:
    """The tokens that settings name or list as special, in the order in which new ones get their ids."""
    names = dict.fromkeys([*_USUAL_NAMES, *(name for name in values if name.endswith("_token"))])
    extra = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
    for token in [*map(values.get, names), *(extra.values() if isinstance(extra, dict) else extra)]:
        if token and isinstance(token, str | dict):
            yield {"content": token} if isinstance(token, str) else token


def _with_flags(token: Json) -> Json:
    """An added token with all the flags that tokenizer.json needs."""
    is_special = bool(token.get("special"))
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not is_special}
    flags = {flag: token.get(flag, default) for flag, default in defaults.items()}
    return {"content": token["content"], **flags, "special": is_special}
