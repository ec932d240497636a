"""Keeps the registry's names in Keras's and Estimator's own tables."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import wrapt

from tfa_optreg import hosts, rules
from tfa_optreg.addons import files
from tfa_optreg.hosts import patches, private
from tfa_optreg.hosts.facade import Facade
from tfa_optreg.hosts.host import KerasHost
from tfa_optreg.hosts.serialization import StandIn
from tfa_optreg.registry import create, names
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.entries import ClassEntry, RuleEntry, stock_class
from tfa_optreg.registry.schedules import SCHEDULES, schedule_class
from tfa_optreg.step.values import is_variable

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
        asking = next(iter(hosts.load(host).also_accepts), host) if hosts.in_v1_graph() else host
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


def _insisting(host: str) -> dict[str, type]:
    plain = [entry.name for entry in names.table.values()] + [
        rule.__name__ for rule in rules.BUILT_IN
    ]
    insisting = [names.PREFIX + name for name in plain]
    return {name: stand_in(name, host) for name in insisting}


def _serializable(host: KerasHost, named: dict[str, Any]) -> dict[str, type]:
    """Marks our classes, and users' unmarked ones, and gives them by their serialized names."""
    utils, prefix = host.library.utils, f"{host.package}>"
    own = (*rules.BUILT_IN, *rules.AROUND_OTHERS)
    classes = {prefix + rule.__name__: optimizer_class(rule, host.name) for rule in own}
    if host is hosts.of_library(host.library):
        classes |= {
            prefix + maths.__name__: schedule_class(maths, host.name) for maths in SCHEDULES
        }
    for entry in names.table.values():
        if isinstance(entry, RuleEntry) and entry.source not in own:
            # A built-in's serialized name belongs to saved files, whoever takes over its plain one.
            classes[prefix + "user." * (prefix + entry.name in classes) + entry.name] = (
                entry.own_target(host.name)
            )
        elif (
            isinstance(entry, ClassEntry)
            and entry.own_target(host.name)
            and entry.source not in host.stock().values()
        ):
            marked = utils.get_registered_name(entry.source)
            if utils.get_registered_object(marked) is not entry.source or marked in _written.get(
                host.name, ()
            ):
                classes[f"{prefix}user.{entry.source.__name__}"] = entry.source
    # Early versions of Keras 3 find even a plain name's class by its serialized name.
    stand_ins = [
        cls for cls in named.values() if isinstance(cls, type) and issubclass(cls, StandIn)
    ]
    classes |= {f"{host.package}.names>{cls.__name__}": cls for cls in stand_ins}
    for name, cls in classes.items():
        utils.register_keras_serializable(*name.split(">", 1))(cls)
    return classes


def _write(label: str, table: dict[str, Any], wanted: dict[str, Any]) -> None:
    ours = {name for name, value in _written.get(label, {}).items() if table.get(name) is value}
    for name in ours - wanted.keys():
        del table[name]
    _written[label] = {n: value for n, value in wanted.items() if n in ours or n not in table}
    table.update(_written[label])


@contextlib.contextmanager
def _harmless(what: str) -> Iterator[None]:
    """Publishing runs inside other people's imports, so whatever goes wrong in it is only reported."""
    try:
        yield
    except private.MissingName as problem:
        _report_once(str(problem))
    except Exception as error:
        version = getattr(sys.modules.get("keras"), "__version__", "unknown")
        _report_once(
            f"tfa_optreg cannot give its optimizers' names to {what}, with Keras {version}: {error!r}"
        )


_report_once = functools.cache(private.report)


def _publish_to_keras(host: KerasHost) -> None:
    objects, table = host.library.utils.get_custom_objects(), None
    with _harmless(host.name):  # Saved models can load without this table.
        table = host.names()
    named = {} if table is None else host.name_entries(_aliases(host.name), _insisting(host.name))
    classes = _serializable(host, named)
    for name in _written.get(host.name, {}).keys() - classes.keys():
        objects.pop(name, None)
    _written[host.name] = classes
    if host.opens_addons:
        loaders = files.loaders(host.name, optimizer_class)
        loaders |= {
            f"Addons>{maths.__name__}": schedule_class(maths, host.name) for maths in SCHEDULES
        }
        _write(f"{host.name} Addons", objects, loaders)
    if table is not None:
        _write(f"{host.name} names", table, named)


def _publish(_: Any = None) -> None:
    with names.table.lock:
        imported = []
        with _harmless("Keras"):
            imported = hosts.imported_keras_names()
        for name in imported:
            with _harmless(name):
                _publish_to_keras(hosts.keras(name))
        if hasattr(sys.modules.get(patches.ESTIMATOR), "get_optimizer_instance_v2"):
            with _harmless("Estimator"):
                for name, table in patches.estimator_tables(sys.modules[patches.ESTIMATOR]).items():
                    _write(f"estimator {name}", table, _aliases(name))


def _patch_estimator(module: Any) -> None:
    with _harmless("Estimator"):
        patches.convert_for_estimators(module, _as_legacy)


def _as_legacy(optimizer: Any) -> Any:
    """The legacy equal of a keras2 optimizer that our resolver gave."""
    if hosts.name_of_class(type(optimizer)) != "keras2":
        return optimizer
    if create.resolved.get(id(optimizer)) is optimizer:
        return _legacy_twin(optimizer)
    if isinstance(
        optimizer, Facade
    ):  # Estimator's own message would name a Keras class that does not exist.
        raise ValueError(
            f"Estimators need tfa_optreg.optimizers.legacy.{type(optimizer).__name__}."
        )
    return optimizer


def _legacy_twin(optimizer: Any) -> Any:
    if not isinstance(optimizer, Facade):
        return patches.stock_legacy_twin(optimizer)
    cls, stepper = (
        optimizer_class(type(optimizer._parts.stepper.settings.rule), "legacy"),
        optimizer._parts.stepper,
    )
    if stepper.settings.options.use_ema or stepper.settings.options.accumulates:
        raise ValueError("Estimators cannot use use_ema or gradient_accumulation_steps.")
    config = stepper.config_of(cls._signature)
    numbers = {
        name: stepper.runtime.peek(value) for name, value in config.items() if is_variable(value)
    }
    inner = {"optimizer": _legacy_twin(config["optimizer"])} if "optimizer" in config else {}
    return cls(**config | numbers | inner, name=stepper.name)


def start() -> None:
    """Publishes now and after every change, to each library as soon as something else imports it."""
    names.listeners.append(_publish)
    for module in ("keras", "tf_keras", patches.ESTIMATOR):
        wrapt.register_post_import_hook(_publish, module)
    wrapt.register_post_import_hook(_patch_estimator, patches.ESTIMATOR)
