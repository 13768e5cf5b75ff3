"""What a chat template writes around a response, learned by rendering trial conversations."""

import re
from contextlib import suppress
from typing import NamedTuple

from planfeed.formats.errors import RecordError
from planfeed.planner.chat.conversations import Message
from planfeed.planner.chat.probe_inputs import (
    ANSWERED,
    ANSWERED_AGAIN,
    ARGUMENT,
    ASKED,
    ASKED_AGAIN,
    RESULT,
    SYSTEM,
    Dialect,
    Render,
    say,
    trial_calls,
)
from planfeed.planner.chat.render import Rendering
from planfeed.planner.chat.response_spans import NEXT_TAG, TAG, Frame, Headers, written_for_responses

_ATOM = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_QUESTION, _ANSWER = say("user", ASKED), say("assistant", ANSWERED)
# Headers are learned from an answer before another question, since the last may get empty reasoning.
_ANSWER_AND_MORE = [_ANSWER, say("user", ASKED_AGAIN), say("assistant", ANSWERED_AGAIN)]
_CHAT = [_QUESTION, *_ANSWER_AND_MORE]


class _Around(NamedTuple):
    """The response that holds a word: where it starts, and its text before and after the word."""

    start: int
    before: str
    after: str


class _Trials:
    def __init__(self, render: Render, dialect: Dialect) -> None:
        self._render, self._dialect = render, dialect
        self.chat = self.run(_CHAT)
        self.is_tagged = any(passage.is_tagged for passage in self.chat.passages)
        call, result = trial_calls({"word": ARGUMENT})
        self.use_of_tool = [_QUESTION, call if dialect.takes_calls else say("assistant", ARGUMENT), result]

    def run(self, messages: list[Message], prompt: bool = False) -> Rendering:
        return self._render([self._dialect.translate(message) for message in messages], prompt)

    def responses_in(self, rendering: Rendering) -> str:
        return "".join(rendering.text[start:end] for start, end in self._spans(rendering))

    def around(self, word: str, rendering: Rendering) -> _Around:
        for start, end in self._spans(rendering):
            before, found, after = rendering.text[start:end].partition(word)
            if found:
                return _Around(start, before, after)
        if word not in rendering.text:
            raise RecordError("it does not write the content of the assistant's messages")
        where = "in its {% generation %} tags" if self.is_tagged else "straight from a loop over the messages"
        raise RecordError(f"it does not write the assistant's messages {where}")

    def _spans(self, rendering: Rendering) -> list[tuple[int, int]]:
        return [span for spans in written_for_responses(rendering, self.is_tagged) for span in spans]


def learn_frame(render: Render, dialect: Dialect, eos_token: str | None) -> Frame:
    """Raises `RecordError` with the reason if the template's responses cannot be found."""
    trials = _Trials(render, dialect)
    last = trials.around(ANSWERED_AGAIN, trials.chat).after
    tags_only_last = trials.is_tagged and ANSWERED not in trials.responses_in(trials.chat)
    earlier = last if tags_only_last else trials.around(ANSWERED, trials.chat).after
    stop = _common(earlier, last).rstrip()
    if eos_token and eos_token in stop:
        stop = stop[: stop.index(eos_token) + len(eos_token)]
    if not trials.is_tagged and _mixes_messages(trials):
        raise RecordError("it writes other messages as part of the assistant's")
    return Frame(
        headers=None if trials.is_tagged else _learn_headers(trials),
        stop=stop,
        trailers=(earlier[len(stop) :], last[len(stop) :]) if stop else (),
        closes_earlier=bool(earlier.strip()),
        closes_last=bool(last.strip()),
        has_stop=bool(last.strip() or NEXT_TAG.match(trials.chat.text.rpartition(ANSWERED_AGAIN)[2])),
        mixes_tools=not trials.is_tagged and _mixes_tools(trials),
    )


def _mixes_messages(trials: _Trials) -> bool:
    own = trials.responses_in(trials.chat)
    with suppress(RecordError):  # It may refuse a system prompt.
        own += trials.responses_in(trials.run([say("system", SYSTEM), *_CHAT]))
    return any(word in own for word in (SYSTEM, ASKED, ASKED_AGAIN))


def _mixes_tools(trials: _Trials) -> bool:
    try:
        own = trials.responses_in(trials.run([*trials.use_of_tool, _ANSWER]))
    except RecordError:  # A template that refuses tools will say so for each record.
        return False
    return RESULT in own or ARGUMENT not in own


def _learn_headers(trials: _Trials) -> Headers:
    """A template that refuses one of the trials will also refuse each record of that kind."""
    usual = after_tool = at_start = _headers_after(trials, [_QUESTION], ASKED)
    with suppress(RecordError):
        found = _headers_after(trials, trials.use_of_tool, RESULT) + usual
        after_tool = tuple(sorted(found, key=lambda header: not header))  # An empty one always fits.
    with suppress(RecordError):
        opening = _plain_header(trials, trials.run(_ANSWER_AND_MORE))
        plain = _plain_header(trials, trials.chat)
        preamble = opening.removesuffix(plain)
        at_start = tuple(preamble + header for header in usual) if opening.endswith(plain) else (opening,)
    return Headers(usual, after_tool, at_start)


def _headers_after(trials: _Trials, history: list[Message], word: str) -> tuple[str, ...]:
    """What may open a response to a history that ends in a word, the generation prompt first."""
    rendering = trials.run([*history, *_ANSWER_AND_MORE])
    plain = _plain_header(trials, rendering)
    between = rendering.text[: trials.around(ANSWERED, rendering).start].rpartition(word)[2]
    prompted = trials.run(history, prompt=True).text.rpartition(word)[2]
    has_prompt = trials.run([_QUESTION], prompt=True).text != trials.run([_QUESTION]).text
    if not (has_prompt and (prompted.startswith(between) or between.startswith(prompted))):
        return (plain,)
    prompt = prompted[len(between) :]
    shared = _common(prompt, plain)
    return (prompt, plain, shared) if shared else (prompt, plain)


def _plain_header(trials: _Trials, rendering: Rendering) -> str:
    """What the first answer's own turn writes before it. The model writes a mere space itself."""
    before = trials.around(ANSWERED, rendering).before
    return before if before.strip() else ""


def _common(one: str, other: str) -> str:
    """What two texts start with, in whole words and tags."""
    length = 0
    for first, second in zip(_ATOM.findall(one), _ATOM.findall(other), strict=False):
        if first != second:
            break
        length += len(first)
    return one[:length]
