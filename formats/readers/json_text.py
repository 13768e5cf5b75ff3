"""Takes one column of text from JSON Lines straight into an Arrow array, without the GIL.

It checks all of each line, but explains nothing: at anything unusual it gives up, and jsonl.py decodes those
lines one by one. No scan passes the end of a line, since nothing here accepts its LF.
"""

import numpy as np
import pyarrow as pa

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.intrinsics import array_at, int64, lowest_bit
from planfeed.formats.common.jit import helper, lean_kernel
from planfeed.formats.readers.text_stream import Lines

_GIVE_UP = -1
_DEEPEST = 62  # levels of nesting, which are kept as the bits of one integer

_TAB, _LF, _CR, _SPACE, _QUOTE, _BACKSLASH, _COLON, _COMMA = b'\t\n\r "\\:,'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST, _CLOSE_LIST = b"{}[]"
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _E, _CAPITAL_E, _U = b"+-.09eEu"
_WORDS = np.frombuffer(b"true\0false\0null\0", np.uint8)
_UNESCAPED = np.zeros(256, np.uint8)  # by the byte after a backslash
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -1, np.int8)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
# Words that have the same byte eight times.
_ONES, _SPACES, _QUOTES, _BACKSLASHES, _HIGH_BITS = np.frombuffer(
    bytes(byte for byte in (1, _SPACE, _QUOTE, _BACKSLASH, 0x80) for _ in range(8)), np.uint64
)


def text_at(lines: Lines, key: str) -> "pa.Array | None":
    """The value of `key` in each line. None unless each is a valid JSON object with one string there."""
    text = np.empty(lines.ends[-1] + 1 - lines.starts[0], np.uint8)
    offsets = np.zeros(len(lines) + 1, np.int64)
    key_bytes = np.frombuffer(key.encode(errors="surrogatepass"), np.uint8)
    if not _parse_lines(np.frombuffer(lines.data, np.uint8), lines.starts, key_bytes, text, offsets):
        return None
    whole = pa.py_buffer(np.array([lines.starts[0], lines.ends[-1]]))
    try:
        pa.LargeStringArray.from_buffers(1, whole, pa.py_buffer(lines.data)).validate(full=True)
    except pa.ArrowInvalid:  # They are not UTF-8.
        return None
    return pa.LargeStringArray.from_buffers(len(lines), pa.py_buffer(offsets), pa.py_buffer(text))


@lean_kernel
def _parse_lines(data: Array, starts: Array, key: Array, text: Array, offsets: Array) -> bool:
    for line in range(len(starts)):
        offsets[line + 1] = _parse_line(data, starts[line], key, text, offsets[line])
        if offsets[line + 1] == _GIVE_UP:
            return False
    return True


@helper
def _parse_line(data: Array, at: int, key: Array, text: Array, size: int) -> int:
    """Append the line's value of `key` to the `size` bytes of `text`, and return the new size.

    Every string is decoded to the end of `text`, where all but the wanted one are then overwritten.
    """
    depth = 0
    are_objects = 0  # a bit for each open object or list, with the innermost lowest
    is_found = False
    while True:  # once for each value
        at = _after_spaces(data, at)
        is_wanted = False
        if are_objects & 1:
            at, end = _decode_string(data, at, text, size)
            if at == _GIVE_UP:
                return _GIVE_UP
            at = _after_spaces(data, at)
            is_wanted = depth == 1 and _holds(text, size, end, key)
            if data[at] != _COLON or (is_wanted and is_found):
                return _GIVE_UP
            at = _after_spaces(data, at + 1)

        if is_wanted:
            at, size = _decode_string(data, at, text, size)
            is_found = True
        elif data[at] == _QUOTE:
            at, _ = _decode_string(data, at, text, size)
        elif data[at] != _OPEN_OBJECT and data[at] != _OPEN_LIST:
            at = _after_number(data, at) if data[at] <= _NINE else _after_word(data, at)
        else:
            depth += 1
            are_objects = 2 * are_objects + (data[at] == _OPEN_OBJECT)
            at = _after_spaces(data, at + 1)
            if depth == _DEEPEST:
                return _GIVE_UP
            if data[at] != _CLOSE_OBJECT and data[at] != _CLOSE_LIST:
                continue
        if at == _GIVE_UP:
            return _GIVE_UP

        at = _after_spaces(data, at)
        while depth and data[at] == (_CLOSE_OBJECT if are_objects & 1 else _CLOSE_LIST):
            depth -= 1
            are_objects >>= 1
            at = _after_spaces(data, at + 1)
        if not depth:
            return size if is_found and data[at] == _LF else _GIVE_UP
        if data[at] != _COMMA:
            return _GIVE_UP
        at += 1


@helper
def _decode_string(data: Array, at: int, text: Array, size: int) -> tuple[int, int]:
    """Write the string that starts at `at` to `text[size:]`. Returns where each of the two ends."""
    if data[at] != _QUOTE:
        return _GIVE_UP, size
    at += 1
    while True:
        # Copy eight bytes at a time, up to a quote, a backslash or a control character.
        while at + 8 <= len(data) and size + 8 <= len(text):
            word = array_at(int64(data.ctypes.data) + at, 1, np.uint64)[0]
            array_at(int64(text.ctypes.data) + size, 1, np.uint64)[0] = word
            stops = ((word ^ _QUOTES) - _ONES) | ((word ^ _BACKSLASHES) - _ONES) | (word - _SPACES)
            stops &= ~word & _HIGH_BITS
            if stops:
                plain = lowest_bit(stops) >> 3
                at += plain
                size += plain
                break
            at += 8
            size += 8

        if data[at] == _QUOTE:
            return at + 1, size
        if data[at] < _SPACE:
            return _GIVE_UP, size
        if data[at] != _BACKSLASH:
            text[size] = data[at]
            at += 1
            size += 1
        elif _UNESCAPED[data[at + 1]]:
            text[size] = _UNESCAPED[data[at + 1]]
            at += 2
            size += 1
        else:
            code = _escaped_character(data, at)
            if code == _GIVE_UP:
                return _GIVE_UP, size
            at += 12 if code > 0xFFFF else 6
            size = _put_utf8(code, text, size)


@helper
def _escaped_character(data: Array, at: int) -> int:
    r"""The code point of a `\uXXXX`, or of two that are a surrogate pair."""
    first = _code_unit(data, at)
    if not 0xD800 <= first < 0xE000:
        return first
    second = _code_unit(data, at + 6)
    if first >= 0xDC00 or not 0xDC00 <= second < 0xE000:
        return _GIVE_UP
    return 0x10000 + ((first - 0xD800) << 10) + (second - 0xDC00)


@helper
def _code_unit(data: Array, at: int) -> int:
    if data[at] != _BACKSLASH or data[at + 1] != _U:
        return _GIVE_UP
    unit = 0
    for digit in range(at + 2, at + 6):
        if _HEX[data[digit]] < 0:
            return _GIVE_UP
        unit = 16 * unit + int64(_HEX[data[digit]])
    return unit


@helper
def _put_utf8(code: int, text: Array, size: int) -> int:
    more = (code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF)  # bytes after the first
    text[size] = ((0xFF80 >> more) | (code >> 6 * more)) & 0xFF if more else code
    for later in range(1, more + 1):
        text[size + later] = 0x80 | ((code >> 6 * (more - later)) & 0x3F)
    return size + more + 1


@helper
def _after_number(data: Array, at: int) -> int:
    at += data[at] == _MINUS
    at = at + 1 if data[at] == _ZERO else _after_digits(data, at)
    if at != _GIVE_UP and data[at] == _POINT:
        at = _after_digits(data, at + 1)
    if at != _GIVE_UP and (data[at] == _E or data[at] == _CAPITAL_E):
        at = _after_digits(data, at + 1 + (data[at + 1] == _PLUS or data[at + 1] == _MINUS))
    return at


@helper
def _after_digits(data: Array, start: int) -> int:
    at = start
    while _ZERO <= data[at] <= _NINE:
        at += 1
    return at if at > start else _GIVE_UP


@helper
def _after_word(data: Array, at: int) -> int:
    """The end of a `true`, `false` or `null`."""
    for start in (0, 5, 11):
        length = 0
        while _WORDS[start + length] and data[at + length] == _WORDS[start + length]:
            length += 1
        if not _WORDS[start + length]:
            return at + length
    return _GIVE_UP


@helper
def _after_spaces(data: Array, at: int) -> int:
    while data[at] == _SPACE or data[at] == _TAB or data[at] == _CR:
        at += 1
    return at


@helper
def _holds(text: Array, start: int, end: int, key: Array) -> bool:
    same = 0
    while same < min(len(key), end - start) and text[start + same] == key[same]:
        same += 1
    return same == len(key) == end - start
