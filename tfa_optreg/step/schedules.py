"""A rate's schedule as a whole: its peak, whether it has ended, and scaling or restarting it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tfa_optreg.protocols import Op, Varying, is_step_function
from tfa_optreg.step import arguments
from tfa_optreg.step.arguments import RATE_SCALE, SCHEDULE_START, as_typed
from tfa_optreg.step.node import Node, is_stepper
from tfa_optreg.step.settings import RATE, Settings

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend
    from tfa_optreg.step.stepper import Stepper

# A schedule is any function, so it is known only by its values at some steps.
_PROBES = (np.unique(np.geomspace(1, 1e6, 60).astype(int)) - 1).tolist()

# These have a planned length, and may end on a low rate that is not 0.
_PLANNED_SCHEDULES = ("WarmupStableDecay", "OneCycle")
_LOW_SHARE = 0.02

# Two rates that differ by no more than this share are equal but for rounding.
_ROUNDING = 1e-6


def peak(backend: Backend, rate: Varying, from_step: int = 0) -> float:
    """The highest value of a number, a variable, a callable or a schedule."""
    if not is_step_function(rate):
        return _value_at(backend, rate, from_step)
    values = dict(_values_at(backend, rate, [from_step + ahead for ahead in _PROBES]))
    while True:  # The top of a warm-up lies between two probes, so the gaps around it are halved.
        steps = sorted(values)
        index = int(np.nanargmax([values[step] for step in steps]))
        best = steps[index]
        halfway = {(best + neighbour) // 2 for neighbour in steps[max(index - 1, 0) : index + 2]}
        if halfway <= values.keys():
            return as_typed(values[best])
        values |= {step: _value_at(backend, rate, step) for step in halfway - values.keys()}


def reference_rate(backend: Backend, settings: Settings, rate: Varying) -> float:
    """The optimizer's rate at which its overridden rates are as given, if it now has this one."""
    if isinstance(rate, float):
        return float(rate)
    if not settings.overrides_rate(by_number=True):
        return 0.0
    highest = math.nan if backend.in_v1_graph() else peak(backend, rate)
    if not math.isfinite(highest):
        raise ValueError(
            "A learning_rate in overrides follows the optimizer's from its peak, which cannot be "
            "found in a v1 graph or for a rate that rises for ever. Give lr_multiplier there."
        )
    return highest


def has_schedule(node: Node) -> bool:
    if is_stepper(node):
        return node.settings.has_schedule()
    return is_step_function(node.given_rate())


def position(node: Node) -> int:
    """How many steps of its schedule an optimizer has taken.

    This is `arguments.since_start` in Python, which also works while JAX traces.
    """
    steering = node.arguments.steering() if is_stepper(node) else {}
    count = int(node.backend.numpy(node.iterations))
    start = int(node.backend.numpy(steering.get(SCHEDULE_START, 0)))
    return count - start if count >= start else count


def has_ended(node: Node, steps: int) -> bool:
    """Whether the rate stays too low to learn with for good, after this many scheduled steps."""
    rate = node.given_rate()
    total_steps = node.rate_schedule_arguments().get("total_steps")
    if total_steps and is_stepper(node) and steps >= total_steps:
        return not node.settings.values().get("min_lr")
    if not is_step_function(rate):
        return False
    later = _values_at(node.backend, rate, [steps + ahead for ahead in _PROBES])
    _, final = next(later, (0, math.nan))
    if any(value != final for _, value in later):
        return False
    is_planned = type(rate).__name__ in _PLANNED_SCHEDULES
    return final < (_LOW_SHARE if is_planned else _ROUNDING) * peak(node.backend, rate)


def restart(stepper: Stepper, at_step: int = 0) -> None:
    """Takes every schedule back to this step, unscaled. The count and the slots go on."""
    count = int(stepper.backend.numpy(stepper.iterations))
    stepper.arguments.steer(SCHEDULE_START, count - at_step)
    stepper.arguments.steer(RATE_SCALE, 0.0)


def scale_to(stepper: Stepper, wanted: float) -> Op:
    """Scales the schedule so that the coming step has this rate. Raises where that is unsafe."""
    backend, schedule = stepper.backend, stepper.given_rate()
    present = float(backend.numpy(stepper.next_rate()))
    if math.isclose(wanted, present, rel_tol=_ROUNDING):
        return None
    steps = position(stepper)
    scheduled = _value_at(backend, schedule, steps)
    scale = wanted / scheduled if scheduled else math.inf
    if not _stays_in_range(backend, schedule, steps, scale, wanted):
        raise ValueError(
            f"A callback has set {stepper.kind}'s rate to {wanted:g}, where its schedule gives "
            f"{scheduled:g}. Scaled so, the schedule would later rise above that. Leave out the "
            f"callback, or give the optimizer or the recipe a number as its {RATE}."
        )
    return stepper.arguments.steer(RATE_SCALE, scale or arguments.CHANGED_TO_ZERO)


def _stays_in_range(
    backend: Backend, schedule: Varying, steps: int, scale: float, wanted: float
) -> bool:
    """Scaling a warm-up scales its peak too, perhaps far above the rate that was asked for.

    Before its first step, that is likely a callback which gives rates of its own, and no factor.
    """
    if steps and scale <= 1:
        return True
    highest_to_come = scale * peak(backend, schedule, steps)
    highest_allowed = max(wanted, peak(backend, schedule)) if steps else wanted
    return highest_to_come <= (1 + _ROUNDING) * highest_allowed


def _values_at(
    backend: Backend, schedule: Varying, steps: Iterable[int]
) -> Iterator[tuple[int, float]]:
    for step in steps:
        try:
            yield step, _value_at(backend, schedule, step)
        except Exception:
            if not step:
                raise
            return  # A schedule that looks its values up in a list ends with the planned run.


def _value_at(backend: Backend, rate: Varying, step: int) -> float:
    with backend.creating():
        value = arguments.current(rate, backend.read(step, "int32"), backend, "float32")
        return float(backend.numpy(value))
