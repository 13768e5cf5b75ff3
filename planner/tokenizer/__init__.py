"""Loads a tokenizer, and gives the rest of the planner one interface to it. Start with load.py.

continuation  tokenizes a response as what follows its prompt
files         reads tokenizer.json and the files beside it, from a path or the hub
load          builds a `Tokenizer` from those files, under tokenizers 0.x or 1.x
long_texts    makes a very long text wait for memory, or refuses it
saved         keeps a copy in the store, and loads it again for audits
settings      what the files beside tokenizer.json say of its tokens
special_text  finds the texts that spell a special token
"""
