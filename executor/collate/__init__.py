"""Filling a batch's arrays, with one kernel for each layout. Start with packed.py."""
