"""`planfeed bake`: a plan that holds its own tokens."""

import dataclasses
import re

import click

from planfeed.tools.baking.bake import Share, bake
from planfeed.tools.commands.options import Whole, json_option, plan_argument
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
@click.option("--workers", type=Whole(1), help="Cores to use. The default is up to 8.")
@click.option("--scratch", metavar="DIR", help="Where downloads are kept until the bake has succeeded.")
@click.option("--share", metavar="I/N", callback=_share, help="Write only the I-th of N shares, from 0.")
@click.option("--force", is_flag=True, help="Replace a different plan in the output folder.")
@json_option
def command(
    named: NamedPlan,
    output: str,
    workers: int | None,
    scratch: str | None,
    share: Share | None,
    force: bool,
    as_json: bool,
) -> None:
    """Write a plan's tokens in training order, as a plan that needs no store and no data file.

    Run it again to go on after a failure, or to finish when every --share is done.
    """
    if share and force:
        raise click.UsageError("--share takes no --force, since one share would remove another's work.")
    plan = named.open()
    with progress_bars() as progress:
        result = bake(
            plan, output, workers=workers, scratch=scratch, share=share, force=force, progress=progress
        )
    if as_json:
        print_json({"fingerprint": plan.manifest.fingerprint, **dataclasses.asdict(result)})
        return
    state = "is baked" if result.finished else "is unfinished until you bake it once without --share"
    work = f"Wrote {result.parts_written:,} of its {result.parts:,} parts, {size(result.bytes_written)}."
    click.echo("\n".join(map(printable, [f"{output} {state}. {work}", *result.notes])))
