"""Discovery finds the data files of each input, in an order that is the same on every machine.

Start with listing.py. An input names its files in one of three ways:

- `files`: paths.py expands folders and globs, with globs.py, and at URLs with remote_paths.py.
- `manifest`: o41_manifest.py reads the list.
- `dataset`: datasets.py chooses a split's files by the card (cards.py) or by their names (splits.py), and
  fetches them with hub.py or downloads.py.

table_folders.py refuses the folders of table formats. declared.py checks a file against what is said of it.
attribute_files.py checks that an input's `attributes` pair up with its data files.
"""
