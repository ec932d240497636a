"""Times the candidates in turn, in one process, and prints medians and ratios.

python -m benchmarks [SECTION ...]
"""

import gc
import importlib
import logging
import sys

# Each section is a function in one of these modules.
SECTIONS_IN = {
    "one_step": ["large", "everyday", "muon", "many", "compiled", "table", "addons"],
    "first_steps": ["first", "shapes", "importing"],
    "epochs": ["fit", "metrics", "period"],
    "peaks": ["memory"],
    "auto_steps": ["auto_step"],
    "auto_parts": ["auto_parts"],
    "troubles": ["bad_rows", "watching"],
    "floors": ["floors"],
    "on_jax": ["optax_adam"],
    "on_mesh": ["devices", "seven_billion"],
    "on_torch": ["pytorch"],
}
MODULES = {section: module for module, sections in SECTIONS_IN.items() for section in sections}
NEEDING_OTHER_PACKAGES = ("addons", "optax_adam", "pytorch", "auto_step", "auto_parts", "bad_rows")
NEEDING_OTHER_PACKAGES += tuple(SECTIONS_IN["on_mesh"])
DEFAULT = [section for section in MODULES if section not in NEEDING_OTHER_PACKAGES]

if unknown := set(sys.argv[1:]) - set(MODULES):
    sys.exit(f"There is no section {unknown.pop()!r}. The sections are: {', '.join(MODULES)}")
logging.getLogger("tensorflow").addFilter(
    lambda record: "retracing" not in record.getMessage()
)  # One for each candidate.
for section in sys.argv[1:] or DEFAULT:
    getattr(importlib.import_module(f"benchmarks.{MODULES[section]}"), section)()
    gc.collect()
