"""The planner from end to end: config, ingest, catalog, steps, publish."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from planfeed.formats.common.arrays import Array
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import PathLike
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.storage.locations import Location, location
from planfeed.formats.storage.remote import Remote
from planfeed.formats.storage.settings import Storage
from planfeed.formats.topology import warn_of_unknown_dims
from planfeed.planner.arguments import check_arguments, check_keep, check_work, progress_or_silence
from planfeed.planner.catalog.build import make_catalog
from planfeed.planner.catalog.stage_filter import stage_filters
from planfeed.planner.config.parse import storage_of
from planfeed.planner.corpus.corpus import Corpus, ingest_corpus, load_config, locked_corpus, store_of
from planfeed.planner.corpus.from_plan import read_old_plan, recall_files
from planfeed.planner.corpus.holdout import part_of, without_empty_sources
from planfeed.planner.corpus.ingest_again import KEYS_TO_GIVE, ingest_again
from planfeed.planner.corpus.lock import Ingested, past_of_lock, write_lock
from planfeed.planner.corpus.past import past_of_plan
from planfeed.planner.discovery.paths import local_path
from planfeed.planner.explain.keep import KeepGuard, KeptSteps
from planfeed.planner.ingest.run import Progress
from planfeed.planner.output.draft import Draft, PlanOutput, drafting_plan
from planfeed.planner.output.room import shortage_after_catalog, shortage_before_ingest
from planfeed.planner.steps.batch_columns import BatchColumnLookup
from planfeed.planner.steps.finalize import FinalSteps
from planfeed.planner.steps.memory_bound import check_planning_memory
from planfeed.planner.steps.run import plan_run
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
    data: PathLike | None = None,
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
        data: With an old plan, the folder of its data files. They are ingested again from the plan's
            settings, so no store is needed. `overrides` may then name the `tokenizer` or a `chat_template`.
    """
    check_arguments(config=config, output=output, overrides=overrides)
    check_arguments(holdout=holdout, expect=expect, locked=locked, data=data)
    check_keep(keep)
    check_work(workers, executor)
    progress = progress_or_silence(progress)
    overrides = overrides or {}

    old_plan = _plan_to_rebuild(config, overrides)
    if old_plan:
        may_give = {"store", "storage", *(KEYS_TO_GIVE if data else ())}
        if holdout is not None or (rehash and not data) or locked or set(overrides) - may_give:
            raise PlanfeedError(f"{old_plan} is rebuilt as it was. To change it, plan from its config.")
        storage = storage_of(overrides)
        kept = KeptSteps.open(*keep, storage) if keep else None
        old = read_old_plan(old_plan, overrides.get("store"), storage, will_ingest=bool(data))
        is_baked_store = old.manifest.baked and not data  # It never changes, and is never cleaned.
        with (
            drafting_plan(output, old.store, storage, force=force) as draft,
            nullcontext() if is_baked_store else old.store.planning(create=bool(data)),
        ):
            if data:
                how = {"workers": workers, "executor": executor, "rehash": rehash, "progress": progress}
                files = ingest_again(old, location(data, Path.cwd(), storage), overrides, **how)
            else:
                files = recall_files(old)
            return _plan_corpus(old.corpus(files), draft, kept, expect or old.manifest.fingerprint, progress)
    if data:
        raise PlanfeedError("--data goes with an old plan. A config names its own files.")

    # Config. What can be refused without the data is refused here, since ingest may take hours.
    settings, base = load_config(config, overrides)
    kept = KeptSteps.open(*keep, settings.storage) if keep else None
    part_of(settings, holdout)  # This refuses an unknown name.
    if locked and rehash:
        raise PlanfeedError("A locked plan reads no data file, so it cannot rehash. Give that to `ingest`.")
    lock = _lock_path(config, None if locked is True else locked) if locked else None
    warn_of_unknown_dims(settings.mesh or {})
    store = store_of(settings, base)
    with (
        drafting_plan(output, store, settings.storage, force=force) as draft,
        store.planning(create=not lock),
    ):
        if holdout is None:
            draft.require_room(shortage_before_ingest(settings, draft.possible_disks))

        # Ingest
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
                past=past_of_plan(kept.plan) if kept else None,
            )
        return _plan_corpus(corpus, draft, kept, expect, progress)


def _plan_corpus(
    corpus: Corpus, draft: Draft, kept: KeptSteps | None, expect: str | None, progress: Progress
) -> Manifest:
    """All that follows ingest."""
    # Catalog
    catalog = make_catalog(corpus, draft.folder)
    config = catalog.membership.applied_to(corpus.config)
    holdout = corpus.settings["holdout_used"]
    if holdout is not None:
        sizes = {name: source.size for name, source in catalog.sources.items()}
        config = without_empty_sources(config, sizes, holdout)

    with PlanOutput(draft, corpus) as plan:
        shards = plan.table.entries
        draft.require_room(
            shortage_after_catalog(config, catalog, corpus.exclusions, shards["source"], draft.possible_disks)
        )
        progress("memory", check_planning_memory(config, catalog), None)

        # Steps
        guard = KeepGuard(kept, corpus, plan.table.lines, config.sources) if kept else None
        sink = _Sink(plan, guard, progress, total_steps(config))
        filters = stage_filters(corpus, config, catalog.membership.listed_as, shards["source"], draft.folder)
        with BatchColumnLookup(config, corpus.store, corpus.ingested_files, draft.folder) as columns:
            run = plan_run(config, catalog, shards, filters, columns, corpus.layout, sink, holdout)
        if guard:
            guard.finish()

        # Publish
        return plan.publish(run, expect)


class _Sink:
    """Passes a run's steps to the guard of `keep`, then to the plan's files, and reports the progress."""

    def __init__(
        self, plan: PlanOutput, guard: KeepGuard | None, progress: Progress, total: int | None
    ) -> None:
        self._plan = plan
        self._guard = guard
        self._progress = progress
        self._total = total
        self._done = 0

    def begin_stage(self) -> None:
        if self._guard:
            self._guard.begin_stage()

    def add_steps(self, steps: FinalSteps) -> None:
        if self._guard:
            self._guard.check(steps.steps)
        self._plan.add_steps(steps)
        self._done += len(steps.steps)
        self._progress("plan", self._done, self._total)

    def add_skipped(self, samples: Array) -> None:
        self._plan.add_skipped(samples)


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

    The lock of run.yaml is run.lock, unless `output` names another file. If that lock exists, its unchanged
    inputs keep their files and shards. The other arguments are those of `build_plan`.
    """
    check_arguments(config=config, output=output, overrides=overrides)
    check_work(workers, executor)
    progress = progress_or_silence(progress)
    settings, base = load_config(config, overrides or {})
    path = _lock_path(config, output)
    past, notes = past_of_lock(path, settings, base)
    with store_of(settings, base).planning(create=True):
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
    """The storage settings that `build_plan` uses for the same arguments."""
    if _plan_to_rebuild(config, overrides):
        return storage_of(overrides)
    return load_config(config, overrides)[0].storage


def _plan_to_rebuild(config: PathLike | Mapping[str, Any], overrides: Mapping[str, Any]) -> Location | None:
    """The plan that the `config` argument names, or None if it is a config.

    A folder is a plan. So is a URL, unless its suffix shows that it was meant as a config file.
    """
    if not isinstance(config, str | os.PathLike):
        return None
    path = location(config, Path.cwd(), Storage())
    if isinstance(path, Remote):
        return None if path.suffix in (".yaml", ".yml", ".json") else Remote(path.url, storage_of(overrides))
    return path.resolve() if os.path.isdir(path) else None


def _lock_path(config: PathLike | Mapping[str, Any], given: PathLike | None) -> Path:
    """The path that was given for a lock, or else the one beside the config."""
    if given is not None:
        return local_path(os.fspath(given), Path.cwd())
    if not isinstance(config, str | os.PathLike):
        raise PlanfeedError(
            "A lock lies beside its config, and this config is no file. Give the lock's path."
        )
    return local_path(os.fspath(config), Path.cwd()).with_suffix(".lock")
