"""Applies a chat template: a conversation becomes text, with the character ranges of its responses."""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jinja2

from planfeed.formats.common.hashing import digest_of
from planfeed.formats.errors import PlanfeedError, RecordError
from planfeed.planner.chat.conversations import (
    TEMPLATE_KWARGS,
    Conversation,
    Message,
    start_of_reasoning,
    text_of,
)
from planfeed.planner.chat.inference import Inference, probe_inference
from planfeed.planner.chat.probe_delimiters import probe_delimiters, probe_tags
from planfeed.planner.chat.probe_inputs import (
    QUESTION,
    SYSTEM,
    TOOL_NAME,
    TOOLS,
    MessageFormat,
    make_message,
    probe_message_format,
)
from planfeed.planner.chat.render import Rendering, compared_texts, compile_template
from planfeed.planner.chat.response_spans import Delimiters, Response
from planfeed.planner.chat.tags import notes_without_rule, reconcile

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
    ends_in_call: bool  # A result would come next, so the text has its stop, and takes no EOS.
    left_out: dict[str, int]  # counts of what the template did not write, by kind
    tag_notes: Sequence[str]  # how the responses differ from the rule's, because of {% generation %} tags


@dataclass(frozen=True)
class _Behavior:
    """What the probes have learned of a template. It is learned twice: with tools, and without."""

    message_format: MessageFormat
    inference: Inference
    delimiters: Delimiters | None  # None if only the slow way finds the responses
    tags: Delimiters | None  # None if the template has no {% generation %} tags
    writes_tools: bool

    def find_responses(
        self, rendering: Rendering, messages: Sequence[Message]
    ) -> tuple[list[Response], list[str]]:
        """The responses, and the notes on how tags make them differ from the rule's."""
        if not self.tags:
            return self._by_rule(rendering, messages), []
        tagged = self.tags.find_responses(rendering, messages, self.inference)
        try:
            ruled = self._by_rule(rendering, messages)
        except RecordError:
            return tagged, notes_without_rule(rendering.text, tagged, messages)
        return reconcile(rendering.text, tagged, ruled, has_prompt=self.inference.has_prompt)

    def _by_rule(self, rendering: Rendering, messages: Sequence[Message]) -> list[Response]:
        """The responses by the fast way, or by the slow way where that is unsure."""
        if self.delimiters:
            with suppress(RecordError):
                return self.delimiters.find_responses(rendering, messages, self.inference)
        ranges = self.inference.find_responses(rendering.text, messages)
        return [
            [(start, end)] if start < end and messages[turn].get("weight") != 0 else []
            for turn, (start, end) in ranges.items()
        ]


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
        self._compared = compared_texts(sources[0]) | compared_texts(sources[1])
        # A string says why such conversations are refused. Some templates need tools; others fail on them.
        self._behavior, self._tool_behavior = map(self._probe_or_reason, (None, TOOLS))
        if isinstance(self._behavior, str) and isinstance(self._tool_behavior, str):
            raise PlanfeedError(
                f"The responses cannot be found in what {name} writes for a simple conversation: "
                f"{self._behavior}. Set `chat_template` to another template."
            )

    @property
    def has_stop(self) -> bool:
        """Whether anything ends an answer that is the last message."""
        behavior = self._tool_behavior if isinstance(self._behavior, str) else self._behavior
        assert isinstance(behavior, _Behavior)
        return bool(behavior.inference.stops.last_answer)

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

    def prompt(self, conversation: Conversation) -> str:
        """The text that a model is given at inference to answer a conversation."""
        behavior, messages = self._converted(conversation)
        return behavior.inference.prompt(messages)

    def apply(self, conversation: Conversation) -> Chat:
        """Render a conversation and find its responses. Raises `RecordError` if the template refuses it."""
        behavior, messages = self._converted(conversation)
        rendering = self._render_naming_turn(conversation.tools, messages)
        responses, tag_notes = behavior.find_responses(rendering, messages)
        last = messages[-1]
        ends_in_response = bool(responses) and last["role"] == "assistant" and last.get("weight") != 0
        ends_in_call = "tool_calls" in last
        text = (
            behavior.inference.stops.with_final_call_closed(rendering.text)
            if ends_in_call
            else rendering.text
        )
        if text != rendering.text and ends_in_response and responses[-1]:
            responses[-1][-1] = (responses[-1][-1][0], len(text))
        left_out = self._left_out(rendering.text, conversation.tools, messages, behavior, ends_in_response)
        return Chat(text, responses, ends_in_response, ends_in_call, left_out, tag_notes)

    def write(self, conversation: Conversation, *, prompt: bool = False) -> tuple[str, dict[str, int]]:
        """A conversation's text just as transformers renders it, and the counts of what that leaves out.

        With `prompt`, the text ends in the generation prompt.
        """
        behavior, messages = self._converted(conversation)
        text = self._render_naming_turn(conversation.tools, messages, prompt).text
        ends_in_response = messages[-1]["role"] == "assistant"
        return text, self._left_out(text, conversation.tools, messages, behavior, ends_in_response)

    def _render_naming_turn(self, tools: object, messages: list[Message], prompt: bool = False) -> Rendering:
        try:
            return self._render(tools, messages, prompt)
        except RecordError as error:
            raise RecordError(f"at turn {self._first_refused(tools, messages, error)}, {error}") from None

    def _left_out(
        self, text: str, tools: object, messages: list[Message], behavior: _Behavior, ends_in_response: bool
    ) -> dict[str, int]:
        return {
            "messages": self._count_left_out(text, tools, messages, behavior.message_format),
            "lists_of_tools": int(bool(tools) and not behavior.writes_tools),
            "final_reasonings": int(ends_in_response and start_of_reasoning(messages[-1]) not in text),
        }

    def _converted(self, conversation: Conversation) -> tuple[_Behavior, list[Message]]:
        """What is known of the template for this conversation, and its messages in a form that it accepts."""
        behavior = self._tool_behavior if conversation.tools else self._behavior
        if isinstance(behavior, str):
            has = "tools" if conversation.tools else "no tools"
            raise RecordError(f"it has {has}, and the responses cannot be found with {has}: {behavior}")
        messages: list[Message] = []
        for turn, message in enumerate(conversation.messages):
            try:
                messages.append(behavior.message_format.convert(message))
            except RecordError as error:
                raise RecordError(f"turn {turn} {error}") from None
        if conversation.tools:  # They take the place of the probes' tools.
            inference = replace(behavior.inference, write=partial(self._write, conversation.tools))
            behavior = replace(behavior, inference=inference)
        return behavior, messages

    def _render(self, tools: object, messages: Sequence[Message], prompt: bool = False) -> Rendering:
        variables = {**self._variables, "messages": messages, "add_generation_prompt": prompt}
        try:
            return self._with_tools(variables | {"tools": tools}) if tools else self._plain(variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RecordError(f"the chat template says: {str(error).rstrip('.')}") from None

    def _write(self, tools: object, messages: Sequence[Message], prompt: bool) -> str:
        return self._render(tools, messages, prompt).text

    def _probe_or_reason(self, tools: object) -> _Behavior | str:
        try:
            return self._probe(tools)
        except RecordError as error:
            return str(error)

    def _probe(self, tools: object) -> _Behavior:
        question = make_message("user", QUESTION)
        system = make_message("system", SYSTEM)
        insists_on_system = not self._takes(tools, [question]) and self._takes(tools, [system, question])
        opening = [system] if insists_on_system else []
        render = partial(self._render, tools)
        message_format = probe_message_format(lambda messages, prompt: render([*opening, *messages], prompt))

        def as_probe(messages: Sequence[Message]) -> list[Message]:
            return list(map(message_format.convert, [*opening, *messages]))

        eos_token = self._variables.get("eos_token")
        inference = probe_inference(partial(self._write, tools), as_probe, eos_token)
        tags = probe_tags(render, as_probe, eos_token)
        delimiters = probe_delimiters(render, as_probe, inference, eos_token, self._compared)
        writes_tools = TOOL_NAME in inference.prompt(as_probe([question]))
        return _Behavior(message_format, inference, delimiters, tags, writes_tools)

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
