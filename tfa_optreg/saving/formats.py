"""Tells which format a list of arrays is in, and reads it as a source."""

from collections.abc import Sequence
from typing import Protocol

from tfa_optreg.saving import manifest
from tfa_optreg.saving.format1 import lists as format1_lists
from tfa_optreg.saving.saved import SavedArray
from tfa_optreg.saving.sources import Source
from tfa_optreg.steppers.base import Stepper


class OtherOrder(Protocol):
    """The order in which another package lists an optimizer's state."""

    def rearranged(self, root: Stepper, arrays: Sequence[SavedArray]) -> Sequence[SavedArray]:
        """The arrays in the order that we read by position."""


def read_list(
    root: Stepper, arrays: Sequence[SavedArray], other_order: OtherOrder | None = None
) -> Source:
    """`other_order` is given where the optimizer's config came from another package."""
    if manifest.ends_list(arrays):
        return Source(manifest.read(arrays), raw_arrays=arrays)
    if other_order is not None and not root.has_stepped:
        arrays = other_order.rearranged(root, arrays)
    return format1_lists.read(root, arrays)
