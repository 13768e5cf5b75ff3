"""Files of bare token ids, which training maps in place. Start with megatron.py.

megatron.py and datatrove.py read formats with an index of documents. flat.py reads those without one.
"""
