"""Which column of a file plays which role: as the input's keys say, or else by the usual names.

A role is a key of an input that names columns, such as `text` or `chosen`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from msgspec.structs import astuple, replace

from planfeed.formats.errors import PlanfeedError, choices
from planfeed.formats.readers import FORMATS
from planfeed.formats.readers.base import Kind, RecordFormat, Wanted
from planfeed.planner.config.column_patterns import columns_in, is_pattern
from planfeed.planner.config.inputs import ChatColumns
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.layouts import LAYOUTS

Roles: TypeAlias = dict[str, Any]
# What a column holds in most of a file's first records. "json" is messages that are written as JSON text.
Form: TypeAlias = Literal["messages", "json", "other"]
FormOf: TypeAlias = Callable[[str], Form]

# What each role's columns hold.
_KINDS: dict[str, Kind] = {"text": "text", "tokens": "tokens", "loss_mask": "tokens", "labels": "tokens"}
_KINDS |= {"prompt": "text", "response": "text", "messages": "text", "turns": "text", "tools": "optional"}
_KINDS |= {"chosen": "text", "rejected": "text", "system": "optional text"}
_MAIN_ROLES = {"text", "tokens", "prompt", "messages", "turns"}  # Each says what kind a record is.
_MOST_SHOWN = 60  # columns, in a message
# The roles and column names that are recognised when an input names no column.
_USUAL = [
    *({"tokens": column} for column in ("input_ids", "tokens")),
    *({"text": column} for column in ("text", "content")),
    *({"messages": column} for column in ("messages", "conversations")),
    *({"prompt": "prompt", "response": column} for column in ("response", "completion")),
]
_USUAL_SIDES = [("chosen", "rejected"), ("chosen_response", "rejected_response")]


class _Spelling(dict[str, str]):
    """A file's columns by their usual names, since `Text` will do for `text`.

    A name that was not found stands for itself: the first record that has it may come late in the file.
    """

    def __init__(self, found: Sequence[str]) -> None:
        super().__init__({name.lower(): name for name in found} | {name: name for name in found})

    def __missing__(self, name: str) -> str:
        return name


def roles_in(keys: object) -> Roles:
    """The roles that an input or a recipe has set."""
    return {role: given for role in _KINDS if (given := getattr(keys, role))}


def columns_of(roles: Roles) -> Wanted:
    """The columns that the roles name, and what each must hold."""
    wanted: dict[str, Kind] = {}
    for role, given in roles.items():
        kind = "optional text" if isinstance(given, ChatColumns) else _KINDS[role]
        wanted |= {column: kind for column in _named_by(role, given) if column not in wanted}
    return wanted


def find_roles(
    file: ListedFile, found: Sequence[str] | None, form_of: FormOf, has_template: Callable[[], bool]
) -> Roles:
    """The roles of a file whose columns are `found`, which is None if it shows none."""
    roles = roles_in(file.settings)
    for role, given in roles.items():
        for column in _named_by(role, given):
            if not role == column == "tools":  # The first record with tools may come late in the file.
                require(file, found, column, f"`{role}`")
    if LAYOUTS[file.settings.layout].holds_pairs:
        roles = _recognise_pairs(file, found, roles, form_of)
    elif not roles.keys() & _MAIN_ROLES:
        roles = _recognise(file, found, roles, form_of)
    chat = roles.get("messages")
    if isinstance(chat, ChatColumns):
        if not (file.settings.messages or has_template()):
            raise _no_template_error(file, found or [], chat)
        if chat.system:  # Both spellings of a system column give one recipe.
            roles |= {"system": chat.system, "messages": replace(chat, system=None)}
    return roles


def holds_conversations(roles: Roles, form_of: FormOf) -> bool:
    """Whether the records go through a chat template."""
    if roles.keys() & {"messages", "system", "tools"}:
        return True
    sides = [roles[role] for role in ("chosen", "prompt") if role in roles and "chosen" in roles]
    return any(not is_pattern(side) and form_of(side) != "other" for side in sides)


def require(file: ListedFile, found: Sequence[str] | None, column: str, purpose: str) -> None:
    if found is not None and column not in found:
        raise _column_error(file, f"has no column {column!r} for {purpose}. {choices(column, found)}")


def _named_by(role: str, given: Any) -> list[str]:
    if isinstance(given, ChatColumns):
        return [column for each in astuple(given) if each for column in columns_in(each)]
    if role in ("prompt", "response", "chosen", "rejected", "system"):
        return columns_in(given)
    return list(given) if role == "messages" else [given]


def _recognise(file: ListedFile, found: Sequence[str] | None, given: Roles, form_of: FormOf) -> Roles:
    """Guess roles from a file's column names. A `given` role, such as `tools`, narrows the guess."""
    is_chat = bool(given.keys() & {"tools", "system"})
    if found is None:  # The file has no good record, so choose a kind that needs no tokenizer or other key.
        if is_chat:
            return {"messages": ["messages"]}
        if LAYOUTS[file.settings.layout].separates_context:
            return {"turns": "turns"}
        return {"tokens": "tokens"} | given
    spelling = _Spelling(found)
    kind = "messages" if is_chat else "tokens" if given else None
    fits = [usual for usual in _USUAL if set(usual.values()) <= spelling.keys() and kind in (None, *usual)]
    if "turns" in spelling and not (fits or given):  # Beside a usual column, `turns` is mostly a count.
        fits = [{"turns": "turns"}]
    if not fits and kind != "tokens" and spelling.keys() >= {"instruction", "output"}:
        chat = replace(_instruction(spelling), assistant=spelling["output"])
        return {"messages": chat, "system": spelling["system"], "tools": spelling["tools"]} | given
    if len(fits) != 1:
        raise _unclear_error(file, found, [[*usual.values()][-1] for usual in fits])
    roles = {role: spelling[name] for role, name in fits[0].items()}
    if "tokens" in roles and not given:
        masks = {name: spelling[name] for name in ("loss_mask", "labels") if name in spelling}
        if len(masks) > 1:
            raise _unclear_error(file, found, list(masks))
        return roles | masks
    if "messages" in roles:
        return {"messages": [roles["messages"]], "tools": spelling["tools"]} | given
    if "prompt" in roles and _holds_messages(roles["prompt"], form_of):
        # TRL trains on the completion alone. A setting that chooses targets overrides that.
        has_choice = file.settings.target_responses or file.settings.target_prompts != "none"
        context = None if has_choice else roles["prompt"]
        return {"messages": list(roles.values()), "context": context, "tools": spelling["tools"]}
    return roles | given


def _holds_messages(column: str, form_of: FormOf) -> bool:
    try:
        return form_of(column) == "messages"
    except PlanfeedError:  # The store may have the shard of a file that cannot be read. If not, ingest fails.
        return False


def _recognise_pairs(file: ListedFile, found: Sequence[str] | None, given: Roles, form_of: FormOf) -> Roles:
    """Complete the roles of preference pairs: the two answers, and whatever comes before them."""
    spelling = _Spelling(found or _USUAL_SIDES[0])
    roles = dict(given)
    if "chosen" not in roles:
        sides = next((each for each in _USUAL_SIDES if spelling.keys() >= set(each)), None)
        if not sides:
            raise _column_error(
                file,
                "has no usual columns for `layout: preference`. Name the two answers with `chosen: COLUMN` "
                f"and `rejected: COLUMN`. Its columns are: {_listed(found or [])}.",
            )
        roles |= {"chosen": spelling[sides[0]], "rejected": spelling[sides[1]]}
    if not roles.keys() & {"prompt", "messages"}:
        taken = columns_of(roles)
        roles |= _usual_prompt(_Spelling([name for name in found or [] if name not in taken]))
    if holds_conversations(roles, form_of):
        return {"system": spelling["system"], "tools": spelling["tools"]} | roles
    return roles


def _usual_prompt(spelling: Mapping[str, str]) -> Roles:
    """What comes before a pair's answers, by TRL's name first, and then by LLaMA-Factory's."""
    if "prompt" in spelling:
        return {"prompt": spelling["prompt"]}
    for name in "conversations", "messages":
        if name in spelling:
            return {"messages": [spelling[name]]}
    if "instruction" in spelling:
        return {"messages": _instruction(spelling)}
    for name in "question", "input":
        if name in spelling:
            return {"messages": ChatColumns(user=spelling[name])}
    return {}


def _instruction(spelling: Mapping[str, str]) -> ChatColumns:
    """Alpaca's columns, up to the response."""
    user = f"{{{spelling['instruction']}}}\n\n{{{spelling['input']}}}"
    return ChatColumns(history=spelling["history"], user=user)


def _no_template_error(file: ListedFile, found: Sequence[str], chat: ChatColumns) -> PlanfeedError:
    prompt = "".join(f"{{{name}}}\\n\\n" for name in columns_in(chat.user) if name in found)
    response = f" --set response={chat.assistant}" if chat.assistant else ""
    return PlanfeedError(
        f"{file.path} has the columns of a conversation, and there is no chat template. Use a `tokenizer` "
        "that has one, or set `chat_template` to a Jinja file or to chatml. To train on plain text instead, "
        f"set these keys: --set 'prompt=\"{prompt}\"'{response}"
    )


def _unclear_error(file: ListedFile, found: Sequence[str], candidates: list[str]) -> PlanfeedError:
    problem = (
        f"could be read by {' or by '.join(map(repr, candidates))}" if candidates else "has no usual column"
    )
    has_pairs = any(_Spelling(found).keys() >= set(sides) for sides in _USUAL_SIDES)
    say = "For preference pairs, set `layout: preference`. Otherwise say" if has_pairs else "Say"
    return _column_error(
        file,
        f"{problem}. {say} which to use, with `text: COLUMN`, `messages: COLUMN`, `prompt` and `response`, "
        f"or `tokens: COLUMN` and perhaps `loss_mask` or `labels`. Its columns are: {_listed(found)}.",
    )


def _listed(found: Sequence[str]) -> str:
    return ", ".join(found[:_MOST_SHOWN]) + " and more" * (len(found) > _MOST_SHOWN)


def _column_error(file: ListedFile, problem: str) -> PlanfeedError:
    reader = FORMATS[file.format]
    return PlanfeedError(
        f"{file.path} {problem} {reader.advice if isinstance(reader, RecordFormat) else ''}".strip()
    )
