"""Archives. A zip of one file is read as that file. Any other archive is refused, with its kind named."""

import re
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from planfeed.formats.errors import PlanfeedError, brief
from planfeed.formats.readers.base import DataFile

ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # The second begins an empty archive.

_BY_SIGNATURE = {
    rb".{257}ustar(\x0000|  \x00)": "a tar archive",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb"Rar!\x1a\x07": "a RAR archive",
}
_ADDED_BY_MACOS = re.compile(r"__MACOSX/.*|(.*/)?\.DS_Store")
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # `zipfile` expands others without a bound.
_ENCRYPTED = 1  # a bit of an entry's flags


def zip_chunks(file: DataFile, raw: BinaryIO) -> Iterator[bytes]:
    """The content of a zip archive's only file."""
    try:
        with zipfile.ZipFile(raw) as archive, archive.open(_only_entry(file, archive)) as entry:
            yield from iter(lambda: entry.read(file.chunk_bytes), b"")
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise file.damaged(f"it begins as a zip archive, and cannot be read as one ({error})") from error


def refuse_archive(file: DataFile, head: bytes) -> None:
    """Refuse a tar, 7z or RAR file. A tar's headers and padding are valid UTF-8, and would pass for text."""
    for signature, kind in _BY_SIGNATURE.items():
        if re.match(signature, head, re.DOTALL):
            raise PlanfeedError(f"{file.path} is {kind}. Unpack it, and list the files that it holds.")


def _only_entry(file: DataFile, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    entries = [
        entry
        for entry in archive.infolist()
        if not (entry.filename.endswith("/") or _ADDED_BY_MACOS.fullmatch(entry.filename))
    ]
    if len(entries) != 1:
        names = brief([entry.filename for entry in entries], 200)
        raise PlanfeedError(
            f"{file.path} is a zip archive of {len(entries)} files, {names}, and only one of a single file "
            "can be read. Unpack it, and list the files that are data."
        )
    (entry,) = entries
    if entry.flag_bits & _ENCRYPTED:
        raise PlanfeedError(f"{file.path} is a zip archive with a password. Unpack it.")
    if entry.compress_type not in _BOUNDED_METHODS:
        raise PlanfeedError(f"{file.path} is a zip archive whose compression is not Deflate. Unpack it.")
    return entry
