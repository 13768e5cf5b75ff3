"""How much memory the planner may use."""

from planfeed.formats.common.machine import usable_memory
from planfeed.formats.errors import PlanfeedError
from planfeed.planner.config.inputs import Limits


def memory_limit(limits: Limits) -> int:
    return limits.memory_bytes or usable_memory() // 2


def require_memory(limits: Limits, bound: int, work: str, remedy: str) -> None:
    """Refuse `work` if it may need more than the limit. `bound` is the most bytes that it can need."""
    if bound > (limit := memory_limit(limits)):
        origin = "" if limits.memory_bytes else " (half of this machine's memory)"
        raise PlanfeedError(
            f"{work} may need {bound:,} bytes, and limits.memory_bytes is {limit:,}{origin}. "
            f"Raise that limit, or {remedy}."
        )
