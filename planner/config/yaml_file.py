"""Reading a YAML or JSON config file into plain values."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from planfeed.formats.common.decode import Pairs, Unquoted
from planfeed.formats.errors import PlanfeedError, explaining

# Turns the stand-ins that `_load` puts around a variable's name back into braces.
_BRACES = str.maketrans("\ufdd0\ufdd1", "{}")


class _Loader(yaml.SafeLoader):
    """A YAML loader that recognises only null, true and false. The decoder reads numbers where they belong.

    YAML 1.1 would make a source named `no` false, `010` eight, and `1e9` text.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def text(self, node: yaml.ScalarNode) -> str:
        text = str(node.value).translate(_BRACES)
        return text if node.style else Unquoted(text)

    def pairs(self, node: yaml.MappingNode) -> Pairs:
        num_written = sum(not key.tag.endswith(":merge") for key, _ in node.value)
        self.flatten_mapping(node)  # This puts what `<<` brings in first.
        pairs = [
            (str(self.construct_scalar(key)).translate(_BRACES), self.construct_object(value, deep=True))
            for key, value in node.value
        ]
        merged = dict(pairs[: len(pairs) - num_written])
        written = pairs[len(pairs) - num_written :]
        for key, _ in written:
            merged.pop(key, None)
        return Pairs([*merged.items(), *written])


for _tag, _pattern, _first_characters in [
    ("null", "~|null|Null|NULL|", [*"~nN", ""]),
    ("bool", "(?i:true|false)", [*"tTfF"]),
    ("merge", "<<", ["<"]),
]:
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), _first_characters
    )
_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.text)
_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.pairs)


class _QuickLoader(_Loader):
    """Takes the parser's events from libyaml, which is several times quicker.

    Nodes are still composed in Python, where deep nesting raises `RecursionError`. In C it would crash.
    """

    def __init__(self, stream: str) -> None:
        super().__init__("")
        parser = yaml.CSafeLoader(stream)
        for method in "check_event", "peek_event", "get_event":
            setattr(self, method, getattr(parser, method))


def _load(text: str, loader: type[_Loader] = _Loader) -> Any:
    """Parse YAML. It forbids `{key: ${NAME}}`, so a variable's braces are first swapped for stand-ins."""
    return yaml.load(re.sub(r"\$\{(\w+)\}", "$\ufdd0\\1\ufdd1", text), loader)


def _load_file(text: str) -> Any:
    """Python's parser reads what libyaml refuses: it takes a little more, and its errors say more."""
    if yaml.__with_libyaml__:
        with suppress(yaml.reader.ReaderError, yaml.scanner.ScannerError, yaml.parser.ParserError):
            return _load(text, _QuickLoader)
    return _load(text)


def read_config_file(path: Path) -> Any:
    with explaining("read the config", path):
        data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        if not text.strip():
            raise PlanfeedError(f"{path} is empty.")
        if text.lstrip().startswith("```"):
            raise PlanfeedError(f"{path} starts with Markdown's ```. Remove that line, and the last one.")
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=Pairs)
        return _load_file(text)
    except UnicodeError as error:
        raise PlanfeedError(f"{path} is not UTF-8: {error}. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        problem = f"{path}, line {error.lineno}: not valid JSON: {error.msg}.{_json_cause(error)}"
        raise PlanfeedError(problem) from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"{path}, line {line}: not valid YAML: {error.problem}.{_invisible_cause(text, line)}"
        raise PlanfeedError(problem) from None  # The cause quotes the line, which may hold a secret.
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise PlanfeedError(f"{path} cannot be read as a config: {error}") from error


def _json_cause(error: json.JSONDecodeError) -> str:
    """A hint for the two commonest mistakes in JSON. Python's message says only what it expected."""
    before = error.doc[: error.pos].rstrip()
    after = error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return " JSON has no comments: remove it, or use YAML."
    if before.endswith(",") and after.startswith(("}", "]")):
        return f" Remove the comma before `{after[0]}`."
    return ""


def _invisible_cause(text: str, line: int) -> str:
    """A hint if a tab or a no-break space stands at or above `line`. YAML may fail only on a later line."""
    for number, each in reversed(list(enumerate(text.splitlines()[:line], 1))):
        for character, name in {"\t": "tab", "\xa0": "no-break space"}.items():
            if character in each.partition("#")[0]:
                return f" Line {number} has a {name}: use plain spaces."
    return ""


def read_value(text: str) -> Any:
    """One value as YAML spells it, or else the text itself, such as a glob or a template."""
    try:
        return _load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        return text
