"""Selecting records by their stored columns. Start with evaluate.py, which computes a condition."""
