"""The names that the package comes with."""

import functools
import inspect
from typing import Any

from tfa_optreg import hosts, rules
from tfa_optreg.hosts.keras_host import ApiOptimizer, KerasHost
from tfa_optreg.protocols import Value, Varying
from tfa_optreg.registry import names
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.entries import Constructor, Entry, PresetEntry
from tfa_optreg.registry.rule_entry import RuleEntry

_ALIASES = {
    "Adam": ("true_adam",),
    "RectifiedAdam": ("radam",),
    "SGD": ("gradient_descent", "ccsgd"),
}

_ESTIMATOR_SPELLINGS = {"RMSprop": "RMSProp"}


def register() -> None:
    for entry in _entries():
        names.table.set([entry.name, *entry.aliases], entry)


def _entries() -> list[Entry]:
    entries: list[Entry] = []
    for rule in rules.BUILT_IN:
        name = _ESTIMATOR_SPELLINGS.get(rule.__name__, rule.__name__)
        entries.append(RuleEntry(name, rule, _ALIASES.get(rule.__name__, ()), is_built_in=True))
    momentum = PresetEntry(
        "Momentum",
        _momentum,
        defaults={"momentum": 0.9},
        summary="The host's own SGD, with momentum 0.9.",
        is_built_in=True,
    )
    ranger = PresetEntry(
        "Ranger", _ranger, summary="Lookahead over RectifiedAdam.", is_built_in=True
    )
    return [*entries, momentum, ranger]


@functools.cache
def _momentum(host_name: str) -> Constructor:
    """A subclass, so that a tool that keeps only the class keeps the momentum too.

    It has its base's name and module, and so is saved as the host's own.
    """
    host = hosts.load(host_name)
    base: Any = host.momentum_class()
    if not isinstance(host, KerasHost):
        return base

    def __init__(
        self: Any, learning_rate: Varying = 0.01, momentum: float = 0.9, *args: Any, **kwargs: Any
    ) -> None:
        base.__init__(self, learning_rate, momentum, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__init__": __init__, "__module__": base.__module__})


def _ranger(host_name: str) -> Constructor | None:
    if not isinstance(hosts.load(host_name), KerasHost):
        return None
    inner_class: Constructor = optimizer_class(rules.RectifiedAdam, host_name)
    outer_class: Constructor = optimizer_class(rules.Lookahead, host_name)
    outer_parameters = inspect.signature(outer_class).parameters
    own = [outer_parameters["sync_period"], outer_parameters["slow_step_size"]]

    def ranger(name: str = "Ranger", **arguments: Value) -> ApiOptimizer:
        for_outer = {each.name: arguments.pop(each.name, each.default) for each in own}
        return outer_class(inner_class(**arguments), name=name, **for_outer)

    inner_parameters = inspect.signature(inner_class).parameters
    vars(ranger)["__signature__"] = inspect.Signature([*own, *inner_parameters.values()])
    return ranger
