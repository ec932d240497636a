"""`Anatomy`: the record of what a variable is. `hosts/reading/` reads it from a model."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

Role: TypeAlias = Literal["matrix", "embedding", "norm", "bias", "adapter", "other"]


class Axes(NamedTuple):
    """How a variable is a matrix of inputs by outputs, or several.

    Args:
        inputs: The axes that the layer sums over, or that an embedding looks up.
        outputs: The axes of its result.
        batch: The axes along which separate matrices are stacked, as experts are.
        groups: Into how many separate matrices of equal size the outputs divide.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    batch: tuple[int, ...] = ()
    groups: int = 1


def with_inputs(inputs: tuple[int, ...], rank: int, batch: tuple[int, ...] = ()) -> Axes:
    """The axes of a variable, of which all others are outputs."""
    outputs = tuple(axis for axis in range(rank) if axis not in inputs + batch)
    return Axes(inputs, outputs, batch)


# A stack of kernels, one for each expert.
OF_EXPERTS = Axes(inputs=(1,), outputs=(2,), batch=(0,))


def of_kernel(rank: int) -> Axes:
    """That of a dense layer or a convolution."""
    return with_inputs(tuple(range(rank - 1)), rank)


def of_depthwise_kernel(rank: int) -> Axes:
    """Each channel's filter is one column."""
    return with_inputs(tuple(range(rank - 2)), rank)


def of_transposed_kernel(rank: int) -> Axes:
    """Its last two axes are the output channels and then the input channels."""
    return with_inputs((*range(rank - 2), rank - 1), rank)


class Position(NamedTuple):
    """Where in its model a variable is used."""

    is_in_head: bool
    depth: int | None


def _refuse_without_model() -> Position:
    """Raises, for a variable that is in no known model."""
    raise ValueError(
        "Only a model can tell its head and its blocks, and this optimizer knows none. Compile "
        'the model with it before it is built, or give the layer itself in place of "@head".'
    )


@dataclasses.dataclass(frozen=True)
class Anatomy:
    """What a variable is. `tfa.anatomy_of(model)` gives these, and a rule has `path.anatomy`.

    Args:
        role: "matrix", "embedding", "norm", "bias", "adapter" (a LoRA factor) or "other".
        axes: Its `inputs`, `outputs`, `batch` and `groups`. None if it counts as a vector, as a
            bias does however many axes it has.
        layers: The classes of the layers that hold it, from the model to its own. It is empty if
            the variable is in no known model.
        locate: Gives `is_in_head` and `depth`. That may trace the model, so it waits for a caller.
        is_learned_input: Whether it is an "embedding" only by its use, its shape or a word such as
            "tokens". State that was saved under the former defaults took it for a matrix.
    """

    role: Role
    axes: Axes | None = None
    layers: tuple[type, ...] = dataclasses.field(default=(), repr=False)
    locate: Callable[[], Position] = dataclasses.field(default=_refuse_without_model, repr=False)
    is_learned_input: bool = dataclasses.field(default=False, repr=False)

    @property
    def is_in_head(self) -> bool:
        """Whether its layer is the last with a matrix before an output. Raises without a model."""
        return self.locate().is_in_head

    @property
    def depth(self) -> int | None:
        """Its level, from 0 for the stem. None if no output needs it. Raises without a model."""
        return self.locate().depth


def as_learned_input(record: Anatomy) -> Anatomy:
    """For what looks like a matrix, but holds vectors that the model takes in as it does data."""
    return dataclasses.replace(record, role="embedding", is_learned_input=True)


def as_formerly_taken(record: Anatomy) -> Anatomy:
    """Undoes `as_learned_input`."""
    return dataclasses.replace(record, role="matrix") if record.is_learned_input else record


def role_in_words(record: Anatomy, knows_model: bool = True) -> str:
    is_in_head = knows_model and record.is_in_head
    return f"{record.role}, head" if is_in_head else record.role


def _nowhere() -> Position:
    return Position(is_in_head=False, depth=None)


def outside_model(guess: Anatomy) -> Anatomy:
    """For a variable that is trained beside a known model, and so is not in its head."""
    return dataclasses.replace(guess, locate=_nowhere)
