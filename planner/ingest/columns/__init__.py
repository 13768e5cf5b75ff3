"""Storing columns beside a shard. formats/shards/columns.py reads them.

Start with of_file.py, which finds one file's columns in the store or reads them. values.py turns what a
reader gives into Arrow arrays, and writer.py writes those. attributes.py joins the columns of a data file and
its attribute file. of_input.py gives each column one type in its input. unused.py notes the columns that
are neither read nor stored.
"""
