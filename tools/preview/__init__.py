"""`planfeed preview`: what a config makes of its data, before any ingest. Nothing here prints.

Start with inputs.py, which describes each input. sample.py reads a sample with ingest's own readers and
encoders, records.py takes it apart into records, and lengths.py measures those.
"""
