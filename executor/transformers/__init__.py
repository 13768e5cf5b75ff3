"""Hugging Face trainers that read a plan. Start with trainer.py.

trainer.py        `with_plan`, and the Trainer's hooks that it overrides
trl.py            what TRL's trainers need besides
settings.py       the trainer's settings that contradict a plan
loaders.py        batches in the form that a trainer takes, each with its share of the loss
loss.py           weighting a batch's loss by that share
source_losses.py  the loss of each source, for the log
position.py       the loader's state in a checkpoint
isolation.py      whether a model keeps packed records apart
"""

from planfeed.executor.transformers.isolation import keeps_records_apart
from planfeed.executor.transformers.position import PlanPosition as PlanPosition  # importable here in 0.1.0
from planfeed.executor.transformers.trainer import PlanTrainer, with_plan

__all__ = ["PlanTrainer", "keeps_records_apart", "with_plan"]
