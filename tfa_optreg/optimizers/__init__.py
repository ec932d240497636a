"""The optimizers for the Keras that `tf.keras` means in this process.

The modules `keras3`, `keras2`, `legacy` and `v1` hold the same names for one API each.
"""

import importlib as _importlib
from typing import Any as _Any

from tfa_optreg import hosts as _hosts
from tfa_optreg.addons import modules as _modules
from tfa_optreg.optimizers import utils
from tfa_optreg.training.averages import averaged_weights


def __getattr__(name: str) -> _Any:
    if name in _hosts.NAMES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "__all__":
        return [
            *__getattr__(_hosts.default()).__all__,
            averaged_weights.__name__,
            utils.__name__.rpartition(".")[2],
        ]
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if module := _modules.submodule("tfa_optreg", f"optimizers.{name}"):
        return module
    return getattr(
        __getattr__("legacy" if name == "KerasLegacyOptimizer" else _hosts.default()), name
    )


def __dir__() -> list[str]:
    # Without the hosts' modules: tools read all that is listed here, which would import tf-keras.
    return sorted(__getattr__("__all__"))
