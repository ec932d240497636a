"""Finds what `Rule.for_variable` does to the arguments that may vary.

It runs once, when a variable is built, but a schedule or a callback changes those arguments at any
step. So we also call it with three probe values, and fit a line through its answers. The slope is 0
for a value that it sets, and its factor for one that it scales.
"""

import math
from collections.abc import Mapping

from tfa_optreg import fields
from tfa_optreg.protocols import Varying
from tfa_optreg.rules.base import Rule
from tfa_optreg.step.operand import OwnArgument

# Far apart, so that a floor or a cap shows between them, and all valid as a rate or a momentum.
_LOW = 2.0**-40
_MIDDLE = 2.0**-10
_HIGH = 1 - 2.0**-14


def find(rule: Rule, path: str, shape: tuple[int, ...]) -> tuple[OwnArgument, ...]:
    """The arguments that differ for this variable."""
    if type(rule).for_variable.__module__.startswith("tfa_optreg."):  # None of ours changes any.
        return ()
    values = {name: getattr(rule, name) for name in fields.varying(type(rule))}
    given = {name: value for name, value in values.items() if value is not None}

    def answer_to(arguments: Mapping[str, Varying]) -> Rule:
        shown = fields.unchecked_copy(rule, **arguments, variable_shape=shape)
        return shown.for_variable(path, shape)

    actual = answer_to(given)
    probed = {probe: answer_to(dict.fromkeys(given, probe)) for probe in (_LOW, _MIDDLE, _HIGH)}
    found = []
    for name, value in given.items():
        answers = {probe: getattr(answer, name) for probe, answer in probed.items()}
        if isinstance(value, float):
            answers[value] = getattr(actual, name)
        own = _explained(rule, name, getattr(actual, name), answers)
        is_unchanged = own.slope == 1 and own.offset == 0
        if not is_unchanged and own.offset is not None:
            found.append(own)
    return tuple(found)


def _explained(
    rule: Rule, name: str, actual: Varying, answers: Mapping[float, Varying]
) -> OwnArgument:
    """The line through the answers. Raises if there is none."""
    if not all(isinstance(answer, int | float) for answer in answers.values()):
        return OwnArgument(name, offset=actual)  # It has been given a schedule of its own, or None.
    slope = (answers[_HIGH] - answers[_LOW]) / (_HIGH - _LOW)
    offset = float(answers[_LOW] - slope * _LOW)
    if all(math.isclose(offset + slope * x, y, abs_tol=1e-15) for x, y in answers.items()):
        return OwnArgument(name, offset, slope)
    raise ValueError(
        f"{type(rule).__name__}.for_variable neither sets {name} nor scales it, so it could not "
        "follow the optimizer's. Pass the limit or the like to `knowing`, and use it in `update`."
    )
