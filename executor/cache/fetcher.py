"""Blocks from the cache, or else fetched by whichever rank of the node first claims them."""

import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from planfeed.executor.cache.blocks import Blocks
from planfeed.executor.cache.eviction import Cache, cut_pieces
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import in_parallel

_REQUESTS_AT_ONCE = 32
# A run is cut at a part of the cache's size, within these bytes.
_RUNS_PER_CACHE, _SHORTEST_RUN, _LONGEST_RUN = 16, 1 << 16, 4 << 20
_POLL_SECONDS = 0.002


class _NoRoomError(Exception):
    pass


class Supply:
    def __init__(self, blocks: Blocks, cache: Cache, patience: float) -> None:
        """`patience` is the seconds to wait for a block that another has claimed, who may hang."""
        self.blocks, self.cache, self._patience = blocks, cache, patience
        self._reserved, self._lock = 0, threading.Lock()

    def gather(self, pieces: Array) -> bytes:
        """Their bytes, end to end. This works with a cache of any size, even none."""
        found = self.cache.get(pieces)
        deadline = time.monotonic() + self._patience
        while missing := [number for number, data in enumerate(found) if data is None]:
            fetched: dict[int, bytes] = {}
            fetch = partial(self._fetch, insists=time.monotonic() > deadline)
            for some in in_parallel(fetch, self._runs(pieces[missing]), _REQUESTS_AT_ONCE):
                fetched |= some
            if not fetched:
                time.sleep(_POLL_SECONDS)
            for number, data in zip(missing, cut_pieces(pieces[missing], fetched), strict=True):
                found[number] = data
            missing = [number for number in missing if found[number] is None]  # Others may have fetched them.
            for number, data in zip(missing, self.cache.get(pieces[missing]), strict=True):
                found[number] = data
        return b"".join(filter(None, found))

    def fetch_ahead(
        self, pieces: Array, later: Array, spare: Callable[[int], int], is_stopped: Callable[[], bool]
    ) -> bool:
        """Bring their blocks into the cache, the earliest rows' first. False if it runs out of room.

        Those of `later` pieces come too, if that takes no request of their own. `spare(row)` gives the steps
        within which nothing that is needed may make way for that row.
        """
        due, is_full = self._missing(distinct(pieces)), False
        if len(due) and len(later):
            neighbours = self._in_runs_with(due, distinct(np.concatenate([due, later])))
            due = self._in_runs_with(due, self._missing(neighbours))  # A block that is there ends a run.

        def fetch(run: Array) -> None:
            nonlocal is_full
            if not (is_full or is_stopped()):
                try:
                    self._fetch(run, spare(int(run["row"].min())))
                except _NoRoomError:
                    is_full = True

        in_parallel(fetch, self._runs(due), _REQUESTS_AT_ONCE)
        return not is_full

    def hold(self, pieces: Array) -> bool:
        """Have their blocks in the cache, even those that others are fetching. False if they do not fit."""
        if not self.fetch_ahead(pieces, pieces[:0], lambda _: 0, lambda: False):
            return False
        self.gather(self._missing(pieces))
        return not len(self._missing(pieces))

    def _missing(self, pieces: Array) -> Array:
        return np.asarray(pieces[np.array([not self.cache.has(key) for key in pieces["key"].tolist()], bool)])

    def _fetch(self, run: Array, spare: int | None = None, *, insists: bool = False) -> dict[int, bytes]:
        """The blocks of a run that are neither in the cache nor on their way there. All, if it `insists`."""
        claimed: list[int] = []
        fetched: dict[int, bytes] = {}
        try:
            claimed.extend(key for key in run["key"].tolist() if self.cache.claim(key))
            ours = [key for key in claimed if not self.cache.has(key)]
            for own in self._runs(run if insists else run[np.isin(run["key"], ours)]):
                fetched |= self._download(own, spare)
        finally:
            for key in claimed:
                self.cache.release(key)
        return fetched

    def _download(self, run: Array, spare: int | None) -> dict[int, bytes]:
        """A run that is not yet due has a `spare`, and first reserves its room, lest it come in vain.

        The reservation ends as the blocks go in: to count them twice would evict others for nothing.
        """
        cost = sum(map(self.cache.cost, (run["last"] - run["first"]).tolist())) if spare is not None else 0
        with self._lock:
            if spare is not None and not self.cache.make_room(self._reserved + cost, spare):
                raise _NoRoomError
            self._reserved += cost
        blocks: dict[int, bytes] = {}
        try:
            blocks = dict(zip(run["key"].tolist(), self.blocks.download(run), strict=True))
        finally:
            with self._lock:
                self._reserved -= cost
                self.cache.put(blocks)
        return blocks

    def _runs(self, pieces: Array) -> list[Array]:
        """A piece of each block, in runs that one request can fetch, the earliest row's first."""
        blocks = distinct(pieces)
        runs = np.split(blocks, np.flatnonzero(np.diff(self._run_numbers(blocks))) + 1) if len(blocks) else []
        return sorted(runs, key=lambda run: int(run["row"].min()))

    def _in_runs_with(self, due: Array, blocks: Array) -> Array:
        """Those of some distinct blocks that share a run with one that is due."""
        runs = self._run_numbers(blocks)
        return np.asarray(blocks[np.isin(runs, runs[np.isin(blocks["key"], due["key"])])])

    def _run_numbers(self, blocks: Array) -> Array:
        run_bytes = min(_LONGEST_RUN, max(_SHORTEST_RUN, self.cache.capacity // _RUNS_PER_CACHE))
        part = blocks["first"] // run_bytes
        is_apart = (np.diff(blocks["key"]) != 1) | (np.diff(blocks["file"]) != 0) | (np.diff(part) != 0)
        return np.append(0, is_apart.cumsum())[: len(blocks)]


def distinct(pieces: Array) -> Array:
    """The first piece of each block, by key."""
    return np.asarray(pieces[np.unique(pieces["key"], return_index=True)[1]])
