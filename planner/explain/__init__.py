"""Explanations of a plan, for audits and for `--keep`.

- plan_diff.py (read it first) names the settings and files that make two plans differ.
- keep.py stops a new plan as soon as it changes a step that a run has trained on.
- why_not_trained.py names the drop rule that left some tokens out, and token_ranges.py is its set type.
"""
