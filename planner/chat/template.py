"""Applies a chat template: a conversation becomes text, with the character ranges of its responses."""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jinja2

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError, RecordError
from planfeed.planner.chat.conversations import TEMPLATE_KWARGS, Conversation, Message, text_of
from planfeed.planner.chat.probe_delimiters import probe_delimiters
from planfeed.planner.chat.probe_inputs import (
    QUESTION,
    SYSTEM,
    TOOL_NAME,
    TOOLS,
    MessageFormat,
    make_message,
    probe_message_format,
)
from planfeed.planner.chat.render import Rendering, compile_template
from planfeed.planner.chat.response_spans import Delimiters, Response

_RESERVED = ("messages", "add_generation_prompt")
_VARIANTS_KEPT = 256  # of one template, for records that have variables of their own
_PREFIX_LENGTH = 64  # A message is searched for in the text by this many of its first characters.
# A sentinel to stand in for a message's content: digits, which no template changes, ending in its turn.
_SENTINEL = "7304{:09}"
_ANY_SENTINEL = re.compile(r"(?=(7304\d{9}))")


@dataclass(frozen=True)
class Chat:
    """A rendered conversation."""

    text: str
    responses: list[Response]  # in characters
    ends_in_response: bool
    left_out: dict[str, int]  # counts of what the template did not write, by kind


@dataclass(frozen=True)
class _Behavior:
    """What the probes have learned of a template. It is learned twice: with tools, and without."""

    message_format: MessageFormat
    delimiters: Delimiters
    writes_tools: bool


class ChatTemplate:
    """A compiled and probed template.

    `sources` are the Jinja for conversations without tools and with them, and `name` is for messages.
    Raises `PlanfeedError` at once if the template cannot be run or its responses cannot be found.
    """

    def __init__(self, name: str, sources: tuple[str, str], variables: Mapping[str, Any]) -> None:
        # As JSON text the variables keep the order of their keys, which `tojson` would write.
        self.digest = digest_of(sources, json.dumps(variables))
        self._variables = {"tools": None, "documents": None, **variables}
        self._variant = lru_cache(_VARIANTS_KEPT)(
            lambda changes: ChatTemplate(name, sources, {**variables, **json.loads(changes)})
        )
        if taken := [key for key in _RESERVED if key in variables]:
            raise PlanfeedError(f"template_kwargs.{taken[0]}: planfeed sets this itself. Leave it out.")
        try:
            compiled = {source: compile_template(source) for source in set(sources)}
        except jinja2.TemplateSyntaxError as error:
            raise PlanfeedError(f"{name}, line {error.lineno}: not valid Jinja: {error.message}") from error
        self._plain, self._with_tools = (compiled[source] for source in sources)
        try:
            self._behavior = self._probe(None)
        except RecordError as error:
            raise PlanfeedError(
                f"The responses cannot be found in what {name} writes for a simple conversation: {error}. "
                "Set `chat_template` to one that loops over `messages`, or that has {% generation %} tags "
                "around each response, outside any macro."
            ) from None
        self._tool_behavior: _Behavior | str  # a string says why conversations with tools are refused
        try:
            self._tool_behavior = self._probe(TOOLS)
        except RecordError as error:
            self._tool_behavior = f"it has tools, and the responses cannot be found with tools: {error}"

    @property
    def has_stop(self) -> bool:
        return self._behavior.delimiters.has_stop

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        """The template under a record's own variables, which override the config's. It is probed anew."""
        if not variables:
            return self
        if taken := [key for key in _RESERVED if key in variables]:
            raise RecordError(f"`{TEMPLATE_KWARGS}` has {taken[0]!r}, which planfeed sets itself")
        try:
            return self._variant(json.dumps(variables, default=str))
        except PlanfeedError as error:
            raise RecordError(f"with its `{TEMPLATE_KWARGS}`: {str(error).rstrip('.')}") from None

    def apply(self, conversation: Conversation) -> Chat:
        """Render a conversation and find its responses. Raises `RecordError` if the template refuses it."""
        behavior = self._tool_behavior if conversation.tools else self._behavior
        if isinstance(behavior, str):
            raise RecordError(behavior)
        messages: list[Message] = []
        for turn, message in enumerate(conversation.messages):
            try:
                messages.append(behavior.message_format.convert(message))
            except RecordError as error:
                raise RecordError(f"turn {turn} {error}") from None
        try:
            rendering = self._render(conversation.tools, messages)
        except RecordError as error:
            turn = self._first_refused(conversation.tools, messages, error)
            raise RecordError(f"at turn {turn}, {error}") from None
        responses = behavior.delimiters.find_responses(rendering, messages)
        last = messages[-1]
        ends_in_response = bool(responses) and last["role"] == "assistant" and last.get("weight") != 0
        left_out = {
            "messages": self._count_left_out(
                rendering.text, conversation.tools, messages, behavior.message_format
            ),
            "lists_of_tools": int(bool(conversation.tools) and not behavior.writes_tools),
            "final_reasonings": int(ends_in_response and _omits_reasoning(rendering.text, last)),
        }
        return Chat(rendering.text, responses, ends_in_response, left_out)

    def _render(self, tools: object, messages: Sequence[Message], prompt: bool = False) -> Rendering:
        variables = {**self._variables, "messages": messages, "add_generation_prompt": prompt}
        try:
            return self._with_tools(variables | {"tools": tools}) if tools else self._plain(variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RecordError(f"the chat template says: {str(error).rstrip('.')}") from None

    def _probe(self, tools: object) -> _Behavior:
        question = make_message("user", QUESTION)
        system = make_message("system", SYSTEM)
        insists_on_system = not self._takes(tools, [question]) and self._takes(tools, [system, question])

        def render(messages: Sequence[Message], prompt: bool) -> Rendering:
            return self._render(tools, [system, *messages] if insists_on_system else messages, prompt)

        message_format = probe_message_format(render)
        delimiters = probe_delimiters(render, message_format, self._variables.get("eos_token"))
        writes_tools = TOOL_NAME in render([message_format.convert(question)], True).text
        return _Behavior(message_format, delimiters, writes_tools)

    def _takes(self, tools: object, messages: list[Message]) -> bool:
        try:
            self._render(tools, messages, prompt=True)
        except RecordError:
            return False
        return True

    def _first_refused(self, tools: object, messages: list[Message], error: RecordError) -> int:
        """The first turn at which the conversation, if it ended there, would give this error."""

        def is_refused(turn: int) -> bool:
            try:
                self._render(tools, messages[: turn + 1])
            except RecordError as other:
                return other.args == error.args
            return False

        return bisect_left(range(len(messages) - 1), True, key=is_refused)

    def _count_left_out(
        self, text: str, tools: object, messages: list[Message], message_format: MessageFormat
    ) -> int:
        """Count the messages whose content the template does not write in any form.

        Content that is not found in `text` may only have been escaped or moved. So it is replaced by a
        sentinel, and the conversation is rendered again to see whether the sentinel is written.
        """
        doubtful = {}  # a sentinel for each turn that was not found
        cursor = 0
        for turn, message in enumerate(messages):
            after_reasoning = text_of(message).rpartition("</think>")[2]
            found = text.find(after_reasoning.strip()[:_PREFIX_LENGTH], cursor)
            if found < 0:
                doubtful[turn] = _SENTINEL.format(turn)
            elif message["role"] != "system":  # Some templates move it to the last question.
                cursor = found
        if not doubtful:
            return 0
        changed = [
            message_format.convert(message | {"content": doubtful[turn]}) if turn in doubtful else message
            for turn, message in enumerate(messages)
        ]
        with suppress(RecordError):
            shown = _ANY_SENTINEL.findall(self._render(tools, changed).text)
            return len(set(doubtful.values()).difference(shown))
        return 0  # The template refused a sentinel, so it does read that content.


def _omits_reasoning(text: str, message: Message) -> bool:
    """Whether a message has reasoning, under its own key or in <think> tags, that `text` lacks."""
    inline = text_of(message).rpartition("</think>")[0].replace("<think>", "")
    return str(message.get("reasoning_content", inline)).strip()[:_PREFIX_LENGTH] not in text
