"""A plan as XTuner's preset packs, and what stock XTuner would refuse in them or read otherwise."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from planfeed.executor.view import PlanView
from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.checksums import END, START
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.storage.npy import NpyWriter
from planfeed.tools.audit.info import splits_turns
from planfeed.tools.output_kinds import PACKS
from planfeed.tools.outputs import outside_of, writing

_SAMPLE_COLUMNS = 6  # file, record, a range of characters and a range of tokens


class XTunerExport(NamedTuple):
    """What an XTuner job must be given to train on exported packs, and what would still go wrong."""

    pack_max_length: int
    global_batch_size: int
    data_ranks: int
    warnings: list[str]


def export_xtuner(plan: Plan, output: str, *, mesh: dict[str, int] | None, force: bool) -> XTunerExport:
    view = PlanView(plan, mesh)
    seq_len, batch_size = _shape(plan.manifest, view.data_ranks)
    with writing(outside_of(plan, output), PACKS, force=force) as folder:
        short_packs, late_tails = _write_packs(view, folder, seq_len, batch_size)

    warnings = []
    if short_packs:
        warnings.append(
            f"{short_packs:,} packs are not full. XTuner's DataloaderConfig refuses those, unless it is "
            "patched to pass short_pack_strategy='padding'. A plan with `packing: concat` has none."
        )
    if late_tails:
        warnings.append(
            f"{late_tails:,} slices go on with a record in the middle of a pack. XTuner trains the slice "
            "before each to predict its first token. `packing: concat` or `too_long: truncate` avoids that."
        )
    files_by_problem: dict[str, list[str]] = {}
    for line in plan.lines():
        for problem in _problems_of_file(plan, line):
            files_by_problem.setdefault(problem, []).append(line.file)
    for problem, (first, *others) in files_by_problem.items():
        warnings.append(f"{first}{f' and {len(others):,} more' if others else ''}: {problem}")
    return XTunerExport(seq_len, batch_size, view.data_ranks, warnings)


def _shape(manifest: Manifest, ranks: int) -> tuple[int, int]:
    """The plan's one `seq_len` and one batch size. A plan that XTuner cannot take at all is refused."""
    if manifest.layout.holds_pairs or splits_turns(manifest):
        raise PlanfeedError(
            "XTuner makes one sequence of each record, so it cannot take preference pairs or `split_turns`. "
            "Export this plan --to parquet."
        )
    (seq_len, align, batch_size), *others = {
        (stage.seq_len, stage.align, span.global_batch_size)
        for stage in manifest.stages
        for span in stage.spans
    }
    if others or align > 1 or batch_size % ranks or not manifest.layout.is_packed:
        raise PlanfeedError(
            "XTuner takes packed tokens with one seq_len, one batch size that the data ranks divide, and no "
            "`align`. This plan is not like that. Export it --to parquet."
        )
    if manifest.empty_rows:
        raise PlanfeedError(
            f"The plan has {manifest.empty_rows:,} empty rows, and XTuner fails on a pack with no slice. "
            "Plan with `drop_last: true`, or export it --to parquet."
        )
    return seq_len, batch_size


def _write_packs(view: PlanView, folder: Path, seq_len: int, batch_size: int) -> tuple[int, int]:
    """Write the files. Returns the counts of short packs, and of records' tails that follow another slice."""
    ranks = view.data_ranks
    folder.mkdir()
    boundaries = NpyWriter(folder / "boundaries.npy", "<i8")
    samples = NpyWriter(folder / "samples.npy", "<i8", _SAMPLE_COLUMNS)
    order = NpyWriter(folder / "order.npy", "<i8")
    boundaries.append(np.zeros(1))
    short_packs = late_tails = 0
    for block in view:
        slices: Array = block.samples.astype(np.int64)
        firsts = block.boundaries[:-1]
        pack_lengths = np.add.reduceat(slices[:, END] - slices[:, START], firsts)
        short_packs += int(np.count_nonzero(pack_lengths < seq_len))
        late_tails += int(np.count_nonzero(np.delete(slices[:, START], firsts)))
        boundaries.append(samples.count + block.boundaries[1:])
        # A range of characters of -1:-1 stands for the record's whole text.
        samples.append(np.insert(slices, [START, START], -1, axis=1))
        # In XTuner rank r reads every `ranks`-th pack from r on. In a plan it reads consecutive rows.
        rows = np.arange(block.rows.start, block.rows.stop).reshape(-1, ranks, batch_size // ranks)
        order.append(rows.transpose(0, 2, 1).ravel())
    for writer in (boundaries, samples, order):
        writer.finish()
    paths = [str(view.plan.data_file(line)) for line in view.plan.lines()]
    (folder / "paths.json").write_text(json.dumps(paths, indent=1))
    return short_packs, late_tails


def _problems_of_file(plan: Plan, line: ShardLine) -> Iterator[str]:
    """Why XTuner, which tokenizes a file again, would not get the plan's records from it."""
    path = plan.data_file(line)
    if not (isinstance(path, Path) and path.suffix == ".jsonl"):
        yield "XTuner reads only local, uncompressed .jsonl files."
    elif path.is_file():
        with path.open("rb") as file:
            if sum(1 for _ in file) != line.records:
                yield "XTuner counts blank lines as records, and so would read other ones. Remove them."
    try:
        recipe = plan.described_shard(line)[1].recipe
    except PlanfeedError:
        yield "its shard is not at hand, so how XTuner would read it is unchecked. Give --store."
    else:
        yield from _problems_of_recipe(recipe)


def _problems_of_recipe(recipe: Mapping[str, Any]) -> Iterator[str]:
    if "preprocess" in recipe or "strip" in recipe:
        yield "XTuner applies neither `preprocess` nor `strip_tokens`. Write their results to a file."
    if "tokens" in recipe or "turns" in recipe:
        yield "XTuner tokenizes text, and has no stock function that reads token ids."
    elif "text" not in recipe:
        yield "XTuner renders examples by a template of its own, so its tokens and targets may differ."
    else:
        if recipe["text"] != "content":
            yield f"XTuner's pre-training function reads the column `content`, not `{recipe['text']}`."
        if "before" in recipe or "after" not in recipe:
            flags = f"add_bos_token={'before' in recipe}, add_eos_token={'after' in recipe}"
            yield f"XTuner adds EOS and no BOS, unless its tokenize function is given {flags}."
