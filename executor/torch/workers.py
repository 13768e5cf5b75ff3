"""A loader as the dataset of a `DataLoader`, whose workers each have a copy and share out the batches."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map  # as torch's docs import it

from planfeed.executor.batch import Batch
from planfeed.executor.loader import Loader
from planfeed.executor.ranks import check_still_alone
from planfeed.executor.torch.device import with_values
from planfeed.formats.errors import PlanfeedError

# Indexes into the memory that a loader shares with its workers' copies.
_WORKERS_HAVE_RUN = 0  # If set, the parent's position is out of date.
_A_WORKER_HAS_ENDED = 1  # If set, that worker's start point is back at 0.
_PARENT_START = 2  # the parent's start point after its latest seek


class WorkerLoader(Loader, IterableDataset[Batch]):
    """Of n workers, worker w gives batches w, w + n, ... counted from where the loop began."""

    _OWN_ATTRIBUTES = Loader._OWN_ATTRIBUTES | {"_origin", "_parent_start", "_has_looped", "_shared"}

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._origin = 0  # where the loop began: before the start point, if this worker resumed mid-loop
        self._parent_start = 0  # the parent's start point when this copy was made
        self._has_looped = False  # in this worker
        # The copies share nothing else. It is used only to refuse what would be out of date.
        with torch.inference_mode(False):
            self._shared = torch.zeros(3, dtype=torch.int64, device="cpu")
        self._shared.share_memory_()  # type: ignore[no-untyped-call]

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        self._shared[_WORKERS_HAVE_RUN] = worker is not None
        if worker is None:
            return super().__iter__()
        if self._tracer:
            raise PlanfeedError(
                "trace= cannot work in a DataLoader's worker, which does not know what was trained on. Use "
                "num_workers=0, or loop over the TorchLoader itself."
            )
        if self._is_taken_as_alone:
            check_still_alone()
        self._position = self._start
        self._origin = min(self._origin, self._start)
        first = self._start + (self._origin + worker.id - self._start) % worker.num_workers
        return self._worker_loop(range(first, len(self), worker.num_workers))

    def state_dict(self, *, after: int | Batch | None = None) -> dict[str, Any]:
        """The position after the last batch handed over, after a given batch, or after that many."""
        if isinstance(after, Batch):
            after = self._schedule.number(after.step, after.micro_step) + 1
        state = super().state_dict(after=after)
        if after is None and get_worker_info() is not None:
            return {**state, "worker": {"batch": self._position, "origin": self._origin}}
        if after is None and self._shared[_WORKERS_HAVE_RUN]:
            raise PlanfeedError(
                "DataLoader workers read from copies of this loader, so it cannot know how far training has "
                "come. Pass the last batch that was trained on: state_dict(after=batch)."
            )
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from the state of a loader, or of a `StatefulDataLoader` with any number of workers."""
        if get_worker_info() is None or "worker" not in state_dict:
            super().load_state_dict(_furthest_state(state_dict))
            return
        try:
            # Under `bake --steps` this position may lie before the baked steps, though the worker's next
            # batch is among them. So it skips the check that `Loader.load_state_dict` makes.
            self._move(self._batch_after(state_dict))
            if self._start != state_dict["worker"]["batch"]:
                raise PlanfeedError("The state is from another data-parallel or micro-batch size.")
        except PlanfeedError as error:
            raise PlanfeedError(
                f"{error} To resume on another mesh, load the state into the TorchLoader instead of the "
                "StatefulDataLoader."
            ) from error
        self._origin = state_dict["worker"]["origin"]

    def _worker_loop(self, numbers: range) -> Iterator[Batch]:
        """Yield this worker's batches, unless the parent or another worker has moved meanwhile."""
        if self._has_looped and self._start and self._shared[_A_WORKER_HAS_ENDED]:
            raise PlanfeedError(
                "The last loop was left so near its end that some persistent workers would now begin at step "
                "0, and others at the start point. Seek, and make a new DataLoader."
            )
        self._has_looped = True
        with closing(self._reader().read_ahead(self._schedule, numbers.step)) as read_ahead:
            for number in numbers:
                self._shared[_WORKERS_HAVE_RUN] = True
                if self._parent_start != self._shared[_PARENT_START]:
                    raise PlanfeedError(
                        "The loader was moved after the workers took their copies of it. Leave the loop, "
                        "seek, and make a new DataLoader."
                    )
                read_ahead.before(number)
                batch = self.nth(number)
                self._position = number + 1
                yield batch
        self._start = 0
        self._shared[_A_WORKER_HAS_ENDED] = True

    def _save(self) -> dict[str, Any]:
        return super()._save() | {
            "origin": self._origin,
            "parent_start": self._parent_start,
            "has_looped": self._has_looped,
            "shared": self._shared,
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        super()._restore(saved)
        self._origin = saved["origin"]
        self._parent_start = saved["parent_start"]
        self._has_looped = saved["has_looped"]
        # A worker's copy is in shared memory already, but a copy by `deepcopy` or `pickle` is not.
        self._shared = saved["shared"].share_memory_()

    def _move(self, number: int) -> None:
        super()._move(number)
        self._origin = number
        if get_worker_info() is None:
            self._parent_start = self._shared[_PARENT_START] = number
            self._shared[_WORKERS_HAVE_RUN] = self._shared[_A_WORKER_HAS_ENDED] = False


def _stack(batches: Sequence[Batch], **_: object) -> Batch:
    """Stack batches as a `DataLoader` with a `batch_size` does, and warn of what that does to them."""
    warnings.warn(
        "DataLoader(batch_size=) stacks planfeed's batches, which are whole already. That adds a dimension, "
        "and the stack has only the first batch's `ends_step` and `loss_scale`. Pass batch_size=None, and "
        "give the loader micro_batch_size=.",
        stacklevel=1,
    )
    return with_values(batches[0], default_collate(list(map(dict, batches))))


default_collate_fn_map[Batch] = _stack


def _furthest_state(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Find the loader's state inside a `StatefulDataLoader`'s. Any other state is returned as it is.

    Each worker's state is from its last batch that was handed over, so the furthest one is right.
    """
    if not isinstance(saved, Mapping) or "_iterator_finished" not in saved:
        return saved
    if saved.get("_steps_since_snapshot"):
        raise PlanfeedError(
            "The state was saved between two snapshots, so only a StatefulDataLoader with as many workers "
            "can load it. Save with snapshot_every_n_steps=1 to be free of that."
        )
    return max(_states_in(saved), key=lambda state: (state["step"], state["micro_step"]), default=saved)


def _states_in(saved: object) -> Iterator[Mapping[str, Any]]:
    """Yield every loader state in some nested dicts."""
    if isinstance(saved, Mapping):
        if {"step", "micro_step", "digest"} <= saved.keys():
            yield saved
        else:
            for part in saved.values():
                yield from _states_in(part)
