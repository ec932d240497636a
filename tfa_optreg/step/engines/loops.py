"""The engine that runs a task as a native loop, for many variables in one op."""

import collections
import functools
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from typing import NamedTuple, Protocol, cast

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.step.backends import tensorflow_rows as sparse
from tfa_optreg.step.backends.tensorflow import TensorFlowBackend, device_of
from tfa_optreg.step.engines.base import Engine, Job, is_shareable
from tfa_optreg.step.native import program
from tfa_optreg.step.native.plans import Batch
from tfa_optreg.step.native.program import GRADIENT, WEIGHT, ArraySpec, Signature, Trace
from tfa_optreg.step.native.symbols import UNKNOWN_ROWS
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.tasks import Sums

# TensorFlow takes quadratic time to lock the operands' variables and slots.
MOST_OPERANDS_IN_AN_OP = 32

# An op waits for all its gradients, and so keeps them all in memory.
ELEMENTS_THAT_FILL_AN_OP = 2**22

# Loops get exp, log and the like from the C library, one element at a time. XLA's are faster.
MOST_ELEMENTS_FOR_SLOW_FUNCTIONS = 2**14


class LoopOp(Protocol):
    """The op, which `hosts` has registered with TensorFlow."""

    def takes(self, dtype: str) -> bool: ...

    def threads(self) -> int: ...

    def __call__(
        self, batch: Batch, handles: Sequence[tf.Tensor], tensors: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        """Gives the sums of all the batch's traces, as one vector."""


def is_own_cpu(device: str) -> bool:
    """A device of any other job may belong to another process, which lacks our code."""
    return device.startswith("/job:localhost/") and "/device:CPU:" in device


class _Traced(NamedTuple):
    operand: Operand
    trace: Trace


class LoopsEngine(Engine):
    """Takes dense gradients, and sparse ones whose other rows stay as they are.

    Args:
        backend: The step's.
        op: What runs the loops.
        xla: Is left the updates that it does faster.
        compiled_code: Where the optimizer keeps what has been compiled for it.
    """

    def __init__(
        self,
        backend: TensorFlowBackend,
        op: LoopOp,
        xla: Engine,
        compiled_code: MutableMapping[Hashable, object],
    ) -> None:
        self._backend = backend
        self._op = op
        self._xla = xla
        self._compiled_code = compiled_code

    def accepts(self, job: Job, operand: Operand) -> bool:
        if not is_own_cpu(device_of(operand.variable)):
            return False
        suits_rows = self._backend.runs_on_rows(job.task, operand) and not operand.ambiguous_slots
        if sparse.is_sparse(operand.gradient) and not suits_rows:
            return False
        trace = self._trace(job, operand)
        if trace is None or not all(map(self._op.takes, trace.program.dtypes)):
            return False
        is_slow = trace.program.has_slow_functions
        is_large = trace.elements > MOST_ELEMENTS_FOR_SLOW_FUNCTIONS
        return not (is_slow and is_large and self._xla.accepts(job, operand))

    def gains_from_joining(self, job: Job, operand: Operand) -> bool:
        return self.accepts(job, operand)

    def _trace(self, job: Job, operand: Operand) -> Trace | None:
        signature = _signature(job, operand)
        if signature not in self._compiled_code:
            make = _shared_trace if is_shareable(signature.formula) else _trace_if_expressible
            self._compiled_code[signature] = make(signature)
        return cast(Trace | None, self._compiled_code[signature])

    def run(self, job: Job, operands: Sequence[Operand]) -> list[Sums]:
        numbers = tf.stack(list(job.arrays.values()))
        alike = collections.defaultdict(list)
        sums = []
        for operand in operands:
            traced = _Traced(operand, cast(Trace, self._trace(job, operand)))
            if sparse.is_sparse(operand.gradient):
                with self._backend.beside(operand):
                    sums.append(self._run_on_rows(job, traced, numbers))
            else:
                alike[device_of(operand.variable), traced.trace.sum_names].append(traced)
        for group in alike.values():
            with self._backend.beside(group[0].operand):
                sums += [self._run_on_whole(job, batch, numbers) for batch in _in_batches(group)]
        return sums

    def _run_on_whole(self, job: Job, batch: Sequence[_Traced], numbers: tf.Tensor) -> Sums:
        gradients = [operand.gradient for operand, trace in batch if trace.gradient is not None]
        return self._call(job, batch, [numbers, *gradients])

    def _run_on_rows(self, job: Job, traced: _Traced, numbers: tf.Tensor) -> Sums:
        operand = traced.operand
        # The op sums repeated rows itself. A graph then drops the ops that would have done so.
        gradient = operand.gradient if operand.given_rows is None else operand.given_rows
        table_rows, *row_shape = ops.shape(operand.variable)
        values = _with_shape(tf.cast(gradient.values, job.dtype), [None, *row_shape])
        rows = _with_shape(tf.cast(gradient.indices, "int64"), [None])
        sums = self._call(job, [traced], [numbers, values, rows], table_rows)
        sparse.allow_plain_reads(operand.variable)
        return sums

    def _call(
        self, job: Job, batch: Sequence[_Traced], tensors: list[tf.Tensor], table_rows: int = 0
    ) -> Sums:
        traces = tuple(trace for _, trace in batch)
        request = Batch(traces, job.dtype, len(job.numbers), self._op.threads(), table_rows)
        handles = []
        for operand, trace in batch:
            variables = {WEIGHT: operand.variable, **operand.slots}
            handles += [cast(tf.Variable, variables[spec.name]).handle for spec in trace.variables]
        each_sum = self._op(request, handles, tensors)
        names = traces[0].sum_names
        if not names:
            return {}
        joint_sums = tf.reduce_sum(tf.reshape(each_sum, (len(traces), len(names))), axis=0)
        return dict(zip(names, tf.unstack(joint_sums), strict=True))


def _with_shape(x: tf.Tensor, shape: list[int | None]) -> tf.Tensor:
    """The op checks only how many elements there are, and a graph may not know their shape."""
    return x if x.shape.is_subtype_of(tf.TensorShape(shape)) else tf.ensure_shape(x, shape)


def _in_batches(alike: Sequence[_Traced]) -> Iterator[list[_Traced]]:
    """One for each op. They keep the order of the layers, in which their gradients arrive."""
    batch: list[_Traced] = []
    elements = 0
    for traced in alike:
        batch.append(traced)
        elements += traced.trace.elements
        if len(batch) == MOST_OPERANDS_IN_AN_OP or elements >= ELEMENTS_THAT_FILL_AN_OP:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch


def _signature(job: Job, operand: Operand) -> Signature:
    is_lazy = sparse.is_sparse(operand.gradient)
    weight = _spec(WEIGHT, operand.variable, is_lazy)
    arrays = [weight] if operand.reads_weight else []
    if operand.gradient is not None:
        dtype = job.dtype if is_lazy else ops.dtype(operand.gradient)
        arrays.append(ArraySpec(GRADIENT, dtype, weight.sizes))
    for name, slot in operand.slots.items():
        arrays.append(_spec(name, slot, is_lazy and name in operand.row_slots))
    formula = operand.formula.for_cache
    return Signature(job.task, formula, tuple(job.numbers), job.dtype, weight.sizes, tuple(arrays))


def _spec(name: str, x: Array, only_some_rows: bool) -> ArraySpec:
    sizes = ops.shape(x)
    return ArraySpec(name, ops.dtype(x), (UNKNOWN_ROWS, *sizes[1:]) if only_some_rows else sizes)


def _trace_if_expressible(signature: Signature) -> Trace | None:
    if not all(maths.compiles() for maths in signature.formula.maths()):
        return None
    try:
        # A user's rule may call TensorFlow itself, and those ops must not land in the step.
        with tf.Graph().as_default():
            return program.trace(signature)
    except Exception:
        # If the fault is the rule's own, the next engine meets it too, and raises it.
        return None


_shared_trace = functools.lru_cache(maxsize=1024)(_trace_if_expressible)
