"""What a wrapper and groups have in common: they hand their gradients to inner optimizers."""

import contextlib
from collections.abc import Sequence

from tfa_optreg.interfaces.host import StepRequest
from tfa_optreg.protocols import Op, Value, Variable, Varying
from tfa_optreg.steppers import outside_changes
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Inner


class OuterStepper(Stepper):
    def _step_inner(self, inner: Inner, request: StepRequest) -> Op:
        """The inner optimizer takes the request as it would from a user, through its own host."""
        node = inner.node
        is_foreseeable = node.counts_every_call
        with self.runtime.counting(node.iterations) if is_foreseeable else contextlib.nullcontext():
            return node.host.apply(inner.optimizer, request)

    def random_stream_for_rounding(self, variable: Variable) -> Variable | None:
        for inner in self.inners:
            stream = inner.node.random_stream_for_rounding(variable)
            if stream is not None:
                return stream
        return None

    def exclude_from_decay(self, variables: Sequence[Variable], patterns: Value) -> None:
        for inner in self.inners:
            inner.optimizer.exclude_from_weight_decay(var_list=variables, var_names=patterns)

    def inner_of(self, variable: Variable) -> Inner:
        """The inner optimizer that trains a variable."""
        ((inner, _),) = self.split_by_inner([variable])
        return inner

    def weight_decay_of(self, variable: Variable) -> Varying:
        return self.inner_of(variable).node.weight_decay_of(variable)

    def has_averages(self) -> bool:
        return any(inner.node.has_averages() for inner in self.inners)

    def assign_averages(self, variables: Sequence[Variable]) -> Op:
        with outside_changes.own_move(self):
            for inner, its_variables in self._trained_by_inner(variables):
                inner.node.assign_averages(its_variables)

    def finalize(self, variables: Sequence[Variable]) -> None:
        may_move = any(inner.node.has_averages() for inner in self.inners)
        with outside_changes.own_move(self) if may_move else contextlib.nullcontext():
            for inner, its_variables in self._trained_by_inner(variables):
                inner.node.finalize(its_variables)

    def _trained_by_inner(
        self, variables: Sequence[Variable]
    ) -> list[tuple[Inner, list[Variable]]]:
        return self.split_by_inner([record.variable for record in self.state.trained(variables)])
