"""The ways to run a task, one a file. `base.py` is their interface; `choice.py` chooses."""
