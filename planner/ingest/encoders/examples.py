"""Fine-tuning records to tokens and targets: a prompt and a response, a conversation, or tokenized turns."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, RecordError, brief
from planfeed.formats.readers.base import Faults, Records
from planfeed.formats.readers.columnar.arrow_columns import plain_values
from planfeed.formats.shards.shard import MAX_TOKEN_ID
from planfeed.planner.chat.chat_tokenizer import ChatTokenizer
from planfeed.planner.chat.conversations import (
    as_list,
    as_messages,
    is_plain,
    read_conversation,
)
from planfeed.planner.chat.loss_mask import Example, arrange
from planfeed.planner.chat.template import Chat, ChatTemplate
from planfeed.planner.config.column_patterns import columns_in, fill, is_pattern
from planfeed.planner.ingest.encoders.documents import Encoded, tokenize
from planfeed.planner.ingest.recipe import Recipe

_SPELLED = "messages_that_spell_a_special_token"
_NO_TOKENS, _NO_TARGETS = np.zeros(0, np.int64), np.zeros(0, bool)


@dataclass(frozen=True)
class _Draft:
    pieces: list[str | Array]  # prompts and responses in turn, or one rendered conversation
    notes: Mapping[str, int]
    chat: Chat | None = None


def encode_examples(
    records: Records, recipe: Recipe, chat_tokenizer: ChatTokenizer | None, template: ChatTemplate | None
) -> Encoded:
    faults, notes = dict(records.faults), Counter[str]()
    columns = {name: plain_values(column, name, faults) for name, column in records.columns.items()}
    drafts: dict[int, _Draft] = {}
    for place in range(records.count):
        if place not in faults:
            with _blaming(faults, place):
                record = {name: values[place] for name, values in columns.items()}
                drafts[place] = _draft(record, recipe, chat_tokenizer, template)

    made = [(_NO_TOKENS, _NO_TARGETS)] * records.count
    for place, pieces in _tokenized(drafts, chat_tokenizer, faults):
        with _blaming(faults, place):
            made[place] = arrange(_example(pieces, drafts[place].chat, chat_tokenizer), recipe)
            notes.update(drafts[place].notes)
    lengths = np.array([len(tokens) for tokens, _ in made], np.int64)
    tokens, is_target = map(np.concatenate, zip((_NO_TOKENS, _NO_TARGETS), *made, strict=True))
    return Encoded(lengths, tokens, is_target, faults, notes)


@contextmanager
def _blaming(faults: Faults, place: int) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        faults[place] = str(error)
    except RecursionError:
        faults[place] = "it is nested too deeply"


def _draft(
    record: Mapping[str, Any],
    recipe: Recipe,
    chat_tokenizer: ChatTokenizer | None,
    template: ChatTemplate | None,
) -> _Draft:
    if recipe.turns:
        return _Draft(_turns(record[recipe.turns]), {})
    if recipe.messages:
        assert chat_tokenizer
        assert template
        return _conversation(record, recipe, chat_tokenizer, template)
    assert recipe.prompt
    assert recipe.response
    # An optional part of a prompt may be null. A null response would teach a model to say nothing.
    optional = columns_in(recipe.prompt) if is_pattern(recipe.prompt) else []
    blanks = {name: "" for name in optional if record[name] is None}
    pieces = [_side(recipe.prompt, {**record, **blanks}), _side(recipe.response, record)]
    notes = {"nulls_left_blank_in_a_prompt": len(blanks)}
    if not chat_tokenizer:
        return _Draft(pieces, notes)
    # The config may write special tokens on purpose, so only the record's own text counts.
    texts = [[record[name] for name in columns_in(given)] for given in (recipe.prompt, recipe.response)]
    spelled = sum(
        any(isinstance(it, str) and chat_tokenizer.special.search(it) for it in side) for side in texts
    )
    return _Draft(pieces, notes | {_SPELLED: spelled})


def _conversation(
    record: Mapping[str, Any], recipe: Recipe, chat_tokenizer: ChatTokenizer, template: ChatTemplate
) -> _Draft:
    turns = [turn for name in recipe.messages for turn in as_messages(record[name])]
    if not turns:
        return _Draft([], {})
    conversation = read_conversation(turns, record.get(recipe.tools or ""), recipe.roles)
    if recipe.min_prompt is not None and any(each.get("weight") == 0 for each in conversation.messages):
        raise RecordError("a message has `weight: 0`, and `target_prompts` would train on it as a prompt")
    chat = template.apply(conversation)
    texts = (message["content"] if is_plain(message) else str(message) for message in conversation.messages)
    notes = {f"{what}_that_the_chat_template_leaves_out": count for what, count in chat.left_out.items()}
    notes[_SPELLED] = sum(bool(chat_tokenizer.special.search(text)) for text in texts)
    return _Draft([chat.text], notes, chat)


def _side(given: str, record: Mapping[str, Any]) -> str | Array:
    if is_pattern(given):
        return fill(given, record)
    if isinstance(value := record[given], str):
        return value
    if not isinstance(value, list):
        hint = f'. To write it as text, give "{{{given}}}"' if type(value) in (int, float) else ""
        raise RecordError(f"{given!r} is {brief(value)}, not text{hint}")
    if value and isinstance(value[0], dict):
        raise RecordError(f"{given!r} holds messages. `messages: [COLUMN, COLUMN]` joins columns of them")
    return _ids(value, repr(given))


def _turns(value: Any) -> list[str | Array]:
    pieces: list[str | Array] = []
    for number, turn in enumerate(as_list(value, "turns")):
        if not (isinstance(turn, dict) and turn.keys() >= {"input_ids", "labels"}):
            raise RecordError(f"turn {number} is {brief(turn)}, and needs `input_ids` and `labels`")
        pieces += [_ids(turn[key], f"turn {number}: `{key}`") for key in ("input_ids", "labels")]
    return pieces


def _ids(value: Any, name: str) -> Array:
    if not isinstance(value, list):
        raise RecordError(f"{name} is {brief(value)}, not a list of token ids")
    if value and not (set(map(type, value)) == {int} and 0 <= min(value) <= max(value) <= MAX_TOKEN_ID):
        wrong = next(item for item in value if type(item) is not int or not 0 <= item <= MAX_TOKEN_ID)
        raise RecordError(f"{name} holds {brief(wrong)}, which is not a token id (0 to {MAX_TOKEN_ID:,})")
    return np.array(value, np.int64)


def _tokenized(
    drafts: Mapping[int, _Draft], chat_tokenizer: ChatTokenizer | None, faults: Faults
) -> Iterator[tuple[int, list[Array]]]:
    """The pieces of each draft as tokens. All texts go to the tokenizer at once, which frees the GIL."""
    owned = [(place, it) for place, draft in drafts.items() for it in draft.pieces if isinstance(it, str)]
    lengths = tokens = _NO_TOKENS
    if owned:
        if chat_tokenizer is None:
            raise PlanfeedError(
                "Prompts and responses of text need a `tokenizer`: a hub name, a folder, a tokenizer.json, "
                "or `bytes`."
            )
        refused: Faults = {}
        lengths, tokens = tokenize(chat_tokenizer.encode, [text for _, text in owned], "its text", refused)
        faults |= {owned[number][0]: reason for number, reason in refused.items()}
    encoded = (tokens[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()]))
    for place, draft in drafts.items():
        pieces = [next(encoded) if isinstance(piece, str) else piece for piece in draft.pieces]
        if place not in faults:
            yield place, pieces


def _example(pieces: list[Array], chat: Chat | None, chat_tokenizer: ChatTokenizer | None) -> Example:
    tokens = np.concatenate([_NO_TOKENS, *pieces])
    if chat is None:
        ends = list(accumulate(map(len, pieces)))
        spans = zip(ends[::2], ends[1::2], strict=True)
        return Example(tokens, [[(start, end)] if start < end else [] for start, end in spans], bool(pieces))
    assert chat_tokenizer
    found = iter(
        chat_tokenizer.ruler.cover(chat.text, tokens, [span for spans in chat.responses for span in spans])
    )
    return Example(tokens, [[next(found) for _ in spans] for spans in chat.responses], chat.ends_in_response)
