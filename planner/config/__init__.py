"""The config: its keys, their defaults and the rules between them. docs/config.md explains each key.

Start with run.py, which has the top level, sources and stages. mix.py has mixes and groups. inputs.py has the
keys that ingest reads, with help from column_patterns.py and roles.py. schema.py has the types of values,
yaml_file.py reads a config's file, and limits.py applies the memory limit. stored_columns.py says which
columns each input stores.
"""
