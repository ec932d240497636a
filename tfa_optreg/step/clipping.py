"""The option `global_clipnorm`. `Formula.prepared_gradient` applies it, and the other limits."""

from collections.abc import Sequence

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.step.backends.base import Backend
from tfa_optreg.step.operand import Operand, widest


def global_scale(backend: Backend, operands: Sequence[Operand], limit: float) -> Array:
    """What to multiply the gradients by, so that their joint norm is within the limit."""
    dtype = widest(operand.dtype for operand in operands)
    squared_norm = backend.read(0.0, dtype)
    for operand in operands:
        gradient = ops.cast(backend.values_of(operand.gradient), operand.dtype)
        clipvalue = operand.options.clipvalue
        if clipvalue:
            gradient = ops.clip(gradient, -clipvalue, clipvalue)
        squared_norm = squared_norm + ops.cast(backend.squared_norm(gradient), dtype)
    return limit / ops.maximum(ops.sqrt(squared_norm), limit)
