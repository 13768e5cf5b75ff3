"""Encodes fine-tuning records: a prompt and a response, a conversation, or turns that are already tokens.

Each record first becomes a draft, which is its text. All the drafts of a batch are then tokenized at once,
and each gets its loss mask.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, RecordError, brief
from planfeed.formats.plan.ingest_notes import BLANK_NULLS, IGNORED_LOSS_FLAGS, SPELLED_IN_MESSAGE
from planfeed.formats.readers.base import Faults, Records
from planfeed.formats.readers.columnar.arrow_columns import plain_values
from planfeed.formats.shards.shard import MAX_TOKEN_ID
from planfeed.planner.chat.chat_tokenizer import ChatTokenizer
from planfeed.planner.chat.conversations import (
    as_list,
    has_ignored_flag,
    is_plain,
    template_kwargs_of,
)
from planfeed.planner.chat.loss_mask import Example, tokens_and_mask
from planfeed.planner.chat.template import Chat, ChatTemplate
from planfeed.planner.chat.turns import render_sequences
from planfeed.planner.config.column_patterns import columns_in, fill, is_pattern
from planfeed.planner.ingest.encoders.documents import Encoded, tokenize
from planfeed.planner.ingest.encoders.messages import conversation_of, stored_turns
from planfeed.planner.ingest.recipe import Recipe
from planfeed.planner.tokenizer.continuation import continuation

_NO_TOKENS = np.zeros(0, np.int64)
_NO_TARGETS = np.zeros(0, bool)


@dataclass(frozen=True)
class _Draft:
    """A record that is ready for the tokenizer."""

    segments: list[str | Array]  # alternating prompts and responses, or the texts of `chats`
    notes: Mapping[str, int]
    chats: Sequence[Chat] = ()  # a conversation's sequences


def encode_examples(
    records: Records, recipe: Recipe, chat_tokenizer: ChatTokenizer | None, template: ChatTemplate | None
) -> Encoded:
    """Encode a batch of records. A bad record becomes an empty one, with its reason in `faults`."""
    faults = dict(records.faults)
    notes = Counter[str]()
    drafts: dict[int, _Draft] = {}
    for position, record in good_records(records, faults):
        with recording_fault(faults, position):
            drafts[position] = _draft(record, recipe, chat_tokenizer, template)

    sequences: list[list[tuple[Array, Array]]] = [[] for _ in range(records.count)]
    for position, segments in _tokenized(drafts, chat_tokenizer, faults):
        with recording_fault(faults, position):
            if recipe.prompt and not recipe.encoder_decoder and chat_tokenizer and chat_tokenizer.adds_space:
                segments = _with_continued_response(drafts[position], segments, chat_tokenizer)
            examples = _examples(segments, drafts[position].chats, chat_tokenizer)
            sequences[position] = [tokens_and_mask(example, recipe) for example in examples]
            notes.update(drafts[position].notes)
    return joined(sequences, faults, notes)


def joined(
    records: Sequence[Sequence[tuple[Array, Array]]], faults: Faults, notes: Mapping[str, int]
) -> Encoded:
    """A batch of records, each given as the tokens and the loss mask of its sequences."""
    sequences = [sequence for record in records for sequence in record]
    tokens, is_target = map(np.concatenate, zip((_NO_TOKENS, _NO_TARGETS), *sequences, strict=True))
    starts = np.cumsum([0, *(len(ids) for ids, _ in sequences)], dtype=np.int64)
    firsts = np.cumsum([0, *map(len, records)])  # each record's first sequence, and then the end
    return Encoded(np.diff(starts[firsts]), tokens, is_target, faults, notes, np.delete(starts, firsts))


def good_records(records: Records, faults: Faults) -> Iterator[tuple[int, dict[str, Any]]]:
    """The position and plain values of each record that can be read. The others get a fault."""
    columns = {name: plain_values(column, name, faults) for name, column in records.columns.items()}
    for position in range(records.count):
        if position not in faults:
            yield position, {name: values[position] for name, values in columns.items()}


@contextmanager
def recording_fault(faults: Faults, position: int) -> Iterator[None]:
    """Turn an error in the body into a fault of the record at `position`."""
    try:
        yield
    except RecordError as error:
        faults[position] = str(error)
    except RecursionError:
        faults[position] = "it is nested too deeply"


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
    blanks = blanks_in_prompt(recipe.prompt, record)
    segments = [_side(recipe.prompt, {**record, **blanks}), _side(recipe.response, record)]
    notes = {BLANK_NULLS: len(blanks)}
    if not chat_tokenizer:
        return _Draft(segments, notes)
    spelled = count_spelled([recipe.prompt, recipe.response], record, chat_tokenizer)
    return _Draft(segments, notes | {SPELLED_IN_MESSAGE: spelled})


def blanks_in_prompt(prompt: str, record: Mapping[str, Any]) -> dict[str, str]:
    """Empty text for each null in a prompt's pattern. A blank response would teach a model to say nothing."""
    return {name: "" for name in columns_in(prompt) if record[name] is None} if is_pattern(prompt) else {}


def count_spelled(
    sides: Sequence[str], record: Mapping[str, Any], tokenizer: ChatTokenizer, eos: str = ""
) -> int:
    """How many of these columns or patterns get a special token from the record, other than a final `eos`.

    A pattern's own text does not count, since a config writes special tokens on purpose.
    """

    def spells(value: Any) -> bool:
        return isinstance(value, str) and bool(tokenizer.special_pattern.search(value.removesuffix(eos)))

    return sum(any(spells(record[name]) for name in columns_in(side)) for side in sides)


def _conversation(
    record: Mapping[str, Any], recipe: Recipe, chat_tokenizer: ChatTokenizer, template: ChatTemplate
) -> _Draft:
    notes = Counter[str]()
    turns = stored_turns(record, recipe, notes)
    if not turns:
        return _Draft([], {})
    conversation = conversation_of(turns, record, recipe, notes)
    if recipe.min_prompt is not None and any(each.get("weight") == 0 for each in conversation.messages):
        raise RecordError("a message has `weight: 0`, and `target_prompts` would train on it as a prompt")
    chats, left_out = render_sequences(
        template.with_variables(template_kwargs_of(record)),
        conversation,
        split=recipe.split_turns,
        last_only=recipe.last_only or recipe.encoder_decoder,
    )
    notes.update(left_out)
    texts = (message["content"] if is_plain(message) else str(message) for message in conversation.messages)
    notes[SPELLED_IN_MESSAGE] = sum(bool(chat_tokenizer.special_pattern.search(text)) for text in texts)
    notes[IGNORED_LOSS_FLAGS] = sum(not is_plain(it) and has_ignored_flag(it) for it in conversation.messages)
    return _Draft([chat.text for chat in chats], notes, chats)


def _side(given: str, record: Mapping[str, Any]) -> str | Array:
    """The prompt or the response of a record. `given` is a column's name, or text with {columns} in it."""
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
    """LLM Foundry's tokenized turns, as alternating prompts and responses."""
    segments: list[str | Array] = []
    for number, turn in enumerate(as_list(value, "turns")):
        if not (isinstance(turn, dict) and turn.keys() >= {"input_ids", "labels"}):
            raise RecordError(f"turn {number} is {brief(turn)}, and needs `input_ids` and `labels`")
        segments += [_ids(turn[key], f"turn {number}: `{key}`") for key in ("input_ids", "labels")]
    return segments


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
    """The position of each good draft, and its segments as tokens.

    All texts go to the tokenizer in one call, which releases the GIL.
    """
    texts = []
    owners = []  # the position of each text's record
    for position, draft in drafts.items():
        for segment in draft.segments:
            if isinstance(segment, str):
                texts.append(segment)
                owners.append(position)
    lengths = tokens = _NO_TOKENS
    if texts:
        if chat_tokenizer is None:
            raise PlanfeedError(
                "Prompts and responses of text need a `tokenizer`: a hub name, a folder, a tokenizer.json, "
                "or `bytes`."
            )
        refused: Faults = {}
        lengths, tokens = tokenize(chat_tokenizer.encode, texts, "its text", refused)
        faults |= {owners[number]: reason for number, reason in refused.items()}
    encoded = (tokens[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()]))
    for position, draft in drafts.items():
        segments = [next(encoded) if isinstance(segment, str) else segment for segment in draft.segments]
        if position not in faults:
            yield position, segments


def _with_continued_response(
    draft: _Draft, segments: list[Array], chat_tokenizer: ChatTokenizer
) -> list[Array]:
    """A tokenized prompt and response, without the space that the tokenizer put before the response."""
    prompt, response = draft.segments
    if not (isinstance(response, str) and len(segments[0])):
        return segments
    prompt_text = prompt if isinstance(prompt, str) else ""
    return [segments[0], continuation(chat_tokenizer.encode, prompt_text, response, segments[1])]


def _examples(
    segments: list[Array], chats: Sequence[Chat], chat_tokenizer: ChatTokenizer | None
) -> list[Example]:
    """A draft's sequences, from its tokenized segments."""
    if chats:
        assert chat_tokenizer
        return [_chat_example(*each, chat_tokenizer) for each in zip(segments, chats, strict=True)]
    ends = list(accumulate(map(len, segments)))
    ranges = zip(ends[::2], ends[1::2], strict=True)  # from each prompt's end to its response's
    responses = [[(start, end)] if start < end else [] for start, end in ranges]
    return [Example(np.concatenate([_NO_TOKENS, *segments]), responses, ends_in_response=bool(segments))]


def _chat_example(tokens: Array, chat: Chat, chat_tokenizer: ChatTokenizer) -> Example:
    """Find a rendered conversation's responses among its tokens."""
    character_ranges = [each for response in chat.responses for each in response]
    token_ranges = iter(chat_tokenizer.locator.token_ranges(chat.text, tokens, character_ranges))
    responses = [[next(token_ranges) for _ in response] for response in chat.responses]
    return Example(tokens, responses, chat.ends_in_response, chat.ends_in_call)
