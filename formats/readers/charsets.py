"""Text in any encoding, as UTF-8. Only UTF-16 and UTF-32 are recognised without the `encoding` option."""

import codecs
import io
import re
from collections.abc import Iterator

from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.readers.base import DataFile

_BY_BOM = {rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32", rb"\xff\xfe|\xfe\xff": "utf-16"}
_UTF8_BOM = {codecs.BOM_UTF8: "utf-8"}
_HIGH = rb"[\0\x03-\x06]"  # the high byte of a Latin, Greek, Cyrillic, Hebrew or Arabic letter
_BY_FIRST_LETTERS = {
    rb"[^\0]%b\0\0" % _HIGH: "utf-32-le",
    rb"\0\0%b[^\0]" % _HIGH: "utf-32-be",
    rb"([^\0]%b){2}" % _HIGH: "utf-16-le",
    rb"(%b[^\0]){2}" % _HIGH: "utf-16-be",
}
# Python counts these as text encodings, but they are for its string literals and for host names.
_NOT_FOR_FILES = {"unicode-escape", "raw-unicode-escape", "idna", "punycode", "undefined"}


def check_encoding(name: str) -> None:
    """Raise ValueError unless Python has a character set of this name. A codec such as `zlib` is not one."""
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # It takes only codecs from bytes to text.
        is_charset = codecs.lookup(name).name not in _NOT_FOR_FILES
    except (LookupError, ValueError):
        is_charset = False
    if not is_charset:
        raise ValueError(
            f"`encoding` is {brief(name)}, which is no character set that Python knows. Give one such as "
            "cp1252, latin-1, gb18030 or shift_jis."
        )


def in_utf8(file: DataFile, head: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Convert a file's chunks to UTF-8. `head` is its first bytes, which may show the encoding.

    A file that is already UTF-8 is not checked here, but record by record.
    """
    encoding = _given_encoding(file, head) or _wide_encoding(head) or "utf-8"
    return chunks if encoding.startswith("utf-8") else _transcoded(file, chunks, encoding)


def _given_encoding(file: DataFile, head: bytes) -> str | None:
    """The `encoding` option, if it is set. It must agree with the file's byte-order mark."""
    if not file.options.encoding:
        return None
    encoding = codecs.lookup(file.options.encoding).name
    marked = _first_match(_BY_BOM | _UTF8_BOM, head)
    if encoding in (f"{marked}-le", f"{marked}-be"):  # UTF-32's little-endian mark starts as UTF-16's does.
        marked = f"{marked}-le" if head.startswith(codecs.BOM_UTF16_LE) else f"{marked}-be"
    if marked and not encoding.startswith(marked):
        raise PlanfeedError(
            f"{file.path} begins with the byte-order mark of {marked}, and `encoding` is "
            f"{file.options.encoding}. Leave `encoding` out for this file."
        )
    return encoding


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if a byte-order mark or the first letters show it."""
    # UTF-8 that starts with control characters can look like wide letters. But a wide LF has a zero byte.
    is_narrow = b"\n" in head and b"\0" not in head
    return _first_match(_BY_BOM if is_narrow else _BY_BOM | _BY_FIRST_LETTERS, head)


def _first_match(signs: dict[bytes, str], head: bytes) -> str | None:
    return next((name for sign, name in signs.items() if re.match(sign, head)), None)


def _transcoded(file: DataFile, chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        yield from (text.encode() for text in codecs.iterdecode(chunks, encoding))
    except UnicodeError as error:
        problem = undecodable(error) if isinstance(error, UnicodeDecodeError) else error
        raise PlanfeedError(
            f"{file.path} is not valid {encoding}: {problem}. Set `encoding` to the one that it has, or "
            "save it as UTF-8."
        ) from error


def undecodable(error: UnicodeDecodeError) -> str:
    """For a message: the byte that cannot be decoded, and the bytes around it."""
    around = error.object[max(error.start - 12, 0) : error.end + 12]
    return f"byte {error.object[error.start]:#04x} in {around!r}"
