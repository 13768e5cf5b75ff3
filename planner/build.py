"""From a config to a plan directory, or to a lock."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planfeed.formats.common.hashing import as_hex
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.directory import PathLike, read_manifest
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.atomic import drafting
from planfeed.formats.storage.locations import Location, is_inside, location
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import Storage
from planfeed.planner.arguments import check_arguments, check_keep, check_work, progress_or_silence
from planfeed.planner.catalog.build import Catalog, make_catalog
from planfeed.planner.config.run import storage_of
from planfeed.planner.corpus.corpus import (
    Corpus,
    ingest_corpus,
    load_config,
    locked_corpus,
    recall_corpus,
    store_of,
)
from planfeed.planner.corpus.holdout import part_of, without_empty_sources
from planfeed.planner.corpus.lock import Ingested, check_replaceable, past_of_lock, write_lock
from planfeed.planner.discovery.paths import local_path
from planfeed.planner.explain.keep import Keeper
from planfeed.planner.ingest.run import Progress
from planfeed.planner.output.cache_sizing import plan_caching
from planfeed.planner.output.checks import enforce
from planfeed.planner.output.publish import check_output, install
from planfeed.planner.output.room import check_room, check_room_before_ingest
from planfeed.planner.output.shard_table import ShardTable, folder_paths, make_shard_table
from planfeed.planner.output.writer import PlanWriter
from planfeed.planner.steps.finalize import FinalSteps
from planfeed.planner.steps.memory_bound import check_planning_memory
from planfeed.planner.steps.run import Run, plan_run
from planfeed.planner.steps.stages import total_steps


def build_plan(
    config: PathLike | Mapping[str, Any],
    output: PathLike | None,
    *,
    overrides: Mapping[str, Any] | None = None,
    holdout: str | None = None,
    keep: tuple[PathLike, int] | None = None,
    expect: str | None = None,
    force: bool = False,
    locked: bool | PathLike = False,
    workers: int | None = None,
    executor: Executor | None = None,
    rehash: bool = False,
    progress: Progress | None = None,
) -> Manifest:
    """Plan a run, and return what its plan.json holds.

    Args:
        config: A YAML or JSON file; a dict, whose relative paths start at the working folder; or the
            folder of a plan, whose arrays are made again from its settings and its shards.
        output: The plan's folder or URL. None is a dry run: it fills the store, and writes no plan.
        overrides: Top-level keys that replace the config's. Those of `storage` replace one by one.
        holdout: Plan the evaluation of this held-out part, instead of training.
        keep: An old plan and a step. If a step before it changes, raise `CheckFailedError`. Inputs that
            have not changed keep the old plan's files and shards, even if ingest was corrected since.
        expect: A fingerprint. If the plan's is another, raise `CheckFailedError`.
        force: Replace a different plan at `output`.
        locked: Take the files and their shards from the config's lock, or from the lock at this path,
            and read no data.
        workers: Threads for ingest. The default is one for each core of the CPU quota, or with
            `executor` one for each file.
        executor: Ingest each file as a task of this executor, such as a cluster's.
        rehash: Read every data file again, instead of trusting its size and time.
        progress: Called from any thread with a phase's name, the amount done, and the total if known.
    """
    check_arguments(config=config, output=output, overrides=overrides)
    check_arguments(holdout=holdout, expect=expect, locked=locked)
    check_keep(keep)
    check_work(workers, executor)
    progress = progress_or_silence(progress)
    overrides = overrides or {}
    if old := _old_plan(config, overrides):
        if holdout is not None or rehash or locked or set(overrides) - {"store", "storage"}:
            raise PlanfeedError(f"{old} is rebuilt as it was. To change it, plan from its config.")
        storage = storage_of(overrides)
        keeper = Keeper(*keep, storage) if keep else None
        expect = expect or read_manifest(old).fingerprint
        corpus = recall_corpus(old, overrides.get("store"), storage)
        with drafting_plan(output, corpus.store, storage, force=force) as draft:
            return _plan(corpus, draft, keeper, expect, progress)

    settings, base = load_config(config, overrides)
    keeper = Keeper(*keep, settings.storage) if keep else None
    part_of(settings, holdout)  # Check the name before the work.
    if locked and rehash:
        raise PlanfeedError("A locked plan reads no data file, so it cannot rehash. Give that to `ingest`.")
    lock = _lock_path(config, None if locked is True else locked) if locked else None
    with drafting_plan(output, store_of(settings, base), settings.storage, force=force) as draft:
        if holdout is None:
            check_room_before_ingest(settings, draft.possible_disks)
        if lock:
            corpus = locked_corpus(settings, base, lock, holdout=holdout)
        else:
            corpus = ingest_corpus(
                settings,
                base,
                holdout=holdout,
                workers=workers,
                executor=executor,
                rehash=rehash,
                progress=progress,
                past=keeper.past() if keeper else None,
            )
        return _plan(corpus, draft, keeper, expect, progress)


def build_lock(
    config: PathLike | Mapping[str, Any],
    output: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    rehash: bool = False,
    progress: Progress | None = None,
) -> Ingested:
    """Fill the store, and write the lock from which `build_plan(locked=True)` plans without the data.

    The lock of run.yaml is run.lock, unless `output` names another file. Inputs that a lock there has, and
    that have not changed, keep their files and shards. The rest is as for `build_plan`.
    """
    check_arguments(config=config, output=output, overrides=overrides)
    check_work(workers, executor)
    progress = progress_or_silence(progress)
    settings, base = load_config(config, overrides or {})
    path = _lock_path(config, output)
    check_replaceable(path)
    past, notes = past_of_lock(path, settings, base)
    corpus = ingest_corpus(
        settings,
        base,
        holdout=None,
        workers=workers,
        executor=executor,
        rehash=rehash,
        progress=progress,
        past=past,
    )
    tokenizer = corpus.tokenizer.facts if corpus.tokenizer else None
    return write_lock(path, settings, corpus.config, base, corpus.ingested_files, tokenizer, notes)


def storage_for(config: PathLike | Mapping[str, Any], overrides: Mapping[str, Any]) -> Storage:
    """How `build_plan` reaches URLs, given these."""
    if _old_plan(config, overrides):
        return storage_of(overrides)
    return load_config(config, overrides)[0].storage


def _old_plan(config: PathLike | Mapping[str, Any], overrides: Mapping[str, Any]) -> Location | None:
    """The plan that stands for a config, if one does. A config itself is never at a URL."""
    if not isinstance(config, str | os.PathLike):
        return None
    path = location(config, Path.cwd(), Storage())
    if isinstance(path, Remote):
        return None if path.suffix in (".yaml", ".yml", ".json") else Remote(path.url, storage_of(overrides))
    return path.resolve() if os.path.isdir(path) else None


def _lock_path(config: PathLike | Mapping[str, Any], told: PathLike | None) -> Path:
    if told is not None:
        return local_path(os.fspath(told), Path.cwd())
    if not isinstance(config, str | os.PathLike):
        raise PlanfeedError(
            "A lock lies beside its config, and this config is no file. Give the lock's path."
        )
    return local_path(os.fspath(config), Path.cwd()).with_suffix(".lock")


@dataclass(frozen=True)
class Draft:
    folder: Path
    target: Location
    is_dry: bool
    force: bool

    @property
    def possible_disks(self) -> list[Path]:
        """Where the plan's arrays must fit. For a dry run, the working folder stands for the output."""
        return [Path.cwd(), self.folder.parent] if self.is_dry else [self.folder.parent]


@contextmanager
def drafting_plan(output: PathLike | None, store: Store, storage: Storage, *, force: bool) -> Iterator[Draft]:
    """Entered before ingest, so that an output that cannot be written is refused at once."""
    target = _dry_run_folder(store) / ".dry-run" if output is None else location(output, Path.cwd(), storage)
    with explaining("write the plan", target):
        target = target.resolve()
        if is_inside(store.root, target):
            raise PlanfeedError(f"The store {store.root} lies in the plan's folder. Give each its own.")
        check_output(target)
        scratch = target.parent if isinstance(target, Path) else Path(tempfile.gettempdir())
        with drafting(scratch) as folder:
            yield Draft(folder, target, output is None, force)


def _dry_run_folder(store: Store) -> Path:
    """For its scratch files. The store's disk is the likelier to have room, but it may be read-only."""
    with suppress(OSError):
        store.drafts.mkdir(parents=True, exist_ok=True)
        if os.access(store.drafts, os.W_OK):
            return store.drafts
    return Path(tempfile.gettempdir())


def write_plan(
    corpus: Corpus,
    draft: Draft,
    make_run: Callable[[Catalog, ShardTable, Callable[[FinalSteps], None]], Run],
    expect: str | None = None,
) -> Manifest:
    """Write the steps that `make_run` emits, and put the plan in its place if it passes its checks."""
    config = corpus.config
    part = part_of(config, corpus.settings["holdout_used"])
    catalog = make_catalog(config, corpus.ingested_files, corpus.layout, part, draft.folder)
    table = make_shard_table(corpus.ingested_files, list(config.sources))
    with nullcontext() if draft.is_dry else PlanWriter(draft.folder, table, corpus.exclusions) as writer:
        run = make_run(catalog, table, writer.append if writer else lambda _: None)
        manifest = _manifest(corpus, run, table, draft.target)
        enforce(config.checks, expect, manifest)
        if writer:
            manifest = writer.finish(manifest, run.skipped)
            manifest = install(draft.folder, draft.target, manifest, force=draft.force)
    return manifest


def _plan(
    corpus: Corpus, draft: Draft, keeper: Keeper | None, expect: str | None, progress: Progress
) -> Manifest:
    def make_run(catalog: Catalog, table: ShardTable, write: Callable[[FinalSteps], None]) -> Run:
        config, holdout = corpus.config, corpus.settings["holdout_used"]
        if holdout is not None:
            sizes = {name: each.size for name, each in catalog.sources.items()}
            config = without_empty_sources(config, sizes, holdout)
        check_room(config, catalog, corpus.exclusions, table.entries["source"], draft.possible_disks)
        progress("memory", check_planning_memory(config, catalog), None)
        steps, total = 0, total_steps(config)

        def emit(sealed: FinalSteps) -> None:
            nonlocal steps
            if keeper:
                keeper.check(sealed.steps, corpus.settings, table.lines, corpus.exclusions)
            write(sealed)
            progress("plan", steps := steps + len(sealed.steps), total)

        begin_stage = keeper.begin_stage if keeper else lambda: None
        run = plan_run(
            config, catalog, table.entries, corpus.exclusions, corpus.layout, emit, begin_stage, holdout
        )
        if keeper:
            keeper.check(None, corpus.settings, table.lines, corpus.exclusions)
            keeper.warn_of_source_ids(list(config.sources))
        return run

    return write_plan(corpus, draft, make_run, expect)


def _manifest(corpus: Corpus, run: Run, table: ShardTable, target: Location) -> Manifest:
    finalizer = run.finalizer
    tokens = int(finalizer.tally["tokens"].sum())
    positions = corpus.layout.sides * sum(
        span.steps * span.global_batch_size * stage.seq_len for stage in run.stages for span in stage.spans
    )
    return Manifest(
        fingerprint=as_hex(finalizer.digest),
        steps=finalizer.steps,
        rows=finalizer.rows,
        empty_rows=finalizer.rows - int(finalizer.tally["rows"].sum()),
        slices=finalizer.slices,
        records=int(finalizer.tally["records"].sum()),
        tokens=tokens,
        targets=int(finalizer.tally["targets"].sum()),
        padding=(positions - tokens) / positions,
        imbalance=run.imbalance,
        layout=corpus.layout,
        mesh=corpus.config.mesh,
        stages=run.stages,
        sources=run.accounts,
        settings=corpus.settings,
        shards=len(corpus.ingested_files),
        skipped_slices=len(run.skipped),
        exclusions=len(corpus.exclusions),
        imported=run.imported,
        caching=plan_caching(corpus.config, corpus.ingested_files, run.accounts, run.stages),
        payloads=table.payloads,
        store=folder_paths(corpus.store.root, target),
        data=folder_paths(table.data_folder, target),
        files={},
    )
