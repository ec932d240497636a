"""Format 1: state by position, with no own counts and nothing that identifies a variable.

All code that knows its layout is in this folder. It also serves what has the same layout: a list
made from `optimizer.variables`, Addons' checkpoints, and what a v1 graph or a SavedModel holds.
"""
