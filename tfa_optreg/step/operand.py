"""An operand: one variable as a step sees it."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Variable, Varying
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.slots import TALLIES


class OwnArgument(NamedTuple):
    """An argument that `Rule.for_variable` has made `offset + slope * the optimizer's value`."""

    name: str
    offset: Varying
    slope: float


class Treatment(NamedTuple):
    """What an optimizer's arguments mean for one variable.

    Attributes:
        multiplier: From `lr_multipliers`, or None if it has none.
        is_lazy: Whether a sparse gradient updates only its own rows.
    """

    formula: Formula
    multiplier: Varying
    own_arguments: tuple[OwnArgument, ...]
    is_lazy: bool


class Operand(NamedTuple):
    """One replica's copy of a variable and of its slots, with its gradient and treatment.

    Attributes:
        dtype: The type in which its arithmetic is done.
        slots: Those that hold its rule's slots, as they are stored, and its tallies.
        option_slots: Those that options add.
        gradient: None if it has none in this step.
        condition: If given, the gradient counts only where this holds.
        row_slots: The slots that have a row for each of the variable's.
        ambiguous_slots: The slots of which that cannot be told.
        weight_copies: The slots that start as a copy of the weight.
        is_float8_scale: Whether it is a float8 layer's scale, whose "gradient" is its next value.
        reads_weight: False where a task needs the gradient alone.
    """

    formula: Formula
    variable: Variable
    dtype: str
    path: str = ""
    slots: Mapping[str, Variable] = {}
    option_slots: Mapping[str, Variable] = {}
    gradient: Gradient = None
    condition: Array = None
    multiplier: Varying = None
    own_arguments: tuple[OwnArgument, ...] = ()
    constraint: Callable[[Array], Array] | None = None
    is_lazy: bool = False
    row_slots: frozenset[str] = frozenset()
    ambiguous_slots: tuple[str, ...] = ()
    weight_copies: tuple[str, ...] = ()
    is_float8_scale: bool = False
    reads_weight: bool = True

    def with_gradient(self, gradient: Gradient) -> "Operand":
        return self._replace(gradient=gradient)

    def tallies(self) -> dict[str, Variable]:
        return {name: self.slots[name] for name in TALLIES if name in self.slots}


def with_gradients(operands: Iterable[Operand]) -> list[Operand]:
    return [operand for operand in operands if operand.gradient is not None]


def without_scales(operands: Iterable[Operand]) -> list[Operand]:
    """The operands that a rule updates. Float8 scales only take the values that they are given."""
    return [operand for operand in operands if not operand.is_float8_scale]


def working_dtype(x: Array) -> str:
    """The type in which to compute with a variable or a gradient."""
    return "float64" if ops.dtype(x) == "float64" else "float32"


def widest(dtypes: Iterable[str]) -> str:
    """The working type in which to compute what several variables have in common."""
    return "float64" if "float64" in dtypes else "float32"
