"""The backend for TensorFlow. It works on plain resource variables, not distributed ones."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Op
from tfa_optreg.step import tasks
from tfa_optreg.step.backends import tensorflow_rows as sparse
from tfa_optreg.step.backends.base import Backend, Scope, sound_alarm, wrong_shape
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.tasks import Task


class Devices(Protocol):
    """What the machine's devices can do. Only private names tell, so `hosts` answers."""

    def xla_works(self, device: str) -> bool: ...


class TensorFlowBackend(Backend):
    """Serves eager code, functions and v1 graphs.

    Attributes:
        inside_xla: Whether the caller is itself being compiled.
    """

    name = "tensorflow"

    def __init__(self, devices: Devices, inside_xla: bool, in_v1_graph: bool) -> None:
        super().__init__(tf.convert_to_tensor)
        self.devices = devices
        self.inside_xla = inside_xla
        self._in_v1_graph = in_v1_graph

    def squared_norm(self, x: Array) -> Array:
        return 2 * tf.nn.l2_loss(x)  # One op, which does not write the squares out.

    # Assigning

    def assign(self, variable: tf.Variable, value: Array) -> None:
        variable.assign(value, read_value=False)

    def increment(self, counter: tf.Variable, amount: Array = 1) -> None:
        # This is atomic, for workers that share a parameter server.
        counter.assign_add(amount, read_value=False)

    def copy_if(self, condition: Array, variable: tf.Variable, slot: tf.Variable) -> None:
        super().copy_if(condition, variable, slot)
        if self.inside_xla:
            # This writes the value that the variable already has. If the loop in `when` only read
            # the variable, XLA would copy it at every step.
            copy = self.read(slot, ops.dtype(variable))
            self.assign(variable, tf.where(condition, copy, self.read(variable)))

    # Control

    def when(self, condition: Array, action: Callable[[], object]) -> None:
        def as_branch() -> None:
            action()

        def as_loop_that_runs_once(_: tf.Tensor) -> list[tf.Tensor]:
            action()
            return [tf.constant(False)]

        if self.inside_xla:
            # XLA copies every variable that a branch touches, but a loop works in place.
            tf.while_loop(lambda goes_on: goes_on, as_loop_that_runs_once, [condition])
        else:
            tf.cond(condition, as_branch, lambda: None)

    def alarm(self, condition: Array, message: str, is_error: bool) -> None:
        def warn() -> None:
            sound_alarm(message, is_error=False)

        if tf.executing_eagerly():
            super().alarm(condition, message, is_error)
        elif self.inside_xla:
            pass  # No message gets out of XLA, so `training/skips.py` watches from outside.
        elif is_error:
            tf.raw_ops.Assert(condition=~condition, data=[message])
        elif tf.distribute.has_strategy():  # The step may run in another process.
            self.when(condition, lambda: tf.print(f"WARNING: {message}"))
        else:
            self.when(condition, lambda: tf.numpy_function(warn, [], []))

    def in_order(self, work: Callable[[], object]) -> Callable[[], Op]:
        """A v1 graph runs ops in any order, but a function inside it keeps that of its code."""
        if not self._in_v1_graph:
            return work

        def with_output() -> tf.Tensor:
            work()
            return tf.constant(True)

        return tf.function(with_output, autograph=False)

    def after(self, values: Sequence[Array]) -> Scope:
        return tf.control_dependencies(values)

    def once_written(self, operand: Operand) -> list[Array]:
        if self.inside_xla:
            return []
        variables: list[tf.Variable] = [operand.variable, *operand.slots.values()]
        # This op waits for earlier writes as a read would, but holds no value.
        return [variable.is_initialized(name="written") for variable in variables]

    # Devices

    def beside(self, operand: Operand) -> Scope:
        """So that a parameter server's state stays where it is."""
        device = device_of(operand.variable)
        return tf.device(device) if device else contextlib.nullcontext()

    def bits_dtype(self, operand: Operand) -> str:
        # Beside a GPU, TensorFlow does int32 arithmetic on the CPU, and would copy slots there.
        return "int32" if self.inside_xla or _is_on_cpu(operand.variable) else "int64"

    # Gradients

    @contextlib.contextmanager
    def checked(self, operands: Sequence[Operand]) -> Iterator[list[Operand]]:
        with_rows = [operand for operand in operands if sparse.is_sparse(operand.gradient)]
        # XLA drops assertions, so there a row outside the variable becomes padding.
        range_checks = [] if self.inside_xla else list(map(sparse.range_check, with_rows))
        with tf.control_dependencies(range_checks), super().checked(operands) as checked:
            yield checked

    def _with_checked_gradient(self, operand: Operand) -> Operand:
        if operand.gradient is None:
            return operand
        shape = ops.shape(operand.variable)
        if sparse.is_sparse(operand.gradient):
            _check_shape(operand, operand.gradient.values, [None, *shape[1:]])
            if operand.is_lazy:
                _check_runs_on_rows(operand)
            if self.inside_xla:
                return operand.with_gradient(sparse.sum_repeated_rows_padded(operand))
            summed = sparse.sum_repeated_rows(operand)
            return operand._replace(gradient=summed, given_rows=operand.gradient)
        gradient = tf.convert_to_tensor(operand.gradient, dtype_hint=operand.dtype)
        _check_shape(operand, gradient, shape)
        if not gradient.shape.is_fully_defined():
            gradient = tf.ensure_shape(gradient, shape)
        return operand.with_gradient(gradient)

    def prepared(self, task: Task, operand: Operand) -> Operand:
        """Makes a sparse gradient dense, if the task must see the whole weight."""
        needs_dense = operand.reads_weight and not self.runs_on_rows(task, operand)
        if not sparse.is_sparse(operand.gradient) or not needs_dense:
            return operand
        with self.beside(operand):
            return operand.with_gradient(sparse.densified(operand))

    def runs_on_rows(self, task: Task, operand: Operand) -> bool:
        if not sparse.is_sparse(operand.gradient):
            return False
        if operand.is_lazy or task is tasks.accumulate:
            return True
        formula = operand.formula
        leaves_other_rows = formula.rule.ignores_zero_gradients() and not formula.transforms
        return task is tasks.update and leaves_other_rows

    def moving_rows(self, operand: Operand) -> Array:
        if not self.runs_on_rows(tasks.update, operand):
            return None
        rows = sparse.rows_after_forward_pass(operand.gradient)
        values = tf.cast(sparse.read_rows(operand.variable, tf.maximum(rows, 0)), "float32")
        if not self.inside_xla:
            sparse.allow_plain_reads(operand.variable)
        return values * tf.cast(sparse.is_real(rows, values), "float32")

    def values_of(self, gradient: Gradient) -> Array:
        return gradient.values if sparse.is_sparse(gradient) else gradient

    def scaled(self, gradient: Gradient, factor: Array) -> Gradient:
        if not sparse.is_sparse(gradient):
            return super().scaled(tf.convert_to_tensor(gradient), factor)
        values = super().scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)

    # Accumulation

    def add_to(self, total: tf.Variable, gradient: Gradient) -> None:
        if sparse.is_sparse(gradient):
            sparse.add_to_rows(total, gradient.indices, gradient.values)
        else:
            super().add_to(total, gradient)

    def mark_rows(self, rows: tf.Variable, gradient: Gradient) -> None:
        if sparse.is_sparse(gradient) and rows.shape.rank:
            sparse.write_rows(rows, gradient.indices, tf.ones_like(gradient.indices, rows.dtype))
        else:
            super().mark_rows(rows, gradient)

    def accumulated_mean(
        self, operand: Operand, total: tf.Variable, rows: tf.Variable, batches: Array
    ) -> Gradient:
        has_flag_for_each_row = bool(rows.shape.rank)
        # Without a latest gradient to go by, the earlier ones may have been sparse.
        may_be_sparse = operand.gradient is None or sparse.is_sparse(operand.gradient)
        refuses_rows = _needing_whole_variable(operand) or operand.ambiguous_slots
        if not has_flag_for_each_row or not may_be_sparse or refuses_rows:
            return super().accumulated_mean(operand, total, rows, batches)
        if self.inside_xla:
            indices = tf.where(rows > 0, tf.range(tf.size(rows)), sparse.PADDING)
            whole = super().accumulated_mean(operand, total, rows, batches)
            return tf.IndexedSlices(whole, indices)
        indices = tf.cast(tf.where(rows > 0)[:, 0], tf.int32)
        sums = self._unpacked_total(operand, sparse.read_rows(total, indices))
        return tf.IndexedSlices(sums / batches, indices)

    def clear_accumulated(self, total: tf.Variable, rows: tf.Variable, mean: Gradient) -> None:
        if not sparse.is_sparse(mean):
            super().clear_accumulated(total, rows, mean)
            return
        sparse.write_rows(total, mean.indices, tf.zeros_like(mean.values, total.dtype))
        self.assign(rows, tf.zeros_like(rows))


def device_of(variable: tf.Variable) -> str:
    """Empty in a v1 graph that has not placed the variable yet."""
    return str(variable.device)


def _is_on_cpu(variable: tf.Variable) -> bool:
    device = device_of(variable)
    if device:
        return "CPU" in device.upper()
    return not tf.config.get_visible_devices("GPU")  # The graph will choose a GPU if there is one.


def _needing_whole_variable(operand: Operand) -> list[str]:
    return [each.name for each in operand.formula.transforms if not each.transform.supports_lazy]


def _check_runs_on_rows(operand: Operand) -> None:
    names = _needing_whole_variable(operand)
    if names:
        raise ValueError(
            f"{names[0]} needs the whole of {operand.path}, but a lazy step sees only the rows in "
            'the batch. Leave that variable out, as with only="@matrices", or pass '
            "lazy_update=False."
        )


def _check_shape(operand: Operand, gradient: tf.Tensor, expected: Sequence[int | None]) -> None:
    if not gradient.shape.is_compatible_with(expected):
        raise wrong_shape(operand, gradient.shape)
