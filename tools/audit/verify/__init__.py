"""Checking a plan, its data, and the traces of a run. Start with checks.py.

replay.py checks each trace against the plan, and coverage.py whether the traces add up to whole steps. All
three report what findings.py defines.
"""
