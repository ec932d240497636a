from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import ratio_or_one
from tfa_optreg.transforms.base import Context, OnMatrix

_NOT_MEASURED = -1.0


@dataclass(frozen=True)
class KeepNorm(OnMatrix):
    """Holds a matrix at the norm that it had before its first step.

        w = w * |first w| / |w|

    Each expert of a stack keeps its own norm. A matrix that starts at zero is left free. One that
    you give new values, as by `set_weights`, is measured again.

    Args:
        only: Selectors of the matrices that it acts on. Defaults to those outside the head, apart
            from embeddings and LoRA factors.
    """

    acts_on = "matrices outside the head"

    def slots(self) -> list[Slot]:
        return [Slot("norm", initial=_NOT_MEASURED, axes=self.axes.batch)]

    def norm(self, weight: Array) -> Array:
        return ops.norm(weight, self.axes.inputs + self.axes.outputs, keepdims=True)

    def on_weight(self, weight: Array, context: Context) -> tuple[Array, State]:
        # A program may have zeroed all state, and in a v1 graph the first step may have any number.
        is_first = (context.step <= 1) | (context.state["norm"] < 0)
        kept = ops.where(is_first, self.norm(context.weight), context.state["norm"])
        return weight * ratio_or_one(kept, self.norm(weight)), {"norm": kept}
