"""The names under which Keras saves our classes, and finds them again."""

from collections.abc import Container, Iterable

from tfa_optreg import hosts, rules
from tfa_optreg.addons import files
from tfa_optreg.hosts.keras_host import KerasHost
from tfa_optreg.hosts.serialization import StandIn
from tfa_optreg.registry import names
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.entries import ClassEntry, Entry
from tfa_optreg.registry.rule_entry import RuleEntry
from tfa_optreg.registry.schedules import SCHEDULES, schedule_class

_OWN_RULES = (*rules.BUILT_IN, *rules.AROUND_OTHERS)


def of_our_classes(host: KerasHost, named_by_us: Container[str]) -> dict[str, type]:
    """Our classes, and those that users have registered and not marked as serializable.

    `named_by_us` has the serialized names that we have given before.
    """
    prefix = f"{host.package}>"
    classes: dict[str, type] = {}
    for rule in _OWN_RULES:
        classes[prefix + rule.__name__] = optimizer_class(rule, host.name)
    if host is hosts.of_library(host.library):  # Hosts of one library share their schedules.
        for maths in SCHEDULES:
            classes[prefix + maths.__name__] = schedule_class(maths, host.name)
    for entry in names.table.values():
        if isinstance(entry, RuleEntry) and entry.registered not in _OWN_RULES:
            # A built-in's serialized name belongs to saved files, whoever takes its plain one.
            is_taken = prefix + entry.name in classes
            name = f"{prefix}user.{entry.name}" if is_taken else prefix + entry.name
            classes[name] = entry.own_constructor(host.name)
        elif isinstance(entry, ClassEntry) and _needs_our_name(entry, host, named_by_us):
            classes[f"{prefix}user.{entry.registered.__name__}"] = entry.registered
    return classes


def _needs_our_name(entry: Entry, host: KerasHost, named_by_us: Container[str]) -> bool:
    if (
        entry.own_constructor(host.name) is None
        or entry.registered in host.stock_classes().values()
    ):
        return False
    name = host.library.utils.get_registered_name(entry.registered)
    is_marked = host.library.utils.get_registered_object(name) is entry.registered
    return not is_marked or name in named_by_us


def of_stand_ins(host: KerasHost, name_entries: Iterable[object]) -> dict[str, type]:
    """Early versions of Keras 3 find even a plain name's class by its serialized name."""
    classes = [entry for entry in name_entries if isinstance(entry, type)]
    stand_ins = [cls for cls in classes if issubclass(cls, StandIn)]
    return {f"{host.package}.names>{cls.__name__}": cls for cls in stand_ins}


def of_addons(host: KerasHost) -> dict[str, type]:
    """What to load for each of Addons' serialized names."""
    classes = {}
    for rule in files.RULES:
        classes[f"Addons>{rule.__name__}"] = files.opener(optimizer_class(rule, host.name))
    for maths in SCHEDULES:
        classes[f"Addons>{maths.__name__}"] = schedule_class(maths, host.name)
    return classes
