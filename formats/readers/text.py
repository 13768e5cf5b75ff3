"""Plain text, in the column `text`. A record is the file, a paragraph or a line. CRLF is read as LF."""

from collections.abc import Iterator

from planfeed.formats.readers.base import DataFile
from planfeed.formats.readers.record_codec import Codec, RawRecord, as_text, codec_format
from planfeed.formats.readers.text_stream import numbered_lines, read_whole, utf8_chunks


def _whole(file: DataFile) -> Iterator[RawRecord]:
    text = read_whole(file, "the file, which is one record unless `records` says otherwise,")
    if text:
        yield text.replace(b"\r\n", b"\n"), len(text), 1


def _lines(file: DataFile) -> Iterator[RawRecord]:
    for number, line in numbered_lines(file, utf8_chunks(file)):
        if line.strip():
            yield line.removesuffix(b"\r"), len(line), number


def _paragraphs(file: DataFile) -> Iterator[RawRecord]:
    text = bytearray()
    first_line = last_line = 0  # of the paragraph in `text`
    for line, _, number in _lines(file):
        assert number
        if text and number > last_line + 1:  # `_lines` skipped a blank line.
            yield text, len(text), first_line
            text = bytearray()
        if text:
            text += b"\n"
        else:
            first_line = number
        text += line
        last_line = number
        if len(text) > file.max_record_bytes:
            raise file.too_large(f"the paragraph at line {first_line}", "max_record_bytes")
        file.hold("a paragraph", len(text))
    if text:
        yield text, len(text), first_line


_SPLITS = {"file": _whole, "paragraph": _paragraphs, "line": _lines}
_CODEC = Codec(lambda record: {"text": record}, lambda value, _: as_text(value))

FORMAT = codec_format(
    lambda file: (_SPLITS[file.options.records or "file"](file), _CODEC),
    columns=lambda _: ["text"],
    suffixes=(".txt", ".text"),
    options=("records", "encoding"),
)
