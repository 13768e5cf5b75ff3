"""Loads a tokenizer, and gives the rest of the planner one interface to it. Start with load.py.

continuation       tokenizes a response as what follows its prompt
fast               tokenizes documents with gigatoken, and checks its ids against those of tokenizers
files              reads tokenizer.json and the files beside it, from a path or the hub
gigatoken_adapter  fits gigatoken to a tokenizer.json, and to Arrow's buffers
hard_texts         the texts and characters on which two libraries may differ
load               builds a `Tokenizer` from the files, under tokenizers 0.x or 1.x
long_texts         makes a very long text wait for memory, or refuses it
saved              keeps a copy in the store, and loads it again for audits
settings           what the files beside tokenizer.json say of its tokens
special_text       finds the texts that spell a special token
texts              a batch of texts, in Arrow's buffers or as a list
"""
