"""What an argument that may vary is worth at a given step."""

import inspect
from typing import Any, NamedTuple

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.step.engine import Engine


class Adjustable(NamedTuple):
    """An argument as it was given, and a variable through which a traced step learns of a change.

    The variable holds 0 for no change, so a program that zeroes all state does not zero its arguments.
    A change to 0 is held as -1.
    """

    given: Any
    change: Any


def is_variable(value: Any) -> bool:
    return hasattr(value, "assign") and not isinstance(value, float)


def is_function(value: Any) -> bool:
    return callable(value) and not is_variable(value)  # Variables are callable in Keras's NNX mode.


def is_schedule(value: Any) -> bool:
    return is_function(value) and hasattr(value, "get_config")


def takes_step(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def current(value: Any, iterations: Array, engine: Engine, dtype: str) -> Array:
    if isinstance(value, Adjustable):
        change = engine.scalar(value.change, dtype)
        given = current(value.given, iterations, engine, dtype)
        return ops.where(ops.equal(change, 0.0), given, ops.maximum(change, 0.0))
    if is_function(value):
        known = engine.known_result(value, iterations)
        value = result_of(value, iterations, engine) if known is None else known
    return engine.scalar(value, dtype)


def result_of(function: Any, iterations: Array, engine: Engine) -> Any:
    """Calls a schedule or a callable."""
    return _scheduled(function, engine.read(iterations)) if takes_step(function) else function()


def _scheduled(schedule: Any, iterations: Array) -> Any:
    """Schedules written for Addons need a float step. A few written for Keras index with it, and say so by raising."""
    try:
        return schedule(ops.cast(iterations, "float32"))
    except Exception as error:
        if (
            not isinstance(error, TypeError | ValueError | IndexError)
            and "InvalidArgument" not in type(error).__name__
        ):
            raise
    return schedule(iterations)


def decayed(rate: Array, decay: float, iterations: Array) -> Array:
    return rate / (1 + decay * ops.cast(iterations, ops.dtype(rate))) if decay else rate
