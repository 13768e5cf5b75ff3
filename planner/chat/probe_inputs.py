"""Learns which forms of message a chat template accepts, by rendering probe conversations.

Content may be text or a list of parts, and a tool call's arguments may be an object or JSON text. Given a
form that they do not expect, most templates write something wrong and raise no error. So each form is
rendered with sentinel words as its content, and the output is searched for them.

For example, this template prints `content` directly. Given a list of parts, it writes Python's spelling of
the list, `[{'type': 'text', 'text': ...}]`. The probe sees `'text'` there, and so parts will be joined:

>>> from planfeed.planner.chat.render import compile_template
>>> template = compile_template("{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}")
>>> accepted = probe_message_format(lambda messages, _: template({"messages": messages}))
>>> accepted.takes_text, accepted.takes_parts, accepted.takes_calls
(True, False, False)
>>> accepted.convert({"role": "user", "content": [{"type": "text", "text": "Hi"}]})
{'role': 'user', 'content': 'Hi'}
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from planfeed.formats.errors import RecordError
from planfeed.planner.chat.conversations import Message, is_plain, text_of
from planfeed.planner.chat.render import Rendering

# Takes messages and whether to add the generation prompt. Raises `RecordError` if the template fails.
Render = Callable[[Sequence[Message], bool], Rendering]
# Puts a probe conversation in a form that the template accepts.
AsProbe = Callable[[Sequence[Message]], list[Message]]


@dataclass(frozen=True)
class MessageFormat:
    """The forms of message that a template writes correctly."""

    takes_text: bool  # content as a string
    takes_parts: bool  # content as a list of text parts
    takes_object_arguments: bool = False  # a tool call's arguments as a dict
    takes_text_arguments: bool = False  # a tool call's arguments as JSON text
    needs_content: bool = False  # Without `content` beside them, it omits tool calls or their stop token.
    needs_null_content: bool = False  # It writes tool calls only if `content` is null.
    drops_calls_beside_text: bool = False
    drops_calls: bool = False  # It writes only one of a message's tool calls.
    leaves_single_call_open: bool = False  # It writes a stop after several calls, and none after one.
    needs_thinking_part: bool = False  # It writes reasoning only from a part of the type `thinking`.

    @property
    def takes_calls(self) -> bool:
        return self.takes_object_arguments or self.takes_text_arguments

    def convert(self, message: Message) -> Message:
        """The message in a form that the template accepts. It is changed only where it must be."""
        if self.takes_text and is_plain(message):
            return message
        message = dict(message)
        call_as_text = message.pop("call_as_text", None)
        if call_as_text is not None and not self.takes_calls:
            message["content"] = call_as_text
            message.pop("tool_calls", None)
        if "tool_calls" in message:
            if len(message["tool_calls"]) > 1 and self.drops_calls:
                raise RecordError("has several tool calls, and the chat template would not write them all")
            if len(message["tool_calls"]) == 1 and self.leaves_single_call_open:
                raise RecordError("has one tool call, and the chat template writes a stop only after several")
            if self.drops_calls_beside_text and text_of(message).strip():
                raise RecordError("has text and tool calls, and the chat template would write only the text")
            message["tool_calls"] = list(map(self._convert_call, message["tool_calls"]))
            if self.needs_content:
                message.setdefault("content", "")
        if isinstance(message.get("content"), list):
            if not self.takes_parts or (self.takes_text and message["role"] in ("system", "tool")):
                message["content"] = text_of(message)
        elif "content" in message and not self.takes_text:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.needs_null_content and "tool_calls" in message:
            message["content"] = None
        elif self.needs_thinking_part and message.get("reasoning_content"):
            message["content"] = _with_thinking_part(message["reasoning_content"], text_of(message))
        return message

    def _convert_call(self, call: Message) -> Message:
        if not self.takes_calls:
            raise RecordError("has tool calls, which the chat template does not write")
        function = call.get("function", call)
        arguments = function.get("arguments", function.get("parameters", {}))  # Llama says `parameters`.
        if isinstance(arguments, str) and not self.takes_text_arguments:
            try:
                arguments = json.loads(arguments or "{}")
            except (ValueError, RecursionError) as error:
                raise RecordError(f"has tool arguments that are not JSON ({error})") from None
        elif not (isinstance(arguments, str) or self.takes_object_arguments):
            arguments = json.dumps(arguments, ensure_ascii=False)
        outer = call if "function" in call else {"type": "function"} | call
        return outer | {"function": function | {"arguments": arguments}}


def _with_thinking_part(reasoning: str, text: str) -> list[Message]:
    return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]


# Sentinel words for probes. They are digits, so no template contains them or changes their case.
SYSTEM, QUESTION, ANSWER, SECOND_QUESTION, SECOND_ANSWER, ARGUMENT, RESULT, REASONING, MARK = (
    f"7304{n}9158" for n in range(9)
)
TOOL_NAME = "look_up"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": "Looks a word up.",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "The word."}},
                "required": ["word"],
            },
        },
    }
]


def make_message(role: str, content: object) -> Message:
    return {"role": role, "content": content}


def _tool_exchange(*arguments: object) -> list[Message]:
    """An assistant's message with one tool call for each of `arguments`, and then a result for each call."""
    calls = [
        {"id": f"c{number:08}", "type": "function", "function": {"name": TOOL_NAME, "arguments": given}}
        for number, given in enumerate(arguments)
    ]
    results = [
        make_message("tool", RESULT) | {"name": TOOL_NAME, "tool_call_id": call["id"]} for call in calls
    ]
    return [{"role": "assistant", "tool_calls": calls}, *results]


CHAT = [
    make_message("user", QUESTION),
    make_message("assistant", ANSWER),
    make_message("user", SECOND_QUESTION),
    make_message("assistant", SECOND_ANSWER),
]
REASONED_CHAT = [
    each | {"reasoning_content": REASONING, "thinking": REASONING} if each["role"] == "assistant" else each
    for each in CHAT
]
TOOL_CHAT = [CHAT[0], *_tool_exchange({"word": ARGUMENT})]
TOOL_CHAT[1]["call_as_text"] = ARGUMENT


def probe_message_format(render: Render) -> MessageFormat:
    """Probe the forms of content, and then those of tool calls."""

    def writes(as_content: Callable[[str], object]) -> bool:
        messages = [make_message("user", as_content(QUESTION)), make_message("assistant", as_content(ANSWER))]
        text = _text_or_empty(render, messages)
        return QUESTION in text and ANSWER in text and not _shows_raw("text", text)

    takes_parts = writes(lambda text: [{"type": "text", "text": text}])
    takes_text = writes(str) or not takes_parts  # Text is the default if neither works.
    content_only = MessageFormat(takes_text, takes_parts)

    def writes_reasoning(answer: Message) -> bool:
        text = _text_or_empty(render, [content_only.convert(CHAT[0]), answer])
        return REASONING in text and ANSWER in text and not _shows_raw("thinking", text)

    if takes_parts and not writes_reasoning(content_only.convert(REASONED_CHAT[1])):
        answer = make_message("assistant", _with_thinking_part(REASONING, ANSWER))
        content_only = replace(content_only, needs_thinking_part=writes_reasoning(answer))
    return _probe_tool_calls(render, content_only)


def _probe_tool_calls(render: Render, content_only: MessageFormat) -> MessageFormat:
    """Add to `content_only` the forms of tool call that the template accepts, if any."""

    def with_calls(message_format: MessageFormat, *arguments: object) -> str:
        messages = [
            make_message("user", QUESTION),
            *_tool_exchange(*arguments),
            make_message("assistant", ANSWER),
        ]
        return _text_or_empty(render, [message_format.convert(message) for message in messages])

    def writes_call(message_format: MessageFormat, arguments: object) -> bool:
        text = with_calls(message_format, arguments)
        # The faults to look for are JSON that is encoded twice, and Python's own spelling of a dict.
        return ARGUMENT in text and f'\\"{ARGUMENT}' not in text and str(as_object) not in text

    def score(message_format: MessageFormat) -> tuple[bool, int]:
        """Whether the call is written, and how many stops are. A lower count shows that one is missing."""
        for arguments in as_object, as_text:
            if writes_call(message_format, arguments):
                text = with_calls(message_format, arguments)
                stop = text.partition(ANSWER)[2].strip()
                return True, text.count(stop) if stop else 0
        return False, 0

    as_object = {"word": ARGUMENT}
    as_text = json.dumps(as_object)
    # A format that accepts both kinds of arguments passes each probe to the template unconverted.
    permissive = replace(content_only, takes_object_arguments=True, takes_text_arguments=True)
    forms = permissive, replace(permissive, needs_content=True), replace(permissive, needs_null_content=True)
    found = max(forms, key=score)  # The first wins a tie.
    takes_objects = writes_call(found, as_object)
    # Some templates copy JSON text as it is, and write an object in a syntax of their own.
    is_same_call = not takes_objects or with_calls(found, as_text) == with_calls(found, as_object)
    takes_text = writes_call(found, as_text) and is_same_call
    found = replace(found, takes_object_arguments=takes_objects, takes_text_arguments=takes_text)
    if not found.takes_calls:
        return content_only

    def drops_call_beside(content: str) -> bool:
        call, result = _tool_exchange(as_object)
        messages = [CHAT[0], call | {"content": content}, result, CHAT[1]]
        text = _text_or_empty(render, [found.convert(message) for message in messages])
        return bool(text) and ARGUMENT not in text

    found = replace(found, needs_null_content=found.needs_null_content or drops_call_beside(""))
    one, two = with_calls(found, as_object), with_calls(found, as_object, as_object)
    return replace(
        found,
        drops_calls_beside_text=found.needs_null_content or drops_call_beside(SECOND_ANSWER),
        drops_calls=two.count(ARGUMENT) == 1,
        leaves_single_call_open=_closes_calls(two) and not _closes_calls(one),
    )


def _closes_calls(text: str) -> bool:
    """Whether what ends a probe's answer also stands between its calls and their results."""
    return text.partition(ANSWER)[2].strip() in text.partition(RESULT)[0].rpartition(ARGUMENT)[2]


def _shows_raw(part_type: str, text: str) -> bool:
    """Whether a template has printed a part as data, with its keys."""
    return f"'{part_type}'" in text or f'"{part_type}"' in text


def _text_or_empty(render: Render, messages: list[Message]) -> str:
    try:
        return render(messages, False).text
    except RecordError:
        return ""
