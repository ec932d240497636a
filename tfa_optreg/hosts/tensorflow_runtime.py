"""The runtime on TensorFlow: strategies, v1 graphs and the choice to compile."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_utils, ps_values, values_util
from tensorflow.python.framework import kernels
from tensorflow.python.ops import control_flow_util

from tfa_optreg import hosts
from tfa_optreg.hosts.runtime import Pick, Runtime
from tfa_optreg.step.options import Options
from tfa_optreg.step.tasks import working_dtype
from tfa_optreg.step.tensorflow_engine import TensorFlowEngine


def plain(variable: Any) -> Any:
    """The TensorFlow variable behind a Keras 3 variable or a mixed-precision one."""
    if hasattr(variable, "path"):
        variable = variable.value
    return variable._variable if hasattr(variable, "true_dtype") or hasattr(variable, "_cast_dtype") else variable


def is_reference(variable: Any) -> bool:
    """Whether this is TensorFlow 1's older kind of variable."""
    return str(getattr(variable.dtype, "name", "")).endswith("_ref")


def _copies(variable: Any) -> tuple[Any, ...]:
    variable = plain(variable)
    while isinstance(variable, ps_values.AggregatingVariable | ps_values.CachingVariable):
        variable = plain(variable._v)
    return tuple(map(plain, variable.values)) if isinstance(variable, tf.distribute.DistributedValues) else (variable,)


def _pick(index: int, variable: Any) -> Any:
    copies = _copies(variable)
    return copies[min(index, len(copies) - 1)]


@functools.cache
def _xla_devices() -> frozenset[str]:
    """The device types that this build of TensorFlow can compile for."""
    return frozenset(kernel.device_type for kernel in kernels.get_registered_kernels_for_op("XlaLaunch").kernel)


def _model_runs_eagerly() -> bool:
    """Whether a model compiled with `run_eagerly=True` is calling. Keras does not tell the optimizer."""
    frame = inspect.currentframe() if tf.executing_eagerly() else None
    while frame is not None and frame.f_code.co_name != "train_step":
        frame = frame.f_back
    return frame is not None and bool(getattr(frame.f_locals.get("self"), "run_eagerly", False))


def _unscaled(gradient: Any, scale: float | None) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_unscaled(gradient.values, scale), gradient.indices, gradient.dense_shape)
    gradient = tf.convert_to_tensor(gradient)
    gradient = tf.cast(gradient, working_dtype(gradient))
    return gradient / scale if scale else gradient


class TensorFlowRuntime(Runtime):
    """Each replica sums gradients with the others, and then updates its own copy of every variable."""

    def __init__(self) -> None:
        super().__init__(tf.convert_to_tensor)

    def engine(self, options: Options) -> TensorFlowEngine:
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        inside_xla = graph is not None and control_flow_util.GraphOrParentsInXlaContext(graph)
        compiles = options.jit_compile and not tf.config.functions_run_eagerly() and not _model_runs_eagerly()
        return TensorFlowEngine(_xla_devices() if compiles else (), inside_xla, options.lazy_update)

    def key(self, variable: Any) -> Hashable:
        variable = distribute_utils.value_container(plain(variable))
        return getattr(variable, "_unique_id", None) or variable.name

    @contextlib.contextmanager
    def creating(self, beside: Any = None) -> Iterator[None]:
        with tf.init_scope(), contextlib.ExitStack() as scopes:
            if beside is not None:
                beside = distribute_utils.value_container(plain(beside))
                strategy = getattr(beside, "_distribute_strategy", None) or tf.distribute.get_strategy()
                if strategy is not tf.distribute.get_strategy():
                    scopes.enter_context(strategy.scope())
                scopes.enter_context(strategy.extended.colocate_vars_with(beside))
            yield

    def combined(self, gradients: list[Any], scale: float | None, aggregate: bool) -> list[Any]:
        context = tf.distribute.get_replica_context()
        if context is None:
            raise RuntimeError("Gradients cannot be applied in a cross-replica context. Call this in strategy.run.")
        aggregate = aggregate and context.num_replicas_in_sync > 1
        if scale or aggregate:
            gradients = [_unscaled(gradient, scale) for gradient in gradients]
        return list(context.all_reduce(tf.distribute.ReduceOp.SUM, gradients)) if aggregate else gradients

    def copies(self, variable: Any) -> tuple[Any, ...]:
        return _copies(variable)

    def on_copies(self, variables: Sequence[Any], action: Callable[[Pick], None]) -> Any:
        count = max((len(_copies(variable)) for variable in variables), default=1)
        in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        replica = values_util.get_current_replica_id_as_int() if in_replica else None

        def act() -> tf.Tensor:
            if in_replica and replica is None:  # One trace stands for all replicas, as on a TPU.
                action(plain)
            for index in range(count):
                if not in_replica or index == replica:
                    action(functools.partial(_pick, index))
            return tf.constant(True)

        # A v1 graph runs ops in any order, but a function keeps the order of reads and writes.
        return tf.group(tf.function(act, autograph=False)()) if hosts.in_v1_graph() else act()

    def after(self, result: Any) -> Any:
        return tf.control_dependencies([result]) if hosts.in_v1_graph() else contextlib.nullcontext()


def gradients_of(
    loss: Any, variables: Any, grad_loss: Any, tape: Any, scale: Pick = lambda loss: loss
) -> list[tuple[Any, Any]]:
    """Gradients paired with variables, for `minimize`. The loss and the variables may be functions."""
    if tape is None and not callable(loss):
        raise ValueError(f"`tape` is required when the loss is a tensor. Received: loss={loss!r}")
    tape = tf.GradientTape() if tape is None else tape
    with tape:
        if not callable(variables):
            tape.watch([plain(variable) for variable in tf.nest.flatten(variables)])
        loss = scale(loss() if callable(loss) else loss)
    variables = tf.nest.flatten(variables() if callable(variables) else variables)
    return list(zip(tape.gradient(loss, variables, grad_loss), variables, strict=True))


def new_variable(name: str, initial: Any, shape: tuple[int, ...], dtype: str, is_shared: bool) -> tf.Variable:
    """A resource variable that starts from a number or from another variable's value."""

    def value() -> tf.Tensor:
        if isinstance(initial, int | float):
            return tf.fill(shape, tf.constant(int(initial) if "int" in dtype else initial, dtype))
        source = _pick(0, initial)
        if is_reference(source):
            return tf.cast(source.initial_value, dtype)
        if hosts.in_v1_graph():  # The initializer must work before the variable's own has run.
            return tf.cast(
                tf.cond(tf.compat.v1.is_variable_initialized(source), source.read_value, lambda: source.initial_value),
                dtype,
            )
        return tf.cast(source.read_value(), dtype)

    aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA if is_shared else tf.VariableAggregation.NONE
    return tf.Variable(value, trainable=False, name=name, dtype=dtype, shape=shape, aggregation=aggregation)
