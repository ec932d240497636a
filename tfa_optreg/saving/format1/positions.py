"""Which slot stood at which position."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfa_optreg import ops
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.base import Slot
from tfa_optreg.rules.muon import Muon
from tfa_optreg.saving import inventory
from tfa_optreg.saving.saved import ArrayKey, SavedArray, SavedState
from tfa_optreg.saving.sources import Source
from tfa_optreg.selectors import matches
from tfa_optreg.settings.settings import RATE
from tfa_optreg.settings.treatments import rule_for
from tfa_optreg.state.listing import Purpose
from tfa_optreg.state.record import Record
from tfa_optreg.step.slots import option_slots
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Node

# The owner of a slot whose variable only an inner optimizer has trained.
NO_SAVED_VARIABLE = -1


class Position(NamedTuple):
    key: ArrayKey
    shape: tuple[int, ...]


class Owners:
    """In format 1 the saved variables are taken to be the present ones, in their order."""

    def __init__(self, root: Stepper) -> None:
        self._runtime = root.runtime
        self._indices = root.state.indices()

    def index_of(self, owner: Variable | None) -> int | None:
        if owner is None:
            return None
        return self._indices.get(self._runtime.key(owner), NO_SAVED_VARIABLE)


def slots_by_name(root: Stepper, place: int, node: Node) -> list[Position]:
    """One optimizer's slots in a list: each name for all variables in turn, and then the shared."""
    if not isinstance(node, Stepper):
        return _present_slots(root, place, node)
    by_name: dict[str, list[Position]] = {}
    rule_slots, added_slots = _slots_then(root, place, node)
    for position in [*rule_slots, *added_slots]:
        by_name.setdefault(position.key.name, []).append(position)
    owned = [position for positions in by_name.values() for position in positions]
    return owned + _shared_slots(root, place, node)


def slots_by_age(root: Stepper, place: int, node: Node) -> list[Position]:
    """One optimizer's slots in a keras3 or keras2 checkpoint: in the order of their making."""
    if not isinstance(node, Stepper):
        return _present_slots(root, place, node)
    owners = Owners(root)
    made = enumerate(node.state.slots_by_age())
    age_of_owner = {owners.index_of(owner): age for age, (_, owner) in made}
    rule_slots, added_slots = _slots_then(root, place, node)
    positions = [*rule_slots, *added_slots, *_shared_slots(root, place, node)]
    return sorted(positions, key=lambda position: age_of_owner[position.key.owner_index])


def _present_slots(root: Stepper, place: int, node: Node) -> list[Position]:
    owners = Owners(root)
    slots = [listed for listed in node.state_variables() if listed.purpose is Purpose.SLOT]
    return [
        Position(ArrayKey.of(place, slot, owners.index_of(slot.owner)), ops.shape(slot.variable))
        for slot in slots
    ]


def _shared_slots(root: Stepper, place: int, node: Stepper) -> list[Position]:
    return [each for each in _present_slots(root, place, node) if each.key.owner_index is None]


def _slots_then(root: Stepper, place: int, node: Stepper) -> tuple[list[Position], list[Position]]:
    """The rule's slots and the options', variable by variable, as format 1 had them: unpacked."""
    owners = Owners(root)

    def positions(record: Record, slots: Sequence[Slot]) -> list[Position]:
        owner = owners.index_of(record.variable)
        shape = ops.shape(record.variable)
        return [Position(ArrayKey(place, "slot", s.name, owner), s.shape_for(shape)) for s in slots]

    of_rule, of_options = [], []
    for record in node.state.records():
        added = option_slots(record.treatment.options, ops.shape(record.variable))
        of_rule += positions(record, _rule_slots_then(node, record))
        of_options += positions(record, added)
    return of_rule, of_options


def _rule_slots_then(node: Stepper, record: Record) -> list[Slot]:
    shape = ops.shape(record.variable)
    rule = rule_for(node.settings.rule, record.path, shape)
    if isinstance(rule, Muon):
        # It took every variable of two or more axes for a matrix, and searched whole paths.
        is_embedding = rule.exclude_embeddings and "embedding" in record.path.lower()
        is_excluded = is_embedding or matches(rule.exclude_layers, record.path)
        rule = rule.knowing(uses_adam=len(shape) < 2 or is_excluded)
    return rule.slots()


def for_present_variables(
    root: Stepper, arrays: Mapping[ArrayKey, SavedArray], raw_arrays: Sequence[SavedArray] = ()
) -> Source:
    """A source whose saved variables are the present ones."""
    variables = root.state.variables()
    saved = SavedState(without_zero_rates(arrays), variables=inventory.describe(variables))
    return Source(saved, raw_arrays, links=dict(enumerate(variables)))


def without_zero_rates(arrays: Mapping[ArrayKey, SavedArray]) -> dict[ArrayKey, SavedArray]:
    """A rate that was a callable or a variable was saved as 0. The config has its value."""
    kept = {}
    for key, array in arrays.items():
        is_rate = key.family == "argument" and key.name == RATE
        if not is_rate or array.read():
            kept[key] = array
    return kept
