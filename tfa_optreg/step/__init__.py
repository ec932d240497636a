"""The object behind each of our optimizers, and the step that it takes.

A gradient goes through `stepper.py`, `step.py` and `tasks.py`, in that order.
"""
