"""Sorts a live tree's state by what a load does with it, and describes that as a `PresentState`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfa_optreg import ops
from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Variable
from tfa_optreg.saving import identity
from tfa_optreg.saving.identity import Description
from tfa_optreg.saving.present import PresentArray, PresentState, PresentVariable
from tfa_optreg.saving.saved import ArrayKey, SavedState
from tfa_optreg.state.fingerprint import fingerprint
from tfa_optreg.state.listing import Purpose, StateVariable
from tfa_optreg.steppers.base import Stepper

# The present variables that a file itself identifies, by their indices among the saved ones.
Links: TypeAlias = Mapping[int, Variable]

# State variables by their keys, which have no owners.
ByKey: TypeAlias = dict[ArrayKey, StateVariable]

_SCALAR_PURPOSES = (Purpose.COUNT, Purpose.RATE, Purpose.HYPER, Purpose.CHANGE)


class Inventory(NamedTuple):
    """All state of a tree.

    Attributes:
        scalars: The counts and the arguments.
        shared: The other state that is common to all variables.
        owned: The state of each of `Store.variables`, in their order.
    """

    scalars: ByKey
    shared: ByKey
    owned: list[ByKey]


def take(root: Stepper) -> Inventory:
    indices = root.state.indices()
    found = Inventory(scalars={}, shared={}, owned=[{} for _ in indices])
    for place, listed in root.tree_state():
        if listed.owner is None:
            part = found.scalars if listed.purpose in _SCALAR_PURPOSES else found.shared
        elif root.state.has(listed.owner):
            part = found.owned[indices[root.runtime.key(listed.owner)]]
        else:
            continue  # An inner optimizer has also trained variables outside this tree.
        part[ArrayKey.of(place, listed)] = listed
    return found


def kinds_of(root: Stepper) -> list[str]:
    return [node.kind for node in root.tree()]


def describe(variables: Sequence[Variable]) -> list[Description]:
    return identity.describe(list(map(path_of, variables)), list(map(ops.shape, variables)))


def needs_fingerprints(root: Stepper, saved: SavedState, links: Links) -> bool:
    """Taking them reads from every weight, so it is spared where they could decide nothing."""
    if saved.fingerprints is None or saved.is_foreign_to(kinds_of(root)):
        return False
    linked_with_state = [variable for variable in links.values() if root.state.has(variable)]
    return len(linked_with_state) < len(saved.variables)


def present_state(root: Stepper, links: Links, with_fingerprints: bool) -> PresentState:
    key = root.runtime.key
    inventory = take(root)
    with_state = root.state.variables()
    without_state = [each for each in root.known_variables() if not root.state.has(each)]
    looked_at = look_at([*with_state, *without_state], root.runtime, with_fingerprints)

    link_by_key = {key(variable): index for index, variable in links.items()}
    trained = {key(record.variable) for record in root.state.trained()}
    variables = [
        dataclasses.replace(
            looks,
            link=link_by_key.get(key(variable)),
            arrays=_as_present(state),
            is_trained=key(variable) in trained,
        )
        for variable, looks, state in zip(with_state, looked_at, inventory.owned, strict=False)
    ]
    return PresentState(
        kinds_of(root),
        variables,
        others=looked_at[len(with_state) :],
        shared=_as_present(inventory.shared),
        knows_model=root.surroundings.model() is not None,
    )


def look_at(
    variables: Sequence[Variable], runtime: Runtime, with_fingerprints: bool
) -> list[PresentVariable]:
    """What can be told of the variables from themselves."""
    found = []
    for variable, description in zip(variables, describe(variables), strict=True):
        values = _fingerprint(variable, runtime) if with_fingerprints else None
        found.append(PresentVariable(path_of(variable), description, fingerprint=values))
    return found


def _fingerprint(variable: Variable, runtime: Runtime) -> np.ndarray:
    as_float32 = runtime.numpy(fingerprint(runtime.readable(variable)))
    return as_float32.astype(ops.dtype(variable))


def _as_present(state: ByKey) -> list[PresentArray]:
    return [
        PresentArray(key, ops.shape(listed.variable), is_optional=listed.purpose is Purpose.TALLY)
        for key, listed in state.items()
    ]
