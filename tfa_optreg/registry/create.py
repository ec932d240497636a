"""Making optimizers from names, classes, callables and configs."""

import contextvars
import inspect
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.core.signatures import refuse_unknown
from tfa_optreg.hosts import serialization
from tfa_optreg.registry import names
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.entries import Entry, FactoryEntry, RuleEntry, is_factory
from tfa_optreg.rules.arguments import Rate, clean, kinds
from tfa_optreg.rules.base import Rule

FALLBACK_RATE = 0.05

# Lets a factory that calls `create_optimizer` serve whichever host is asking.
_asking_host: contextvars.ContextVar[str | None] = contextvars.ContextVar("host", default=None)

# What `get_optimizer_instance_v2` has given, by id. A canned Estimator may use these, whatever their host.
resolved: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

# Keras's AdamW multiplies its decay by the rate, as our Adam does and our AdamW does not.
_EQUALS = {"AdamW": ("Adam", {"weight_decay": 0.004}), "Momentum": ("SGD", {"momentum": 0.9})}
_DIFFERENT_FROM_KERAS = ("LAMB", "Muon", "ScheduleFreeAdamW")

_BASE_NAMES = {
    "keras3": "a keras.optimizers.Optimizer",
    "keras2": "a tf.keras.optimizers.Optimizer",
    "legacy": "a tf.keras.optimizers.legacy.Optimizer",
    "v1": "a tf.compat.v1.train.Optimizer",
}


def keras_host() -> str:
    """tf.keras's kind of optimizer; legacy inside a v1 graph."""
    return "legacy" if hosts.in_v1_graph() else hosts.default()


def create_optimizer(
    identifier: Any,
    learning_rate: Any = None,
    *,
    host: str | None = None,
    hparams: Any = None,
    **arguments: Any,
) -> Any:
    """An optimizer from a name, a class, a rule, a callable or a Keras config. An instance is returned as it is.

    Args:
        identifier: What to make.
        learning_rate: Defaults to the optimizer's own default, or else to 0.05.
        host: "keras3", "keras2", "legacy" or "v1". Defaults to tf.keras's kind, or legacy inside a v1 graph.
        hparams: Passed to a factory.
        **arguments: Passed to the optimizer.
    """
    if "lr" in arguments and learning_rate is not None:
        raise TypeError("lr is another name for learning_rate; give only one of them.")
    if (learning_rate := arguments.pop("lr", learning_rate)) is not None:
        arguments["learning_rate"] = clean("learning_rate", learning_rate, Rate)
    required = None if host is None else hosts.clean_name(host)
    host = required or _asking_host.get() or keras_host()
    if isinstance(identifier, str):
        return _from_name(identifier, host, hparams, arguments)
    if isinstance(identifier, Rule):
        arguments = {
            name: getattr(identifier, name) for name in kinds(type(identifier))
        } | arguments
        identifier = type(identifier)
    if isinstance(identifier, type) and issubclass(identifier, Rule):
        identifier = optimizer_class(identifier, host)
    if isinstance(identifier, Mapping):
        made = _from_config(identifier, host, arguments)
    elif isinstance(identifier, type) and hosts.of_class(identifier):
        made = _construct(identifier, hparams, arguments)
    elif is_factory(identifier) and not _takes_nothing(identifier):
        made = _call_factory(identifier, host, hparams, arguments)
    elif callable(identifier):
        made = identifier(**arguments)
    elif arguments and hosts.of_class(type(identifier)):
        raise TypeError(f"An optimizer that is already made cannot take {', '.join(arguments)}.")
    else:
        made = identifier
    return _checked(made, [required] if required else [host, *hosts.NAMES])


def get_optimizer_instance(opt: Any, learning_rate: Any = None) -> Any:
    """A `tf.compat.v1.train.Optimizer` from a name, an instance or a callable. A name needs a rate."""
    if isinstance(opt, str) and learning_rate is None and takes_rate(opt, "v1"):
        raise ValueError("learning_rate must be specified when opt is string.")
    return _resolve(opt, learning_rate, ["v1"])


def get_optimizer_instance_v2(opt: Any, learning_rate: Any = None) -> Any:
    """A tf.keras optimizer from a name, an instance or a callable; inside a v1 graph, a legacy one.

    With a name and no rate, the optimizer keeps its default rate, or gets 0.05 if it has none.
    """
    host = keras_host()
    optimizer = _resolve(opt, learning_rate, [host, *hosts.load(host).also_accepts])
    resolved[id(optimizer)] = optimizer
    return optimizer


def _resolve(opt: Any, learning_rate: Any, allowed: list[str]) -> Any:
    if isinstance(opt, str):
        return create_optimizer(
            opt, learning_rate if takes_rate(opt, allowed[0]) else None, host=allowed[0]
        )
    return _checked(opt() if callable(opt) else opt, allowed)


def _checked(optimizer: Any, allowed: list[str]) -> Any:
    found = hosts.name_of_class(type(optimizer))
    if found in allowed:
        return optimizer
    remedy = (
        f" It is a {found} optimizer; use a name, or a class from tfa_optreg.optimizers.{allowed[0]}."
        if found
        else ""
    )
    raise ValueError(
        f"The given object is not {_BASE_NAMES[allowed[0]]} instance.{remedy} Given: {optimizer!r}"
    )


def _target(name: str, host: str) -> tuple[Entry, Any]:
    entry, ours = names.find(name, host)
    if target := entry.own_target(host) if ours else entry.target(host):
        return entry, target
    supported = ", ".join(other for other in hosts.NAMES if other != host and entry.supports(other))
    raise ValueError(
        f"Unsupported optimizer name: {name}. It works on {supported or 'no host'}, not on {host}."
    )


def _from_name(name: str, host: str, hparams: Any, arguments: dict[str, Any]) -> Any:
    entry, target = _target(name, host)
    if isinstance(entry, FactoryEntry) and target is entry.source:
        made = _call_factory(target, host, hparams, arguments)
        found = hosts.name_of_class(type(made))
        if found not in (None, host, *hosts.load(host).also_accepts):
            raise ValueError(
                f"Unsupported optimizer name: {name}. It works on {found}, not on {host}."
            )
        return _checked(made, [host, "legacy"])
    defaults = entry.defaults if target is entry.own_target(host) else {}
    try:
        return _construct(target, hparams, {**defaults, **arguments})
    except (TypeError, ValueError):
        ours, defaults = _our_equal(entry, host)
        only_ours = arguments.keys() & _names_of_parameters(ours) - _names_of_parameters(target)
        if not only_ours or target is ours:
            raise
    if entry.name in _DIFFERENT_FROM_KERAS:
        message = f"{sorted(only_ours)} needs tfa_optreg's {entry.name}, whose arguments and numbers are not Keras's."
        warnings.warn(message, stacklevel=3)
    return _construct(ours, hparams, {**defaults, **arguments})


def _names_of_parameters(target: Any) -> set[str]:
    return set() if target is None else {parameter.name for parameter in parameters_of(target)}


def _our_equal(entry: Entry, host: str) -> tuple[Any, dict[str, Any]]:
    """Our class and arguments for what a name means to the host."""
    name, defaults = _EQUALS.get(entry.name, (entry.name, {}))
    equal = names.table.get(name)
    return (equal.own_target(host) if isinstance(equal, RuleEntry) else None), defaults


def _from_config(saved: Mapping[str, Any], host: str, arguments: dict[str, Any]) -> Any:
    if "class_name" not in saved:
        raise ValueError(
            f"A config needs the keys 'class_name' and 'config'. Received: {list(saved)}"
        )
    config = {
        key: value for key, value in saved.get("config", {}).items() if key != "is_legacy_optimizer"
    }
    name = saved.get("registered_name") or saved["class_name"]
    cls = hosts.keras(host).library.utils.get_registered_object(name) if ">" in name else None
    if cls is not None:
        return cls.from_config(config | arguments)
    return _from_name(
        saved["class_name"],
        host,
        None,
        serialization.decode_all(hosts.load(host), config, None) | arguments,
    )


def _takes_nothing(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return "hparams" not in [p.name for p in parameters] and all(
        p.default is not p.empty or "VAR" in p.kind.name for p in parameters
    )


def _call_factory(
    factory: Callable[..., Any], host: str, hparams: Any, arguments: dict[str, Any]
) -> Any:
    first, *others = inspect.signature(factory).parameters.values()
    rate = arguments.pop(
        "learning_rate", FALLBACK_RATE if first.default in (first.empty, None) else first.default
    )
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in others):
        refuse_unknown(
            "The factory", arguments, [first.name, *(parameter.name for parameter in others)]
        )
    token = _asking_host.set(host)
    try:
        return factory(rate, hparams, **arguments)
    finally:
        _asking_host.reset(token)


def parameters_of(target: Any) -> Iterator[inspect.Parameter]:
    """A function's or class's parameters, then those that its `**kwargs` pass on to base classes."""
    constructors = (
        [vars(cls)["__init__"] for cls in target.__mro__[:-1] if "__init__" in vars(cls)]
        if isinstance(target, type)
        else [target]
    )
    for constructor in constructors:
        parameters = inspect.signature(constructor).parameters.values()
        yield from (p for p in parameters if p.name != "self" and "VAR" not in p.kind.name)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return


def _rate_parameter(target: Any) -> inspect.Parameter | None:
    return next(
        (parameter for parameter in parameters_of(target) if parameter.name == "learning_rate"),
        None,
    )


def takes_rate(name: str, host: str) -> bool:
    entry, target = _target(name, host)
    return isinstance(entry, FactoryEntry) or _rate_parameter(target) is not None


def _construct(target: Any, hparams: Any, arguments: dict[str, Any]) -> Any:
    if hparams is not None:
        warnings.warn(
            f"{target.__name__} is no factory, so it does not read hparams.", stacklevel=4
        )
    rate = _rate_parameter(target)
    if rate is not None and rate.default is rate.empty:
        arguments = {"learning_rate": FALLBACK_RATE, **arguments}
    try:
        return target(**arguments)
    except (TypeError, ValueError) as error:
        # Only now, because a class may take from `**kwargs` more than its signature shows.
        unexpected = [name for name in arguments if name in re.findall(r"\w+", str(error))]
        refuse_unknown(
            target.__name__, unexpected, list(dict.fromkeys(p.name for p in parameters_of(target)))
        )
        raise
