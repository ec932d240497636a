"""The matrix of inputs by outputs that a layer's kernel really is."""

import math
import re
from dataclasses import dataclass, field
from typing import ClassVar

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule
from tfa_optreg.selectors import AxesBySelector, matches

_NAME_OF_VECTOR = re.compile(r"(^|_)(bias|gamma|beta|scale)(_\d+)?$")


@dataclass(frozen=True)
class OnMatrices(Rule):
    """A rule that takes `input_axes`.

    Attributes:
        inputs: The input axes of the variable at hand, or None if it counts as a vector, as a bias
            does however many axes it has.

    Args:
        input_axes: A dict from pattern to a kernel's input axes, for layers other than dense,
            convolution, depthwise and attention layers, whose axes are known.
    """

    input_axes: AxesBySelector = field(default=None, kw_only=True)

    inputs: ClassVar[tuple[int, ...] | None] = None

    def find_inputs(self, path: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The axes of a variable that are its layer's inputs, or None if it counts as a vector."""
        *folders, name = path.lower().split("/")
        layer = folders[-1] if folders else ""
        rank = len(shape)
        if rank < 2 or _NAME_OF_VECTOR.search(name):
            return None

        for selector, axes in self.input_axes:
            if matches([selector], path):
                return _checked_axes(axes, rank, path)

        if rank > 2:
            layer_classes = _layer_class_names(path)
            is_in_depthwise_layer = re.search("depthwise|dwconv", layer_classes or layer)
            if "depthwise" in name or (name == "kernel" and is_in_depthwise_layer):
                return tuple(range(rank - 2))
            # Keras's attention layers give these names to their projections.
            is_convolution = "conv" in layer_classes
            if layer in ("query", "key", "value") and not is_convolution:
                return (0,)
            if layer == "attention_output" and not is_convolution:
                return (0, 1)
        return tuple(range(rank - 1))

    def _order(self, x: Array) -> list[int]:
        """The axes of `x`, with the inputs first."""
        inputs = self.inputs or ()
        axes = range(len(x.shape))
        input_axes = [axis for axis in axes if axis in inputs]
        output_axes = [axis for axis in axes if axis not in inputs]
        return input_axes + output_axes

    def as_matrix(self, x: Array) -> Array:
        """`x` as a matrix of inputs by outputs. A vector becomes one row."""
        if self.inputs is None:
            return ops.reshape(x, (1, -1))
        sizes = ops.shape(x)
        input_sizes = [sizes[axis] for axis in self.inputs]
        output_sizes = [size for axis, size in enumerate(sizes) if axis not in self.inputs]
        # In a lazy step the number of rows is None, so the side that has it is left as -1.
        if None in output_sizes:
            shape = (math.prod(input_sizes), -1)
        else:
            shape = (-1, math.prod(output_sizes))
        return ops.reshape(ops.transpose(x, self._order(x)), shape)

    def from_matrix(self, matrix: Array, like: Array) -> Array:
        """Undoes `as_matrix`, giving the shape of `like`."""
        order = self._order(like)
        sizes = ops.shape(like)
        x = ops.reshape(matrix, [sizes[axis] or -1 for axis in order])
        if order == sorted(order):
            return x
        inverse_order = [order.index(axis) for axis in range(len(order))]
        return ops.transpose(x, inverse_order)


def _layer_class_names(path: str) -> str:
    """The names of the layer's class and its bases, joined in lower case, or "" if not known."""
    layer_class = getattr(path, "layer", None)
    classes = getattr(layer_class, "__mro__", ())
    return "".join(cls.__name__ for cls in classes).lower()


def _checked_axes(axes: tuple[int, ...], rank: int, path: str) -> tuple[int, ...]:
    """Axes from `input_axes`, counted from 0 and sorted. Raises unless they fit the variable."""
    all_exist = all(-rank <= axis < rank for axis in axes)
    distinct = {axis % rank for axis in axes}
    are_some_but_not_all = 0 < len(distinct) < rank
    if not (all_exist and are_some_but_not_all):
        raise ValueError(
            f"input_axes must be some, not all, of {path}'s {rank} axes. Received: {axes}"
        )
    return tuple(sorted(distinct))
