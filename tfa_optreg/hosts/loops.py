"""Whether native loops can be used: on this machine, and in the graph that is being traced."""

import functools
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfa_optreg.hosts import devices, keras_training, private
from tfa_optreg.step.engines.loops import LoopOp, is_own_cpu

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
        from llvmlite import __version__ as version
    except ImportError:
        return 'llvmlite is missing, which the extra "native" installs'
    if tuple(map(int, re.findall(r"\d+", version))) < OLDEST_LLVMLITE:
        return f"llvmlite {version} is older than {'.'.join(map(str, OLDEST_LLVMLITE))}"
    try:
        return devices.eagerly(_only_op)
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
    from tfa_optreg.hosts.loop_op import RegisteredOp
    from tfa_optreg.step.engines import loops_trial

    registered = RegisteredOp()
    loops_trial.check(registered)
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
    return keras_training.is_in_progress() and all(map(_is_keras_own, _graphs_being_traced()))


def _graphs_being_traced() -> Iterator[tf.Graph]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph
        graph = graph.outer_graph


def _is_keras_own(graph: tf.Graph) -> bool:
    return getattr(graph, "is_control_flow_graph", False) or graph.name in _TRAIN_FUNCTIONS
