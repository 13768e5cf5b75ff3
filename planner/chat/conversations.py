"""Checks a conversation as people store it, and puts it in the form that OpenAI and transformers use."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from planfeed.formats.errors import RecordError, brief, choices
from planfeed.planner.config.roles import ROLES

Message: TypeAlias = dict[str, Any]

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def read_conversation(turns: list[Any], tools: Any, roles: Mapping[str, str]) -> Conversation:
    """Check and convert the stored `turns` and `tools` of one record. `roles` is the config's key.

    A message's content stays text or text parts. Keys that planfeed does not know are kept for the template.
    """
    turns = list(map(_decoded, turns))
    tools = [] if tools in (None, "") else list(map(_decoded, as_list(tools, "tools")))
    names = _role_names(roles)
    messages: list[Message] = []
    unanswered: list[Message] = []  # calls whose ids planfeed made up, and whose results are to come
    for number, turn in enumerate(turns):
        try:
            messages.append(_message(turn, number, names, unanswered))
        except RecordError as error:
            raise RecordError(f"turn {number} {error}") from None
    for tool in tools:
        if not isinstance(tool, dict):
            raise RecordError(f"the tool {brief(tool)} is not a JSON schema")
    if turns and turns[0].get("role") is None:  # ShareGPT lists bare functions.
        tools = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    return Conversation(messages, tools or None)


def as_list(value: Any, what: str) -> list[Any]:
    """A column's value as a list. It may be JSON text, as in CSV. `what` names its items in the error."""
    decoded = _decoded(value)
    if not isinstance(decoded, list):
        raise RecordError(f"{brief(value)} is not a list of {what}")
    return decoded


def as_messages(value: Any) -> list[Any]:
    """A list of messages, which may be stored as one list for each key, as datasets' `Sequence` does."""
    if not (isinstance(value, dict) and set(map(type, value.values())) == {list}):
        return as_list(value, "messages")
    if len(set(map(len, value.values()))) > 1:
        raise RecordError(f"{brief(value)} is not a list of messages, and its lists differ in length")
    return [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def is_plain(message: Message) -> bool:
    """Whether a message has a role and text content, and no other key."""
    return len(message) == 2 and type(message.get("content")) is str


def _decoded(value: Any) -> Any:
    """A string that is valid JSON, parsed. Any other value is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _role_names(roles: Mapping[str, str]) -> dict[str, str]:
    """For each spelling of a role that a message may use, the role after the config's `roles` is applied."""
    mapped = {name: role.lower() if role.lower() in ROLES else role for name, role in roles.items()}
    themselves = {name: name for name in (*ROLES, *mapped.values())}
    return themselves | {name.lower(): role for name, role in mapped.items()} | mapped


def _message(turn: Any, number: int, names: Mapping[str, str], unanswered: list[Message]) -> Message:
    """One stored turn as an OpenAI message.

    A call that has no id is added to `unanswered`, and a tool's result is matched with the oldest one there.
    """
    message = _with_openai_keys(turn)
    name = _checked_role(message["role"], names)
    message["role"] = role = ROLES.get(name, name)
    if "function_call" in message and "tool_calls" not in message:  # OpenAI's earlier form
        message["tool_calls"] = unanswered[:] = _new_calls(message.pop("function_call"), number)
    if "tool_calls" in message:
        message["tool_calls"] = _checked_calls(message["tool_calls"], role)
    elif "content" not in message:
        raise RecordError("has no content")
    if not isinstance(message.get("content", ""), str):
        message["content"] = _content_parts(message["content"], role)
    text = text_of(message)
    try:
        text.encode()
    except UnicodeError as error:
        raise RecordError(f"is not valid Unicode ({error})") from None
    if name == "function_call" and "tool_calls" not in message:
        message["call_as_text"] = text  # for templates that know no calls
        message["tool_calls"] = unanswered[:] = _new_calls(text, number)
        message["content"] = ""
    elif role == "tool" and unanswered:
        call = unanswered.pop(0)
        message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
    if role == "assistant":
        _check_response(message)
        _alias_reasoning(message)
    return message


def _with_openai_keys(turn: Any) -> Message:
    """A copy with ShareGPT's keys renamed. Null keys go, since templates test whether a key is there."""
    if not isinstance(turn, dict):
        raise RecordError(f"is {brief(turn)}, not a message with `role` and `content`")
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message and "from" in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    if "role" not in message:
        raise RecordError(f"has neither `role` nor `from`, but only {brief(list(message))}")
    if not message.get("tool_calls", True):
        del message["tool_calls"]
    return message


def _checked_role(given: Any, names: Mapping[str, str]) -> str:
    name = given if isinstance(given, str) and given in names else str(given).strip().lower()
    if name not in names:
        raise RecordError(
            f"has the unknown role {brief(given)}. {choices(name, names)} `roles: {{NAME: ROLE}}` adds others"
        )
    return names[name]


def _check_response(message: Message) -> None:
    if message.get("weight", 1) not in (0, 1):
        raise RecordError(f"has the weight {brief(message['weight'])}, which is neither 0 nor 1")
    if message.get("tool_responses"):  # Gemma's templates write them as part of the response.
        raise RecordError(
            "holds results of tools in `tool_responses`, where they cannot be told from the response. "
            "Give each a message of the role `tool`"
        )


def _alias_reasoning(message: Message) -> None:
    """Store a message's reasoning under both of the keys that templates look for."""
    for key in _REASONING:
        if key in message:
            message.setdefault("thinking", message[key])
            message["reasoning_content"] = message[key]
            break


def _content_parts(content: Any, role: str) -> str | list[Message]:
    """Content that is not a string, as text parts. A tool's result that was stored as data becomes JSON."""
    if role == "tool" and not (isinstance(content, list) and content and all(map(_is_part, content))):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, list):
        raise RecordError(f"has the content {brief(content)}, which is neither text nor a list of parts")
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
            raise RecordError(f"has the part {brief(part)}, and only text can be planned")
    return [{"type": "text", "text": part["text"]} for part in parts]


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("type")).endswith(("text", "image", "image_url"))


def _new_calls(value: Any, turn: int) -> list[Message]:
    """OpenAI tool calls, with made-up ids, for the functions in a `function_call`."""
    decoded = _decoded(value)
    functions = decoded if isinstance(decoded, list) else [decoded]
    if not (functions and all(map(_is_function, functions))):
        raise RecordError(f"has the call {brief(value)}, which is not JSON with `name` and `arguments`")
    return [  # Mistral's templates insist on ids of nine characters.
        {"id": f"c{turn:05}{number:03}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]


def _checked_calls(value: Any, role: str) -> list[Message]:
    if role != "assistant":
        raise RecordError(f"has tool calls and the role {role!r}, but only the assistant calls tools")
    calls = _decoded(value)
    if not (isinstance(calls, list) and all(map(_is_call, calls))):
        raise RecordError(f"has the tool calls {brief(value)}, not a list of functions with a `name`")
    return list(calls)


def _is_call(value: Any) -> bool:
    return isinstance(value, dict) and _is_function(value.get("function", value))


def _is_function(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str)
