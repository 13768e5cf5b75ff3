"""A baked plan's files other than its parts: the plan's arrays, a store without payloads, and plan.json."""

from collections.abc import Iterator

import msgspec
import xxhash

from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.arrays import ARRAYS, PLANNED_FILES
from planfeed.formats.plan.directory import Plan
from planfeed.formats.plan.manifest import Baked, FolderPaths
from planfeed.formats.plan.shard_table import ShardLine
from planfeed.formats.shards.columns import column_files
from planfeed.formats.shards.shard import INDEX_FILES, SHARD_FILE, StoredColumn, remedy_for
from planfeed.formats.shards.store import COLUMN_FILE, column_name, shard_name, tokenizer_name
from planfeed.formats.storage.checked_json import encode_checked_json
from planfeed.formats.storage.locations import Location, consume, first_present, joined, retries_for
from planfeed.formats.storage.npy import npy_header
from planfeed.formats.storage.retry import CorruptError, rereading
from planfeed.planner.tokenizer.files import MAIN
from planfeed.planner.tokenizer.saved import tokenizer_of
from planfeed.tools.baking.output import Output
from planfeed.tools.baking.parts import Parts
from planfeed.tools.baking.resume import saved_lines
from planfeed.tools.progress import Progress, in_parallel_with_progress

_FILES_AT_ONCE = 16  # small ones
_LINES_AT_ONCE = 1 << 18  # of baked.npy
_BAKED = ARRAYS["baked"]


def copy_plan_and_store(plan: Plan, output: Output, progress: Progress) -> None:
    """Copy the plan's arrays, and what audits need of its store: indexes, columns and the tokenizer."""

    def copy_plan_file(name: str) -> None:
        remedy = "Copy the plan again, or make it again."
        _copy(plan.path / name, output, name, plan.manifest.files[name], remedy)

    in_parallel(copy_plan_file, [name for name in plan.manifest.files if name in PLANNED_FILES])
    shards = list({line.key: line for line in plan.lines()}.values())
    in_parallel_with_progress(
        lambda line: _copy_indexes(plan, line, output), shards, _FILES_AT_ONCE, "indexes", progress
    )
    columns = {each.key: (line, each) for line in plan.lines() for each in line.columns.values()}
    in_parallel(lambda each: _copy_column(plan, *each, output), list(columns.values()), _FILES_AT_ONCE)
    tokenizer = tokenizer_of(plan, None) if has_saved_tokenizer(plan) else None
    if tokenizer and tokenizer.files:
        for name, content in tokenizer.saved_files.items():
            output.write(f"store/{tokenizer_name(tokenizer.digest)}/{name}", content)


def has_saved_tokenizer(plan: Plan) -> bool:
    digest = plan.manifest.settings["tokenizer_digest"]
    return first_present([root / tokenizer_name(digest) / MAIN for root in plan.store_folders]).is_file()


def _copy_indexes(plan: Plan, line: ShardLine, output: Output) -> None:
    """Copy a shard without its payload. Its description goes last, and marks the copy as complete."""
    target = f"store/{shard_name(line.key)}"
    if f"{target}/{SHARD_FILE}" in output.names:
        return
    folder, shard = plan.described_shard(line)
    for name, digest in shard.digests.items():
        if name not in INDEX_FILES:
            raise PlanfeedError(f"{folder / SHARD_FILE} names an unknown file. {remedy_for(folder)}")
        _copy(folder / name, output, f"{target}/{name}", digest, remedy_for(folder))
    output.write(f"{target}/{SHARD_FILE}", encode_checked_json(shard))


def _copy_column(plan: Plan, line: ShardLine, column: StoredColumn, output: Output) -> None:
    target = f"store/{column_name(column.key)}"
    if f"{target}/{COLUMN_FILE}" in output.names:
        return
    for name, blocks in column_files(plan.store_of(line), column).items():
        with output.writing(f"{target}/{name}") as file:
            file.writelines(blocks)


def _copy(path: Location, output: Output, name: str, digest: str, remedy: str) -> None:
    """Copy a file to `name` in the output, provided that its content has this digest."""

    def copy(chunks: Iterator[bytes]) -> None:
        hasher = xxhash.xxh3_128()
        with output.writing(name) as file:
            for chunk in chunks:
                hasher.update(chunk)
                file.write(chunk)
            if hasher.hexdigest() != digest:
                raise CorruptError(f"{path} is damaged: its content is not what was planned. {remedy}")

    rereading(lambda: consume(path, copy), retries_for(path))


def finish(parts: Parts, output: Output, sample: str | None) -> None:
    """Write baked.npy and then plan.json, which makes the output a plan. `sample` is the `sample_digest`."""
    plan = parts.plan
    baked_digest = _write_baked_array(parts, output)
    steps = (parts.steps.start, parts.steps.stop) if parts.is_partial else None
    data_folder = str(_data_folder(plan))
    manifest = msgspec.structs.replace(
        plan.manifest,
        baked=Baked(parts.rows_per_part, sample, steps),
        # Both stay true wherever the baked plan is moved.
        store=FolderPaths("store", "store"),
        data=FolderPaths(data_folder, data_folder),
        files=plan.manifest.files | {_BAKED.file: baked_digest},
    )
    output.sync()
    output.write("plan.json", encode_checked_json(manifest))
    output.sync()
    output.remove_unfinished()


def _write_baked_array(parts: Parts, output: Output) -> str:
    """Join the lines that were saved with each part into baked.npy, and return that file's digest."""

    def lines_of(number: int) -> bytes:
        return rereading(lambda: saved_lines(output, parts.part(number)).tobytes(), retries_for(output.path))

    header = npy_header(_BAKED.dtype, (len(parts.rows), *_BAKED.item_shape))
    hasher = xxhash.xxh3_128(header)
    numbers = parts.numbers
    at_once = max(1, min(_FILES_AT_ONCE, _LINES_AT_ONCE // parts.rows_per_part))
    with output.writing(_BAKED.file) as file:
        file.write(header)
        for first in range(0, len(numbers), at_once):
            for lines in in_parallel(lines_of, numbers[first : first + at_once]):
                hasher.update(lines)
                file.write(lines)
    return hasher.hexdigest()


def _data_folder(plan: Plan) -> Location:
    """The folder in which the plan finds its data files. A baked plan only names it, in audits."""
    line = plan.shard(0)
    return next(
        root for root in plan.data_folders if joined(root, line.file, plan.storage) == plan.data_file(line)
    )
