"""Optimizers for TensorFlow and Keras.

After this import, `model.compile(optimizer="Novograd")` works.
`recipe(model, steps)` chooses an optimizer for a model.
"""

import importlib as _importlib
import sys as _sys

from tfa_optreg import callbacks, ops, optimizers, registry, rules, schedules, transforms
from tfa_optreg.checks import Fraction, Rate, Seed
from tfa_optreg.hosts import patches as _patches
from tfa_optreg.hosts.addons import modules as _modules
from tfa_optreg.hosts.addons.modules import stand_in_for_addons
from tfa_optreg.ops import Array
from tfa_optreg.parts.anatomy import Anatomy
from tfa_optreg.registry import (
    create_optimizer,
    get_optimizer_instance,
    get_optimizer_instance_v2,
    import_usr_dir,
    list_optimizers,
    register_optimizer,
    temporary_registrations,
)
from tfa_optreg.registry import publish as _publish
from tfa_optreg.registry import register as _register
from tfa_optreg.registry.recipes import recipe
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.matrices import OnMatrices
from tfa_optreg.training import fitting as _fitting
from tfa_optreg.training.lbfgs import LbfgsResult, fit_lbfgs, minimize
from tfa_optreg.training.parts import anatomy_of, layerwise_decay
from tfa_optreg.training.rate_finder import find_learning_rate
from tfa_optreg.transforms import Transform

__version__ = "0.4.0"

__all__ = [
    "Anatomy",
    "Array",
    "Fraction",
    "LbfgsResult",
    "OnMatrices",
    "Rate",
    "Rule",
    "Seed",
    "Slot",
    "State",
    "Transform",
    "anatomy_of",
    "callbacks",
    "create_optimizer",
    "find_learning_rate",
    "fit_lbfgs",
    "get_optimizer_instance",
    "get_optimizer_instance_v2",
    "import_usr_dir",
    "layerwise_decay",
    "list_optimizers",
    "minimize",
    "ops",
    "optimizers",
    "recipe",
    "register_optimizer",
    "registry",
    "rules",
    "schedules",
    "stand_in_for_addons",
    "temporary_registrations",
    "transforms",
]


def __getattr__(name: str) -> object:
    """After `import tfa_optreg as tfa`, a program written for Addons may ask for `tfa.layers`."""
    module = _modules.submodule(__name__, name)
    if module is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return module


# Pickles name a class by the module that it was in when they were stored.
_FORMER_MODULES = {
    "addons": "hosts.addons",
    "addons.decoupled_decay": "registry.decoupled_decay",
    "anatomy": "parts.anatomy",
    "selectors": "parts.selectors",
    "training.lbfgs.result": "training.lbfgs",
}
for _former, _present in _FORMER_MODULES.items():
    _sys.modules[f"{__name__}.{_former}"] = _importlib.import_module(f"{__name__}.{_present}")

_modules.serve()
_patches.start(_fitting.watch_fit)
# Last, because plug-ins import this module.
_publish.start()
_register.load_entry_points()
