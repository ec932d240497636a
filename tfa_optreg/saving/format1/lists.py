"""Lists without a manifest, which are read by position once the variables are known.

That includes a list from `get_weights` whose manifest a program has zeroed or scaled.
"""

from collections.abc import Sequence
from typing import TypeAlias

from tfa_optreg import ops
from tfa_optreg.saving import manifest, weight_lists
from tfa_optreg.saving.format1 import positions
from tfa_optreg.saving.format1.positions import Position
from tfa_optreg.saving.saved import FOREIGN, ArrayKey, SavedArray, SavedState, damaged
from tfa_optreg.saving.sources import Source
from tfa_optreg.settings.settings import RATE
from tfa_optreg.state.fingerprint import FINGERPRINT_SIZE
from tfa_optreg.state.listing import Purpose
from tfa_optreg.step.storage import packing
from tfa_optreg.step.varying import STEERING
from tfa_optreg.steppers.base import Stepper

Shapes: TypeAlias = list[tuple[int, ...]]


def read(root: Stepper, arrays: Sequence[SavedArray]) -> Source:
    expected = _leading_scalars(root)
    pairs = zip(expected, arrays, strict=False)
    scalars = {position.key: array for position, array in pairs if array.shape == ()}
    saved = SavedState(positions.without_zero_rates(scalars))
    has_only_scalars = len(arrays) == len(scalars) == len(expected)
    has_zero_count = has_only_scalars and not arrays[0].read()
    has_no_fingerprints = len(arrays) > 2 and arrays[-2].shape == (0, FINGERPRINT_SIZE)
    if has_zero_count or has_no_fingerprints:  # It was saved before the first step.
        return Source(saved)
    return _ByPosition(saved, raw_arrays=arrays)


class _ByPosition(Source):
    is_complete = False

    def completed(self, root: Stepper) -> Source:
        shapes = [array.shape for array in self.raw_arrays]
        fingerprints_shape = (len(root.state.variables()), FINGERPRINT_SIZE)
        for listed in _in_any_format(_as_get_weights_lists(root)):
            if shapes[:-1] == [*_shapes(listed), fingerprints_shape] and len(shapes[-1]) == 1:
                self._refuse_packed_arithmetic(listed)
                return self._laid_out(root, listed)

        slots = []
        for place, node in enumerate(root.tree()):
            slots += positions.slots_by_name(root, place, node)
        as_saved_then = [[*scalars, *slots] for scalars in _possible_leading_scalars(root)]
        as_variables = _as_variables_lists(root)
        for candidate in [*as_saved_then, *_in_any_format(as_variables)]:
            if shapes == _shapes(candidate):
                return self._laid_out(root, candidate)
        _refuse_near_miss(root.kind, shapes, _shapes(as_saved_then[0]), _shapes(as_variables))
        return Source(FOREIGN)

    def _laid_out(self, root: Stepper, order: Sequence[Position]) -> Source:
        arrays = {each.key: array for each, array in zip(order, self.raw_arrays, strict=False)}
        return positions.for_present_variables(root, arrays, self.raw_arrays)

    def _refuse_packed_arithmetic(self, order: Sequence[Position]) -> None:
        """What destroyed the manifest has spoiled packed arrays too, unless it zeroed them."""
        for position, array in zip(order, self.raw_arrays, strict=False):
            if packing.is_packed(position.key.name) and array.read().any():
                raise weight_lists.computed_with_packed_slots()


def _in_any_format(order: list[Position]) -> list[list[Position]]:
    """As it is, and as before format 4, when nothing steered a schedule."""
    return [order, [position for position in order if position.key.name not in STEERING]]


def _refuse_near_miss(
    kind: str, shapes: Shapes, as_saved_then: Shapes, as_variables: Shapes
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
    owners = positions.Owners(root)
    return [
        Position(
            ArrayKey.of(place, listed, owners.index_of(listed.owner)), ops.shape(listed.variable)
        )
        for place, listed in root.tree_state()
        if listed.purpose is not Purpose.HYPER
    ]


def _as_get_weights_lists(root: Stepper) -> list[Position]:
    return [Position(key, ops.shape(each.variable)) for key, each in manifest.listed_state(root)]


def _shapes(order: Sequence[Position]) -> Shapes:
    return [position.shape for position in order]
