"""The way from a run's steps to a published plan. The planner and the importers both go through it.

with drafting_plan(output, store, storage, force=force) as draft:
    corpus = ...
    with PlanOutput(draft, corpus) as plan:
        run = ...  # which calls `plan.add_steps`
        manifest = plan.publish(run)
"""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import as_hex
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.directory import PathLike
from planfeed.formats.plan.manifest import Manifest
from planfeed.formats.shards.store import Store
from planfeed.formats.storage.atomic import draft_parent, drafting
from planfeed.formats.storage.locations import Location, is_inside, location
from planfeed.formats.storage.settings import Storage
from planfeed.planner.corpus.corpus import Corpus
from planfeed.planner.output.cache_sizing import plan_caching
from planfeed.planner.output.checks import enforce
from planfeed.planner.output.publish import check_output, install
from planfeed.planner.output.shard_table import folder_paths, make_shard_table
from planfeed.planner.output.writer import PlanWriter
from planfeed.planner.steps.finalize import FinalSteps
from planfeed.planner.steps.run import Run


@dataclass
class Draft:
    """A temporary folder for a plan's files and the planner's scratch files, and where the plan will go."""

    folder: Path
    target: Location
    is_dry: bool
    force: bool
    _has_warned: bool = False

    @property
    def possible_disks(self) -> list[Path]:
        """Folders of which one must have room for the plan. A dry run may be meant for the working folder."""
        return [Path.cwd(), self.folder.parent] if self.is_dry else [self.folder.parent]

    def require_room(self, shortage: str | None) -> None:
        """Refuse the plan if room.py found a shortage. A dry run writes no plan, so it only warns, once."""
        if shortage and not self.is_dry:
            raise PlanfeedError(shortage)
        if shortage and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"This dry run goes on, but a real one would be refused. {shortage}", stacklevel=1)


@contextmanager
def drafting_plan(output: PathLike | None, store: Store, storage: Storage, *, force: bool) -> Iterator[Draft]:
    """Check the output, and make a draft folder. An `output` of None is a dry run.

    Enter this before ingest, so that an output that cannot be written is refused at once.
    """
    target = _dry_run_folder(store) / ".dry-run" if output is None else location(output, Path.cwd(), storage)
    with explaining("write the plan", target):
        target = target.resolve()
        if is_inside(store.root, target):
            raise PlanfeedError(f"The store {store.root} lies in the plan's folder. Give each its own.")
        check_output(target)
        scratch = draft_parent(target)
        with drafting(scratch) as folder:
            yield Draft(folder, target, is_dry=output is None, force=force)


def _dry_run_folder(store: Store) -> Path:
    """A folder for a dry run's scratch files. The store is likelier to have room, but may be read-only."""
    with suppress(OSError):
        store.drafts.mkdir(parents=True, exist_ok=True)
        if os.access(store.drafts, os.W_OK):
            return store.drafts
    return Path(tempfile.gettempdir())


class PlanOutput(ExitStack):
    """Takes a run's steps in order, and then publishes the plan. In a dry run it writes nothing."""

    def __init__(self, draft: Draft, corpus: Corpus) -> None:
        super().__init__()
        self.table = make_shard_table(corpus.ingested_files, list(corpus.config.sources))
        self._draft = draft
        self._corpus = corpus
        self._skipped_slices = 0
        self._slices = 0
        self._max_row_slices = 0
        self._writer: PlanWriter | None = None
        if not draft.is_dry:
            self._writer = self.enter_context(PlanWriter(draft.folder, self.table, corpus.exclusions))

    def add_steps(self, steps: FinalSteps) -> None:
        row_slices = np.diff(steps.boundaries, prepend=self._slices)
        self._max_row_slices = int(row_slices.max(initial=self._max_row_slices))
        self._slices += len(steps.samples)
        if self._writer:
            self._writer.add_steps(steps)

    def add_skipped(self, samples: Array) -> None:
        """Take the slices of steps in `skip_steps`, as items of skipped.npy."""
        self._skipped_slices += len(samples)
        if self._writer:
            self._writer.append("skipped", samples)

    def publish(self, run: Run, expect: str | None = None) -> Manifest:
        """Check the plan against `checks:` and the fingerprint to `expect`, and move it to its target."""
        manifest = self._manifest(run)
        enforce(self._corpus.config.checks, expect, manifest)
        if not self._writer:
            return manifest
        manifest = self._writer.finish(manifest)
        return install(self._draft.folder, self._draft.target, manifest, force=self._draft.force)

    def _manifest(self, run: Run) -> Manifest:
        """What plan.json will hold, but for the digests and the key that the writer adds."""
        corpus = self._corpus
        finalizer = run.finalizer
        tokens = int(finalizer.tally["tokens"].sum())
        positions = sum(
            step_run.steps * step_run.global_batch_size * corpus.layout.row_positions(stage.seq_len)
            for stage in run.stages
            for step_run in stage.spans
        )
        return Manifest(
            fingerprint=as_hex(finalizer.digest),
            steps=finalizer.steps,
            rows=finalizer.rows,
            empty_rows=finalizer.rows - int(finalizer.tally["rows"].sum()),
            slices=finalizer.slices,
            max_row_slices=self._max_row_slices,
            records=int(finalizer.tally["records"].sum()),
            tokens=tokens,
            targets=int(finalizer.tally["targets"].sum()),
            padding=(positions - tokens) / positions,
            imbalance=run.imbalance,
            layout=corpus.layout,
            mesh=corpus.config.mesh,
            stages=run.stages,
            sources=run.accounts,
            groups=run.groups,
            settings=corpus.settings,
            shards=len(corpus.ingested_files),
            skipped_slices=self._skipped_slices,
            exclusions=len(corpus.exclusions),
            imported=run.imported,
            order_notes=list(run.order_notes),
            caching=plan_caching(corpus.config, corpus.ingested_files, run.accounts, run.groups, run.stages),
            payloads=self.table.payloads,
            store=folder_paths(corpus.store.root, self._draft.target),
            data=folder_paths(self.table.data_folder, self._draft.target),
            files={},
        )
