"""Turns an example's tokens and responses into the record that is stored: its tokens and its loss mask."""

from dataclasses import dataclass

import msgspec
import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import RecordError
from planfeed.planner.chat.response_spans import Response


@dataclass(frozen=True)
class Example:
    tokens: Array
    responses: list[Response]  # token ranges. All that lies between them is prompt.
    ends_in_response: bool
    ends_in_call: bool = False  # A tool's result would come next, so no EOS is added.


class Targets(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which tokens are targets, and which ids are added. An id that is already there is not added again."""

    before: tuple[int, ...] = ()  # BOS
    eos: int | None = None  # ends the last response
    last_only: bool = False  # Only the last response is a target.
    min_prompt: int | None = None  # Prompts of at least this many tokens are targets too.
    encoder_decoder: bool = False
    context_end: tuple[int, ...] = ()  # what the tokenizer puts after an encoder's input


def tokens_and_mask(example: Example, rules: Targets) -> tuple[Array, Array]:
    """The record's tokens, and whether each is a target."""
    tokens = example.tokens
    responses = example.responses
    if not len(tokens):
        return tokens, np.zeros(0, bool)
    if tuple(tokens[: len(rules.before)].tolist()) != rules.before:
        tokens = np.append(rules.before, tokens)
        added = len(rules.before)
        responses = [[(start + added, end + added) for start, end in ranges] for ranges in responses]
    last = responses[-1] if example.ends_in_response else []
    if rules.encoder_decoder:
        if not example.ends_in_response:
            raise RecordError("it does not end in a response, so a decoder has no target")
        return _context_and_target(tokens, last, rules)
    # EOS is added unless it already ends the last response, or the whole record.
    if last and not example.ends_in_call and rules.eos not in (None, tokens[last[-1][1] - 1], tokens[-1]):
        responses = [*responses[:-1], [*last, (len(tokens), len(tokens) + 1)]]
        tokens = np.append(tokens, rules.eos)

    is_target = np.zeros(len(tokens), bool)
    for ranges in responses[-1:] if rules.last_only else responses:
        for start, end in ranges:
            is_target[start:end] = True
    if rules.min_prompt is not None:
        # With 0 in front, consecutive pairs of these edges are the gaps between responses: the prompts.
        edges = [0, *(edge for ranges in responses for each in ranges for edge in each), len(tokens)]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            is_target[start:end] |= end - start >= rules.min_prompt
    return tokens, is_target


def _context_and_target(tokens: Array, last: Response, rules: Targets) -> tuple[Array, Array]:
    """An encoder-decoder record: all before the last response as context, then that response as target.

    If either side has no tokens, the record is empty.
    """
    assert rules.eos is not None
    start, end = last[-1] if last else (0, 0)
    if start <= len(rules.before):
        return tokens[:0], np.zeros(0, bool)
    context = _ending_in(tokens[:start], rules.context_end)
    target = _ending_in(tokens[start:end], (rules.eos,))
    return np.append(context, target), np.arange(len(context) + len(target)) >= len(context)


def _ending_in(tokens: Array, ending: tuple[int, ...]) -> Array:
    """The tokens, with `ending` appended unless they end in it already."""
    is_there = not ending or tuple(tokens[-len(ending) :].tolist()) == ending
    return tokens if is_there else np.append(tokens, ending)
