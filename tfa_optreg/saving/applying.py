"""Carries out a plan: assigns saved arrays to the present state, and resets the rest."""

from collections.abc import Container, Sequence

import numpy as np

from tfa_optreg import ops
from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.base import delay_of
from tfa_optreg.saving import inventory
from tfa_optreg.saving.inventory import ByKey
from tfa_optreg.saving.plan import LoadPlan, Match
from tfa_optreg.saving.saved import ArrayKey, SavedArray, SavedState
from tfa_optreg.state.listing import Purpose, StateVariable
from tfa_optreg.step.slots import OWN_COUNT
from tfa_optreg.step.storage import codec, packing
from tfa_optreg.step.varying import SCHEDULE_START
from tfa_optreg.steppers.base import Stepper


def apply(
    plan: LoadPlan, saved: SavedState, root: Stepper, set_by_user: Container[ArrayKey]
) -> None:
    """`set_by_user` has the counts and arguments that must stay as they are."""
    state = inventory.take(root)
    restore_matches(plan.matches, saved, root)

    restored = {match.present for match in plan.matches}
    fresh = [(key, listed) for key, listed in state.shared.items() if key not in plan.shared]
    for index, owned in enumerate(state.owned):
        if index not in restored:
            fresh += owned.items()
    _reset(root, fresh)

    for key in plan.shared:
        assign(root.runtime, state.shared[key].variable, saved.arrays[key])
    for key, listed in state.scalars.items():
        is_count = listed.purpose is Purpose.COUNT or listed.name == SCHEDULE_START
        is_wanted = plan.restores_step_count if is_count else plan.restores_arguments
        if is_wanted and key in saved.arrays and key not in set_by_user:
            assign(root.runtime, listed.variable, saved.arrays[key])


def restore_matches(matches: Sequence[Match], saved: SavedState, root: Stepper) -> None:
    """Gives each matched variable its slots."""
    owned = inventory.take(root).owned
    variables = root.state.variables()
    for match in matches:
        variable = variables[match.present]
        state = owned[match.present]
        arrays = _arrays_for(variable, state, saved, match.saved, root)
        for key, listed in state.items():
            if key in arrays:
                assign(root.runtime, listed.variable, arrays[key])
            elif key.name == OWN_COUNT:
                assign(root.runtime, listed.variable, _steps_from_the_start(saved, root, key.place))


def assign(runtime: Runtime, variable: Variable, saved: SavedArray) -> None:
    array = np.asarray(saved.read())
    dtype = ops.dtype(variable)
    if "int" in dtype and array.dtype.kind == "f":
        array = np.rint(array)  # Lists get averaged, and the mean of equal counts may fall short.
    runtime.assign(variable, array.astype(dtype))


def _reset(root: Stepper, state: Sequence[tuple[ArrayKey, StateVariable]]) -> None:
    for place, node in enumerate(root.tree()):
        own = [listed for key, listed in state if key.place == place]
        if own:
            node.reset(own)


def _arrays_for(
    variable: Variable, state: ByKey, saved: SavedState, owner: int, root: Stepper
) -> dict[ArrayKey, SavedArray]:
    """One saved variable's arrays, packed as the present one's are, and keyed without an owner."""
    arrays = {key.owned_by(None): array for key, array in saved.arrays_of(owner).items()}
    slots = [key for key, listed in state.items() if listed.purpose is Purpose.SLOT]
    places_to_repack = {key.place for key in slots if key not in arrays}
    for place, node in enumerate(root.tree()):
        if place in places_to_repack and isinstance(node, Stepper):
            stored = {key.name: array.read() for key, array in arrays.items() if key.place == place}
            unpacked = codec.unpack(packing.from_names(stored), stored)
            repacked = codec.pack(
                node.state.record_of(variable).layout.packings, unpacked, random_key=None
            )
            for name, array in repacked.items():
                arrays[ArrayKey(place, "slot", name)] = SavedArray.of(array)
    return arrays


def _steps_from_the_start(saved: SavedState, root: Stepper, place: int) -> SavedArray:
    """A variable's own count where none was saved, as in a v1 graph: it took part in every step."""
    # A wrapper has no count of its own. That of its inner optimizer is the next in the tree.
    counts = [key for key in saved.arrays_of(None) if key.family == "count" and key.place >= place]
    steps = int(saved.arrays[min(counts)].read()) if counts else 0
    node = list(root.tree())[place]
    delay = delay_of(node.settings.rule) if isinstance(node, Stepper) else 0
    return SavedArray.of(max(steps - delay, 0))
