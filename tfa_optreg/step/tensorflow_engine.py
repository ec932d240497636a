"""The engine for TensorFlow: dense updates compiled in place, and sparse ones at the cost of the batch."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.step import sparse
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.tasks import Item, Recipe, Task

# Variables of one shape share a compiled call. More of them spare calls, but take longer to compile.
_GROUP_SIZE = 6


class TensorFlowEngine(Engine):
    """Works on plain resource variables: under a strategy, on one replica's copies.

    Args:
        xla_devices: The device types to compile for, such as "CPU".
        inside_xla: Whether the caller is itself being compiled.
        lazy: Whether a sparse gradient updates only its own rows.
    """

    def __init__(self, xla_devices: Collection[str] = (), inside_xla: bool = False, lazy: bool = False) -> None:
        super().__init__(tf.convert_to_tensor)
        self._xla_devices = xla_devices
        self._inside_xla = inside_xla
        self._lazy = lazy

    def assign(self, variable: Any, value: Array) -> None:
        variable.assign(value, read_value=False)

    def increment(self, counter: Any) -> None:
        counter.assign_add(1, read_value=False)  # Atomic, for workers that share a parameter server.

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
            inside = sparse.without_outside_rows(gradient, shape[0]) if self._inside_xla else gradient
            return sparse.sum_repeated_rows(inside, item)
        gradient = tf.convert_to_tensor(gradient, dtype_hint=item.dtype)
        _check_shape(item, gradient.shape, shape)
        return gradient if gradient.shape.is_fully_defined() else tf.ensure_shape(gradient, shape)

    def run(self, task: Task, items: Sequence[Item], numbers: dict[str, Any]) -> list[State]:
        arrays = {dtype: self.arrays(numbers, dtype) for dtype in {item.dtype for item in items}}
        sums = []
        groups = collections.defaultdict(list)
        for item in items:
            # The number of rows changes with each batch, so work on rows is never compiled.
            if isinstance(item.gradient, tf.IndexedSlices) and item.variable is None:
                sums.append(self._run_one(task, replace(item, gradient=item.gradient.values), arrays[item.dtype]))
            elif isinstance(item.gradient, tf.IndexedSlices) and self._lazy:
                with _beside(item.variable):
                    sums.append(sparse.run_on_rows(task, item, arrays[item.dtype], self._inside_xla))
            else:
                sample = item.gradient if item.variable is None else item.variable
                groups[item.recipe, ops.shape(sample), sample.dtype, sample.device].append(item)
        packed = {dtype: tf.stack(list(values.values())) for dtype, values in arrays.items()} if groups else {}
        for (recipe, _, _, device), group in groups.items():
            kernel = _Kernel(task, recipe, tuple(numbers), device)
            run = kernel.compiled if self._compiles(recipe, device) else kernel.run
            for start in range(0, len(group), _GROUP_SIZE):
                members = group[start : start + _GROUP_SIZE]
                with _beside(members[0].variable):
                    arguments = [(item.variable, self._whole_gradient(item), item.slots) for item in members]
                    sums.append(run(arguments, packed[members[0].dtype]))
        return sums

    def _compiles(self, recipe: Recipe, device: str) -> bool:
        device_type = tf.DeviceSpec.from_string(device).device_type or "CPU"
        return device_type in self._xla_devices and recipe.rule.compiles() and not tf.config.functions_run_eagerly()

    def _whole_gradient(self, item: Item) -> Array:
        is_sparse = isinstance(item.gradient, tf.IndexedSlices)
        return sparse.densify(item.gradient, item.variable) if is_sparse else item.gradient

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


@dataclass(frozen=True)
class _Kernel:
    """A task over a group of `(variable, gradient, slots)`, with its numbers packed into one vector."""

    task: Task
    recipe: Recipe
    names: tuple[str, ...]
    device: str

    def run(self, members: list[tuple[Any, Array, dict[str, Any]]], packed: tf.Tensor) -> State:
        engine, numbers = TensorFlowEngine(), dict(zip(self.names, tf.unstack(packed), strict=True))
        items = [Item(self.recipe, variable, slots, gradient) for variable, gradient, slots in members]
        parts = [engine._run_one(self.task, item, numbers) for item in items]
        return {name: tf.add_n([part[name] for part in parts]) for name in parts[0]}

    def compiled(self, members: list[tuple[Any, Array, dict[str, Any]]], packed: tf.Tensor) -> State:
        # Variables are arguments, so one trace serves all of a shape, and the cache keeps none alive.
        traces = _traces(self)
        types = tuple(x if x is None else (ops.shape(x), x.dtype) for x in tf.nest.flatten(members))
        if types not in traces:
            function = tf.function(self.run, jit_compile=True, autograph=False)
            traces[types] = function.get_concrete_function(members, packed)
        return traces[types](members, packed)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _traces(kernel: _Kernel) -> dict[Any, Any]:
    return {}
