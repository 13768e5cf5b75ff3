"""Selecting records by their stored columns. Start with evaluate.py, which computes a condition.

- chunks.py computes a config's condition over one file, and puts the key's path in errors.
- split.py finds the members of a source with `split_by`.
- inputs.py applies an input's `where`, `upsample` and `holdout_by`, with the hash in value_hash.py.
- exclusion_matches.py finds the records that an entry of `exclude` matches, and exclusion_files.py reads its
  `from` file.
"""
