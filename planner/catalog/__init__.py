"""The catalog: one list of all the records that may be trained on. Start with build.py."""
