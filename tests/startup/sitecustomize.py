"""Python runs this first in each process that a test starts."""

import gc

# Importing a framework makes many objects and little garbage, so frequent collections only cost.
gc.set_threshold(50_000)
