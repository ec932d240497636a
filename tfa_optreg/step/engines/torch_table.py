"""Which rules PyTorch has a fused kernel for: its own C++ code for a whole update.

The rule stays the definition. Each kernel is tested against it, on real layers and every option.
"""

import dataclasses
from typing import Any, NamedTuple

from tfa_optreg import fields, ops, rules
from tfa_optreg.protocols import Value
from tfa_optreg.rules.base import Rule
from tfa_optreg.step import tasks
from tfa_optreg.step.engines.base import Job
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.operand import Operand


class FusedKernel(NamedTuple):
    """The kernel for one rule.

    Attributes:
        name: Its name among the `KERNELS` of `torch_fused.py`.
        arguments: Those of the rule's arguments that it knows. Any other must have its default.
    """

    name: str
    arguments: tuple[str, ...]


_BETAS = ("beta_1", "beta_2", "epsilon")
_ADAM = FusedKernel("adam", (*_BETAS, "amsgrad"))

# Keyed by the exact class, because a subclass may have other maths.
TABLE: dict[type, FusedKernel] = {
    rules.Adam: _ADAM,
    rules.AdamW: _ADAM,
    rules.LazyAdam: _ADAM,
    rules.LAMB: FusedKernel("lamb", (*_BETAS, "exclude_from_layer_adaptation")),
}

# The fused engine sees to these around any kernel.
_KNOWN_ARGUMENTS = ("learning_rate", "weight_decay", "exclude_from_weight_decay")
_KNOWN_IN_A_FORMULA = (
    "rule",
    "decays",
    "decay_follows_rate",
    "has_multiplier",
    "clips_value",
    "clips_norm",
)


def kernel_for(job: Job, operand: Operand) -> FusedKernel | None:
    """The kernel for an update, if it knows all that it asks for.

    Whatever it does not know must have its default, so a new option falls back by itself.
    """
    rule = operand.formula.rule
    kernel = TABLE.get(type(rule))
    if kernel is None or job.task is not tasks.update:
        return None
    is_in_one_type = ops.dtype(operand.variable) == ops.dtype(operand.gradient) == operand.dtype
    if not is_in_one_type or not _has_defaults(operand.formula, apart_from=_KNOWN_IN_A_FORMULA):
        return None
    if not _has_defaults(rule, apart_from=_KNOWN_ARGUMENTS + kernel.arguments):
        return None
    return kernel


def _has_defaults(holder: Formula | Rule, apart_from: tuple[str, ...]) -> bool:
    defaults = _defaults(type(holder), apart_from)
    return all(getattr(holder, name) == default for name, default in defaults.items())


@fields.cached
def _defaults(cls: Any, apart_from: tuple[str, ...]) -> dict[str, Value]:
    others = [field for field in dataclasses.fields(cls) if field.name not in apart_from]
    return {field.name: field.default for field in others}
