"""The plan directory: its files, their checksums, and opening it. Start with directory.py."""
