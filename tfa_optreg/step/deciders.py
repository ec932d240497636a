"""The numbers that a step branches on."""

from typing import Any, NamedTuple


class Deciders(NamedTuple):
    """All that one step of a tree of optimizers may branch on, for an engine that reads it ahead.

    Attributes:
        variables: Counts, flags and arguments. Of a vector, only the highest value is wanted.
        functions: Each schedule or callable, with the count that it follows.
        gradients: Those that may be asked whether they are finite.
        dtype: The precision of the functions' results.
    """

    variables: list[Any]
    functions: list[tuple[Any, Any]]
    gradients: list[Any]
    dtype: str
