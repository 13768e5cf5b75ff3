"""Tiny plans, models and trainers, and an oracle that gives a model each record alone."""

import random

import torch
import torch.nn.functional as F
import transformers
from support import plan, plan_records, steps_of, write_tokens
from transformers import AutoModelForCausalLM, TrainingArguments

from planfeed.executor.transformers import PlanTrainer

SHAPE = {"seq_len": 16, "global_batch_size": 8}


def records(count, seed=0):
    draw = random.Random(seed)
    return [draw.choices(range(50), k=draw.choice([1, 2, 3, 5, 9, 14, 20])) for _ in range(count)]


def make_plans():
    """Four steps, of which the last is mostly empty rows, and an evaluation that two ranks cannot halve."""
    plan_records(records(50), drop_last=False, **SHAPE)
    assert len(steps_of()) == 4
    assert steps_of()[-1].count([]) >= 4
    held_out = write_tokens("val.jsonl", records(25, 1))
    plan("val", sources={"val": held_out}, drop_last=False, seq_len=16, global_batch_size=5)


def tiny(kind="llama", attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    more = {"intermediate_size": 32} if kind == "llama" else {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **sizes, **more)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def slices_in(rows):
    return [piece for row in rows for piece in row]


def loss_one_by_one(model, rows):
    """The mean over all targets, with each record given to the model alone."""
    pieces = [torch.tensor(piece) for piece in slices_in(rows)]
    logits = torch.cat([model(piece[None]).logits[0, :-1] for piece in pieces])
    return F.cross_entropy(logits, torch.cat([piece[1:] for piece in pieces]))


def joined(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def trained_one_by_one(model):
    """Plain SGD. Returns each step's loss, the last weights, and their loss on the evaluation plan."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for rows in steps_of():
        losses.append(loss_one_by_one(model, rows))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    evaluation = loss_one_by_one(model, [row for step in steps_of("val") for row in step])
    return joined(losses), joined(model.parameters()), evaluation.item()


def arguments(config=TrainingArguments, **settings):
    defaults = {
        "num_train_epochs": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4,
        "optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0,
        "logging_steps": 1, "logging_nan_inf_filter": False, "save_steps": 1, "use_cpu": True,
        "disable_tqdm": True, "report_to": "none", "bf16": False,
    }  # fmt: skip
    return config("run", **defaults | settings)


def trainer_for(model=None, kind=PlanTrainer, keywords=None, **settings):
    args = arguments(**settings)
    return kind(model or tiny(), args, **{"plan": "plan", "eval_plan": "val"} | (keywords or {}))


def trained(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint)
    losses = torch.tensor([line["loss"] for line in trainer.state.log_history if "loss" in line])
    return losses, joined(trainer.model.parameters()), trainer.evaluate()["eval_loss"]


def assert_alike(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
