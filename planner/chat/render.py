"""Runs a chat template as transformers does, and tells which message each part of the text is for.

The template's loops over messages are made to write marks. A mark is an empty string, so it changes no
text and no decision, and one rendering gives all the boundaries of a conversation of any length.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Self, TypeGuard

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_TODAY = datetime(2025, 1, 1)  # as `strftime_now` tells it, so that the tokens are the same on any day
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Passage(NamedTuple):
    """Characters [start, end) of a rendering."""

    start: int
    end: int
    visit: int  # the same for all that one turn of a loop wrote; 0 outside loops over messages
    is_assistant: bool  # the loop was at a message of the assistant
    is_tagged: bool  # written inside {% generation %}
    within: int  # the visit of the loop around this one


class Rendering(NamedTuple):
    text: str
    passages: list[Passage]


def compile_template(source: str) -> Callable[[Mapping[str, Any]], Rendering]:
    """A function from a template's variables to its text. Both raise what Jinja raises."""
    sandbox = _Sandbox()
    tree = _MarkLoops().visit(sandbox.parse(source))
    template = sandbox.from_string(tree.set_environment(sandbox))
    return lambda variables: _read_marks(template.generate(variables), _Roles(variables))


class _Mark(str):
    """The loop at `depth` has come to some `items`, or has ended; or `tags` more tags are open."""

    items: Sequence[Any]
    depth: int
    tags: int

    def __new__(cls, items: Sequence[Any] = (), depth: int = 0, tags: int = 0) -> Self:
        mark = super().__new__(cls)
        mark.items, mark.depth, mark.tags = items, depth, tags
        return mark

    def __str__(self) -> Self:
        return self


class _Roles:
    """Tells messages from data that has a `role` too, as the argument of a tool call may.

    A template may copy messages or make its own, so all that is not known to be data is a message.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._messages = set(map(id, variables["messages"]))

    def among(self, items: Sequence[Any]) -> object:
        """The role of the first item that is a message, or None."""
        for item in items:
            if type(item) is dict and "role" in item and not self._is_data(item):
                return item["role"]
        return None

    def _is_data(self, item: object) -> bool:
        return id(item) not in self._messages and id(item) in self._given

    @cached_property
    def _given(self) -> set[int]:
        """The ids of all dicts in the variables, at any depth."""
        found, waiting = set(), list(self._variables.values())
        while waiting:
            if isinstance(value := waiting.pop(), dict):
                found.add(id(value))
                waiting += value.values()
            elif isinstance(value, list):
                waiting += value
        return found


def _read_marks(written: Iterable[str], roles: _Roles) -> Rendering:
    chunks: list[str] = []
    passages: list[Passage] = []
    # The depth, visit and is_assistant of each open loop that is at a message. Two stand for "in no loop".
    loops = [(0, 0, False)] * 2
    start = end = visits = tags = 0
    for chunk in (*written, _Mark()):
        if not isinstance(chunk, _Mark):
            chunks.append(chunk)
            end += len(chunk)
            continue
        if end > start:
            _, visit, is_assistant = loops[-1]
            passages.append(Passage(start, end, visit, is_assistant, tags > 0, loops[-2][1]))
            start = end
        tags += chunk.tags
        while chunk.depth and loops[-1][0] >= chunk.depth:
            loops.pop()
        if (role := roles.among(chunk.items)) is not None:
            visits += 1
            loops.append((chunk.depth, visits, role == "assistant"))
    return Rendering("".join(chunks), passages)


@jinja2.pass_context  # or Jinja would fold constant marks into the text beside them
def _mark(context: object, items: list[Any], depth: int, tags: int) -> _Mark:
    return _Mark(items, depth, tags)


def _write_mark(items: list[nodes.Expr], depth: int, tags: int = 0) -> nodes.Output:
    arguments = [nodes.Const(depth), nodes.Const(tags)]
    return nodes.Output([nodes.Filter(nodes.List(items), "planfeed mark", arguments, [], None, None)])


class _MarkLoops(NodeTransformer):
    depth = 0

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.depth += 1
        self.generic_visit(loop)
        depth, self.depth = self.depth, self.depth - 1
        names = [name.name for name in (loop.target, *loop.target.find_all(nodes.Name)) if _is_name(name)]
        items: list[nodes.Expr] = [nodes.Name(name, "load") for name in names]
        # A loop over numbers is at the message that it looks up: `messages[i]`.
        for lookup in (found for node in loop.body for found in node.find_all(nodes.Getitem)):
            if _is_name(lookup.node) and _is_name(lookup.arg) and lookup.arg.name in names:
                is_possible = nodes.And(_test(lookup.node, "defined"), _test(lookup.node, "sequence"))
                items.append(nodes.CondExpr(is_possible, lookup, nodes.Const(None)))
                break
        loop.body.insert(0, _write_mark(items, depth))
        return [loop, _write_mark([], depth)]


def _is_name(node: nodes.Node) -> TypeGuard[nodes.Name]:
    return isinstance(node, nodes.Name)


def _test(value: nodes.Expr, name: str) -> nodes.Test:
    return nodes.Test(value, name, [], [], None, None)


class _GenerationTag(Extension):
    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_write_mark([], 0, +1), *body, _write_mark([], 0, -1)]).set_lineno(line)


class _Namespace(Namespace):
    """Has no private names, through which a template could reach Python's own."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """Makes dicts without being the type, whose methods would change one."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters |= {"tojson": _to_json, "planfeed mark": _mark}
        self.globals |= {"raise_exception": _raise, "dict": _Dict(), "namespace": _Namespace}
        self.globals["strftime_now"] = lambda pattern: _TODAY.strftime(pattern)
        del self.filters["random"], self.globals["lipsum"]  # They would give other tokens each time.

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # `message.role`, with no exception
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
