"""The config: its keys, their defaults and the rules between them. Start with run.py."""
