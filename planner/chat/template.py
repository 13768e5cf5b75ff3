"""A chat template makes a conversation into text, with the places of its responses."""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jinja2

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError, RecordError
from planfeed.planner.chat.conversations import Conversation, Message, text_of
from planfeed.planner.chat.probe_delimiters import learn_frame
from planfeed.planner.chat.probe_inputs import ASKED, SYSTEM, TOOL_NAME, TOOLS, Dialect, learn_dialect, say
from planfeed.planner.chat.render import Rendering, compile_template
from planfeed.planner.chat.response_spans import Frame, Response

_RESERVED = ("messages", "add_generation_prompt")
_GLANCE = 64  # characters by which a message is known in the text
# Content that shows whether a message is written: digits, which no template changes, ending in its turn.
_STAND_IN, _STAND_INS = "7304{:09}", re.compile(r"(?=(7304\d{9}))")


@dataclass(frozen=True)
class Chat:
    text: str
    responses: list[Response]  # in characters
    ends_in_response: bool
    left_out: dict[str, int]  # how many of each thing the template does not write


@dataclass(frozen=True)
class _Manner:
    """All that trials show of a template. It may differ when there are tools."""

    dialect: Dialect
    frame: Frame
    writes_tools: bool


class ChatTemplate:
    """Raises `PlanfeedError` at once if the template cannot be run or its responses cannot be found."""

    def __init__(self, name: str, sources: tuple[str, str], variables: Mapping[str, Any]) -> None:
        self.digest = digest_of(sources, json.dumps(variables))  # `tojson` shows the order of keys.
        self._variables = {"tools": None, "documents": None, **variables}
        if taken := [key for key in _RESERVED if key in variables]:
            raise PlanfeedError(f"template_kwargs.{taken[0]}: planfeed sets this itself. Leave it out.")
        try:
            compiled = {source: compile_template(source) for source in set(sources)}
        except jinja2.TemplateSyntaxError as error:
            raise PlanfeedError(f"{name}, line {error.lineno}: not valid Jinja: {error.message}") from error
        self._plain, self._with_tools = (compiled[source] for source in sources)
        try:
            self._manner = self._learn(None)
        except RecordError as error:
            raise PlanfeedError(
                f"The responses cannot be found in what {name} writes for a simple conversation: {error}. "
                "Set `chat_template` to one that loops over `messages`, or that has {% generation %} tags "
                "around each response, outside any macro."
            ) from None
        self._tool_manner: _Manner | str  # or why there is none
        try:
            self._tool_manner = self._learn(TOOLS)
        except RecordError as error:
            self._tool_manner = f"it has tools, and the responses cannot be found with tools: {error}"

    @property
    def has_stop(self) -> bool:
        return self._manner.frame.has_stop

    def apply(self, conversation: Conversation) -> Chat:
        """Raises `RecordError` if the template does not take this conversation."""
        manner = self._tool_manner if conversation.tools else self._manner
        if isinstance(manner, str):
            raise RecordError(manner)
        messages: list[Message] = []
        try:
            messages.extend(map(manner.dialect.translate, conversation.messages))
        except RecordError as error:
            raise RecordError(f"turn {len(messages)} {error}") from None
        try:
            rendering = self._render(conversation.tools, messages)
        except RecordError as error:
            raise RecordError(
                f"at turn {self._first_refused(conversation.tools, messages, error)}, {error}"
            ) from None
        responses, last = manner.frame.find(rendering, messages), messages[-1]
        ends_in_response = bool(responses) and last["role"] == "assistant" and last.get("weight") != 0
        left_out = {
            "messages": self._left_out(rendering.text, conversation.tools, messages, manner.dialect),
            "lists_of_tools": int(bool(conversation.tools) and not manner.writes_tools),
            "final_reasonings": int(ends_in_response and _loses_reasoning(rendering.text, last)),
        }
        return Chat(rendering.text, responses, ends_in_response, left_out)

    def _render(self, tools: object, messages: Sequence[Message], prompt: bool = False) -> Rendering:
        variables = {**self._variables, "messages": messages, "add_generation_prompt": prompt}
        try:
            return self._with_tools(variables | {"tools": tools}) if tools else self._plain(variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RecordError(f"the chat template says: {str(error).rstrip('.')}") from None

    def _learn(self, tools: object) -> _Manner:
        question, system = say("user", ASKED), say("system", SYSTEM)
        insists_on_system = not self._takes(tools, [question]) and self._takes(tools, [system, question])

        def render(messages: Sequence[Message], prompt: bool) -> Rendering:
            return self._render(tools, [system, *messages] if insists_on_system else messages, prompt)

        dialect = learn_dialect(render)
        frame = learn_frame(render, dialect, self._variables.get("eos_token"))
        return _Manner(dialect, frame, TOOL_NAME in render([dialect.translate(question)], True).text)

    def _takes(self, tools: object, messages: list[Message]) -> bool:
        try:
            self._render(tools, messages, prompt=True)
        except RecordError:
            return False
        return True

    def _first_refused(self, tools: object, messages: list[Message], error: RecordError) -> int:
        """The turn with which the start of a conversation begins to give an error."""

        def is_refused(turn: int) -> bool:
            try:
                self._render(tools, messages[: turn + 1])
            except RecordError as other:
                return other.args == error.args
            return False

        return bisect_left(range(len(messages) - 1), True, key=is_refused)

    def _left_out(self, text: str, tools: object, messages: list[Message], dialect: Dialect) -> int:
        """How many messages have content that the template does not write, in any form."""
        doubtful, cursor = {}, 0
        for turn, message in enumerate(messages):
            found = text.find(text_of(message).rpartition("</think>")[2].strip()[:_GLANCE], cursor)
            if found < 0:  # It may only be escaped or moved, so see whether other content would show.
                doubtful[turn] = _STAND_IN.format(turn)
            elif message["role"] != "system":
                cursor = found
        if not doubtful:
            return 0
        changed = [
            dialect.translate(message | {"content": doubtful[turn]}) if turn in doubtful else message
            for turn, message in enumerate(messages)
        ]
        with suppress(RecordError):
            shown = _STAND_INS.findall(self._render(tools, changed).text)
            return len(set(doubtful.values()).difference(shown))
        return 0  # The template reads that content, or it would not have minded.


def _loses_reasoning(text: str, message: Message) -> bool:
    inline = text_of(message).rpartition("</think>")[0].replace("<think>", "")
    return str(message.get("reasoning_content", inline)).strip()[:_GLANCE] not in text
