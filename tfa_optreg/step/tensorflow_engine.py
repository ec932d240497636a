"""The engine for TensorFlow: dense updates compiled in place, and sparse ones at the cost of the batch."""

import collections
import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.step import fused, sparse, tasks, tensorflow_fused
from tfa_optreg.step.engine import Engine, sound_alarm
from tfa_optreg.step.kernel import Kernel
from tfa_optreg.step.tasks import COUNT, Barrier, DeviceTraits, Item, Task

# Small variables of one shape share a compiled call, which spares calls but takes longer to compile.
# A large one goes alone, so that it stays in the cache from one pass to the next.
_MOST_VARIABLES_IN_A_CALL = 12
_MOST_WEIGHTS_IN_A_CALL = 2**18
# Below this, a shared compiled call costs less than a fused kernel for each variable, to trace and to run.
_FEWEST_WEIGHTS_TO_FUSE = 2**15


class TensorFlowEngine(Engine):
    """Works on plain resource variables: under a strategy, on one replica's copies.

    Args:
        xla_works: Says whether to compile for a device, or is None if nothing is to be compiled.
        inside_xla: Whether the caller is itself being compiled.
        lazy: Whether a sparse gradient updates only its own rows.
        may_fuse: Whether TensorFlow's own kernels may stand in for rules.
        kernels: Where an optimizer keeps its compiled kernels, so that no cache can drop them while it lives.
        barrier: Gives two tensors back. XLA finishes the first before it starts on anything that needs the second.
    """

    def __init__(
        self,
        xla_works: Callable[[str], bool] | None = None,
        inside_xla: bool = False,
        lazy: bool = False,
        may_fuse: bool = False,
        kernels: dict[Any, Any] | None = None,
        barrier: Barrier | None = None,
    ) -> None:
        super().__init__(tf.convert_to_tensor)
        self._xla_works, self._inside_xla, self._lazy, self._may_fuse = (
            xla_works,
            inside_xla,
            lazy,
            may_fuse,
        )
        self._kernels = {} if kernels is None else kernels
        self._barrier = barrier

    def traits(self, item: Item) -> DeviceTraits:
        if self._inside_xla:
            return DeviceTraits(self._barrier)
        # Beside a GPU, TensorFlow does int32 arithmetic on the host, and would copy whole slots there and back.
        return DeviceTraits(word="int32" if _is_on_cpu(item) else "int64")

    def assign(self, variable: Any, value: Array) -> None:
        variable.assign(value, read_value=False)

    def copy_if(self, condition: Array, variable: Any, slot: Any) -> None:
        super().copy_if(condition, variable, slot)
        if (
            self._inside_xla
        ):  # No change, but at every step XLA would copy what the loop in `when` only reads.
            self.assign(
                variable,
                tf.where(condition, self.read(slot, ops.dtype(variable)), self.read(variable)),
            )

    def increment(self, counter: Any, amount: Array = 1) -> None:
        counter.assign_add(
            amount, read_value=False
        )  # Atomic, for workers that share a parameter server.

    def when(self, condition: Array, action: Callable[[], Any]) -> None:
        def branch() -> None:
            action()

        def once(_: tf.Tensor) -> list[tf.Tensor]:
            action()
            return [tf.constant(False)]

        if (
            self._inside_xla
        ):  # XLA copies every variable that a branch touches, but a loop works in place.
            tf.while_loop(lambda goes: goes, once, [condition])
        else:
            tf.cond(condition, branch, lambda: None)

    def after(self, values: Sequence[Array]) -> Any:
        return tf.control_dependencies(values)

    def alarm(self, condition: Array, message: str, is_error: bool) -> None:
        if tf.executing_eagerly():
            super().alarm(condition, message, is_error)
        elif self._inside_xla:
            pass  # Nothing gets out of XLA, so `fit` looks at the count after each batch.
        elif is_error:
            tf.raw_ops.Assert(condition=~condition, data=[message])
        elif tf.distribute.has_strategy():  # The step may run in another process.
            self.when(condition, lambda: tf.print(f"WARNING: {message}"))
        else:
            self.when(
                condition, lambda: tf.numpy_function(lambda: sound_alarm(message, False), [], [])
            )

    def moving_rows(self, item: Item) -> Array:
        if not isinstance(item.gradient, tf.IndexedSlices) or not self._is_by_row(
            tasks.update, item
        ):
            return None
        rows = sparse.after_forward_pass(item.gradient)
        values = tf.cast(sparse.gather(item.variable, tf.maximum(rows, 0)), "float32")
        if not self._inside_xla:
            sparse.allow_plain_reads(item.variable)
        return values * tf.reshape(
            tf.cast(rows > sparse.PADDING, "float32"), [-1] + [1] * (values.shape.rank - 1)
        )

    def scaled(self, gradient: Any, factor: Array) -> Any:
        if not isinstance(gradient, tf.IndexedSlices):
            return super().scaled(tf.convert_to_tensor(gradient), factor)
        return tf.IndexedSlices(
            super().scaled(gradient.values, factor), gradient.indices, gradient.dense_shape
        )

    def _is_by_row(self, task: Task, item: Item) -> bool:
        if self._lazy or task is tasks.accumulate:
            return True
        return task is tasks.update and item.recipe.rule.ignores_zero_gradients()

    @contextlib.contextmanager
    def checked(self, items: Sequence[Item]) -> Iterator[list[Item]]:
        with_rows = (
            []
            if self._inside_xla
            else [item for item in items if isinstance(item.gradient, tf.IndexedSlices)]
        )
        with tf.control_dependencies(
            [sparse.range_check(item.gradient, item) for item in with_rows]
        ):
            yield [
                item if item.gradient is None else item._replace(gradient=self._standard(item))
                for item in items
            ]

    def _standard(self, item: Item) -> Any:
        gradient, shape = item.gradient, ops.shape(item.variable)
        if isinstance(gradient, tf.IndexedSlices):
            _check_shape(item, gradient.values.shape, [None, *shape[1:]])
            return (
                sparse.sum_repeated_rows_padded if self._inside_xla else sparse.sum_repeated_rows
            )(gradient, item)
        gradient = tf.convert_to_tensor(gradient, dtype_hint=item.dtype)
        _check_shape(item, gradient.shape, shape)
        return gradient if gradient.shape.is_fully_defined() else tf.ensure_shape(gradient, shape)

    def run(self, task: Task, items: Sequence[Item], numbers: dict[str, Any]) -> list[State]:
        sums = []
        for dtype in dict.fromkeys(item.dtype for item in items):
            sums += self._run(
                task, [item for item in items if item.dtype == dtype], self.arrays(numbers, dtype)
            )
        return sums

    def _run(self, task: Task, items: list[Item], numbers: State) -> list[State]:
        sums, dense, fusing = [], [], collections.defaultdict(list)
        for item in items:
            if isinstance(item.gradient, tf.IndexedSlices) and item.variable is None:
                item = item._replace(gradient=item.gradient.values)
                sums.append(self.run_plainly(task, item, numbers))
                continue
            with _beside(item):
                if isinstance(item.gradient, tf.IndexedSlices):
                    if self._is_by_row(task, item):
                        sums.append(self._run_on_rows(task, item, numbers))
                        continue
                    item = item._replace(gradient=sparse.densify(item.gradient, item.variable))
            if (entry := self._fused(task, item, numbers)) is not None and entry.tensorflow:
                fusing[entry, item.recipe.decays, item.device].append(item)
            else:
                dense.append(item)
        for (entry, _, _), group in fusing.items():
            with _beside(group[0]):
                self._run_fused(entry, group, numbers)
        return sums + self._run_dense(task, dense, numbers)

    def _run_dense(self, task: Task, items: list[Item], numbers: State) -> list[State]:
        sums, groups = [], collections.defaultdict(list)
        earlier: list[Any] = []
        for item in items:
            if self._compiles(item):
                groups[Kernel.of(task, item, list(numbers), self._barrier)].append(item)
                continue
            # Slots in few bits are unpacked for one variable at a time, or they would all be float32 at once.
            with _beside(item), tf.control_dependencies(earlier if item.recipe.stored else []):
                sums.append(self.run_plainly(task, item, numbers))
            if item.recipe.stored and not self._inside_xla:
                earlier = [
                    slot.is_initialized(name="written")
                    for slot in (item.variable, *item.slots.values())
                ]
        packed = tf.stack(list(numbers.values())) if groups else None
        for kernel, group in groups.items():
            weights = math.prod(ops.shape(kernel.weight or kernel.gradient))
            size = min(_MOST_WEIGHTS_IN_A_CALL // max(weights, 1) or 1, _MOST_VARIABLES_IN_A_CALL)
            with _beside(group[0]):
                sums += [
                    kernel(group[i : i + size], packed, self._kernels)
                    for i in range(0, len(group), size)
                ]
        return sums

    def _compiles(self, item: Item) -> bool:
        rule = item.recipe.rule
        if self._inside_xla and not rule.compiles():
            warnings.warn(
                f"{type(rule).__name__} is very slow to compile or to run inside XLA. "
                "Compile the model, or the tf.function, with jit_compile=False.",
                stacklevel=2,
            )
        compiles = self._xla_works is not None and rule.compiles() and self._xla_works(item.device)
        if self._inside_xla or not rule._multiplies_in_bfloat16() or "CPU" not in item.device:
            return compiles
        # XLA multiplies in float32. oneDNN is faster with bfloat16 instructions, and can be far slower without.
        if not compiles and not _cpu_has_bfloat16():
            warnings.warn(
                "This CPU seems to have no bfloat16 instructions, and without XLA such matrix products can take "
                "1,000 times as long as float32 ones. Leave out ns_dtype.",
                stacklevel=2,
            )
        return compiles and not _cpu_has_bfloat16()

    def _fused(self, task: Task, item: Item, numbers: State) -> fused.Fused | None:
        if task is not tasks.update or self._inside_xla or not self._may_fuse:
            return None
        # Clipping would take passes of its own, where a compiled kernel does it on the way.
        suits_xla = (
            item.recipe.changes_gradient(numbers)
            or math.prod(item.variable.shape) < _FEWEST_WEIGHTS_TO_FUSE
        )
        if suits_xla and not isinstance(item.gradient, tf.IndexedSlices) and self._compiles(item):
            return None
        is_same = ops.dtype(item.variable) == item.dtype
        return fused.entry(item, ops.dtype(item.gradient)) if is_same else None

    def _run_fused(self, entry: fused.Fused, items: list[Item], numbers: State) -> None:
        recipe, rule = items[0].recipe, items[0].recipe.bind(numbers)

        def run_kernel() -> None:
            steps = (
                tf.cast(
                    self.stack([item.slots.get(COUNT, numbers["done"]) for item in items]),
                    items[0].dtype,
                )
                + 1
            )
            clipped = [
                _with_values(item, recipe.clipped(self.values(item.gradient), numbers))
                for item in items
            ]
            has_overflowed = getattr(tensorflow_fused, str(entry.tensorflow))(rule, clipped, steps)
            one = tf.constant(1, tf.int64)
            for item in items:
                if COUNT in item.slots:
                    self.increment(item.slots[COUNT], one)
            if has_overflowed is not None:
                whole = [item._replace(gradient=None) for item in items]
                self.when(
                    has_overflowed,
                    lambda: self._run_dense(tensorflow_fused.mend_overflow, whole, numbers),
                )

        def run_rule() -> None:
            if isinstance(items[0].gradient, tf.IndexedSlices):
                sparse.run_on_rows(
                    tasks.update, items[0], numbers, False, self.traits(items[0]).word
                )
            else:
                self._run_dense(tasks.update, items, numbers)

        if not recipe.decays or (recipe.takes_decay and "weight_decay" not in numbers):
            return run_kernel()
        # No kernel takes a weight decay, which may be set at any step. The rule does it in the same pass.
        tf.cond(numbers["weight_decay"] > 0, run_rule, run_kernel)

    def _run_on_rows(self, task: Task, item: Item, numbers: State) -> State:
        """The number of rows changes with each batch, so this is never compiled."""
        if (
            task is tasks.update
            and item.recipe.takes_decay
            and "weight_decay" in numbers
            and not self._lazy
        ):
            # All rows are decayed, though the rule leaves the others alone.
            whole = item._replace(gradient=None)
            self.when(
                numbers["weight_decay"] > 0, lambda: self._run_dense(tasks.decay, [whole], numbers)
            )
            numbers = {name: value for name, value in numbers.items() if name != "weight_decay"}
        entry = self._fused(task, item, numbers)
        if entry is None or not entry.takes_rows:
            return sparse.run_on_rows(task, item, numbers, self._inside_xla, self.traits(item).word)
        gradient = tf.IndexedSlices(item.gradient.values, sparse.after_forward_pass(item.gradient))
        self._run_fused(entry, [item._replace(gradient=gradient)], numbers)
        sparse.allow_plain_reads(item.variable)
        return {}

    def values(self, gradient: Any) -> Array:
        return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient

    def squared_norm(self, x: Array) -> Array:
        return 2 * tf.nn.l2_loss(x)  # One pass, where XLA on a CPU first writes the squares out.

    def accumulate(self, total: Any, gradient: Any) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            return super().accumulate(total, gradient)
        tf.raw_ops.ResourceScatterAdd(
            resource=total.handle, indices=gradient.indices, updates=gradient.values
        )

    def mark_rows(self, seen: Any, gradient: Any) -> None:
        if not isinstance(gradient, tf.IndexedSlices) or not seen.shape.rank:
            return super().mark_rows(seen, gradient)
        sparse.write_rows(seen, gradient.indices, tf.ones_like(gradient.indices, seen.dtype))

    def accumulated(self, item: Item, total: Any, seen: Any, count: int) -> Any:
        # Without a latest gradient to go by, a table is told from a dense variable by its flags alone.
        if not seen.shape.rank or not (
            item.gradient is None or isinstance(item.gradient, tf.IndexedSlices)
        ):
            return super().accumulated(item, total, seen, count)
        if self._inside_xla:
            rows = tf.where(seen > 0, tf.range(tf.size(seen)), sparse.PADDING)
            return tf.IndexedSlices(super().accumulated(item, total, seen, count), rows)
        rows = tf.cast(tf.where(seen > 0)[:, 0], tf.int32)
        return tf.IndexedSlices(self.unpacked(item, sparse.gather(total, rows)) / count, rows)

    def clear(self, total: Any, seen: Any, mean: Any) -> None:
        if not isinstance(mean, tf.IndexedSlices):
            return super().clear(total, seen, mean)
        sparse.write_rows(total, mean.indices, tf.zeros_like(mean.values, total.dtype))
        self.assign(seen, tf.zeros_like(seen))


@functools.cache
def _cpu_has_bfloat16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "bf16" in description.read_text()


def _with_values(item: Item, values: tf.Tensor) -> Item:
    has_rows = isinstance(item.gradient, tf.IndexedSlices)
    return item._replace(
        gradient=tf.IndexedSlices(values, item.gradient.indices) if has_rows else values
    )


def _check_shape(item: Item, shape: tf.TensorShape, expected: Any) -> None:
    if not shape.is_compatible_with(expected):
        raise ValueError(
            f"{item.path} has shape {item.variable.shape}, but its gradient has {shape}."
        )


def _is_on_cpu(item: Item) -> bool:
    """A v1 graph's variable may have no device yet. It then goes to a GPU if there is one."""
    return "CPU" in item.device.upper() if item.device else not tf.config.get_visible_devices("GPU")


def _beside(item: Item) -> Any:
    """Places work on a variable's device, so that a parameter server's state stays where it is."""
    return tf.device(item.device) if item.device else contextlib.nullcontext()
