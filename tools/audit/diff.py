"""`planfeed diff`."""

from typing import Any

from planfeed.executor.view import shared_steps
from planfeed.formats.plan.directory import Plan
from planfeed.planner.explain.plan_diff import Outline, differences, doubts


def diff(a: Plan, b: Plan) -> dict[str, Any]:
    """What `--json` prints."""
    step, steps = shared_steps(a, b), [a.manifest.steps, b.manifest.steps]
    is_same = step == max(steps)
    tokens = {}
    for name in a.manifest.sources | b.manifest.sources:
        was, now = (account.planned if (account := plan.manifest.sources.get(name)) else 0 for plan in (a, b))
        tokens[name] = {"a": was, "b": now, "change": now - was}
    return {
        "same": is_same,
        "first_different_step": None if is_same else step,
        "steps": steps,
        "causes": [] if is_same else differences(a, Outline.of(b), step),
        "tokens": tokens,
        "notes": list(doubts(a.lines(), b.lines())) if step and a.manifest.unhashed_files else [],
    }
