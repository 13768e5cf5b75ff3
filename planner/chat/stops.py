r"""Learns the stop tokens of a chat template, from what it writes after an answer and after a tool call.

Each is rendered twice: at the end of a conversation, and before another message. What follows it both times
closes it. Here that is `<end>`, and the `<eos>` after the last answer is no part of the stop:

>>> def write(messages, prompt):
...     return "".join(f"<{it['role']}>{it.get('content')}<end>\n" for it in messages) + "<eos>"
>>> stops = probe_stops(write, eos_token="<eos>")
>>> stops.answer, stops.last_answer
('<end>', '<end>')

If nothing closes it, its stop is the special token that opens the next message.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from planfeed.formats.errors import RecordError
from planfeed.planner.chat.conversations import Message
from planfeed.planner.chat.probe_inputs import (
    ANSWER,
    ARGUMENT,
    CHAT,
    RESULT,
    SECOND_ANSWER,
    SECOND_QUESTION,
    TOOL_CHAT,
)

# Takes messages and whether to add the generation prompt. Raises `RecordError` if the template fails.
Write: TypeAlias = Callable[[Sequence[Message], bool], str]

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"  # the usual spellings of a special token: <end> or [END]
NEXT_TAG = re.compile(rf"\s*(?:{TAG})")
_LAST_TAG = re.compile(rf"(?:{TAG})\Z")
_PIECE = re.compile(rf"{TAG}|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Stops:
    """The text that ends each kind of response. It is empty if the template writes none."""

    answer: str
    last_answer: str  # at the end of the conversation
    before_question: str  # all that stands between an answer and the next question, with the stop
    call: str = ""
    # How the template ends a call that nothing follows, and how it ends the same call before a result.
    final_call: tuple[str, str] = ("", "")

    def with_final_call_closed(self, text: str) -> str:
        """The text of a conversation that ends in a call, which now ends as it would before its result."""
        written, wanted = self.final_call
        return text.removesuffix(written) + wanted if text.endswith(written) else text

    def end(self, text: str, start: int, limit: int, message: Message, is_last: bool) -> int | None:
        """The position after the stop of the response at `start`. Later content starts at `limit`."""
        stop = self.last_answer if is_last else self.answer
        for each in (self.call, stop) if "tool_calls" in message else (stop,):
            if each and (found := text.rfind(each, start, limit)) >= 0:
                return found + len(each)
        if not stop and text.endswith(self.before_question, start, limit):
            return limit - len(self.before_question)
        return None


def probe_stops(write: Write, eos_token: str | None) -> Stops:
    """The stops of a template. Raises `RecordError` if it does not write answers."""
    text = write(CHAT, False)
    if ANSWER not in text and SECOND_ANSWER not in text:
        raise RecordError("it does not write the content of the assistant's messages")
    last = text.partition(SECOND_ANSWER)[2]
    earlier = text.partition(ANSWER)[2].partition(SECOND_QUESTION)[0]
    next_tag = tag[0] if (tag := NEXT_TAG.match(earlier)) else ""
    shared = common_prefix(earlier, last)
    if not last.strip():
        stops = Stops(next_tag or shared, "", earlier)
    elif not shared.strip():
        stops = Stops(_last_tag(next_tag), _last_tag(_through(eos_token, last.rstrip())), earlier)
    else:
        # A template may open a response after every conversation. That opening starts like a question's.
        opens_response = not earlier.startswith(last) and write(CHAT[:1], True).endswith(last[len(shared) :])
        is_known = eos_token and eos_token in shared
        stop = (
            next_tag if opens_response and next_tag and not is_known else _through(eos_token, shared.rstrip())
        )
        stops = Stops(_last_tag(stop), _last_tag(stop), earlier)
    try:
        return _with_calls(stops, write, trailer=last.rpartition(stops.last_answer or last or " ")[2])
    except RecordError:  # A template that refuses calls will say so for each record.
        return stops


def _with_calls(stops: Stops, write: Write, trailer: str) -> Stops:
    """Add the stop of a call. `trailer` is what the template writes after the last answer's stop."""
    last = write(TOOL_CHAT[:2], False).rpartition(ARGUMENT)[2]
    _, has_call, earlier = write(TOOL_CHAT, False).partition(RESULT)[0].rpartition(ARGUMENT)
    if not has_call:
        return stops
    shared = common_prefix(earlier, last).rstrip()
    closes_messages = bool(stops.last_answer)
    if closes_messages and stops.answer and stops.answer in earlier:
        closing = _through(stops.answer, earlier)
    elif closes_messages and last[len(shared) :].strip() in ("", trailer.strip()):
        closing = shared
    else:
        closing = earlier[: tag.end()] if (tag := NEXT_TAG.match(earlier, len(shared))) else shared
    stops = replace(stops, call=_last_tag(closing))
    # A template may end every conversation in a token of its own, such as EOS.
    has_own_end = closes_messages and stops.last_answer != stops.answer and stops.last_answer in last
    if last.startswith(closing) or has_own_end:
        return stops
    return replace(stops, final_call=(last[len(shared) :], closing[len(shared) :]))


def common_prefix(one: str, other: str) -> str:
    """The longest start that two texts share, in whole words and tags."""
    length = 0
    for first, second in zip(_PIECE.finditer(one), _PIECE.finditer(other), strict=False):
        if first[0] != second[0]:
            break
        length = first.end()
    return one[:length]


def _through(token: str | None, text: str) -> str:
    """The text up to the end of `token`, if that is in it."""
    return "".join(text.partition(token)[:2]) if token else text


def _last_tag(text: str) -> str:
    """The tag in which the text ends, or else all of it."""
    return tag[0] if (tag := _LAST_TAG.search(text)) else text
