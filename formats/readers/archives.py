"""Archives. A zip of one file is read as that file, and the others are refused by name."""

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
_ENCRYPTED = 1  # a bit of a member's flags


def zip_chunks(file: DataFile, raw: BinaryIO) -> Iterator[bytes]:
    """The content of a zip archive's only file."""
    try:
        with zipfile.ZipFile(raw) as archive, archive.open(_only_member(file, archive)) as member:
            yield from iter(lambda: member.read(file.chunk_bytes), b"")
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise file.damaged(f"it begins as a zip archive, and cannot be read as one ({error})") from error


def refuse_archive(file: DataFile, head: bytes) -> None:
    """A tar's headers and padding are valid UTF-8, and would pass for text."""
    for signature, kind in _BY_SIGNATURE.items():
        if re.match(signature, head, re.DOTALL):
            raise PlanfeedError(f"{file.path} is {kind}. Unpack it, and list the files that it holds.")


def _only_member(file: DataFile, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [
        member
        for member in archive.infolist()
        if not (member.filename.endswith("/") or _ADDED_BY_MACOS.fullmatch(member.filename))
    ]
    if len(members) != 1:
        names = brief([member.filename for member in members], 200)
        raise PlanfeedError(
            f"{file.path} is a zip archive of {len(members)} files, {names}, and only one of a single file "
            "can be read. Unpack it, and list the files that are data."
        )
    (member,) = members
    if member.flag_bits & _ENCRYPTED:
        raise PlanfeedError(f"{file.path} is a zip archive with a password. Unpack it.")
    if member.compress_type not in _BOUNDED_METHODS:
        raise PlanfeedError(f"{file.path} is a zip archive whose compression is not Deflate. Unpack it.")
    return member
