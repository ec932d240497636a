"""Makes the optimizer that a name stands for on a host."""

import warnings

from tfa_optreg import hosts
from tfa_optreg.hosts.keras_host import ApiOptimizer
from tfa_optreg.protocols import Config, Value
from tfa_optreg.registry import calling, names
from tfa_optreg.registry.entries import Constructor, Entry, FactoryEntry
from tfa_optreg.registry.messages import refuse_unknown_arguments

# Our rule and its arguments for what a name means to the host, where that is not our rule of the
# same name. Keras's AdamW multiplies its decay by the rate, as our Adam does.
_OUR_EQUALS: dict[str, tuple[str, Config]] = {
    "AdamW": ("Adam", {"weight_decay": 0.004}),
    "Momentum": ("SGD", {"momentum": 0.9}),
}
_DIFFERENT_FROM_KERAS = ("LAMB", "Muon", "ScheduleFreeAdamW")

# The one argument of Keras's own optimizers that chooses variables. It is Muon's.
_EXCLUDED = "exclude_layers"


def make(
    name: str,
    host: str,
    hparams: Value = None,
    arguments: Config | None = None,
    gets_overrides: bool = False,
) -> ApiOptimizer:
    """A name that the host has too means its class, unless an argument needs ours.

    With `gets_overrides`, that argument is still to come, from a wrapper or groups.
    """
    arguments = arguments or {}
    entry, constructor = _look_up(name, host)
    if isinstance(entry, FactoryEntry) and constructor is entry.registered:
        return _from_factory(name, constructor, host, hparams, arguments)
    defaults = entry.defaults if constructor is entry.own_constructor(host) else {}
    ours, our_defaults = _our_equal(entry, host)
    if ours is None or ours is constructor:
        return calling.construct(constructor, hparams, {**defaults, **arguments})

    needed = ["overrides"] if gets_overrides else _with_more_than_patterns(arguments)
    if not needed:
        try:
            return calling.construct(constructor, hparams, {**defaults, **_for_keras(arguments)})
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
            f"{needed} needs tfa_optreg's {entry.name}, whose arguments and numbers are not "
            "Keras's.",
            stacklevel=3,
        )
    return calling.construct(ours, hparams, {**our_defaults, **arguments})


def _for_keras(arguments: Config) -> Config:
    """Its Muon would take each letter of a lone string for a pattern."""
    given = arguments.get(_EXCLUDED)
    return arguments | {_EXCLUDED: [given]} if isinstance(given, str) else arguments


def _with_more_than_patterns(arguments: Config) -> list[str]:
    """The arguments that Keras would take, but misread: it takes a role for a pattern."""
    given = arguments.get(_EXCLUDED) or []
    parts = given if isinstance(given, list | tuple) else [given]
    are_patterns = all(isinstance(part, str) and "@" not in part for part in parts)
    return [] if are_patterns else [_EXCLUDED]


def constructors(name: str, host: str) -> list[Constructor]:
    """Those that `make` may call."""
    entry, constructor = _look_up(name, host)
    ours, _ = _our_equal(entry, host)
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


def _our_equal(entry: Entry, host: str) -> tuple[Constructor | None, Config]:
    name, defaults = _OUR_EQUALS.get(entry.name, (entry.name, {}))
    equal = names.table.get(name)
    if equal is None or not equal.is_rule:
        return None, {}
    return equal.own_constructor(host), defaults
