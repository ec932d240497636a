"""All that a step may branch on, for a backend that fetches it ahead."""

from typing import NamedTuple

from tfa_optreg.protocols import Gradient, Variable, Varying


class BranchInputs(NamedTuple):
    """Those of one step of a whole tree of optimizers.

    Attributes:
        variables: Counts, flags and arguments. Of a vector, only the highest value is wanted.
        functions: Each schedule or callable, with the count that it follows.
        gradients: Those that the step may ask to be finite.
        dtype: The precision of the functions' results.
    """

    variables: list[Variable]
    functions: list[tuple[Varying, Variable]]
    gradients: list[Gradient]
    dtype: str
