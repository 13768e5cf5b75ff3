"""Gathers a record's conversation from its columns, which hold messages or plain text."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planfeed.formats.errors import RecordError, brief
from planfeed.formats.plan.ingest_notes import EMPTY_MESSAGES, SYSTEM_TWICE
from planfeed.planner.chat.conversations import (
    Conversation,
    as_list,
    as_messages,
    read_conversation,
    text_of,
    tools_of,
)
from planfeed.planner.config.column_patterns import columns_in, fill, is_pattern, text_in
from planfeed.planner.config.inputs import ChatColumns
from planfeed.planner.ingest.recipe import Recipe


def stored_turns(record: Mapping[str, Any], recipe: Recipe, notes: Counter[str]) -> list[Any]:
    """The messages that the recipe's `messages` finds in a record, not yet checked."""
    if isinstance(recipe.messages, ChatColumns):
        return _turns_of_plain_columns(record, recipe.messages, notes)
    read = _part_of_conversation if len(recipe.messages) > 1 else as_messages
    return [turn for column in recipe.messages for turn in read(record[column])]


def conversation_of(
    turns: list[Any], record: Mapping[str, Any], recipe: Recipe, notes: Counter[str]
) -> Conversation:
    """The checked `turns`, with the record's tools and the system message of its `system` column."""
    conversation = read_conversation(turns, tools_of(record, recipe.tools), recipe.roles)
    if recipe.context:
        for message in conversation.messages[: len(_part_of_conversation(record[recipe.context]))]:
            if message["role"] == "assistant":
                message["weight"] = 0
    text = _message_text(recipe.system, record) if recipe.system else ""
    if not text:
        return conversation
    [system] = read_conversation([turn_of("system", text)], None, recipe.roles).messages
    first = conversation.messages[0]
    if first["role"] in ("system", system["role"]):
        notes[SYSTEM_TWICE] += text_of(first) != text
        return conversation
    return replace(conversation, messages=[system, *conversation.messages])


def messages_in(value: Any) -> list[Any] | None:
    """The messages of a value that may also be something else, such as plain text. None if it is.

    One message stands for a list of it. JSON text counts only if it begins with a message.
    """
    decoded = _parsed(value)
    if isinstance(decoded, dict) and isinstance(decoded.get("role", decoded.get("from")), list):
        return as_messages(decoded)
    turns = decoded if isinstance(decoded, list) else [decoded]
    first = _parsed(turns[0]) if turns and isinstance(decoded, list | dict) else None
    is_message = isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"})
    return turns if is_message or value == [] else None


def _message_text(given: str, record: Mapping[str, Any]) -> str:
    """The text of a column, or of a pattern without its trailing white space. A null is empty text."""
    values = {name: "" if record.get(name) is None else record[name] for name in columns_in(given)}
    return fill(given, values).rstrip() if is_pattern(given) else text_in(values, given)


def turn_of(role: str, text: str) -> dict[str, str]:
    """A message in ShareGPT's form, since files of plain columns list bare functions as ShareGPT does."""
    return {"from": role, "value": text}


def _part_of_conversation(value: Any) -> list[Any]:
    """The messages in one of several columns that are joined. It may hold a lone message."""
    return messages_in(value) or as_messages(value)


def _turns_of_plain_columns(record: Mapping[str, Any], chat: ChatColumns, notes: Counter[str]) -> list[Any]:
    turns = _history(record.get(chat.history), chat.history) if chat.history else []
    for role, given in ("user", chat.user), ("assistant", chat.assistant):
        if given:
            text = _message_text(given, record)
            notes[EMPTY_MESSAGES] += not text.strip()
            turns.append(turn_of(role, text))
    return turns


def _history(value: Any, column: str) -> list[Any]:
    """Earlier turns, stored as a list of [question, answer]."""
    turns = []
    for pair in [] if value in (None, "") else as_list(value, f"[question, answer] in {column!r}"):
        if not (isinstance(pair, list) and list(map(type, pair)) == [str, str]):
            raise RecordError(f"{column!r} holds {brief(pair)}, which is not [question, answer]")
        turns += [turn_of("user", pair[0]), turn_of("assistant", pair[1])]
    return turns


def _parsed(value: Any) -> Any:
    """JSON text of a list or an object, parsed. Any other value is returned as it is."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            return json.loads(value)
    return value
