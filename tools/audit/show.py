"""What a step holds, read through a `Loader` as training reads it."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from planfeed.executor import Batch
from planfeed.executor.view import PlanView, StepBlock, as_dicts, loader_of
from planfeed.formats.common.arrays import Array, ranges_of
from planfeed.formats.common.parallel import threaded_map
from planfeed.formats.plan.manifest import Layout
from planfeed.formats.shards.shard import Index, read_index
from planfeed.planner.explain import Tokenizer, tokenizer_of
from planfeed.tools.audit.record_columns import RecordColumns, record_keys
from planfeed.tools.audit.runs import Runs, runs_of
from planfeed.tools.named_plan import NamedPlan

# Repetition is flagged if a short pattern comes many times in a row, over enough tokens.
_LONGEST_PATTERN = 32
_FEWEST_REPEATS = 8
_SHORTEST_RUN = 32
_ROWS_IN_FLIGHT = 16  # read at once, where each takes a request

Decode = Callable[[list[int]], str]


def show(
    named: NamedPlan,
    step: int,
    *,
    rank: int | None = None,
    mesh: dict[str, int] | None = None,
    tokenizer: str | None = None,
) -> dict[str, Any]:
    """What `planfeed show --json` prints. `rows` is an iterator, which reads rows as it goes."""
    view = PlanView(named.open(), mesh)
    data_rank = None if rank is None else view.data_rank_of(rank)
    # With one rank and one row a batch, micro-step i is row i of the step.
    loader = loader_of(view.plan, data_rank=0, data_parallel_size=1, micro_batch_size=1, **named.keywords)
    first = loader.batch(step)
    decode = decoder_of(tokenizer_of(view.plan, tokenizer))
    block = view.step(step)
    coordinates = view.row_coordinates(block, np.arange(block.batch_size))
    if rank is not None:
        is_wanted = coordinates["data_rank"] == data_rank
        coordinates = {name: column[is_wanted] for name, column in coordinates.items()}
        coordinates["rank"][:] = rank

    @functools.cache
    def index_of(shard: int) -> Index:
        return read_index(*view.plan.described_shard(view.plan.shard(shard)))

    def rows() -> Iterator[dict[str, Any]]:
        threads = 1 if view.plan.can_be_mapped else _ROWS_IN_FLIGHT
        numbers = coordinates["row"]
        samples = block.samples[ranges_of(block.boundaries[numbers], np.diff(block.boundaries)[numbers])]
        with (
            threaded_map(lambda row: loader.batch(step, int(row)), numbers, threads) as batches,
            RecordColumns(view.plan) as stored,
        ):
            columns = stored.dicts(record_keys(samples))
            for where, batch in zip(as_dicts(coordinates), batches, strict=True):
                slices = _slices(view, block, where["row"], batch, decode, index_of)
                yield {**where, "slices": [each | {"columns": next(columns)} for each in slices]}

    pairs = {"pairs": first.loss_tokens} if view.plan.manifest.layout.holds_pairs else {}
    return {"step": step, "stage": first.stage, "loss_tokens": first.loss_tokens, **pairs, "rows": rows()}


def _slices(
    view: PlanView, block: StepBlock, row: int, batch: Batch, decode: Decode, index_of: Callable[[int], Index]
) -> Iterator[dict[str, Any]]:
    """Describe each slice of a row. `batch` holds that row alone."""
    layout = view.plan.manifest.layout
    sources = list(view.plan.manifest.sources.items())
    numbers = np.arange(block.boundaries[row], block.boundaries[row + 1])
    places = as_dicts(view.slice_coordinates(block, numbers))
    for in_row, (number, place) in enumerate(zip(numbers, places, strict=True)):
        shard, record, start, end = block.samples[number].tolist()
        line = view.plan.shard(shard)
        source, account = sources[block.sources[number]]
        splits_turns = account.lost_responses is not None
        found = {
            "source": source,
            "file": line.file,
            "record": record,
            **({"side": place["side"]} if layout.holds_pairs else {}),
            **(_sequence_at(index_of(shard), record, start) if splits_turns else {}),
            "start": start,
            "end": end,
        }
        if layout.fields:
            yield {**found, "fields": {each.name: as_values(batch[each.name])[0] for each in layout.fields}}
            continue
        column = place["column"]
        ids, is_target = (each[column : column + end - start] for each in _tokens_of(layout, batch, in_row))
        yield {**found, "column": column, **marked_tokens(ids, is_target, decode), "repeats": _repeats(ids)}


def _sequence_at(index: Index, record: int, token: int) -> dict[str, int]:
    """Which `sequence` of a record holds a token, counted from 0, and how many `sequences` there are."""
    start, end = index.offsets[record : record + 2]
    first, at, last = np.searchsorted(index.sequence_starts, [start, start + token, end - 1], side="right")
    return {"sequence": int(at - first), "sequences": int(last - first) + 1}


def _tokens_of(layout: Layout, batch: Batch, in_row: int) -> tuple[Array, Array]:
    """The ids of the array that holds a slice of a batch's only row, and which of them are targets."""
    match layout.kind:
        case "preference" if layout.one_pair_a_row:
            return batch["input_ids"][in_row], batch["completion_mask"][in_row] == 1
        case "decoder_only" | "preference":
            return batch["input_ids"][0], batch["labels"][0] >= 0
        case "encoder_decoder":  # a context, and then a target
            ids = batch["labels" if in_row else "input_ids"][0]
            return ids, np.full(len(ids), bool(in_row))
    raise AssertionError(f"The layout {layout.kind} has no case in _tokens_of.")


def as_values(values: Array) -> Any:
    """An array as nested lists. JSON has no NaN or infinity, so those become text."""
    return np.where(np.isfinite(values), values.astype(object), values.astype(str)).tolist()


def decoder_of(tokenizer: Tokenizer | None) -> Decode:
    return tokenizer.load_decoder() if tokenizer else _as_numbers


def marked_tokens(ids: Array, is_target: Array, decode: Decode) -> dict[str, Any]:
    """Some tokens and their text, each with the ranges of the targets."""
    tokens = ids.tolist()
    targets = runs_of(is_target)
    return {"tokens": tokens, "targets": targets, **_as_text(tokens, targets, decode)}


def _as_text(ids: list[int], targets: Runs, decode: Decode) -> dict[str, Any]:
    """A slice's text, and the character ranges of its targets."""
    # Decoding each range by itself would drop spaces and break characters, so prefixes are decoded.
    text = decode(ids)
    offsets = (_shared_length(decode(ids[:edge]), text) for run in targets for edge in run)
    edges = list(itertools.accumulate(offsets, max))
    return {"text": text, "target_characters": list(zip(edges[::2], edges[1::2], strict=True))}


def _shared_length(start: str, text: str) -> int:
    """The length of the common prefix of two texts."""
    return bisect.bisect_left(
        range(len(start)), True, key=lambda last: not text.startswith(start[: last + 1])
    )


def _as_numbers(ids: list[int]) -> str:
    return "".join(f"{token} " for token in ids)


def _repeats(ids: Array) -> list[dict[str, int]]:
    """The ranges in which a pattern repeats, each with the shortest `period` that explains it."""
    runs: list[dict[str, int]] = []
    for period in range(1, min(_LONGEST_PATTERN, len(ids) // _FEWEST_REPEATS) + 1):
        edges = np.flatnonzero(np.diff(ids[period:] == ids[:-period], prepend=False, append=False))
        starts, ends = edges[::2], edges[1::2] + period
        is_long = ends - starts >= max(_SHORTEST_RUN, _FEWEST_REPEATS * period)
        for start, end in zip(starts[is_long].tolist(), ends[is_long].tolist(), strict=True):
            if not any(run["start"] <= start and end <= run["end"] for run in runs):
                runs.append({"start": start, "end": end, "period": period})
    return runs
