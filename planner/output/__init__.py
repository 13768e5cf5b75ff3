"""Writing a plan, checking it, and putting it in place. Start with writer.py."""
