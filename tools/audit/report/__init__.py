"""A plan on one HTML page. Start with page.py."""
