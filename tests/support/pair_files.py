"""Preference pairs as ingest stores them."""

from pathlib import Path

import numpy as np

from planfeed.executor import Loader
from support.chats import plan_examples, spell


def pairs_of(records, source=None, **config):
    """For each pair, the tokens and the completion mask of its chosen side, and those of its rejected one."""
    plan_examples(records, source, layout="preference", global_batch_size=1, **config)
    return [
        [
            (ids[is_real == 1].tolist(), mask[is_real == 1].tolist())
            for ids, mask, is_real in zip(*batch.values(), strict=True)
        ]
        for batch in Loader("plan", outputs=["input_ids", "completion_mask", "attention_mask"])
    ]


def shown_pairs(records, source=None, template=None, **config):
    """Each side of each pair under the `bytes` tokenizer, with a bar before its targets."""
    if template:
        Path("template.jinja").write_text(template)
        config["chat_template"] = "template.jinja"
    shown = []
    for pair in pairs_of(records, source, tokenizer="bytes", **config):
        for ids, mask in pair:
            start = int(np.argmax(mask))
            assert all(mask[start:])
            shown.append(f"{spell(ids[:start])}|{spell(ids[start:])}")
    return shown
