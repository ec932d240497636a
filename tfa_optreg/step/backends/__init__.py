"""How a step reads, assigns and branches in each framework."""
