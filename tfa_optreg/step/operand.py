"""An operand: one variable as a step sees it."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Value, Variable, Varying
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.options import Options
from tfa_optreg.step.slots import TALLIES


class OwnArgument(NamedTuple):
    """One of the numbers, where an override or `Rule.for_variable` has changed it for a variable.

    With x for the optimizer's value, the variable's is

        nothing                            if `offset` is None
        offset * x / in_proportion_from    if that is not 0, as for an overridden rate
        offset + slope * x                 otherwise
    """

    name: str
    offset: Varying
    slope: float = 0.0
    in_proportion_from: float = 0.0


class Treatment(NamedTuple):
    """What an optimizer's arguments mean for one variable.

    Attributes:
        options: The optimizer's, with the variable's overrides.
        overridden: The arguments that it does not share with the optimizer, apart from its
            multiplier and an exclusion from the decay.
        multiplier: The factor on its rate, or None if it has none.
        own_arguments: They apply in this order.
    """

    formula: Formula
    options: Options
    overridden: Mapping[str, Value]
    multiplier: Varying
    own_arguments: tuple[OwnArgument, ...]


class Operand(NamedTuple):
    """One replica's copy of a variable and of its slots, with its gradient and treatment.

    Attributes:
        dtype: The type in which its arithmetic is done.
        slots: Those that hold its rule's slots, as they are stored, and its tallies.
        option_slots: Those that options add.
        gradient: None if it has none in this step.
        given_rows: A sparse gradient as it was given, before its repeated rows were summed.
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
    given_rows: Gradient = None
    condition: Array = None
    options: Options = Options()
    overridden: Mapping[str, Value] = {}
    multiplier: Varying = None
    own_arguments: tuple[OwnArgument, ...] = ()
    constraint: Callable[[Array], Array] | None = None
    row_slots: frozenset[str] = frozenset()
    ambiguous_slots: tuple[str, ...] = ()
    weight_copies: tuple[str, ...] = ()
    is_float8_scale: bool = False
    reads_weight: bool = True

    @property
    def is_lazy(self) -> bool:
        """Whether a sparse gradient updates only its own rows."""
        return self.options.lazy_update

    def with_gradient(self, gradient: Gradient) -> "Operand":
        return self._replace(gradient=gradient, given_rows=None)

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
