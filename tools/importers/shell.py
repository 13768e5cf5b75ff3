"""The commands of a shell script, found by reading it. Nothing is run, and the environment is not read.

A value that only running the script would give is left in its word as a hole: the variable's name between
two NUL characters. The hole of a command's output has no name.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

from planfeed.formats.errors import PlanfeedError

HOLE = re.compile("\0([^\0]*)\0")

_NAME = r"[A-Za-z_]\w*"
_PARENS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"  # up to three deep
# $(...), `...`, ${...} or $NAME.
_DOLLAR = rf"\${_PARENS}|`[^`]*`|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|\$(?:{_NAME}|[\d@*#?$!])"
# A part of a word: text in quotes, an escape, a substitution or one plain character.
_PART = re.compile(rf"""'[^']*'|"(?:\\.|{_DOLLAR}|[^"\\])*+"|\\.|{_DOLLAR}|[^\s;&|()<>'"`\\]""", re.DOTALL)
# Comments and redirections count as blank.
_TOKEN = re.compile(
    rf"(?P<blank>[^\S\n]+|\\\n|#[^\n]*|\d*[<>]+[&-]?[ \t]*(?:{_PART.pattern})*+)"
    rf"|(?P<word>\({_PARENS}\)|(?:{_PART.pattern})++)|(?P<mark>&&|\|\||\( *\)|[\n;&|()])",
    re.DOTALL,
)
# A line that opens a here-document, and the document through its last line.
_HERE_DOCUMENT = re.compile(r"""^([^#\n]*(?<!<)<<-? *[\\'"]?(\w+).*\n)((?:.*\n)*?\t*\2$)""", re.MULTILINE)
_ASSIGNMENT = re.compile(rf"({_NAME})(\+?)=(.*)", re.DOTALL)
# $NAME or ${NAME}, perhaps with [@], and perhaps with :-default, :=default or :?message.
_VARIABLE = re.compile(r"\$\{?(\w+|[@*])(?:\[[@*]\])?(?:(:?[-=?])(.*))?\}", re.DOTALL)
_SET_BY_ARITHMETIC = re.compile(rf"{_NAME}(?=\s*(?:[-+*/%]?=(?!=)|\+\+|--))|(?<=\+\+|--){_NAME}")
_CLOSER_OF = {"if": "fi", "case": "esac", "for": "done", "while": "done", "until": "done", "{": "}", "(": ")"}
_DECLARING = ("export", "local", "readonly", "declare", "typeset")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(Fraction(a, b)),  # A shell rounds toward zero.
    ast.Mod: lambda a, b: a - b * int(Fraction(a, b)),
}


def commands(text: str, given: Mapping[str, str]) -> Iterator[list[str]]:
    """The words of each command. `given` are variables that the script cannot change."""
    script = _Script(given)
    for words, is_chained in _statements(text):
        if command := script.read(words, is_chained):
            yield command


@dataclass(frozen=True)
class _Block:
    closer: str
    may_be_skipped: bool
    outside: dict[str, str] | None  # of a function or a subshell: the variables before it


class _Script:
    """The variables and the open blocks, as the statements so far have left them."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._variables = {"@": "", "*": "", **given}
        self._blocks: list[_Block] = []
        self._awaits_body = False  # whether the next block is a function's body

    def read(self, words: list[str], is_chained: bool) -> list[str]:
        """Apply a statement to the variables and blocks. Returns its command's words, if it has any."""
        while words and words[0] in ("then", "else", "do", "{", "(", "function"):
            first, *words = words
            if first == "function":
                self._awaits_body = True
                words = words[1:]
            elif first in _CLOSER_OF:
                self._open(first, may_be_skipped=is_chained)
        if not words:
            return []
        for name in _set_at_run_time(words):
            self._set(name, f"\0{name}\0")
        if words[0] in _CLOSER_OF:
            self._open(words[0], may_be_skipped=True)
            return []
        if words[0] in _CLOSER_OF.values():
            self._close(words[0])
            return []
        return [field for word in self._assign(words, is_chained) for field in _fields(word, self._variables)]

    def _open(self, opener: str, *, may_be_skipped: bool) -> None:
        outside = dict(self._variables) if self._awaits_body or opener == "(" else None
        self._blocks.append(_Block(_CLOSER_OF[opener], may_be_skipped, outside))
        self._awaits_body = False

    def _close(self, closer: str) -> None:
        """End a block. What a function or a subshell sets may not hold after it, and so gets holes."""
        if not self._blocks or self._blocks[-1].closer != closer:  # as after a pattern of `case`
            return
        if (outside := self._blocks.pop().outside) is not None:
            for name, value in self._variables.items():
                self._set(name, _in_doubt(name, outside.get(name, ""), value))

    def _assign(self, words: list[str], is_chained: bool) -> list[str]:
        """Make a statement's assignments, and return the words after them."""
        is_declaration = words[0] in _DECLARING
        while is_declaration and words and (words[0] in _DECLARING or words[0].startswith("-")):
            words = words[1:]
        assignments = []
        while words and (match := _ASSIGNMENT.fullmatch(words[0])):
            assignments.append(match.groups())
            words = words[1:]
        if words and not is_declaration:  # In `A=1 command`, A is set for that command alone.
            return words
        is_sure = not (is_chained or any(block.may_be_skipped for block in self._blocks))
        for name, appends, text in assignments:
            old = self._variables.get(name, "")
            value = (old if appends else "") + _expand(text, self._variables)
            self._set(name, value if is_sure else _in_doubt(name, old, value))
        return words

    def _set(self, name: str, value: str) -> None:
        self._variables[name] = self._given.get(name, value)


def _in_doubt(name: str, old: str, new: str) -> str:
    """The value of a variable that may be `old` or `new`.

    Each word that only one of them has is kept with a hole, so that a flag among them is still seen.
    """
    shared = old if new.startswith(old) else ""
    rest = new.removeprefix(shared) if shared else f"{old} {new}".strip()
    return shared + re.sub(r"\S+", lambda word: f"{word[0]}\0{name}\0", rest)


def _set_at_run_time(words: list[str]) -> list[str]:
    """The variables that a statement sets by a loop, by reading input or by arithmetic."""
    if words[0] == "for" and words[1:] and words[1].isidentifier():
        return [words[1]]
    first, *rest = words[1:] if words[0] in _CLOSER_OF and words[1:] else words
    if first in ("read", "readarray", "mapfile", "unset"):
        return [word for word in rest if word.isidentifier()]
    return _SET_BY_ARITHMETIC.findall(" ".join(words)) if first == "let" or first.startswith("((") else []


def _statements(text: str) -> Iterator[tuple[list[str], bool]]:
    """Yield each statement's unexpanded words, and whether the statement follows `&&` or `||`.

    An array is one word that has spaces, `name()` becomes `function name`, and a subshell's parentheses are
    statements of their own.
    """
    words: list[str] = []
    at = 0
    in_array = False
    is_chained = False
    text = text.replace("\r\n", "\n").replace("\0", "") + "\n"
    text = _HERE_DOCUMENT.sub(lambda match: match[1] + "\n" * match[3].count("\n"), text)
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            line = text.count("\n", 0, at) + 1
            raise PlanfeedError(f"Line {line}: a quote is never closed.")
        at = token.end()
        mark = token["mark"] and token["mark"].replace(" ", "")
        if in_array:
            in_array = mark != ")"
            words[-1] += f" {token['word'] or ''}"
        elif token["word"]:
            words.append(token[0])
        elif mark in ("(", "()") and words and words[-1].endswith("="):
            in_array = mark == "("
        elif mark == "()":
            words = ["function", *words[-1:]]
        elif mark:
            yield words, is_chained
            if mark in ("(", ")"):
                yield [mark], is_chained
            is_chained = mark in ("&&", "||") or (is_chained and not words)
            words = []


def _fields(word: str, variables: Mapping[str, str]) -> list[str]:
    """Expand a word, and split the result at spaces where a shell would."""
    value = _expand(word, variables)
    # Quotes keep a path with spaces whole, but not a command that is handed to `sh -c`.
    is_whole = "$" not in re.sub(r"""'[^']*'|"[^"]*\"""", "", word) and not re.search(r"\s--", value)
    return [value] if is_whole and value and "[@]" not in word else value.split()


def _expand(word: str, variables: Mapping[str, str]) -> str:
    """A word without its quotes and escapes, and with its substitutions made."""

    def inner(match: re.Match[str]) -> str:
        part = match[0]
        if part[0] == "\\":
            return part[1].strip("\n")
        return _substitute(part, variables) if len(part) > 1 else part

    def outer(match: re.Match[str]) -> str:
        if match[0][0] == '"':
            return re.sub(rf"\\.|{_DOLLAR}", inner, match[0][1:-1], flags=re.DOTALL)
        return match[0][1:-1] if match[0][0] == "'" else inner(match)

    return _PART.sub(outer, word)


def _substitute(part: str, variables: Mapping[str, str]) -> str:
    """The value of a substitution such as `$NAME` or `$((...))`, or a hole."""
    if part.startswith("$(("):
        formula = re.sub(rf"(?<![\w${{]){_NAME}", r"$\g<0>", part[3:-2])
        return _arithmetic(_expand(formula, variables))
    if match := _VARIABLE.fullmatch(part.removesuffix("}") + "}"):
        name, kind, default = match.groups()
        if kind and kind[-1] != "?" and not variables.get(name):
            return _expand(default, variables)
        return variables.get(name, f"\0{name}\0")
    return "\0\0"


def _arithmetic(text: str) -> str:
    """The value of an integer formula, or a hole."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return operator.index(ast.literal_eval(node))

    if hole := HOLE.search(text):
        return hole[0]
    try:
        return str(value(ast.parse(text.strip(), mode="eval").body))
    except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        return "\0\0"
