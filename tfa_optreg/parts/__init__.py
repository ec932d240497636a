"""What each variable of a model is, and the selectors that choose variables by it.

`reading.py` puts together what `layers.py`, `roles.py`, `wiring.py` and `blocks.py` find. They
refer to a variable by `Backend.key`, because it cannot be hashed.
"""
