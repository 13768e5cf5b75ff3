"""Mix: the rows of the sources' streams become the steps of each stage.

The fair queue (shares/) decides which source gives each pick: one row, or a whole step under
`batching: per_source`. It copies rows in a kernel until some source runs low. This module then has that
source's stream make more rows, and decides when a stage ends:

- A stage of `steps` or `tokens` ends after a known number of steps. Its sources never run out: each goes on
  into its next epoch, and passing `max_epochs` is an error.
- A stage of `epochs: N` is N rounds. In a round each source gives its rows up to the end of one epoch, and
  then drops out while the others go on. So weights set the order of a round's rows, and not their number.
  A step may span two rounds. If the last step is short, `drop_last` gives its rows back to their streams,
  to be taken next; otherwise the step is padded with empty rows.

With equal weights, steps of 4 rows and `epochs: 1`, a source a of 2 full rows and a source b of 5 give:

    step 0   a0 b0 a1 b1   Then a drops out.
    step 1   b2 b3 b4 --   Under `drop_last` there is no step 1, and b's next row is b2.

Under `balance.group`, mixed rows pass through balance/bands.py on their way into steps. Mixing stops with the
row that fills the stage's last step, and the rows that still wait are given back.

Invariants:

- Each source's rows are taken in the order of its stream, and none is skipped or taken twice.
- Shares are counted from zero when a round begins or a source drops out. shares/count.py says what a stage
  takes over from the stage before it.
- While a source's queue is open, the fair queue knows how far it has got, and `stream.taken` may be behind.
  `_update_taken` brings it up to date before the stream is used.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import StepRun
from planfeed.planner.catalog.membership import Membership
from planfeed.planner.config.run import Ramp, Stage
from planfeed.planner.slices import SLICE, Rows, join, lengths
from planfeed.planner.steps.balance.bands import Bands
from planfeed.planner.steps.shares.count import ShareCount
from planfeed.planner.steps.shares.fair_queue import DONE, NEEDS_ROOM, FairQueue, ServeRules
from planfeed.planner.steps.shares.ramp import MixRamp
from planfeed.planner.steps.source_stream import SourceStream
from planfeed.planner.steps.stages import no_steps_error, step_runs

# Steps are handed on in chunks of about this size.
ROWS_AT_ONCE = 1 << 15
SLICES_AT_ONCE = 1 << 17


class Mixer:
    """Mixes stage after stage, and keeps what carries over: the count of shares, and a ramp's progress."""

    def __init__(self, streams: Sequence[SourceStream], membership: Membership) -> None:
        self._streams = sorted(streams, key=lambda stream: stream.name)  # so that ties go by name
        self._membership = membership
        self._fair_queue = FairQueue(len(streams))  # with a queue for each stream
        self._shares = ShareCount(self._fair_queue)
        self._ramp: int | Ramp = 0  # the latest stage's `global_batch_size`
        self._ramp_steps = 0  # the steps made since that setting last changed

    def steps(
        self,
        name: str,
        stage: Stage,
        mix: Mapping[str, int],
        ramp_to: Mapping[str, int],
        bands: Bands | None,
        order_version: int,
    ) -> Iterator[tuple[Rows, int]]:
        """The stage's rows in chunks of whole steps, each with its batch size. `bands` groups the rows."""
        if stage.global_batch_size != self._ramp:
            self._ramp = stage.global_batch_size
            self._ramp_steps = 0
        weights = [mix.get(stream.name, 0) for stream in self._streams]
        mix_ramp = None
        if ramp_to and ramp_to != mix:
            last = [ramp_to.get(stream.name, 0) for stream in self._streams]
            runs = list(step_runs(replace(stage, stop_after=None), self._ramp_steps))
            mix_ramp = MixRamp(weights, last, runs, counts_rows=stage.mix_by == "rows")
            weights = [weight or min(1, other) for weight, other in zip(weights, last, strict=True)]
        self._shares.begin_stage(stage, weights, mix_ramp, order_version)

        mixer = _StageMixer(
            name, stage, weights, self._streams, self._fair_queue, self._membership, bands, mix_ramp
        )
        for run in step_runs(stage, self._ramp_steps):
            yield from mixer.chunks(run)
            if mixer.is_out_of_rounds:
                break
        mixer.finish()
        if not mixer.steps:
            raise no_steps_error(name, stage, mixer.rows_available(), self._ramp_steps)
        self._ramp_steps += mixer.steps

    def missed_shares(self) -> dict[str, float]:
        """After the last stage: the multiple of its share that a source got, if version 1 made it miss."""
        return {self._streams[number].name: multiple for number, multiple in self._shares.missed_shares()}


class _StageMixer:
    """Mixes one stage. `weights`, `streams` and the fair queue's queues have the same order."""

    def __init__(
        self,
        name: str,
        stage: Stage,
        weights: list[int],
        streams: Sequence[SourceStream],
        fair_queue: FairQueue,
        membership: Membership,
        bands: Bands | None,
        mix_ramp: MixRamp | None,
    ) -> None:
        self.steps = 0  # handed on so far
        self.is_out_of_rounds = False
        self._name = name
        self._stage = stage
        self._weights = weights
        self._streams = streams
        self._fair_queue = fair_queue
        self._membership = membership
        self._bands = bands
        self._mix_ramp = mix_ramp
        self._rounds_left = stage.epochs or 0
        self._batch_size = stage.batch_sizes[0]
        self._rules = self._rules_for(stage.batch_sizes[0])
        self._slices_per_chunk = SLICES_AT_ONCE  # It doubles whenever a chunk needs more.
        self._chunk = Rows.none()  # that is being mixed
        self._filled = 0  # the rows in it

    def chunks(self, run: StepRun) -> Iterator[tuple[Rows, int]]:
        """Mix a run of steps of one size, or as many of them as the stage's rounds have rows for."""
        batch_size = self._batch_size = run.global_batch_size
        self._rules = self._rules_for(batch_size)
        self._fair_queue.forget_costs()
        for number in self._fair_queue.open_queues():
            self._refill(number)
        end = self.steps + run.steps
        while self.steps < end and not self.is_out_of_rounds:
            if self._bands is None:
                steps = min(end - self.steps, max(1, ROWS_AT_ONCE // batch_size))
                rows = self._whole_steps(self._fill_chunk(steps * batch_size))
            else:
                rows = self._grouped_steps(self._bands, end - self.steps)
            self.steps += len(rows) // batch_size
            yield rows, batch_size
        for number in self._fair_queue.open_queues():
            self._update_taken(number)

    def finish(self) -> None:
        """End the stage. If `stop_after` came in mid-round, let a later round go on with the same epoch."""
        if self._bands is not None:
            self._give_back_waiting(self._bands.waiting_rows())
        if self._stage.epochs:
            for number in self._fair_queue.open_queues():
                stream = self._streams[number]
                stream.round_epoch -= 1
                stream.round_end = stream.taken

    def rows_available(self) -> int:
        """For a stage that made no step: the rows that it had for one."""
        if not self.is_out_of_rounds:
            return (self._stage.tokens or 0) // self._stage.seq_len
        mixed = itertools.compress(self._streams, self._weights)
        left = [stream.round_end - stream.taken for stream in mixed]
        return max(left) if self._rules.rows_per_pick > 1 else sum(left)

    def _rules_for(self, batch_size: int) -> ServeRules:
        return ServeRules(
            rows_per_pick=batch_size if self._stage.batching == "per_source" else 1,
            batch_size=batch_size if self._bands is None else 1,  # With bands, a chunk may end anywhere.
            seq_len=self._stage.seq_len,
            counts_rows=self._stage.mix_by == "rows",
            enough_slices=SLICES_AT_ONCE,
        )

    def _fill_chunk(self, most_rows: int) -> Rows:
        """A new chunk, whose first `_filled` rows are set. It ends in mid-step only if the rounds run out."""
        self._chunk = Rows(np.zeros(most_rows + 1, np.int64), np.empty(self._slices_per_chunk, SLICE))
        self._filled = 0
        if self._mix_ramp is None:
            self._serve_until(most_rows)
            return self._chunk
        end = 0
        while self._filled == end < most_rows:  # Serving stops sooner once the chunk has enough slices.
            start = self._filled
            end = min(most_rows, start + self._mix_ramp.rows_at_same_weights(self._fair_queue))
            self._serve_until(end)
            self._mix_ramp.count(self._chunk.between(start, self._filled))
        return self._chunk

    def _serve_until(self, end: int) -> None:
        chunk = self._chunk
        while self._ensure_open_queue():
            out = Rows(chunk.boundaries[: end + 1], chunk.slices)
            status, self._filled = self._fair_queue.serve(self._rules, out, self._filled)
            if status == DONE:
                break
            if status == NEEDS_ROOM:
                chunk = self._chunk = Rows(chunk.boundaries, join([chunk.slices, chunk.slices]))
                self._slices_per_chunk = len(chunk.slices)
            else:  # It is the number of a queue that has run low.
                self._update_taken(status)
                self._refill(status)

    def _whole_steps(self, chunk: Rows) -> Rows:
        """The chunk's filled rows, with a short last step given back or padded."""
        filled = self._filled
        in_short_step = filled % self._rules.batch_size
        if not in_short_step:
            return chunk.between(0, filled)
        step_start = filled - in_short_step
        if self._stage.drop_last:
            self._give_back(chunk.between(step_start, filled))
            return chunk.between(0, step_start)
        chunk.boundaries[filled:] = chunk.boundaries[filled]
        return chunk.between(0, step_start + self._rules.batch_size)

    def _grouped_steps(self, bands: Bands, most_steps: int) -> Rows:
        """Mix one more chunk into the bands, and return the steps that this fills, which may be none."""
        most_rows = min(bands.fewest_rows_to_fill(most_steps * self._batch_size), ROWS_AT_ONCE)
        chunk = self._fill_chunk(most_rows)
        bands.add(chunk.between(0, self._filled))
        self._filled = 0
        drain = self.is_out_of_rounds and not self._stage.drop_last
        rows = bands.take_steps(most_steps, self._batch_size, drain=drain)
        if drain and len(bands):
            self.is_out_of_rounds = False  # The rest is for a ramp's next batch size.
        return rows

    def _ensure_open_queue(self) -> bool:
        """Start rounds until some source has rows. Returns False if the rounds run out first."""
        while self._fair_queue.is_all_closed():
            if not self._rounds_left:
                self.is_out_of_rounds = True
                return False
            self._start_round()
        return True

    def _start_round(self) -> None:
        self._rounds_left -= 1
        self._fair_queue.restart(self._weights)
        for number in self._fair_queue.open_queues():
            stream = self._streams[number]
            stream.make_rows(1, returnable=self._rules.batch_size)
            # The round finishes the epoch of the stream's next row, unless an earlier round had that epoch
            # and left rows over. Then this round takes those rows first, and all of the next epoch too.
            stream.round_epoch = max(stream.epoch_of(stream.taken), stream.round_epoch + 1)
            self._refill(number)

    def _update_taken(self, number: int) -> None:
        stream = self._streams[number]
        stream.taken = stream.queue_start + self._fair_queue.next_row(number)

    def _refill(self, number: int) -> None:
        """Give a source's queue the rows for at least one pick, or close it if its round has too few left."""
        stream = self._streams[number]
        rows_per_pick = self._rules.rows_per_pick
        if self._stage.epochs:
            stream.make_rows(rows_per_pick, stream.round_epoch, returnable=self._rules.batch_size)
            end = stream.round_end = self._limit_to_max_epochs(
                stream, stream.rows_through(stream.round_epoch)
            )
        else:
            stream.make_rows(rows_per_pick)
            end = self._limit_to_max_epochs(stream, stream.rows_made)
        if end - stream.taken < (rows_per_pick if self._stage.drop_last else 1):
            self._fair_queue.close(number)
        else:
            stream.fill_queue()
            start = stream.queue_start
            self._fair_queue.set_rows(number, stream.queue, stream.taken - start, end - start)

    def _limit_to_max_epochs(self, stream: SourceStream, end: int) -> int:
        """End a queue one pick past `max_epochs`, so that it runs low as soon as it gives a row too many.

        The refill that follows then raises the error.
        """
        if not stream.max_epochs:
            return end
        allowed = stream.rows_through(stream.max_epochs - 1)
        if stream.taken <= allowed:
            return min(end, allowed + self._rules.rows_per_pick)
        step = self.steps + self._rows_ready_before_last() // self._batch_size
        raise PlanfeedError(
            f"sources.{stream.name}: it passes its max_epochs of {stream.max_epochs} at step {step:,} of "
            f"stage {self._name}; an epoch has about {stream.epoch_tokens():,} tokens. Lower its weight, "
            "shorten the stage, or raise max_epochs."
        )

    def _rows_ready_before_last(self) -> int:
        """For an error: how many rows could enter further steps before the latest row was mixed."""
        rows = max(0, self._filled - 1)
        if self._bands is None:
            return rows
        self._bands.add(self._chunk.between(0, rows))
        return self._bands.rows_in_full_groups()

    def _give_back(self, rows: Rows) -> None:
        """Return the latest rows to the streams that they came from."""
        by_source = self._by_source(rows)
        for stream in self._streams:
            stream.give_back(by_source[stream.name])

    def _give_back_waiting(self, rows: Rows) -> None:
        """Return rows of any age to their streams, and take them off their sources' shares."""
        by_source = self._by_source(rows)
        for number, stream in enumerate(self._streams):
            if returned := by_source[stream.name]:
                stream.give_back_older(returned)
                tokens = int(lengths(Rows.joined(returned).slices).sum())
                cost = len(returned) if self._rules.counts_rows else tokens
                if self._stage.epochs:  # Some rows may be from before the round's count began.
                    cost = min(cost, int(self._fair_queue.served[number]))
                self._fair_queue.refund(number, cost)

    def _by_source(self, rows: Rows) -> dict[str, list[Rows]]:
        rows = Rows(rows.boundaries, join([rows.slices]))  # A copy, so as not to keep the whole chunk alive.
        by_source = defaultdict(list)
        names = list(self._membership.listed_as)
        for row, source in enumerate(self._membership.sources_of(rows.slices[rows.boundaries[:-1]]).tolist()):
            by_source[names[source]].append(rows.between(row, row + 1))
        return by_source
