"""`Engine`: one way of running a task."""

import abc
import dataclasses
import functools
from collections.abc import Sequence

from tfa_optreg.rules import traits
from tfa_optreg.step.backends.base import Backend
from tfa_optreg.step.formula import Formula, Numbers
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.tasks import Sums, Task
from tfa_optreg.transforms import naming


def is_shareable(formula: Formula) -> bool:
    """Whether code that was compiled for one optimizer may serve later ones.

    A user's maths may read a global, or call a function, that has been changed since.
    """
    classes = [type(applied.transform) for applied in formula.transforms]
    return traits.is_built_in(type(formula.rule)) and all(map(naming.is_built_in, classes))


@dataclasses.dataclass(frozen=True)
class Job:
    """A task with its numbers, for operands that share those and a working type.

    Attributes:
        numbers: Each is an array, or a number of Python or NumPy.
    """

    task: Task
    numbers: Numbers
    dtype: str
    backend: Backend

    @functools.cached_property
    def arrays(self) -> Numbers:
        """The numbers as arrays of the working type.

        They are made at the first use, which in a graph must not be inside a branch.
        """
        return self.backend.as_arrays(self.numbers, self.dtype)


class Engine(abc.ABC):
    """Every engine gives the results of the plain one, up to rounding.

    An engine that calls `perform` gets the maths, the packing and the own count from there. One
    that does not must add one to each operand's `OWN_COUNT` after an update. Either must leave the
    weight alone unless `operand.reads_weight`, and on JAX must assign through the backend, which
    knows whether the step is skipped.
    """

    @abc.abstractmethod
    def accepts(self, job: Job, operand: Operand) -> bool:
        """Whether this engine knows all that the job and the operand ask for, and suits them."""

    def gains_from_joining(self, job: Job, operand: Operand) -> bool:
        """Whether it takes this job, and computes a task's several results side by side."""
        return False

    @abc.abstractmethod
    def run(self, job: Job, operands: Sequence[Operand]) -> list[Sums]:
        """Performs the job for operands that it accepts, and stores what changed.

        Returns:
            Parts of the task's sums, which together cover each operand once.
        """
