"""What the report plots, gathered from a plan in bounded memory."""

import math
from dataclasses import dataclass

import numpy as np

from planfeed.executor.view import PlanView, StepBlock
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import threaded_map
from planfeed.formats.plan.checksums import END, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.shards.shard import read_index
from planfeed.planner.explain import slice_costs
from planfeed.tools.audit.folding import Line, folded, whole_sources

_PERIODS = 200
_RECORDS_AT_ONCE = 1 << 20
_READING_THREADS = 8

# Four bins to a doubling. Bin i holds the lengths in (LENGTH_EDGES[i], LENGTH_EDGES[i + 1]], so a
# power of two ends its bin.
LENGTH_EDGES = np.unique(np.append(0, (2 ** (np.arange(4 * 62) / 4)).astype(np.int64)))


class Lengths:
    """For each source or folded group, a histogram of the lengths of its non-empty records or slices."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        self.counts = np.zeros((len(lines), len(LENGTH_EDGES) - 1))
        self.tokens = np.zeros_like(self.counts)
        self.longest = np.zeros(len(lines), np.int64)

    def add(self, sources: Array, lengths: Array) -> None:
        sources, lengths = sources[lengths > 0], lengths[lengths > 0]
        cells = sources * self.counts.shape[1] + np.searchsorted(LENGTH_EDGES, lengths) - 1
        np.add.at(self.counts.ravel(), cells, 1.0)
        np.add.at(self.tokens.ravel(), cells, lengths.astype(float))
        np.maximum.at(self.longest, sources, lengths)


@dataclass(frozen=True)
class Timeline:
    """Figures for each period of a run. A period is some consecutive steps of one stage."""

    edges: Array  # [periods + 1], in steps
    lines: list[Line]  # the sources, with groups folded
    tokens: Array  # [periods, lines]
    positions: Array  # tokens and padding together
    mean_cost: Array  # the cost of the mean rank, summed over micro-steps
    max_cost: Array  # that of the costliest rank of each micro-step, for which the others wait
    worst_padding: Array  # of any one step
    worst_imbalance: Array  # of any one step
    slices: Lengths  # over the whole run


def measure_timeline(view: PlanView) -> Timeline:
    """Read every step of a plan, and sum it into its period."""
    manifest = view.plan.manifest
    edges = _period_edges(manifest)
    lines = folded(manifest)
    line_of = _line_numbers(lines)
    line_of_source = np.array([line_of[name] for name in manifest.sources])
    tokens = np.zeros((len(edges) - 1, len(lines)))
    slices = Lengths(lines)
    positions, mean_cost, max_cost, worst_padding, worst_imbalance = np.zeros((5, len(tokens)))
    for block in view:
        num_rows = len(block.rows)
        num_steps = num_rows // block.batch_size
        periods = np.searchsorted(edges, block.first_step + np.arange(num_steps), side="right") - 1  # by step
        # Each slice's source and length, and its row and step in the block.
        sources = line_of_source[block.sources]
        lengths = (block.samples[:, END] - block.samples[:, START]).astype(np.int64)
        rows = np.repeat(np.arange(num_rows), np.diff(block.boundaries))
        steps = rows // block.batch_size
        slices.add(sources, lengths)
        np.add.at(tokens.ravel(), periods[steps] * len(lines) + sources, lengths.astype(float))

        positions_per_step = block.batch_size * manifest.layout.row_positions(block.stage.seq_len)
        np.add.at(positions, periods, positions_per_step)
        np.maximum.at(worst_padding, periods, 1 - np.bincount(steps, lengths, num_steps) / positions_per_step)

        row_costs = np.bincount(rows, slice_costs(lengths.astype(float), block.stage.hidden_size), num_rows)
        costs = _rank_costs(view, block, row_costs)
        means = costs.mean(axis=1).sum(axis=1)
        maxima = costs.max(axis=1).sum(axis=1)
        np.add.at(mean_cost, periods, means)
        np.add.at(max_cost, periods, maxima)
        np.maximum.at(worst_imbalance, periods, ratio(maxima, means))
    return Timeline(
        edges, lines, tokens, positions, mean_cost, max_cost, worst_padding, worst_imbalance, slices
    )


def _line_numbers(lines: list[Line]) -> dict[str, int]:
    return {source: number for number, line in enumerate(lines) for source in line.sources}


def _period_edges(manifest: Manifest) -> Array:
    """Cut each stage evenly, into about `_PERIODS` periods in all."""
    most_steps = -(-manifest.steps // _PERIODS)
    edges_by_stage = [
        stage.first_step + np.linspace(0, stage.steps, -(-stage.steps // most_steps) + 1, dtype=np.int64)
        for stage in manifest.stages
    ]
    return np.unique(np.concatenate(edges_by_stage))


def record_lengths(plan: Plan) -> Lengths | None:
    """The lengths of all records in the plan's files, or None if the store lacks a shard.

    A record's sequences are measured apart, as each must fit `seq_len`, except those of a packed pair.
    """
    layout = plan.manifest.layout
    lengths = Lengths(whole_sources(plan.manifest))
    line_of = {plan.manifest.listed_as(name): number for name, number in _line_numbers(lengths.lines).items()}

    def offsets_of(line: ShardLine) -> Array | None:
        if not plan.shard_folder(line).exists():
            return None
        index = read_index(*plan.described_shard(line))
        if not len(index.sequence_starts) or (layout.holds_pairs and layout.is_packed):
            return index.offsets
        return np.sort(np.concatenate([index.offsets, index.sequence_starts]))

    shards = plan.lines()
    with threaded_map(offsets_of, shards, _READING_THREADS) as indexes:
        for shard, offsets in zip(shards, indexes, strict=True):
            if offsets is None:
                return None
            for first in range(0, len(offsets) - 1, _RECORDS_AT_ONCE):
                some = np.diff(offsets[first : first + _RECORDS_AT_ONCE + 1])
                lengths.add(np.full(len(some), line_of[shard.source]), some)
    return lengths


def ratio(parts: Array, wholes: Array) -> Array:
    """`parts / wholes`, and 0 where the whole is 0."""
    return np.asarray(parts / np.where(wholes > 0, wholes, np.inf))


def _rank_costs(view: PlanView, block: StepBlock, row_costs: Array) -> Array:
    """Sum rows' costs into `[steps, data ranks, micro-steps]`. An uneven step is padded with empty rows."""
    split = view.split(block.first_step)
    shape = view.data_ranks, split.micro_steps, split.micro_batch_size
    empty_rows = math.prod(shape) - block.batch_size
    padded = np.pad(row_costs.reshape(-1, block.batch_size), [(0, 0), (0, empty_rows)])
    return np.asarray(padded.reshape(-1, *shape).sum(axis=3))
