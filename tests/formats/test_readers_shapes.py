"""Records in other encodings and shapes read like the usual ones, or the message names the cause."""

import csv
import json

import pyarrow as pa
import pytest
from support import data_files as write
from support import records_of
from support.chats import chat, write_tokenizer
from support.commands import call
from support.data_files import notes_of, texts_of

from planfeed.formats import PlanfeedError
from planfeed.planner.ingest.versions import SECOND_TRY

CHATS = [chat("what", "42"), chat("weather", "fine", "in Paris", "fine")]
JOINED_ROWS = "quoted_cells_that_hold_whole_rows"


def read(files, **keys):
    return texts_of(records_of({"files": files, **keys}, tokenizer="bytes"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "café €5"), ("Shift_JIS", "表ソ"), ("gb18030", "中文"), ("utf-16-be", "日本"), ("UTF8", "é")],
)
def test_encoding_names_the_character_set_of_any_text_format(encoding, text):
    """The second byte of each of these Shift JIS characters is a backslash."""
    record = json.dumps({"text": text}, ensure_ascii=False)
    files = {"a.jsonl": record, "a.json": f"[{record}]", "a.csv": f"text\n{text}", "a.txt": text}
    names = [write.save(name, content.encode(encoding)) for name, content in files.items()]
    names.append(write.save("a.tsv.gz", f"id\ttext\n1\t{text}".encode(encoding)))
    assert read(names, encoding=encoding) == [text] * 5


def test_a_character_may_span_two_blocks():
    text = "a" + "日本" * 300_000
    source = {"files": write.save("a.txt", text.encode("shift_jis")), "encoding": "shift_jis"}
    assert texts_of(records_of(source, tokenizer="bytes", seq_len=2**21, global_batch_size=1)) == [text]


def test_each_encoding_makes_its_own_shard_and_none_is_guessed():
    write.save("a.txt", b"caf\xe9")
    with pytest.raises(PlanfeedError, match="not UTF-8 .byte 0xe9.*set `encoding`"):
        read("a.txt")
    assert read("a.txt", encoding="latin-1") == ["café"]
    assert read("a.txt", encoding="cp1251") == ["cafй"]
    with pytest.raises(PlanfeedError, match="a.txt is not valid ascii: byte 0xe9 in .*caf"):
        read("a.txt", encoding="ascii", on_error="skip")


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize(("saved", "other"), [("le", "be"), ("be", "le")])
def test_a_byte_order_mark_of_the_other_order_is_refused(bits, saved, other):
    write.save("a.txt", "\ufeffplain".encode(f"utf-{bits}-{saved}"))
    assert read("a.txt", encoding=f"utf-{bits}-{saved}") == ["plain"]
    with pytest.raises(PlanfeedError, match=f"byte-order mark of utf-{bits}-{saved}"):
        read("a.txt", encoding=f"utf-{bits}-{other}")


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_that_contradicts_the_encoding_is_refused(saved):
    write.save("a.txt", "café".encode(saved))
    assert read("a.txt", encoding=saved) == ["café"]
    with pytest.raises(PlanfeedError, match="byte-order mark of utf-.*`encoding` is latin-1"):
        read("a.txt", encoding="latin-1")


@pytest.mark.parametrize(
    "name", ["zlib", "bz2", "base64", "hex", "rot13", "unicode_escape", "idna", "locale", "os.path", "lat"]
)
def test_encoding_takes_only_character_sets(name):
    with pytest.raises(PlanfeedError, match=f"`encoding` is '{name}', which is no character set"):
        read(write.save("a.txt", "a"), encoding=name)


@pytest.mark.slow
@pytest.mark.parametrize("make", [write.parquet, write.arrow])
@pytest.mark.parametrize("kind", ["binary", "large_binary", "dictionary"])
def test_a_binary_column_is_text_where_text_is_wanted(make, kind):
    column = pa.array([b"one", b"caf\xe9", "café".encode()], "binary" if kind == "dictionary" else kind)
    table = pa.table({"text": column.dictionary_encode() if kind == "dictionary" else column})
    name = make(f"a.{make.__name__}", table)
    with pytest.raises(PlanfeedError, match="record 1.*not UTF-8 .byte 0xe9"):
        read(name)
    assert read(name, on_error="skip") == ["one", "café"]
    assert read(name, prompt="{text}=", response="text", on_error="skip") == ["one=one", "café=café"]


def test_a_store_that_found_no_good_record_in_a_file_does_not_keep_it_from_being_read(monkeypatch):
    binary = write.parquet("a.parquet", [{"text": b"one"}])
    packed = write.save("a.data", pa.compress(b'{"text": "two"}', "lz4", asbytes=True))
    plain = write.jsonl("b.jsonl", [{"text": "three"}])
    with monkeypatch.context() as earlier:  # as the first release read them
        earlier.setattr("planfeed.formats.readers.columnar.arrow_columns._AS_TEXT", [])
        earlier.setattr("planfeed.formats.readers.compression._LZ4_MAGIC", b"unknown")
        earlier.delitem(SECOND_TRY, "second_try")
        assert read([binary, plain], on_error="skip") == ["three"]
        assert read([packed, plain], format="jsonl", on_error="skip") == ["three"]
    assert read([binary, plain]) == ["one", "three"]
    assert read([packed, plain], format="jsonl") == ["two", "three"]


def test_preprocess_gets_a_binary_column_as_bytes():
    write.save("mine.py", "def text(record):\n    return {'text': record['text'].hex()}\n")
    assert read(write.parquet("a.parquet", [{"text": b"one"}]), preprocess="mine.py:text") == ["6f6e65"]


@pytest.mark.slow
def test_conversations_in_other_shapes_give_the_tokens_of_the_usual_one():
    tokenizer = write_tokenizer("qwen")
    usual = records_of(write.jsonl("a.jsonl", [{"messages": each} for each in CHATS]), tokenizer=tokenizer)
    by_key = [{"messages": {key: [turn[key] for turn in each] for key in each[0]}} for each in CHATS]
    sharegpt = [[{"from": turn["role"], "value": turn["content"]} for turn in each] for each in CHATS]
    for name in (
        write.jsonl("lists.jsonl", CHATS),
        write.jsonl("sharegpt.jsonl", sharegpt),
        write.json_array("lists.json", CHATS, indent=1),
        write.parquet("columns.parquet", by_key),
        write.jsonl("columns.jsonl", by_key),
    ):
        assert records_of(name, tokenizer=tokenizer) == usual, name
    with pytest.raises(PlanfeedError, match="line 2.*set `format: jsonl`"):
        records_of({"files": "lists.jsonl", "format": "json"}, tokenizer=tokenizer)
    write.jsonl("uneven.jsonl", [{"messages": {"role": ["user", "assistant"], "content": ["what"]}}])
    with pytest.raises(PlanfeedError, match="not a list of messages, and its lists differ in length"):
        records_of("uneven.jsonl", tokenizer=tokenizer)


def test_a_list_of_records_on_one_line_is_not_taken_for_a_conversation():
    write.jsonl("a.jsonl", [[{"from": "a@example.org", "text": "one"}]])
    with pytest.raises(PlanfeedError, match="needs `format: json`"):
        read("a.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("score", [1, float("nan")])
def test_records_key_names_the_list_of_records(indent, score):
    rows = [{"text": "one", "score": score}, {"text": "two"}]
    write.save("a.json", json.dumps({"v": "1", "data": rows, "more": {"rows": rows[::-1]}}, indent=indent))
    for keys in {}, {"text": "data.text"}:
        with pytest.raises(PlanfeedError, match="`records_key`"):
            read("a.json", **keys)
    assert read("a.json", records_key="data") == ["one", "two"]
    assert read("a.json", records_key="more.rows") == ["two", "one"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"Data": []}', "no key 'data'.*Did you mean 'Data'"),
        ('{"data": "one"}', "'data' holds .*one.*must name a list"),
        ('{"data": [{"text": "one"}', "not valid JSON"),
        ('{"data": [{"text": "one"}]}\n{"data": []}', "for a file of one object"),
        ('{"data": [{"text": "one"}, 2]}', "record 1: it is 2, not a JSON object"),
    ],
)
def test_records_key_says_what_it_found_instead(content, message):
    with pytest.raises(PlanfeedError, match=message):
        read(write.save("a.json", content), records_key="data")


@pytest.mark.parametrize("make", [write.jsonl, write.parquet])
def test_a_null_in_a_prompt_s_pattern_is_nothing_and_is_counted(make):
    rows = [{"q": "Shout", "input": "hey", "a": "HEY"}, {"q": "A fruit?", "input": None, "a": "Plum"}]
    name = make(f"a.{make.__name__}", rows)
    assert read(name, prompt="{q} {input}|", response="a") == ["Shout hey|HEY", "A fruit? |Plum"]
    assert notes_of() == {"nulls_left_blank_in_a_prompt": 1}
    with pytest.raises(PlanfeedError, match="'input' is null"):  # That would teach a model to say nothing.
        read(name, prompt="q", response="{input}")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_two_objects_on_a_line_are_blamed_on_joined_files(name):
    write.save(name, '{"text": "one"}\n{"text": "two"}' * 2)
    with pytest.raises(PlanfeedError, match="line 2 .*files without a last newline were joined"):
        read(name)


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", "|")])
def test_stray_quotes_that_join_rows_are_noted_with_the_remedy(name, delimiter):
    texts = ["first", '"Wait, she said', "middle", 'It is 12"', "last"]
    write.save(name, f"id{delimiter}text\n" + "".join(f"{n}{delimiter}{it}\n" for n, it in enumerate(texts)))
    assert len(read(name)) == 3
    assert notes_of() == {JOINED_ROWS: 1}
    assert "`quotes: false`" in call("info", "records-plan").out
    assert read(name, quotes=False) == texts
    assert len(read(name, quotes=True)) == 3
    assert notes_of() == {}


def test_a_quoted_cell_of_several_lines_is_not_noted():
    assert read(write.save("a.tsv", 'id\ttext\n1\t"one\ntwo"\n2\t"three\n"\n')) == ["one\ntwo", "three\n"]
    assert notes_of() == {}


def test_the_caller_s_limit_on_a_csv_cell_is_neither_heeded_nor_changed():
    write.save("mine.py", "import csv\ndef limit(row):\n    return {'text': f'{csv.field_size_limit()}'}\n")
    write.save("a.csv", "text\n" + "a" * 200_000)
    before = csv.field_size_limit(10)
    try:
        assert read("a.csv", preprocess="mine.py:limit") == ["10"]
        assert csv.field_size_limit() == 10
    finally:
        csv.field_size_limit(before)


@pytest.mark.parametrize(
    ("content", "kind"),
    [(b"IQ== 0\nIg== 1\n", "a tiktoken"), (b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02", "a SentencePiece")],
)
def test_a_tokenizer_s_model_file_is_named_with_the_way_to_convert_it(content, kind):
    with pytest.raises(PlanfeedError, match=f"tokenizer.model is {kind} model.*`save_pretrained`"):
        records_of(write.save("a.txt", "a"), tokenizer=write.save("tokenizer.model", content))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz", "a.7z"])
def test_an_archive_s_name_is_not_answered_with_a_list_of_formats(name):
    with pytest.raises(PlanfeedError, match=f"{name} is an archive.*Unpack it"):
        read(write.save(name, "-"))
