"""Encoders, which turn a batch of records into tokens or fields. Start with documents.py."""
