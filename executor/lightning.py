"""Keeping a Lightning run on its plan's steps."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from planfeed.executor.torch import TorchLoader
from planfeed.executor.torch.accumulation import batches_in_each_step
from planfeed.formats.errors import PlanfeedError

__all__ = ["FollowPlan"]


class FollowPlan(Callback):  # type: ignore[misc]
    """Makes each of Lightning's optimizer steps one whole step of the plan, also after a resume.

    Lightning ends a step, and the epoch, by its own count of batches. This refuses settings under which that
    count would disagree with the loader, and sets it anew on resuming.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = trainer.train_dataloader
        if not isinstance(loader, TorchLoader):
            raise PlanfeedError(
                f"train_dataloader() gave a {type(loader).__name__}, and FollowPlan needs the TorchLoader "
                "itself. It reads ahead on a thread, so it needs no DataLoader."
            )
        _check_accumulation(trainer, loader)
        _check_end(trainer, loader)
        _check_start(trainer, loader)
        # The checkpoint's count may be from inside a step, or from steps of another number of batches.
        progress = trainer.fit_loop.epoch_loop.batch_progress
        progress.increment_by(_batches_trained(trainer) - progress.current.processed)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Check `global_step`, from which a checkpoint gets its place in the plan."""
        steps = (batch_idx + 1) // trainer.accumulate_grad_batches
        if trainer.global_step != steps and not trainer.fast_dev_run:
            raise PlanfeedError(
                f"Lightning's global_step is {trainer.global_step:,} after {steps:,} of the plan's steps, so "
                "a resume would skip or repeat data. It counts every optimizer's steps. Step one optimizer "
                "once in each step, and take any others from self.optimizers(use_pl_optimizer=False)."
            )

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Save the position at the start of the current step, since a checkpoint holds no gradients."""
        loader = trainer.train_dataloader
        if isinstance(loader, TorchLoader):
            position = loader.state_dict(after=_batches_trained(trainer))
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [position]


def _batches_trained(trainer: Trainer) -> int:
    """The number of this rank's batches in the steps that the optimizer has taken."""
    return int(trainer.global_step * trainer.accumulate_grad_batches)


def _check_accumulation(trainer: Trainer, loader: TorchLoader) -> None:
    count = batches_in_each_step(loader)
    if trainer.accumulate_grad_batches != count:
        raise PlanfeedError(
            f"accumulate_grad_batches is {trainer.accumulate_grad_batches}, and a step of the plan has "
            f"{count} batches on each rank. Set it to {count}, or change micro_batch_size."
        )


def _check_end(trainer: Trainer, loader: TorchLoader) -> None:
    if not 0 <= trainer.max_steps <= loader.num_steps:
        raise PlanfeedError(
            f"max_steps is {trainer.max_steps}, and the plan has {loader.num_steps:,} steps. Set max_steps "
            "to at most that, in place of max_epochs. Epochs belong in the plan."
        )
    needed = trainer.max_steps * trainer.accumulate_grad_batches
    if trainer.num_training_batches < needed and not trainer.fast_dev_run:
        raise PlanfeedError(
            f"limit_train_batches allows {trainer.num_training_batches:,} of the {needed:,} batches that "
            "max_steps takes, so Lightning would repeat them. Leave it out, and lower max_steps."
        )


def _check_start(trainer: Trainer, loader: TorchLoader) -> None:
    position = loader.state_dict()
    if (position["step"], position["micro_step"]) != (trainer.global_step, 0):
        raise PlanfeedError(
            f"The loader is at batch {position['micro_step']} of step {position['step']:,}, and Lightning is "
            f"at the start of step {trainer.global_step:,}. Resume with ckpt_path= from a checkpoint that "
            "was saved under FollowPlan, and do not move the loader. For a new run, load only the weights."
        )
