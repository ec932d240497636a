"""The names that the package comes with."""

import inspect
from typing import Any

from tfa_optreg import hosts, rules
from tfa_optreg.hosts.host import KerasHost
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.entries import Entry, PresetEntry, RuleEntry
from tfa_optreg.rules.lookahead import Lookahead

_ALIASES = {"Adam": ("true_adam",), "RectifiedAdam": ("radam",), "SGD": ("gradient_descent", "ccsgd")}

# These classes require a decay, which a bare name cannot give.
_DEFAULTS = {"AdamW": {"weight_decay": 1e-4}, "SGDW": {"weight_decay": 1e-4}}

_STOCK = ("Adadelta", "Adafactor", "Adagrad", "Adamax", "Ftrl", "Lion", "Nadam", "RMSProp", "SGD")


def _momentum(host: str) -> Any:
    return hosts.load(host).momentum_class()


def _ranger(host: str) -> Any:
    if not isinstance(hosts.load(host), KerasHost):
        return None
    inner, outer = optimizer_class(rules.RectifiedAdam, host), optimizer_class(Lookahead, host)
    own = [inspect.signature(outer).parameters[name] for name in ("sync_period", "slow_step_size")]

    def ranger(name: str = "Ranger", **arguments: Any) -> Any:
        lookahead = {parameter.name: arguments.pop(parameter.name, parameter.default) for parameter in own}
        return outer(inner(**arguments), name=name, **lookahead)

    ranger.__signature__ = inspect.Signature(own + list(inspect.signature(inner).parameters.values()))  # type: ignore[attr-defined]
    return ranger


ENTRIES: tuple[Entry, ...] = (
    *(
        RuleEntry(rule.__name__, rule, _ALIASES.get(rule.__name__, ()), _DEFAULTS.get(rule.__name__, {}))
        for rule in rules.BUILT_IN
    ),
    *(PresetEntry(name, aliases=_ALIASES.get(name, ()), summary=f"The host's own {name}.") for name in _STOCK),
    PresetEntry("Momentum", _momentum, defaults={"momentum": 0.9}, summary="The host's own SGD, with momentum 0.9."),
    PresetEntry("Ranger", _ranger, summary="Lookahead over RectifiedAdam."),
)
