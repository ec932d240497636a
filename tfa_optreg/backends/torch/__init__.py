"""PyTorch. Start at `backend.py`."""
