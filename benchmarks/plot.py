"""A bar chart as a small SVG, on a white ground so that it reads on a dark page too."""

from html import escape

_WIDTH, _LABELS, _LONGEST_BAR, _LINE = 640, 150, 420, 26
_OURS, _THEIRS = "#1f6feb", "#afb8c1"


def figure(value):
    """A whole number, or one with a decimal where rounding would hide much."""
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}"


def _text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def bar_chart(title, groups, *, ours):
    """`groups` maps each heading to its bars' names and values. All share one scale, from zero."""
    scale = _LONGEST_BAR / max(value for bars in groups.values() for value in bars.values())
    y, shapes = _LINE, [_text(14, _LINE, title, 'font-size="15" font-weight="bold"')]
    for heading, bars in groups.items():
        y += _LINE + 6
        shapes.append(_text(_LABELS, y, heading, 'fill="#57606a"'))
        for name, value in bars.items():
            y, length, color = y + _LINE, value * scale, _OURS if name == ours else _THEIRS
            shapes += [
                _text(_LABELS - 8, y, name, 'text-anchor="end"'),
                f'<rect x="{_LABELS}" y="{y - 15}" width="{length:.1f}" height="20" fill="{color}"/>',
                _text(_LABELS + length + 6, y, figure(value)),
            ]
    size = f'width="{_WIDTH}" height="{y + 20}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f"<title>{escape(title)}</title>",
        f'<rect {size} fill="white"/>',
        *shapes,
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
