"""The forms of message that a chat template takes, learned by rendering trial conversations.

Templates differ in the forms of content and of tool calls that they understand, and most write
something wrong, or nothing, for the others. They raise no error, so we look at what they write.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from planfeed.formats.errors import RecordError
from planfeed.planner.chat.conversations import Message, is_plain, text_of
from planfeed.planner.chat.render import Rendering

# Takes messages and whether to add the generation prompt. Raises `RecordError` if the template fails.
Render = Callable[[Sequence[Message], bool], Rendering]


@dataclass(frozen=True)
class Dialect:
    takes_text: bool
    takes_parts: bool
    takes_object_arguments: bool = False
    takes_text_arguments: bool = False
    needs_content: bool = False  # beside tool calls, or it loses them or their stop token
    drops_calls: bool = False  # all but one of a message's

    @property
    def takes_calls(self) -> bool:
        return self.takes_object_arguments or self.takes_text_arguments

    def translate(self, message: Message) -> Message:
        """The message as it is, if the template takes that, or else in a form that it takes."""
        if self.takes_text and is_plain(message):
            return message
        message = dict(message)
        if (text := message.pop("call_as_text", None)) is not None and not self.takes_calls:
            message["content"] = text
            message.pop("tool_calls", None)
        if "tool_calls" in message:
            if len(message["tool_calls"]) > 1 and self.drops_calls:
                raise RecordError("has several tool calls, and the chat template would not write them all")
            message["tool_calls"] = list(map(self._call, message["tool_calls"]))
            if self.needs_content:
                message.setdefault("content", "")
        if isinstance(message.get("content"), list):
            if not self.takes_parts or (self.takes_text and message["role"] in ("system", "tool")):
                message["content"] = text_of(message)
        elif "content" in message and not self.takes_text:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _call(self, call: Message) -> Message:
        if not self.takes_calls:
            raise RecordError("has tool calls, which the chat template does not write")
        function = call.get("function", call)
        arguments = function.get("arguments", function.get("parameters", {}))  # Llama's name for them
        if isinstance(arguments, str) and not self.takes_text_arguments:
            try:
                arguments = json.loads(arguments or "{}")
            except (ValueError, RecursionError) as error:
                raise RecordError(f"has tool arguments that are not JSON ({error})") from None
        elif not (isinstance(arguments, str) or self.takes_object_arguments):
            arguments = json.dumps(arguments, ensure_ascii=False)
        outer = call if "function" in call else {"type": "function"} | call
        return outer | {"function": function | {"arguments": arguments}}


# Words that no template holds, and that survive a change of case.
SYSTEM, ASKED, ANSWERED, ASKED_AGAIN, ANSWERED_AGAIN, ARGUMENT, RESULT = (f"7304{n}9158" for n in range(7))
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


def say(role: str, content: object) -> Message:
    return {"role": role, "content": content}


def trial_calls(*arguments: object) -> list[Message]:
    """A message that calls a tool with each of some arguments, and the results."""
    calls = [
        {"id": f"c{number:08}", "type": "function", "function": {"name": TOOL_NAME, "arguments": given}}
        for number, given in enumerate(arguments)
    ]
    results = [say("tool", RESULT) | {"name": TOOL_NAME, "tool_call_id": call["id"]} for call in calls]
    return [{"role": "assistant", "tool_calls": calls}, *results]


def learn_dialect(render: Render) -> Dialect:
    def writes(content: Callable[[str], object]) -> bool:
        text = _written(render, [say("user", content(ASKED)), say("assistant", content(ANSWERED))])
        return ASKED in text and ANSWERED in text and "'text'" not in text and '"text"' not in text

    takes_parts = writes(lambda text: [{"type": "text", "text": text}])
    return _learn_calls(render, Dialect(takes_text=writes(str) or not takes_parts, takes_parts=takes_parts))


def _learn_calls(render: Render, plain: Dialect) -> Dialect:
    def with_calls(dialect: Dialect, *arguments: object) -> str:
        messages = [say("user", ASKED), *trial_calls(*arguments), say("assistant", ANSWERED)]
        return _written(render, [dialect.translate(message) for message in messages])

    def writes_call(dialect: Dialect, arguments: object) -> bool:
        text = with_calls(dialect, arguments)
        # The faults to look for are JSON that is encoded twice, and Python's own spelling of a dict.
        return ARGUMENT in text and f'\\"{ARGUMENT}' not in text and "{'word'" not in text

    def merit(dialect: Dialect) -> tuple[bool, int]:
        """Whether a call is written, and how often the stop with which the last response ends."""
        for arguments in as_object, as_text:
            if writes_call(dialect, arguments):
                text = with_calls(dialect, arguments)
                stop = text.partition(ANSWERED)[2].strip()
                return True, text.count(stop) if stop else 0
        return False, 0

    as_object, as_text = {"word": ARGUMENT}, json.dumps({"word": ARGUMENT})
    bare = replace(plain, takes_object_arguments=True, takes_text_arguments=True)  # changes no call
    found = max(bare, replace(bare, needs_content=True), key=merit)  # The first wins a tie.
    found = replace(
        found,
        takes_object_arguments=writes_call(found, as_object),
        takes_text_arguments=writes_call(found, as_text),
    )
    if not found.takes_calls:
        return plain
    return replace(found, drops_calls=with_calls(found, as_object, as_object).count(ARGUMENT) == 1)


def _written(render: Render, messages: list[Message]) -> str:
    try:
        return render(messages, False).text
    except RecordError:
        return ""
