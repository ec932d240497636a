"""What an argument that may vary is worth at a given step."""

import inspect
from typing import NamedTuple

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable, Varying, is_variable
from tfa_optreg.step.backends.base import Backend

# What a change variable holds for a change to 0, since 0 there means no change.
CHANGED_TO_ZERO = -1.0


class Adjustable(NamedTuple):
    """An argument as it was given, and a variable through which a traced step learns of a change.

    The variable holds 0 for no change, so a program that zeroes all state keeps its arguments.
    """

    given: Varying
    change: Variable


def is_function(value: object) -> bool:
    """Whether this is a schedule or any other callable."""
    return callable(value) and not is_variable(value)  # Variables are callable in Keras's NNX mode.


def is_schedule(value: object) -> bool:
    return is_function(value) and hasattr(value, "get_config")


def takes_step(function: Varying) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def current(value: Varying | Adjustable, iterations: Array, backend: Backend, dtype: str) -> Array:
    """The value for the step that follows `iterations` earlier ones."""
    if isinstance(value, Adjustable):
        change = backend.scalar(value.change, dtype)
        given = current(value.given, iterations, backend, dtype)
        return ops.where(ops.equal(change, 0.0), given, ops.maximum(change, 0.0))
    if is_function(value):
        known = backend.known_result(value, iterations)
        value = result_of(value, iterations, backend) if known is None else known
    return backend.scalar(value, dtype)


def result_of(function: Varying, iterations: Array, backend: Backend) -> Array:
    """Calls a schedule or a callable."""
    if not takes_step(function):
        return function()
    iterations = backend.read(iterations)
    try:
        return function(ops.cast(iterations, "float32"))  # Schedules written for Addons need this.
    except Exception as error:
        if not _may_come_from_indexing(error):
            raise
    return function(iterations)  # A few that were written for Keras use the step as an index.


def _may_come_from_indexing(error: Exception) -> bool:
    is_tensorflow_error = "InvalidArgument" in type(error).__name__
    return is_tensorflow_error or isinstance(error, TypeError | ValueError | IndexError)


def decayed_rate(rate: Array, decay: float, iterations: Array) -> Array:
    """The rate under the option `decay`."""
    if not decay:
        return rate
    return rate / (1 + decay * ops.cast(iterations, ops.dtype(rate)))
