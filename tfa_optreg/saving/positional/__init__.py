"""Format 1: state by position, with no own counts and nothing that identifies a variable.

All code that knows its layout is in this folder. A v1 graph and a SavedModel still write it, and
Addons' checkpoints and a list made from `optimizer.variables` have it too.
"""
