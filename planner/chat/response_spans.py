r"""Finds the responses of a conversation the fast way: in one rendering, from what was written for each.

The rule is that of inference.py. Take this rendering of two messages:

    <user>Hi<end>\n<assistant>Hello<end>\n
                   |header    |    |stop|trailer
                   14         25        35

render.py reports that characters 14 to 36 were written for the assistant's message. probe_delimiters.py has
learned the template's header, stop and trailer. With the header and the trailer cut off, the response is
25 to 35. A response that does not have the usual header gets its start from inference.py.

A template may change its generation prompt with the conversation. So the first response's start is checked
against inference.py, and the questions are searched for the template's switches, such as `/no_think`. If
either shows a change, every start comes from inference.py.

This also finds what {% generation %} tags enclose, with its stop. tags.py holds that to the rule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

from planfeed.formats.errors import RecordError
from planfeed.planner.chat.conversations import Message, text_of
from planfeed.planner.chat.inference import Inference, Range, Start, follow
from planfeed.planner.chat.render import Passage, Rendering
from planfeed.planner.chat.stops import NEXT_TAG

# A response has several ranges if the template writes a tool's result inside it, and none if it is no target.
Response: TypeAlias = list[Range]


@dataclass(frozen=True)
class Header:
    """What stands between the start of what is written for a message, and the start of its response."""

    text: str
    length: int  # negative if the response starts in what is written for the message before
    unwritten: str  # how the generation prompt goes on. A response that has it starts after it.

    @classmethod
    def between(cls, text: str, written: int, start: Start) -> Self:
        first, last = sorted((written, start.position))
        return cls(text[first:last], start.position - written, start.unwritten)

    def skip(self, text: str, written: int) -> int | None:
        """The start of the response whose message starts at `written`, or None if it has another header."""
        if not text.startswith(self.text, written + min(self.length, 0)):
            return None
        position, lacking = follow(self.unwritten, text, written + self.length)
        return written + self.length if lacking.strip() else position


@dataclass(frozen=True)
class Delimiters:
    """What a template writes around a response."""

    # By the role of the message before. None if the template has {% generation %} tags, which show the start.
    headers: Mapping[str, Header] | None
    stop: str  # the text that ends a response, and that the model must learn to write
    trailers: tuple[str, ...]  # what may follow the stop, such as a newline. It is no target.
    # Whether the template writes a stop for a message itself: for earlier ones, and for the conversation's
    # last. If it does not, the stop is the special token that follows, such as the next message's role.
    closes_earlier: bool = True
    closes_last: bool = True
    finds_calls: bool = True  # whether the responses are also found in a conversation with tool calls
    switches: tuple[str, ...] = ()  # texts that change the generation prompt if a question has them

    @property
    def is_tagged(self) -> bool:
        return self.headers is None

    def find_responses(
        self, rendering: Rendering, messages: Sequence[Message], inference: Inference
    ) -> list[Response]:
        """The responses in the rendering of `messages`, in order. Raises `RecordError` if it is unsure."""
        if not self.finds_calls and any("tool_calls" in each or each["role"] == "tool" for each in messages):
            raise RecordError("what the chat template writes for each message does not show where calls are")
        text = rendering.text
        written = untrimmed_responses(rendering, self.is_tagged)
        responses: list[Response] = []
        trusts_headers = not self._has_switch(messages)
        is_checked = False
        for turn, ranges in zip(self._turns(messages, len(written)), written, strict=True):
            if not self.is_tagged:
                start = usual = None
                if turn and trusts_headers:
                    start = usual = self._after_header(text, ranges[0][0], messages[turn - 1]["role"])
                if start is None or not is_checked:
                    start = inference.start(text, messages, turn).position
                if usual is not None:
                    trusts_headers, is_checked = start == usual, True
                ranges[0] = (start, ranges[0][1])
            is_last = ranges is written[-1] and messages[-1]["role"] == "assistant"
            is_trained = messages[turn].get("weight") != 0
            responses.append(self._end_at_stop(text, ranges, is_last) if is_trained else [])
        return responses

    def _has_switch(self, messages: Sequence[Message]) -> bool:
        texts = (text_of(each).lower() for each in messages if each["role"] != "assistant")
        return bool(self.switches) and any(it.lower() in text for text in texts for it in self.switches)

    def _after_header(self, text: str, written: int, previous_role: str) -> int | None:
        """The start of a response, or None unless the known headers agree on one."""
        assert self.headers is not None
        # After a result, a template may go on with the assistant's turn, or open a new one.
        roles = ("tool", "user") if previous_role == "tool" else ("user",)
        starts = {self.headers[role].skip(text, written) for role in roles if role in self.headers} - {None}
        return starts.pop() if len(starts) == 1 else None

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
