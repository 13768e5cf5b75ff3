"""`planfeed fetch`: warm a node's cache before the job starts."""

import secrets

import click
import numpy as np

from planfeed.executor.cache.eviction import WANT
from planfeed.executor.cache.fetcher import Supply, distinct
from planfeed.executor.cache.reader import cache_settings
from planfeed.executor.read.by_range import read_shares
from planfeed.executor.schedule import Schedule, ScheduledBatch
from planfeed.executor.view import mesh_of
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan
from planfeed.formats.topology import Topology
from planfeed.tools.commands.options import Whole, json_option, mesh_option, plan_argument
from planfeed.tools.commands.terminal import print_json, progress_bars
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.text import printable, size

_SLICES_AT_ONCE = 1 << 16


@click.command("fetch")
@plan_argument
@click.option("--cache", required=True, metavar="DIR", help="The folder that `Loader(cache=...)` will get.")
@click.option(
    "--cache-bytes",
    type=Whole(1, in_bytes=True),
    help="Its cap, such as 200GB. Give what the loaders will get.",
)
@click.option(
    "--steps", default=":", metavar="A:B", help="From step A up to B, without B. The default is all."
)
@click.option("--ranks", default=":", metavar="A:B", help="This node's global ranks. The default is all.")
@mesh_option
@json_option
def command(
    named: NamedPlan,
    cache: str,
    cache_bytes: int | None,
    steps: str,
    ranks: str,
    mesh: dict[str, int] | None,
    as_json: bool,
) -> None:
    """Bring the blocks that some steps need into a cache.

    \b
      planfeed fetch s3://bucket/plan --steps 0:1000 --cache /scratch/cache --storage run.yaml
    """
    plan = named.open()
    mesh = mesh_of(plan, mesh)
    first = Topology.from_mesh(mesh, 0)
    chosen = _range("--steps", steps, plan.manifest.steps, "the plan has")
    own = _range("--ranks", ranks, len(first.rank_list), "the mesh (see --mesh) has")
    schedules = [
        Schedule(plan.manifest, data_rank, first.data_parallel_size, None, pads=True)
        for data_rank in sorted({Topology.from_mesh(mesh, rank).data_rank for rank in own})
    ]
    supply = cache_settings(plan, cache, cache_bytes).open(plan)
    blocks, total, fetched = _warm(plan, supply, schedules, chosen)
    if as_json:
        print_json(
            {"steps": [chosen.start, chosen.stop], "blocks": blocks, "bytes": total, "fetched_bytes": fetched}
        )
    else:
        held = f"{blocks:,} blocks, {size(total)}, of which {size(fetched)} was fetched now"
        click.echo(printable(f"{cache} holds steps {chosen.start:,}:{chosen.stop:,}: {held}."))


def _range(flag: str, text: str, count: int, owner: str) -> range:
    ends = text.replace("_", "").split(":")
    if len(ends) != 2 or not all(end.isdecimal() for end in ends if end):
        raise click.BadParameter(f"expected A:B, such as 0:8, not {text!r}.", param_hint=flag)
    found = range(int(ends[0] or 0), int(ends[1] or count))
    if not found or found.stop > count:
        raise PlanfeedError(
            f"{flag} {text} is empty or out of range: {owner} 0:{count}, and B is not included."
        )
    return found


def _warm(plan: Plan, supply: Supply, schedules: list[Schedule], steps: range) -> tuple[int, int, int]:
    """The count of blocks, their bytes, and the bytes of those that were not there before."""
    cache, owner = supply.cache, secrets.randbits(62)  # The cache keeps each owner's wants apart.
    wants, total, fetched = np.zeros(0, WANT), 0, 0
    at_once = max(1, _SLICES_AT_ONCE * plan.manifest.steps // max(plan.manifest.slices, 1))
    try:
        with progress_bars() as progress:
            for some in (steps[at : at + at_once] for at in range(0, len(steps), at_once)):
                slots = [slot for step in some for slot in _rows_of(schedules, step)]
                pieces = supply.blocks.pieces(read_shares(plan, slots))
                new = distinct(pieces)
                new = new[~np.isin(new["key"], wants["key"])]
                sizes, keys = new["last"] - new["first"], new["key"].tolist()
                wants = np.append(wants, np.array([(key, 0) for key in keys], WANT))
                cache.want(owner, wants)  # so that later steps push out none of the earlier ones
                total += int(sizes.sum())
                fetched += int(sizes[[not cache.has(key) for key in keys]].sum())
                if not supply.hold(new):
                    raise PlanfeedError(
                        f"Steps {steps.start:,}:{some.stop:,} do not fit in the cache's "
                        f"{size(cache.capacity)}, or its disk is full. Fetch fewer, or raise --cache-bytes."
                    )
                progress("steps", some.stop - steps.start, len(steps))
    finally:
        cache.want(owner, None)
    return len(wants), total, fetched


def _rows_of(schedules: list[Schedule], step: int) -> list[ScheduledBatch]:
    """Neighbouring ranks' shares as one."""
    slots: list[ScheduledBatch] = []
    for schedule in schedules:
        first, last = schedule.slot(schedule.number(step)), schedule.slot(schedule.number(step + 1) - 1)
        if slots and slots[-1].last_row == first.first_row:
            first = slots.pop()
        slots.append(first.through(last.last_row))
    return slots
