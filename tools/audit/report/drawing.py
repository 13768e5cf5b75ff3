"""HTML and SVG, built as a tree so that text cannot become markup."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.tools.text import printable

_WIDTH = 1000
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 24, 24, 40  # margins
_LETTER_WIDTH = 7.5  # allowed for each letter of a label
_MOST_GAPS = 7  # between the ticks of an axis

Ticks = Sequence[tuple[float, str]]  # values on an axis, with their labels


def tag(name: str, /, *children: Element | str, css: str = "", **attributes: str | float) -> Element:
    """An element of class `css`. In the name of an attribute, `_` stands for `-`."""
    values = {
        key.replace("_", "-"): printable(value) if isinstance(value, str) else f"{round(value, 1):g}"
        for key, value in attributes.items()
    }
    element = Element(name, {"class": css, **values} if css else values)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element


def short(number: float) -> str:
    """A number as the label of a tick.

    >>> short(950), short(12_500), short(3e9)
    ('950', '12.5k', '3B')
    """
    power = min(4, int(math.log10(max(number, 1))) // 3)
    return f"{number / 1000**power:.4g}{['', 'k', 'M', 'B', 'T'][power]}"


def ticks(low: float, high: float, label: Callable[[float], str], least: float) -> Ticks:
    """Round values, `least` or more apart, from `low` up to the first that reaches `high`."""
    rough = max((high - low) / _MOST_GAPS, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    count = max(1, math.ceil((high - low) / gap - 1e-9))
    return [(low + gap * i, label(low + gap * i)) for i in range(count + 1)]


@dataclass(frozen=True)
class Plot:
    """A step plot: each value is level between two `edges`. The y axis spans the ticks of `y`."""

    edges: Array
    x: Ticks
    x_name: str
    y: Ticks
    dividers: Ticks  # vertical lines, each with its label to the right
    height: int = 240

    def band(self, low: Array, high: Array, css: str, name: str) -> Element:
        outline = f"M{self._stairs(self.edges, high)}L{self._stairs(self.edges[::-1], low[::-1])}Z"
        return tag("path", tag("title", name), css=css, d=outline)

    def line(self, values: Array, css: str, name: str) -> Element:
        return tag("path", tag("title", name), css=f"line {css}", d=f"M{self._stairs(self.edges, values)}")

    def draw(self, title: str, shapes: Iterable[Element]) -> Element:
        right = _WIDTH - _RIGHT
        bottom = self.height - _BOTTOM
        svg = tag("svg", css="plot", viewBox=f"0 0 {_WIDTH} {self.height}", role="img", aria_label=title)
        for value, label in self.y:
            y = self._y(value)
            svg.append(tag("line", css="grid", x1=_LEFT, x2=right, y1=y, y2=y))
            svg.append(tag("text", label, x=_LEFT - 8, y=y + 4, text_anchor="end"))
        for value, label in self.x:
            if self.edges[0] <= value <= self.edges[-1]:
                x = self._x(value)
                svg.append(tag("line", css="grid", x1=x, x2=x, y1=bottom, y2=bottom + 5))
                svg.append(tag("text", label, x=x, y=bottom + 18, text_anchor="middle"))
        svg.append(tag("text", self.x_name, x=(_LEFT + right) / 2, y=bottom + 36, text_anchor="middle"))
        svg.extend(list(shapes))
        xs = [self._x(value) for value, _ in self.dividers]
        for x, end, (_, name) in zip(xs, [*xs[1:], _WIDTH], self.dividers, strict=False):
            svg.append(tag("line", tag("title", name), css="mark", x1=x, x2=x, y1=6, y2=bottom))
            letters = int((end - x - 6) / _LETTER_WIDTH)
            if letters >= min(len(name), 3):
                label = name if len(name) <= letters else name[: letters - 1] + "…"
                # A nested <svg> clips the label if its letters are wider than allowed for.
                text = tag("text", label, tag("title", name), x=4, y=17)
                svg.append(tag("svg", text, x=x, width=end - x, height=_TOP))
        return svg

    def _x(self, value: float) -> float:
        return float(np.interp(value, self.edges[[0, -1]], [_LEFT, _WIDTH - _RIGHT]))

    def _y(self, value: float) -> float:
        return float(np.interp(value, [self.y[0][0], self.y[-1][0]], [self.height - _BOTTOM, _TOP]))

    def _stairs(self, edges: Array, values: Array) -> str:
        """The path data of a step line, without its first command letter."""
        levels = (f"V{self._y(y):.1f}H{self._x(x):.1f}" for x, y in zip(edges[1:], values, strict=True))
        return f"{self._x(edges[0]):.1f} {self._y(values[0]):.1f}{''.join(levels)}"


def spark(edges: Array, values: Array, css: str, title: str) -> Element:
    """A plot the size of a word, without axes, whose top is its largest value."""
    xs = np.interp(edges[1:], edges[[0, -1]], [0, 400]).round().astype(int)
    ys = (40 - np.ceil(40 * values / (values.max() or 1))).astype(int)
    ends = np.append(ys[1:] != ys[:-1], True)
    outline = "".join(f"V{y}H{x}" for x, y in zip(xs[ends].tolist(), ys[ends].tolist(), strict=True))
    shape = tag("path", css=css, d=f"M0 40{outline}V40Z")
    return tag(
        "svg", tag("title", title), shape, css="spark", viewBox="0 0 400 40", preserveAspectRatio="none"
    )


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    items = (tag("li", tag("i", css=css), name) for css, name in entries)
    return tag("ul", *items, css="legend")


def table(name: str, header: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, id=name), css="scrolls", tabindex="0")


_COLOURS = ["#3b75c4", "#ee8a2b", "#3a9e6e", "#d4504c", "#8d6bc4", "#46b5c9", "#d9b834", "#df86b6", "#8f6247"]
NUM_COLOURS = len(_COLOURS)
STYLE = """
:root { color-scheme: light dark; --ink: #1d232b; --faint: #5d6875; --rule: #dde2e8; --paper: #fff }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e4e8ed; --faint: #9aa5b1; --rule: #343c46; --paper: #14181d }
}
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1080px; margin: 32px auto; padding: 0 20px; overflow-wrap: anywhere }
h1 { font-size: 26px; margin: 0 }
h2 { font-size: 18px; margin: 36px 0 0 }
p { color: var(--faint); margin: 4px 0 10px }
dl { display: flex; flex-wrap: wrap; gap: 12px 36px; margin: 20px 0 }
dt { color: var(--faint); font-size: 13px }
dd { margin: 0; font-size: 20px }
section { break-inside: avoid }
.plot { width: 100%; display: block }
text { font-size: 12px; fill: var(--faint) }
path { fill: var(--c) }
.line { fill: none; stroke: var(--c); stroke-width: 1.75 }
.pale { opacity: .3 }
.grid { stroke: var(--rule) }
.mark { stroke: var(--ink); stroke-dasharray: 4 3 }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; list-style: none; padding: 0; margin: 4px 0 14px;
  font-size: 13px }
i { display: inline-block; width: 11px; height: 11px; margin-right: 6px; background: var(--c) }
.spark { width: 240px; height: 18px; display: block; margin-left: auto; border-bottom: 1px solid var(--rule) }
.bar { display: block; height: 12px; min-width: 1px; margin: 0 }
.scrolls { overflow: auto; max-height: 420px; margin: 10px 0 }
@media print { .scrolls { max-height: none; overflow: visible } * { print-color-adjust: exact } }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th { position: sticky; top: 0; background: var(--paper); color: var(--faint); font-weight: 600 }
th, td { padding: 4px 10px; text-align: right; white-space: nowrap; box-shadow: inset 0 -1px var(--rule) }
tr > :first-child, #notes tr > * { text-align: left; white-space: pre-wrap; min-width: 130px }
#epochs tr > :last-child { width: 55% }
.rest { --c: #a3acb7 }
""" + "".join(f".c{number} {{ --c: {colour} }}\n" for number, colour in enumerate(_COLOURS))
