"""Private methods of Keras that the subclasses in other folders must override or call."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from tfa_optreg.hosts import private
from tfa_optreg.hosts.keras_host import ApiOptimizer, KerasHost
from tfa_optreg.protocols import Op, Variable, Varying
from tfa_optreg.step.backends.base import Scope


def override_weight_decay(cls: Any, decay: Callable[[Any, Iterable[Variable]], Op]) -> None:
    """Makes a new-style stock optimizer with the mixin `cls` call `decay` in place of its own."""
    cls._apply_weight_decay = decay


def require_weight_decay_hook(host: KerasHost) -> None:
    """Raises if `override_weight_decay` would have no effect."""
    private.require(host.library, host.base, "_apply_weight_decay")


def set_legacy_hyperparameter(optimizer: ApiOptimizer, name: str, value: Varying) -> None:
    """Gives a stock legacy optimizer an argument that it keeps in a variable, and saves."""
    optimizer._set_hyper(name, value)


def surround_model_saving(cls: Any, scope: Callable[[Any], Scope]) -> None:
    """Makes a subclass of ModelCheckpoint save its model inside `scope(callback)`."""

    def _save_model(callback: Any, *args: Any, **kwargs: Any) -> None:
        with scope(callback):
            super(cls, callback)._save_model(*args, **kwargs)

    cls._save_model = _save_model


def require_model_saving_hook(library: ModuleType) -> None:
    """Raises if `surround_model_saving` would have no effect."""
    private.require(library, library.callbacks.ModelCheckpoint, "_save_model")
