"""The optimizers for the Keras that `tf.keras` means in this process.

The modules `keras3`, `keras2`, `legacy` and `v1` hold the same names for one API each.
"""

import importlib as _importlib
from types import ModuleType as _ModuleType
from typing import Any as _Any

from tfa_optreg import hosts as _hosts
from tfa_optreg.hosts.addons import modules as _modules
from tfa_optreg.optimizers import utils as utils
from tfa_optreg.training.averages import averaged_weights as averaged_weights


def __getattr__(name: str) -> _Any:
    """Nothing is made before it is asked for, because making a class imports its Keras."""
    if name in _hosts.NAMES:
        return _module_of(name)
    if name == "__all__":
        return [*_module_of(_hosts.default()).__all__, "averaged_weights", "utils"]
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    as_in_addons = _modules.submodule("tfa_optreg", f"optimizers.{name}")
    if as_in_addons is not None:
        return as_in_addons
    host = "legacy" if name == "KerasLegacyOptimizer" else _hosts.default()
    return getattr(_module_of(host), name)


def __dir__() -> list[str]:
    # Without the hosts' modules: tools read all that is listed here, which would import tf-keras.
    return sorted(__getattr__("__all__"))


def _module_of(host: str) -> _ModuleType:
    return _importlib.import_module(f"{__name__}.{host}")
