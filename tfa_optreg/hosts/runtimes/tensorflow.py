"""The runtime on TensorFlow: in eager code, in functions, in v1 graphs and under strategies."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_optreg import hosts, ops
from tfa_optreg.hosts import devices, loops, private
from tfa_optreg.hosts.runtimes import tensorflow_replicas
from tfa_optreg.hosts.runtimes.tensorflow_variables import (
    GraphChange,
    container_of,
    copies_of,
    filled,
    is_shard,
)
from tfa_optreg.interfaces.runtime import ReplicaView, Runtime, Sampler
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Op, Variable
from tfa_optreg.step.backends.base import Scope
from tfa_optreg.step.backends.tensorflow import TensorFlowBackend, device_of
from tfa_optreg.step.backends.tensorflow_rows import is_sparse
from tfa_optreg.step.engines.choice import Compilers
from tfa_optreg.step.operand import working_dtype

# A creator with this priority runs after a strategy's, at 100, and before a tf.function's, at 50.
# That one calls no further creator.
_AFTER_THE_STRATEGY = 75


class TensorFlowRuntime(Runtime):
    # TensorFlow keeps int32 variables on the CPU, out of reach of a step compiled for a GPU.
    counter_dtype = "int64"
    alarms_when_compiled = False
    has_lazy_steps = True

    def backend(self, has_skip_limit: bool = False) -> TensorFlowBackend:
        return TensorFlowBackend(devices, _is_inside_xla(), self.in_v1_graph())

    def in_v1_graph(self) -> bool:
        return hosts.in_v1_graph()

    def is_eager(self) -> bool:
        is_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        return tf.executing_eagerly() and not is_replica

    def compilers(self, loops_in_any_function: bool) -> Compilers:
        if tf.config.functions_run_eagerly():
            return Compilers()
        takes_our_op = not self.in_v1_graph() and not _is_inside_xla()
        has_loops = takes_our_op and loops.suit_present_graph(loops_in_any_function)
        return Compilers(not devices.may_need_determinism(), loops.op() if has_loops else None)

    def compiling_in_words(self, variables: Sequence[Variable], wish: bool | str) -> str:
        if not wish or tf.config.functions_run_eagerly():
            return "none, because of jit_compile=False or eager execution"
        in_use = sorted({device_of(copy) for each in variables for copy in copies_of(each)})
        problem = "this is a v1 graph" if self.in_v1_graph() else loops.problem_on(in_use)
        if problem is None:
            limit = "" if wish == "native" else '. Your own tf.function needs jit_compile="native"'
            return f"native loops for what they can compute{limit}"
        has_xla = not devices.may_need_determinism() and all(map(devices.xla_works, in_use))
        return f"{'XLA' if has_xla else 'none'}. There are no native loops, because {problem}"

    # Reading variables

    def key(self, variable: Variable) -> Hashable:
        return id(container_of(variable))

    def is_shard(self, variable: Variable) -> bool:
        return is_shard(variable)

    def numpy(self, value: Array) -> np.ndarray:
        if _is_plain_value(value):
            return np.array(value)
        if self.in_v1_graph():
            return np.asarray(hosts.keras2_library().backend.get_value(value))
        with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
            return np.array(value.numpy())

    def peek(self, variable: Variable) -> float | None:
        if not isinstance(variable, GraphChange):
            return float(self.numpy(variable))
        session = tf.compat.v1.get_default_session()
        if session is None or session.graph is not variable.graph:
            return None
        return session.run(variable.value)

    def has_value(self, variable: Variable) -> bool:
        with tf.init_scope():
            return self.in_v1_graph() or bool(copies_of(variable)[0].is_initialized())

    def readable(self, variable: Variable) -> Array:
        if not self.has_value(variable):
            return tf.zeros(ops.shape(variable))
        if self.in_v1_graph():
            return self.numpy(variable)
        return tf.convert_to_tensor(copies_of(variable)[0])

    def sampler(self, variables: Sequence[Variable], sample: Callable[[Array], Array]) -> Sampler:
        plain = [copies_of(variable)[0] for variable in variables]

        def rows() -> tf.Tensor:
            # A plain read would copy all of a table whose rows a layer has gathered.
            return tf.stack([sample(variable.read_value_no_copy()) for variable in plain])

        traced = tf.function(rows, autograph=False).get_concrete_function()
        return lambda: traced().numpy()

    def stacked(self, arrays: list[Array]) -> Array:
        return np.stack(arrays) if self.in_v1_graph() else tf.stack(arrays)

    # Writing and making variables

    def assign(self, variable: tf.Variable, value: Array) -> Op:
        if not _is_plain_value(value):
            return variable.assign(tf.cast(value, variable.dtype))
        if not self.in_v1_graph():
            return variable.assign(value)
        if not isinstance(variable, GraphChange):
            return hosts.keras2_library().backend.set_value(variable, value)
        if tf.compat.v1.get_default_session() is None:
            raise RuntimeError(
                "In a v1 graph, set an argument inside `with session.as_default():`."
            )
        return variable.assign(value).run()

    def fill(self, variable: tf.Variable, initial: float | Variable) -> None:
        if self.in_v1_graph():
            super().fill(variable, initial)
            return
        value = initial
        if isinstance(initial, int | float):
            value = tf.fill(ops.shape(variable), np.float64(initial))
        variable.assign(tf.cast(value, variable.dtype))

    @contextlib.contextmanager
    def creating(self, beside: Variable | None = None) -> Iterator[None]:
        with tf.init_scope(), contextlib.ExitStack() as scopes:
            if beside is not None:
                container = container_of(beside)
                present = tf.distribute.get_strategy()
                strategy = getattr(container, "_distribute_strategy", None) or present
                if strategy is not present:
                    scopes.enter_context(strategy.scope())
                scopes.enter_context(strategy.extended.colocate_vars_with(container))
            yield

    def filling(self, initial: float | Variable, shape: tuple[int, ...], dtype: str) -> Scope:
        """Workers broadcast each initial value, by an op that refuses narrow integers.

        Every worker knows a number itself, so for those types the broadcast is left out.
        """
        strategy = tf.distribute.get_strategy()
        has_workers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        is_narrow = dtype in ("int8", "uint8", "int16")
        if not (has_workers and is_narrow and isinstance(initial, int | float)):
            return contextlib.nullcontext()
        local_value = functools.partial(filled, initial, shape, dtype)

        def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
            return next_creator(**arguments | {"initial_value": local_value})

        graph = tf.compat.v1.get_default_graph()
        private.require(tf, graph, "_variable_creator_scope")
        return graph._variable_creator_scope(create, priority=_AFTER_THE_STRATEGY)

    # Gradients

    def for_backend(self, gradient: Gradient) -> Gradient:
        if not is_sparse(gradient):
            return gradient
        values = tf.convert_to_tensor(gradient.values)
        rows = tf.convert_to_tensor(gradient.indices)
        return tf.IndexedSlices(values, rows, gradient.dense_shape)

    def summed(
        self, gradients: list[Gradient], loss_scale: float | None, over_replicas: bool
    ) -> list[Gradient]:
        context = tf.distribute.get_replica_context()
        if context is None:
            raise RuntimeError(
                "Gradients cannot be applied in a cross-replica context. Call this in strategy.run."
            )
        has_sum_to_do = over_replicas and context.num_replicas_in_sync > 1
        if loss_scale or has_sum_to_do:
            gradients = [_widened_and_unscaled(gradient, loss_scale) for gradient in gradients]
        return tensorflow_replicas.summed(context, gradients) if has_sum_to_do else gradients

    def highest(self, values: list[Array]) -> list[Array]:
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync == 1:
            return values
        as_rows = [tf.convert_to_tensor(value)[None] for value in values]
        return [tf.reduce_max(context.all_gather(row, 0), 0) for row in as_rows]

    # Replicas

    def copies(self, variable: Variable) -> tuple[Variable, ...]:
        return copies_of(variable)

    def replica_id(self) -> int | None:
        return tensorflow_replicas.replica_id()

    def replicas_share_variables(self) -> bool:
        strategy = tf.distribute.get_strategy()
        if isinstance(strategy, tf.distribute.experimental.CentralStorageStrategy):
            return bool(strategy.num_replicas_in_sync > 1)
        return isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy)

    def replica_views(self, variables: Sequence[Variable]) -> list[ReplicaView]:
        return tensorflow_replicas.views(variables)

    # The order of work in a v1 graph

    def joined(self, results: Sequence[Op]) -> Op:
        """Outside a v1 graph it is a constant, which a program may still pass to `tf.group`."""
        return tf.group(results) if self.in_v1_graph() else tf.constant(True)

    def after(self, result: Op) -> Scope:
        return tf.control_dependencies([result]) if self.in_v1_graph() else contextlib.nullcontext()


def _is_inside_xla() -> bool:
    is_in_xla = private.find(tf, "python.ops.control_flow_util.GraphOrParentsInXlaContext")
    return not tf.executing_eagerly() and is_in_xla(tf.compat.v1.get_default_graph())


def _is_plain_value(value: object) -> bool:
    """Whether this is a value of Python or NumPy."""
    return isinstance(value, np.ndarray | np.generic | int | float)


def _widened_and_unscaled(gradient: Gradient, loss_scale: float | None) -> Gradient:
    """In its working type, so that neither a sum nor a quotient leaves the range of 16 bits."""
    if is_sparse(gradient):
        values = _widened_and_unscaled(gradient.values, loss_scale)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    gradient = tf.convert_to_tensor(gradient)
    gradient = tf.cast(gradient, working_dtype(gradient))
    return gradient / loss_scale if loss_scale else gradient
