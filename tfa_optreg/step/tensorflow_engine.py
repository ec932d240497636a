"""The engine for TensorFlow: dense updates compiled in place, and sparse ones at the cost of the batch."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.step import sparse
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.kernel import Kernel
from tfa_optreg.step.tasks import Item, Task

# Small variables of one shape share a compiled call, which spares calls but takes longer to compile.
# A large one goes alone, so that it stays in the cache from one pass to the next.
_MOST_VARIABLES_IN_A_CALL = 12
_MOST_WEIGHTS_IN_A_CALL = 2**18


class TensorFlowEngine(Engine):
    """Works on plain resource variables: under a strategy, on one replica's copies.

    Args:
        xla_works: Says whether to compile for a device, or is None if nothing is to be compiled.
        inside_xla: Whether the caller is itself being compiled.
        lazy: Whether a sparse gradient updates only its own rows.
    """

    def __init__(
        self, xla_works: Callable[[str], bool] | None = None, inside_xla: bool = False, lazy: bool = False
    ) -> None:
        super().__init__(tf.convert_to_tensor)
        self._xla_works = xla_works
        self._inside_xla = inside_xla
        self._lazy = lazy

    def assign(self, variable: Any, value: Array) -> None:
        variable.assign(value, read_value=False)

    def increment(self, counter: Any, amount: Array = 1) -> None:
        counter.assign_add(amount, read_value=False)  # Atomic, for workers that share a parameter server.

    def when(self, condition: Array, action: Callable[[], None]) -> None:
        def branch() -> None:
            action()

        tf.cond(condition, branch, lambda: None)

    @contextlib.contextmanager
    def checked(self, items: Sequence[Item]) -> Iterator[list[Item]]:
        with_rows = [] if self._inside_xla else [item for item in items if isinstance(item.gradient, tf.IndexedSlices)]
        with tf.control_dependencies([sparse.range_check(item.gradient, item) for item in with_rows]):
            yield [item if item.gradient is None else replace(item, gradient=self._standard(item)) for item in items]

    def _standard(self, item: Item) -> Any:
        gradient, shape = item.gradient, ops.shape(item.variable)
        if isinstance(gradient, tf.IndexedSlices):
            _check_shape(item, gradient.values.shape, [None, *shape[1:]])
            return (sparse.sum_repeated_rows_padded if self._inside_xla else sparse.sum_repeated_rows)(gradient, item)
        gradient = tf.convert_to_tensor(gradient, dtype_hint=item.dtype)
        _check_shape(item, gradient.shape, shape)
        return gradient if gradient.shape.is_fully_defined() else tf.ensure_shape(gradient, shape)

    def run(self, task: Task, items: Sequence[Item], numbers: dict[str, Any]) -> list[State]:
        arrays = {dtype: self.arrays(numbers, dtype) for dtype in {item.dtype for item in items}}
        sums, groups = [], collections.defaultdict(list)
        for item in items:
            with _beside(item.variable):
                # The number of rows changes with each batch, so work on rows is never compiled.
                if isinstance(item.gradient, tf.IndexedSlices):
                    if item.variable is None:
                        sums.append(
                            self.run_plainly(task, replace(item, gradient=item.gradient.values), arrays[item.dtype])
                        )
                        continue
                    if self._lazy:
                        sums.append(sparse.run_on_rows(task, item, arrays[item.dtype], self._inside_xla))
                        continue
                    item = replace(item, gradient=sparse.densify(item.gradient, item.variable))
                if self._compiles(kernel := Kernel.of(task, item, list(numbers))):
                    groups[kernel].append(item)
                else:
                    sums.append(self.run_plainly(task, item, arrays[item.dtype]))
        packed = {dtype: tf.stack(list(arrays[dtype].values())) for dtype in {kernel.dtype for kernel in groups}}
        for kernel, group in groups.items():
            weights = math.prod(ops.shape(kernel.weight or kernel.gradient))
            size = min(_MOST_WEIGHTS_IN_A_CALL // max(weights, 1) or 1, _MOST_VARIABLES_IN_A_CALL)
            with _beside(group[0].variable):
                sums += [kernel(group[i : i + size], packed[kernel.dtype]) for i in range(0, len(group), size)]
        return sums

    def _compiles(self, kernel: Kernel) -> bool:
        return self._xla_works is not None and kernel.recipe.rule.compiles() and self._xla_works(kernel.device)

    def values(self, gradient: Any) -> Array:
        return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient

    def squared_norm(self, x: Array) -> Array:
        return 2 * tf.nn.l2_loss(x)  # One pass, where XLA on a CPU first writes the squares out.

    def accumulate(self, total: Any, seen: Any, gradient: Any) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            return super().accumulate(total, seen, gradient)
        tf.raw_ops.ResourceScatterAdd(resource=total.handle, indices=gradient.indices, updates=gradient.values)
        if not seen.shape.rank:
            return self.assign(seen, tf.ones_like(seen))
        sparse.write_rows(seen, gradient.indices, tf.ones_like(gradient.indices, seen.dtype))

    def accumulated(self, total: Any, seen: Any, latest: Any, count: int) -> Any:
        # Without a latest gradient to go by, a table is told from a dense variable by its flags alone.
        if not seen.shape.rank or not (latest is None or isinstance(latest, tf.IndexedSlices)):
            return super().accumulated(total, seen, latest, count)
        if self._inside_xla:
            return tf.IndexedSlices(total / count, tf.where(seen > 0, tf.range(tf.size(seen)), sparse.PADDING))
        rows = tf.cast(tf.where(seen > 0)[:, 0], tf.int32)
        return tf.IndexedSlices(total.sparse_read(rows) / count, rows)

    def clear(self, total: Any, seen: Any, mean: Any) -> None:
        if not isinstance(mean, tf.IndexedSlices):
            return super().clear(total, seen, mean)
        sparse.write_rows(total, mean.indices, tf.zeros_like(mean.values))
        self.assign(seen, tf.zeros_like(seen))


def _check_shape(item: Item, shape: tf.TensorShape, expected: Any) -> None:
    if not shape.is_compatible_with(expected):
        raise ValueError(f"{item.path} has shape {item.variable.shape}, but its gradient has {shape}.")


def _beside(variable: Any) -> Any:
    """Places work on a variable's device, so that a parameter server's state stays where it is."""
    return tf.device(variable.device) if variable is not None and variable.device else contextlib.nullcontext()
