"""Where the responses lie in a rendered conversation.

A response is what the model would have to write: all that the template writes for the message, from the
end of the generation prompt through the stop token. The sandbox says what was written for which message,
and a frame what opens and closes a response. If the template has {% generation %} tags, they rule.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from planfeed.formats.errors import RecordError, brief
from planfeed.planner.chat.conversations import Message
from planfeed.planner.chat.render import Passage, Rendering

# Half-open ranges: several if the template puts a tool's result inside it, and none if it has no target.
Response: TypeAlias = list[tuple[int, int]]

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"  # how special tokens are spelled
NEXT_TAG = re.compile(rf"\s*(?:{TAG})")


@dataclass(frozen=True)
class Headers:
    """What opens a response is the first of these that it starts with."""

    usual: tuple[str, ...]
    after_tool: tuple[str, ...]
    at_start: tuple[str, ...]  # with what opens the whole text, such as BOS

    def skip(self, text: str, span: tuple[int, int], messages: Sequence[Message], turn: int) -> int:
        """Where a response starts, given all that was written for its turn."""
        start, end = span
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
class Frame:
    """What a template writes around a response."""

    headers: Headers | None  # None if it has {% generation %} tags
    stop: str
    trailers: tuple[str, ...]  # what may follow the stop
    closes_earlier: bool  # else the stop is the tag that follows, such as the next message's role
    closes_last: bool
    has_stop: bool
    mixes_tools: bool  # It writes results as part of the call, or calls as part of the result.

    @property
    def is_tagged(self) -> bool:
        return self.headers is None

    def find(self, rendering: Rendering, messages: Sequence[Message]) -> list[Response]:
        if self.mixes_tools and any("tool_calls" in it or it["role"] == "tool" for it in messages):
            raise RecordError("the chat template mixes tool calls with their results, so targets are unknown")
        written = written_for_responses(rendering, self.is_tagged)
        responses = []
        for turn, spans in zip(self._turns(messages, len(written)), written, strict=True):
            if self.headers:
                spans[0] = self.headers.skip(rendering.text, spans[0], messages, turn), spans[0][1]
            is_last = spans is written[-1] and messages[-1]["role"] == "assistant"
            is_trained = messages[turn].get("weight") != 0
            responses.append(self._through_stop(rendering.text, spans, is_last) if is_trained else [])
        return responses

    def _turns(self, messages: Sequence[Message], count: int) -> list[int]:
        """The turn of each of the `count` responses that were written."""
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        # A turn of weight 0 must be told from the others for certain.
        if count != len(turns) and all(messages[turn].get("weight") != 0 for turn in turns):
            if not self.is_tagged:  # Some templates join responses that follow each other.
                turns = [turn for turn in turns if not turn or messages[turn - 1]["role"] != "assistant"]
            elif all(messages[turn].get("content") or "tool_calls" in messages[turn] for turn in turns):
                turns = turns[-1:] * count  # The tags pick some on purpose, and any turn will do for them.
            else:
                raise RecordError("a response is empty, so the chat template's tags do not show where it is")
        if count != len(turns):
            raise RecordError(
                f"the chat template writes {count} responses for {len(turns)} turns of the assistant"
            )
        return turns

    def _through_stop(self, text: str, spans: Response, is_last: bool) -> Response:
        found = []
        for number, (start, end) in enumerate(spans, 1):
            is_cut_short = number < len(spans) and not self.is_tagged
            closes = (self.closes_last if is_last else self.closes_earlier) and not is_cut_short
            if not closes and (tag := NEXT_TAG.match(text, end)):
                end = tag.end()
            elif self.is_tagged:  # The tags may leave the stop out.
                is_left_out = self.stop not in text[start:end] and text.startswith(self.stop, end)
                end += len(self.stop) if is_left_out else 0
            elif closes:
                own = text[start:end]
                trailer = next((it for it in self.trailers if own.endswith(self.stop + it)), None)
                end = start + len(own.rstrip()) if trailer is None else end - len(trailer)
            found.append((start, end))
        return [(start, end) for start, end in found if start < end]


def written_for_responses(rendering: Rendering, is_tagged: bool) -> list[Response]:
    """All that was written for each response, with its header and with what follows its stop."""
    return (_in_tags if is_tagged else _in_loops)(rendering.passages)


def _in_loops(passages: list[Passage]) -> list[Response]:
    """A span that another message cuts short has one after it, though that may be empty."""
    by_visit: dict[int, Response] = {}
    for passage in passages:
        if passage.is_assistant:
            _extend(by_visit.setdefault(passage.visit, []), passage)
        elif outer := by_visit.get(passage.within):
            outer[:] = [*((start, end) for start, end in outer if start < end), (passage.end, passage.end)]
    return list(by_visit.values())


def _in_tags(passages: list[Passage]) -> list[Response]:
    """Tags make one response if they are for one message of the assistant, or else if they touch."""
    responses: list[Response] = []
    by_visit: dict[int, Response] = {}
    spans: Response = []
    for passage in passages:
        if not passage.is_tagged:
            continue
        if passage.is_assistant:
            spans = by_visit.setdefault(passage.visit, [])
        elif not _touches(spans, passage):
            spans = []
        if not spans:
            responses.append(spans)
        _extend(spans, passage)
    return responses


def _touches(spans: Response, passage: Passage) -> bool:
    return bool(spans) and spans[-1][1] == passage.start


def _extend(spans: Response, passage: Passage) -> None:
    start = spans.pop()[0] if _touches(spans, passage) else passage.start
    spans.append((start, passage.end))
