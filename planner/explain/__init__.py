"""Explanations of a plan, for audits and for `--keep`.

- plan_diff.py (read it first) names the settings and files that make two plans differ.
- keep.py stops a new plan as soon as it changes a step that a run has trained on.
- why_not_trained.py names the drop rule that left some tokens out, and token_ranges.py is its set type.
- record_search.py finds the records whose stored columns pass a condition.

The audits in tools/ use nothing of the planner but the names below.
"""

from planfeed.planner.config.inputs import Limits
from planfeed.planner.explain.plan_diff import Outline, changed_exclusion_files, differences, doubts
from planfeed.planner.explain.record_search import RecordSearch, check_stored
from planfeed.planner.explain.token_ranges import TokenRanges
from planfeed.planner.explain.why_not_trained import Absence, Gaps
from planfeed.planner.selection.inputs import member_name
from planfeed.planner.steps.balance.cost import slice_costs
from planfeed.planner.tokenizer.load import Tokenizer
from planfeed.planner.tokenizer.saved import tokenizer_of

__all__ = [
    "Absence",
    "Gaps",
    "Limits",
    "Outline",
    "RecordSearch",
    "TokenRanges",
    "Tokenizer",
    "changed_exclusion_files",
    "check_stored",
    "differences",
    "doubts",
    "member_name",
    "slice_costs",
    "tokenizer_of",
]
