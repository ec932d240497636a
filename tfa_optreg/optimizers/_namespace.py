"""What each host's module holds."""

import functools
from typing import Any

from tfa_optreg import hosts, rules
from tfa_optreg.hosts.base import KerasHost
from tfa_optreg.registry import decoupled_decay, names
from tfa_optreg.registry.classes import module_name, optimizer_class
from tfa_optreg.registry.schedules import SCHEDULES, schedule_class

_HELPERS = (
    decoupled_decay.DecoupledWeightDecayExtension,
    decoupled_decay.extend_with_decoupled_weight_decay,
)


def fill(namespace: dict[str, Any], host: str) -> None:
    """Puts the classes into a module's globals."""
    members = _members(host)
    look_up = functools.partial(_class_of_users_rule, host)
    namespace.update(members, __all__=sorted(members), __getattr__=look_up)


def _members(host_name: str) -> dict[str, Any]:
    host = hosts.load(host_name)
    members: list[Any] = [optimizer_class(rule, host_name) for rule in rules.BUILT_IN]
    if isinstance(host, KerasHost):
        members += [optimizer_class(rule, host_name) for rule in rules.AROUND_OTHERS]
        members += [schedule_class(maths, host_name) for maths in SCHEDULES]
        members += _HELPERS
    by_name = {member.__name__: member for member in members}
    if "legacy" in (host_name, *host.also_accepts):
        by_name["KerasLegacyOptimizer"] = hosts.load("legacy").base
    return by_name


def _class_of_users_rule(host: str, name: str) -> type:
    for entry in names.table.values():
        if entry.is_rule and name in (entry.name, entry.registered.__name__):
            return optimizer_class(entry.registered, host)
    raise AttributeError(f"module {module_name(host)!r} has no attribute {name!r}")
