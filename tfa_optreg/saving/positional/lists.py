"""Lists without a manifest, which are read by position once the variables are known.

That includes a list from `get_weights` whose manifest a program has zeroed or scaled.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tfa_optreg import ops
from tfa_optreg.parts.selectors import matches
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.base import Slot
from tfa_optreg.rules.muon import Muon
from tfa_optreg.saving import manifest
from tfa_optreg.saving.identity import describe_variables
from tfa_optreg.saving.manifest import FOREIGN, ArrayKey, SavedArray, SavedState, damaged
from tfa_optreg.step import packing
from tfa_optreg.step.arguments import STEERING
from tfa_optreg.step.node import Node
from tfa_optreg.step.options import option_slots
from tfa_optreg.step.param import Param, rule_for
from tfa_optreg.step.settings import RATE
from tfa_optreg.step.state import FINGERPRINT_SIZE, Purpose
from tfa_optreg.step.stepper import Stepper

_Shapes: TypeAlias = list[tuple[int, ...]]

# The owner of a slot whose variable only an inner optimizer has trained.
_NO_SAVED_VARIABLE = -1

# `create_optimizer` gave Keras 3's classes for these names, and their slots are ours.
_WITH_OUR_SLOTS = ("Adagrad", "RMSprop", "Ftrl")


class Position(NamedTuple):
    key: ArrayKey
    shape: tuple[int, ...]


class Owners:
    """In format 1 the saved variables are taken to be the present ones, in their order."""

    def __init__(self, root: Stepper) -> None:
        self._backend = root.backend
        self._indices = root.state.indices()

    def index_of(self, owner: Variable | None) -> int | None:
        if owner is None:
            return None
        return self._indices.get(self._backend.key(owner), _NO_SAVED_VARIABLE)


# Reading a list


def read(root: Stepper, arrays: Sequence[SavedArray]) -> SavedState:
    expected = _leading_scalars(root)
    pairs = zip(expected, arrays, strict=False)
    scalars = {position.key: array for position, array in pairs if array.shape == ()}
    kept = without_zero_rates(scalars)
    has_only_scalars = len(arrays) == len(scalars) == len(expected)
    has_zero_count = has_only_scalars and not arrays[0].read()
    has_no_fingerprints = len(arrays) > 2 and arrays[-2].shape == (0, FINGERPRINT_SIZE)
    if has_zero_count or has_no_fingerprints:  # It was saved before the first step.
        return SavedState(kept)
    read_rest = functools.partial(_read_by_position, root, arrays)
    return SavedState(kept, raw_arrays=arrays, read_rest=read_rest)


def _read_by_position(root: Stepper, arrays: Sequence[SavedArray]) -> SavedState:
    shapes = [array.shape for array in arrays]
    fingerprints_shape = (len(root.state.variables()), FINGERPRINT_SIZE)
    for listed in _in_any_format(_as_get_weights_lists(root)):
        if shapes[:-1] == [*_shapes(listed), fingerprints_shape] and len(shapes[-1]) == 1:
            _refuse_packed_arithmetic(listed, arrays)
            return _laid_out(root, listed, arrays)

    slots = []
    for place, node in enumerate(root.tree()):
        slots += _slots_by_name(root, place, node)
    as_saved_then = [[*scalars, *slots] for scalars in _possible_leading_scalars(root)]
    as_variables = _as_variables_lists(root)
    for candidate in [*as_saved_then, *_in_any_format(as_variables)]:
        if shapes == _shapes(candidate):
            return _laid_out(root, candidate, arrays)
    _refuse_near_miss(root.kind, shapes, _shapes(as_saved_then[0]), _shapes(as_variables))
    return FOREIGN


def _laid_out(root: Stepper, order: Sequence[Position], arrays: Sequence[SavedArray]) -> SavedState:
    by_key = {position.key: array for position, array in zip(order, arrays, strict=False)}
    return for_present_variables(root, by_key)


def for_present_variables(root: Stepper, arrays: Mapping[ArrayKey, SavedArray]) -> SavedState:
    """A state whose saved variables are the present ones."""
    variables = root.state.variables()
    return SavedState(
        without_zero_rates(arrays),
        variables=describe_variables(variables),
        links=lambda: dict(enumerate(variables)),
    )


def without_zero_rates(arrays: Mapping[ArrayKey, SavedArray]) -> dict[ArrayKey, SavedArray]:
    """A rate that was a callable or a variable was saved as 0. The config has its value."""
    kept = {}
    for key, array in arrays.items():
        is_rate = key.family == "argument" and key.name == RATE
        if not is_rate or array.read():
            kept[key] = array
    return kept


def _refuse_packed_arithmetic(order: Sequence[Position], arrays: Sequence[SavedArray]) -> None:
    """What destroyed the manifest has spoiled packed arrays too, unless it zeroed them."""
    for position, array in zip(order, arrays, strict=False):
        if packing.is_packed(position.key.name) and array.read().any():
            raise manifest.computed_with_packed_slots()


def _refuse_near_miss(
    kind: str, shapes: _Shapes, as_saved_then: _Shapes, as_variables: _Shapes
) -> None:
    """A list that all but fits is taken to be ours and damaged, and not another optimizer's."""
    for wanted in (as_saved_then, as_variables):
        wrong = [(has, right) for has, right in zip(shapes, wanted, strict=False) if has != right]
        if len(wrong) == 1 and len(shapes) == len(wanted):
            has, right = wrong[0]
            raise damaged(f"it has shape {has} where {right} belongs")
        lacks_last = len(shapes) == len(wanted) - 1
        ends_among_tallies = wanted is as_variables and len(shapes) > len(as_saved_then)
        if not wrong and len(shapes) > 2 and (lacks_last or ends_among_tallies):
            raise damaged(f"it has {len(shapes)} arrays, but this {kind} has {len(wanted)}")


# Which array stood at which position


def _in_any_format(order: list[Position]) -> list[list[Position]]:
    """As it is, and as before format 4, when nothing steered a schedule."""
    return [order, [position for position in order if position.key.name not in STEERING]]


def _leading_scalars(root: Stepper) -> list[Position]:
    """The counts and rates that a list of this tree starts with."""
    return [
        Position(ArrayKey.of(place, listed), ())
        for place, listed in root.tree_state()
        if listed.purpose in (Purpose.COUNT, Purpose.RATE)
    ]


def _possible_leading_scalars(root: Stepper) -> list[list[Position]]:
    """As they are here, then with all rates, then with none: a schedule's rate is not listed."""
    here = _leading_scalars(root)
    counts = [position for position in here if position.key.family == "count"]
    with_all_rates = []
    for count in counts:
        with_all_rates += [count, Position(ArrayKey(count.key.place, "argument", RATE), ())]
    return [here, with_all_rates, counts]


def _as_variables_lists(root: Stepper) -> list[Position]:
    owners = Owners(root)
    return [
        Position(
            ArrayKey.of(place, listed, owners.index_of(listed.owner)), ops.shape(listed.variable)
        )
        for place, listed in root.tree_state()
        if listed.purpose is not Purpose.HYPER
    ]


def _as_get_weights_lists(root: Stepper) -> list[Position]:
    return [Position(key, ops.shape(each.variable)) for key, each in manifest.listed_state(root)]


def _shapes(order: Sequence[Position]) -> _Shapes:
    return [position.shape for position in order]


def _slots_by_name(root: Stepper, place: int, node: Node) -> list[Position]:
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

    def positions(param: Param, slots: Sequence[Slot]) -> list[Position]:
        owner = owners.index_of(param.variable)
        shape = ops.shape(param.variable)
        return [Position(ArrayKey(place, "slot", s.name, owner), s.shape_for(shape)) for s in slots]

    of_rule, of_options = [], []
    for param in node.state.params():
        added = option_slots(param.options, ops.shape(param.variable))
        of_rule += positions(param, _rule_slots_then(node, param))
        of_options += positions(param, added)
    return of_rule, of_options


def _rule_slots_then(node: Stepper, param: Param) -> list[Slot]:
    shape = ops.shape(param.variable)
    rule = rule_for(node.settings.rule, param.path, shape)
    if isinstance(rule, Muon):
        # It took every variable of two or more axes for a matrix, and searched whole paths.
        is_embedding = rule.exclude_embeddings and "embedding" in param.path.lower()
        is_excluded = is_embedding or matches(rule.exclude_layers, param.path)
        rule = rule.knowing(uses_adam=len(shape) < 2 or is_excluded)
    return rule.slots()


# A stock optimizer's part of a `.keras` or `.weights.h5` file


def is_of_stock_optimizer(saved_name: str, own_name: str, stock_classes: Iterable[str]) -> bool:
    """Its state can have our shapes in another order, but the file has its automatic name."""
    if saved_name == own_name:
        return False
    unnumbered = re.sub(r"_\d+$", "", saved_name)
    is_automatic = unnumbered.islower() or unnumbered == "SGD"
    return is_automatic and unnumbered.replace("_", "").lower() in map(str.lower, stock_classes)


def as_ours(saved_name: str, stepper: Stepper, arrays: list[SavedArray]) -> list[SavedArray]:
    """A stock optimizer's arrays in our order, or none if they are not known to serve this one."""
    is_same_rule = re.sub(r"[_\d]", "", saved_name) == stepper.kind.lower()
    options = stepper.settings.options
    has_other_slots = options.use_ema or options.accumulates
    if stepper.kind not in _WITH_OUR_SLOTS or not is_same_rule or has_other_slots:
        return []
    if stepper.kind != "Ftrl":
        return arrays
    # Keras lists Ftrl's two slots variable by variable, after the count and perhaps the rate.
    scalars = 2 - len(arrays) % 2
    return arrays[:scalars] + arrays[scalars::2] + arrays[scalars + 1 :: 2]
