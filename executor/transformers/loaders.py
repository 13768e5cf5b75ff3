"""Loaders whose batches are in the form that a trainer takes, and carry their share of the loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from planfeed.executor.batch import Batch
from planfeed.executor.collate.outputs import ENCODER_DECODER_OUTPUTS, default_outputs, offered_outputs
from planfeed.executor.torch import TorchLoader
from planfeed.executor.torch.conventions import IGNORED
from planfeed.executor.torch.device import Transfer
from planfeed.executor.transformers.source_losses import SourceLosses
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.values import names_in
from planfeed.formats.plan.directory import PathLike
from planfeed.formats.plan.manifest import Manifest

SHARE = "planfeed_loss_share"  # The loaders add this key to each batch, and `weighted_loss` removes it.


@dataclass(frozen=True)
class Share:
    """A batch's part in the loss of its step, or of its evaluation."""

    count: int  # its targets, or its pairs
    weight: float  # of their mean loss
    is_ragged: bool = False  # whether the ranks' batches may hold different numbers of pairs
    source_losses: SourceLosses | None = None
    label_sources: Array | None = None


class TrainerLoader(TorchLoader):
    """What the loaders of all layouts have in common."""

    source_losses: SourceLosses | None = None

    # A Trainer without the hook `get_resumed_dataloader` resumes through accelerate's `skip_first_batches`.
    # That makes a new `DataLoader` from these attributes, and discards its first batches.
    batch_size = None
    drop_last = False
    prefetch_factor = None

    def __init__(self, plan: PathLike, *, evaluates: bool, **options: Any) -> None:
        options.setdefault("uneven", "pad" if evaluates else "error")
        super().__init__(plan, **options)
        self._evaluates = evaluates

    @property
    def dataset(self) -> "_Resumed":
        return _Resumed(self)

    @property
    def rows(self) -> int:
        return self._plan.manifest.rows

    def _weight(self, batch: Batch, count: int, count_in_plan: int) -> float:
        if not self._evaluates:
            return count * batch.loss_scale
        # This turns the Trainer's mean over batches and ranks into the mean over the whole plan.
        return count * len(self) * self.topology.data_parallel_size / max(count_in_plan, 1)


class TokenLoader(TrainerLoader):
    """Batches of packed tokens, flattened, or of an encoder-decoder. Their loss is a mean over targets."""

    def __init__(self, plan: PathLike, manifest: Manifest, *, by_source: bool, **options: Any) -> None:
        is_packed = manifest.layout.is_packed
        asked = names_in("extra_outputs", options.pop("extra_outputs", None) or ())
        needed = () if not by_source else ("slice_id", "slice_source") if is_packed else ("source_id",)
        # Either form leaves out the plan's `batch_columns`, unless `extra_outputs` asks for them.
        form = (
            {"trainer": "transformers"}
            if is_packed
            else {"outputs": default_outputs(ENCODER_DECODER_OUTPUTS)}
        )
        super().__init__(plan, extra_outputs=[*asked, *needed], **form | options)
        self._unasked = set(needed) - set(asked)
        if by_source:
            self.source_losses = SourceLosses(self.sources, options["device"], shifts_labels=is_packed)

    def _transfer(self, batch: Batch) -> Transfer:
        targets = int(np.count_nonzero(batch["labels"] != IGNORED))
        batch[SHARE] = Share(
            targets,
            self._weight(batch, targets, self._plan.manifest.targets),
            source_losses=self.source_losses,
            label_sources=self._label_sources(batch) if self.source_losses and targets else None,
        )
        for name in self._unasked:
            del batch[name]
        return super()._transfer(batch)

    def _label_sources(self, batch: Batch) -> Array:
        """The source of each label. Padding, which has no targets, gets some source's number."""
        if self._plan.manifest.layout.is_packed:
            sources: Array = batch["slice_source"][batch["slice_id"]]
            return sources
        return np.repeat(batch["source_id"].clip(0)[:, None], batch["labels"].shape[1], axis=1)


class PairLoader(TrainerLoader):
    """Batches of one pair a row, as TRL's collators make them. Their loss is a mean over pairs.

    Args:
        keys: What the trainer takes. `margin` is given only in the stages that have this batch column.
        pad_id: The model's, by which a reward model finds the last token of a row.
    """

    def __init__(
        self, plan: PathLike, manifest: Manifest, *, keys: tuple[str, ...], pad_id: int, **options: Any
    ) -> None:
        self._offered = offered_outputs(manifest)
        options.setdefault("outputs", [key for key in keys if key in self._offered])
        options.setdefault("trim", True)
        super().__init__(plan, **options)
        self._takes_margin = "margin" in keys
        self._pad_id = pad_id

    def _transfer(self, batch: Batch) -> Transfer:
        is_filled = batch["attention_mask"].any(axis=1)
        places = len(is_filled) // 2
        pairs = int(is_filled.sum()) // 2
        if not pairs:  # The model must still run, as the other ranks wait for it. This pair has no weight.
            is_filled[[0, places]] = True
            batch["attention_mask"][:, 0] = 1
        # TRL would count empty rows in its means.
        for name, values in batch.items():
            if self._offered[name].per in ("position", "row"):
                batch[name] = values[is_filled]
        batch["input_ids"][batch["attention_mask"] == 0] = self._pad_id
        if self._takes_margin and "margin" in batch:
            batch["margin"] = batch["margin"][:pairs] if pairs else np.zeros(1, np.float32)
        places_in_step = places * self.micro_steps(batch.step) * self.topology.data_parallel_size
        batch[SHARE] = Share(
            pairs,
            self._weight(batch, pairs, self._plan.manifest.records),
            is_ragged=batch.loss_tokens < places_in_step,
        )
        return super()._transfer(batch)


@dataclass
class _Resumed(IterableDataset[Batch | None]):
    """The loader's batches, after a placeholder for each that lies before its start point."""

    loader: TrainerLoader

    def __iter__(self) -> Iterator[Batch | None]:
        return chain(repeat(None, self.loader._start), self.loader)
