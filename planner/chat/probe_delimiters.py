r"""Learns what a chat template writes around a response, by rendering probe conversations.

The main probe has two questions and two answers, whose contents are sentinel words. With A1 and A2 for the
answers' words, the template below writes this for the assistant's two messages:

    <assistant>A1<end>\n
    <assistant>A2<end>\n

The stop is the text that follows both words, without white space at its end. The rest is the trailer.
The header is the generation prompt, or else what stands before A1.

>>> from planfeed.planner.chat.render import compile_template
>>> template = compile_template("{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}")
>>> text_only = MessageFormat(takes_text=True, takes_parts=False)
>>> found = probe_delimiters(lambda messages, _: template({"messages": messages}), text_only, eos_token=None)
>>> found.headers.usual, found.stop, found.trailers
(('<assistant>',), '<end>', ('\n', '\n'))

Further probes learn the header after a tool's result, and at the very start of a conversation.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from planfeed.formats.errors import RecordError
from planfeed.planner.chat.conversations import Message
from planfeed.planner.chat.probe_inputs import (
    ANSWER,
    ARGUMENT,
    QUESTION,
    RESULT,
    SECOND_ANSWER,
    SECOND_QUESTION,
    SYSTEM,
    MessageFormat,
    Render,
    make_message,
    tool_exchange,
)
from planfeed.planner.chat.render import Rendering
from planfeed.planner.chat.response_spans import NEXT_TAG, TAG, Delimiters, Headers, untrimmed_responses

_WORD_OR_TAG = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_QUESTION_MESSAGE = make_message("user", QUESTION)
_ANSWER_MESSAGE = make_message("assistant", ANSWER)
# Headers are learned from an answer that is not the last, since some templates give the last an empty
# reasoning block.
_ANSWER_AND_MORE = [
    _ANSWER_MESSAGE,
    make_message("user", SECOND_QUESTION),
    make_message("assistant", SECOND_ANSWER),
]
_CHAT = [_QUESTION_MESSAGE, *_ANSWER_AND_MORE]


class _Around(NamedTuple):
    """The response that holds a sentinel word: its start, and its text before and after the word."""

    start: int
    before: str
    after: str


class _Prober:
    """Renders probe conversations with one template, and finds the responses in them."""

    def __init__(self, render: Render, message_format: MessageFormat) -> None:
        self._render = render
        self._message_format = message_format
        self.chat = self.run(_CHAT)
        self.is_tagged = any(passage.is_tagged for passage in self.chat.passages)
        call, result = tool_exchange({"word": ARGUMENT})
        if not message_format.takes_calls:
            call = make_message("assistant", ARGUMENT)
        self.tool_chat = [_QUESTION_MESSAGE, call, result]

    def run(self, messages: list[Message], prompt: bool = False) -> Rendering:
        return self._render([self._message_format.convert(message) for message in messages], prompt)

    def response_text(self, rendering: Rendering) -> str:
        return "".join(rendering.text[start:end] for start, end in self._ranges(rendering))

    def around(self, word: str, rendering: Rendering) -> _Around:
        for start, end in self._ranges(rendering):
            before, found, after = rendering.text[start:end].partition(word)
            if found:
                return _Around(start, before, after)
        if word not in rendering.text:
            raise RecordError("it does not write the content of the assistant's messages")
        where = "in its {% generation %} tags" if self.is_tagged else "straight from a loop over the messages"
        raise RecordError(f"it does not write the assistant's messages {where}")

    def _ranges(self, rendering: Rendering) -> list[tuple[int, int]]:
        return [each for ranges in untrimmed_responses(rendering, self.is_tagged) for each in ranges]


def probe_delimiters(render: Render, message_format: MessageFormat, eos_token: str | None) -> Delimiters:
    """The template's delimiters. Raises `RecordError` with the reason if its responses cannot be found."""
    prober = _Prober(render, message_format)
    after_last = prober.around(SECOND_ANSWER, prober.chat).after
    tags_only_last = prober.is_tagged and ANSWER not in prober.response_text(prober.chat)
    after_earlier = after_last if tags_only_last else prober.around(ANSWER, prober.chat).after
    stop = _common_prefix(after_earlier, after_last).rstrip()
    if eos_token and eos_token in stop:
        stop = stop[: stop.index(eos_token) + len(eos_token)]
    if not prober.is_tagged and _mixes_messages(prober):
        raise RecordError("it writes other messages as part of the assistant's")
    tag_after_loop = NEXT_TAG.match(prober.chat.text.rpartition(SECOND_ANSWER)[2])
    return Delimiters(
        headers=None if prober.is_tagged else _probe_headers(prober),
        stop=stop,
        trailers=(after_earlier[len(stop) :], after_last[len(stop) :]) if stop else (),
        closes_earlier=bool(after_earlier.strip()),
        closes_last=bool(after_last.strip()),
        has_stop=bool(after_last.strip() or tag_after_loop),
        mixes_tools=not prober.is_tagged and _mixes_tools(prober),
    )


def _mixes_messages(prober: _Prober) -> bool:
    """Whether a question or the system prompt is written as part of a response."""
    responses = prober.response_text(prober.chat)
    with suppress(RecordError):  # It may refuse a system prompt.
        responses += prober.response_text(prober.run([make_message("system", SYSTEM), *_CHAT]))
    return any(word in responses for word in (SYSTEM, QUESTION, SECOND_QUESTION))


def _mixes_tools(prober: _Prober) -> bool:
    """Whether a tool's result is written as part of a response, or the call outside every response."""
    try:
        responses = prober.response_text(prober.run([*prober.tool_chat, _ANSWER_MESSAGE]))
    except RecordError:  # A template that refuses tools will say so for each record.
        return False
    return RESULT in responses or ARGUMENT not in responses


def _probe_headers(prober: _Prober) -> Headers:
    """The headers for each context. If the template refuses a probe, the usual headers stand in.

    That is safe, since the template will also refuse each record that has such a context.
    """
    usual = after_tool = at_start = _headers_after(prober, [_QUESTION_MESSAGE], QUESTION)
    with suppress(RecordError):
        found = _headers_after(prober, prober.tool_chat, RESULT) + usual
        # An empty header matches anything, so it must come last.
        after_tool = tuple(sorted(found, key=lambda header: not header))
    with suppress(RecordError):
        opening = _plain_header(prober, prober.run(_ANSWER_AND_MORE))
        plain = _plain_header(prober, prober.chat)
        preamble = opening.removesuffix(plain)  # such as BOS or a default system prompt
        at_start = tuple(preamble + header for header in usual) if opening.endswith(plain) else (opening,)
    return Headers(usual, after_tool, at_start)


def _headers_after(prober: _Prober, history: list[Message], word: str) -> tuple[str, ...]:
    """The headers that may open a response to `history`, whose last message holds the sentinel `word`.

    In order of preference: the generation prompt, the header in a finished conversation, and the start that
    those two share. They differ where, for example, only the generation prompt opens a <think> block.
    """
    rendering = prober.run([*history, *_ANSWER_AND_MORE])
    plain = _plain_header(prober, rendering)
    # What follows `word`: up to the assistant's message, and up to the end of the generation prompt.
    between = rendering.text[: prober.around(ANSWER, rendering).start].rpartition(word)[2]
    prompted = prober.run(history, prompt=True).text.rpartition(word)[2]
    has_prompt = prober.run([_QUESTION_MESSAGE], prompt=True).text != prober.run([_QUESTION_MESSAGE]).text
    if not (has_prompt and (prompted.startswith(between) or between.startswith(prompted))):
        return (plain,)
    prompt = prompted[len(between) :]
    shared = _common_prefix(prompt, plain)
    return (prompt, plain, shared) if shared else (prompt, plain)


def _plain_header(prober: _Prober, rendering: Rendering) -> str:
    """What the template writes for the first answer before its content.

    White space alone is no header: the model writes that itself, as part of its first token.
    """
    before = prober.around(ANSWER, rendering).before
    return before if before.strip() else ""


def _common_prefix(one: str, other: str) -> str:
    """The longest start that two texts share, in whole words and tags."""
    length = 0
    for first, second in zip(_WORD_OR_TAG.findall(one), _WORD_OR_TAG.findall(other), strict=False):
        if first != second:
            break
        length += len(first)
    return one[:length]
