"""A position in the run, for a checkpoint: a few bytes of JSON, the same on every rank."""

from collections.abc import Mapping
from typing import Any

import msgspec

from planfeed.executor.read.mapped import Reader
from planfeed.executor.schedule import Schedule
from planfeed.formats.common.hashing import as_hex, key_of
from planfeed.formats.errors import PlanfeedError, brief

_VERSION = 1


class _State(msgspec.Struct, frozen=True):
    version: int
    step: int
    micro_step: int
    digest: str  # of the steps before `step`
    deal: str  # inside a step: of its rows, and of how they are dealt to ranks and micro-steps


def save_state(number: int, schedule: Schedule, reader: Reader) -> dict[str, Any]:
    """The state in which batch `number` is next."""
    slot = schedule.slot(number)
    step, micro_step = slot.step, slot.micro_step
    deal = _deal_digest(step, schedule, reader) if micro_step else ""
    return msgspec.structs.asdict(
        _State(_VERSION, step, micro_step, as_hex(reader.digest_before(step)), deal)
    )


def load_state(saved: Mapping[str, Any], schedule: Schedule, reader: Reader) -> int:
    """The number of the batch that is next in a saved state."""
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
    step, micro_step = state.step, state.micro_step
    if min(step, micro_step) < 0 or step + bool(micro_step) > schedule.steps:
        raise PlanfeedError(
            f"The state is at step {step:,}, and this plan has {schedule.steps:,} steps. Open the plan that "
            "the state came from, or a longer one."
        )
    if state.digest != (digest := as_hex(reader.digest_before(step))):
        raise PlanfeedError(
            f"The state comes from a plan with other steps before step {step:,}: their digest is "
            f"{state.digest} there and {digest} here. Open the plan that it came from, or plan again with "
            f"`--keep OLD_PLAN:{step}` to see what changed."
        )
    if micro_step and (
        micro_step >= schedule.deal(step).micro_steps or state.deal != _deal_digest(step, schedule, reader)
    ):
        raise PlanfeedError(
            f"The state is from inside step {step:,}, which is dealt out differently here. Use the same "
            f"data-parallel and micro-batch sizes, or call seek({step}) to do that step from its start."
        )
    return schedule.number(step, micro_step)


def _deal_digest(step: int, schedule: Schedule, reader: Reader) -> str:
    rows, micro_batch_size = reader.hash_rows(schedule.whole_step(step)), schedule.deal(step).micro_batch_size
    return as_hex(key_of(reader.digest_before(step + 1), rows, schedule.ranks, micro_batch_size))
