"""Checks the arguments for the hosts' own classes, most of which take any value without a word."""

from collections.abc import Mapping

from tfa_optreg import fields
from tfa_optreg.checks import Annotation, Count, NonNegative, Positive, Rate, clean
from tfa_optreg.protocols import Config, Value
from tfa_optreg.registry import calling
from tfa_optreg.registry.entries import Constructor
from tfa_optreg.settings.settings import RATE
from tfa_optreg.step.options import CLIPPING, Options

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


def of_optimizer(
    constructor: Constructor, arguments: Config, ours: Mapping[str, Annotation] | None = None
) -> Config:
    """Each in its clean form. `ours` has the annotations of our rule for the same algorithm."""
    annotations = {RATE: Rate, **fields.annotations(Options), **(ours or {})}
    defaults: Config = {}
    for parameter in calling.parameters_of(constructor):
        defaults.setdefault(parameter.name, parameter.default)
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


def of_schedule(arguments: Config) -> Config:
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
