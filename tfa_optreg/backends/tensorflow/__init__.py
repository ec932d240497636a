"""TensorFlow. Start at `backend.py`, whose `engines` lists the ways to run a step."""
