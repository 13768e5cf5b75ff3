"""Where two plans first differ, and why."""

from typing import Any

from planfeed.executor.view import shared_steps
from planfeed.formats.plan.directory import Plan
from planfeed.planner.explain import Outline, changed_exclusion_files, differences, doubts


def diff(a: Plan, b: Plan) -> dict[str, Any]:
    """What `planfeed diff --json` prints."""
    step = shared_steps(a, b)
    steps = [a.manifest.steps, b.manifest.steps]
    is_same = step == max(steps)
    tokens = {}
    for name in a.manifest.sources | b.manifest.sources:
        in_a = _planned_tokens(a, name)
        in_b = _planned_tokens(b, name)
        tokens[name] = {"a": in_a, "b": in_b, "change": in_b - in_a}
    notes = list(doubts(a.lines(), b.lines())) if step and a.manifest.unhashed_files else []
    if is_same:  # Otherwise these are among the causes.
        notes += changed_exclusion_files(a.manifest.settings, b.manifest.settings, len(a.manifest.stages))
    return {
        "same": is_same,
        "first_different_step": None if is_same else step,
        "steps": steps,
        "causes": [] if is_same else differences(a, Outline.of(b), step),
        "tokens": tokens,
        "notes": notes,
    }


def _planned_tokens(plan: Plan, source: str) -> int:
    account = plan.manifest.sources.get(source)
    return account.planned if account else 0
