"""Encodes preference pairs. Each becomes a record of two sequences: prompt + chosen, then prompt + rejected.

The rule is that of TRL's `DPOTrainer`, so that the loss is the same. The prompt is encoded alone and with
each answer. The tokens that all three encodings begin with are no targets, and all that follow are.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import RecordError, brief
from planfeed.formats.plan import ingest_notes
from planfeed.formats.readers.base import Faults, Records
from planfeed.planner.chat.chat_tokenizer import ChatTokenizer
from planfeed.planner.chat.conversations import (
    Conversation,
    read_conversation,
    template_kwargs_of,
    text_of,
)
from planfeed.planner.chat.template import ChatTemplate
from planfeed.planner.config.column_patterns import fill, is_pattern
from planfeed.planner.ingest.encoders.documents import Encoded, tokenize
from planfeed.planner.ingest.encoders.examples import (
    blanks_in_prompt,
    count_spelled,
    good_records,
    joined,
    recording_fault,
)
from planfeed.planner.ingest.encoders.messages import conversation_of, messages_in, stored_turns, turn_of
from planfeed.planner.ingest.recipe import Recipe

Record: TypeAlias = Mapping[str, Any]

_SIDES = ("chosen", "rejected")


class _Texts(NamedTuple):
    """A pair that is ready for the tokenizer. Each side begins with the prompt."""

    prompt: str
    chosen: str
    rejected: str


def encode_pairs(
    records: Records, recipe: Recipe, tokenizer: ChatTokenizer, template: ChatTemplate | None
) -> Encoded:
    """Encode a batch of pairs. A bad record becomes an empty one, with its reason in `faults`."""
    faults = dict(records.faults)
    eos_text = _eos_text(recipe, tokenizer)
    drafts: dict[int, _Texts] = {}
    notes: dict[int, Counter[str]] = {}
    for position, record in good_records(records, faults):
        notes[position] = noted = Counter[str]()
        with recording_fault(faults, position):
            if template:
                drafts[position] = _chat_pair(record, recipe, tokenizer, template, noted)
            else:
                drafts[position] = _text_pair(record, recipe, tokenizer, eos_text, noted)

    sequences: list[list[tuple[Array, Array]]] = [[] for _ in range(records.count)]
    total = Counter[str]()
    for position, (prompt, *answered) in _tokenized(drafts, recipe, tokenizer, faults):
        with recording_fault(faults, position):
            sides = [_with_ending(side, recipe) for side in answered]
            start = _start_of_answers(prompt, sides, notes[position])
            sequences[position] = [(side, np.arange(len(side)) >= start) for side in sides]
            total.update(notes[position])
    return joined(sequences, faults, total)


@contextmanager
def _naming(part: str) -> Iterator[None]:
    """Say which part of the pair an error is in."""
    try:
        yield
    except RecordError as error:
        raise RecordError(f"in the {part}, {error}") from None


def _text_pair(
    record: Record, recipe: Recipe, tokenizer: ChatTokenizer, eos_text: str, notes: Counter[str]
) -> _Texts:
    prompt = ""
    if recipe.prompt:
        with _naming("prompt"):
            prompt = _text(recipe.prompt, _with_blanks(recipe.prompt, record, notes))
            notes[ingest_notes.SPELLED_IN_MESSAGE] += count_spelled([recipe.prompt], record, tokenizer)
    answers = []
    for side in _SIDES:
        with _naming(f"{side} side"):
            answers.append(_text(getattr(recipe, side), record))
    if not recipe.prompt:
        cut = _end_of_prompt(*answers)
        prompt = answers[0][:cut]
        answers = [answer[cut:] for answer in answers]
    elif prompt and all(answer.startswith(prompt) for answer in answers):
        notes[ingest_notes.PROMPT_TWICE] += 1
    answers = [answer.removesuffix(eos_text) for answer in answers]
    sides = [getattr(recipe, side) for side in _SIDES]
    notes[ingest_notes.SPELLED_IN_MESSAGE] += count_spelled(sides, record, tokenizer, eos_text)
    notes[ingest_notes.NO_PROMPT] += not prompt.strip()
    notes[ingest_notes.EMPTY_ANSWER] += not all(answer.strip() for answer in answers)
    return _Texts(prompt, *(prompt + answer + eos_text for answer in answers))


def _with_blanks(prompt: str, record: Record, notes: Counter[str]) -> Record:
    blanks = blanks_in_prompt(prompt, record)
    notes[ingest_notes.BLANK_NULLS] += len(blanks)
    return {**record, **blanks}


def _text(given: str, record: Record) -> str:
    """A column's text, or a filled pattern."""
    if not is_pattern(given):
        if not isinstance(value := record[given], str):
            hint = ", as most of the file's first pairs are" if isinstance(value, list | dict) else ""
            raise RecordError(f"{given!r} is {brief(value)}, not text{hint}")
        return value
    return fill(given, record)


def _end_of_prompt(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """Where the answers start in two whole texts or conversations: at their first difference.

    A space before it goes to the answers. If there is none, each keeps at least one character or message.
    """
    for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            return at - 1 if at and chosen[at - 1] == " " else at
    return max(min(len(chosen), len(rejected)) - 1, 0)


def _chat_pair(
    record: Record, recipe: Recipe, tokenizer: ChatTokenizer, template: ChatTemplate, notes: Counter[str]
) -> _Texts:
    template = template.with_variables(template_kwargs_of(record))
    turns, answers = _prompt_and_answers(record, recipe, notes)
    with _naming("prompt"):
        prompt = conversation_of(turns, record, recipe, notes)
        texts = [template.write(prompt, prompt=True)[0]]
    notes[ingest_notes.PROMPT_ENDS_IN_RESPONSE] += prompt.messages[-1]["role"] == "assistant"
    found = Counter[str]()  # the greater of the two sides' counts, since both hold the prompt
    for side, answer in zip(_SIDES, answers, strict=True):
        with _naming(f"{side} side"):
            whole = conversation_of(turns + answer, record, recipe, Counter())
            of_side = Counter(_check_answer(whole, len(answer)))
            text, left_out = template.write(whole)
        texts.append(text)
        of_side.update(ingest_notes.left_out_notes(left_out))
        of_side[ingest_notes.SPELLED_IN_MESSAGE] = sum(
            bool(tokenizer.special_pattern.search(text_of(message))) for message in whole.messages
        )
        found |= of_side
    notes.update(found)
    return _Texts(*texts)


def _prompt_and_answers(
    record: Record, recipe: Recipe, notes: Counter[str]
) -> tuple[list[Any], list[list[Any]]]:
    """The stored messages of the prompt, and those of each answer."""
    answers = []
    for side in _SIDES:
        with _naming(f"{side} side"):
            answers.append(_turns(getattr(recipe, side), record, "assistant"))
    with _naming("prompt"):
        if recipe.prompt:
            prompt = _turns(recipe.prompt, _with_blanks(recipe.prompt, record, notes), "user")
        else:
            prompt = stored_turns(record, recipe, notes)
    cut = _end_of_prompt(*answers)
    if prompt and not _repeats(answers[0][:cut], prompt, recipe):
        return prompt, answers
    if not cut:
        raise RecordError(
            "it has no prompt, and the chosen and rejected sides differ in their first message. If a column "
            "holds the prompt, name it with `prompt`"
        )
    notes[ingest_notes.PROMPT_FROM_SIDES] += bool(prompt)
    return answers[0][:cut], [answer[cut:] for answer in answers]


def _repeats(shared: list[Any], prompt: list[Any], recipe: Recipe) -> bool:
    """Whether the sides are whole conversations, whose `shared` start repeats the prompt's start."""
    if not shared:
        return False
    with _naming("prompt"):
        [first] = read_conversation(prompt[:1], None, recipe.roles).messages
    with _naming("chosen side"):
        messages = read_conversation(shared, None, recipe.roles).messages
    texts = [text_of(message).strip() for message in messages]
    return messages[0]["role"] != "assistant" and text_of(first).strip() in texts


def _turns(given: str, record: Record, role: str) -> list[Any]:
    """The stored messages of one part of a pair. Text is one message of `role`, but no prompt if empty."""
    if is_pattern(given):
        return [turn_of(role, _text(given, record).rstrip())]
    value = record[given]
    if (turns := messages_in(value)) is not None:
        return turns
    if not isinstance(value, str):
        raise RecordError(f"{given!r} is {brief(value)}, not text, a message or a list of messages")
    return [] if role == "user" and not value else [turn_of(role, value)]


def _check_answer(whole: Conversation, length: int) -> dict[str, int]:
    """The notes on an answer, which is the last `length` messages. One without a response is refused."""
    answer = whole.messages[len(whole.messages) - length :]
    responses = [message for message in answer if message["role"] == "assistant"]
    if not responses:
        raise RecordError("no message of the assistant follows the prompt")
    if any(message.get("weight") == 0 for message in responses):
        raise RecordError("a response is marked as no target, and the whole of a pair's answer is one")
    return {
        ingest_notes.OTHERS_IN_ANSWER: len(responses) < len(answer),
        ingest_notes.EMPTY_ANSWER: not any(text_of(it).strip() or "tool_calls" in it for it in responses),
    }


def _eos_text(recipe: Recipe, tokenizer: ChatTokenizer) -> str:
    """The text of the EOS to add, or "" if it has none. As text, it may absorb white space before it."""
    text = tokenizer.names.get("eos_token", "")
    return text if text and tokenizer.encode([text])[1].tolist() == [recipe.eos] else ""


def _tokenized(
    drafts: Mapping[int, _Texts], recipe: Recipe, tokenizer: ChatTokenizer, faults: Faults
) -> Iterator[tuple[int, list[Array]]]:
    """The position of each good draft, and the tokens of its three texts, with any BOS."""
    if not drafts:
        return
    refused: Faults = {}
    texts = [text for draft in drafts.values() for text in draft]
    lengths, tokens = tokenize(tokenizer.encode, texts, "its text", refused)
    encoded = np.split(tokens, lengths.cumsum()[:-1])
    for number, position in enumerate(drafts):
        own = range(3 * number, 3 * number + 3)
        for index, part in zip(own, ("prompt", "chosen side", "rejected side"), strict=True):
            if index in refused:
                faults.setdefault(position, f"in the {part}, {refused[index]}")
        if position not in faults:
            yield position, [_with_beginning(encoded[index], recipe) for index in own]


def _with_beginning(tokens: Array, recipe: Recipe) -> Array:
    """The tokens after the recipe's BOS. A template may have written it, but a tokenizer always adds it."""
    is_written = recipe.template and tuple(tokens[: len(recipe.before)].tolist()) == recipe.before
    return tokens if is_written else np.append(np.array(recipe.before, np.int64), tokens)


def _with_ending(tokens: Array, recipe: Recipe) -> Array:
    """The tokens with EOS, unless they end in it, and with whatever the tokenizer puts after a text."""
    eos = () if recipe.eos in (None, *tokens[-1:].tolist()) else (recipe.eos,)
    return np.append(tokens, np.array(eos + recipe.after, np.int64))


def _start_of_answers(prompt: Array, sides: Sequence[Array], notes: Counter[str]) -> int:
    """How many tokens the prompt and both sides begin with."""
    start = min(_shared_length(prompt, side) for side in sides)
    for name, side in zip(_SIDES, sides, strict=True):
        if len(side) <= max(start, 1):  # Nothing predicts a sequence's first token.
            raise RecordError(f"in the {name} side, the answer has no token to train on")
    notes[ingest_notes.SHORT_PROMPT] += start < len(prompt)
    notes[ingest_notes.SAME_SIDES] += np.array_equal(sides[0], sides[1])
    return start


def _shared_length(one: Array, other: Array) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
