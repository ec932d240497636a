"""Hands the overrides that a wrapper or groups are given to the optimizers that they concern."""

from collections.abc import Iterator, Sequence

from tfa_optreg import fields
from tfa_optreg.checks import clean
from tfa_optreg.protocols import Value
from tfa_optreg.selectors import ArgumentsBySelector
from tfa_optreg.settings import saved_selectors
from tfa_optreg.settings.overrides import Override
from tfa_optreg.spelling import fold
from tfa_optreg.steppers import editing
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Node


def add(root: Stepper, given: Value) -> None:
    """Puts these before any that the optimizers have. It changes none if any cannot take them."""
    shares = [
        (stepper, (*share, *editing.present_overrides(stepper)))
        for stepper, share in _shares(root, _cleaned(given))
        if share
    ]
    _set_all(shares)


def replace(wrapper: Stepper, given: Value) -> None:
    """As `add`, but the earlier ones are dropped."""
    if any(len(stepper.inners) > 1 for stepper in wrapper.steppers()):
        raise AttributeError("Each group has its own overrides. Set them on a group's optimizer.")
    _set_all(list(_shares(wrapper, _cleaned(given))))


def listed(stepper: Node) -> tuple[Override, ...]:
    """A wrapper's, and then those of the optimizer inside it. A group's own are not among them."""
    if not isinstance(stepper, Stepper):
        return ()
    is_wrapper = len(stepper.inners) == 1
    inner = listed(stepper.inners[0].node) if is_wrapper else ()
    return (*editing.present_overrides(stepper), *inner)


def _cleaned(given: Value) -> list[Override]:
    pairs = clean("overrides", saved_selectors.from_config(given), ArgumentsBySelector)
    return [Override(*pair) for pair in pairs]


def _shares(node: Node, given: Sequence[Override]) -> Iterator[tuple[Stepper, Sequence[Override]]]:
    """A wrapper keeps its own rule's arguments, and every inner optimizer gets the rest."""
    if not isinstance(node, Stepper):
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
        editing.change(stepper, "overrides", share)
