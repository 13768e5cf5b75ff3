"""Mix: the streams of the sources become the steps of each stage."""

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.config.run import Ramp, Stage
from planfeed.planner.slices import SLICE, Rows, join
from planfeed.planner.steps.fair_queue import DONE, ITEM, LANE, NEEDS_ROOM, STATE, serve
from planfeed.planner.steps.source_stream import SourceStream
from planfeed.planner.steps.stages import no_steps_error, spans

# Steps are handed on in pieces of about this size.
ROWS_AT_ONCE = 1 << 15
SLICES_AT_ONCE = 1 << 17


class Mixer:
    """Keeps the count of what each source has had, from one stage to the next."""

    def __init__(self, streams: Sequence[SourceStream], source_of_shard: Sequence[str]) -> None:
        self._streams = sorted(streams, key=lambda stream: stream.name)  # Ties go by name.
        self._source_of_shard = source_of_shard
        self._lanes = np.zeros(len(streams), LANE)
        self._heaps = np.zeros((2, len(streams) + 1), ITEM)
        self._state = np.zeros(1, STATE)
        self._mix_by = ""
        self._ramp: int | Ramp = 0
        self._ramped = 0  # steps since the batch size was last set anew
        self._slices = np.empty(SLICES_AT_ONCE, SLICE)

    def steps(self, name: str, stage: Stage, weights: Mapping[str, int]) -> Iterator[tuple[Rows, int]]:
        """The stage's rows, some whole steps at a time, with their size."""
        self._name, self._stage, self._steps = name, stage, 0
        self._weights = np.array([weights.get(stream.name, 0) for stream in self._streams])
        self._rounds = stage.epochs or 0
        if stage.epochs:
            self._lanes["weight"] = 0  # Each round opens them anew.
        elif stage.mix_by != self._mix_by or (self._weights != self._lanes["weight"]).any():
            self._lanes["weight"], self._lanes["served"] = self._weights, 0
        self._mix_by = stage.mix_by

        found = (stage.tokens or 0) // stage.seq_len
        if stage.global_batch_size != self._ramp:  # Else a ramp goes on from where the last stage left it.
            self._ramp, self._ramped = stage.global_batch_size, 0
        for span in spans(stage, self._ramped):
            if (left := (yield from self._span(span.steps, span.global_batch_size))) is not None:
                found = left
                break
        if stage.epochs:
            for number in self._open_lanes():  # `stop_after` came before the end of their round.
                stream = self._streams[number]
                stream.last_round, stream.offered = stream.last_round - 1, stream.taken
        self._ramped += self._steps
        if not self._steps:
            raise no_steps_error(name, stage, found, self._ramped)

    def _span(self, steps: int, batch_size: int) -> Generator[tuple[Rows, int], None, int | None]:
        """Steps of one size. If the last round ends first, returns the number of rows left over."""
        self._batch_size = batch_size
        self._turn = batch_size if self._stage.batching == "per_source" else 1
        self._state["waiting"] = -1
        for number in self._open_lanes():
            self._refill(number)
        while steps:
            boundaries = np.zeros(min(steps, max(1, ROWS_AT_ONCE // batch_size)) * batch_size + 1, np.int64)
            self._slices = np.empty_like(self._slices)  # The last piece may still be in use.
            has_ended = self._fill(boundaries)
            rows = int(self._state["rows"][0])
            if (extra := rows % batch_size) and self._stage.drop_last:
                self._give_back(Rows(boundaries, self._slices).between(rows - extra, rows))
                rows -= extra
            elif extra:
                boundaries[rows:] = boundaries[rows]
                rows += batch_size - extra
            steps, self._steps = steps - rows // batch_size, self._steps + rows // batch_size
            yield Rows(boundaries, self._slices).between(0, rows), batch_size
            if has_ended:
                mixed = itertools.compress(self._streams, self._weights)
                left = [stream.offered - stream.taken for stream in mixed]
                return max(left) if self._turn > 1 else sum(left)
        for number in self._open_lanes():
            self._note_taken(number)
        return None

    def _fill(self, boundaries: Array) -> bool:
        """Serve rows into the output. Returns whether the stage's last round has ended."""
        self._state["rows"] = 0
        shape = (self._turn, self._stage.seq_len, self._mix_by == "rows", self._batch_size, SLICES_AT_ONCE)
        while True:
            while self._state["waiting"][0] < 0 and not self._lanes["weight"].any():
                if not self._rounds:
                    return True
                self._start_round()
            status = serve(self._lanes, self._heaps, self._state, *shape, boundaries, self._slices)
            if status == NEEDS_ROOM:
                self._slices = join([self._slices, self._slices])
            elif status != DONE:
                self._note_taken(status)
                self._refill(status)
            else:
                return False

    def _start_round(self) -> None:
        self._rounds -= 1
        self._lanes["weight"], self._lanes["served"] = self._weights, 0
        for number in self._open_lanes():
            stream = self._streams[number]
            stream.look_ahead(1, keep=self._batch_size)
            # Rows that an earlier round left over lead this one, and are not an epoch of their own.
            stream.last_round = max(stream.epoch_of(stream.taken), stream.last_round + 1)
            self._refill(number)

    def _open_lanes(self) -> list[int]:
        """Of the sources that are in the mix, and have not dropped out."""
        return list(np.flatnonzero(self._lanes["weight"]).tolist())

    def _note_taken(self, number: int) -> None:
        stream = self._streams[number]
        stream.taken = stream.first_row + int(self._lanes["cursor"][number])

    def _refill(self, number: int) -> None:
        """Give a lane the rows for its next turn, or take it out of the round."""
        stream, stage = self._streams[number], self._stage
        last_epoch = stream.last_round if stage.epochs else None
        stream.look_ahead(self._turn, last_epoch, keep=self._batch_size if stage.epochs else 0)
        stop = stream.rows_through(last_epoch)
        if stream.max_epochs:
            allowed = stream.rows_through(stream.max_epochs - 1)
            if stream.taken > allowed:
                raise self._exhausted_error(stream)
            stop = min(stop, allowed + self._turn)  # Come back here as soon as a row too many is taken.
        if stage.epochs:
            stream.offered = stop
        if stop - stream.taken < (self._turn if stage.drop_last else 1):
            self._lanes["weight"][number] = 0
            self._lanes["served"], self._state["waiting"] = 0, -1  # The count restarts for the rest.
            return
        stream.fill_queue()
        addresses = stream.queue.boundaries.ctypes.data, stream.queue.slices.ctypes.data
        weight, served = self._lanes[number].item()[:2]
        self._lanes[number] = (
            weight,
            served,
            stream.taken - stream.first_row,
            stop - stream.first_row,
            *addresses,
        )

    def _give_back(self, rows: Rows) -> None:
        rows = Rows(rows.boundaries, join([rows.slices]))  # A copy, so as not to keep the whole piece alive.
        of_source = defaultdict(list)
        for number, shard in enumerate(rows.slices["shard"][rows.boundaries[:-1]].tolist()):
            of_source[self._source_of_shard[shard]].append(rows.between(number, number + 1))
        for stream in self._streams:
            stream.give_back(of_source[stream.name])

    def _exhausted_error(self, stream: SourceStream) -> PlanfeedError:
        step = self._steps + max(0, int(self._state["rows"][0]) - 1) // self._batch_size
        return PlanfeedError(
            f"sources.{stream.name}: it passes its max_epochs of {stream.max_epochs} at step {step:,} of "
            f"stage {self._name}; an epoch has about {stream.source.size:,} tokens. Lower its weight, "
            "shorten the stage, or raise max_epochs."
        )
