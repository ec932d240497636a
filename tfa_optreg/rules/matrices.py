"""The matrix of inputs by outputs that a layer's kernel really is."""

import math
import re
from dataclasses import dataclass, field
from typing import ClassVar

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule
from tfa_optreg.selectors import AxesBySelector, matches


@dataclass(frozen=True)
class OnMatrices(Rule):
    """A rule that takes `input_axes`.

    Attributes:
        inputs: The input axes of the variable at hand, or None for a vector, however many axes that has.
    """

    input_axes: AxesBySelector = field(default=None, kw_only=True)

    inputs: ClassVar[tuple[int, ...] | None] = None

    def find_inputs(self, path: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        *_, layer, name = ["", *path.lower().split("/")]
        layer_class = "".join(
            cls.__name__ for cls in getattr(getattr(path, "layer", None), "__mro__", ())
        ).lower()
        rank = len(shape)
        if rank < 2 or re.search(r"(^|_)(bias|gamma|beta|scale)(_\d+)?$", name):
            return None
        for selector, axes in self.input_axes:
            if matches([selector], path):
                if (
                    not all(-rank <= axis < rank for axis in axes)
                    or not 0 < len({a % rank for a in axes}) < rank
                ):
                    raise ValueError(
                        f"input_axes must be some, not all, of {path}'s {rank} axes. Received: {axes}"
                    )
                return tuple(sorted({axis % rank for axis in axes}))
        is_depthwise = "depthwise" in name or (
            name == "kernel" and re.search("depthwise|dwconv", layer_class or layer)
        )
        if is_depthwise and rank > 2:
            return tuple(range(rank - 2))
        if "conv" not in layer_class and rank > 2:
            if layer in ("query", "key", "value"):
                return (0,)
            if layer == "attention_output":
                return (0, 1)
        return tuple(range(rank - 1))

    def _order(self, x: Array) -> list[int]:
        return sorted(range(len(x.shape)), key=lambda axis: axis not in (self.inputs or ()))

    def as_matrix(self, x: Array) -> Array:
        if self.inputs is None:
            return ops.reshape(x, (1, -1))
        outputs = [size for axis, size in enumerate(ops.shape(x)) if axis not in self.inputs]
        inputs = [ops.shape(x)[axis] for axis in self.inputs]
        # In a lazy step the number of rows is not known.
        shape = (math.prod(inputs), -1) if None in outputs else (-1, math.prod(outputs))
        return ops.reshape(ops.transpose(x, self._order(x)), shape)

    def from_matrix(self, matrix: Array, like: Array) -> Array:
        order = self._order(like)
        x = ops.reshape(matrix, [ops.shape(like)[axis] or -1 for axis in order])
        return (
            x
            if order == sorted(order)
            else ops.transpose(x, [order.index(axis) for axis in range(len(order))])
        )
