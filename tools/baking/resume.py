"""What an earlier bake left in the output: whether it is of this plan, and which of its parts are sound."""

from pathlib import Path

import numpy as np
import xxhash

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.hashing import digest_of
from planfeed.formats.common.parallel import in_parallel
from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.arrays import ARRAYS
from planfeed.formats.plan.directory import Plan, read_manifest
from planfeed.formats.plan.key_collisions import KeyCollisionGuard
from planfeed.formats.plan.manifest import steps_text
from planfeed.formats.shards.pages import PAGE_BYTES, spot_pages
from planfeed.formats.storage.locations import Location, read_range
from planfeed.formats.storage.retry import CorruptError
from planfeed.tools.baking.output import UNFINISHED, Output
from planfeed.tools.baking.parts import Part, Parts, baked_lines
from planfeed.tools.progress import Progress, in_parallel_with_progress

_USE_FORCE = "Choose another place, or use --force to replace it."


def sample_digest(plan: Plan) -> str | None:
    """A digest of a few pages of each file under `identity: index`, or None if the plan has no such file.

    Plans of different such files may have one fingerprint, and this digest tells their bakes apart.
    plan.json holds it as `glimpse`.
    """
    if plan.manifest.baked:
        return plan.manifest.baked.glimpse
    lines = plan.lines()

    def page_hashes(shard: int) -> list[str] | None:
        if not plan.payload(lines[shard]).is_file():  # A missing file is an error only if a row needs it.
            return None
        path = plan.checked_payload(shard)
        size = int(plan.shards[shard]["size"])
        starts = [page * PAGE_BYTES for page in sorted(spot_pages(size))]
        return [xxhash.xxh3_64_hexdigest(read_range(path, at, min(at + PAGE_BYTES, size))) for at in starts]

    unhashed = [shard for shard, line in enumerate(lines) if not line.hashed]
    return digest_of(in_parallel(page_hashes, unhashed)) if unhashed else None


def marker_of(parts: Parts, sample: str | None) -> bytes:
    """The text that says which bake an unfinished output belongs to. `sample` is the `sample_digest`."""
    text = f"{parts.plan.manifest.identity}, in parts of {parts.rows_per_part} rows"
    if parts.is_partial:
        text += f", {steps_text(parts.steps)}"
    return (f"{text}, of files that look like {sample}\n" if sample else f"{text}\n").encode()


def refuse_other_bake(output: Output, marker: bytes) -> None:
    if output.names and not output.is_resumable(marker):
        raise PlanfeedError(
            f"{output.path} holds the work of another bake: of another plan, or other steps. {_USE_FORCE}"
        )


def check_finished(
    folder: Location, parts: Parts, sample: str | None, workers: int, progress: Progress
) -> None:
    """Refuse the plan in `folder`, unless it is an undamaged bake of the same plan and steps."""
    plan = parts.plan
    try:
        old = read_manifest(folder)
        if not old.baked or old.identity != plan.manifest.identity:
            raise PlanfeedError(
                f"{folder} holds a different plan: it has fingerprint {old.fingerprint}, and is "
                f"{'baked' if old.baked else 'not baked'}. {_USE_FORCE}"
            )
        if old.loadable_steps != parts.steps:
            raise PlanfeedError(
                f"{folder} holds {steps_text(old.loadable_steps)} of this plan, and not "
                f"{steps_text(parts.steps)}. {_USE_FORCE}"
            )
        if old.baked.glimpse not in (None, sample):
            raise PlanfeedError(
                f"{folder} was baked from other files, which look like this plan's under `identity: "
                f"index`. {_USE_FORCE}"
            )
        if [line.columns for line in Plan(folder).lines()] != [line.columns for line in plan.lines()]:
            raise PlanfeedError(f"{folder} holds the same steps, with other stored columns. {_USE_FORCE}")
        _check_baked_plan(folder, workers, progress)
    except CorruptError as error:
        raise PlanfeedError(f"{folder} holds a damaged plan. Use --force to replace it. {error}") from error


def _check_baked_plan(folder: Location, workers: int, progress: Progress) -> None:
    baked = Plan(folder)
    if damaged := baked.damaged(*baked.manifest.files):
        raise CorruptError(f"{folder / damaged[0]} is damaged.")
    KeyCollisionGuard(baked).check(baked.samples)
    parts = Parts.of(baked)  # Its rows' checksums may have another key than those of an equal plan.
    baked.array("baked")  # This downloads it once, and not in each thread.

    def check(number: int) -> None:
        part = parts.part(number)
        _check_part(folder, part, baked_lines(baked, part))

    in_parallel_with_progress(check, parts.numbers, workers, "check", progress)


def is_written(output: Output, part: Part) -> bool:
    """Whether an unfinished bake holds this part, undamaged."""
    try:
        _check_part(output.path, part, saved_lines(output, part))
    except CorruptError:
        return False
    return True


def _check_part(folder: Location, part: Part, lines: Array) -> None:
    """A part at a URL is not downloaded, since its server checked the upload."""
    if isinstance(folder, Path):
        part.read(folder, lines)
    else:
        part.check(folder, lines)


def save_lines(output: Output, part: Part, lines: Array) -> None:
    """Keep a part's lines of baked.npy until the bake ends. This marks the part as written."""
    output.write(f"{UNFINISHED}/{part.name}", lines.tobytes())


def saved_lines(output: Output, part: Part) -> Array:
    name = f"{UNFINISHED}/{part.name}"
    data = output.read(name) or b""
    whole_bytes = len(data) - len(data) % ARRAYS["baked"].item_bytes
    lines = np.frombuffer(data[:whole_bytes], "<i8").reshape(-1, 3)
    if not part.owns(lines):
        raise CorruptError(f"{output.path / name} is missing or damaged. Bake again to mend it.")
    return lines
