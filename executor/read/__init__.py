"""Reading a plan's rows, and the tokens of local shards. Start with mapped.py."""
