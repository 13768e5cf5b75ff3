"""`planfeed gc`: freeing what a store holds and no plan needs. Start with collect.py.

contents.py finds what a store holds, and removes it. planner/corpus/needs.py lists what a plan or lock needs.
formats/shards/uses.py is how planners say what they use.
"""
