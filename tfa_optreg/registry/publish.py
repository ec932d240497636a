"""Keeps the registry's names in Keras's and Estimator's own tables."""

import functools
import re
import sys
from typing import Any

import wrapt

from tfa_optreg import hosts, rules
from tfa_optreg.hosts import addons, estimator
from tfa_optreg.hosts.classes import WRAPPERS, optimizer_class
from tfa_optreg.hosts.schedules import SCHEDULES, schedule_class
from tfa_optreg.hosts.serialization import StandIn
from tfa_optreg.registry import create, names
from tfa_optreg.registry.entries import ClassEntry, RuleEntry, stock_class

# What we have put into each of their tables, by the table's label. Nothing else there is ever touched.
_written: dict[str, dict[str, Any]] = {}


def spellings(name: str) -> set[str]:
    """Keras matches names exactly, so these are the ways that people write one."""
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    camel = "".join(word[:1].upper() + word[1:] for word in re.split("[_-]", name))
    return {
        name,
        camel,
        snake,
        *(case(form) for case in (str.lower, str.upper, str.capitalize) for form in (name, camel)),
    }


@functools.cache
def stand_in(name: str, host: str) -> type:
    def __new__(_: type, learning_rate: Any = None, **arguments: Any) -> Any:
        # As with "adam", a name gives a legacy optimizer inside a v1 graph.
        asking = "legacy" if host == "keras2" and hosts.in_v1_graph() else host
        rate = learning_rate if create.takes_rate(name, asking) else None
        return create.create_optimizer(name, rate, host=asking, **arguments)

    def __init__(self: Any, learning_rate: Any = None, **arguments: Any) -> None:
        """Estimator reads this signature."""

    members: dict[str, Any] = {"__new__": __new__, "__init__": __init__}
    return type(name, (StandIn,), members)


def _aliases(host: str) -> dict[str, type]:
    """Every spelling of every name, for `compile` or a canned Estimator."""
    found: dict[str, type] = {}
    for entry in names.table.values():
        for name in names.names_of(entry):
            found |= dict.fromkeys(spellings(name), stock_class(name, host) or stand_in(name, host))
    return found


def _keras3_names() -> dict[str, type]:
    insisting = [names.PREFIX + entry.name for entry in names.table.values()]
    return _aliases("keras3") | {name: stand_in(name, "keras3") for name in insisting}


def _serializable(host: str) -> dict[str, type]:
    """Marks our classes, and users' unmarked ones, and gives them by their serialized names."""
    module = hosts.load(host)
    utils, prefix = module.library.utils, f"{module.PACKAGE}>"
    own = (*rules.BUILT_IN, *WRAPPERS)
    classes = {prefix + rule.__name__: optimizer_class(rule, host) for rule in own}
    if host != "legacy":
        classes |= {prefix + maths.__name__: schedule_class(maths, host) for maths in SCHEDULES}
    for entry in names.table.values():
        if isinstance(entry, RuleEntry) and entry.source not in own:
            # A built-in's serialized name belongs to saved files, whoever takes over its plain one.
            classes[prefix + "user." * (prefix + entry.name in classes) + entry.name] = entry.own_target(host)
        elif isinstance(entry, ClassEntry) and entry.own_target(host) and entry.source not in module.stock().values():
            marked = utils.get_registered_name(entry.source)
            if utils.get_registered_object(marked) is not entry.source or marked in _written.get(host, ()):
                classes[f"{prefix}user.{entry.source.__name__}"] = entry.source
    if host == "keras3":  # Early versions find even a plain name's class by its serialized name.
        stand_ins = [cls for cls in _keras3_names().values() if issubclass(cls, StandIn)]
        classes |= {f"{module.PACKAGE}.names>{cls.__name__}": cls for cls in stand_ins}
    for name, cls in classes.items():
        utils.register_keras_serializable(*name.split(">", 1))(cls)
    return classes


def _write(label: str, table: dict[str, Any], wanted: dict[str, Any]) -> None:
    ours = {name for name, value in _written.get(label, {}).items() if table.get(name) is value}
    for name in ours - wanted.keys():
        del table[name]
    _written[label] = {n: value for n, value in wanted.items() if n in ours or n not in table}
    table.update(_written[label])


def _publish_to_keras(host: str) -> None:
    module = hosts.load(host)
    objects = module.library.utils.get_custom_objects()
    classes = _serializable(host)
    for name in _written.get(host, {}).keys() - classes.keys():
        objects.pop(name, None)
    _written[host] = classes
    if host != "keras2":
        _write(f"{host} Addons", objects, addons.loaders(host))
    if host == "keras3":
        _write("keras3 names", module.names, _keras3_names())
    elif host == "keras2":
        # Keras 2 lower-cases its own names, and chooses between two classes for each of these.
        twins = {name.lower() for name in hosts.load("legacy").stock()}
        _write(
            "keras2 names",
            module.names,
            {n: module.alias(n, cls) for n, cls in _aliases(host).items() if n.lower() not in twins},
        )


def _publish(_: Any = None) -> None:
    with names.table.lock:
        for host in hosts.imported():
            if host != "v1":
                _publish_to_keras(host)
        if hasattr(sys.modules.get(estimator.MODULE), "get_optimizer_instance_v2"):
            for host, table in estimator.tables(sys.modules[estimator.MODULE]).items():
                _write(f"estimator {host}", table, _aliases(host))


def start() -> None:
    """Publishes now and after every change, to each library as soon as something else imports it."""
    names.listeners.append(_publish)
    for module in ("keras", "tf_keras", estimator.MODULE):
        wrapt.register_post_import_hook(_publish, module)
    wrapt.register_post_import_hook(estimator.explain_refusals, estimator.MODULE)
