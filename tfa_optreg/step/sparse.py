"""Sparse gradients in TensorFlow: summing repeated rows, and running a task on rows alone."""

from typing import Any

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.rules.base import State
from tfa_optreg.step.tasks import Item, Task, perform


def range_check(gradient: tf.IndexedSlices, item: Item) -> Any:
    """An op that raises for a row outside the variable."""
    low, high = tf.reduce_min(gradient.indices), tf.reduce_max(gradient.indices)
    size = ops.shape(item.variable)[0]
    message = f"A gradient of {item.path} has a row outside [0, {size}). Its lowest and highest rows: "
    return tf.raw_ops.Assert(condition=(low >= 0) & (high < size), data=[message, low, high])


def without_outside_rows(gradient: tf.IndexedSlices, size: int) -> tf.IndexedSlices:
    """For XLA, which cannot raise, and would read the nearest row instead."""
    inside = (gradient.indices >= 0) & (gradient.indices < size)
    # They become zeros in a row that is there anyway: XLA's `unique` reads past the end of a masked vector.
    present = tf.reduce_max(tf.where(inside, gradient.indices, -tf.ones_like(gradient.indices)))
    is_kept = tf.reshape(inside, [-1] + [1] * (gradient.values.shape.rank - 1))
    values = tf.where(is_kept, gradient.values, tf.zeros_like(gradient.values))
    return tf.IndexedSlices(values, tf.where(inside, gradient.indices, present))


def sum_repeated_rows(gradient: tf.IndexedSlices, item: Item, inside_xla: bool) -> tf.IndexedSlices:
    rows, positions = tf.unique(gradient.indices)
    count = tf.size(gradient.indices if inside_xla else rows)
    values = tf.math.unsorted_segment_sum(tf.cast(gradient.values, item.dtype), positions, count)
    if inside_xla:  # Older XLA must see that there are as many values as rows, so count along `rows` itself.
        values = tf.gather(values, tf.cumsum(tf.cast(tf.equal(rows, rows), tf.int32), exclusive=True))
    values.set_shape([None, *ops.shape(item.variable)[1:]])
    return tf.IndexedSlices(values, rows)


def densify(gradient: tf.IndexedSlices, variable: tf.Variable) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, ops.shape(variable)[0])


def run_on_rows(task: Task, item: Item, numbers: State, inside_xla: bool) -> State:
    """Performs a task as if the gradient's rows were the whole variable."""
    # Sparse access copies the table if the forward pass still holds it, so wait for the gradient.
    with tf.control_dependencies([item.gradient.values]):
        rows = tf.identity(item.gradient.indices)
    slots = {n: slot.sparse_read(rows) if n in item.by_row else slot.read_value() for n, slot in item.slots.items()}
    result = perform(task, item.recipe, item.variable.sparse_read(rows), item.gradient.values, slots, numbers)
    for name, value in result.slots.items():
        if name in item.by_row:
            write_rows(item.slots[name], rows, value)
        else:
            item.slots[name].assign(value, read_value=False)
    if result.weight is not None:
        write_rows(item.variable, rows, result.weight)
    if not inside_xla:
        # After sparse access TensorFlow copies the whole table for each plain read, such as Keras 3's lookup.
        tf.raw_ops.DisableCopyOnRead(resource=item.variable.handle)
    return result.sums


def write_rows(variable: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> None:
    # The method of the same name adds a read of the whole variable to the graph.
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=values)
