"""Folders of data sets, and what `dataset:` makes of each. tests/peers compares them with `datasets`."""

import gzip
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from support import records_of
from support.data_files import texts_of


@dataclass(frozen=True)
class Layout:
    """Each of `files` holds one record, whose text is the file's name. `contents` spells out other files."""

    files: str = ""
    gives: list[str] | None = None  # the records' texts, in order. By default, all of `files`.
    refused: str | None = None  # or a pattern of the error
    card: dict | None = None
    contents: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)  # of the input
    note: str | None = None  # a part of the only note
    peer: str = "same"  # `datasets` gives the "same" records, "fails", or gives "other" records

    def write(self, folder):
        for name in self.files.split():
            write_file(Path(folder, name), name)
        card = {"README.md": f"---\n{yaml.safe_dump(self.card)}---\n# A data set\n"} if self.card else {}
        for name, content in (card | self.contents).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content.encode() if isinstance(content, str) else content)


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    line = json.dumps({"text": text}) + "\n"
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": [text]}), path)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("inside.jsonl", line)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(line.encode()))
    else:
        path.write_text(f"text\n{text}\n" if path.suffix == ".csv" else line)


def read(dataset, **keys):
    return texts_of(records_of({"dataset": str(dataset), **keys}, tokenizer="bytes"))


def config(data_files, **options):
    return {"configs": [{"config_name": "default", "data_files": data_files, **options}]}


def counts(**splits):
    listed = [{"name": name, "num_examples": count} for name, count in splits.items()]
    return {"dataset_info": {"splits": listed}}


def with_options(name, content, gives=None, *, refused=None, **options):
    """One file, and the card's options for it."""
    refused = refused and f"README.md of .* sets `{refused}`"
    return Layout(card=config(name, **options), contents={name: content}, gives=gives, refused=refused)


ONE = "-00000-of-00001.jsonl"
TWO_OF_THREE = "data/train-00000-of-00003.parquet data/train-00002-of-00003.parquet"
SPLITS = [{"split": "train", "path": "a.jsonl"}, {"split": "test", "path": "b.jsonl"}]
TABLES = {
    "Delta": {"_delta_log/00000000000000000000.json": '{"remove": {"path": "data/a.parquet"}}'},
    "Hudi": {".hoodie/hoodie.properties": "hoodie.table.name=set"},
    "Iceberg": {"metadata/v2.metadata.json": "{}"},
}

BY_NAME = {
    "capitals are no split names": Layout("Algebra.jsonl Biology.jsonl Personal_Training.jsonl"),
    "a topic that is named like a split": Layout(
        "Algebra.jsonl Personal_Training.jsonl Web_Dev.jsonl", note="named_like_test_or_validation"
    ),
    "only splits, with capitals": Layout("Test.csv Train.csv", refused="would train on Test.csv too"),
    "the test split, with capitals": Layout(
        "Test.csv Train.csv", ["Test.csv"], keys={"split": "test"}, peer="fails"
    ),
    "numbered files in the root": Layout(f"train{ONE} train_part2{ONE}"),
    "two splits and no train": Layout(f"data/holdout{ONE} data/sft{ONE}", refused="'train'.*holdout, sft"),
    "two splits that begin with train": Layout(
        f"data/train_gen{ONE} data/train_sft{ONE}", refused="'train'.*train_gen, train_sft"
    ),
    "two splits with dashes": Layout(f"data/a-sft{ONE} data/a-held{ONE}", refused="'train'.*a-held, a-sft"),
    "one of two splits": Layout(
        f"data/holdout{ONE} data/sft{ONE}", [f"data/sft{ONE}"], keys={"split": "sft"}
    ),
    "numbered files come first": Layout(
        f"data/train{ONE} train/a.jsonl", [f"data/train{ONE}"], note="show_no_split"
    ),
    "one name on all numbered files": Layout(f"data/part{ONE}", peer="fails"),
    "numbered files deeper down": Layout(f"data/en/a{ONE} data/en/b{ONE}"),
    "folders come before files": Layout("test/train.jsonl x/train2/test.jsonl", ["x/train2/test.jsonl"]),
    "a file in no split": Layout("extra.jsonl train.jsonl", ["train.jsonl"], note="show_no_split"),
    "words within words": Layout("contest.jsonl devices.jsonl strain.jsonl"),
    "another word for a split": Layout("dev.jsonl train.jsonl", ["dev.jsonl"], keys={"split": "validation"}),
    "underscores and dots": Layout(
        ".a.jsonl .cache/b.jsonl __pycache__/c.jsonl __d.jsonl _e.jsonl _misc/f.jsonl g.jsonl",
        ["__d.jsonl", "_e.jsonl", "_misc/f.jsonl", "g.jsonl"],
    ),
    "files that are no data": Layout(
        "a.jsonl", contents={"config.json": "{}", "_SUCCESS": "", "load.py": "", "dummy_data.zip": ""}
    ),
    "a marker of another format": Layout("a.parquet", contents={"_manifest.json": "{}"}),
    "a checksum": Layout("a.jsonl", contents={"a.jsonl.md5": "0abc"}, peer="fails"),
    "compressed files": Layout("a.jsonl b.jsonl.gz c.jsonl.zip"),
    "a zip that names no format": Layout("a.jsonl b.zip", refused="has b.zip, which `datasets` reads"),
    "an unknown last suffix": Layout("a.jsonl b.jsonl.1", refused="has b.jsonl.1, which `datasets` reads"),
    "a suffix in capitals": Layout("a.jsonl b.JSONL", refused="has b.JSONL.*leaves out"),
    "several formats": Layout("a.jsonl b.jsonl c.csv", refused="several formats"),
    "JSON and JSON Lines": Layout("a.json b.jsonl", refused="several formats"),
    "a numbered file is missing": Layout(TWO_OF_THREE, note="numbered_files_missing"),
    "plain text": Layout(contents={"a.txt": "a\nb"}, gives=["a\nb"], note="as_one_record", peer="other"),
    "plain text by lines": Layout(contents={"a.txt": "a\nb"}, gives=["a", "b"], keys={"records": "line"}),
    **{
        f"a table of {kind}": Layout(
            "data/a.parquet data/b.parquet", contents=metadata, refused=f"{kind} table"
        )
        for kind, metadata in TABLES.items()
    },
}

BY_CARD = {
    "a glob takes underscores and zips": Layout(
        ".d.jsonl __x/e.jsonl _b.jsonl _misc/c.jsonl a.jsonl b.jsonl.zip config.json",
        ["_b.jsonl", "_misc/c.jsonl", "a.jsonl", "b.jsonl.zip"],
        card=config("**/*"),
    ),
    "hidden files that are asked for": Layout(
        ".a/b.json __c/d.json config.json", card=config([".a/*", "__*/*", "./config.json"])
    ),
    "the order of the globs": Layout("z.jsonl a/b.jsonl a/c.jsonl", card=config(["z.jsonl", "./a/*"])),
    "a star stays in its folder": Layout("a/b.jsonl a/c/d.jsonl", ["a/b.jsonl"], card=config("a/*")),
    "two stars are a folder's content": Layout("a1/b.jsonl a2.jsonl", ["a1/b.jsonl"], card=config("a*/**")),
    "a file listed twice": Layout(
        "a.jsonl b.jsonl", card=config(["a.jsonl", "*.jsonl"]), note="read_once", peer="other"
    ),
    "a glob that leaves the folder": Layout("a.jsonl", card=config(["a.jsonl", "../x/*"]), refused="outside"),
    "a folder of data": Layout(
        "de/test.jsonl de/train.jsonl train.jsonl",
        ["de/train.jsonl"],
        card={"configs": [{"config_name": "de", "data_dir": "de"}]},
        keys={"subset": "de"},
    ),
    "splits in .huggingface.yaml": Layout(
        "a.jsonl b.jsonl", ["a.jsonl"], contents={".huggingface.yaml": yaml.safe_dump(config(SPLITS))}
    ),
    ".huggingface.yaml comes before the README": Layout(
        "a.jsonl b.jsonl",
        ["a.jsonl"],
        card=config("*.jsonl"),
        contents={".huggingface.yaml": yaml.safe_dump(config(SPLITS))},
    ),
    "the right count": Layout("a.jsonl b.jsonl", ["a.jsonl"], card=config(SPLITS) | counts(train=1, test=1)),
    "too few records": Layout(
        TWO_OF_THREE, card=config("data/train-*") | counts(train=3), refused="3 records.*hold 2", peer="fails"
    ),
    "too many records": Layout(
        "a.csv b.csv", card=counts(train=1), refused="1 records.*hold 2", peer="fails"
    ),
    "a count in dataset_infos.json": Layout(
        TWO_OF_THREE,
        contents={
            "dataset_infos.json": '{"org--set": {"splits": {"train": {"name": "train", "num_examples": 3}}}}'
        },
        refused="3 records.*hold 2",
        peer="fails",
    ),
    "filters": Layout(
        "a.parquet", card=config("*.parquet", filters=[["text", "!=", "x"]]), refused="`filters`"
    ),
    "columns": Layout("a.parquet", card=config("*.parquet", columns=["text"]), refused="`columns`.*`text: "),
    "columns, and the input names one": Layout(
        "a.parquet", card=config("*.parquet", columns=["text"]), keys={"text": "text"}
    ),
    "an option of another format": Layout("a.jsonl", card=config("a.jsonl", nrows=0, sample_by="line")),
    "names": with_options("a.csv", "text\nb\n", refused="names", names=["text"]),
    "no header": with_options("a.csv", "text\nb\n", refused="header", header=None),
    "nrows": with_options("a.csv", "text\na\nb\n", refused="nrows", nrows=1),
    "comment": with_options("a.csv", "text\n#a\nb\n", refused="comment", comment="#"),
    "a pattern as sep": with_options("a.csv", "id text\n1 a\n", refused="sep", sep=r"\s+"),
    "keep_linebreaks": with_options("a.txt", "a\nb\n", refused="keep_linebreaks", keep_linebreaks=True),
    "options at their defaults": with_options(
        "a.csv", "text\na\n", ["a"], quotechar='"', header=0, quoting=0
    ),
    "quoting": with_options("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', ['"a', 'b"'], quoting=3),
    "sep": with_options("a.csv", "id,x:text\n1,2:a,b\n", ["a,b"], sep=":"),
    "skiprows and header": with_options("a.csv", "one\ntwo\ntext\na\n", ["a"], skiprows=1, header=1),
    "encoding": with_options("a.csv", "text\né\n".encode("latin-1"), ["é"], encoding="latin-1"),
    "field": with_options("a.json", '{"data": [{"text": "a"}, {"text": "b"}]}', ["a", "b"], field="data"),
    "sample_by line": with_options("a.txt", "a\nb\n", ["a", "b"], sample_by="line"),
    "sample_by paragraph": with_options("a.txt", "a\nb\n\nc", ["a\nb", "c"], sample_by="paragraph"),
    "sample_by document": with_options("a.txt", "a\n\nb", ["a\n\nb"], sample_by="document"),
}

LAYOUTS = BY_NAME | BY_CARD
