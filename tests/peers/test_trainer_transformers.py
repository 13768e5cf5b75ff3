"""A tiny transformers model on packed batches, by hand and in the Trainer. The oracle never packs."""

import ast
import shutil

import fsspec
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import as_lists, block_with, plan, plan_records, steps_of, write_jsonl
from support.chats import chat, write_tokenizer
from support.ranks import example, on_ranks
from tiny_runs import (
    SHAPE,
    arguments,
    assert_alike,
    joined,
    loss_one_by_one,
    make_plans,
    records,
    slices_in,
    tiny,
    trained,
    trained_one_by_one,
    trainer_for,
)
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, Trainer

from planfeed.executor.torch import TorchLoader
from planfeed.executor.transformers import PlanTrainer, with_plan
from planfeed.formats import PlanfeedError


@pytest.fixture(autouse=True)
def plans(in_own_folder):
    make_plans()


def test_a_batch_is_what_the_flattening_collator_makes_of_its_records():
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    for batch, rows in zip(TorchLoader("plan", trainer="transformers"), steps_of(), strict=True):
        expected = collate([{"input_ids": piece} for piece in slices_in(rows)])
        assert as_lists(batch) == as_lists(expected) | {"use_cache": False}
        for name, value in expected.items():
            assert getattr(batch[name], "dtype", int) == getattr(value, "dtype", int)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_packed_batch_has_the_loss_of_its_records_one_by_one(kind, attention):
    model = tiny(kind, attention)
    expected = loss_one_by_one(model, steps_of()[0])
    assert_alike(model(**TorchLoader("plan", trainer="transformers").nth(0)).loss, expected)
    assert_alike(model(**TorchLoader("plan").nth(0), use_cache=False).loss, expected)


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize(("ranks", "rows"), [(1, 8), (1, 1), (2, 2), (4, 1), (8, 1)])
def test_the_gradient_is_the_same_for_any_micro_batch_size_and_rank_count(ranks, rows, step):
    model = tiny()
    expected = torch.autograd.grad(loss_one_by_one(model, steps_of()[step]), list(model.parameters()))
    for rank in range(ranks):
        share = {"data_rank": rank, "data_parallel_size": ranks, "micro_batch_size": rows}
        loader = TorchLoader("plan", trainer="transformers", **share)
        for micro_step in range(loader.micro_steps(step)):
            batch = loader.batch(step, micro_step)
            (model(**batch, num_items_in_batch=1).loss * batch.loss_scale).backward()
    assert_alike(joined(weight.grad / ranks for weight in model.parameters()), joined(expected))


@pytest.mark.parametrize(("rows", "count"), [(8, 1), (2, 4), (1, 8)])
def test_the_trainer_follows_the_oracle_with_any_accumulation(rows, count):
    trainer = trainer_for(
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=count,
        per_device_eval_batch_size=count + 2,
    )
    assert_alike(trained(trainer), trained_one_by_one(tiny()))


class KeywordsOnly(Trainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options)


class OwnLoss(PlanTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)  # a mean, and not a number where there is no target
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def loss_function(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[0, :-1], labels[0, 1:], reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    "how",
    [
        {"kind": OwnLoss},
        {"kind": with_plan(KeywordsOnly)},
        {"keywords": {"compute_loss_func": loss_function}},
    ],
)
def test_a_loss_of_ones_own_is_weighted_rightly_too(how):
    assert_alike(trained(trainer_for(**how)), trained_one_by_one(tiny()))


def test_with_plan_takes_only_a_trainers_class():
    assert with_plan(Trainer) is PlanTrainer
    assert with_plan(OwnLoss) is OwnLoss
    with pytest.raises(PlanfeedError, match="takes a subclass of transformers' Trainer"):
        with_plan(trainer_for())


def test_an_encoder_decoder_that_takes_its_own_mean_is_weighted_rightly_too():
    pairs = [{"turns": [{"input_ids": [1, 2], "labels": list(range(3, n + 4))}]} for n in (0, 1, 4, 7, 10)]
    source = {"files": write_jsonl("pairs.jsonl", pairs), "eos": 49}
    plan(sources={"pairs": source}, layout="encoder_decoder", drop_last=False, **SHAPE)
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, dropout_rate=0)
    model = transformers.T5ForConditionalGeneration(config)
    loss = model(**TorchLoader("plan").nth(0)).loss  # the whole step at once
    gradient = torch.autograd.grad(loss, list(model.parameters()))
    weights = joined(model.parameters()) - 0.1 * joined(gradient)
    trainer = trainer_for(model, keywords={"eval_plan": "plan", "loss_by_source": True})
    found = trained(trainer)
    assert_alike(trainer.state.log_history[0]["loss/pairs"], loss.item())
    assert_alike(found, (joined([loss]), weights, model(**TorchLoader("plan").nth(0)).loss.item()))


def train_on_two_ranks():
    return trained(trainer_for(gradient_accumulation_steps=2, ddp_backend="gloo"))


def test_two_ranks_share_each_step_once_and_one_rank_can_take_over():
    expected = trained_one_by_one(tiny())
    for found in on_ranks(2, train_on_two_ranks):
        assert_alike(found, expected)
    assert_alike(trained(trainer_for(), "run/checkpoint-2"), expected)


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_a_resume_reads_nothing_that_came_before(restores_callbacks):
    expected = trained(trainer_for())
    np.load("plan/checksums.npy", mmap_mode="r+")[:16] = 0  # A replay would stop at these rows.
    for step in (2, 3):  # The second checkpoint is from the run that was itself resumed.
        trainer = trainer_for(restore_callback_states_from_checkpoint=restores_callbacks)
        assert_alike(trained(trainer, f"run/checkpoint-{step}"), expected)
    with pytest.raises(PlanfeedError, match="does not match its checksum"):
        trainer_for().train()


def test_a_finished_run_goes_on_into_a_longer_plan_whose_steps_vary():
    first = {"steps": 2, "micro_batch_size": 2}
    plan_records(records(200), stages=[first], **SHAPE)
    trainer_for().train()
    second = {"steps": 2, "seq_len": 32, "global_batch_size": 4, "micro_batch_size": 1}
    plan_records(records(200), stages=[first, second], mix={"data": 1}, **SHAPE)
    assert_alike(trained(trainer_for(), True), trained_one_by_one(tiny()))


def test_a_resume_on_other_data_is_refused():
    trainer_for(max_steps=2).train()
    plan_records(records(50), seed=1, **SHAPE)
    with pytest.raises(PlanfeedError, match="other steps before step 2"):
        trainer_for().train(resume_from_checkpoint=True)


def test_a_checkpoint_of_a_plain_trainer_is_refused():
    examples = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
    Trainer(tiny(), arguments(), train_dataset=examples).train()
    with pytest.raises(PlanfeedError, match="not from a PlanTrainer"):
        trainer_for().train(resume_from_checkpoint=True)


def test_evaluation_takes_other_plans_ordinary_datasets_and_metrics():
    def count_targets(prediction):
        return {"targets": int((prediction.label_ids != -100).sum())}

    examples = [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}]
    datasets = {"plan": "val", "plain": examples}
    trainer = trainer_for(
        keywords={"eval_plan": None, "eval_dataset": datasets, "compute_metrics": count_targets}
    )
    rows, metrics = [row for step in steps_of("val") for row in step], trainer.evaluate()
    assert metrics["eval_plan_targets"] == sum(len(piece) - 1 for piece in slices_in(rows))
    assert_alike(metrics["eval_plan_loss"], loss_one_by_one(tiny(), rows).item())
    assert_alike(metrics["eval_plain_loss"], loss_one_by_one(tiny(), [[[1, 2, 3]]]).item())


def test_both_plans_may_be_at_urls(tmp_path):
    expected, url = trained_one_by_one(tiny()), f"memory://{tmp_path.name}"
    for name in "plan", "val", ".planfeed":
        fsspec.filesystem("memory").put(name, f"{url}/{name}", recursive=True)
        shutil.rmtree(name)
    assert_alike(trained(trainer_for(keywords={"plan": f"{url}/plan", "eval_plan": f"{url}/val"})), expected)


def test_loader_options_reach_both_plans():
    expected = trained_one_by_one(tiny())
    shutil.move(".planfeed", "moved")
    assert_alike(trained(trainer_for(keywords={"loader_options": {"store": "moved"}})), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradient_accumulation_steps": 2}, "have 8 rows.* 2 x 2 x 1 = 4.* gradient_accumulation_steps=4"),
        ({"per_device_train_batch_size": 3}, "Set per_device_train_batch_size=2 and"),
        ({"max_steps": 5}, "the plan has 4 steps"),
        ({"num_train_epochs": 3}, "Set num_train_epochs=1"),
        ({"ignore_data_skip": True}, "ignore_data_skip"),
        ({"batch_eval_metrics": True, "eval_strategy": "steps"}, "batch_eval_metrics"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"keywords": {"train_dataset": [{"input_ids": [1]}]}}, "would ignore train_dataset"),
        ({"keywords": {"eval_dataset": [{"input_ids": [1]}]}}, "not both"),
    ],
)
def test_settings_that_contradict_the_plan_are_refused(settings, message):
    with pytest.raises(PlanfeedError, match=message):
        trainer_for(**settings)


@pytest.mark.parametrize(
    ("micro_batch_size", "message"),
    [(2, "from 2 to 4 batches"), (None, "per_device_train_batch_size=4 and gradient_accumulation_steps=1")],
)
def test_a_ramp_that_the_trainer_cannot_follow_is_refused(micro_batch_size, message):
    ramp = {"start": 4, "end": 8, "increment": 4, "every_steps": 1}
    plan_records(records(50), seq_len=16, global_batch_size=ramp, micro_batch_size=micro_batch_size)
    with pytest.raises(PlanfeedError, match=message):
        trainer_for()


def test_the_example_learns_and_goes_on_from_its_checkpoint():
    def evaluations():
        lines = [line for line in example("train_transformers.py").splitlines() if "'eval_loss'" in line]
        return [float(ast.literal_eval(line)["eval_loss"]) for line in lines]

    shutil.rmtree("plan")
    example("make_plans.py")
    halfway, last = evaluations()
    assert last < halfway < 3.5
    shutil.rmtree("llama/checkpoint-100")
    assert evaluations() == [last]


def test_the_docs_example_trains_and_evaluates():
    plan_records(records(200), seq_len=16, global_batch_size=32)
    shutil.copytree("val", "plan-val")
    scope = {"model": tiny()}
    exec(block_with("docs/trainers.md", "with_plan(Trainer)("), scope)
    assert scope["trainer"].state.global_step == len(steps_of()) > 1
    assert scope["trainer"].evaluate()["eval_loss"] > 0


def test_the_fine_tuning_example_learns_and_saves_its_model():
    write_tokenizer("qwen", "model")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes)).save_pretrained("model")
    write_jsonl("chats.jsonl", [{"messages": chat("the weather", "fine")}] * 200)
    printed = example("fine_tune.py", "chats.jsonl", "--model", "model", "--seq-len", 128)
    first, *_, last = (float(line.split()[-1]) for line in printed.splitlines())
    assert last < first == pytest.approx(np.log(512), abs=0.5)
    assert AutoModelForCausalLM.from_pretrained("tuned").config.hidden_size == 64
