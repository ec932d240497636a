"""The public functions that make an optimizer from a name, a class, a callable or a config."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from tfa_optreg import backends, hosts
from tfa_optreg.checks import Rate, clean, plain
from tfa_optreg.hosts.base import ApiOptimizer
from tfa_optreg.protocols import Config, Value, Varying
from tfa_optreg.registry import calling, config_files, configs, names
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import Rule
from tfa_optreg.step.settings import RATE

# What `get_optimizer_instance_v2` has given, by id.
_resolved: weakref.WeakValueDictionary[int, ApiOptimizer] = weakref.WeakValueDictionary()


def tf_keras_host() -> str:
    """The host of `tf.keras`'s optimizers here, which inside a v1 graph are legacy ones."""
    return "legacy" if backends.in_v1_graph() else hosts.default()


def create_optimizer(
    identifier: Any,
    learning_rate: Varying = None,
    *,
    host: str | None = None,
    hparams: Value = None,
    **arguments: Value,
) -> ApiOptimizer:
    """Makes an optimizer.

    Args:
        identifier: A name, a class, a rule, a callable, a config such as
            `{"name": "adam", "beta_2": 0.95}`, or the path of a JSON or YAML file with a config. An
            optimizer is returned as it is.
        learning_rate: Defaults to the optimizer's own default, or else to 0.05.
        host: "keras3", "keras2", "legacy" or "v1". Defaults to tf.keras's kind, or to legacy
            inside a v1 graph.
        hparams: Passed to a factory. Anything else refuses it.
        **arguments: Passed to the optimizer.
    """
    if "lr" in arguments and learning_rate is not None:
        raise TypeError("lr is another name for learning_rate; give only one of them.")
    learning_rate = arguments.pop("lr", learning_rate)
    if learning_rate is not None:
        arguments[RATE] = clean(RATE, learning_rate, Rate)
    required = None if host is None else hosts.clean_name(host)
    host = required or calling.asking_host.get() or tf_keras_host()
    if config_files.is_path(identifier):
        identifier = config_files.read(identifier)
    if isinstance(identifier, Mapping):
        config_files.check_limits(identifier)
        identifier = plain(identifier)
    arguments = plain(arguments)
    if isinstance(identifier, str) and _is_name_of_wrapper(identifier, host):
        identifier = {"name": identifier}
    if isinstance(identifier, str):
        return names.make(identifier, host, hparams, arguments)
    optimizer = _from_object(identifier, host, hparams, arguments)
    return calling.of_host(optimizer, [host] if required else [host, *hosts.NAMES])


def _is_name_of_wrapper(name: str, host: str) -> bool:
    """Wrappers and groups are not in the table, because a rate alone does not make one."""
    if host == "v1" or names.is_known(name):
        return False
    return bool(configs.classes_outside_table(name, hosts.keras(host)))


def _from_object(identifier: Any, host: str, hparams: Value, arguments: Config) -> object:
    if isinstance(identifier, Rule):
        arguments = fields.values(identifier) | arguments
        identifier = type(identifier)
    if isinstance(identifier, type) and issubclass(identifier, Rule):
        identifier = optimizer_class(identifier, host)
    if isinstance(identifier, Mapping):
        return configs.read_optimizer(dict(identifier), host, arguments, hparams)
    if isinstance(identifier, type) and hosts.of_class(identifier):
        return calling.construct(identifier, hparams, arguments)
    if calling.is_factory(identifier) and not calling.needs_no_arguments(identifier):
        return calling.call_factory(identifier, host, hparams, arguments)
    calling.refuse_hparams("What was given", hparams)
    if callable(identifier):
        return identifier(**arguments)
    if arguments and hosts.of_class(type(identifier)):
        raise TypeError(f"An optimizer that is already made cannot take {', '.join(arguments)}.")
    return identifier


def get_optimizer_instance(opt: Any, learning_rate: Varying = None) -> ApiOptimizer:
    """A `tf.compat.v1.train.Optimizer`, as from Estimator's function of this name.

    Args:
        opt: A name, an optimizer, or a callable without arguments that gives one.
        learning_rate: Needed with a name, and not used otherwise.
    """
    if isinstance(opt, str) and learning_rate is None and names.takes_rate(opt, "v1"):
        raise ValueError("learning_rate must be specified when opt is string.")
    return _resolve(opt, learning_rate, ["v1"])


def get_optimizer_instance_v2(opt: Any, learning_rate: Varying = None) -> ApiOptimizer:
    """A tf.keras optimizer, or inside a v1 graph a legacy one, as from Estimator's function.

    Args:
        opt: A name, an optimizer, or a callable without arguments that gives one.
        learning_rate: Used with a name. Defaults to the optimizer's own default, or else to 0.05.
    """
    host = tf_keras_host()
    optimizer = _resolve(opt, learning_rate, [host, *hosts.load(host).also_accepts])
    _resolved[id(optimizer)] = optimizer
    return optimizer


def was_resolved(optimizer: object) -> bool:
    """Whether `get_optimizer_instance_v2` gave this. An Estimator may then use it, on any host."""
    return _resolved.get(id(optimizer)) is optimizer


def _resolve(opt: Any, learning_rate: Varying, allowed_hosts: Sequence[str]) -> ApiOptimizer:
    if not isinstance(opt, str):
        return calling.of_host(opt() if callable(opt) else opt, allowed_hosts)
    host = allowed_hosts[0]
    rate = learning_rate if names.takes_rate(opt, host) else None
    return create_optimizer(opt, rate, host=host)
