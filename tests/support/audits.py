"""Plans of every layout, and all that the audit commands say of one."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from support import numbered, plan, write_jsonl, write_megatron, write_tokens
from support.chats import conversations, write_tokenizer
from support.commands import ask, call

SHAPE = {"seq_len": 8, "global_batch_size": 4, "drop_last": False}
RECORDS = numbered([3, 5, 11, 2, 30] * 5)


def widths():
    Path("data").mkdir()
    sources = {
        dtype[-2:]: write_megatron(f"data/{dtype[-2:]}", [[[n % 250 for n in r]] for r in RECORDS], dtype)
        for dtype in ("u1", "<u2", "<i4", "<i8")
    }
    np.save("data/flat.npy", np.arange(1, 99, dtype="<u2"))  # Its tokens begin after a header.
    plan(sources=sources | {"flat": {"files": "data/flat.npy", "record_length": 7}}, **SHAPE)


def chat():
    source = write_jsonl("data/chat.jsonl", conversations(12))
    plan(sources={"chat": source}, tokenizer=write_tokenizer("qwen", "data/qwen"), **SHAPE | {"seq_len": 96})


def bad_records():
    path = Path(write_jsonl("data/text.jsonl", [{"text": f"the weather is fine {n}"} for n in range(9)]))
    path.write_text(path.read_text() + "{broken\n")
    plan(sources={"a": str(path), "b": str(path)}, tokenizer="bytes", on_error="skip", **SHAPE)


def pairs():
    source = write_jsonl("data/pairs.jsonl", [{"prompt": "the" * n, "response": "is"} for n in range(1, 8)])
    plan(sources={"pairs": source}, tokenizer="bytes", layout="encoder_decoder", **SHAPE)


def fields():
    source = write_jsonl("data/rows.jsonl", [{"x": [n, -n, 0.5], "y": n % 2 == 0} for n in range(13)])
    columns = [{"name": "x", "dtype": "f32", "shape": [3]}, {"name": "y", "dtype": "bool"}]
    plan(sources={"rows": source}, fields=columns, global_batch_size=4, drop_last=False)


def imported():
    config = {"sources": {"s": write_tokens("data/a.jsonl", RECORDS)}, "seq_len": 8, "global_batch_size": 4}
    plan("first", **config)
    assert call("export", "first", "--to", "xtuner", "-o", "packs").code == 0
    np.save("packs/order.npy", [5, 3, 0, 1, 3, 2, 2, 0, 4])
    write_jsonl("run.json", [config])
    order = ["--order", "packs/order.npy", "--config", "run.json", "--short", "pad"]
    assert call("import", "xtuner", "packs", *order, "-o", "plan").code == 0


LAYOUTS = [widths, chat, bad_records, pairs, fields, imported]


def files_under(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def data_files(folder="plan"):
    return sorted(
        {json.loads(line)["file"] for line in Path(folder, "shards.jsonl").read_text().splitlines()}
    )


def answers(folder, files, *flags):
    """What does not depend on where a plan is, or on whether it is baked."""

    def run(command, *arguments):
        answer = call(command, folder, *arguments, *flags)
        assert answer.code == 0, answer
        return answer.out

    info = ask("info", folder, *flags)
    run("export", "--to", "parquet", "-o", "table.parquet", "--force")
    run("report", "-o", "report.html")
    return {
        "info": {key: info[key] for key in info.keys() - {"baked", "cache_bytes", "store", "data", "files"}},
        "summary": re.sub(r"(?m)^(plan size|cache|baked|  all are listed).*", "", run("info")),
        "show": [run("show", "--step", step) for step in {0, info["steps"] - 1}],
        "locate": [run("locate", "--file", file, "--json") for file in files],
        "verify": run("verify", "--deep", "--json"),
        "export": pq.read_table("table.parquet").to_pylist(),
        "report": re.sub(r"<(title|h1)>[^<]*", "", Path("report.html").read_text()),
    }
