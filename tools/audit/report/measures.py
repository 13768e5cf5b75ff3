"""What the report plots, gathered from a plan in bounded memory."""

from dataclasses import dataclass

import numpy as np

from planfeed.executor.view import PlanView, Steps
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import threaded_map
from planfeed.formats.plan.checksums import END, SHARD, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.shards.shard import read_index

_PERIODS = 200
_RECORDS_AT_ONCE = 1 << 20
_INDEXES_AHEAD = 8

# Four classes to a doubling. Class i holds the lengths in (LENGTH_EDGES[i], LENGTH_EDGES[i + 1]], so a
# power of two ends its class.
LENGTH_EDGES = np.unique(np.append(0, (2 ** (np.arange(4 * 62) / 4)).astype(np.int64)))


class Lengths:
    """How many records or slices, by source, are in each class of length. Empty ones are left out."""

    def __init__(self, sources: int) -> None:
        self.counts = np.zeros((sources, len(LENGTH_EDGES) - 1))
        self.tokens = np.zeros_like(self.counts)
        self.longest = np.zeros(sources, np.int64)

    def add(self, sources: Array, lengths: Array) -> None:
        sources, lengths = sources[lengths > 0], lengths[lengths > 0]
        cells = sources * self.counts.shape[1] + np.searchsorted(LENGTH_EDGES, lengths) - 1
        np.add.at(self.counts.ravel(), cells, 1.0)
        np.add.at(self.tokens.ravel(), cells, lengths.astype(float))
        np.maximum.at(self.longest, sources, lengths)


@dataclass(frozen=True)
class Course:
    """Sums over periods: runs of steps, none of which spans two stages."""

    edges: Array  # [periods + 1], in steps
    tokens: Array  # [periods, sources]
    positions: Array
    cost: Array  # of the mean rank
    wait: Array  # the cost of each micro-step's costliest rank
    worst_padding: Array  # these two are of a period's worst step
    worst_imbalance: Array
    slices: Lengths


def follow(scan: PlanView) -> Course:
    manifest = scan.plan.manifest
    longest = -(-manifest.steps // _PERIODS)
    cuts = (
        stage.first_step + np.linspace(0, stage.steps, -(-stage.steps // longest) + 1, dtype=np.int64)
        for stage in manifest.stages
    )
    edges = np.unique(np.concatenate(list(cuts)))
    tokens, slices = np.zeros((len(edges) - 1, len(manifest.sources))), Lengths(len(manifest.sources))
    positions, cost, wait, worst_padding, worst_imbalance = np.zeros((5, len(tokens)))
    for steps in scan:
        sources = scan.plan.entries()["source"][steps.samples[:, SHARD]]
        lengths = (steps.samples[:, END] - steps.samples[:, START]).astype(np.int64)
        rows = np.repeat(np.arange(steps.slot.rows), np.diff(steps.boundaries))
        count = steps.slot.rows // steps.batch_size
        periods = np.searchsorted(edges, steps.slot.step + np.arange(count), side="right") - 1
        slices.add(sources, lengths)
        cells = periods[rows // steps.batch_size] * tokens.shape[1] + sources
        np.add.at(tokens.ravel(), cells, lengths.astype(float))

        room = steps.batch_size * steps.slot.stage.seq_len * manifest.layout.sides
        np.add.at(positions, periods, room)
        np.maximum.at(
            worst_padding, periods, 1 - np.bincount(rows // steps.batch_size, lengths, count) / room
        )

        costs = _rank_costs(scan, steps, np.bincount(rows, lengths.astype(float) ** 2, steps.slot.rows))
        means, waits = costs.mean(axis=1).sum(axis=1), costs.max(axis=1).sum(axis=1)
        np.add.at(cost, periods, means)
        np.add.at(wait, periods, waits)
        np.maximum.at(worst_imbalance, periods, ratio(waits, means))
    return Course(edges, tokens, positions, cost, wait, worst_padding, worst_imbalance, slices)


def record_lengths(plan: Plan) -> Lengths | None:
    """The lengths of all records in the plan's files, unless the store lacks a shard."""
    lengths = Lengths(len(plan.manifest.sources))

    def offsets_of(line: ShardLine) -> Array | None:
        return read_index(*plan.described_shard(line)).offsets if plan.shard_folder(line).exists() else None

    with threaded_map(offsets_of, plan.lines(), _INDEXES_AHEAD) as indexes:
        for source, offsets in zip(plan.entries()["source"], indexes, strict=True):
            if offsets is None:
                return None
            for first in range(0, len(offsets) - 1, _RECORDS_AT_ONCE):
                some = np.diff(offsets[first : first + _RECORDS_AT_ONCE + 1])
                lengths.add(np.full(len(some), source), some)
    return lengths


def ratio(parts: Array, wholes: Array) -> Array:
    """`parts / wholes`, and 0 where the whole is nothing."""
    return np.asarray(parts / np.where(wholes > 0, wholes, np.inf))


def _rank_costs(scan: PlanView, steps: Steps, row_costs: Array) -> Array:
    """As [steps, data ranks, micro-steps]. Ranks that do not divide a step get empty rows."""
    deal, ranks = scan.schedule.deal(steps.slot.step), scan.schedule.ranks
    spare = ranks * deal.micro_steps * deal.micro_batch_size - steps.batch_size
    padded = np.pad(row_costs.reshape(-1, steps.batch_size), [(0, 0), (0, spare)])
    return np.asarray(padded.reshape(-1, ranks, deal.micro_steps, deal.micro_batch_size).sum(axis=3))
