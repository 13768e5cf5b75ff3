"""Checking a plan, its data, and the traces of a run."""
