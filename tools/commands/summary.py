"""Printing a plan's summary, as `plan`, `info` and `import` do."""

import json

import click

from planfeed.formats.plan.arrays import array_bytes
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.manifest import Manifest, steps_text
from planfeed.tools.audit.info import (
    SELECTION_HEADER,
    SOURCE_HEADER,
    STAGE_HEADER,
    bad_record_lines,
    cost_text,
    info,
    mesh_text,
    notes,
    selection_lines,
    source_lines,
    stage_cells,
)
from planfeed.tools.commands.terminal import table
from planfeed.tools.text import printable, size


def print_summary(manifest: Manifest, plan: Plan | None, *, as_json: bool) -> None:
    """With the opened `plan`, the text also lists the first bad records that were skipped."""
    if as_json:
        click.echo(json.dumps(info(manifest), indent=1))
    else:
        click.echo("\n".join([_summary(manifest), *(bad_record_lines(plan) if plan else [])]))


def _imbalance_lines(manifest: Manifest) -> list[str]:
    if not (imbalance := manifest.imbalance):
        return []
    figures = f"{imbalance.after:.3f} ({imbalance.before:.3f} before balancing)"
    return [f"imbalance    {figures}, by {cost_text(manifest)}"]


def _tokens_line(manifest: Manifest) -> str:
    if not manifest.baked:
        return f"cache        {size(manifest.cache_bytes)} a node, if it is read from a bucket"
    if manifest.is_partly_baked:
        return f"baked        it holds the tokens of only {steps_text(manifest.loadable_steps)}"
    return "baked        it holds its tokens, and needs no cache"


def _summary(manifest: Manifest) -> str:
    empty = f" ({manifest.empty_rows:,} empty)" if manifest.empty_rows else ""
    records = "pairs" if manifest.layout.holds_pairs else "records"
    lines = [
        f"fingerprint  {manifest.fingerprint}",
        f"steps        {manifest.steps:,}, with {manifest.records / manifest.steps:,.1f} {records} a step",
        f"rows         {manifest.rows:,}{empty}",
        f"tokens       {manifest.tokens:,}, of which {manifest.targets:,} are targets",
        f"padding      {manifest.padding:.3%}",
        f"plan size    {size(array_bytes(manifest))}",
        _tokens_line(manifest),
        *([f"mesh         {printable(mesh_text(manifest.mesh))}"] if manifest.mesh else []),
        *_imbalance_lines(manifest),
        "",
        *table(STAGE_HEADER, [stage_cells(stage) for stage in manifest.stages]),
        "",
        *table(SOURCE_HEADER, source_lines(manifest)),
    ]
    if selection := selection_lines(manifest):
        lines += ["", *table(SELECTION_HEADER, selection)]
    remarks = [printable(f"{subject}: {note}") for subject, note in notes(manifest)]
    return "\n".join([*lines, "", *remarks] if remarks else lines)
