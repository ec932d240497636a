"""Rearranges the list of state in one of Addons' `.h5` files into the order that we read.

That list has the count, then each wrapper's slots, and then those of the innermost optimizer.
"""

from collections.abc import Sequence

import numpy as np

from tfa_optreg.protocols import Optimizer
from tfa_optreg.saving.saved import SavedArray
from tfa_optreg.state.listing import Purpose
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Inner

Arrays = list[np.ndarray]

# These listed their slots variable by variable in Addons. Ours list them slot by slot.
_BY_VARIABLE_IN_ADDONS = ("Yogi", "COCOB")

# These list them variable by variable in Keras 3. Their legacy classes did so slot by slot.
_BY_VARIABLE_IN_KERAS3 = ("Adadelta", "Adagrad", "Adamax", "Ftrl")


class AddonsOrder:
    """See `formats.OtherOrder`."""

    def rearranged(self, root: Stepper, arrays: Sequence[SavedArray]) -> list[SavedArray]:
        count, *slots = (array.read() for array in arrays)
        leading = [listed for _, listed in root.tree_state() if _is_count_or_rate(listed.purpose)]
        rates = [root.runtime.numpy(listed.variable) for listed in leading[1:]]  # Addons had none.
        rearranged = [count, *rates, *(_rearranged_slots(root, slots) if slots else [])]
        return [SavedArray.of(array) for array in rearranged]


def _is_count_or_rate(purpose: Purpose) -> bool:
    return purpose in (Purpose.COUNT, Purpose.RATE)


def _rearranged_slots(root: Stepper, slots: Arrays) -> Arrays:
    chain = _wrapped_chain(root)
    wrappers = len(chain)  # Each has one slot for each variable.
    innermost = chain[-1].node if chain else root
    if isinstance(innermost, Stepper):
        return _for_our_rule(innermost, slots, wrappers)
    if not root.host.is_new_style:
        return slots  # The same legacy class has saved them.
    return _for_keras3_stock(chain[-1].optimizer, slots, wrappers)


def _wrapped_chain(root: Stepper) -> list[Inner]:
    """The optimizer inside the root, the one inside that, and so on."""
    chain: list[Inner] = []
    inners = root.inners
    while len(inners) == 1:
        chain.append(inners[0])
        inners = inners[0].node.inners
    return chain


def _for_our_rule(stepper: Stepper, slots: Arrays, wrappers: int) -> Arrays:
    if stepper.kind == "NovoGrad" and _has_amsgrad_slots(slots, wrappers):
        _rebuild_with_amsgrad(stepper)
    declared = stepper.settings.rule.slots()
    variables = len(slots) // (wrappers + len(declared))
    outer, inner = slots[: variables * wrappers], slots[variables * wrappers :]
    if stepper.kind in _BY_VARIABLE_IN_ADDONS:
        inner = _transposed(inner, row_length=len(declared))
    slot_of_each = [slot for slot in declared for _ in range(variables)]
    # Addons stores some scalars as a whole variable that is filled with the number.
    pairs = zip(inner, slot_of_each, strict=False)
    return outer + [np.max(array) if slot.shape == () else array for array, slot in pairs]


def _for_keras3_stock(optimizer: Optimizer, slots: Arrays, wrappers: int) -> Arrays:
    class_name = type(optimizer).__name__
    if class_name not in _BY_VARIABLE_IN_KERAS3:
        return slots
    slots_of_each = 1 if class_name == "Adagrad" else 2
    variables = len(slots) // (wrappers + slots_of_each)
    outer, inner = slots[: variables * wrappers], slots[variables * wrappers :]
    return outer + _transposed(inner, row_length=variables)


def _transposed(arrays: Arrays, row_length: int) -> Arrays:
    """A table that is listed row by row, column by column."""
    return [array for column in range(row_length) for array in arrays[column::row_length]]


def _has_amsgrad_slots(slots: Arrays, wrappers: int) -> bool:
    """Addons leaves NovoGrad's `amsgrad` out of the config.

    Without it, the list ends with v, which is all scalars. With it, whole arrays follow.
    """
    variables_if_so = len(slots) // (wrappers + 3)
    return any(np.ndim(array) for array in slots[-variables_if_so:])


def _rebuild_with_amsgrad(novograd: Stepper) -> None:
    variables = novograd.state.variables()
    novograd.state.forget_variables()
    novograd.set("amsgrad", True)
    novograd.build(variables)
