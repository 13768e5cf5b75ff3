"""Wording that messages, terminals and the report share."""


def printable(text: str) -> str:
    """Text with escapes in place of the characters that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    """A count with its noun, in the singular or the plural.

    >>> counted(1, "row"), counted(1000, "row")
    ('1 row', '1,000 rows')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    """A number of bytes, in the largest unit that fits.

    >>> size(3 * 2**19)
    '1.5 MiB'
    """
    power = min(4, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count:.0f} bytes"
