"""A position in the run, for a checkpoint: a few bytes of JSON, the same on every rank."""

from collections.abc import Mapping
from typing import Any

import msgspec

from planfeed.executor.read.rows import RowReader
from planfeed.executor.schedule import Schedule
from planfeed.formats.common.hashing import as_hex, key_of
from planfeed.formats.errors import PlanfeedError, brief

_VERSION = 1


class _State(msgspec.Struct, frozen=True):
    version: int
    step: int
    micro_step: int
    digest: str  # of the steps before `step`
    deal: str  # from `_assignment_digest`, or empty at the start of a step


def save_state(number: int, schedule: Schedule, rows: RowReader) -> dict[str, Any]:
    """Make the state from which a loader continues with batch `number`."""
    scheduled = schedule.batch(number)
    assignment = _assignment_digest(scheduled.step, schedule, rows) if scheduled.micro_step else ""
    digest = as_hex(rows.digest_before(scheduled.step))
    return msgspec.structs.asdict(_State(_VERSION, scheduled.step, scheduled.micro_step, digest, assignment))


def load_state(saved: Mapping[str, Any], schedule: Schedule, rows: RowReader) -> int:
    """Check a saved state against this plan and schedule, and return the number of its next batch."""
    if isinstance(saved, Mapping):  # A checkpointer may give numbers back as NumPy's or as tensors.
        saved = {
            key: each.item() if getattr(each, "ndim", None) == 0 else each for key, each in saved.items()
        }
    if isinstance(saved, Mapping) and saved.get("version", _VERSION) != _VERSION:
        raise PlanfeedError(
            f"The state has version {brief(saved['version'])}, and this planfeed reads version {_VERSION}. "
            "Upgrade planfeed."
        )
    try:
        state = msgspec.convert(saved, _State)
    except msgspec.ValidationError as error:
        raise PlanfeedError(f"This is not a state from `Loader.state_dict()`: {error}.") from error
    step = state.step
    micro_step = state.micro_step
    if min(step, micro_step) < 0 or step + bool(micro_step) > schedule.steps:
        raise PlanfeedError(
            f"The state is at step {step:,}, and this plan has {schedule.steps:,} steps. Open the plan that "
            "the state came from, or a longer one."
        )
    digest = as_hex(rows.digest_before(step))
    if state.digest != digest:
        raise PlanfeedError(
            f"The state comes from a plan with other steps before step {step:,}: their digest is "
            f"{state.digest} there and {digest} here. Open the plan that it came from, or plan again with "
            f"`--keep OLD_PLAN:{step}` to see what changed."
        )
    if micro_step and (
        micro_step >= schedule.split_of(step).micro_steps
        or state.deal != _assignment_digest(step, schedule, rows)
    ):
        raise PlanfeedError(
            f"The state is from inside step {step:,}, which is dealt out differently here. Use the same "
            f"data-parallel and micro-batch sizes, or call seek({step}) to do that step from its start."
        )
    return schedule.number(step, micro_step)


def _assignment_digest(step: int, schedule: Schedule, rows: RowReader) -> str:
    """A digest of a step's rows in their order, and of how they are assigned to ranks and micro-steps."""
    rows_hash = rows.hash_rows(schedule.whole_step(step))
    micro_batch_size = schedule.split_of(step).micro_batch_size
    return as_hex(key_of(rows.digest_before(step + 1), rows_hash, schedule.ranks, micro_batch_size))
