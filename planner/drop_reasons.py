"""The rules that leave tokens out of a plan, in the order in which the planner applies them.

A rule's constant is its number, which is its row in a table of drops. The file that a rule's `Phase`
names applies the rule, and adds what it drops to such a table. steps/token_accounts.py reports the tables,
and explain/why_not_trained.py finds the rule that dropped a given token. docs/architecture.md lists the steps
to add a rule.
"""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from planfeed.formats.common.arrays import Array
from planfeed.formats.common.jit import helper


class Phase(Enum):
    """The parts of planning that drop tokens, in order."""

    INGEST = auto()  # ingest/, which leaves an empty record in the shard's index
    CATALOG = auto()  # catalog/record_filter.py
    DRAW = auto()  # steps/order.py
    EXCLUDE = auto()  # steps/windows.py
    PACK = auto()  # steps/packing/pack.py
    SKIP = auto()  # steps/skip.py


@dataclass(frozen=True)
class DropRule:
    name: str  # in plan.json and in audits
    phase: Phase
    explanation: str  # why a token is in no step, as `locate` says it
    is_unasked: bool  # The data causes the drop, so it counts toward `checks.max_dropped`.


DROP_RULES: list[DropRule] = []


def _rule(name: str, phase: Phase, explanation: str, *, is_unasked: bool = False) -> int:
    """List a rule, and return its number, by which kernels know it."""
    DROP_RULES.append(DropRule(name, phase, explanation, is_unasked))
    return len(DROP_RULES) - 1


BAD = _rule("bad", Phase.INGEST, "on_error skipped the record")
EMPTY = _rule("empty", Phase.INGEST, "the record is empty")
PREPROCESS = _rule("preprocess", Phase.INGEST, "`preprocess` left the record out, or gave it no tokens")
# An input's or a source's `where`. That of a stage is applied with EXCLUDE, and counted under this rule too.
WHERE = _rule("where", Phase.CATALOG, "the record does not pass `where`")
SUBSAMPLE = _rule("subsample", Phase.CATALOG, "the record is not in the share that `subsample` keeps")
MIN_TOKENS = _rule("min_tokens", Phase.CATALOG, "the record is shorter than min_tokens", is_unasked=True)
HOLDOUT = _rule("holdout", Phase.CATALOG, "it belongs to another part of the holdout")
# Packing applies this rule again to the records that it truncates.
NO_TARGETS = _rule(
    "no_targets", Phase.CATALOG, "the record has no target, or none within seq_len", is_unasked=True
)
NOT_DRAWN = _rule(
    "not_drawn", Phase.DRAW, "`repeat` or `choose` did not draw the record, or the run ends before its turn"
)
EXCLUDE = _rule("exclude", Phase.EXCLUDE, "stage {stage} excludes it before its turn")
TOO_LONG = _rule(
    "too_long", Phase.PACK, "the record is longer than seq_len, and too_long drops it", is_unasked=True
)
# The only rule that keeps a part of the record. An account reports it apart from the others.
TRUNCATED = _rule(
    "truncated", Phase.PACK, "it lies beyond seq_len, where the record is truncated", is_unasked=True
)
SKIP_STEPS = _rule("skip_steps", Phase.SKIP, "its step is in skip_steps")

# The columns of a table of drops, which has a row for each rule.
TOKENS = 0
RECORDS = 1


def rules_of(*phases: Phase) -> list[int]:
    """The numbers of the rules that these phases apply."""
    return [number for number, rule in enumerate(DROP_RULES) if rule.phase in phases]


# The catalog's rules that judge only the records which `where` and `subsample` have selected.
AFTER_SELECTION = [rule for rule in rules_of(Phase.CATALOG) if rule > SUBSAMPLE]


def no_drops() -> Array:
    """An empty table of drops."""
    return np.zeros((len(DROP_RULES), 2), np.int64)


@helper
def count_drop(drops: Array, rule: int, tokens: int) -> None:
    """Count one record, and the tokens of it that a rule drops."""
    drops[rule, TOKENS] += tokens
    drops[rule, RECORDS] += 1
