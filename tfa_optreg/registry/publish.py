"""Keeps our names in Keras's and Estimator's own tables."""

import contextlib
import functools
import re
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import wrapt

from tfa_optreg import backends, hosts, private, rules
from tfa_optreg.hosts import estimators
from tfa_optreg.hosts.addons import files as addons_files
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost
from tfa_optreg.hosts.facade import arguments_for, is_ours, stepper_of
from tfa_optreg.hosts.serialization import StandIn
from tfa_optreg.protocols import Value, Varying, is_variable
from tfa_optreg.registry import create, names
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.names import Entry, stock_class
from tfa_optreg.registry.schedules import SCHEDULES, schedule_class

# What we have put into each of their tables, by a label for the table. Nothing else is touched.
_written: dict[str, dict[str, Any]] = {}

_report_once = functools.cache(private.report)


def start() -> None:
    """Publishes now and after every change, to each library once something else imports it."""
    names.table.listeners.append(publish)
    for module in ("keras", "tf_keras", estimators.MODULE):
        wrapt.register_post_import_hook(lambda _: publish(), module)
    wrapt.register_post_import_hook(_patch_estimator, estimators.MODULE)


def publish() -> None:
    with names.table.lock:
        imported = []
        with _only_reported("Keras"):
            imported = hosts.imported_keras_names()
        for host_name in imported:
            with _only_reported(host_name):
                _publish_to_keras(hosts.keras(host_name))
        with _only_reported("Estimator"):
            for host_name, table in estimators.name_tables().items():
                _write(f"estimator {host_name}", table, _plain_names(host_name))


def _publish_to_keras(host: KerasHost) -> None:
    name_table = None
    with _only_reported(host.name):  # Saved models can load without this table.
        name_table = host.name_table()
    name_entries = {}
    if name_table is not None:
        plain = _plain_names(host.name)
        name_entries = host.name_entries(plain, _prefixed_names(host.name))

    classes = _serialized_names(host, named_by_us=_written.get(host.name, ()))
    classes |= _serialized_names_of_stand_ins(host, name_entries.values())
    _mark_serializable(host, classes)
    if host.opens_addons:
        custom_objects = host.library.utils.get_custom_objects()
        _write(f"{host.name} Addons", custom_objects, _serialized_names_of_addons(host))
    if name_table is not None:
        _write(f"{host.name} names", name_table, name_entries)


def _mark_serializable(host: KerasHost, classes: dict[str, type]) -> None:
    utils = host.library.utils
    for serialized_name, cls in classes.items():
        package, name = serialized_name.split(">", 1)
        utils.register_keras_serializable(package, name)(cls)
    for withdrawn in _written.get(host.name, {}).keys() - classes.keys():
        utils.get_custom_objects().pop(withdrawn, None)
    _written[host.name] = classes


def _write(label: str, table: dict[str, Any], wanted: Mapping[str, Any]) -> None:
    """Makes our entries in a table the wanted ones, except under names that are someone else's."""
    earlier = _written.get(label, {})
    still_ours = {name for name, value in earlier.items() if table.get(name) is value}
    for name in still_ours - wanted.keys():
        del table[name]
    free = [name for name in wanted if name in still_ours or name not in table]
    _written[label] = {name: wanted[name] for name in free}
    table.update(_written[label])


@contextlib.contextmanager
def _only_reported(receiver: str) -> Iterator[None]:
    """Publishing runs inside other people's imports, so nothing that goes wrong in it may raise."""
    try:
        yield
    except private.MissingName as problem:
        _report_once(str(problem))
    except Exception as error:
        version = getattr(sys.modules.get("keras"), "__version__", "unknown")
        _report_once(
            f"tfa_optreg cannot give its optimizers' names to {receiver}, "
            f"with Keras {version}: {error!r}"
        )


# The names that `compile` takes


@functools.cache
def _stand_in(name: str, host: str) -> type:
    """A class that, when it is called, makes whatever the name stands for by then."""

    def __new__(_: type, learning_rate: Varying = None, **arguments: Value) -> ApiOptimizer:
        asking = host
        if backends.in_v1_graph() and "legacy" in hosts.load(host).also_accepts:
            asking = "legacy"  # As Keras 2's own "adam" gives there.
        rate = learning_rate if names.takes_rate(name, asking) else None
        return create.create_optimizer(name, rate, host=asking, **arguments)

    def __init__(self: object, learning_rate: Varying = None, **arguments: Value) -> None:
        """Estimator reads this signature."""

    members: dict[str, Any] = {"__new__": __new__, "__init__": __init__}
    return type(name, (StandIn,), members)


def _plain_names(host: str) -> dict[str, type]:
    """A class for every spelling of every name. The host's own classes stand for themselves."""
    found: dict[str, type] = {}
    for entry in names.table.values():
        for name in names.names_of(entry):
            cls = stock_class(name, host) or _stand_in(name, host)
            found |= dict.fromkeys(_spellings(name), cls)
    return found


def _prefixed_names(host: str) -> dict[str, type]:
    plain = [entry.name for entry in names.table.values()]
    plain += [rule.__name__ for rule in rules.BUILT_IN]
    return {names.PREFIX + name: _stand_in(names.PREFIX + name, host) for name in plain}


def _spellings(name: str) -> set[str]:
    """Keras matches names exactly, so these are the ways in which people write one."""
    word_boundary = r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
    snake_case = re.sub(word_boundary, "_", name).lower()
    camel_case = "".join(word[:1].upper() + word[1:] for word in re.split("[_-]", name))
    spellings = {name, camel_case, snake_case}
    for form in (name, camel_case):
        spellings |= {form.lower(), form.upper(), form.capitalize()}
    return spellings


# The names under which Keras saves our classes, and finds them again

_OWN_RULES = (*rules.BUILT_IN, *rules.AROUND_OTHERS)


def _serialized_names(host: KerasHost, named_by_us: Container[str]) -> dict[str, type]:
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
        if entry.is_rule and entry.registered not in _OWN_RULES:
            # A built-in's serialized name belongs to saved files, whoever takes its plain one.
            is_taken = prefix + entry.name in classes
            name = f"{prefix}user.{entry.name}" if is_taken else prefix + entry.name
            classes[name] = optimizer_class(entry.registered, host.name)
        elif entry.kind == "class" and _needs_our_name(entry, host, named_by_us):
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


def _serialized_names_of_stand_ins(
    host: KerasHost, name_entries: Iterable[object]
) -> dict[str, type]:
    """Early versions of Keras 3 find even a plain name's class by its serialized name."""
    classes = [entry for entry in name_entries if isinstance(entry, type)]
    stand_ins = [cls for cls in classes if issubclass(cls, StandIn)]
    return {f"{host.package}.names>{cls.__name__}": cls for cls in stand_ins}


def _serialized_names_of_addons(host: KerasHost) -> dict[str, type]:
    """What to load for each of Addons' serialized names."""
    classes = {}
    for rule in addons_files.RULES:
        classes[f"Addons>{rule.__name__}"] = addons_files.opener(optimizer_class(rule, host.name))
    for maths in SCHEDULES:
        classes[f"Addons>{maths.__name__}"] = schedule_class(maths, host.name)
    return classes


# Estimator


class ClassNames(Mapping[str, type]):
    """Our names in the shape of Estimator's tables: a live, read-only view from name to class.

    Args:
        host: The name of a host, or None for that of `tf.keras`.
    """

    def __init__(self, host: str | None) -> None:
        self._host = host

    def _present_host(self) -> str:
        return self._host or create.tf_keras_host()

    def __getitem__(self, name: str) -> type:
        host = self._present_host()
        entry = names.table.get(name) if isinstance(name, str) else None
        if entry is None or not entry.supports(host):
            raise KeyError(name)
        is_replaced = entry.is_rule and names.is_broken(entry, host)
        constructor = entry.own_constructor(host) if is_replaced else entry.constructor(host)
        needs_defaults = bool(entry.defaults) and constructor is not stock_class(entry.name, host)
        if isinstance(constructor, type) and not needs_defaults:
            return constructor
        return _stand_in(entry.name, host)

    def __iter__(self) -> Iterator[str]:
        return iter(names.list_optimizers(host=self._present_host()))

    def __len__(self) -> int:
        return len(names.list_optimizers(host=self._present_host()))


def _patch_estimator(module: ModuleType) -> None:
    with _only_reported("Estimator"):
        estimators.convert_optimizers(module, _as_legacy)


def _as_legacy(optimizer: ApiOptimizer) -> ApiOptimizer:
    """Makes usable what our resolver gave in eager code. All else is for Estimator to judge."""
    if hosts.name_of_class(type(optimizer)) != "keras2":
        return optimizer
    if create.was_resolved(optimizer):
        return _legacy_twin(optimizer)
    if is_ours(optimizer):  # Estimator's own message would name a Keras class that does not exist.
        raise ValueError(
            f"Estimators need tfa_optreg.optimizers.legacy.{type(optimizer).__name__}."
        )
    return optimizer


def _legacy_twin(optimizer: ApiOptimizer) -> ApiOptimizer:
    if not is_ours(optimizer):
        return estimators.stock_legacy_twin(optimizer)
    stepper = stepper_of(optimizer)
    if stepper.settings.options.use_ema or stepper.settings.options.accumulates:
        raise ValueError("Estimators cannot use use_ema or gradient_accumulation_steps.")
    cls = optimizer_class(type(stepper.settings.rule), "legacy")
    arguments = arguments_for(cls, stepper)
    for name, value in arguments.items():
        if name == "optimizer":
            arguments[name] = _legacy_twin(value)
        elif is_variable(value):
            arguments[name] = stepper.backend.peek(value)
    return cls(**arguments)
