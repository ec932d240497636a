"""Calling what makes an optimizer or a schedule, so that no bad argument goes unnoticed."""

import contextlib
import contextvars
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any, TypeAlias

from tfa_optreg import hosts
from tfa_optreg.checks import Annotation, Count, NonNegative, Positive, Rate, clean
from tfa_optreg.hosts.addons.api import keywords_without_effect, why_without_effect
from tfa_optreg.hosts.base import ApiOptimizer
from tfa_optreg.hosts.facade import Ours, blueprint_of
from tfa_optreg.protocols import Config, Value
from tfa_optreg.rules import fields
from tfa_optreg.step.options import CLIPPING, FROM_KERAS3, Options
from tfa_optreg.step.settings import RATE
from tfa_optreg.text import suggestion

# What to call for an optimizer: a class or a function.
Constructor: TypeAlias = Callable[..., Any]

# For an optimizer that is given no rate and has no default, as in Estimator.
_FALLBACK_RATE = 0.05

# While a factory runs, the host that has asked for it. `create_optimizer` inside it serves that.
asking_host: contextvars.ContextVar[str | None] = contextvars.ContextVar("host", default=None)

_BASE_CLASSES = {
    "keras3": "a keras.optimizers.Optimizer",
    "keras2": "a tf.keras.optimizers.Optimizer",
    "legacy": "a tf.keras.optimizers.legacy.Optimizer",
    "v1": "a tf.compat.v1.train.Optimizer",
}

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


# Classes and factories


def construct(constructor: Constructor, hparams: Value, arguments: Config) -> ApiOptimizer:
    refuse_hparams(constructor.__name__, hparams)
    if defaults_of(constructor).get(RATE) is Parameter.empty:
        arguments = {RATE: _FALLBACK_RATE, **arguments}
    with naming_unknown_arguments(constructor, arguments):
        return constructor(**arguments)


def call_factory(
    factory: Constructor, host: str, hparams: Value, arguments: Config
) -> ApiOptimizer:
    parameters = list(inspect.signature(factory).parameters.values())
    own_default = parameters[0].default
    has_own_default = own_default is not Parameter.empty and own_default is not None
    further = dict(arguments)
    rate = further.pop(RATE, own_default if has_own_default else _FALLBACK_RATE)
    if not _takes_any_keyword(parameters):
        refuse_unknown_arguments("The factory", further, [each.name for each in parameters])
    token = asking_host.set(host)
    try:
        return factory(rate, hparams, **further)
    finally:
        asking_host.reset(token)


def is_factory(thing: Value) -> bool:
    try:
        inspect.signature(thing).bind("learning_rate", "hparams")
    except (TypeError, ValueError):
        return False
    return True


def needs_no_arguments(function: Constructor) -> bool:
    """Such a function is called without any, unless it names `hparams`, and so is a factory."""
    parameters = inspect.signature(function).parameters
    if "hparams" in parameters:
        return False
    return all(p.default is not p.empty or p.kind in _VARIADIC for p in parameters.values())


def of_host(optimizer: object, allowed: Sequence[str]) -> ApiOptimizer:
    """The optimizer, if it is of one of these hosts. The error speaks of the first."""
    found = hosts.name_of_class(type(optimizer))
    if found in allowed:
        return optimizer
    remedy = ""
    if found is not None:
        module = f"tfa_optreg.optimizers.{allowed[0]}"
        remedy = f" It is a {found} optimizer; use a name, or a class from {module}."
    raise ValueError(
        f"The given object is not {_BASE_CLASSES[allowed[0]]} instance.{remedy} "
        f"Given: {optimizer!r}"
    )


# Parameters


def parameters_of(constructor: Constructor) -> Iterator[Parameter]:
    """A function's or class's parameters, then those that its `**kwargs` pass on to its bases."""
    functions = [constructor]
    if isinstance(constructor, type):
        classes = constructor.__mro__[:-1]
        functions = [vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls)]
    for function in functions:
        parameters = list(inspect.signature(function).parameters.values())
        yield from (p for p in parameters if p.name != "self" and p.kind not in _VARIADIC)
        if not _takes_any_keyword(parameters):
            return


def defaults_of(*constructors: Constructor) -> Config:
    """Each parameter's default, or `Parameter.empty`. The first to declare a name counts."""
    defaults: Config = {}
    for constructor in constructors:
        for parameter in parameters_of(constructor):
            defaults.setdefault(parameter.name, parameter.default)
    return defaults


def parameter_names(constructor: Constructor) -> list[str]:
    return list(defaults_of(constructor))


def _takes_any_keyword(parameters: Sequence[Parameter]) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


# Arguments that are unknown, or would be ignored


@contextlib.contextmanager
def naming_unknown_arguments(constructor: Constructor, arguments: Config) -> Iterator[None]:
    """A scope for a call, whose error about an unknown argument then names the nearest one."""
    refuse_ignored(constructor, arguments)
    try:
        yield
    except (TypeError, ValueError) as error:
        # Only now, because a class may take more from `**kwargs` than its signature shows.
        blamed = named_by(error, arguments)
        refuse_unknown_arguments(constructor.__name__, blamed, parameter_names(constructor))
        raise


def named_by(error: Exception, arguments: Config) -> list[str]:
    return [name for name in arguments if name in re.findall(r"\w+", str(error))]


def refuse_unknown_arguments(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name in known:
            continue
        if name == "mesh":
            raise TypeError(f"{owner} takes no mesh, because tfa_optreg does not support DTensor.")
        if name in FROM_KERAS3:
            hint = " Only the keras3 or keras2 classes do."
        else:
            hint = suggestion(name, known)
        raise TypeError(
            f"{owner} takes no argument {name!r}.{hint} Its arguments are: {', '.join(known)}."
        )


def refuse_hparams(owner: str, hparams: Value) -> None:
    if hparams is not None:
        raise TypeError(
            f"{owner} is no factory, so it does not read hparams. Give its arguments as keywords."
        )


def refuse_ignored(constructor: Constructor, arguments: Config) -> None:
    """Raises for the arguments that a class takes only so that older programs run."""
    if not isinstance(constructor, type):
        return
    if issubclass(constructor, Ours):
        rule = blueprint_of(constructor).rule
        for name in keywords_without_effect(rule, arguments):
            raise TypeError(why_without_effect(rule, name))
    elif arguments.get("decay") and _is_stock_of_keras3(constructor):
        raise TypeError(
            f"Keras's {constructor.__name__} ignores decay. Give a schedule, or use our class."
        )


def _is_stock_of_keras3(cls: type) -> bool:
    return hosts.name_of_class(cls) == "keras3" and hosts.keras("keras3").is_stock(cls)


# Arguments for the hosts' own classes, most of which take any value without a word

# The one argument of Keras's own optimizers that chooses variables. It is Muon's.
EXCLUDED = "exclude_layers"

# Keras's schedules compute in the type of their first rate, so each of these must be a float.
_OF_SCHEDULES: dict[str, Annotation] = {
    "initial_learning_rate": NonNegative,
    "end_learning_rate": NonNegative,
    "warmup_target": NonNegative | None,
    "values": tuple[NonNegative, ...],
    "decay_rate": NonNegative,
    "alpha": NonNegative,
    "power": NonNegative,
    "t_mul": Positive,
    "m_mul": NonNegative,
    "boundaries": tuple[Count, ...],
    "staircase": bool,
    "cycle": bool,
}
# These keep their type, since Keras takes fractions of a step too.
_STEPS: dict[str, Annotation] = {
    "decay_steps": Positive,
    "first_decay_steps": Positive,
    "warmup_steps": NonNegative,
}


def clean_for_optimizer(
    constructor: Constructor, arguments: Config, ours: Mapping[str, Annotation] | None = None
) -> Config:
    """Each in its clean form. `ours` has the annotations of our rule for the same algorithm."""
    annotations = {RATE: Rate, **fields.annotations(Options), **(ours or {})}
    defaults = defaults_of(constructor)
    taken = {*defaults, *CLIPPING, "decay"} - {EXCLUDED}  # A legacy class has these in **kwargs.
    cleaned = dict(arguments)
    for name, value in arguments.items():
        default = defaults.get(name)
        is_unset = value is None and (default is None or name.endswith("weight_decay"))
        if is_unset or name not in taken:
            continue
        if name in annotations:
            cleaned[name] = clean(name, value, annotations[name])
        elif type(default) in (bool, float):
            cleaned[name] = clean(name, value, type(default))
        elif type(default) is int:  # Which does not tell that it must be whole.
            number = clean(name, value, float)
            cleaned[name] = int(number) if number.is_integer() else number
    return cleaned


def clean_for_schedule(arguments: Config) -> Config:
    """Each in its clean form."""
    cleaned = dict(arguments)
    for name, value in arguments.items():
        if name in _STEPS:
            clean(name, value, _STEPS[name])
        elif name in _OF_SCHEDULES:
            cleaned[name] = _with_list(clean(name, value, _OF_SCHEDULES[name]))
    if cleaned.get("warmup_steps") and "warmup_target" not in cleaned:
        raise ValueError("warmup_steps has no effect without warmup_target, the rate to rise to.")
    boundaries = cleaned.get("boundaries", [])
    if boundaries != sorted(boundaries):
        raise ValueError(f"boundaries must be in rising order. Received: boundaries={boundaries}")
    return cleaned


def with_float_rates(arguments: Config) -> Config:
    """For a user's schedule, which may pass its rates on to one of Keras's."""
    whole = [name for name in arguments if name.endswith(RATE) and type(arguments[name]) is int]
    return arguments | {name: clean(name, arguments[name], float) for name in whole}


def _with_list(value: Value) -> Value:
    return list(value) if isinstance(value, tuple) else value
