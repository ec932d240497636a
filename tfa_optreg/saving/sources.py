"""`Source`: saved state on its way to an optimizer. Each route and format gives one."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tfa_optreg.protocols import Variable
from tfa_optreg.saving.inventory import Links
from tfa_optreg.saving.saved import SavedArray, SavedState
from tfa_optreg.steppers.base import Stepper


class Source:
    """What can be read so far, and how to learn the rest once the optimizer has variables.

    Attributes:
        saved: All of the state, or only the counts and arguments if it is not complete.
        raw_arrays: The list that it was read from, if it was one.
        is_checkpoint: Whether its links are certain, whatever the variables' values are.
        is_complete: False for a format that says too little to be read without the variables.
    """

    is_checkpoint = False
    is_complete = True

    def __init__(
        self, saved: SavedState, raw_arrays: Sequence[SavedArray] = (), links: Links | None = None
    ) -> None:
        self.saved = saved
        self.raw_arrays = raw_arrays
        self._links = links or {}

    def links(self, root: Stepper) -> Links:
        """The variables that the route itself identifies, of those that exist by now."""
        return self._links

    def completed(self, root: Stepper) -> "Source":
        """A complete source, for the optimizer's present variables. Raises if it is damaged."""
        return self


class Checkpoint(Protocol):
    """A `tf.train.Checkpoint` that is being restored."""

    def variable(self, number: int) -> Variable | None:
        """The one that was restored from the object with this number, or None if none is yet."""


class CheckpointSource(Source):
    """A checkpoint links its state to variables, of which some may be made only later.

    Args:
        numbers: The number in the checkpoint of each saved variable that it holds, by its index.
    """

    is_checkpoint = True

    def __init__(
        self, saved: SavedState, checkpoint: Checkpoint, numbers: Mapping[int, int]
    ) -> None:
        super().__init__(saved)
        self._checkpoint = checkpoint
        self._numbers = numbers

    def links(self, root: Stepper) -> Links:
        found = {index: self._checkpoint.variable(n) for index, n in self._numbers.items()}
        return {index: variable for index, variable in found.items() if variable is not None}


class CopySource(Source):
    """The state of an optimizer that `copy.deepcopy` has copied.

    Args:
        originals: The variables that it was for.
        memo: That of `deepcopy`. It will have their copies, if the same call copies them too.
    """

    def __init__(
        self, source: Source, originals: Sequence[Variable], memo: Mapping[int, Variable]
    ) -> None:
        super().__init__(source.saved, source.raw_arrays)
        self._originals = originals
        self._memo = memo

    def links(self, root: Stepper) -> Links:
        variables = [self._memo.get(id(original), original) for original in self._originals]
        trains_others = not root.state.is_empty() and not any(map(root.state.has, variables))
        return {} if trains_others else dict(enumerate(variables))
