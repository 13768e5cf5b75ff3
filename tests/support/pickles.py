"""The loaders in tests/pickles/, which the first release pickled. Never edit those files.

Each was pickled with protocol 0, after `seek(batch=1)`, in a copy of tests/released/1. That folder's
path was replaced by @FOLDER@, and what else differs between runs by the placeholders below.
"""

import pickle

from planfeed.executor import Loader
from support import ROOT, plan, write_jsonl


class NotingLoader(Loader):
    """A user's subclass, with another signature and an attribute of its own."""

    def __init__(self, note, **arguments):
        super().__init__(**arguments)
        self.note = note


def plan_pairs():
    source = write_jsonl("pairs.jsonl", [{"prompt": "the" * n, "response": "is"} for n in range(1, 8)])
    config = {"tokenizer": "bytes", "layout": "encoder_decoder", "seq_len": 16, "global_batch_size": 2}
    return plan("new", sources={"pairs": source}, **config)


def plan_fields():
    source = write_jsonl("rows.jsonl", [{"x": [n, -n, 0.5]} for n in range(13)])
    fields = [{"name": "x", "dtype": "f32", "shape": [3]}]
    return plan("new", sources={"rows": source}, fields=fields, global_batch_size=4)


def load_released(name, **placeholders):
    data = (ROOT / "tests" / "pickles" / f"{name}.pickle").read_bytes()
    for placeholder, value in placeholders.items():
        data = data.replace(f"@{placeholder}@".encode(), str(value).encode())
    return pickle.loads(data)
