"""The names that the package comes with."""

import functools
import inspect
from typing import Any

from tfa_optreg import hosts, rules
from tfa_optreg.hosts.host import KerasHost
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.entries import Entry, PresetEntry, RuleEntry
from tfa_optreg.rules.lookahead import Lookahead

_ALIASES = {
    "Adam": ("true_adam",),
    "RectifiedAdam": ("radam",),
    "SGD": ("gradient_descent", "ccsgd"),
}

_ENTRY_NAMES = {"RMSprop": "RMSProp"}  # Estimator's spelling.


@functools.cache
def _momentum(host: str) -> Any:
    """A subclass, so that a tool that keeps only the class keeps the momentum. It is saved as the host's own."""
    base: Any = hosts.load(host).momentum_class()
    if not isinstance(hosts.load(host), KerasHost):
        return base

    def __init__(
        self: Any, learning_rate: Any = 0.01, momentum: float = 0.9, *args: Any, **kwargs: Any
    ) -> None:
        base.__init__(self, learning_rate, momentum, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__init__": __init__, "__module__": base.__module__})


def _ranger(host: str) -> Any:
    if not isinstance(hosts.load(host), KerasHost):
        return None
    inner, outer = optimizer_class(rules.RectifiedAdam, host), optimizer_class(Lookahead, host)
    own = [inspect.signature(outer).parameters[name] for name in ("sync_period", "slow_step_size")]

    def ranger(name: str = "Ranger", **arguments: Any) -> Any:
        lookahead = {
            parameter.name: arguments.pop(parameter.name, parameter.default) for parameter in own
        }
        return outer(inner(**arguments), name=name, **lookahead)

    ranger.__signature__ = inspect.Signature(
        own + list(inspect.signature(inner).parameters.values())
    )  # type: ignore[attr-defined]
    return ranger


ENTRIES: tuple[Entry, ...] = (
    *(
        RuleEntry(
            _ENTRY_NAMES.get(rule.__name__, rule.__name__), rule, _ALIASES.get(rule.__name__, ())
        )
        for rule in rules.BUILT_IN
    ),
    PresetEntry(
        "Momentum",
        _momentum,
        defaults={"momentum": 0.9},
        summary="The host's own SGD, with momentum 0.9.",
    ),
    PresetEntry("Ranger", _ranger, summary="Lookahead over RectifiedAdam."),
)
