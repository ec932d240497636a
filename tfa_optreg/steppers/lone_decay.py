"""A weight decay by itself, for an optimizer that is not ours and so has no stepper."""

from collections.abc import Sequence

from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.protocols import Op, Variable, Varying
from tfa_optreg.rules.base import Rule
from tfa_optreg.step import between_steps
from tfa_optreg.step.engines import choice
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.operand import Operand, working_dtype
from tfa_optreg.step.options import Options
from tfa_optreg.step.step import Step


def decay(
    runtime: Runtime, variables: Sequence[Variable], fraction: Varying, count: Variable
) -> Op:
    """Takes a fraction of each weight away, on every replica. A schedule for it follows `count`."""
    formula = Formula(Rule())
    compilers = runtime.compilers(loops_in_any_function=False)
    results = []
    for view in runtime.replica_views(variables):
        backend = runtime.backend()
        step = Step(
            backend=backend,
            engine=choice.choose(backend, compilers, compiled_code={}),
            rule=formula.rule,
            options=Options(),
            arguments={"weight_decay": fraction},
            operands=[Operand(formula, view.copy_of(v), working_dtype(v)) for v in variables],
            count=view.copy_of(count),
        )
        results.append(between_steps.decay_weights(step))
    return runtime.joined(results)
