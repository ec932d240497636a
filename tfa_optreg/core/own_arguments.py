"""Finds what `Rule.for_variable` does to the arguments that may vary.

It runs when a variable is built, but a schedule or a callback changes those arguments at any step. So it is shown
two other values, which tell a value that it sets from one that it scales.
"""

import math
import warnings
from typing import Any

from tfa_optreg.rules.arguments import varying
from tfa_optreg.rules.base import Rule
from tfa_optreg.step.tasks import Own


def find(rule: Rule, path: str, shape: tuple[int, ...]) -> tuple[Own, ...]:
    """The arguments that differ for this variable."""
    if type(rule).for_variable.__module__.startswith("tfa_optreg."):  # None of ours changes them.
        return ()
    given = {name: getattr(rule, name) for name in varying(type(rule)) if getattr(rule, name) is not None}
    high = {name: value / 2 if isinstance(value, float) and value else 0.5 for name, value in given.items()}
    low = {name: value / 2 for name, value in high.items()}
    actual, at_high, at_low = (
        rule._with(**values, variable_shape=shape).for_variable(path, shape) for values in (given, high, low)
    )
    found = []
    for name, value in given.items():
        own = getattr(actual, name)
        line = _line(name, (high[name], getattr(at_high, name)), (low[name], getattr(at_low, name)))
        if line is None:  # A schedule or a variable of its own.
            found.append(Own(name, own, 0.0))
        elif not _passes_through(line, value, own):
            warnings.warn(
                f"{type(rule).__name__}.for_variable neither sets {name} nor scales it, so it stays at {own} "
                "when the optimizer's changes. Pass a fact to `knowing`, and use that in `update`.",
                stacklevel=2,
            )
            found.append(Own(name, own, 0.0))
        elif (line.offset, line.slope) != (0, 1):
            found.append(line)
    return tuple(own for own in found if own.offset is not None)


def _line(name: str, first: tuple[float, Any], second: tuple[float, Any]) -> Own | None:
    (x_1, y_1), (x_2, y_2) = first, second
    if not isinstance(y_1, int | float) or not isinstance(y_2, int | float):
        return None
    slope = (y_1 - y_2) / (x_1 - x_2)
    return Own(name, float(y_1 - slope * x_1), slope)


def _passes_through(line: Own, given: Any, own: Any) -> bool:
    if not isinstance(given, float):  # Of a schedule, nothing more can be checked.
        return True
    return isinstance(own, int | float) and math.isclose(line.offset + line.slope * given, own, abs_tol=1e-15)
