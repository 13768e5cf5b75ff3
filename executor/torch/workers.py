"""A loader as the dataset of a `DataLoader`, whose workers each have a copy and take turns."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from planfeed.executor.batch import Batch
from planfeed.executor.loader import Loader
from planfeed.executor.ranks import check_still_alone
from planfeed.formats.errors import PlanfeedError

# The places in the memory that a loader shares with its workers.
_WORKERS_HAVE_RUN, _ONE_HAS_ENDED, _SOUGHT_IN_PARENT = range(3)


class WorkerLoader(Loader, IterableDataset[Batch]):
    """Of n workers, worker w gives batches w, w + n, ... counted from where the loop began."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._origin = 0  # where the loop began, which is before the start point if a worker has resumed it
        self._sought = 0  # the last start point that was set outside a worker
        self._has_looped = False  # in this worker
        # All that passes between the copies. It serves only to refuse answers that would be out of date.
        with torch.inference_mode(False):
            self._shared = torch.zeros(3, dtype=torch.int64, device="cpu")
        self._shared.share_memory_()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # A worker's copy is shared already, but not one by `deepcopy` or `pickle`.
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
        self._position, self._origin = self._start, min(self._origin, self._start)
        first = self._start + (self._origin + worker.id - self._start) % worker.num_workers
        return self._turns(range(first, len(self), worker.num_workers))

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
        """Go on from a loader's state, or from that of a `StatefulDataLoader` with any number of workers."""
        if get_worker_info() is None or "worker" not in state_dict:
            super().load_state_dict(_furthest(state_dict))
            return
        try:
            super().load_state_dict(state_dict)
            if self._start != state_dict["worker"]["batch"]:
                raise PlanfeedError("The state is from another data-parallel or micro-batch size.")
        except PlanfeedError as error:
            raise PlanfeedError(
                f"{error} To resume on another mesh, load the state into the TorchLoader instead of the "
                "StatefulDataLoader."
            ) from error
        self._origin = state_dict["worker"]["origin"]

    def _turns(self, numbers: range) -> Iterator[Batch]:
        if self._has_looped and self._start and self._shared[_ONE_HAS_ENDED]:
            raise PlanfeedError(
                "The last loop was left so near its end that some persistent workers would now begin at step "
                "0, and others at the start point. Seek, and make a new DataLoader."
            )
        self._has_looped = True
        with closing(self._read_ahead(numbers.step)) as ahead:
            for number in numbers:
                self._shared[_WORKERS_HAVE_RUN] = True
                if self._sought != self._shared[_SOUGHT_IN_PARENT]:
                    raise PlanfeedError(
                        "The loader was moved after the workers took their copies of it. Leave the loop, "
                        "seek, and make a new DataLoader."
                    )
                ahead.before(number)
                batch = self.nth(number)
                self._position = number + 1
                yield batch
        self._start, self._shared[_ONE_HAS_ENDED] = 0, True

    def _move(self, number: int) -> None:
        super()._move(number)
        self._origin = number
        if get_worker_info() is None:
            self._sought = self._shared[_SOUGHT_IN_PARENT] = number
            self._shared[_WORKERS_HAVE_RUN] = self._shared[_ONE_HAS_ENDED] = False


def _furthest(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A `StatefulDataLoader` keeps each worker's state as of the last batch of its that was handed over."""
    if not isinstance(saved, Mapping) or "_iterator_finished" not in saved:  # It is not one of theirs.
        return saved
    if saved.get("_steps_since_snapshot"):
        raise PlanfeedError(
            "The state was saved between two snapshots, so only a StatefulDataLoader with as many workers "
            "can load it. Save with snapshot_every_n_steps=1 to be free of that."
        )
    return max(_states_in(saved), key=lambda state: (state["step"], state["micro_step"]), default=saved)


def _states_in(saved: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(saved, Mapping):
        if {"step", "micro_step", "digest"} <= saved.keys():
            yield saved
        else:
            for part in saved.values():
                yield from _states_in(part)
