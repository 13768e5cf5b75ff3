"""`planfeed bake`: a plan that holds its own tokens."""

import dataclasses
import re
from contextlib import ExitStack

import click

from planfeed.tools.baking.bake import bake
from planfeed.tools.baking.cluster import Cluster
from planfeed.tools.baking.writer import Share
from planfeed.tools.commands.config_options import cluster_at
from planfeed.tools.commands.options import (
    Whole,
    force_plan_option,
    json_option,
    plan_argument,
    steps_from,
    steps_option,
)
from planfeed.tools.commands.terminal import print_json, progress_bars
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.text import printable, size


def _share(_context: click.Context, _option: click.Parameter, text: str | None) -> Share | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"expected I/N with I from 0 to N - 1, such as 0/8, not {text!r}.")
    return Share(int(match[1]), int(match[2]))


@click.command("bake")
@plan_argument
@click.option("-o", "--output", metavar="DIR | URL", required=True, help="The baked plan's folder.")
@steps_option
@click.option("--workers", type=Whole(1), help="Cores to use for each share. The default is up to 8.")
@click.option("--scratch", metavar="DIR", help="Where downloads are kept until the bake has succeeded.")
@click.option("--share", metavar="I/N", callback=_share, help="Write only the I-th of N shares, from 0.")
@click.option("--scheduler", metavar="ADDRESS", help="Deal out the shares on this Dask cluster.")
@click.option("--shares", type=Whole(1), help="How many to deal out. The default is one for each worker.")
@force_plan_option
@json_option
def command(
    named: NamedPlan,
    output: str,
    steps: str,
    workers: int | None,
    scratch: str | None,
    share: Share | None,
    scheduler: str | None,
    shares: int | None,
    force: bool,
    as_json: bool,
) -> None:
    """Write a plan's tokens in training order, as a plan that needs no store and no data file.

    Run it again to go on after a failure, or to finish when every --share is done.

    \b
      planfeed bake plan -o baked --steps 5000:    # for a run that resumes at step 5000
    """
    if share and force:
        raise click.UsageError("--share takes no --force, since one share would remove another's work.")
    if share and scheduler is not None:
        raise click.UsageError("--scheduler deals out all the shares, so it takes no --share.")
    if shares and scheduler is None:
        raise click.UsageError("--shares goes with --scheduler. Without one, give each machine --share I/N.")
    plan = named.open()
    chosen = steps_from(steps, plan.manifest)
    with ExitStack() as stack:
        cluster = None
        if scheduler is not None:
            executor, dask_workers = stack.enter_context(cluster_at(scheduler))
            cluster = Cluster(executor, shares or dask_workers, named.absolute())
        result = bake(
            plan,
            output,
            steps=chosen,
            workers=workers,
            scratch=scratch,
            share=share,
            cluster=cluster,
            force=force,
            progress=stack.enter_context(progress_bars()),
        )
    if as_json:
        print_json({"fingerprint": plan.manifest.fingerprint, **dataclasses.asdict(result)})
        return
    state = "is baked" if result.finished else "is unfinished until you bake it once without --share"
    work = f"Wrote {result.parts_written:,} of its {result.parts:,} parts, {size(result.bytes_written)}."
    click.echo("\n".join(map(printable, [f"{output} {state}. {work}", *result.notes])))
