"""Times the candidates in turn, in one process, and prints medians and ratios.

python -m benchmarks [SECTION ...]
"""

import gc
import importlib
import logging
import sys

DEFAULT = [
    "first",
    "large",
    "everyday",
    "muon",
    "many",
    "compiled",
    "table",
    "memory",
    "importing",
    "fit",
    "metrics",
    "floors",
]
MODULES = dict.fromkeys([*DEFAULT, "addons", "shapes"], "targets") | {
    "floors": "floors",
    "optax_adam": "on_jax",
    "pytorch": "on_torch",
}

if unknown := set(sys.argv[1:]) - set(MODULES):
    sys.exit(f"There is no section {unknown.pop()!r}. The sections are: {', '.join(MODULES)}")
logging.getLogger("tensorflow").addFilter(
    lambda record: "retracing" not in record.getMessage()
)  # One for each candidate.
for section in sys.argv[1:] or DEFAULT:
    getattr(importlib.import_module(f"benchmarks.{MODULES[section]}"), section)()
    gc.collect()
