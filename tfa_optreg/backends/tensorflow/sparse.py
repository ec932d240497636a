"""TensorFlow's sparse gradients, access to some of a variable's rows, and the engine for those."""

from collections.abc import Sequence

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.backends.tensorflow.variables import inside_xla
from tfa_optreg.ops import libraries
from tfa_optreg.protocols import Op
from tfa_optreg.step.param import Param
from tfa_optreg.step.step import Engine, Job
from tfa_optreg.step.tasks import Inputs, Result, Sums, perform

# The index of a row that is only padding. XLA leaves such a row out when it writes.
PADDING = -1


def is_sparse(gradient: object) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def range_check(param: Param) -> Op:
    """An op that raises if the gradient has a row outside the variable."""
    lowest = tf.reduce_min(param.gradient.indices)
    highest = tf.reduce_max(param.gradient.indices)
    size = ops.shape(param.variable)[0]
    message = (
        f"A gradient of {param.path} has a row outside [0, {size}). Its lowest and highest rows: "
    )
    is_inside = (lowest >= 0) & (highest < size)
    return tf.raw_ops.Assert(condition=is_inside, data=[message, lowest, highest])


def sum_repeated_rows(param: Param) -> tf.IndexedSlices:
    """The gradient with each row once."""
    rows, positions = tf.unique(param.gradient.indices)
    row_shape = ops.shape(param.variable)[1:]
    values = tf.cast(param.gradient.values, param.dtype)
    # This is faster than a segment sum.
    sums = tf.scatter_nd(positions[:, None], values, [tf.size(rows), *row_shape])
    sums.set_shape([None, *row_shape])
    return tf.IndexedSlices(sums, rows)


def sum_repeated_rows_padded(param: Param) -> tf.IndexedSlices:
    """The same for XLA, some versions of which miscompile sizes that depend on data.

    The number of rows stays as given. Spare ones, and those outside the variable, become padding.
    """
    indices = param.gradient.indices
    count = tf.size(indices)
    is_inside = (indices >= 0) & (indices < ops.shape(param.variable)[0])
    indices = tf.where(is_inside, indices, tf.cast(PADDING, indices.dtype))

    order = tf.argsort(indices)
    indices = tf.gather(indices, order)
    values = tf.gather(tf.cast(param.gradient.values, param.dtype), order)

    previous = tf.pad(indices, [[1, 0]], constant_values=PADDING)[:-1]
    begins_new_row = tf.cast(indices > previous, tf.int32)
    # Padding sorts first, and so gets the position -1, which a segment's sum leaves out.
    positions = tf.cumsum(begins_new_row) - 1
    rows = tf.maximum(tf.math.unsorted_segment_max(indices, positions, count), PADDING)
    return tf.IndexedSlices(tf.math.unsorted_segment_sum(values, positions, count), rows)


def densified(param: Param) -> tf.Tensor:
    gradient = param.gradient
    row_count = ops.shape(param.variable)[0]
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, row_count)


def rows_after_forward_pass(gradient: tf.IndexedSlices) -> tf.Tensor:
    """The gradient's rows, once it is computed.

    Access by rows would copy the whole table if the forward pass were still reading it.
    """
    with tf.control_dependencies([gradient.values]):
        return tf.identity(gradient.indices)


def allow_plain_reads(variable: tf.Variable) -> None:
    """After access by rows, TensorFlow would copy the table for each plain read, as in Keras 3."""
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


def is_real(rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Whether each row is more than padding, in a shape that broadcasts to `like`."""
    further_axes = [1] * (like.shape.rank - 1)
    return tf.reshape(rows > PADDING, [-1, *further_axes])


def read_rows(variable: tf.Variable, rows: tf.Tensor) -> tf.Tensor:
    # Through the handle, because a TPU's variables have no `sparse_read`.
    values = tf.raw_ops.ResourceGather(resource=variable.handle, indices=rows, dtype=variable.dtype)
    values.set_shape([None, *ops.shape(variable)[1:]])
    return values


def write_rows(variable: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> None:
    # The method `scatter_update` would add a read of the whole variable to the graph.
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=values)


def add_to_rows(variable: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> None:
    tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=rows, updates=values)


class RowsEngine(Engine):
    """The task sees a sparse gradient's rows as the whole variable.

    The number of rows changes with each batch, so this engine compiles nothing itself.
    """

    def accepts(self, job: Job, param: Param) -> bool:
        return job.backend.runs_on_rows(job.task, param)

    def run(self, job: Job, params: Sequence[Param]) -> list[Sums]:
        sums = []
        for param in params:
            with job.backend.beside(param):
                sums.append(self._run_one(job, param))
        return sums

    def _run_one(self, job: Job, param: Param) -> Sums:
        if param.ambiguous_slots:
            raise ValueError(
                f"A lazy step cannot tell whether {param.ambiguous_slots} of {param.path} "
                "follow its rows. "
                "Declare such a slot by the axes that it keeps, as in Slot(name, axes=(0,))."
            )
        rows = rows_after_forward_pass(param.gradient)
        inputs = self._inputs(job, param, rows)
        is_real = rows > PADDING if inside_xla() else None
        with libraries.only_rows(is_real):
            result = perform(job.task, param.formula, inputs, job.backend.bits_dtype(param))
        self._store(job, param, rows, result)
        return result.sums

    def _inputs(self, job: Job, param: Param, rows: tf.Tensor) -> Inputs:
        state = {}
        for name, slot in param.slots.items():
            has_rows = param.has_rows(name)
            state[name] = self._read_rows(slot, rows) if has_rows else job.backend.read(slot)
        gradient = param.gradient.values
        if inside_xla():
            gradient = _with_unknown_row_count(gradient)
        return Inputs(self._read_rows(param.variable, rows), gradient, state, job.arrays)

    def _read_rows(self, variable: tf.Variable, rows: tf.Tensor) -> tf.Tensor:
        values = read_rows(variable, rows)
        if not inside_xla():
            return values
        zero_padded = tf.where(is_real(rows, values), values, tf.zeros_like(values))
        return _with_unknown_row_count(zero_padded)

    def _store(self, job: Job, param: Param, rows: tf.Tensor, result: Result) -> None:
        for name, value in result.slots.items():
            if param.has_rows(name):
                write_rows(param.slots[name], rows, value)
            else:
                job.backend.assign(param.slots[name], value)
        if result.weight is not None:
            write_rows(param.variable, rows, result.weight)
        if not inside_xla():
            allow_plain_reads(param.variable)


def _with_unknown_row_count(values: tf.Tensor) -> tf.Tensor:
    """Marks an array as one whose padding reductions must leave out. See `libraries.only_rows`."""
    return tf.raw_ops.PlaceholderWithDefault(input=values, shape=[None, *values.shape[1:]])
