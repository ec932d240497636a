"""Whether native loops can be used: on this machine, and in the graph that is being traced."""

import functools
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfa_optreg import ops, private
from tfa_optreg.backends import version_of
from tfa_optreg.backends.tensorflow import xla
from tfa_optreg.backends.tensorflow.native import program
from tfa_optreg.backends.tensorflow.native.engine import LoopOp, is_own_cpu
from tfa_optreg.backends.tensorflow.native.lanes import LANES
from tfa_optreg.backends.tensorflow.native.plans import Batch
from tfa_optreg.backends.tensorflow.native.program import GRADIENT, WEIGHT, ArraySpec, Signature
from tfa_optreg.rules.base import Rule
from tfa_optreg.step import fits
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.tasks import Inputs, Result

OLDEST_LLVMLITE = (0, 45)

# The functions that Keras 3 and Keras 2 trace for `fit` and `train_on_batch`, and never export.
_TRAIN_FUNCTIONS = (
    "one_step_on_data",
    "one_step_on_iterator",  # Before Keras 3.7.
    "multi_step_on_iterator",
    "train_function",
)

_starting = threading.Lock()
_registering = threading.Lock()


def op() -> LoopOp | None:
    """None if there is a `problem`. The first call imports llvmlite."""
    with _starting:
        found = _op_or_problem()
    return None if isinstance(found, str) else found


def problem() -> str | None:
    """Why this process has no native loops, or None."""
    with _starting:
        found = _op_or_problem()
    return found if isinstance(found, str) else None


def problem_on(devices_in_use: Sequence[str]) -> str | None:
    """Why some of these devices have no native loops, or None."""
    for device in devices_in_use:
        if not is_own_cpu(device):
            return f"{device} is no CPU of this process"
    return problem()


@functools.cache
def _op_or_problem() -> LoopOp | str:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return "they need 64-bit Linux"
    try:
        import llvmlite
    except ImportError:
        return 'llvmlite is missing, which the extra "native" installs'
    if version_of(llvmlite) < OLDEST_LLVMLITE:
        oldest = ".".join(map(str, OLDEST_LLVMLITE))
        return f"llvmlite {llvmlite.__version__} is older than {oldest}"
    try:
        return xla.eagerly(_only_op)
    except Exception as error:  # Whatever it is, XLA can still take the step.
        reason = f"their self-test failed with {type(error).__name__}: {str(error)[:300]}"
        warnings.warn(f"Native loops are not used, because {reason}", stacklevel=2)
        return reason


def _only_op() -> LoopOp:
    """Ctrl-C stops only the thread that waits for this one, so the result is kept here."""
    with _registering:
        return _tested_op()


@functools.cache
def _tested_op() -> LoopOp:
    from tfa_optreg.backends.tensorflow.native.op import RegisteredOp

    registered = RegisteredOp()
    _self_test(registered)
    return registered


def suit_present_graph(in_any_function: bool) -> bool:
    """Whether what is being traced stays in this process, as far as anyone has said."""
    if tf.executing_eagerly():
        return True
    if private.find(tf, "python.saved_model.save_context.in_save_context")():
        return False
    if in_any_function:
        return True
    # A user's function inside `train_step` keeps its trace, and may be exported later.
    return fits.is_in_progress() and all(map(_is_keras_own, _graphs_being_traced()))


def _graphs_being_traced() -> Iterator[tf.Graph]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph
        graph = graph.outer_graph


def _is_keras_own(graph: tf.Graph) -> bool:
    return getattr(graph, "is_control_flow_graph", False) or graph.name in _TRAIN_FUNCTIONS


# The self-test, which a process takes before it trusts the loops with a model


_LENGTH = LANES + 3  # Full lanes, and some elements more.


def _self_test(op: LoopOp) -> None:
    """Raises unless a small step gives NumPy's result, and leaves an earlier read as it was."""
    start = np.arange(_LENGTH, dtype="float32")
    gradient = np.ones_like(start)
    numbers = {"step": 2.0, "done": 1.0}
    expected = _task_of_self_test(Formula(Rule()), Inputs(start, gradient, {}, numbers))

    arrays = tuple(ArraySpec(name, "float32", (_LENGTH,)) for name in (WEIGHT, GRADIENT))
    signature = Signature(
        _task_of_self_test, Formula(Rule()), tuple(numbers), "float32", (_LENGTH,), arrays
    )
    batch = Batch((program.trace(signature),), "float32", len(numbers), threads=1)
    with tf.device("CPU:0"):
        weight = tf.Variable(start)
        earlier_read = weight.read_value()
        sums = op(batch, [weight.handle], [tf.constant([*numbers.values()]), tf.constant(gradient)])

    is_right = np.array_equal(weight, expected.weight) and list(sums) == [expected.sums["total"]]
    if not is_right or not np.array_equal(earlier_read, start):
        raise RuntimeError("a small step gave wrong numbers")


def _task_of_self_test(formula: Formula, inputs: Inputs) -> Result:
    moved = inputs.weight - inputs.numbers["step"] * inputs.gradient
    return Result(moved, sums={"total": ops.sum(moved)})
