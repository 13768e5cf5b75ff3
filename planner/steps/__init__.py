"""Ordering, packing, mixing and balancing: the catalog becomes steps. Start with run.py."""
