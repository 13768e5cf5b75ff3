"""Files as people and their programs save them give the clean file's result, or say what is wrong."""

import bz2
import gzip
import lzma
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import zstandard
from support import data_files as write
from support import records_of
from support.data_files import texts_of

from planfeed.formats import PlanfeedError

TEXTS = ["one, two", "café 日本", "three"]
CLEAN = {
    "a.jsonl": '{"text": "one, two"}\n{"text": "café 日本"}\n{"text": "three"}\n',
    "a.json": '[\n{"text": "one, two"},\n{"text": "café 日本"},\n{"text": "three"}\n]\n',
    "a.csv": 'text,id\n"one, two",1\ncafé 日本,2\nthree,3\n',
    "a.tsv": "id\ttext\n1\tone, two\n2\tcafé 日本\n3\tthree\n",
    "a.txt": "one, two\ncafé 日本\nthree\n",
}


def in_pieces(compress):
    return lambda text: b"".join(compress(text.encode()[at : at + 7]) for at in range(0, 200, 7))


WAYS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n\n"),
    "no final newline": str.rstrip,
    "gzip members": in_pieces(gzip.compress),
    "zstd frames": in_pieces(zstandard.compress),
    "bzip2 members": in_pieces(bz2.compress),
    "padded xz members": in_pieces(lambda data: lzma.compress(data) + bytes(8)),
    "compressed UTF-16": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
}


def read(files, **keys):
    if str(files).lower().endswith(".txt"):
        keys["records"] = "line"
    return texts_of(records_of({"files": files, **keys}, tokenizer="bytes"))


@pytest.mark.slow
@pytest.mark.parametrize("name", CLEAN)
def test_every_way_of_saving_a_text_file_gives_the_same_records(name):
    for number, (way, change) in enumerate(WAYS.items()):
        assert read(write.save(f"{number}{name}", change(CLEAN[name]))) == TEXTS, way


@pytest.mark.parametrize("name", CLEAN)
def test_a_name_may_be_in_upper_case_and_have_spaces_accents_and_brackets(name):
    assert read(write.save(f"mes données [1]/Été 2.{name.upper()}", CLEAN[name])) == TEXTS


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        "id;text\n1;one, two\n2;café 日本\n3;three\n",
        "sep=;\ntext;a,b\none, two;1\ncafé 日本;2\nthree;3\n",
        'ID, Text\n1, "one, two"\n2, café 日本\n3, three\n',
        "sep=;\nid; text\n1; one, two\n2; café 日本\n3; three\n",
        "id|text\n1|one, two\n2|café 日本\n3|three\n",
        ',text\n0,"one, two"\n1,café 日本\n2,three\n',
        'id, text ,,\n1,"one, two",,\n,,,\n2,café 日本,,,\n3,three,,\n,,,\n',
        '"a;b","text"\n"1","one, two"\n"2","café 日本"\n"3","three"\n',
    ],
)
def test_a_spreadsheet_s_csv_is_read(content):
    assert read(write.save("a.csv", content)) == TEXTS


def test_a_space_inside_a_quoted_name_does_not_take_the_spaces_off_the_cells():
    write.save("a.csv", '"code, indented"\n    return\n')
    assert read("a.csv", text="code, indented") == ["    return"]


def test_columns_without_a_name_are_not_one_name_twice():
    write.save("keep.py", "def text(record):\n    return {'text': record['body']}\n")
    assert read(write.save("a.csv", "body,,\none,,\n"), preprocess="keep.py:text") == ["one"]


@pytest.mark.parametrize("header", ["text,id", "\ufefftext,id", '\ufeff"text","id"'])
def test_the_second_header_of_joined_files_is_not_trained_on(header):
    write.save("a.csv", CLEAN["a.csv"].replace("text,id", header) * 2)
    with pytest.raises(PlanfeedError, match="line 5 .*repeats the header"):
        read("a.csv")
    assert read("a.csv", on_error="skip") == TEXTS * 2


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_without_a_mark_is_not_taken_for_utf8(encoding):
    for number, text in enumerate(["one", "один", "я и", "ενα"]):
        assert read(write.save(f"{number}.txt", f"{text}\n".encode(encoding))) == [text]


def test_control_characters_do_not_make_utf8_pass_for_wide_text():
    assert read(write.save("a.csv", "a\3b\3text\n1\x032\3one\n"), delimiter="\3") == ["one"]
    assert read(write.save("a.txt", "\x034\x03,red\n")) == ["\x034\x03,red"]


@pytest.mark.parametrize("title", ["Export of May\n\n", "Export of May,\n,\n"])
def test_a_title_above_the_header_is_named_as_a_cause(title):
    write.save("a.csv", title + CLEAN["a.csv"])
    for keys in {}, {"text": "text"}:
        with pytest.raises(
            PlanfeedError, match="Export of May.*a title stands above the header.*`header_line`"
        ):
            read("a.csv", **keys)
    assert read("a.csv", header_line=3) == TEXTS


def test_a_header_that_two_delimiters_could_split_is_refused():
    write.save("a.csv", "a|b;text\n1;one\n")
    with pytest.raises(PlanfeedError, match="could be split at ';' or '.'. Set `delimiter`"):
        read("a.csv")
    assert read("a.csv", delimiter=";") == ["one"]


def test_a_json_array_under_the_name_of_json_lines_is_named_as_a_cause():
    write.save("a.jsonl", CLEAN["a.json"])
    with pytest.raises(PlanfeedError, match="line 1 .*needs `format: json`"):
        read("a.jsonl")
    assert read("a.jsonl", format="json") == TEXTS


@pytest.mark.parametrize("files", ["data", "data/*", "data/**", "data/**/*.jsonl"])
def test_markers_hidden_files_and_descriptions_in_a_folder_are_not_data(files):
    write.save("data/b/part.jsonl", CLEAN["a.jsonl"])
    others = [
        "_SUCCESS",
        ".DS_Store",
        "b/.part.jsonl.crc",
        "b/._part.jsonl",
        "_temporary/0/part.jsonl",
        "README.md",
    ]
    for name in [*others, "b/part.jsonl.metadata.json", "LICENSE.txt", "b/Thumbs.db"]:
        write.save(f"data/{name}", '{"text": "not data"}')
    write.save("data/meta/combined_counts.csv", "dataset/filename,documents,tokens\n/b/part.jsonl,99,1\n")
    assert read(files) == TEXTS


@pytest.mark.parametrize(
    ("name", "message"), [("notes.txt", "several formats.*notes.txt"), ("plot.png", "format of .*plot.png")]
)
def test_a_stray_file_in_a_folder_is_neither_trained_on_nor_passed_over(name, message):
    write.save("data/a.jsonl", CLEAN["a.jsonl"])
    write.save(f"data/{name}", "remember the milk")
    with pytest.raises(PlanfeedError, match=message):
        read("data")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.jsonl", ""),
        ("b.jsonl.gz", "\n"),
        ("b.json", "[ ]"),
        ("b.csv", ""),
        ("b.csv", "text\n"),
        ("b.zstf", ""),
    ],
)
def test_an_empty_file_has_no_records(name, content):
    assert read([write.save(name, content), write.save("a.jsonl", CLEAN["a.jsonl"])]) == TEXTS


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl.gz", "a.txt.zst", "a.npy"])
def test_a_file_of_no_bytes_is_refused_where_that_means_a_failed_copy(name):
    Path(name).touch()
    with pytest.raises(PlanfeedError, match=f"{name}.*is empty"):
        read(name)


def test_a_git_lfs_pointer_is_not_read_as_data():
    write.save("a.bin", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    with pytest.raises(PlanfeedError, match="a.bin is a Git LFS pointer"):
        read("a.bin", dtype="uint8")


def test_an_archive_is_not_read_as_bare_tokens():
    with zipfile.ZipFile("a.bin", "w") as archive:  # as torch.save writes one
        archive.writestr("data/0", bytes(8))
    with pytest.raises(PlanfeedError, match="a.bin is a zip archive"):
        read("a.bin", dtype="uint8")


@pytest.mark.parametrize("more", [0, 100])
def test_tokens_may_spell_the_start_of_an_archive(more):
    tokens = [0x4B50, 0x0403, *range(more)]
    np.array(tokens, "<u2").tofile("a.bin")
    assert records_of("a.bin", dtype="uint16") == [tokens]


def test_a_pipe_is_refused_and_not_waited_for():
    os.mkfifo("a.jsonl")
    with pytest.raises(PlanfeedError, match="a.jsonl is not a regular file"):
        read("a.jsonl")


def test_a_file_that_is_listed_twice_is_refused():
    write.save("a.jsonl", CLEAN["a.jsonl"])
    with pytest.raises(PlanfeedError, match="a.jsonl is listed twice"):
        read(["a.jsonl", "*.jsonl"])


@pytest.mark.parametrize("told", ["jsonl", "jsonl.gz", "ndjson"])
def test_format_names_a_format_whatever_the_file_is_called(told):
    assert read(write.save("part-00000", gzip.compress(CLEAN["a.jsonl"].encode())), format=told) == TEXTS
