"""`SavedState`: what a file holds, whatever its route and format."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfa_optreg.ops import Array
from tfa_optreg.saving.identity import Description
from tfa_optreg.state.listing import Purpose, StateVariable

# Hosts differ in these purposes, so a key has a coarser word for them, which all agree on.
_FAMILIES = {Purpose.RATE: "argument", Purpose.HYPER: "argument", Purpose.TALLY: "slot"}


class ArrayKey(NamedTuple):
    """Names one array of a tree's state.

    Attributes:
        place: Which optimizer of the tree. See `Node.tree`.
        family: "count", "argument", "change", "slot" or "added".
        owner_index: That of the saved variable that it belongs to, or None if it is common to all.
    """

    place: int
    family: str
    name: str
    owner_index: int | None = None

    @classmethod
    def of(cls, place: int, listed: StateVariable, owner: int | None = None) -> "ArrayKey":
        return cls(place, _FAMILIES.get(listed.purpose, listed.purpose.value), listed.name, owner)

    def owned_by(self, owner: int | None) -> "ArrayKey":
        return self._replace(owner_index=owner)


# An optimizer's place in its tree, and the name of one of its arguments.
ArgumentKey: TypeAlias = tuple[int, str]


class SavedArray(NamedTuple):
    """An array that is read only when it is needed, so that a load holds one at a time."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: Array) -> "SavedArray":
        return cls(tuple(np.shape(array)), lambda: np.asarray(array))

    def in_memory(self) -> "SavedArray":
        """A copy that stays as it is now, whatever happens to the file or the list."""
        return SavedArray.of(np.array(self.read()))


@dataclasses.dataclass(frozen=True)
class SavedState:
    """The arrays, and whose they are.

    Attributes:
        kinds: That of each optimizer of the tree, or None if the format does not say. It is
            empty if only their not being ours is known.
        variables: Those that had state. Keys refer to them by their index here.
        fingerprints: One row for each of those, if the format has them.
        awaits_variables: Whether those that are not found are taken not to exist yet, rather than
            to have been frozen.
        signatures: Of its arguments, if the format has them. See `configuration.py`.
        has_former_defaults: See `Surroundings`. None if the format does not say.
    """

    arrays: Mapping[ArrayKey, SavedArray]
    kinds: Sequence[str] | None = None
    variables: Sequence[Description] = ()
    fingerprints: np.ndarray | None = None
    awaits_variables: bool = False
    signatures: Mapping[ArgumentKey, Sequence[str]] | None = None
    has_former_defaults: bool | None = None

    def arrays_of(self, owner: int | None) -> Mapping[ArrayKey, SavedArray]:
        return self._by_owner.get(owner, {})

    @functools.cached_property
    def _by_owner(self) -> dict[int | None, dict[ArrayKey, SavedArray]]:
        found: dict[int | None, dict[ArrayKey, SavedArray]] = {}
        for key, array in self.arrays.items():
            found.setdefault(key.owner_index, {})[key] = array
        return found

    def is_foreign_to(self, kinds: Sequence[str]) -> bool:
        """Whether it was saved by another optimizer than a tree of these kinds."""
        return self.kinds is not None and list(self.kinds) != list(kinds)


# For a file that is not ours, and that does not say whose it is.
FOREIGN = SavedState({}, kinds=[])


def check_numeric(array: Array) -> None:
    """For before a load assigns anything. It reads no values."""
    if np.dtype(array.dtype).kind in "OSUc":
        raise damaged(f"it has an array of {array.dtype}, where real numbers belong")


def damaged(problem: str) -> RuntimeError:
    """Not a ValueError, which Keras's `.h5` loaders swallow."""
    return RuntimeError(
        f"The optimizer's saved state is damaged or does not fit: {problem}. "
        "Nothing of it was loaded. "
        "To take the weights alone, load with compile=False, or load them before compiling."
    )
