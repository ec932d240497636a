"""Keeps the registry's names in Keras's and Estimator's own tables."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import wrapt

from tfa_optreg import hosts
from tfa_optreg.hosts import estimators, problems
from tfa_optreg.hosts.keras_host import KerasHost
from tfa_optreg.registry import for_estimators, names, serialized_names, stand_ins

# What we have put into each of their tables, by a label for the table. Nothing else is touched.
_written: dict[str, dict[str, Any]] = {}

_report_once = functools.cache(problems.report)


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
                _write(f"estimator {host_name}", table, stand_ins.for_plain_names(host_name))


def _publish_to_keras(host: KerasHost) -> None:
    name_table = None
    with _only_reported(host.name):  # Saved models can load without this table.
        name_table = host.name_table()
    name_entries = {}
    if name_table is not None:
        plain = stand_ins.for_plain_names(host.name)
        name_entries = host.name_entries(plain, stand_ins.for_prefixed_names(host.name))

    classes = serialized_names.of_our_classes(host, named_by_us=_written.get(host.name, ()))
    classes |= serialized_names.of_stand_ins(host, name_entries.values())
    _mark_serializable(host, classes)
    if host.opens_addons:
        custom_objects = host.library.utils.get_custom_objects()
        _write(f"{host.name} Addons", custom_objects, serialized_names.of_addons(host))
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


def _patch_estimator(module: ModuleType) -> None:
    with _only_reported("Estimator"):
        estimators.convert_optimizers(module, for_estimators.as_legacy)


@contextlib.contextmanager
def _only_reported(receiver: str) -> Iterator[None]:
    """Publishing runs inside other people's imports, so nothing that goes wrong in it may raise."""
    try:
        yield
    except problems.MissingName as problem:
        _report_once(str(problem))
    except Exception as error:
        version = getattr(sys.modules.get("keras"), "__version__", "unknown")
        _report_once(
            f"tfa_optreg cannot give its optimizers' names to {receiver}, "
            f"with Keras {version}: {error!r}"
        )
