"""Checks a conversation as people store it, and puts it in the form that OpenAI and transformers use."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from planfeed.formats.errors import RecordError, brief, choices
from planfeed.planner.config.roles import ROLES

Message: TypeAlias = dict[str, Any]

# Columns that a record may have beside its messages. No key of the config names them.
FUNCTIONS = "functions"  # OpenAI's earlier form of `tools`
TEMPLATE_KWARGS = "chat_template_kwargs"

# Other trainers' keys for `weight`, each with the value that makes a message no target.
_LOSS_FLAGS = {"loss_weight": 0, "loss": False, "train": False, "training": False, "masked": True}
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
        tools = list(map(_as_tool, tools))
    return Conversation(messages, tools or None)


def tools_of(record: Mapping[str, Any], column: str | None) -> Any:
    """A record's stored tools: those in `column`, or else its `functions` in the form of tools."""
    if (tools := record.get(column or "")) not in (None, "", []):
        return tools
    functions = record.get(FUNCTIONS)
    if functions in (None, ""):
        return None
    return [_as_tool(_decoded(function)) for function in as_list(functions, FUNCTIONS)]


def template_kwargs_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record's own variables for the template. Nulls go, since Parquet gives each record every key."""
    given = record.get(TEMPLATE_KWARGS)
    variables = None if given == "" else _decoded(given)
    if not isinstance(variables, dict | None):
        raise RecordError(f"`{TEMPLATE_KWARGS}` is {brief(given)}, not a mapping of names to values")
    return {name: value for name, value in (variables or {}).items() if value is not None}


def has_ignored_flag(message: Message) -> bool:
    """Whether a loss flag asks for what the message does not get: a fraction, or loss on a prompt."""
    is_target = message["role"] == "assistant" and message.get("weight") != 0
    return any(
        message[key] not in (0, 1) or (message[key] != untrained) != is_target
        for key, untrained in _LOSS_FLAGS.items()
        if key in message
    )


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
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def start_of_reasoning(message: Message) -> str:
    """Enough of a message's reasoning to search a text for. It is under its own key, or in <think> tags."""
    reasoning = message.get("reasoning_content") or text_of(message).rpartition("</think>")[0]
    return str(reasoning).replace("<think>", "").strip()[:64]


def is_plain(message: Message) -> bool:
    """Whether a message has a role and text content, and no other key."""
    return len(message) == 2 and type(message.get("content")) is str


def _decoded(value: Any) -> Any:
    """A string that is valid JSON, parsed. Any other value is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _as_tool(function: Any) -> Any:
    is_bare = isinstance(function, dict) and "type" not in function
    return {"type": "function", "function": function} if is_bare else function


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
    if role == "assistant" and isinstance(message.get("content"), list):
        _move_thinking_parts(message)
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
        if any(message.get(key) == untrained for key, untrained in _LOSS_FLAGS.items()):
            message.setdefault("weight", 0)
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
    if given := [message[key] for key in _REASONING if key in message]:
        reasoning = next(filter(None, given), given[0])  # A table gives every message every key.
        message["thinking"] = message.get("thinking") or reasoning
        message["reasoning_content"] = reasoning


def _move_thinking_parts(message: Message) -> None:
    """Take parts of the type `thinking` out of the content, and make them the message's reasoning."""
    thoughts: list[str] = []
    others = []
    for part in message["content"]:
        if isinstance(part, dict) and part.get("type") == "thinking":
            thought = part.get("thinking") or part.get("text") or ""  # Mistral's API nests text parts in it.
            thoughts += map(_text_of_part, thought if isinstance(thought, list) else [thought])
        else:
            others.append(part)
    reasoning = "".join(thoughts)
    if reasoning and any(message.get(key) not in (None, "", reasoning) for key in _REASONING):
        raise RecordError("has one reasoning in a `thinking` part, and another under a key of its own")
    if thoughts:
        message |= {"content": others, "reasoning_content": reasoning, "thinking": reasoning}


def _content_parts(content: Any, role: str) -> str | list[Message]:
    """Content that is not a string, as text parts. A tool's result that was stored as data becomes JSON."""
    if role == "tool" and not (isinstance(content, list) and content and all(map(_is_part, content))):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, list):
        raise RecordError(f"has the content {brief(content)}, which is neither text nor a list of parts")
    return [{"type": "text", "text": _text_of_part(part)} for part in content]


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not (isinstance(part, dict) and part.get("type", "text") in ("text", "input_text", "output_text")):
        raise RecordError(f"has the part {brief(part)}, and only text can be planned")
    for key in "text", "value", "content":  # OpenAI's key, LLaMA-Factory's and torchtune's
        if isinstance(text := part.get(key), str):
            return text
    raise RecordError(f"has the part {brief(part)}, with no text under `text`, `value` or `content`")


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
