"""Saved state: its formats, and giving it to the present variables. Start at `loader.py`."""
