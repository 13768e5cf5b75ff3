"""`planfeed import xtuner`: preset packs and an order become a plan."""

import os
from collections import Counter, defaultdict
from pathlib import Path

import click
import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError, choices
from planfeed.formats.plan.directory import Plan
from planfeed.formats.storage.locations import url_scheme
from planfeed.planner.catalog.build import make_catalog
from planfeed.planner.config.run import Config
from planfeed.planner.corpus.corpus import ingest_corpus, load_config, store_of
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.layouts import DecoderOnly, layout_for
from planfeed.planner.output.draft import PlanOutput, drafting_plan
from planfeed.tools.commands.options import LocalPath, json_option
from planfeed.tools.commands.summary import print_summary
from planfeed.tools.commands.terminal import progress_bars
from planfeed.tools.importers.xtuner.packs import Packs, open_packs
from planfeed.tools.importers.xtuner.ranges import with_ranges
from planfeed.tools.importers.xtuner.rows import PackReader
from planfeed.tools.importers.xtuner.run import run_of_packs
from planfeed.tools.text import printable


@click.command("xtuner", short_help="Make a plan of XTuner's preset packs.")
@click.argument("pack_folder", type=LocalPath(), metavar="PACK_DIR")
@click.option(
    "--order",
    type=LocalPath(),
    metavar="ORDER.npy",
    required=True,
    help="The packs' numbers, in training order.",
)
@click.option(
    "--config",
    metavar="FILE",
    required=True,
    help="A config with the files, tokenizer, seq_len and batch size.",
)
@click.option("-o", "--output", metavar="DIR | URL", required=True, help="The plan's folder.")
@click.option(
    "--short",
    type=click.Choice(["error", "pad"]),
    default="error",
    help="What a pack under seq_len gets. The default is error.",
)
@click.option(
    "--long",
    type=click.Choice(["error", "truncate"]),
    default="error",
    help="What a pack over seq_len gets. The default is error.",
)
@click.option(
    "--sample-index",
    type=click.Choice(["chunk", "line"]),
    help="What sample_idx counts in rows with character ranges.",
)
@click.option("--force", is_flag=True, help="Replace a different plan in the output folder.")
@json_option
def command(
    pack_folder: Path,
    order: Path,
    config: str,
    output: str,
    short: str,
    long: str,
    sample_index: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Make a plan of XTuner's preset packs, in a given order. Packs may be repeated or left out."""
    packs, (settings, base) = open_packs(pack_folder, order), load_config(config, {})
    _check_config(settings, len(packs.order))
    with (
        progress_bars() as show,
        drafting_plan(output, store_of(settings, base), settings.storage, force=force) as draft,
    ):
        corpus = ingest_corpus(settings, base, holdout=None, workers=None, rehash=False, progress=show)
        shard_of = _match_paths(packs, corpus.ingested_files, [base, Path.cwd(), packs.folder])
        corpus, ranges = with_ranges(corpus, packs, shard_of, sample_index)
        reader = PackReader(packs, corpus.ingested_files, shard_of, ranges, draft.folder)
        catalog = make_catalog(corpus, draft.folder)
        with PlanOutput(draft, corpus) as plan:
            run = run_of_packs(
                corpus, reader, catalog, plan, pads=short == "pad", truncates=long == "truncate"
            )
            manifest = plan.publish(run)
    print_summary(manifest, Plan(output, storage=settings.storage), as_json=as_json)
    click.echo(f"Wrote {printable(output)}.", err=True)


def _check_config(config: Config, packs: int) -> None:
    stage, *others = config.stages
    is_one_pass = stage.epochs == 1 and not (others or stage.stop_after or config.skip_steps)
    has_one_shape = len(stage.batch_sizes) == 1 and stage.align == 1
    holds_tokens = isinstance(layout_for(config.layout, config.fields), DecoderOnly)
    if not (is_one_pass and has_one_shape and holds_tokens) or stage.exclude or config.holdout:
        raise PlanfeedError(
            "The order file decides the steps. Give the config sources, a tokenizer, one seq_len and one "
            "global_batch_size, and no stages, align, holdout, skip_steps, fields or layout."
        )
    if packs < stage.batch_sizes[0]:
        raise PlanfeedError(f"The order has {packs:,} packs, and a step needs {stage.batch_sizes[0]:,}.")


def _match_paths(packs: Packs, ingested_files: list[IngestedFile], bases: list[Path]) -> Array:
    """The shard of each path. A path that is listed again goes to the next source that reads it."""
    shards_of, times = defaultdict(list), Counter[str]()
    for number, member in enumerate(ingested_files):
        shards_of[str(member.path.resolve())].append(number)
    found = []
    for path in packs.paths:
        names = [path] if url_scheme(path) else [os.path.realpath(base / path) for base in bases]
        own = next(filter(shards_of.__contains__, names), None)
        if own is None:
            raise PlanfeedError(
                f"{packs.folder / 'paths.json'}: no source reads {path}. {choices(path, shards_of, 5)}"
            )
        found.append(shards_of[own][min(times[own], len(shards_of[own]) - 1)])
        times[own] += 1
    return np.array(found, np.int64)
