"""The engine for sparse gradients in TensorFlow: the task sees their rows as the whole variable.

The number of rows changes with each batch, so this engine compiles nothing itself.
"""

from collections.abc import Sequence

import tensorflow as tf

from tfa_optreg.arrays import padding
from tfa_optreg.step.backends import tensorflow_rows as sparse
from tfa_optreg.step.backends.tensorflow import TensorFlowBackend
from tfa_optreg.step.engines.base import Engine, Job
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.perform import perform
from tfa_optreg.step.tasks import Inputs, Result, Sums


class RowsEngine(Engine):
    def __init__(self, backend: TensorFlowBackend) -> None:
        self._backend = backend

    def accepts(self, job: Job, operand: Operand) -> bool:
        return self._backend.runs_on_rows(job.task, operand)

    def run(self, job: Job, operands: Sequence[Operand]) -> list[Sums]:
        sums = []
        for operand in operands:
            with self._backend.beside(operand):
                sums.append(self._run_one(job, operand))
        return sums

    def _run_one(self, job: Job, operand: Operand) -> Sums:
        if operand.ambiguous_slots:
            raise ValueError(
                f"A lazy step cannot tell whether {operand.ambiguous_slots} of {operand.path} "
                "follow its rows. "
                "Declare such a slot by the axes that it keeps, as in Slot(name, axes=(0,))."
            )
        rows = sparse.rows_after_forward_pass(operand.gradient)
        inputs = self._inputs(job, operand, rows)
        is_real = rows > sparse.PADDING if self._backend.inside_xla else None
        with padding.only_rows(is_real):
            result = perform(job.task, operand.formula, inputs, self._backend.bits_dtype(operand))
        self._store(operand, rows, result)
        return result.sums

    def _inputs(self, job: Job, operand: Operand, rows: tf.Tensor) -> Inputs:
        state = {}
        for name, slot in operand.slots.items():
            has_rows = name in operand.row_slots
            state[name] = self._read_rows(slot, rows) if has_rows else self._backend.read(slot)
        gradient = operand.gradient.values
        if self._backend.inside_xla:
            gradient = _with_unknown_row_count(gradient)
        return Inputs(self._read_rows(operand.variable, rows), gradient, state, job.arrays)

    def _read_rows(self, variable: tf.Variable, rows: tf.Tensor) -> tf.Tensor:
        values = sparse.read_rows(variable, rows)
        if not self._backend.inside_xla:
            return values
        zero_padded = tf.where(sparse.is_real(rows, values), values, tf.zeros_like(values))
        return _with_unknown_row_count(zero_padded)

    def _store(self, operand: Operand, rows: tf.Tensor, result: Result) -> None:
        for name, value in result.slots.items():
            if name in operand.row_slots:
                sparse.write_rows(operand.slots[name], rows, value)
            else:
                self._backend.assign(operand.slots[name], value)
        if result.weight is not None:
            sparse.write_rows(operand.variable, rows, result.weight)
        if not self._backend.inside_xla:
            sparse.allow_plain_reads(operand.variable)


def _with_unknown_row_count(values: tf.Tensor) -> tf.Tensor:
    """Marks an array as one whose padding reductions must leave out. See `arrays.padding`."""
    return tf.raw_ops.PlaceholderWithDefault(input=values, shape=[None, *values.shape[1:]])
