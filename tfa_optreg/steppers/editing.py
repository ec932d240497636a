"""Reading and changing a stepper's own arguments, as an optimizer's attributes do."""

import dataclasses
import numbers

import numpy as np

from tfa_optreg import fields
from tfa_optreg.protocols import Op, Value
from tfa_optreg.settings import doubts
from tfa_optreg.settings.live import AssignableFloat, as_typed
from tfa_optreg.settings.overrides import Override
from tfa_optreg.settings.settings import RATE, Settings
from tfa_optreg.settings.treatments import treatment_of
from tfa_optreg.step.slots import option_counters
from tfa_optreg.steppers import schedules
from tfa_optreg.steppers.base import Stepper


def read(stepper: Stepper, name: str) -> Value:
    """An argument that may vary reads as something that can be assigned to."""

    def assign(value: Value) -> Op:
        if isinstance(value, numbers.Real | np.ndarray):
            return stepper.set(name, value)
        return stepper.arguments.adjust(name, value)  # A tensor, which cannot be checked.

    if name == "overrides":
        return present_overrides(stepper)
    arguments = stepper.arguments
    if arguments.is_held(name):
        arguments.make_variables()
    value = arguments.present(name)
    if isinstance(value, float) and name in stepper.settings.varying():
        return AssignableFloat.of(value, assign)
    return value


def change(stepper: Stepper, name: str, given: Value) -> Op:
    """Raises, and changes nothing, if the value is bad or comes too late."""
    settings = stepper.settings.replaced(**{name: given})
    present = stepper.arguments.present(name)
    if name == "overrides":  # Their rates are meant for the optimizer's present one.
        number = present_number(stepper)
        rate = stepper.given_rate() if number is None else number
        reference = schedules.reference_rate(stepper.runtime, settings, rate)
        settings = dataclasses.replace(settings, reference_rate=reference)
        present = present_overrides(stepper)
    value = settings.values()[name]
    if _is_same(present, value):
        return None
    doubts.warn_about(settings, name, stepper.host.saves_configs)
    if stepper.has_stepped:
        return _change_after_first_step(stepper, settings, name, given)
    if _is_only_another_number(stepper, name, value):
        stepper.arguments.reconfigure(settings, name)
        return None
    if _needs_other_state(stepper, settings):
        raise _other_state_error(name, given)
    stepper.arguments.reconfigure(settings, name)
    renew_treatments(stepper)
    return None


def _change_after_first_step(stepper: Stepper, settings: Settings, name: str, given: Value) -> Op:
    value = settings.values()[name]
    if not stepper.arguments.can_adjust(name, value):
        raise AttributeError(
            f"{name} cannot be changed after the first step to {given!r}, because a traced step "
            "would not follow. Rates, decays and momentum coefficients can be set to a number. "
            "For the rest, make a new optimizer."
        )
    is_own_coefficient = name != RATE and name in fields.annotations(type(settings.rule))
    may_need_slots = is_own_coefficient and not _is_only_another_number(stepper, name, value)
    # A momentum that becomes 0 would need fewer slots, and simply keeps its own.
    if may_need_slots and given and _needs_other_state(stepper, settings):
        raise _other_state_error(name, given)
    return stepper.arguments.adjust(name, value)


def renew_treatments(stepper: Stepper) -> None:
    """Works out again what the settings mean for each variable."""
    variables = stepper.state.variables()
    for variable, path in zip(variables, stepper.paths(variables), strict=True):
        stepper.state.set_treatment(variable, treatment_of(variable, path, stepper.settings))


def present_number(stepper: Stepper) -> float | None:
    """The rate as it is now, or None if that is a schedule, a callable or the user's variable."""
    rate = stepper.given_rate()
    if isinstance(rate, float):
        return float(rate)
    if not stepper.arguments.is_held(RATE):
        return None
    value = stepper.runtime.peek(rate)
    if value is None:  # It cannot be read in a graph.
        return float(stepper.settings.values()[RATE])
    return as_typed(value)


def present_overrides(stepper: Stepper) -> tuple[Override, ...]:
    """With each rate that is a number as it is now, in proportion to the optimizer's."""
    settings = stepper.settings
    follows = settings.reference_rate and settings.overrides_rate()
    number = present_number(stepper) if follows else None
    if number is None:
        return tuple(settings.options.overrides)
    proportion = number / settings.reference_rate
    found = []
    for selector, arguments in settings.options.overrides:
        if isinstance(arguments.get(RATE), float):
            arguments = arguments | {RATE: proportion * arguments[RATE]}
        found.append(Override(selector, arguments))
    return tuple(found)


def _is_same(old: Value, new: Value) -> bool:
    is_comparable = isinstance(new, float | int | str | tuple) and type(new) is type(old)
    return new is old or (is_comparable and new == old)


def _is_only_another_number(stepper: Stepper, name: str, new: Value) -> bool:
    """Whether the new value is sure to need the same slots and code as the given one.

    A callback may set a rate at every batch, which must not cost a look at each variable.
    """
    old = stepper.settings.values()[name]
    if name not in stepper.settings.varying():
        return False
    if not isinstance(old, float) or not isinstance(new, float):
        return False
    return name == RATE or (old == 0) == (new == 0)  # A coefficient of 0 may spare a slot.


def _needs_other_state(stepper: Stepper, new: Settings) -> bool:
    old = stepper.settings
    variables = stepper.state.variables()
    if not variables:
        return False
    if _shared_state(stepper, new) != _shared_state(stepper, old):
        return True
    new_selectors = [selector for found in new.selectors().values() for selector in found]
    for variable, path in zip(variables, stepper.paths(variables, new_selectors), strict=True):
        if not stepper.state.has_slots_for(variable, treatment_of(variable, path, new)):
            return True
    return False


def _shared_state(stepper: Stepper, settings: Settings) -> set[object]:
    counters = option_counters(settings.options, stepper.runtime.in_v1_graph())
    return {*settings.rule.shared_slots(), *counters}


def _other_state_error(name: str, given: Value) -> AttributeError:
    return AttributeError(f"{name}={given!r} needs other state than this optimizer was built with.")
