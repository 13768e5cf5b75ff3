"""A plan on one HTML page. Start with page.py, which plots what measures.py gathers, using drawing.py."""
