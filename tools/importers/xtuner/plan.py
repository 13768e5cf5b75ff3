"""Making a plan from XTuner's preset packs, an order of them, and a config."""

import os
from collections import Counter, defaultdict
from pathlib import Path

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
from planfeed.tools.importers.xtuner.packs import Packs, open_packs
from planfeed.tools.importers.xtuner.ranges import with_ranges
from planfeed.tools.importers.xtuner.rows import PackReader
from planfeed.tools.importers.xtuner.run import run_of_packs
from planfeed.tools.progress import Progress


def import_packs(
    pack_folder: Path,
    order_file: Path,
    config_file: str,
    output: str,
    *,
    pads: bool,
    truncates: bool,
    sample_index: str | None,
    force: bool,
    progress: Progress,
) -> Plan:
    """Write the plan of XTuner's packs to `output`, and open it.

    `pads` and `truncates` allow packs that are shorter or longer than `seq_len`. `sample_index` says what
    a sample's number counts where it has a character range: "chunk", "line", or None to infer that.
    """
    packs = open_packs(pack_folder, order_file)
    config, base = load_config(config_file, {})
    _check_config(config, len(packs.order))
    store = store_of(config, base)
    with drafting_plan(output, store, config.storage, force=force) as draft, store.planning(create=True):
        corpus = ingest_corpus(config, base, holdout=None, workers=None, rehash=False, progress=progress)
        shard_of = _match_paths(packs, corpus.ingested_files, [base, Path.cwd(), packs.folder])
        corpus, ranges = with_ranges(corpus, packs, shard_of, sample_index)
        reader = PackReader(packs, corpus.ingested_files, shard_of, ranges, draft.folder)
        catalog = make_catalog(corpus, draft.folder)
        with PlanOutput(draft, corpus) as plan:
            plan.publish(run_of_packs(corpus, reader, catalog, plan, pads=pads, truncates=truncates))
    return Plan(output, storage=config.storage)


def _check_config(config: Config, packs: int) -> None:
    """Refuse settings that would change the order, and an order that is shorter than a step."""
    stage, *later_stages = config.stages
    is_one_pass = stage.epochs == 1 and not (later_stages or stage.stop_after or config.skip_steps)
    has_one_shape = len(stage.batch_sizes) == 1 and stage.align == 1
    holds_tokens = isinstance(layout_for(config.layout, config.fields), DecoderOnly)
    if not (is_one_pass and has_one_shape and holds_tokens) or stage.exclude or stage.where or config.holdout:
        raise PlanfeedError(
            "The order file decides the steps. Give the config sources, a tokenizer, one seq_len and one "
            "global_batch_size, and no stages, align, holdout, skip_steps, fields or layout."
        )
    if stage.batch_columns:
        raise PlanfeedError("batch_columns: an imported order cannot carry columns. Leave it out.")
    if stage.group_size:
        raise PlanfeedError("balance.group: the order file decides the steps. Leave `group` out.")
    for name, source in config.sources.items():
        if (
            source.where
            or source.split_by
            or any(each.where or each.upsample or each.subsample for each in source.inputs)
        ):
            raise PlanfeedError(
                f"sources.{name}: the order file decides the records. "
                "Give no where, upsample, subsample or split_by."
            )
    if packs < stage.batch_sizes[0]:
        raise PlanfeedError(f"The order has {packs:,} packs, and a step needs {stage.batch_sizes[0]:,}.")


def _match_paths(packs: Packs, ingested_files: list[IngestedFile], bases: list[Path]) -> Array:
    """The shard number of each path in paths.json. Relative paths are tried from each of `bases`.

    Several sources may read one file. Each repetition of its path then goes to the next source's shard.
    """
    shards_of = defaultdict(list)
    for number, file in enumerate(ingested_files):
        shards_of[str(file.path.resolve())].append(number)
    times_listed = Counter[str]()
    found = []
    for path in packs.paths:
        names = [path] if url_scheme(path) else [os.path.realpath(base / path) for base in bases]
        name = next((name for name in names if name in shards_of), None)
        if name is None:
            raise PlanfeedError(
                f"{packs.folder / 'paths.json'}: no source reads {path}. {choices(path, shards_of, 5)}"
            )
        shards = shards_of[name]
        found.append(shards[min(times_listed[name], len(shards) - 1)])
        times_listed[name] += 1
    return np.array(found, np.int64)
