"""The corpus: the shards and settings that planning starts from. Start with corpus.py."""
