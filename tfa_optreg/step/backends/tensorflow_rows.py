"""TensorFlow's sparse gradients, and access to some of a variable's rows."""

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.protocols import Op
from tfa_optreg.step.operand import Operand

# The index of a row that is only padding. XLA leaves such a row out when it writes.
PADDING = -1


def is_sparse(gradient: object) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def range_check(operand: Operand) -> Op:
    """An op that raises if the gradient has a row outside the variable."""
    lowest = tf.reduce_min(operand.gradient.indices)
    highest = tf.reduce_max(operand.gradient.indices)
    size = ops.shape(operand.variable)[0]
    message = (
        f"A gradient of {operand.path} has a row outside [0, {size}). Its lowest and highest rows: "
    )
    is_inside = (lowest >= 0) & (highest < size)
    return tf.raw_ops.Assert(condition=is_inside, data=[message, lowest, highest])


def sum_repeated_rows(operand: Operand) -> tf.IndexedSlices:
    """The gradient with each row once."""
    rows, positions = tf.unique(operand.gradient.indices)
    row_shape = ops.shape(operand.variable)[1:]
    values = tf.cast(operand.gradient.values, operand.dtype)
    # This is faster than a segment sum.
    sums = tf.scatter_nd(positions[:, None], values, [tf.size(rows), *row_shape])
    sums.set_shape([None, *row_shape])
    return tf.IndexedSlices(sums, rows)


def sum_repeated_rows_padded(operand: Operand) -> tf.IndexedSlices:
    """The same for XLA, some versions of which miscompile sizes that depend on data.

    The number of rows stays as given. Spare ones, and those outside the variable, become padding.
    """
    indices = operand.gradient.indices
    count = tf.size(indices)
    is_inside = (indices >= 0) & (indices < ops.shape(operand.variable)[0])
    indices = tf.where(is_inside, indices, tf.cast(PADDING, indices.dtype))

    order = tf.argsort(indices)
    indices = tf.gather(indices, order)
    values = tf.gather(tf.cast(operand.gradient.values, operand.dtype), order)

    previous = tf.pad(indices, [[1, 0]], constant_values=PADDING)[:-1]
    begins_new_row = tf.cast(indices > previous, tf.int32)
    # Padding sorts first, and so gets the position -1, which a segment's sum leaves out.
    positions = tf.cumsum(begins_new_row) - 1
    rows = tf.maximum(tf.math.unsorted_segment_max(indices, positions, count), PADDING)
    return tf.IndexedSlices(tf.math.unsorted_segment_sum(values, positions, count), rows)


def densified(operand: Operand) -> tf.Tensor:
    gradient = operand.gradient
    row_count = ops.shape(operand.variable)[0]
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
