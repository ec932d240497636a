"""Reads each variable's `Anatomy` from a model of either Keras.

tree.py      which layer holds which variable
roles.py     a variable's role and axes, from its layer and, in doubt, from its use
wiring.py    the model as a `Graph`, with `calls.py` and `traces/` for a subclass's `call`
blocks.py    which parts of that graph are blocks, with `sequences.py`
levels.py    the head, and each variable's depth
model.py     all of that together

A variable is referred to by its key, which `Runtime.key` gives, because it cannot be hashed.
"""
