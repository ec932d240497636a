"""Which rules a framework has a fused kernel for: its own C++ code for a whole update.

The rule stays the definition. Each kernel is tested against it, on real layers and every option.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from tfa_optreg import fields, ops, rules
from tfa_optreg.protocols import Value
from tfa_optreg.rules.base import Rule
from tfa_optreg.rules.pieces import is_zero
from tfa_optreg.step import tasks
from tfa_optreg.step.engines.base import Job
from tfa_optreg.step.formula import BoundRule, Formula
from tfa_optreg.step.operand import Operand


class FusedKernels(NamedTuple):
    """The kernels for one rule.

    Attributes:
        arguments: Those of the rule's arguments that they know. Any other must have its default.
        tensorflow: The name among the `KERNELS` of `tensorflow_fused.py`, if it has one.
        torch: The same for `torch_fused.py`.
        takes_rows: Whether TensorFlow's also takes a lazy step.
        applies: Whether they compute the rule with the values that its arguments have.
    """

    arguments: tuple[str, ...]
    tensorflow: str | None = None
    torch: str | None = None
    takes_rows: bool = False
    applies: Callable[[BoundRule], bool] = lambda rule: True


_BETAS = ("beta_1", "beta_2", "epsilon")
_ADAM = FusedKernels((*_BETAS, "amsgrad"), tensorflow="adam", torch="adam")
_SGD = FusedKernels(("momentum", "nesterov"), tensorflow="sgd", takes_rows=True)

# Keyed by the exact class, because a subclass may have other maths.
TABLE: dict[type, FusedKernels] = {
    rules.Adam: _ADAM,
    rules.AdamW: _ADAM,
    rules.LazyAdam: _ADAM,
    rules.SGD: _SGD,
    rules.SGDW: _SGD,
    rules.Adadelta: FusedKernels(("rho", "epsilon"), tensorflow="adadelta"),
    rules.Adamax: FusedKernels(_BETAS, tensorflow="adamax"),
    rules.LAMB: FusedKernels((*_BETAS, "exclude_from_layer_adaptation"), torch="lamb"),
    rules.Adagrad: FusedKernels(
        ("initial_accumulator_value", "epsilon"),
        tensorflow="adagrad",
        takes_rows=True,
        # The kernel has no epsilon, which matters unless the accumulator starts far above it.
        applies=lambda rule: rule.epsilon <= 2e-6 * rule.initial_accumulator_value,
    ),
    rules.ProximalAdagrad: FusedKernels(
        ("initial_accumulator_value", "l1_regularization_strength", "l2_regularization_strength"),
        tensorflow="proximal_adagrad",
        takes_rows=True,
        applies=lambda rule: rule.initial_accumulator_value > 0,
    ),
    rules.RMSprop: FusedKernels(
        ("rho", "momentum", "epsilon"),
        tensorflow="rmsprop",
        applies=lambda rule: not is_zero(rule.momentum),
    ),
    rules.NovoGrad: FusedKernels(
        (*_BETAS, "grad_averaging", "amsgrad"), tensorflow="novograd", takes_rows=True
    ),
}

# The fused engines see to these around any kernel.
_KNOWN_ARGUMENTS = ("learning_rate", "weight_decay", "exclude_from_weight_decay")
_KNOWN_IN_A_FORMULA = (
    "rule",
    "decays",
    "decay_follows_rate",
    "has_multiplier",
    "clips_value",
    "clips_norm",
)


def kernels_for(job: Job, operand: Operand) -> FusedKernels | None:
    """The kernels for an update, if they know all that it asks for.

    Whatever they do not know must have its default, so a new option falls back by itself.
    """
    rule = operand.formula.rule
    kernels = TABLE.get(type(rule))
    if kernels is None or job.task is not tasks.update:
        return None
    is_in_one_type = ops.dtype(operand.variable) == ops.dtype(operand.gradient) == operand.dtype
    if not is_in_one_type or not _has_defaults(operand.formula, apart_from=_KNOWN_IN_A_FORMULA):
        return None
    if not _has_defaults(rule, apart_from=_KNOWN_ARGUMENTS + kernels.arguments):
        return None
    return kernels if kernels.applies(rule) else None


def _has_defaults(holder: Formula | Rule, apart_from: tuple[str, ...]) -> bool:
    defaults = _defaults(type(holder), apart_from)
    return all(getattr(holder, name) == default for name, default in defaults.items())


@fields.cached
def _defaults(cls: Any, apart_from: tuple[str, ...]) -> dict[str, Value]:
    others = [field for field in dataclasses.fields(cls) if field.name not in apart_from]
    return {field.name: field.default for field in others}
