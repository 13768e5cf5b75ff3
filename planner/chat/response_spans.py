r"""Finds the character ranges of the responses in a rendered conversation.

A response is what the model would have to write: all that the template writes for an assistant's message,
from the end of the generation prompt through the stop token. Take this rendering of two messages:

    <user>Hi<end>\n<assistant>Hello<end>\n
                   |header    |    |stop|trailer
                   14         25        35

render.py reports that characters 14 to 36 were written for the assistant's message. probe_delimiters.py has
learned the template's header, stop and trailer. With the header and the trailer cut off, the response is
25 to 35:

>>> text = "<user>Hi<end>\n<assistant>Hello<end>\n"
>>> passage = Passage(14, 36, iteration=2, is_assistant=True, is_tagged=False, outer_iteration=0)
>>> headers = Headers(usual=("<assistant>",), after_tool=(), at_start=())
>>> delimiters = Delimiters(headers, stop="<end>", trailers=("\n",))
>>> delimiters.find_responses(Rendering(text, [passage]), [{"role": "user"}, {"role": "assistant"}])
[[(25, 35)]]
>>> text[25:35]
'Hello<end>'

If the template has {% generation %} tags, a response is instead what they enclose, and its stop.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from planfeed.formats.errors import RecordError, brief
from planfeed.planner.chat.conversations import Message
from planfeed.planner.chat.render import Passage, Rendering

Range: TypeAlias = tuple[int, int]  # half-open
# A response has several ranges if the template writes a tool's result inside it, and none if it is no target.
Response: TypeAlias = list[Range]

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"  # the usual spellings of a special token: <end> or [END]
NEXT_TAG = re.compile(rf"\s*(?:{TAG})")


@dataclass(frozen=True)
class Headers:
    """The texts that may open an assistant's message. In each tuple, the first that matches counts."""

    usual: tuple[str, ...]
    after_tool: tuple[str, ...]  # if a tool's result comes just before
    at_start: tuple[str, ...]  # if the message is the first. These include what opens the text, such as BOS.

    def skip(self, text: str, written: Range, messages: Sequence[Message], turn: int) -> int:
        """The position just after the header, in the range that was written for `messages[turn]`."""
        start, end = written
        if turn == 0:
            headers = self.at_start
        else:
            headers = self.after_tool if messages[turn - 1]["role"] == "tool" else self.usual
        for header in headers:
            if text.startswith(header, start, end):
                return start + len(header)
        raise RecordError(
            f"turn {turn} is written as {brief(text[start:end])}, and not after the chat template's "
            f"generation prompt, {brief(self.usual[0])}, so its start is unknown"
        )


@dataclass(frozen=True)
class Delimiters:
    """What a template writes around a response."""

    headers: Headers | None  # None if the template has {% generation %} tags, which show the start
    stop: str  # the text that ends a response, and that the model must learn to write
    trailers: tuple[str, ...]  # what may follow the stop, such as a newline. It is no target.
    # Whether the template writes a stop for a message itself: for earlier ones, and for the conversation's
    # last. If it does not, the stop is the special token that follows, such as the next message's role.
    closes_earlier: bool = True
    closes_last: bool = True
    has_stop: bool = True  # whether anything ends the last response
    mixes_tools: bool = False  # whether it writes a result as part of the call, or the reverse

    @property
    def is_tagged(self) -> bool:
        return self.headers is None

    def find_responses(self, rendering: Rendering, messages: Sequence[Message]) -> list[Response]:
        """The responses in the rendering of `messages`, in order. One with `weight: 0` has no ranges."""
        if self.mixes_tools and any("tool_calls" in each or each["role"] == "tool" for each in messages):
            raise RecordError("the chat template mixes tool calls with their results, so targets are unknown")
        written = untrimmed_responses(rendering, self.is_tagged)
        responses = []
        for turn, ranges in zip(self._turns(messages, len(written)), written, strict=True):
            if self.headers:
                start = self.headers.skip(rendering.text, ranges[0], messages, turn)
                ranges[0] = (start, ranges[0][1])
            is_last = ranges is written[-1] and messages[-1]["role"] == "assistant"
            is_trained = messages[turn].get("weight") != 0
            responses.append(self._end_at_stop(rendering.text, ranges, is_last) if is_trained else [])
        return responses

    def _turns(self, messages: Sequence[Message], count: int) -> list[int]:
        """For each of the `count` responses that the template wrote, the index of its message."""
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        # If the counts differ, the match is inferred. That is too uncertain where a message has weight 0.
        if count != len(turns) and all(messages[turn].get("weight") != 0 for turn in turns):
            if not self.is_tagged:
                # Some templates join consecutive messages of the assistant into one response.
                turns = [turn for turn in turns if not turn or messages[turn - 1]["role"] != "assistant"]
            elif all(messages[turn].get("content") or "tool_calls" in messages[turn] for turn in turns):
                # The tags select some responses on purpose. A tagged response needs its message only for
                # the weight, and no weight is 0, so any message of the assistant will do.
                turns = turns[-1:] * count
            else:
                raise RecordError("a response is empty, so the chat template's tags do not show where it is")
        if count != len(turns):
            raise RecordError(
                f"the chat template writes {count} responses for {len(turns)} turns of the assistant"
            )
        return turns

    def _end_at_stop(self, text: str, ranges: Response, is_last: bool) -> Response:
        """Move the end of each range to just after its stop, and leave out the ranges that are empty."""
        closes_message = self.closes_last if is_last else self.closes_earlier
        moved = []
        for number, (start, end) in enumerate(ranges, 1):
            is_interrupted = number < len(ranges) and not self.is_tagged  # by a tool's result
            is_closed = closes_message and not is_interrupted
            if not is_closed and (tag := NEXT_TAG.match(text, end)):
                end = tag.end()
            elif self.is_tagged:
                if self.stop not in text[start:end] and text.startswith(self.stop, end):
                    end += len(self.stop)  # The tags left the stop out.
            elif is_closed:
                end = start + len(self._without_trailer(text[start:end]))
            if start < end:
                moved.append((start, end))
        return moved

    def _without_trailer(self, written: str) -> str:
        for trailer in self.trailers:
            if written.endswith(self.stop + trailer):
                return written.removesuffix(trailer)
        return written.rstrip()


def untrimmed_responses(rendering: Rendering, is_tagged: bool) -> list[Response]:
    """All that the template wrote for each response, which may include a header and a trailer."""
    return _from_tags(rendering.passages) if is_tagged else _from_loops(rendering.passages)


def _from_loops(passages: list[Passage]) -> list[Response]:
    """One response for each loop iteration over a message of the assistant.

    An inner loop may write another message, such as a tool's result, in the middle. The response then gets
    a further range, which stays empty if nothing follows. So every range but the last was interrupted.
    """
    by_iteration: dict[int, Response] = {}
    for passage in passages:
        if passage.is_assistant:
            _extend(by_iteration.setdefault(passage.iteration, []), passage)
        elif interrupted := by_iteration.get(passage.outer_iteration):
            interrupted[:] = [(start, end) for start, end in interrupted if start < end]
            interrupted.append((passage.end, passage.end))
    return list(by_iteration.values())


def _from_tags(passages: list[Passage]) -> list[Response]:
    """Tagged passages form one response if they are for one message of the assistant, or if they touch."""
    responses: list[Response] = []
    by_iteration: dict[int, Response] = {}
    current: Response = []
    for passage in passages:
        if not passage.is_tagged:
            continue
        if passage.is_assistant:
            current = by_iteration.setdefault(passage.iteration, [])
        elif not _touches(current, passage):
            current = []
        if not current:
            responses.append(current)
        _extend(current, passage)
    return responses


def _touches(response: Response, passage: Passage) -> bool:
    return bool(response) and response[-1][1] == passage.start


def _extend(response: Response, passage: Passage) -> None:
    """Add a passage to a response, as part of the last range if the two touch."""
    start = response.pop()[0] if _touches(response, passage) else passage.start
    response.append((start, passage.end))
