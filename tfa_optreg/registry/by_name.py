"""Makes the optimizer that a name stands for on a host."""

import warnings
from typing import cast

from tfa_optreg import fields, hosts
from tfa_optreg.hosts.internals import Ours, blueprint_of
from tfa_optreg.hosts.keras_host import ApiOptimizer
from tfa_optreg.protocols import Config, Value, is_schedule
from tfa_optreg.registry import calling, names, stock_arguments
from tfa_optreg.registry.entries import Constructor, Entry, FactoryEntry
from tfa_optreg.registry.messages import refuse_unknown_arguments
from tfa_optreg.registry.stock_arguments import EXCLUDED
from tfa_optreg.settings.settings import RATE

# Our rule and its arguments for what a name means to the host, where that is not our rule of the
# same name. Keras's AdamW multiplies its decay by the rate, as our Adam does.
_OUR_EQUALS: dict[str, tuple[str, Config]] = {
    "AdamW": ("Adam", {"weight_decay": 0.004}),
    "Momentum": ("SGD", {"momentum": 0.9}),
}
_DIFFERENT_FROM_KERAS = ("LAMB", "Muon")

# Keras 3's classes that we never choose for a user. Its ScheduleFreeAdamW has no weights for
# evaluation, and in `fit` on TensorFlow it zeroes the model. The others mistreat sparse gradients.
_BROKEN = ("ScheduleFreeAdamW",)
_BROKEN_ON_TENSORFLOW = (*_BROKEN, "Adagrad", "Ftrl", "RMSProp")

# What we call the arguments of v1's classes. `decay` is RMSProp's, and ours is another thing.
_FROM_V1 = {"beta1": "beta_1", "beta2": "beta_2", "decay": "rho", "use_nesterov": "nesterov"}


def make(
    name: str,
    host: str,
    hparams: Value = None,
    arguments: Config | None = None,
    gets_overrides: bool = False,
    is_saved: bool = False,
) -> ApiOptimizer:
    """A name that the host has too means its class, unless it is broken or an argument needs ours.

    With `gets_overrides`, that argument is still to come, from a wrapper or groups. With
    `is_saved`, a file names the host's class, and holds the state for that.
    """
    arguments = arguments or {}
    entry, constructor = _look_up(name, host)
    if isinstance(entry, FactoryEntry) and constructor is entry.registered:
        return _from_factory(name, constructor, host, hparams, arguments)
    defaults = entry.defaults if constructor is entry.own_constructor(host) else {}
    ours, our_defaults = _our_equal(entry, constructor, host)
    if ours is None:
        return calling.construct(constructor, hparams, {**defaults, **arguments})

    calling.refuse_hparams(entry.name, hparams)
    needed = _misread_by_stock(arguments, host)
    if gets_overrides and not is_saved:
        needed.append("overrides")
    if not needed and (is_saved or not is_broken(entry, host)):
        checked = arguments if is_saved else _for_stock(constructor, ours, arguments)
        try:
            return calling.construct(constructor, None, {**defaults, **checked})
        except (TypeError, ValueError) as error:
            known = calling.parameter_names(constructor)
            only_ours = sorted(set(calling.parameter_names(ours)) - set(known))
            needed = [each for each in only_ours if each in arguments]
            if not needed:  # The argument may be one of ours, mistyped.
                blamed = calling.named_by(error, arguments)
                refuse_unknown_arguments(entry.name, blamed, [*known, *only_ours])
                raise
    if entry.name in _DIFFERENT_FROM_KERAS:
        warnings.warn(
            f"{needed or 'This Keras on TensorFlow'} needs tfa_optreg's {entry.name}, whose "
            "arguments and numbers are not Keras's.",
            stacklevel=3,
        )
    else:
        our_defaults = _stock_defaults(constructor) | our_defaults
    return calling.construct(ours, None, our_defaults | _for_ours(constructor, arguments))


def is_broken(entry: Entry, host: str) -> bool:
    """Whether the host's own class of this name is, so that `make` gives ours."""
    if host != "keras3":
        return False
    library = hosts.keras(host).library
    rounds_steps_away = "16" in library.mixed_precision.global_policy().variable_dtype
    if rounds_steps_away and entry.name not in _DIFFERENT_FROM_KERAS:
        return True
    if library.backend.backend() != "tensorflow":
        return entry.name in _BROKEN
    if entry.name == "Muon":  # It asks a `tf.Variable` for its path, and raises at the first step.
        return hosts.version_of(library) < (3, 13)
    return entry.name in _BROKEN_ON_TENSORFLOW


def _misread_by_stock(arguments: Config, host: str) -> list[str]:
    """The arguments that the host's class would take, and then ignore or stumble over."""
    found = [name for name, value in arguments.items() if name != RATE and is_schedule(value)]
    if arguments.get("jit_compile") == "native":
        found.append("jit_compile")
    if arguments.get("decay") and host == "keras3":
        found.append("decay")
    excluded = arguments.get(EXCLUDED) or []
    parts = excluded if isinstance(excluded, list | tuple) else [excluded]
    if not all(isinstance(part, str) and "@" not in part for part in parts):
        found.append(EXCLUDED)  # It would take a role for a pattern.
    return found


def _for_stock(stock: Constructor, ours: type[Ours], arguments: Config) -> Config:
    """The arguments, held to what our class would accept."""
    annotations = dict(fields.annotations(blueprint_of(ours).rule))
    for theirs, our_name in _renamed(stock).items():
        annotations[theirs] = annotations.get(our_name, float)
    checked = stock_arguments.of_optimizer(stock, arguments, annotations)
    if isinstance(checked.get(EXCLUDED), str):  # Keras would take each letter for a pattern.
        checked[EXCLUDED] = [checked[EXCLUDED]]
    return checked


def _for_ours(stock: Constructor, arguments: Config) -> Config:
    """The arguments that were meant for the host's class, as ours takes them."""
    renamed = _renamed(stock)
    found = {renamed.get(name, name): value for name, value in arguments.items()}
    if len(found) < len(arguments):
        raise TypeError(f"An argument is given under two names. Received: {list(arguments)}")
    if found.get("weight_decay", 0) is None:  # A rule with a decay of its own needs a number.
        found["weight_decay"] = 0.0
    return found


def _renamed(stock: Constructor) -> dict[str, str]:
    return {name: _FROM_V1[name] for name in calling.parameter_names(stock) if name in _FROM_V1}


def _stock_defaults(stock: Constructor) -> Config:
    """Those that differ among the hosts, and must not change because an option is added."""
    defaults: Config = {}
    for parameter in calling.parameters_of(stock):
        if parameter.name in (RATE, "epsilon") and isinstance(parameter.default, float):
            defaults.setdefault(parameter.name, parameter.default)
    return defaults


def constructors(name: str, host: str) -> list[Constructor]:
    """Those that `make` may call."""
    entry, constructor = _look_up(name, host)
    ours, _ = _our_equal(entry, constructor, host)
    return [constructor] if ours is None else [constructor, ours]


def takes_rate(name: str, host: str) -> bool:
    entry, constructor = _look_up(name, host)
    return isinstance(entry, FactoryEntry) or calling.rate_parameter(constructor) is not None


def _look_up(name: str, host: str) -> tuple[Entry, Constructor]:
    entry, has_prefix = names.find(name, host)
    constructor = entry.own_constructor(host) if has_prefix else entry.constructor(host)
    if constructor is None:
        others = [other for other in hosts.NAMES if other != host and entry.supports(other)]
        raise _not_on_host(name, host, works_on=", ".join(others) or "no host")
    return entry, constructor


def _from_factory(
    name: str, factory: Constructor, host: str, hparams: Value, arguments: Config
) -> ApiOptimizer:
    optimizer = calling.call_factory(factory, host, hparams, arguments)
    found = hosts.name_of_class(type(optimizer))
    if found is not None and found not in (host, *hosts.load(host).also_accepts):
        raise _not_on_host(name, host, works_on=found)
    return calling.of_host(optimizer, [host, "legacy"])


def _not_on_host(name: str, host: str, works_on: str) -> ValueError:
    return ValueError(f"Unsupported optimizer name: {name}. It works on {works_on}, not on {host}.")


def _our_equal(
    entry: Entry, constructor: Constructor, host: str
) -> tuple[type[Ours] | None, Config]:
    """None if the name gives one of our classes anyway."""
    name, defaults = _OUR_EQUALS.get(entry.name, (entry.name, {}))
    equal = names.table.get(name)
    is_ours = entry.is_rule and constructor is entry.own_constructor(host)
    if equal is None or not equal.is_rule or is_ours:
        return None, {}
    return cast(type[Ours], equal.own_constructor(host)), defaults
