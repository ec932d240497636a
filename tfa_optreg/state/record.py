"""`Record`: all that an optimizer keeps for one variable."""

import dataclasses
from collections.abc import Mapping

from tfa_optreg.interfaces.runtime import ReplicaView
from tfa_optreg.protocols import Gradient, Value, Variable
from tfa_optreg.state.layout import Layout
from tfa_optreg.step.operand import Operand, Treatment


@dataclasses.dataclass(frozen=True)
class Record:
    """A variable with its treatment and its state.

    Attributes:
        slots: The variables for the layout's `rule_arrays`, and the tallies.
        option_slots: Those for its `option_arrays`.
    """

    variable: Variable
    path: str
    treatment: Treatment
    layout: Layout
    slots: Mapping[str, Variable]
    option_slots: Mapping[str, Variable]

    def with_formula(self, **changes: Value) -> "Record":
        """The same with some fields of its formula changed, for one step."""
        formula = dataclasses.replace(self.treatment.formula, **changes)
        return dataclasses.replace(self, treatment=self.treatment._replace(formula=formula))

    def operand(self, view: ReplicaView, gradient: Gradient = None) -> Operand:
        """The variable as a step on one replica sees it."""
        return Operand(
            formula=self.treatment.formula,
            variable=view.copy_of(self.variable),
            dtype=self.layout.dtype,
            path=self.path,
            slots=view.copies_of(self.slots),
            option_slots=view.copies_of(self.option_slots),
            gradient=gradient,
            options=self.treatment.options,
            overridden=self.treatment.overridden,
            multiplier=self.treatment.multiplier,
            own_arguments=self.treatment.own_arguments,
            constraint=getattr(self.variable, "constraint", None),
            row_slots=self.layout.row_slots,
            ambiguous_slots=self.layout.ambiguous_slots,
            weight_copies=self.layout.weight_copies,
            is_float8_scale=self.layout.is_float8_scale,
        )
