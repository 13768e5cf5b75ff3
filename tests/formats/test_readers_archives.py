"""A zip of one file and LZ4 frames read like the plain file. Other archives are refused by name."""

import io
import tarfile
import zipfile

import pyarrow as pa
import pytest
from support import data_files as write
from support import records_of
from support.data_files import texts_of

from planfeed.formats import PlanfeedError

TEXTS = ["one", "café"]
CLEAN = {
    "a.jsonl": '{"text": "one"}\n{"text": "café"}\n',
    "a.json": '[{"text": "one"}, {"text": "café"}]',
    "a.csv": "text\none\ncafé\n",
}


def read(files, **keys):
    return texts_of(records_of({"files": files, **keys}, tokenizer="bytes"))


def zipped(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def lz4(data):
    return pa.compress(data, "lz4", asbytes=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLEAN)
def test_a_zip_of_one_file_and_lz4_frames_read_like_the_file(name):
    data = CLEAN[name].encode()
    from_a_mac = {"data/": "", f"data/{name}": data, f"__MACOSX/data/._{name}": "\0", "data/.DS_Store": "\0"}
    assert read(write.save(f"{name}.zip", zipped(from_a_mac))) == TEXTS
    assert read(write.save(f"stored-{name}.ZIP", zipped({name: data}, zipfile.ZIP_STORED))) == TEXTS
    assert read(write.save(f"{name}.lz4", lz4(data[:9]) + lz4(data[9:]))) == TEXTS


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["zip", "lz4"])
def test_every_cut_is_refused(suffix):
    data = CLEAN["a.jsonl"].encode()
    whole = zipped({"a": data}) if suffix == "zip" else lz4(data)
    for size in range(4, len(whole)):
        with pytest.raises(PlanfeedError, match="damaged or cut short"):
            read(write.save(f"{size}.jsonl.{suffix}", whole[:size]), on_error="skip")


def test_a_changed_byte_in_a_zip_is_refused():
    changed = zipped({"a": CLEAN["a.jsonl"]}, zipfile.ZIP_STORED).replace(b"one", b"two")
    with pytest.raises(PlanfeedError, match="damaged.*CRC"):
        read(write.save("a.jsonl.zip", changed))


def with_password(archive):
    flags = archive.index(b"PK\x01\x02") + 8
    return archive[:flags] + b"\1" + archive[flags + 1 :]


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (zipped({"a.jsonl": "", "b.jsonl": ""}), "of 2 files.*b.jsonl"),
        (zipped({}), "of 0 files"),
        (zipped({"a.jsonl": "{}"}, zipfile.ZIP_BZIP2), "whose compression is not Deflate"),
        (with_password(zipped({"a.jsonl": "{}"})), "with a password"),
    ],
    ids=["two", "none", "bzip2", "password"],
)
def test_any_other_zip_is_refused_with_the_cause(archive, cause):
    with pytest.raises(PlanfeedError, match=f"a.jsonl.zip is a zip archive {cause}.*Unpack it"):
        read(write.save("a.jsonl.zip", archive), on_error="skip")


@pytest.mark.parametrize("told", ["text", "jsonl", "json", "csv"])
@pytest.mark.parametrize(("mode", "dialect"), [("w", tarfile.GNU_FORMAT), ("w:gz", tarfile.PAX_FORMAT)])
def test_a_tar_is_not_read_as_text(told, mode, dialect):
    with tarfile.open("a.tar", mode, format=dialect) as archive:
        archive.add(write.save("a.jsonl", CLEAN["a.jsonl"]))
    with pytest.raises(PlanfeedError, match="a.tar is a tar archive. Unpack it"):
        read("a.tar", format=told, on_error="skip")
