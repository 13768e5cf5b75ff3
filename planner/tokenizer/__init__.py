"""Loading a tokenizer, and keeping a copy of it for audits. Start with load.py."""
