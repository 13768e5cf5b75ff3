"""Baking: writing a plan's tokens in training order, as a plan that needs no store and no data file.

bake.py        the steps of a bake, in order. Read it first
writer.py      writing all the parts, or one share of them
cluster.py     the shares as tasks on a cluster
parts.py       the files of tokens: which rows each holds, and how it is checked
source.py      reading the tokens from the shards' payloads
output.py      the folder or URL that is filled
resume.py      recognising and checking what an earlier bake left there
plan_files.py  the rest of the baked plan: its arrays, its store and plan.json

docs/formats.md has the layout.
"""
