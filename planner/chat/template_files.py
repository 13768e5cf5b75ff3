"""Finds the Jinja source of a chat template: in a tokenizer's files, in a file of the user's, or ChatML."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from planfeed.formats.errors import PlanfeedError

_DEFAULT_FILE = "chat_template.jinja"
_NAMED_FILES = "additional_chat_templates/*.jinja"
TEMPLATE_FILES = (_DEFAULT_FILE, _NAMED_FILES)
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def templates_in(
    contents: Mapping[str, bytes], path_of: Callable[[str], str], tokenizer_config: Mapping[str, Any]
) -> dict[str, str]:
    """A tokenizer's templates by name. If it has any template file, tokenizer_config.json's are ignored."""
    files = {Path(file).stem: file for file in contents if fnmatchcase(file, _NAMED_FILES)}
    if _DEFAULT_FILE in contents:
        files["default"] = _DEFAULT_FILE
    if files:
        return {name: _text_of(contents[file], path_of(file)) for name, file in files.items()}
    listed = tokenizer_config.get("chat_template")
    if isinstance(listed, list):
        listed = {each.get("name"): each.get("template") for each in listed if isinstance(each, dict)}
    named = listed if isinstance(listed, dict) else {"default": listed}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def choose_templates(
    asked: str | None, file: tuple[str, bytes | None], of_tokenizer: Mapping[str, str]
) -> tuple[str, str]:
    """The templates for conversations without tools and with them.

    `asked` is the `chat_template` setting. `file` is that setting as a path, with the file's content if it
    exists. `of_tokenizer` has the tokenizer's templates by name.
    """
    if asked is None and "default" in of_tokenizer:
        return of_tokenizer["default"], of_tokenizer.get("tool_use", of_tokenizer["default"])
    known = {"chatml": _CHATML, **of_tokenizer}
    path, content = file
    if asked in known:
        return known[asked], known[asked]
    if content is None:
        problem = f"{path} does not exist" if asked else "the tokenizer has none, and conversations need one"
        raise PlanfeedError(
            f"chat_template: {problem}. Set `chat_template` to a Jinja file, or one of: {', '.join(known)}."
        )
    source = _text_of(content, path)
    return source, source


def _text_of(content: bytes, path: str) -> str:
    try:
        return re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))
    except UnicodeError as error:
        raise PlanfeedError(f"{path} is not UTF-8: {error}. Save it as UTF-8.") from error
