"""Parquet and Arrow, which pyarrow decodes. Start with parquet.py."""
