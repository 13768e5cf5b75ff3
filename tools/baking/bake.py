"""`planfeed bake`: a plan that holds its own tokens, in training order. docs/formats.md has the layout."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import click
import msgspec
import numpy as np
import xxhash

from planfeed.executor.view import PlanView
from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.machine import usable_cores
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError, explaining
from planfeed.formats.plan.arrays import ARRAYS, PLANNED_FILES, array_bytes
from planfeed.formats.plan.directory import Plan, read_manifest
from planfeed.formats.plan.key_collisions import KeyCollisionGuard
from planfeed.formats.plan.manifest import Baked, FolderPaths, Manifest
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.shards.shard import SHARD_FILE, remedy_for
from planfeed.formats.storage.atomic import drafting
from planfeed.formats.storage.checked_json import encode_checked_json
from planfeed.formats.storage.locations import (
    Location,
    consume,
    first_present,
    is_inside,
    joined,
    local_folder,
    location,
    retries_for,
)
from planfeed.formats.storage.npy import npy_header
from planfeed.formats.storage.retry import CorruptError, rereading
from planfeed.planner.tokenizer.files import MAIN
from planfeed.planner.tokenizer.saved import tokenizer_of
from planfeed.tools.baking.output import INDEXES, MARKER, UNFINISHED, Output, output_at
from planfeed.tools.baking.parts import Part, count_parts, row_hashes
from planfeed.tools.baking.source import Source, glimpse_of
from planfeed.tools.commands.options import Whole, json_option, plan_argument
from planfeed.tools.commands.terminal import print_json, progress_bars
from planfeed.tools.named_plan import NamedPlan
from planfeed.tools.progress import Progress, in_parallel_with_progress
from planfeed.tools.text import printable, size

PART_BYTES = 64 << 20
_BYTES_A_SLICE = 64  # of memory, while its part is made
_BAKED = ARRAYS["baked"]
_FILES_AT_ONCE = 16  # small ones


def _share(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"expected I/N with I from 0 to N - 1, such as 0/8, not {text!r}.")
    return int(match[1]), int(match[2])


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
    share: tuple[int, int] | None,
    force: bool,
    as_json: bool,
) -> None:
    """Write a plan's tokens in training order, as a plan that needs no store and no data file.

    Run it again to go on after a failure, or to finish when every --share is done.
    """
    if share and force:
        raise click.UsageError("--share takes no --force, since one share would remove another's work.")
    plan = named.open()
    target = location(output, Path.cwd(), plan.storage).resolve()
    if is_inside(target, plan.path) or any(
        is_inside(each, target) for each in (plan.path, *plan.store_folders)
    ):
        raise PlanfeedError(f"{output} overlaps the plan to bake, or its store. Choose another place.")
    with (
        progress_bars() as show,
        _scratch_folder(scratch, digest_of(plan.manifest.files, share)) as folder,
        output_at(target, folder, force=force) as place,
    ):
        bake = _Bake(plan, _rows_per_part(plan), place, workers or min(8, usable_cores()), show)
        written = bake.run(folder, share, force=force)
    parts, notes = count_parts(plan, bake.rows_per_part), list(_notes(plan))
    if as_json:
        done = {"parts_written": len(written), "bytes_written": sum(written), "finished": bake.is_finished}
        print_json({"fingerprint": plan.manifest.fingerprint, "parts": parts, **done, "notes": notes})
        return
    state = "is baked" if bake.is_finished else "is unfinished until you bake it once without --share"
    work = f"Wrote {len(written):,} of its {parts:,} parts, {size(sum(written))}."
    click.echo("\n".join(map(printable, [f"{output} {state}. {work}", *notes])))


@contextmanager
def _scratch_folder(parent: str | None, name: str) -> Iterator[Path]:
    """Only in a folder that the user has named does a failure leave anything, for the next attempt."""
    if parent is None:
        with explaining("write to", tempfile.gettempdir()), drafting(Path(tempfile.gettempdir())) as folder:
            yield folder
        return
    folder = local_folder(parent, "--scratch") / f"planfeed-bake-{name}"
    with explaining("write to", parent):
        folder.mkdir(parents=True, exist_ok=True)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def _rows_per_part(plan: Plan) -> int:
    """As many as fill a part on average, but the longest rows may overfill it only four times."""
    manifest, width = plan.manifest, int(plan.shards["width"].max())
    if manifest.baked:
        return manifest.baked.rows_per_part
    total = manifest.tokens * width + (manifest.slices + manifest.rows) * _BYTES_A_SLICE
    longest = max(stage.seq_len for stage in manifest.stages) * manifest.layout.sides * width
    return max(1, min(PART_BYTES * manifest.rows // total, 4 * PART_BYTES // longest))


@dataclass(frozen=True)
class _Bake:
    plan: Plan
    rows_per_part: int
    output: Output
    workers: int
    show: Progress

    @property
    def is_finished(self) -> bool:
        return "plan.json" in self.output.names

    @cached_property
    def _glimpse(self) -> str | None:
        return glimpse_of(self.plan)

    def run(self, scratch: Path, share: tuple[int, int] | None, *, force: bool) -> list[int]:
        """Returns the sizes of the parts that it wrote. Nothing is replaced before the source is checked."""
        plan, output = self.plan, self.output
        in_parallel(plan.array, list(plan.files))  # Those at a URL are downloaded, once.
        for steps in PlanView(plan):
            self.show("rows", steps.rows.stop, plan.manifest.rows)
        KeyCollisionGuard(plan).check(plan.samples)
        what = self._describe(plan.manifest, self._glimpse)
        if self.is_finished and not force:
            self._check_finished()
            output.tidy()
            return []
        is_resumed = self._is_resumed(what, force=force)
        (index, shares), parts = share or (0, 1), count_parts(plan, self.rows_per_part)
        numbers = list(range(index * parts // shares, (index + 1) * parts // shares))
        token_bytes = sum(in_parallel(lambda number: self._part(number).size, numbers, self.workers))
        output.check_room(token_bytes if share else token_bytes + array_bytes(plan.manifest))
        if is_resumed:
            is_done = in_parallel_with_progress(self._is_done, numbers, self.workers, "resume", self.show)
            numbers = [number for number, done in zip(numbers, is_done, strict=True) if not done]

        with Source(plan, scratch) as source:
            if not plan.manifest.baked:
                in_parallel(lambda number: source.need(self._part(number)), numbers, self.workers)
                source.prepare(self.workers, self.show)
            output.look()  # Hours may have passed.
            self._is_resumed(what, force=force)
            output.begin(what)
            if not share:
                self._copy_plan_and_store()
            # While one thread waits for the disk or the network, another has its core.
            written = in_parallel_with_progress(
                lambda number: self._write_part(number, source), numbers, 2 * self.workers, "bake", self.show
            )
            try:
                source.check_unchanged()
            except PlanfeedError as error:
                output.write(MARKER, b"")  # so that no later attempt keeps these parts
                raise PlanfeedError(f"{error} That takes --force.") from error
        if not share:
            self._finish()
        return written

    def _describe(self, manifest: Manifest, glimpse: str | None) -> bytes:
        """The same for plans that give every rank the same batches, wherever they find their data."""
        arrays = [manifest.files["boundaries.npy"], manifest.files["samples.npy"], manifest.deal]
        deal = digest_of(arrays, manifest.mesh, msgspec.to_builtins(manifest.stages))
        text = f"plan {manifest.fingerprint}, dealt as {deal}, in parts of {self.rows_per_part} rows"
        return (f"{text}, of files that look like {glimpse}\n" if glimpse else f"{text}\n").encode()

    def _is_resumed(self, what: bytes, *, force: bool) -> bool:
        is_ours = self.output.read(MARKER) == what and not self.is_finished
        if self.output.names and not (is_ours or force):
            raise PlanfeedError(
                f"{self.output.path} holds the work of another bake. Choose another place, or use --force "
                "to replace it."
            )
        return is_ours

    def _part(self, number: int) -> Part:
        return Part.of(self.plan, self.rows_per_part, number)

    def _check_finished(self) -> None:
        path = self.output.path
        try:
            old = read_manifest(path)
            if old.baked and self._describe(old, None) == self._describe(self.plan.manifest, None):
                if old.baked.glimpse not in (None, self._glimpse):
                    raise PlanfeedError(
                        f"{path} was baked from other files, which look like this plan's under `identity: "
                        "index`. Choose another place, or use --force to replace it."
                    )
                baked = Plan(path)
                if damaged := baked.damaged(*old.files):
                    raise CorruptError(f"{path / damaged[0]} is damaged.")
                KeyCollisionGuard(baked).check(baked.samples)
                lines, rows_per_part = baked.array("baked"), old.baked.rows_per_part

                def check(number: int) -> None:
                    part = Part.of(baked, rows_per_part, number)  # Its key may be another.
                    self._check_part(part, lines[part.rows])

                parts = range(count_parts(baked, rows_per_part))
                in_parallel_with_progress(check, parts, self.workers, "check", self.show)
                return
        except CorruptError as error:
            raise PlanfeedError(f"{path} holds a damaged plan. Use --force to replace it. {error}") from error
        raise PlanfeedError(
            f"{path} holds a different plan: it has fingerprint {old.fingerprint}, and is "
            f"{'baked' if old.baked else 'not baked'}. Choose another place, or use --force to replace it."
        )

    def _check_part(self, part: Part, lines: Array) -> None:
        """One at a URL is not downloaded: its server checked it as it came."""
        (part.read if isinstance(self.output.path, Path) else part.check)(self.output.path, lines)

    def _is_done(self, number: int) -> bool:
        part = self._part(number)
        try:
            self._check_part(part, self._lines_of(part))
        except CorruptError:
            return False
        return True

    def _lines_of(self, part: Part) -> Array:
        name = f"{UNFINISHED}/{part.name}"
        data = self.output.read(name) or b""
        lines = np.frombuffer(data[: len(data) - len(data) % _BAKED.item_bytes], "<i8").reshape(-1, 3)
        if not part.owns(lines):
            raise CorruptError(f"{self.output.path / name} is missing or damaged. Bake again to mend it.")
        return lines

    def _write_part(self, number: int, source: Source) -> int:
        plan, part = self.plan, self._part(number)
        with self.output.writing(part.name) as file:
            if plan.manifest.baked:
                file.write(part.read(plan.path, lines := plan.array("baked")[part.rows]).data)
            else:
                hashes = []
                for piece, edges in source.pieces(part):
                    hashes.append(row_hashes(piece, edges))
                    file.write(piece.data)
                lines = part.lines(np.concatenate(hashes))
        self.output.write(f"{UNFINISHED}/{part.name}", lines.tobytes())
        return part.size

    def _copy_plan_and_store(self) -> None:
        plan, remedy = self.plan, "Copy the plan again, or make it again."
        names = [name for name in plan.manifest.files if name in PLANNED_FILES]
        in_parallel(lambda name: self._copy(plan.path / name, name, plan.manifest.files[name], remedy), names)
        lines = {line.key: line for line in plan.lines()}
        in_parallel_with_progress(
            self._copy_shard, list(lines.values()), _FILES_AT_ONCE, "indexes", self.show
        )
        if _has_saved_tokenizer(plan) and (tokenizer := tokenizer_of(plan, None)) and tokenizer.files:
            self.output.write(f"store/tokenizers/{tokenizer.digest}/{MAIN}", tokenizer.files.contents[MAIN])

    def _copy_shard(self, line: ShardLine) -> None:
        target = f"store/shards/{line.key[:2]}/{line.key}"
        if f"{target}/{SHARD_FILE}" in self.output.names:
            return
        folder, shard = self.plan.described_shard(line)
        for name, digest in shard.digests.items():
            if name not in INDEXES:
                raise PlanfeedError(f"{folder / SHARD_FILE} names an unknown file. {remedy_for(folder)}")
            self._copy(folder / name, f"{target}/{name}", digest, remedy_for(folder))
        self.output.write(f"{target}/{SHARD_FILE}", encode_checked_json(shard))

    def _copy(self, path: Location, name: str, digest: str, remedy: str) -> None:
        def copy(pieces: Iterator[bytes]) -> None:
            state = xxhash.xxh3_128()
            with self.output.writing(name) as file:
                for piece in pieces:
                    state.update(piece)
                    file.write(piece)
                if state.hexdigest() != digest:
                    raise CorruptError(f"{path} is damaged: its content is not what was planned. {remedy}")

        rereading(lambda: consume(path, copy), retries_for(path))

    def _finish(self) -> None:
        plan, output = self.plan, self.output
        state = xxhash.xxh3_128(header := npy_header(_BAKED.dtype, _BAKED.shape(plan.manifest)))

        def lines_of(number: int) -> bytes:
            return rereading(lambda: self._lines_of(self._part(number)).tobytes(), retries_for(output.path))

        with output.writing(_BAKED.file) as file:
            file.write(header)
            numbers = range(count_parts(plan, self.rows_per_part))
            for first in numbers[::_FILES_AT_ONCE]:
                for lines in in_parallel(lines_of, numbers[first : first + _FILES_AT_ONCE]):
                    state.update(lines)
                    file.write(lines)
        # Both are true wherever the baked plan goes.
        store, data = FolderPaths("store", "store"), FolderPaths(*[str(_data_folder(plan))] * 2)
        files = plan.manifest.files | {_BAKED.file: state.hexdigest()}
        baked = Baked(self.rows_per_part, self._glimpse)
        manifest = msgspec.structs.replace(plan.manifest, baked=baked, store=store, data=data, files=files)
        output.sync()
        output.write("plan.json", encode_checked_json(manifest))
        output.sync()
        output.tidy()


def _data_folder(plan: Plan) -> Location:
    """Only its name matters now, for audits."""
    line = plan.shard(0)
    return next(
        root for root in plan.data_folders if joined(root, line.file, plan.storage) == plan.data_file(line)
    )


def _has_saved_tokenizer(plan: Plan) -> bool:
    digest = plan.manifest.settings["tokenizer_digest"]
    return first_present([root / f"tokenizers/{digest}/{MAIN}" for root in plan.store_folders]).is_file()


def _notes(plan: Plan) -> Iterator[str]:
    unhashed = sum(not line.hashed for line in plan.lines())
    if unhashed and not plan.manifest.baked:
        yield f"Under `identity: index`, the tokens of {unhashed:,} of the files could not be checked."
    if plan.manifest.settings["tokenizer_digest"] not in (None, "bytes") and not _has_saved_tokenizer(plan):
        yield "The store lacks the tokenizer, so `show` and `locate` will need --tokenizer."
