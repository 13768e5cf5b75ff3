"""`planfeed show`: what a step holds, read as training reads it."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from planfeed.executor import Batch
from planfeed.executor.view import PlanView, Steps, as_dicts, loader_of
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.parallel import threaded_map
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.topology import Topology
from planfeed.planner.tokenizer.saved import tokenizer_of
from planfeed.tools.audit.runs import Runs, runs_of
from planfeed.tools.named_plan import NamedPlan

# A run is flagged if a pattern of up to this many tokens comes this often, over this many tokens.
_LONGEST_PATTERN, _FEWEST_REPEATS, _SHORTEST_RUN = 32, 8, 32
_ROWS_AHEAD = 16

_Decode = Callable[[list[int]], str]


def show(
    named: NamedPlan,
    step: int,
    *,
    rank: int | None = None,
    mesh: dict[str, int] | None = None,
    tokenizer: str | None = None,
) -> dict[str, Any]:
    """What `--json` prints. `rows` is an iterator, which reads each row when it is asked for."""
    scan = PlanView(named.open(), mesh)
    if rank is not None and rank >= (count := len(scan.topology.rank_list)):
        raise PlanfeedError(f"There is no rank {rank}: the mesh has {count}. Give the job's, as --mesh dp=8.")
    loader = loader_of(scan.plan, named.keywords, data_rank=0, data_parallel_size=1, micro_batch_size=1)
    first = loader.batch(step)
    known = tokenizer_of(scan.plan, tokenizer)
    decode = known.load_decoder() if known else _as_numbers
    steps = scan.step(step)
    places = scan.row_places(steps, np.arange(steps.batch_size))
    if rank is not None:
        is_own = places["data_rank"] == Topology.from_mesh(scan.mesh, rank).data_rank
        places = {name: column[is_own] for name, column in places.items()}
        places["rank"][:] = rank

    def rows() -> Iterator[dict[str, Any]]:
        lead = 1 if scan.plan.can_be_mapped else _ROWS_AHEAD
        with threaded_map(lambda row: loader.batch(step, int(row)), places["row"], lead) as batches:
            for place, batch in zip(as_dicts(places), batches, strict=True):
                yield {**place, "slices": list(_slices(scan, steps, place["row"], batch, decode))}

    return {"step": step, "stage": first.stage, "loss_tokens": first.loss_tokens, "rows": rows()}


def _slices(
    scan: PlanView, steps: Steps, row: int, batch: Batch, decode: _Decode
) -> Iterator[dict[str, Any]]:
    layout = scan.plan.manifest.layout
    numbers = np.arange(steps.boundaries[row], steps.boundaries[row + 1])
    first_columns = scan.places(steps, numbers)["column"].tolist()
    for side, (number, column) in enumerate(zip(numbers, first_columns, strict=True)):
        shard, record, start, end = steps.samples[number].tolist()
        line = scan.plan.shard(shard)
        found = {"source": line.source, "file": line.file, "record": record, "start": start, "end": end}
        if layout.fields:
            yield {**found, "fields": {each.name: _as_values(batch[each.name])[0] for each in layout.fields}}
            continue
        columns = slice(column, column + end - start)
        if layout.sides == 1:
            ids, is_target = batch["input_ids"][0, columns], batch["labels"][0, columns] >= 0
        else:  # An encoder-decoder's row is a context, and then a target.
            ids = batch["labels" if side else "input_ids"][0, columns]
            is_target = np.full(len(ids), bool(side))
        targets = runs_of(is_target)
        found |= {"column": column, "tokens": ids.tolist(), "targets": targets, "repeats": _repeats(ids)}
        yield found | _as_text(ids.tolist(), targets, decode)


def _as_values(values: Array) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    return np.where(np.isfinite(values), values.astype(object), values.astype(str)).tolist()


def _as_text(ids: list[int], targets: Runs, decode: _Decode) -> dict[str, Any]:
    # Pieces decoded apart lose spaces and break characters, so find each edge in the whole text.
    text = decode(ids)
    places = (_shared_length(decode(ids[:edge]), text) for run in targets for edge in run)
    edges = list(itertools.accumulate(places, max))
    return {"text": text, "target_characters": list(zip(edges[::2], edges[1::2], strict=True))}


def _shared_length(start: str, text: str) -> int:
    """How many characters the two begin with alike."""
    return bisect.bisect_left(
        range(len(start)), True, key=lambda last: not text.startswith(start[: last + 1])
    )


def _as_numbers(ids: list[int]) -> str:
    return "".join(f"{token} " for token in ids)


def _repeats(ids: Array) -> list[dict[str, int]]:
    runs: list[dict[str, int]] = []
    for period in range(1, min(_LONGEST_PATTERN, len(ids) // _FEWEST_REPEATS) + 1):
        edges = np.flatnonzero(np.diff(ids[period:] == ids[:-period], prepend=False, append=False))
        starts, ends = edges[::2], edges[1::2] + period
        is_long = ends - starts >= max(_SHORTEST_RUN, _FEWEST_REPEATS * period)
        for start, end in zip(starts[is_long].tolist(), ends[is_long].tolist(), strict=True):
            if not any(run["start"] <= start and end <= run["end"] for run in runs):
                runs.append({"start": start, "end": end, "period": period})
    return runs
