"""Conditions on a record's columns, such as `score >= 3 and language in ["en", "zh"]`.

The language is a small part of Python. Python's parser reads the text, and this module copies the few
kinds of node that it allows into a tree of `Term`. Nothing is ever compiled or run.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from planfeed.formats.errors import PlanfeedError

NUM_TOKENS = "num_tokens"  # the one name that is not a stored column

_MOST_CHARACTERS = 100_000
_MOST_DEPTH = 50
_INTEGERS = range(-(2**63), 2**64)
_SHOWN_AROUND = 40  # characters on each side of an error

_OPERATORS: dict[type, str] = {
    ast.And: "and",
    ast.Or: "or",
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_METHODS = ("startswith", "endswith", "contains")

# Quoted text, which stays as it is, or something that Python's parser must not see.
_TEXT_OR_SPECIAL = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`[^`]+`|[\r\n\t\f#]""")


class ConditionError(PlanfeedError):
    """A condition cannot be read or computed. The message quotes the condition and points at the error."""

    def __init__(self, text: str, position: int, problem: str) -> None:
        super().__init__(text, position, problem)

    def __str__(self) -> str:
        text, position, problem = self.args
        start = max(0, position - _SHOWN_AROUND)
        shown = re.sub(r"\s", " ", text[start : position + _SHOWN_AROUND])
        return f"{problem}\n  {shown}\n  {' ' * (position - start)}^"


@dataclass(frozen=True)
class Term:
    """A node of a condition.

    `operator` is "column" or "literal", whose name or value is in `value`, or else applies to `operands`.
    For "in" and for the methods of text, `value` is a tuple of literals.
    """

    operator: str
    position: int  # in the condition's text, in characters
    operands: tuple["Term", ...] = ()
    value: Any = None

    def walk(self) -> Iterator["Term"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()


@dataclass(frozen=True)
class Condition:
    text: str
    root: Term

    @property
    def names(self) -> list[str]:
        """The names that it reads, `num_tokens` included, in the order written."""
        return list(dict.fromkeys(term.value for term in self.root.walk() if term.operator == "column"))

    @property
    def columns(self) -> list[str]:
        """The stored columns that it reads."""
        return [name for name in self.names if name != NUM_TOKENS]


@lru_cache(1024)
def parse_condition(text: str) -> Condition:
    """Read a condition, or raise `ConditionError`.

    >>> parse_condition('meta.score >= 3 and `top-level domain` in ["org"] and num_tokens > 9').columns
    ['meta.score', 'top-level domain']
    """
    if len(text) > _MOST_CHARACTERS:
        raise ConditionError(
            text,
            _MOST_CHARACTERS,
            f"the condition has {len(text):,} characters, and {_MOST_CHARACTERS:,} is the most. Put a long "
            "list of values in a file, and name it in `exclude`.",
        )
    return Condition(text.strip(), _Parser(text.strip()).parse())


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._bytes = text.encode(errors="surrogatepass")  # The positions of Python's nodes count bytes.

    def parse(self) -> Term:
        source = _TEXT_OR_SPECIAL.sub(self._as_python, self._text)
        try:
            with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d", which stay as written
                tree = ast.parse(source, mode="eval")
        except SyntaxError as error:
            offset = len(source[: (error.offset or len(source) + 1) - 1].encode(errors="surrogatepass"))
            hint = " Compare with `==`." if source[(error.offset or 1) - 1 :].startswith("=") else ""
            problem = f"this is not a condition: {error.msg.partition('. ')[0]}.{hint}"
            raise ConditionError(self._text, self._position(offset), problem) from None
        except (RecursionError, MemoryError):
            raise ConditionError(self._text, 0, "the condition is nested too deeply.") from None
        except ValueError as error:  # a null character, or text that is not Unicode
            raise ConditionError(self._text, 0, f"this is not a condition: {error}.") from None
        return self._term(tree.body, depth=0)

    def _as_python(self, match: re.Match[str]) -> str:
        """Replace a name in backticks, or a line break, by as many bytes that Python accepts."""
        if match[1]:
            return match[1]
        if match[0] == "#":
            raise ConditionError(self._text, match.start(), "a condition cannot hold a comment.")
        return "_" * len(match[0].encode(errors="surrogatepass")) if match[0].startswith("`") else " "

    def _term(self, node: ast.expr, depth: int) -> Term:
        if depth > _MOST_DEPTH:
            raise self._error(node, f"the condition is nested too deeply: {_MOST_DEPTH} levels are the most.")

        def apply(operator: str, *nodes: ast.expr, value: Any = None) -> Term:
            operands = tuple(self._term(operand, depth + 1) for operand in nodes)
            return Term(operator, self._position(node.col_offset), operands, value)

        match node:
            case ast.Name() | ast.Attribute():
                return apply("column", value=self._column_name(node))
            case ast.Constant(value=None):
                raise self._error(node, "test for null with `is None` or `is not None`.")
            case ast.Constant() | ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Constant()):
                return apply("literal", value=self._literal(node))
            case ast.UnaryOp(op=ast.USub()):
                return apply("-", ast.copy_location(ast.Constant(0), node), node.operand)
            case ast.UnaryOp(op=ast.Not()):
                return apply("not", node.operand)
            case ast.BoolOp():
                return apply(_OPERATORS[type(node.op)], *node.values)
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()) | ast.UnaryOp(op=ast.Invert()):
                raise self._error(node, "write `and`, `or` and `not` in place of `&`, `|` and `~`.")
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return apply(_OPERATORS[type(node.op)], node.left, node.right)
            case ast.Compare():  # As in Python, `a < b < c` means `a < b and b < c`.
                links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
                terms = tuple(self._comparison(*link, depth + 1) for link in links)
                return terms[0] if len(terms) == 1 else Term("and", terms[0].position, terms)
            case ast.Call(func=ast.Attribute(value=subject, attr=method), args=[argument], keywords=[]) if (
                method in _METHODS
            ):
                items = argument.elts if isinstance(argument, ast.Tuple | ast.List) else [argument]
                patterns = tuple(map(self._literal, items))
                if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
                    raise self._error(argument, f"`.{method}` takes text in quotes, or a list of such texts.")
                return apply(method, subject, value=patterns)
            case ast.Call():
                raise self._error(
                    node,
                    "a condition can call nothing but `.startswith`, `.endswith` and `.contains`, "
                    "each with one argument.",
                )
        raise self._error(
            node,
            "a condition may hold only columns, literals, comparisons, `in`, `is None`, `and`, `or`, "
            "`not` and arithmetic.",
        )

    def _comparison(self, left: ast.expr, operator: ast.cmpop, right: ast.expr, depth: int) -> Term:
        subject = self._term(left, depth)
        if type(operator) in _OPERATORS:
            return Term(_OPERATORS[type(operator)], subject.position, (subject, self._term(right, depth)))
        if isinstance(operator, ast.Is | ast.IsNot):
            if not (isinstance(right, ast.Constant) and right.value is None):
                raise self._error(right, "`is` goes only with None. Compare with `==`.")
            test = Term("is None", subject.position, (subject,))
        elif isinstance(right, ast.List | ast.Tuple | ast.Set):
            test = Term("in", subject.position, (subject,), tuple(map(self._literal, right.elts)))
        else:
            raise self._error(right, '`in` takes a list, such as ["en"]. To search text, use `.contains`.')
        is_negated = isinstance(operator, ast.IsNot | ast.NotIn)
        return Term("not", subject.position, (test,)) if is_negated else test

    def _literal(self, node: ast.expr) -> bool | int | float | str | None:
        value: bool | int | float | str | None
        match node:
            case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Constant(int() | float() as number)):
                value = -number if isinstance(node.op, ast.USub) else +number
            case ast.Constant(int() | float() | str() | None as constant):
                value = constant
            case _:
                raise self._error(node, "expected a number, text in quotes, True or False.")
        if isinstance(value, int) and value not in _INTEGERS:
            raise self._error(node, "this whole number does not fit in 64 bits.")
        if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            raise self._error(node, "this text is not valid Unicode.")
        return value

    def _column_name(self, node: ast.expr) -> str:
        """A name or a dotted path, as written. Python would normalise its Unicode."""
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name):
            raise self._error(node, "only a column's name can come before a dot.")
        written = self._bytes[root.col_offset : node.end_col_offset].decode(errors="surrogatepass")
        return ".".join(part.strip("`") for part in re.findall(r"`[^`]+`|[^\s.()`]+", written))

    def _position(self, byte_offset: int) -> int:
        if len(self._bytes) == len(self._text):
            return byte_offset
        return len(self._bytes[:byte_offset].decode(errors="ignore"))

    def _error(self, node: ast.expr, problem: str) -> ConditionError:
        return ConditionError(self._text, self._position(node.col_offset), problem)
