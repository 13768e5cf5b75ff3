"""Text in any encoding, as UTF-8. Only UTF-16 and UTF-32 are recognised without the `encoding` option."""

import codecs
import io
import re
from collections.abc import Iterator

from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.readers.base import DataFile

_BY_MARK = {rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32", rb"\xff\xfe|\xfe\xff": "utf-16"}
_UTF8_MARK = {codecs.BOM_UTF8: "utf-8"}
_HIGH = rb"[\0\x03-\x06]"  # the high byte of a Latin, Greek, Cyrillic, Hebrew or Arabic letter
_BY_FIRST_LETTERS = {
    rb"[^\0]%b\0\0" % _HIGH: "utf-32-le",
    rb"\0\0%b[^\0]" % _HIGH: "utf-32-be",
    rb"([^\0]%b){2}" % _HIGH: "utf-16-le",
    rb"(%b[^\0]){2}" % _HIGH: "utf-16-be",
}
# Python counts these as text encodings, but they spell its literals and host names, or nothing at all.
_NOT_FOR_FILES = {"unicode-escape", "raw-unicode-escape", "idna", "punycode", "undefined"}


def check_encoding(name: str) -> None:
    """Raise ValueError unless Python has a character set of this name. Codecs such as `zlib` are none."""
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
    """The chunks of a file that begins with `head`. UTF-8 is not checked here, but record by record."""
    encoding = _given_encoding(file, head) or _wide_encoding(head) or "utf-8"
    return chunks if encoding.startswith("utf-8") else _transcoded(file, chunks, encoding)


def _given_encoding(file: DataFile, head: bytes) -> str | None:
    if not file.options.encoding:
        return None
    encoding = codecs.lookup(file.options.encoding).name
    marked = _first_match(_BY_MARK | _UTF8_MARK, head)
    if marked and not encoding.startswith(marked):
        raise PlanfeedError(
            f"{file.path} begins with the byte-order mark of {marked}, and `encoding` is "
            f"{file.options.encoding}. Leave `encoding` out for this file."
        )
    return encoding


def _wide_encoding(head: bytes) -> str | None:
    # UTF-8 may start in control characters that pass for wide letters, but a wide line end has a zero.
    is_narrow = b"\n" in head and b"\0" not in head
    return _first_match(_BY_MARK if is_narrow else _BY_MARK | _BY_FIRST_LETTERS, head)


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
    """The byte at fault, among its neighbours."""
    around = error.object[max(error.start - 12, 0) : error.end + 12]
    return f"byte {error.object[error.start]:#04x} in {around!r}"
