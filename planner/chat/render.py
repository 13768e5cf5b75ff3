"""Runs a chat template as transformers does, and records which message each part of the text was written for.

The parsed template is changed so that each loop writes a marker at the start of every iteration and after
its end, as does each {% generation %} tag. A marker is an empty string with attributes, so it changes neither
the text nor the template's decisions. One rendering thus gives the boundaries of all messages.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, NoReturn, Self, TypeGuard

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_TODAY = datetime(2025, 1, 1)  # `strftime_now` is fixed, so that the tokens are the same on any day.
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Passage(NamedTuple):
    """The characters [start, end) of a rendering, which lie between two markers."""

    start: int
    end: int
    iteration: int  # numbers the iterations of all loops over messages, from 1; 0 outside such loops
    is_assistant: bool  # whether that iteration was at a message of the assistant
    is_tagged: bool  # whether it was written inside {% generation %}
    outer_iteration: int  # of the loop over messages that encloses this one, or 0


class Rendering(NamedTuple):
    text: str
    passages: list[Passage]


@lru_cache(16)  # A record's own variables make a new `ChatTemplate` of the same source.
def compile_template(source: str) -> Callable[[Mapping[str, Any]], Rendering]:
    """A function from the template's variables to its rendering. Jinja's exceptions pass through both."""
    sandbox = _Sandbox()
    tree = _AddLoopMarkers().visit(sandbox.parse(source))
    template = sandbox.from_string(tree.set_environment(sandbox))
    return lambda variables: _read_markers(template.generate(variables), _MessageFinder(variables))


@lru_cache(16)
def compared_texts(source: str) -> frozenset[str]:
    """The strings that a template may look for: those in its comparisons and in its calls of methods."""
    tests = _Sandbox().parse(source).find_all((nodes.Compare, nodes.Call))
    constants = (constant.value for test in tests for constant in test.find_all(nodes.Const))
    return frozenset(value for value in constants if isinstance(value, str) and value.strip())


class _Marker(str):
    """An empty string that tells where a loop iteration or a {% generation %} tag starts or ends."""

    items: Sequence[Any]  # the values of the loop's variables; none at the loop's end
    depth: int  # of the loop, from 1; 0 for a tag
    tags: int  # +1 where a tag opens, and -1 where it closes

    def __new__(cls, items: Sequence[Any] = (), depth: int = 0, tags: int = 0) -> Self:
        marker = super().__new__(cls)
        marker.items = items
        marker.depth = depth
        marker.tags = tags
        return marker

    def __str__(self) -> Self:
        return self  # Jinja calls `str` on each output, which would drop the attributes.


class _MessageFinder:
    """Tells messages from other dicts that have a `role`, as the arguments of a tool call may.

    A template may copy messages or build new ones, so such a dict counts as a message unless it was given
    to the template as something else.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._messages = set(map(id, variables["messages"]))

    def role_among(self, items: Sequence[Any]) -> object:
        """The role of the first item that is a message, or None."""
        for item in items:
            if type(item) is dict and "role" in item and not self._is_data(item):
                return item["role"]
        return None

    def _is_data(self, item: object) -> bool:
        return id(item) not in self._messages and id(item) in self._given_dicts

    @cached_property
    def _given_dicts(self) -> set[int]:
        """The ids of all dicts in the variables, at any depth."""
        found = set()
        waiting = list(self._variables.values())
        while waiting:
            value = waiting.pop()
            if isinstance(value, dict):
                found.add(id(value))
                waiting += value.values()
            elif isinstance(value, list):
                waiting += value
        return found


def _read_markers(written: Iterable[str], finder: _MessageFinder) -> Rendering:
    """Join a template's output, and cut it into passages at the markers."""
    chunks: list[str] = []
    passages: list[Passage] = []
    # The open loops that are at a message, as (depth, iteration, is_assistant), innermost last.
    # Two entries stand for "no loop", so that there is always a current and an outer one.
    loops = [(0, 0, False)] * 2
    start = end = iterations = open_tags = 0
    for chunk in (*written, _Marker()):
        if not isinstance(chunk, _Marker):
            chunks.append(chunk)
            end += len(chunk)
            continue
        if end > start:
            _, iteration, is_assistant = loops[-1]
            _, outer_iteration, _ = loops[-2]
            passages.append(Passage(start, end, iteration, is_assistant, open_tags > 0, outer_iteration))
            start = end
        open_tags += chunk.tags
        while chunk.depth and loops[-1][0] >= chunk.depth:  # That loop's previous iteration is over.
            loops.pop()
        role = finder.role_among(chunk.items)
        if role is not None:
            iterations += 1
            loops.append((chunk.depth, iterations, role == "assistant"))
    return Rendering("".join(chunks), passages)


@jinja2.pass_context  # Otherwise Jinja would fold a constant marker into the text beside it.
def _make_marker(context: object, items: list[Any], depth: int, tags: int) -> _Marker:
    return _Marker(items, depth, tags)


def _marker_node(items: list[nodes.Expr], depth: int, tags: int = 0) -> nodes.Output:
    """A template statement that writes a marker."""
    arguments = [nodes.Const(depth), nodes.Const(tags)]
    return nodes.Output([nodes.Filter(nodes.List(items), "planfeed marker", arguments, [], None, None)])


class _AddLoopMarkers(NodeTransformer):
    """Makes each `for` loop write a marker at the start of every iteration, and one after the loop."""

    depth = 0

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.depth += 1
        depth = self.depth
        self.generic_visit(loop)
        self.depth -= 1
        names = [name.name for name in (loop.target, *loop.target.find_all(nodes.Name)) if _is_name(name)]
        items: list[nodes.Expr] = [nodes.Name(name, "load") for name in names]
        # A loop over indices is at the message that its body looks up, as in `messages[i]`.
        for lookup in (found for node in loop.body for found in node.find_all(nodes.Getitem)):
            if _is_name(lookup.node) and _is_name(lookup.arg) and lookup.arg.name in names:
                is_possible = nodes.And(_test(lookup.node, "defined"), _test(lookup.node, "sequence"))
                items.append(nodes.CondExpr(is_possible, lookup, nodes.Const(None)))
                break
        loop.body.insert(0, _marker_node(items, depth))
        return [loop, _marker_node([], depth)]


def _is_name(node: nodes.Node) -> TypeGuard[nodes.Name]:
    return isinstance(node, nodes.Name)


def _test(value: nodes.Expr, name: str) -> nodes.Test:
    return nodes.Test(value, name, [], [], None, None)


class _GenerationTag(Extension):
    """transformers' {% generation %} tag, which here writes a marker before and after its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_marker_node([], 0, +1), *body, _marker_node([], 0, -1)]).set_lineno(line)


class _Namespace(Namespace):
    """Jinja's `namespace` without private names, through which a template could reach Python's internals."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """Stands in for `dict`. With the type itself, a template could change data: `dict.clear(message)`."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters |= {"tojson": _to_json, "planfeed marker": _make_marker}
        self.globals |= {"raise_exception": _raise, "dict": _Dict(), "namespace": _Namespace}
        self.globals["strftime_now"] = lambda pattern: _TODAY.strftime(pattern)
        del self.filters["random"], self.globals["lipsum"]  # They would give other tokens each time.

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A fast path for `message.role`, for which Jinja would first raise and catch an AttributeError.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """`tojson` as transformers defines it. Jinja's own sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
