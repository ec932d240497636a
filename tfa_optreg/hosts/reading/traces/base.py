"""`Trace`: the operations of one call, in a form that is the same for every backend."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple


class Tensor(NamedTuple):
    """A value inside a trace.

    Attributes:
        is_discrete: Whether it holds integers or truth values.
    """

    label: Hashable
    is_discrete: bool = False

    @classmethod
    def of(cls, label: Hashable, dtype: object) -> "Tensor":
        return cls(label, is_discrete="int" in str(dtype) or "bool" in str(dtype))


class Operation(NamedTuple):
    """One step of a trace.

    Attributes:
        multiplies: Whether it is, or may hold, a product of matrices or a convolution.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    multiplies: bool


class Trace(NamedTuple):
    """The operations are in the order in which they ran.

    Attributes:
        variables: The tensor that each variable enters as, by the variable's key.
    """

    inputs: Sequence[Tensor]
    variables: Mapping[Hashable, Tensor]
    operations: Sequence[Operation]
    outputs: Sequence[Tensor]
