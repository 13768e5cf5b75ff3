"""`planfeed fetch`: warm a node's cache before the job starts."""

import click

from planfeed.executor.view import CacheFullError, mesh_of, warm_cache
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.topology import Topology
from planfeed.tools.commands.options import (
    Whole,
    json_option,
    mesh_option,
    plan_argument,
    range_from,
    steps_from,
    steps_option,
)
from planfeed.tools.commands.terminal import print_json, progress_bars
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.text import printable, size


@click.command("fetch")
@plan_argument
@click.option("--cache", required=True, metavar="DIR", help="The folder that `Loader(cache=...)` will get.")
@click.option(
    "--cache-bytes",
    type=Whole(1, in_bytes=True),
    help="Its cap, such as 200GB. Give what the loaders will get.",
)
@steps_option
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
    num_ranks = len(Topology.from_mesh(mesh, 0).rank_list)
    chosen = steps_from(steps, plan.manifest)
    node_ranks = range_from("--ranks", ranks, range(num_ranks), "the mesh (see --mesh) has")
    try:
        with progress_bars() as progress:
            warmed = warm_cache(
                plan,
                cache,
                cache_bytes,
                steps=chosen,
                mesh=mesh,
                ranks=node_ranks,
                on_steps_done=lambda done: progress("steps", done, len(chosen)),
            )
    except CacheFullError as error:
        raise PlanfeedError(
            f"Steps {chosen.start:,}:{error.end_step:,} do not fit in the cache's {size(error.capacity)}, or "
            "its disk is full. Fetch fewer, or raise --cache-bytes."
        ) from None
    if as_json:
        print_json({"steps": [chosen.start, chosen.stop], **warmed._asdict()})
    else:
        fetched = f"of which {size(warmed.fetched_bytes)} was fetched now"
        held = f"{warmed.blocks:,} blocks, {size(warmed.bytes)}, {fetched}"
        click.echo(printable(f"{cache} holds steps {chosen.start:,}:{chosen.stop:,}: {held}."))
