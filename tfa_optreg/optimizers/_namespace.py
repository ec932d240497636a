"""What each host's module holds."""

from collections.abc import Callable
from typing import Any

from tfa_optreg import hosts, rules
from tfa_optreg.addons import decoupled_decay
from tfa_optreg.hosts.host import KerasHost
from tfa_optreg.registry import names
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.entries import RuleEntry
from tfa_optreg.registry.schedules import SCHEDULES, schedule_class

_HELPERS = ("DecoupledWeightDecayExtension", "extend_with_decoupled_weight_decay")


def members(host: str) -> dict[str, Any]:
    found = {rule.__name__: optimizer_class(rule, host) for rule in rules.BUILT_IN}
    if isinstance(hosts.load(host), KerasHost):
        found |= {rule.__name__: optimizer_class(rule, host) for rule in rules.AROUND_OTHERS}
        found |= {maths.__name__: schedule_class(maths, host) for maths in SCHEDULES}
        found |= {name: getattr(decoupled_decay, name) for name in _HELPERS}
    if "legacy" in (host, *hosts.load(host).also_accepts):
        found["KerasLegacyOptimizer"] = hosts.load("legacy").base
    return found


def user_rules(host: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which serves the classes of the rules that users have registered."""

    def lookup(name: str) -> Any:
        for entry in names.table.values():
            if isinstance(entry, RuleEntry) and name in (entry.name, entry.source.__name__):
                return entry.own_target(host)
        raise AttributeError(f"module 'tfa_optreg.optimizers.{host}' has no attribute {name!r}")

    return lookup


def fill(namespace: dict[str, Any], host: str) -> None:
    found = members(host)
    namespace.update(found, __all__=sorted(found), __getattr__=user_rules(host))
