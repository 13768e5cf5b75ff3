"""XTuner's order as a plan's steps, with their accounts."""

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.manifest import Account, StageSummary, StepRun
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.config.run import Config, data_parallel_size
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.ingest.ingested_file import IngestedFile
from planfeed.planner.output.draft import PlanOutput
from planfeed.planner.slices import Rows, lengths
from planfeed.planner.steps.balance.within_steps import Balancer
from planfeed.planner.steps.finalize import Finalizer
from planfeed.planner.steps.run import Run
from planfeed.planner.steps.token_accounts import with_ingest_notes
from planfeed.tools.importers.xtuner.rows import PackReader, check_lengths, truncated

_PACKS_AT_ONCE = 1 << 14
# A source's tokens in the packs that the order has, its tokens in the other packs, and its slices that
# were truncated.
_COUNTS = np.dtype([(name, "i8") for name in ("ordered", "unread", "truncated")])


def run_of_packs(
    corpus: Corpus,
    reader: PackReader,
    catalog: Catalog,
    plan: PlanOutput,
    *,
    pads: bool,
    truncates: bool,
) -> Run:
    """Add the order's whole steps to `plan`, and check and count the packs that it leaves out."""
    config = corpus.config
    packs = reader.packs
    (stage,) = config.stages
    batch_size = stage.batch_sizes[0]
    ranks = data_parallel_size(config)
    order = packs.order[: len(packs.order) // batch_size * batch_size]
    finalizer = Finalizer(catalog, plan.table.entries)
    balancer = Balancer(ranks)
    shape_key = corpus.layout.shape_key(stage.seq_len, stage.align)
    counts = np.zeros(len(config.sources), _COUNTS)
    is_used = np.zeros(len(packs), bool)

    def checked_rows(numbers: Array) -> Rows:
        rows = reader.rows(numbers)
        check_lengths(rows, numbers, stage.seq_len, pads=pads, truncates=truncates)
        return rows

    def sum_by_source(rows: Rows, slice_values: Array) -> Array:
        sources = plan.table.entries["source"][rows.slices["shard"]]
        return np.bincount(sources, slice_values, len(counts)).astype(np.int64)

    at_once = max(1, _PACKS_AT_ONCE // batch_size) * batch_size
    for first in range(0, len(order), at_once):
        numbers = order[first : first + at_once].astype(np.int64)
        # XTuner gives rank r the packs r, r + ranks, and so on. A plan gives a rank consecutive rows.
        numbers = numbers.reshape(-1, batch_size // ranks, ranks).transpose(0, 2, 1).ravel()
        is_used[numbers] = True
        whole = checked_rows(numbers)
        rows, is_cut = truncated(whole, stage.seq_len)
        counts["ordered"] += sum_by_source(whole, lengths(whole.slices))
        counts["truncated"] += sum_by_source(whole, is_cut)
        balancer.balance(rows, batch_size, stage, reorder=False)  # This only measures.
        plan.add_steps(finalizer.finalize(rows, batch_size, shape_key))
    for first in range(0, len(packs), _PACKS_AT_ONCE):
        rows = checked_rows(first + np.flatnonzero(~is_used[first : first + _PACKS_AT_ONCE]))
        counts["unread"] += sum_by_source(rows, lengths(rows.slices))
    if not finalizer.slices:
        raise PlanfeedError("The packs in the order hold no tokens.")

    accounts = {
        name: _account([each for each in corpus.ingested_files if each.source == name], tally, count)
        for name, tally, count in zip(config.sources, finalizer.tally, counts, strict=True)
    }
    used = int(is_used.sum())
    pack_counts = {
        "packs": len(packs),
        "omitted": len(packs) - used,
        "repeats": len(order) - used,
        "cut_off": len(packs.order) - len(order),
    }
    stages = [_stage_summary(config, finalizer.steps, accounts)]
    return Run(stages, accounts, finalizer, balancer.imbalance(), pack_counts)


def _stage_summary(config: Config, steps: int, accounts: dict[str, Account]) -> StageSummary:
    (stage,) = config.stages
    planned = {name: account.planned for name, account in accounts.items()}
    return StageSummary(
        name=config.stage_names[0],
        first_step=0,
        steps=steps,
        seq_len=stage.seq_len,
        packing="imported",
        align=stage.align,
        micro_batch_size=stage.micro_batch_size,
        hidden_size=stage.hidden_size,
        spans=[StepRun(steps, stage.batch_sizes[0])],
        mix=planned,
        tokens=planned,
    )


def _account(ingested_files: list[IngestedFile], tally: np.void, counts: np.void) -> Account:
    """A source's account. `tokens_in` counts a pack each time that the order has it, or else once."""
    planned = int(tally["tokens"])
    ordered = int(counts["ordered"])
    unread = int(counts["unread"])
    account = Account(
        files=len(ingested_files),
        records=sum(each.shard.records for each in ingested_files),
        epochs=planned / max(1, sum(each.shard.tokens for each in ingested_files)),
        tokens_in=ordered + unread,
        planned=planned,
        truncated=ordered - planned,
        dropped={},
        unread=unread,
        lost=1 - planned / ordered if ordered else 0.0,
        rows=int(tally["rows"]),
        targets=int(tally["targets"]),
        truncated_records=int(counts["truncated"]),
        dropped_records={},
        rows_cut_off=0,
        notes={},
    )
    return with_ingest_notes(account, [each.shard for each in ingested_files])
