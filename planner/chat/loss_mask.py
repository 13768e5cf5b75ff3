"""From an example's tokens and responses to the record that is stored: its tokens, and which are targets."""

from dataclasses import dataclass

import msgspec
import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import RecordError
from planfeed.planner.chat.response_spans import Response


@dataclass(frozen=True)
class Example:
    tokens: Array
    responses: list[Response]  # in tokens. All that lies between them is prompt.
    ends_in_response: bool


class Targets(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An id is added only where it is not there already."""

    before: tuple[int, ...] = ()  # BOS
    eos: int | None = None  # ends the last response
    last_only: bool = False
    min_prompt: int | None = None  # Prompts of this many tokens are targets too.
    encoder_decoder: bool = False
    context_end: tuple[int, ...] = ()  # what the tokenizer puts after an encoder's input


def arrange(example: Example, rules: Targets) -> tuple[Array, Array]:
    """The record's tokens, and whether each is a target."""
    tokens, responses = example.tokens, example.responses
    if not len(tokens):
        return tokens, np.zeros(0, bool)
    if tuple(tokens[: len(rules.before)].tolist()) != rules.before:
        tokens, added = np.append(rules.before, tokens), len(rules.before)
        responses = [[(start + added, end + added) for start, end in spans] for spans in responses]
    last = responses[-1] if example.ends_in_response else []
    if rules.encoder_decoder:
        if not example.ends_in_response:
            raise RecordError("it does not end in a response, so a decoder has no target")
        return _context_and_target(tokens, last, rules)
    # EOS may stand at the end of the last response, or after all that the template writes.
    if last and rules.eos not in (None, tokens[last[-1][1] - 1], tokens[-1]):
        responses = [*responses[:-1], [*last, (len(tokens), len(tokens) + 1)]]
        tokens = np.append(tokens, rules.eos)

    is_target = np.zeros(len(tokens), bool)
    for spans in responses[-1:] if rules.last_only else responses:
        for start, end in spans:
            is_target[start:end] = True
    if rules.min_prompt is not None:
        edges = [0, *(edge for spans in responses for span in spans for edge in span), len(tokens)]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            is_target[start:end] |= end - start >= rules.min_prompt
    return tokens, is_target


def _context_and_target(tokens: Array, last: Response, rules: Targets) -> tuple[Array, Array]:
    """Without a response or a context, the record is empty."""
    assert rules.eos is not None
    start, end = last[-1] if last else (0, 0)
    if start <= len(rules.before):
        return tokens[:0], np.zeros(0, bool)
    context = _ending_in(tokens[:start], rules.context_end)
    target = _ending_in(tokens[start:end], (rules.eos,))
    return np.append(context, target), np.arange(len(context) + len(target)) >= len(context)


def _ending_in(tokens: Array, ending: tuple[int, ...]) -> Array:
    is_there = not ending or tuple(tokens[-len(ending) :].tolist()) == ending
    return tokens if is_there else np.append(tokens, ending)
