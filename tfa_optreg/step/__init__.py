"""One step on one replica: gradients in, variables updated. `order.py` is the place to start."""
