"""DPO in pairs a second: examples/dpo.py's loss on packed pairs, beside TRL's `DPOTrainer`."""

import json
import os
import runpy
import statistics
import time
from functools import partial
from pathlib import Path

import corpora
import numpy as np
from conversations import MODEL
from measure import print_table

FOLDER = corpora.FOLDER / "preference"
PAIRS = 2000
SEQ_LEN = 2048  # of a packed row, and TRL's `max_length`
TRAINED_PAIRS = 64  # about this many are timed in each round
PAIRS_A_STEP = 16
ROUNDS = 3
BETA = 0.1


def preference_pairs():
    """Lengths are log-normal, with medians of 30 words for a prompt and 80 for an answer."""
    generator = np.random.default_rng(0)

    def message(role, median):
        words = int(np.clip(generator.lognormal(np.log(median), 0.8), 1, 6 * median))
        return [{"role": role, "content": corpora.passage(words, generator)}]

    return [
        {
            "prompt": message("user", 30),
            "chosen": message("assistant", 80),
            "rejected": message("assistant", 80),
        }
        for _ in range(PAIRS)
    ]


def small_model(vocabulary):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes))


def small_tokenizer(pairs):
    """SmolLM2's template on a small vocabulary, or a model of this size would be all output layer."""
    from transformers import AutoTokenizer

    texts = [messages[0]["content"] for pair in pairs for messages in pair.values()]
    tokenizer = AutoTokenizer.from_pretrained(MODEL).train_new_from_iterator(
        [texts], 2048, show_progress=False
    )
    tokenizer.save_pretrained(FOLDER / "tokenizer")
    return tokenizer


def plan(pairs):
    from planfeed.planner import build_plan

    (FOLDER / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    config = {"layout": "preference", "sources": {"pairs": FOLDER / "pairs.jsonl"}, "store": FOLDER / "store"}
    config |= {"tokenizer": str(FOLDER / "tokenizer"), "seq_len": SEQ_LEN, "global_batch_size": 4}
    build_plan(config, FOLDER / "plan", force=True)


def planfeed_run(records, vocabulary):
    """Train on the plan's first steps, which hold `records`. Returns seconds, and the padding's share."""
    import torch

    from planfeed.executor.torch import TorchLoader

    dpo_loss = runpy.run_path(str(Path(__file__).parents[1] / "examples/dpo.py"))["dpo_loss"]
    model, reference = small_model(vocabulary), small_model(vocabulary)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    pairs = tokens = positions = 0
    started = time.process_time()
    for batch in TorchLoader(FOLDER / "plan", trainer="transformers", micro_batch_size=1):
        dpo_loss(model, reference, batch, BETA).backward()
        tokens += batch["input_ids"].numel()
        positions += SEQ_LEN
        if batch.ends_step:
            optimizer.step()
            optimizer.zero_grad()
            pairs += batch.loss_tokens
            if pairs == len(records):
                break
    return time.process_time() - started, 1 - tokens / positions


def trl_trainer(pairs, tokenizer, pairs_a_batch):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    settings = DPOConfig(
        FOLDER / "trl",
        beta=BETA,
        max_length=SEQ_LEN,
        per_device_train_batch_size=pairs_a_batch,
        gradient_accumulation_steps=PAIRS_A_STEP // pairs_a_batch,
        num_train_epochs=1,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
    )
    models = small_model(len(tokenizer)), small_model(len(tokenizer))
    return DPOTrainer(
        *models, args=settings, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    )


def trl_run(pairs, tokenizer, pairs_a_batch):
    trainer = trl_trainer(pairs, tokenizer, pairs_a_batch)
    masks = [batch["attention_mask"] for batch in trainer.get_train_dataloader()]
    started = time.process_time()
    trainer.train()
    seconds = time.process_time() - started
    return seconds, 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def first_records():
    """The records of the plan's first whole steps."""
    from planfeed.executor import Loader

    records = []
    for batch in Loader(FOLDER / "plan", outputs="record_ids"):
        records += batch["record_ids"][::2, 1].tolist()
        if len(records) >= TRAINED_PAIRS:
            break
    return records


def main():
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
    import torch
    import trl

    torch.set_num_threads(1)
    pairs = preference_pairs()
    tokenizer = small_tokenizer(pairs)
    plan(pairs)
    records = first_records()
    same_pairs = [pairs[record] for record in records]
    methods = {f"planfeed, packed rows of {SEQ_LEN:,}": partial(planfeed_run, records, len(tokenizer))}
    for size in 1, 4, 16:
        methods[f"TRL {trl.__version__}, batches of {size}"] = partial(trl_run, same_pairs, tokenizer, size)
    runs = {name: [] for name in methods}
    for _ in range(ROUNDS):  # They take turns, so that a slow minute falls on all of them.
        for name, method in methods.items():
            runs[name].append(method())
    print_table(
        "Preference pairs",
        [f"median of {ROUNDS}", "padding", "pairs trained a second"],
        [
            [
                name,
                f"{results[0][1]:.1%}",
                f"{len(records) / statistics.median(seconds for seconds, _ in results):.1f}",
            ]
            for name, results in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
