"""The engine that runs a task as a native loop, for many variables in one op."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, cast

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.backends.tensorflow import sparse
from tfa_optreg.backends.tensorflow.native import program
from tfa_optreg.backends.tensorflow.native.plans import Batch
from tfa_optreg.backends.tensorflow.native.program import (
    GRADIENT,
    WEIGHT,
    ArraySpec,
    Signature,
    Trace,
)
from tfa_optreg.backends.tensorflow.native.symbols import UNKNOWN_ROWS
from tfa_optreg.backends.tensorflow.variables import device_of
from tfa_optreg.ops import Array
from tfa_optreg.step.param import Param
from tfa_optreg.step.step import CompiledCode, Engine, Job, is_shareable
from tfa_optreg.step.tasks import Sums

# TensorFlow takes quadratic time to lock the params' variables and slots.
MOST_PARAMS_IN_AN_OP = 32

# An op waits for all its gradients, and so keeps them all in memory.
ELEMENTS_THAT_FILL_AN_OP = 2**22

# Loops get exp, log and the like from the C library, one element at a time. XLA's are faster.
MOST_ELEMENTS_FOR_SLOW_FUNCTIONS = 2**14


class LoopOp(Protocol):
    """The op, which `op.py` has registered with TensorFlow."""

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
    param: Param
    trace: Trace


class LoopsEngine(Engine):
    """Takes dense gradients, and sparse ones whose other rows stay as they are.

    Args:
        op: What runs the loops.
        xla: Is left the updates that it does faster.
        compiled_code: Where the optimizer keeps what has been compiled for it.
    """

    gains_from_joining = True

    def __init__(
        self,
        op: LoopOp,
        xla: Engine,
        compiled_code: CompiledCode,
    ) -> None:
        self._op = op
        self._xla = xla
        self._compiled_code = compiled_code

    def accepts(self, job: Job, param: Param) -> bool:
        if not is_own_cpu(device_of(param.variable)):
            return False
        if not sparse.is_sparse(param.gradient):
            return True
        return job.backend.runs_on_rows(job.task, param) and not param.ambiguous_slots

    def take(self, job: Job, params: Sequence[Param]) -> tuple[list[Param], list[Param]]:
        """Traces the task for each param, and leaves those that a loop cannot do well."""
        taken, left = [], []
        for param in params:
            trace = self._trace(job, param) if self.accepts(job, param) else None
            if trace is not None and self._suits(trace, job, param):
                taken.append(param)
            else:
                left.append(param)
        return taken, left

    def _suits(self, trace: Trace, job: Job, param: Param) -> bool:
        if not all(map(self._op.takes, trace.program.dtypes)):
            return False
        is_slow = trace.program.has_slow_functions
        is_large = trace.elements > MOST_ELEMENTS_FOR_SLOW_FUNCTIONS
        return not (is_slow and is_large and self._xla.accepts(job, param))

    def _trace(self, job: Job, param: Param) -> Trace | None:
        signature = _signature(job, param)
        if signature not in self._compiled_code:
            make = _shared_trace if is_shareable(signature.formula) else _trace_if_expressible
            self._compiled_code[signature] = make(signature)
        return cast(Trace | None, self._compiled_code[signature])

    def run(self, job: Job, params: Sequence[Param]) -> list[Sums]:
        numbers = tf.stack(list(job.arrays.values()))
        alike = collections.defaultdict(list)
        sums = []
        for param in params:
            traced = _Traced(param, cast(Trace, self._trace(job, param)))
            if sparse.is_sparse(param.gradient):
                with job.backend.beside(param):
                    sums.append(self._run_on_rows(job, traced, numbers))
            else:
                alike[device_of(param.variable), traced.trace.sum_names].append(traced)
        for group in alike.values():
            with job.backend.beside(group[0].param):
                sums += [self._run_on_whole(job, batch, numbers) for batch in _in_batches(group)]
        return sums

    def _run_on_whole(self, job: Job, batch: Sequence[_Traced], numbers: tf.Tensor) -> Sums:
        gradients = [param.gradient for param, trace in batch if trace.gradient is not None]
        return self._call(job, batch, [numbers, *gradients])

    def _run_on_rows(self, job: Job, traced: _Traced, numbers: tf.Tensor) -> Sums:
        param = traced.param
        # The op sums repeated rows itself. A graph then drops the ops that would have done so.
        gradient = param.gradient if param.given_rows is None else param.given_rows
        table_rows, *row_shape = ops.shape(param.variable)
        values = _with_shape(tf.cast(gradient.values, job.dtype), [None, *row_shape])
        rows = _with_shape(tf.cast(gradient.indices, "int64"), [None])
        sums = self._call(job, [traced], [numbers, values, rows], table_rows)
        sparse.allow_plain_reads(param.variable)
        return sums

    def _call(
        self, job: Job, batch: Sequence[_Traced], tensors: list[tf.Tensor], table_rows: int = 0
    ) -> Sums:
        traces = tuple(trace for _, trace in batch)
        request = Batch(traces, job.dtype, len(job.numbers), self._op.threads(), table_rows)
        handles = []
        for param, trace in batch:
            variables = {WEIGHT: param.variable, **param.slots}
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
        if len(batch) == MOST_PARAMS_IN_AN_OP or elements >= ELEMENTS_THAT_FILL_AN_OP:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch


def _signature(job: Job, param: Param) -> Signature:
    is_lazy = sparse.is_sparse(param.gradient)
    weight = _spec(WEIGHT, param.variable, is_lazy)
    arrays = [weight] if param.reads_weight else []
    if param.gradient is not None:
        dtype = job.dtype if is_lazy else ops.dtype(param.gradient)
        arrays.append(ArraySpec(GRADIENT, dtype, weight.sizes))
    for name, slot in param.slots.items():
        arrays.append(_spec(name, slot, is_lazy and param.has_rows(name)))
    formula = param.formula.for_cache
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
