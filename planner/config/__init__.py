"""The config: its keys, their defaults and the rules between them. docs/config.md explains each key.

Start with run.py, which has the keys of the top level, sources and stages. parse.py makes a `Config` of raw
values, and checks the rules between those keys. mix.py has a stage's mix, and groups.py the sources that its
names stand for. inputs.py has the keys that ingest reads, with help from column_patterns.py and roles.py.
schema.py has the types of values, condition.py parses conditions, yaml_file.py reads a config's file, and
limits.py applies the memory limit. stored_columns.py says which columns each input stores.
"""
