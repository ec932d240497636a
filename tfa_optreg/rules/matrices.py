"""The matrices of inputs by outputs that a layer's kernel really is."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, NamedTuple, TypeAlias

from typing_extensions import Self

from tfa_optreg import ops
from tfa_optreg.checks import Check, Period, clean
from tfa_optreg.ops import Array
from tfa_optreg.parts.anatomy import Axes, with_inputs
from tfa_optreg.parts.selectors import AxesBySelector, SelectorDict, anatomy_at, first_match
from tfa_optreg.protocols import Value
from tfa_optreg.rules.base import Rule

_HEADS = "heads"

# A number of equal parts, the size of each part, or `_HEADS`.
Split: TypeAlias = int | tuple[int, ...] | str


class _AnySplit(Check):
    def clean(self, name: str, value: Value) -> Split:
        if isinstance(value, list | tuple):
            return tuple(clean(name, size, Period) for size in value)
        if not isinstance(value, str):
            return int(clean(name, value, Period))
        if value.strip().lower() != _HEADS:
            raise ValueError(
                f'{name} must be a number of parts, their sizes or "{_HEADS}". Received: {value!r}'
            )
        return _HEADS


SplitBySelector: TypeAlias = Annotated[Value, SelectorDict(Annotated[Value, _AnySplit()], "split")]


class _Matrices(NamedTuple):
    """How one variable is cut up.

    Attributes:
        axes: None for a vector.
        widths: The outputs of each part, if every matrix is cut further into unequal ones.
    """

    axes: Axes | None = None
    widths: tuple[int, ...] = ()


@dataclass(frozen=True)
class OnMatrices(Rule):
    """The base of a rule that sees each kernel as its matrix of inputs by outputs, or as several.

    Its `update` calls `on_each_matrix`, and may ask `is_matrix`.

    Args:
        input_axes: `{selector: axes}`, for a kernel of your own layer whose inputs are not all of
            its axes but the last.
        output_splits: `{selector: split}` cuts a fused kernel's outputs into separate matrices. A
            split is a number of equal parts, a list of their sizes, or "heads".
    """

    input_axes: AxesBySelector = field(default=None, kw_only=True)
    output_splits: SplitBySelector = field(default=None, kw_only=True)

    _found: ClassVar[_Matrices | None] = None  # `for_variable` sets it.

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Self:
        """The rule that knows one variable's matrices.

        Args:
            path: The variable's path, with its `anatomy`.
            shape: Its shape.
        """
        axes = anatomy_at(path, shape).axes
        given_inputs = first_match(self.input_axes, path)
        if given_inputs is not None and _may_be_matrix(path, shape):
            axes = with_inputs(_checked_axes(given_inputs, len(shape), path), len(shape))
        split = first_match(self.output_splits, path)
        if axes is None or split is None or not _has_kernels_outputs(path, shape):
            return self.knowing(_found=_Matrices(axes))
        return self.knowing(_found=_split(axes, split, shape, path))

    @property
    def _matrices(self) -> _Matrices:
        if self._found is None:
            raise ValueError(
                f"{type(self).__name__}.for_variable must end in super().for_variable(path, shape)"
                ", or call `knowing` on that. dataclasses.replace would drop what it has found."
            )
        return self._found

    @property
    def is_matrix(self) -> bool:
        """False if the variable at hand counts as a vector, as a bias does whatever its axes."""
        return self._matrices.axes is not None

    def on_each_matrix(self, function: Callable[[Array], Array], x: Array) -> Array:
        """`x` with each of its matrices replaced. A vector counts as one row.

        Args:
            function: Takes a matrix of inputs by outputs, or a stack of such along a first axis,
                and gives the same shape.
            x: An array of the weight's shape.
        """
        axes, widths = self._matrices
        if axes is None:
            return _reshaped(function(ops.reshape(x, (1, -1))), ops.shape(x))
        matrices = as_matrices(x, axes)
        if widths:
            bounds = itertools.pairwise([0, *itertools.accumulate(widths)])
            parts = [function(matrices[..., start:end]) for start, end in bounds]
            matrices = ops.concatenate(parts, axis=-1)
        else:
            matrices = function(matrices)
        return from_matrices(matrices, axes, like=x)


# Finding the matrices


def axes_of(rule: OnMatrices) -> Axes:
    """The axes of the rule's variable. Raises if that counts as a vector."""
    axes = rule._matrices.axes  # noqa: SLF001 (a public name could clash with a user's argument)
    if axes is None:
        raise ValueError("The variable at hand is no matrix. Ask `is_matrix` first.")
    return axes


def _may_be_matrix(path: str, shape: tuple[int, ...]) -> bool:
    """A selector for a layer's kernel usually chooses its bias too."""
    return len(shape) > 1 and anatomy_at(path, shape).role not in ("bias", "norm")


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


def _split(axes: Axes, split: Split, shape: tuple[int, ...], path: str) -> _Matrices:
    """Raises unless the split fits the variable."""
    output_sizes = [shape[axis] for axis in axes.outputs]
    outputs = math.prod(output_sizes) // axes.groups
    if isinstance(split, str):
        if not _may_have_heads(path, shape):
            raise ValueError(
                f"{path} has no axis for its heads. Give their number in output_splits."
            )
        split = math.prod(output_sizes[:-1])
    if isinstance(split, int) and outputs % split == 0:
        return _Matrices(axes._replace(groups=axes.groups * split))
    if isinstance(split, tuple) and sum(split) == outputs:
        return _Matrices(axes, widths=split)
    raise ValueError(f"output_splits cannot cut {path}'s {outputs} outputs by {split}.")


def _may_have_heads(path: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and "Conv" not in _layer_classes(path, shape)


def _has_kernels_outputs(path: str, shape: tuple[int, ...]) -> bool:
    """Of LoRA's factors only the second has, and in an EinsumDense only those of the last axis."""
    if anatomy_at(path, shape).role != "adapter":
        return True
    return path.endswith("_b") and "EinsumDense" not in _layer_classes(path, shape)


def _layer_classes(path: str, shape: tuple[int, ...]) -> str:
    """The names of the class of the variable's layer and of its bases, if those are known."""
    innermost = anatomy_at(path, shape).layers[-1:]
    return " ".join(base.__name__ for cls in innermost for base in cls.__mro__)


# Rearranging an array


def shape_as_matrices(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    """The shape that `as_matrices` gives an array of this one."""
    count = math.prod(shape[axis] for axis in axes.batch) * axes.groups
    inputs = math.prod(shape[axis] for axis in axes.inputs)
    outputs = math.prod(shape[axis] for axis in axes.outputs) // axes.groups
    return (inputs, outputs) if count == 1 else (count, inputs, outputs)


def as_matrices(x: Array, axes: Axes) -> Array:
    """One matrix, or a stack if there are several."""
    shape = ops.shape(x)
    count, inputs, outputs = (
        _size(shape, part) for part in (axes.batch, axes.inputs, axes.outputs)
    )
    x = ops.transpose(x, axes.batch + axes.inputs + axes.outputs)
    if axes.groups == 1:
        return _reshaped(x, (inputs, outputs) if count == 1 else (count, inputs, outputs))
    width = None if outputs is None else outputs // axes.groups
    by_group = ops.transpose(_reshaped(x, (count, inputs, axes.groups, width)), (0, 2, 1, 3))
    stacked = None if count is None else count * axes.groups
    return _reshaped(by_group, (stacked, inputs, width))


def from_matrices(matrices: Array, axes: Axes, like: Array) -> Array:
    """Undoes `as_matrices`."""
    shape = ops.shape(like)
    if axes.groups > 1:
        _, inputs, width = ops.shape(matrices)
        by_group = _reshaped(matrices, (_size(shape, axes.batch), axes.groups, inputs, width))
        matrices = ops.transpose(by_group, (0, 2, 1, 3))
    order = axes.batch + axes.inputs + axes.outputs
    x = _reshaped(matrices, tuple(shape[axis] for axis in order))
    if list(order) == sorted(order):
        return x
    return ops.transpose(x, [order.index(axis) for axis in range(len(order))])


def _size(shape: tuple[int | None, ...], axes: tuple[int, ...]) -> int | None:
    """None if these axes include the rows of a lazy step."""
    sizes = [shape[axis] for axis in axes]
    known = [size for size in sizes if size is not None]
    return math.prod(known) if known == sizes else None


def _reshaped(x: Array, shape: tuple[int | None, ...]) -> Array:
    return ops.reshape(x, [-1 if size is None else size for size in shape])
