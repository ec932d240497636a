"""Sparse gradients in TensorFlow: summing repeated rows, and running a task on rows alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.rules.base import State
from tfa_optreg.step.tasks import DeviceTraits, Item, Task, perform

# A row that XLA leaves out when it writes.
PADDING = -1


def range_check(gradient: tf.IndexedSlices, item: Item) -> Any:
    """An op that raises for a row outside the variable."""
    low, high = tf.reduce_min(gradient.indices), tf.reduce_max(gradient.indices)
    size = ops.shape(item.variable)[0]
    message = (
        f"A gradient of {item.path} has a row outside [0, {size}). Its lowest and highest rows: "
    )
    return tf.raw_ops.Assert(condition=(low >= 0) & (high < size), data=[message, low, high])


def sum_repeated_rows(gradient: tf.IndexedSlices, item: Item) -> tf.IndexedSlices:
    rows, positions = tf.unique(gradient.indices)
    shape = [tf.size(rows), *ops.shape(item.variable)[1:]]
    values = tf.scatter_nd(
        positions[:, None], tf.cast(gradient.values, item.dtype), shape
    )  # Beats a segment sum.
    values.set_shape([None, *ops.shape(item.variable)[1:]])
    return tf.IndexedSlices(values, rows)


def sum_repeated_rows_padded(gradient: tf.IndexedSlices, item: Item) -> tf.IndexedSlices:
    """The same for XLA, some versions of which miscompile sizes that depend on data.

    The number of rows stays as given. Spare ones, and those outside the variable, are zeros in the row PADDING.
    """
    indices, count = gradient.indices, tf.size(gradient.indices)
    indices = tf.where(
        (indices >= 0) & (indices < ops.shape(item.variable)[0]),
        indices,
        tf.cast(PADDING, indices.dtype),
    )
    order = tf.argsort(indices)
    indices, values = (
        tf.gather(indices, order),
        tf.gather(tf.cast(gradient.values, item.dtype), order),
    )
    previous = tf.pad(indices, [[1, 0]], constant_values=PADDING)[:-1]
    positions = (
        tf.cumsum(tf.cast(indices > previous, tf.int32)) - 1
    )  # Dropped rows sort first, and get -1.
    rows = tf.maximum(tf.math.unsorted_segment_max(indices, positions, count), PADDING)
    return tf.IndexedSlices(tf.math.unsorted_segment_sum(values, positions, count), rows)


def densify(gradient: tf.IndexedSlices, variable: tf.Variable) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, ops.shape(variable)[0])


@contextlib.contextmanager
def _padding_known(rows: tf.Tensor) -> Iterator[None]:
    """Notes the real rows on the graph. Reductions in `ops` leave the others out of arrays of unknown length."""
    rows.graph.tfa_optreg_real_rows = rows > PADDING
    try:
        yield
    finally:
        del rows.graph.tfa_optreg_real_rows


def _of_unknown_length(values: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.PlaceholderWithDefault(input=values, shape=[None, *values.shape[1:]])


def run_on_rows(task: Task, item: Item, numbers: State, inside_xla: bool, word: str) -> State:
    """Performs a task as if the gradient's rows were the whole variable."""
    if item.unplaced:
        raise ValueError(
            f"A lazy step cannot tell whether {item.unplaced} of {item.path} follow its rows. "
            "Declare such a slot by the axes that it keeps, as in Slot(name, axes=(0,))."
        )
    rows = after_forward_pass(item.gradient)

    def read_rows(variable: tf.Variable) -> tf.Tensor:
        values = gather(variable, rows)
        if not inside_xla:
            return values
        is_real = tf.reshape(rows > PADDING, [-1] + [1] * (values.shape.rank - 1))
        return _of_unknown_length(tf.where(is_real, values, tf.zeros_like(values)))

    slots = {
        name: read_rows(slot) if name in item.by_row else slot.read_value()
        for name, slot in item.slots.items()
    }
    with _padding_known(rows) if inside_xla else contextlib.nullcontext():
        gradient = _of_unknown_length(item.gradient.values) if inside_xla else item.gradient.values
        result = perform(
            task,
            item.recipe,
            read_rows(item.variable),
            gradient,
            slots,
            numbers,
            DeviceTraits(word=word),
        )
    for name, value in result.slots.items():
        if name in item.by_row:
            write_rows(item.slots[name], rows, value)
        else:
            item.slots[name].assign(value, read_value=False)
    if result.weight is not None:
        write_rows(item.variable, rows, result.weight)
    if not inside_xla:
        allow_plain_reads(item.variable)
    return result.sums


def after_forward_pass(gradient: tf.IndexedSlices) -> tf.Tensor:
    """The gradient's rows. Sparse access copies the table if the forward pass still holds it."""
    with tf.control_dependencies([gradient.values]):
        return tf.identity(gradient.indices)


def allow_plain_reads(variable: tf.Variable) -> None:
    """After sparse access TensorFlow copies the whole table for each plain read, such as Keras 3's lookup."""
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


def gather(variable: tf.Variable, rows: tf.Tensor) -> tf.Tensor:
    # Through the handle, because a TPU's variables have no `sparse_read`.
    values = tf.raw_ops.ResourceGather(resource=variable.handle, indices=rows, dtype=variable.dtype)
    values.set_shape([None, *ops.shape(variable)[1:]])
    return values


def write_rows(variable: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> None:
    # The method of the same name adds a read of the whole variable to the graph.
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=values)
