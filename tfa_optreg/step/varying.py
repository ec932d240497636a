"""What an argument that may vary is worth at a given step."""

from typing import NamedTuple

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable, Varying, is_function
from tfa_optreg.step.backends.base import Backend

# What a change variable holds for a change to 0, since 0 there means no change.
CHANGED_TO_ZERO = -1.0

# The change variables that steer a schedule: a callback's factor on the rate, and the count at
# which the schedule last began.
RATE_SCALE = "rate_scale"
SCHEDULE_START = "schedule_start"
STEERING = (RATE_SCALE, SCHEDULE_START)


class Adjustable(NamedTuple):
    """An argument as it was given, and a variable through which a traced step learns of a change.

    The variable holds 0 for no change, so a program that zeroes all state keeps its arguments.
    """

    given: Varying
    change: Variable


def current(value: Varying | Adjustable, iterations: Array, backend: Backend, dtype: str) -> Array:
    """The value for the step that follows `iterations` earlier ones."""
    if isinstance(value, Adjustable):
        change = backend.scalar(value.change, dtype)
        given = current(value.given, iterations, backend, dtype)
        return ops.where(ops.equal(change, 0.0), given, ops.maximum(change, 0.0))
    if is_function(value):
        value = backend.result_of(value, iterations)
    return backend.scalar(value, dtype)


def since_start(iterations: Array, start: Variable | None, backend: Backend) -> Array:
    """The count that schedules follow. `start` is the variable for `SCHEDULE_START`, if any."""
    if start is None:
        return iterations
    earlier = ops.cast(backend.scalar(start), ops.dtype(iterations))
    return ops.where(iterations >= earlier, iterations - earlier, iterations)


def scaled_rate(rate: Array, scale: Variable | None, backend: Backend) -> Array:
    """`scale` is the variable for `RATE_SCALE`, if any."""
    if scale is None:
        return rate
    return rate * current(Adjustable(1.0, scale), None, backend, ops.dtype(rate))


def decayed_rate(rate: Array, decay: float, iterations: Array) -> Array:
    """The rate under the option `decay`."""
    if not decay:
        return rate
    return rate / (1 + decay * ops.cast(iterations, ops.dtype(rate)))
