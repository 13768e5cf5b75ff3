"""Shards, each one data file in a form that can be mapped, and their store. Start with shard.py."""
