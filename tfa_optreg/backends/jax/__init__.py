"""JAX. Start at `backend.py`."""
