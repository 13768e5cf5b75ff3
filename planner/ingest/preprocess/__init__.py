"""An input's `preprocess`: the user's function that maps each record before it is encoded.

Start with function.py, which loads and applies it. local_imports.py finds the modules that it imports from
the config's folder, because their text is part of a shard's key too.
"""
