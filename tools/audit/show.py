"""`planfeed show`: what a step holds, read as training reads it."""

import bisect
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np

from planfeed.executor import Batch
from planfeed.executor.view import PlanView, Steps, as_dicts, loader_of
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.threads import threaded_map
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.topology import Topology
from planfeed.planner.tokenizer.saved import tokenizer_of
from planfeed.tools.audit.runs import Runs, runs_of
from planfeed.tools.commands.options import (
    NamedPlan,
    Whole,
    json_option,
    mesh_option,
    plan_argument,
    tokenizer_option,
)
from planfeed.tools.commands.terminal import counted, print_json, printable

# A run is flagged if a pattern of up to this many tokens comes this often, over this many tokens.
_LONGEST_PATTERN, _FEWEST_REPEATS, _SHORTEST_RUN = 32, 8, 32
_ROWS_AHEAD = 16
# What stands before and after a target. Neither pair can come from a text: see `_escaped`.
_MARKS = "⟦", "⟧"
_ASCII_MARKS = "\\[", "\\]"

_Decode = Callable[[list[int]], str]


@click.command("show")
@plan_argument
@click.option("--step", type=Whole(0), required=True, help="The step, counted from 0.")
@click.option("--rank", type=Whole(0), help="Only the rows of this global rank.")
@mesh_option
@tokenizer_option
@json_option
def command(
    named: NamedPlan,
    step: int,
    rank: int | None,
    mesh: dict[str, int] | None,
    tokenizer: str | None,
    as_json: bool,
) -> None:
    """Print a step's rows: each slice's source, file, record and range, and its text.

    Targets stand between ⟦ and ⟧. Long runs of repeated tokens, a cause of loss spikes, are flagged.
    """
    shown = show(named, step, rank=rank, mesh=mesh, tokenizer=tokenizer)
    if as_json:
        print_json(shown)
        return
    click.echo(f"step {step:,} of stage {printable(shown['stage'])}: {shown['loss_tokens']:,} targets")
    marks = _MARKS if _can_print("".join(_MARKS)) else _ASCII_MARKS
    for row in shown["rows"]:
        click.echo("\n".join(_lines(row, marks)))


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


def _can_print(text: str) -> bool:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "ignore").decode(encoding) == text


def _lines(row: dict[str, Any], marks: tuple[str, str]) -> Iterator[str]:
    opening, closing = marks
    where = "row {row}: rank {rank}, micro-step {micro_step}, row {batch_row} of its batch".format_map(row)
    yield "\n" + click.style(where + ("" if row["slices"] else ", empty"), bold=True)
    for piece in row["slices"]:
        origin = printable(f"{piece['source']}  {piece['file']}  record {piece['record']}")
        if "fields" in piece:
            yield f"  {click.style(origin, fg='cyan')}"
            yield from (printable(f"    {name}: {value}") for name, value in piece["fields"].items())
            continue
        yield click.style(
            f"  column {piece['column']}  {origin}  tokens {piece['start']}:{piece['end']}", fg="cyan"
        )
        for run in piece["repeats"]:
            columns = f"{piece['column'] + run['start']}:{piece['column'] + run['end']}"
            times = (run["end"] - run["start"]) // run["period"]
            yield click.style(
                f"  ! repeated: {counted(run['period'], 'token')}, {times} times, in columns {columns}",
                fg="red",
            )
        edges = [0, *itertools.chain(*piece["target_characters"]), len(piece["text"])]
        parts = (_escaped(piece["text"][start:end]) for start, end in itertools.pairwise(edges))
        yield "    " + "".join(
            opening + part + closing if n % 2 else click.style(part, dim=True) for n, part in enumerate(parts)
        )


def _escaped(text: str) -> str:
    """Text in which each backslash begins an escape, so that no two texts print alike."""
    return printable(text.replace("\\", "\\\\")).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")
