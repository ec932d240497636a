"""Finds what `Rule.for_variable` does to the arguments that may vary.

It runs when a variable is built, but a schedule or a callback changes those arguments at any step. So it is shown
other values too, which tell a value that it sets from one that it scales.
"""

import math
import warnings
from typing import Any

from tfa_optreg.rules.arguments import varying
from tfa_optreg.rules.base import Rule
from tfa_optreg.step.tasks import PerVariable

# Far apart, so that a floor or a cap shows between them, and all valid as a rate or as a momentum.
_LOW, _MIDDLE, _HIGH = 2.0**-40, 2.0**-10, 1 - 2.0**-14


def find(rule: Rule, path: str, shape: tuple[int, ...]) -> tuple[PerVariable, ...]:
    """The arguments that differ for this variable."""
    if type(rule).for_variable.__module__.startswith("tfa_optreg."):  # None of ours changes them.
        return ()
    given = {
        name: getattr(rule, name) for name in varying(type(rule)) if getattr(rule, name) is not None
    }

    def answer_to(values: dict[str, Any]) -> Rule:
        return rule._with(**values, variable_shape=shape).for_variable(path, shape)

    actual = answer_to(given)
    probed = {probe: answer_to(dict.fromkeys(given, probe)) for probe in (_LOW, _MIDDLE, _HIGH)}
    found = []
    for name, value in given.items():
        own = getattr(actual, name)
        points = {probe: getattr(answer, name) for probe, answer in probed.items()}
        if isinstance(value, float):
            points[value] = own
        if not all(
            isinstance(answer, int | float) for answer in points.values()
        ):  # A schedule of its own, or None.
            found.append(PerVariable(name, own, 0.0))
        elif (line := _line_through(name, points)) is None:
            warnings.warn(
                f"{type(rule).__name__}.for_variable neither sets {name} nor scales it, so it stays at {own} "
                "when the optimizer's changes. Pass a fact to `knowing`, and use that in `update`.",
                stacklevel=2,
            )
            found.append(PerVariable(name, own, 0.0))
        elif (line.offset, line.slope) != (0, 1):
            found.append(line)
    return tuple(argument for argument in found if argument.offset is not None)


def _line_through(name: str, points: dict[float, float]) -> PerVariable | None:
    """None if the points are not on one line."""
    slope = (points[_HIGH] - points[_LOW]) / (_HIGH - _LOW)
    offset = float(points[_LOW] - slope * _LOW)
    is_straight = all(math.isclose(offset + slope * x, y, abs_tol=1e-15) for x, y in points.items())
    return PerVariable(name, offset, slope) if is_straight else None
