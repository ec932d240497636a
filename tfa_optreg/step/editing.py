"""Reading and changing a stepper's own arguments, as an optimizer's attributes do."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfa_optreg.checks import clean
from tfa_optreg.parts.selectors import ArgumentsBySelector
from tfa_optreg.protocols import Config, Op, Value
from tfa_optreg.rules import fields
from tfa_optreg.step import doubts, saved_selectors, schedules
from tfa_optreg.step.arguments import AssignableFloat, as_typed
from tfa_optreg.step.node import Node, is_stepper
from tfa_optreg.step.options import option_scalars
from tfa_optreg.step.param import param_for
from tfa_optreg.step.settings import RATE, Override, Settings
from tfa_optreg.text import fold

if TYPE_CHECKING:
    from tfa_optreg.step.stepper import Stepper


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
        number = _present_number(stepper)
        rate = stepper.given_rate() if number is None else number
        reference = schedules.reference_rate(stepper.backend, settings, rate)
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
    stepper.renew_params_of(stepper.state.variables())
    return None


def _change_after_first_step(stepper: Stepper, settings: Settings, name: str, given: Value) -> Op:
    value = settings.values()[name]
    if not stepper.arguments.can_adjust(name, value):
        raise AttributeError(
            f"{name} cannot be changed after the first step, because a traced step would not "
            "follow. Rates, decays and momentum coefficients can be set to a number. For "
            f"{name}={given!r}, make a new optimizer."
        )
    is_own_coefficient = name != RATE and name in fields.annotations(type(settings.rule))
    may_need_slots = is_own_coefficient and not _is_only_another_number(stepper, name, value)
    # A momentum that becomes 0 would need fewer slots, and simply keeps its own.
    if may_need_slots and given and _needs_other_state(stepper, settings):
        raise _other_state_error(name, given)
    return stepper.arguments.adjust(name, value)


def _present_number(stepper: Stepper) -> float | None:
    """The rate as it is now, or None if that is a schedule, a callable or the user's variable."""
    rate = stepper.given_rate()
    if isinstance(rate, float):
        return float(rate)
    if not stepper.arguments.is_held(RATE):
        return None
    value = stepper.backend.peek(rate)
    if value is None:  # It cannot be read in a graph.
        return float(stepper.settings.values()[RATE])
    return as_typed(value)


def present_overrides(stepper: Stepper) -> tuple[Override, ...]:
    """With each rate that is a number as it is now, in proportion to the optimizer's."""
    settings = stepper.settings
    follows = settings.reference_rate and settings.overrides_rate()
    number = _present_number(stepper) if follows else None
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
    if new.options.shard_state != old.options.shard_state:
        params = stepper.state.params()
        shards = new.options.shards(sum(param.state_bytes for param in params))
        can_shard_state = stepper.backend.can_shard_state
        return any(
            each.shards_state != (shards and can_shard_state(each.variable)) for each in params
        )
    new_selectors = [selector for found in new.selectors().values() for selector in found]
    for variable, path in zip(variables, stepper.paths(variables, new_selectors), strict=True):
        if not stepper.state.has_slots_for(param_for(variable, path, new)):
            return True
    return False


def _shared_state(stepper: Stepper, settings: Settings) -> set[object]:
    counters = option_scalars(settings.options, stepper.backend.in_v1_graph())
    return {*settings.rule.shared_slots(), *counters}


def _other_state_error(name: str, given: Value) -> AttributeError:
    message = f"{name}={given!r} needs other state than this optimizer was built with."
    cure = " Give it to a new optimizer."
    if name == "shard_state":
        cure = " Compile with it, and then load the saved state with model.load_weights."
    return AttributeError(message + cure)


# As a config


def config_of_arguments(stepper: Stepper) -> Config:
    """Their present values, with the list of paths that their selections refer to."""
    settings = stepper.settings
    lists_paths_anew = stepper.selectors() and not stepper.surroundings.saved_paths().paths
    known = stepper.known_variables() if lists_paths_anew else []
    values = {name: stepper.arguments.present(name) for name in settings.values()}
    if stepper.planner is not None and stepper.planner.has_chosen(_present_number(stepper)):
        defaults = fields.values(type(settings.rule)())
        values[RATE] = defaults[RATE]  # A choice is state, and no argument.
    if settings.undecayed:
        values[saved_selectors.UNDECAYED] = settings.undecayed
    if settings.overrides_rate() and settings.reference_rate != _present_number(stepper):
        values[saved_selectors.REFERENCE_RATE] = settings.reference_rate
    paths = stepper.paths(known) if known else []
    config = {name: saved_selectors.to_config(value, paths) for name, value in values.items()}
    return config | stepper.surroundings.paths_for_config(known).as_config()


def config_for_parameters(stepper: Stepper, parameters: frozenset[str]) -> Config:
    """The stepper's whole config, less the options that a class with these parameters lacks."""
    not_taken = stepper.settings.values().keys() - parameters
    return {name: value for name, value in stepper.config().items() if name not in not_taken}


# Handing the arguments of a wrapper or of groups to the optimizers that they concern


def set_sharding(root: Node, shard_state: Value) -> None:
    """Sets `shard_state` on each optimizer of the tree that has no other inside."""
    trainers = [node for node in root.tree() if not node.inners]
    for node in trainers:
        if shard_state and not is_stepper(node):
            raise TypeError(
                f"{node.kind} has no shard_state. Use a class from tfa_optreg.optimizers in its "
                "place."
            )
    for stepper in filter(is_stepper, trainers):
        change(stepper, "shard_state", shard_state)


def add_overrides(root: Stepper, given: Value) -> None:
    """Puts these before any that the optimizers have. It changes none if any cannot take them."""
    shares = [
        (stepper, (*share, *present_overrides(stepper)))
        for stepper, share in _shares(root, _cleaned(given))
        if share
    ]
    _set_all(shares)


def replace_overrides(wrapper: Stepper, given: Value) -> None:
    """As `add_overrides`, but the earlier ones are dropped."""
    if any(len(stepper.inners) > 1 for stepper in wrapper.steppers()):
        raise AttributeError("Each group has its own overrides. Set them on a group's optimizer.")
    _set_all(list(_shares(wrapper, _cleaned(given))))


def listed_overrides(stepper: Node) -> tuple[Override, ...]:
    """A wrapper's, and then those of the optimizer inside it. A group's own are not among them."""
    if not is_stepper(stepper):
        return ()
    is_wrapper = len(stepper.inners) == 1
    inner = listed_overrides(stepper.inners[0].node) if is_wrapper else ()
    return (*present_overrides(stepper), *inner)


def _cleaned(given: Value) -> list[Override]:
    pairs = clean("overrides", saved_selectors.from_config(given), ArgumentsBySelector)
    return [Override(*pair) for pair in pairs]


def _shares(node: Node, given: Sequence[Override]) -> Iterator[tuple[Stepper, Sequence[Override]]]:
    """A wrapper keeps its own rule's arguments, and every inner optimizer gets the rest."""
    if not is_stepper(node):
        if given:
            raise TypeError(
                f"{node.kind} cannot override {list(given[0].arguments)}. Use a class from "
                "tfa_optreg.optimizers in its place."
            )
        return
    if not node.inners:
        yield node, given
        return
    names = {name for override in given for name in override.arguments}
    rule_names = set(map(fold, fields.annotations(type(node.settings.rule))))
    kept = {name for name in names if fold(str(name)) in rule_names}
    yield node, _restricted(given, kept)
    for inner in node.inners:
        yield from _shares(inner.node, _restricted(given, names - kept))


def _restricted(given: Sequence[Override], names: set[str]) -> list[Override]:
    """The overrides that have any of these arguments, each without its others."""
    found = []
    for selector, arguments in given:
        wanted = {name: value for name, value in arguments.items() if name in names}
        if wanted:
            found.append(Override(selector, wanted))
    return found


def _set_all(shares: Sequence[tuple[Stepper, Sequence[Override]]]) -> None:
    for stepper, share in shares:
        stepper.settings.replaced(overrides=share)  # Only to check them.
    for stepper, share in shares:
        change(stepper, "overrides", share)
