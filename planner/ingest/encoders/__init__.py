"""Encoders, which turn a batch of records into what a shard stores. Start with documents.py.

documents  text or token ids, with an optional loss mask
examples   prompts with responses, and conversations
pairs      a prompt with a chosen and a rejected answer
messages   gathers a conversation from its columns, for examples and pairs
fields     numbers of a fixed shape

A bad record raises no error here. Its reason goes into `faults`, and the caller fails or skips it.
"""
