"""The recipes for Lightning and plain accelerate in docs/trainers.md. The oracle never packs."""

import random
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from support import block_with, plan_records, steps_of
from support.ranks import on_ranks
from torch.utils.data import DataLoader

from planfeed.executor.lightning import FollowPlan
from planfeed.executor.torch import TorchLoader
from planfeed.formats import PlanfeedError

PAGE = "docs/trainers.md"
STEPS = 4
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def make_plan(**config):
    draw = random.Random(0)
    records = [draw.choices(range(50), k=draw.choice([1, 2, 3, 5, 9, 14, 20])) for _ in range(50)]
    plan_records(records, **{"seq_len": 16, "global_batch_size": 8, "micro_batch_size": 2} | config)


@pytest.fixture(autouse=True)
def four_steps(in_own_folder, monkeypatch):
    """The last step is mostly empty rows, so some of its batches have no target."""
    make_plan(drop_last=False)
    assert len(steps_of()) == STEPS
    assert steps_of()[-1].count([]) >= 4
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Tiny(torch.nn.Module):
    """Predicts the next token from a token and its position."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = torch.nn.Embedding(50, 8)
        self.positions = torch.nn.Embedding(16, 8)
        self.head = torch.nn.Linear(8, 50)

    def forward(self, input_ids, position_ids):
        return self.head(torch.tanh(self.tokens(input_ids) + self.positions(position_ids)))


def optimizer_of(model):
    """Unlike Adam's, its updates show a wrong scale. Its momentum must come back from a checkpoint."""
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def trained_one_by_one():
    """Each step's mean loss, and the last weights, with each record given to the model alone."""
    model, losses = Tiny(), []
    optimizer = optimizer_of(model)
    for rows in steps_of():
        pieces = [torch.tensor(piece) for row in rows for piece in row]
        logits = torch.cat([model(piece, torch.arange(len(piece)))[:-1] for piece in pieces])
        loss = F.cross_entropy(logits, torch.cat([piece[1:] for piece in pieces]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, weights_of(model)


class Preempted(Exception):
    pass


class SummedLoss:
    """The recipes' `summed_loss`. It records each batch's sum, and fails at batch `fails_at` of its run."""

    def __init__(self, fails_at=None):
        self.sums = []
        self.fails_at = fails_at

    def __call__(self, model, batch):
        if len(self.sums) == self.fails_at:
            raise Preempted
        logits = model(batch["input_ids"], batch["position_ids"])
        loss = F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="sum")
        self.sums.append(loss.item())
        return loss


def assert_follows_the_oracle(ranks, first_step=0):
    """`ranks` has each rank's sums and last weights, from a run that began at `first_step`."""
    losses, weights = trained_one_by_one()
    targets = torch.tensor([sum(len(piece) - 1 for row in rows for piece in row) for rows in steps_of()])
    sums = sum(torch.tensor(each).reshape(STEPS - first_step, -1).sum(1) for each, _ in ranks)
    assert (sums / targets[first_step:]).tolist() == pytest.approx(losses[first_step:], abs=1e-5)
    for _, found in ranks:
        torch.testing.assert_close(found, weights, atol=1e-5, rtol=0)


def in_lightning(checkpoint=None, fails_at=None, more_callbacks=(), train_dataloader=None, **settings):
    """Run the recipe, with `settings` in place of its Trainer's. Returns the sums and the last weights."""
    model, summed_loss = Tiny(), SummedLoss(fails_at)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks > 1:
        settings |= {"strategy": "ddp", "devices": ranks, "plugins": TorchElasticEnvironment()}
    settings = QUIET | {"max_steps": STEPS, "accumulate_grad_batches": 4 // ranks} | settings

    def trainer(callbacks, **given):
        return real(callbacks=[*callbacks, *more_callbacks], **given | settings)

    scope = {"model": model, "summed_loss": summed_loss, "checkpoint": checkpoint, "TorchLoader": TorchLoader}
    scope["optimizer_of"] = optimizer_of
    if train_dataloader:
        scope["TorchLoader"] = train_dataloader
    real = L.Trainer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(L, "Trainer", trainer)
        exec(block_with(PAGE, "LightningModule"), scope)
    return summed_loss.sums, weights_of(model)


def at_every_step(folder="saved"):
    return [ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)]


@pytest.mark.parametrize("rows", [8, 2, 1])
def test_lightning_follows_the_oracle_with_any_accumulation(rows):
    make_plan(drop_last=False, micro_batch_size=rows)
    assert_follows_the_oracle([in_lightning(accumulate_grad_batches=8 // rows)])


@pytest.mark.parametrize("prefetch", [{"prefetch": 0}, {"prefetch": 4, "device": "cpu"}])
def test_lightning_resumes_to_the_same_weights(prefetch):
    loader = {"train_dataloader": lambda *plan, **options: TorchLoader(*plan, **options, **prefetch)}
    sums, weights = in_lightning(more_callbacks=at_every_step(), **loader)
    resumed_sums, resumed_weights = in_lightning("saved/step=2.ckpt", **loader)
    assert resumed_sums == sums[8:]
    assert torch.equal(resumed_weights, weights)


def test_lightning_resumes_from_the_checkpoint_that_it_saves_on_stopping():
    in_lightning(max_steps=1)
    (checkpoint,) = Path("checkpoints").iterdir()
    assert_follows_the_oracle([in_lightning(checkpoint)], first_step=1)


def test_lightning_goes_on_from_the_end_of_a_plan_into_a_longer_one():
    make_plan(stages={"steps": 2})
    in_lightning(max_steps=2)
    (checkpoint,) = Path("checkpoints").iterdir()
    make_plan(stages={"steps": STEPS})
    assert_follows_the_oracle([in_lightning(checkpoint)], first_step=2)


@pytest.mark.parametrize("fails_at", [4, 6, 7])
def test_lightning_does_an_interrupted_step_again_from_its_start(fails_at):
    with pytest.raises(Preempted):
        in_lightning(fails_at=fails_at, more_callbacks=[OnExceptionCheckpoint("saved", "crash")])
    assert_follows_the_oracle([in_lightning("saved/crash.ckpt")], first_step=1)


def test_lightning_resumes_twice():
    """A resumed ModelCheckpoint saves its step again, after the first batch of the next."""
    in_lightning(more_callbacks=at_every_step())
    in_lightning("saved/step=1.ckpt", more_callbacks=at_every_step("again"))
    assert_follows_the_oracle([in_lightning("again/step=1.ckpt")], first_step=1)


def lightning_rank():
    whole = in_lightning(more_callbacks=at_every_step("of-two"))
    return whole, in_lightning("of-two/step=2.ckpt"), in_lightning("of-one/step=2.ckpt")


@pytest.mark.slow
def test_lightning_on_two_ranks_follows_the_oracle_and_resumes_on_any_number():
    in_lightning(more_callbacks=at_every_step("of-one"))
    whole, resumed, from_one = zip(*on_ranks(2, lightning_rank), strict=True)
    assert_follows_the_oracle(whole)
    assert_follows_the_oracle(resumed, first_step=2)
    assert torch.equal(resumed[0][1], whole[0][1])
    assert_follows_the_oracle(from_one, first_step=2)
    assert_follows_the_oracle([in_lightning("of-two/step=2.ckpt")], first_step=2)


def in_a_data_loader(*plan, **options):
    return DataLoader(TorchLoader(*plan, **options), batch_size=None)


def moved(*plan, **options):
    loader = TorchLoader(*plan, **options)
    loader.seek(1)
    return loader


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches is 2, and a step of the plan has 4"),
        ({"max_steps": -1, "max_epochs": 3}, "Epochs belong in the plan"),
        ({"max_steps": 5}, "max_steps is 5, and the plan has 4 steps"),
        ({"limit_train_batches": 6}, "allows 6 of the 16 batches"),
        ({"train_dataloader": in_a_data_loader}, "gave a DataLoader"),
        ({"train_dataloader": moved}, "batch 0 of step 1, and Lightning is at the start of step 0"),
    ],
)
def test_lightning_settings_that_would_change_the_steps_are_refused_before_any_batch(settings, message):
    with pytest.raises(PlanfeedError, match=message):
        in_lightning(fails_at=0, **settings)


def test_lightning_refuses_steps_of_different_numbers_of_batches():
    make_plan(stages=[{"steps": 2, "mix": {"data": 1}, "global_batch_size": size} for size in (8, 4)])
    with pytest.raises(PlanfeedError, match="from 2 to 4 batches"):
        in_lightning()


class TwoOptimizers(L.LightningModule):
    def __init__(self, counts_both):
        super().__init__()
        self.model, self.summed_loss = Tiny(), SummedLoss()
        self.counts_both = counts_both
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.summed_loss(self.model, batch) * batch["loss_scale"])
        for optimizer in self.optimizers()[0], self.optimizers(use_pl_optimizer=self.counts_both)[1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        embeddings = torch.nn.ModuleList([self.model.tokens, self.model.positions])
        return optimizer_of(embeddings), optimizer_of(self.model.head)


def test_lightning_may_count_the_steps_of_only_one_optimizer():
    def fit(module):
        trainer = L.Trainer(max_steps=STEPS, callbacks=FollowPlan(), **QUIET)
        trainer.fit(module, TorchLoader("plan", micro_batch_size=8, extra_outputs=["loss_scale"]))
        return module.summed_loss.sums, weights_of(module.model)

    with pytest.raises(PlanfeedError, match="global_step is 2 after 1 of the plan's steps"):
        fit(TwoOptimizers(counts_both=True))
    assert_follows_the_oracle([fit(TwoOptimizers(counts_both=False))])


def test_lightnings_quick_trial_still_runs():
    assert len(in_lightning(fast_dev_run=2)[0]) == 2


def test_a_trainer_that_has_not_trained_can_save():
    class Idle(L.LightningModule):
        def validation_step(self, batch):
            pass

    trainer = L.Trainer(callbacks=FollowPlan(), **QUIET)
    trainer.validate(Idle(), TorchLoader("plan"), verbose=False)
    trainer.save_checkpoint("idle.ckpt")
    assert torch.load("idle.ckpt")["global_step"] == 0


def in_accelerate(checkpoint=None, fails_at=None):
    model, summed_loss = Tiny(), SummedLoss(fails_at)
    scope = {"model": model, "optimizer": optimizer_of(model), "summed_loss": summed_loss}
    scope |= {"checkpoint": checkpoint, "TorchLoader": TorchLoader, "save_every": 1}
    exec(block_with(PAGE, "register_for_checkpointing"), scope)
    return summed_loss.sums, weights_of(model)


@pytest.mark.parametrize(("rows", "launched_with"), [(8, 1), (2, 1), (2, 4), (1, 3)])
def test_accelerate_follows_the_oracle_with_any_accumulation(rows, launched_with, monkeypatch):
    make_plan(drop_last=False, micro_batch_size=rows)
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", str(launched_with))
    assert_follows_the_oracle([in_accelerate()])


def test_accelerate_resumes_to_the_same_weights():
    sums, weights = in_accelerate()
    shutil.rmtree("run")
    with pytest.raises(Preempted):
        in_accelerate(fails_at=10)
    resumed_sums, resumed_weights = in_accelerate("run/2")
    assert resumed_sums == sums[8:]
    assert torch.equal(resumed_weights, weights)


def error_when_prepared(dispatch_batches=None, **options):
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch_batches))
    batches = accelerator.prepare(DataLoader(TorchLoader("plan"), **{"batch_size": None} | options))
    with pytest.raises(PlanfeedError) as caught:
        next(iter(batches))
    return str(caught.value)


def accelerate_rank():
    whole = in_accelerate()
    dist.barrier()
    shutil.copytree("run/2", kept := f"kept-{dist.get_rank()}")
    errors = [
        error_when_prepared(),
        error_when_prepared(dispatch_batches=False, batch_size=1),
        error_when_prepared(num_workers=1, multiprocessing_context="spawn"),
    ]
    dist.barrier()
    return whole, in_accelerate(kept), errors


@pytest.mark.slow
def test_accelerate_on_two_ranks_follows_the_oracle_and_is_refused_a_second_sharding():
    whole, resumed, errors = zip(*on_ranks(2, accelerate_rank), strict=True)
    assert_follows_the_oracle(whole)
    assert_follows_the_oracle(resumed, first_step=2)
    assert all("would share that out again" in error for of_rank in errors for error in of_rank)


def test_one_process_is_warned_that_a_prepared_data_loader_reads_ahead():
    loader = TorchLoader("plan")
    batches = iter(Accelerator().prepare(DataLoader(loader, batch_size=None)))
    with pytest.warns(UserWarning, match="would skip a batch"):
        next(batches)
    assert loader.state_dict() == loader.state_dict(after=2)
