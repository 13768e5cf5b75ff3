"""Preference pairs beside TRL's `DPOTrainer`, which tokenizes them itself and never packs."""

import math
import runpy
from random import Random

import pytest
import torch
import transformers
from datasets import Dataset
from support import ROOT, as_lists, plan, write_jsonl
from support.chats import WORDS, chat, write_tokenizer
from support.oracle import planned_steps
from support.ranks import example
from trl import DPOConfig, DPOTrainer

from planfeed.executor import Loader
from planfeed.executor.torch import TorchLoader

BETA = 0.1
dpo_loss = runpy.run_path(str(ROOT / "examples/dpo.py"))["dpo_loss"]


def pairs_of(form, count, most_words=12):
    draw = Random(0)

    def text(first):
        return " ".join([first, *draw.choices(WORDS, k=int(most_words ** draw.random()))])

    def pair():
        prompt, chosen, rejected = text("what"), text("fine"), text("42")
        if form == "text":
            return {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"}
        return {"chosen": chat(prompt, chosen), "rejected": chat(prompt, rejected)}

    return [pair() for _ in range(count)]


def plan_pairs(pairs, **config):
    source = write_jsonl("pairs.jsonl", pairs)
    tokenizer = write_tokenizer("qwen", "model")
    return plan(
        layout="preference", sources={"pairs": source}, tokenizer=tokenizer, drop_last=False, **config
    )


def tiny(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=512, initializer_range=0.2, **sizes)
    )


def trl_trainer(pairs):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("model", pad_token="<|im_end|>")
    settings = DPOConfig("trl", beta=BETA, use_cpu=True, bf16=False, report_to=[])
    data = Dataset.from_list(pairs)
    return DPOTrainer(tiny(0), tiny(1), args=settings, train_dataset=data, processing_class=tokenizer)


def trl_batches(trainer):
    """TRL's own batch of the pairs of each step."""
    for rows in planned_steps("plan"):
        records = [record for row in rows for _, record, _, _ in row[::2]]
        yield trainer.data_collator([trainer.train_dataset[record] for record in records])


def with_gradient(loss, model):
    return loss.item(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, model.parameters())])


@pytest.mark.parametrize("form", ["text", "conversations"])
def test_packed_pairs_give_trls_loss_and_gradients_on_any_ranks_and_micro_batches(form):
    pairs = pairs_of(form, 45)
    plan_pairs(pairs, seq_len=256, global_batch_size=6)
    steps = planned_steps("plan")
    assert sum(len(row) for rows in steps for row in rows) == 2 * len(pairs)
    assert len({len(row) for rows in steps for row in rows}) > 2  # So a mean of rows' means would differ.
    trainer = trl_trainer(pairs)
    expected = [
        with_gradient(trainer.compute_loss(trainer.model, batch), trainer.model)
        for batch in trl_batches(trainer)
    ]
    model, reference = tiny(0), tiny(1)
    for ranks, micro_batch_size in (1, 6), (1, 1), (2, 3), (3, 1), (4, 2):
        losses = [0] * len(steps)
        for rank in range(ranks):
            place = {"data_rank": rank, "data_parallel_size": ranks, "micro_batch_size": micro_batch_size}
            for batch in TorchLoader("plan", trainer="transformers", uneven="pad", **place):
                losses[batch.step] += dpo_loss(model, reference, batch, BETA) / ranks  # as DDP averages
        for loss, theirs in zip(losses, expected, strict=True):
            torch.testing.assert_close(with_gradient(loss, model), theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("form", ["text", "conversations"])
def test_unpacked_batches_are_those_of_trls_collator(form):
    pairs = pairs_of(form, 12)
    plan_pairs(pairs, packing="none", seq_len=256, global_batch_size=4)
    trainer = trl_trainer(pairs)
    for ours, theirs in zip(Loader("plan"), trl_batches(trainer), strict=True):
        longest = ours["attention_mask"].sum(axis=1).max()
        assert as_lists({name: array[:, :longest] for name, array in ours.items()}) == as_lists(theirs)


def test_two_thousand_pairs_of_varied_length_have_under_two_percent_padding():
    manifest = plan_pairs(pairs_of("conversations", 2000, most_words=300), seq_len=4096, global_batch_size=2)
    lengths = [end - start for rows in planned_steps("plan") for row in rows for *_, start, end in row]
    assert len(lengths) == 4000
    assert max(lengths) > 10 * min(lengths)
    assert 1 - sum(lengths) / (manifest["rows"] * 4096) == pytest.approx(manifest["padding"], abs=1e-6)
    assert manifest["padding"] < 0.02


def test_the_example_learns_the_preference_and_saves_its_model():
    write_tokenizer("qwen", "model")
    tiny(0).save_pretrained("model")
    write_jsonl("pairs.jsonl", pairs_of("conversations", 200))
    printed = example("dpo.py", "pairs.jsonl", "--model", "model", "--seq-len", 256, "--learning-rate", 0.01)
    first, *_, last = (float(line.split()[-1]) for line in printed.splitlines())
    assert first == pytest.approx(math.log(2), abs=1e-3)
    assert last < first / 2
    assert transformers.AutoModelForCausalLM.from_pretrained("aligned").config.hidden_size == 32
