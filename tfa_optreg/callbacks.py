"""The callbacks, for the Keras that `tf.keras` means in this process.

`callbacks.keras3` and `callbacks.keras2` hold the same classes for one Keras each.
"""

# ruff: noqa: F822

import types as _types
from typing import Any as _Any

from tfa_optreg import hosts as _hosts
from tfa_optreg.hosts.addons import modules as _modules
from tfa_optreg.training.callbacks import classes as _classes

__all__ = [
    "AverageModelCheckpoint",
    "AveragedEvaluation",
    "FinishAccumulation",
    "OptimizerMetrics",
    "Rescue",
    "TrainingReport",
]
__path__: list[str] = []  # Lets Addons' submodule be imported from here.


def __getattr__(name: str) -> _Any:
    if name in ("keras3", "keras2"):
        return _types.SimpleNamespace(**_classes(name))
    if name in __all__:
        return _classes(_hosts.default())[name]
    as_in_addons = _modules.submodule("tfa_optreg", f"callbacks.{name}")
    if as_in_addons is not None:
        return as_in_addons
    if f"callbacks.{name}" in _modules.REPLACEMENTS:
        raise _modules.refusal("callbacks", name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
