"""The backend for TensorFlow: in eager code, in functions, in v1 graphs and under strategies.

Inside a step it works on plain resource variables, and not on distributed ones.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_optreg import ops, private
from tfa_optreg.backends import in_v1_graph, keras2_library
from tfa_optreg.backends.base import (
    Backend,
    LossAndGradients,
    LossFunction,
    Sampler,
    as_scalar,
    not_from_variables,
    sound_alarm,
    wrong_shape,
)
from tfa_optreg.backends.tensorflow import rounds, sparse, tracing, xla
from tfa_optreg.backends.tensorflow.native import availability
from tfa_optreg.backends.tensorflow.native.engine import LoopsEngine
from tfa_optreg.backends.tensorflow.variables import (
    GraphChange,
    container_of,
    copies_of,
    device_of,
    filled,
    gathered_from_replicas,
    inside_xla,
    is_shard,
    replica_id,
    replica_views,
    summed_over_replicas,
    unwrapped,
)
from tfa_optreg.ops import Array
from tfa_optreg.parts.calls import Call, Spec, Trace
from tfa_optreg.parts.layers import Branch
from tfa_optreg.protocols import Gradient, Op, Scope, Variable
from tfa_optreg.step import tasks
from tfa_optreg.step.param import Param, ReplicaView, working_dtype
from tfa_optreg.step.step import CompiledCode, Engine, Step
from tfa_optreg.step.tasks import Task

# A creator with this priority runs after a strategy's, at 100, and before a tf.function's, at 50.
# That one calls no further creator.
_AFTER_THE_STRATEGY = 75


class TensorFlowBackend(Backend):
    name = "tensorflow"
    # TensorFlow keeps int32 variables on the CPU, out of reach of a step compiled for a GPU.
    counter_dtype = "int64"
    alarms_when_compiled = False
    has_lazy_steps = True

    # Engines

    def engines(self, jit_compile: bool | str, compiled_code: CompiledCode) -> list[Engine]:
        compiles = bool(jit_compile) and not tf.config.functions_run_eagerly()
        by_xla = xla.XlaEngine(compiles and not xla.may_need_determinism(), compiled_code)
        engines = [sparse.RowsEngine(), by_xla]

        takes_our_op = compiles and not in_v1_graph() and not inside_xla()
        if takes_our_op and availability.suit_present_graph(jit_compile == "native"):
            op = availability.op()
            if op is not None:
                engines.insert(0, LoopsEngine(op, by_xla, compiled_code))
        return engines

    def compiling_in_words(self, variables: Sequence[Variable], wish: bool | str) -> str:
        if not wish or tf.config.functions_run_eagerly():
            return "none, because of jit_compile=False or eager execution"
        in_use = sorted({device_of(copy) for each in variables for copy in copies_of(each)})
        problem = "this is a v1 graph" if in_v1_graph() else availability.problem_on(in_use)
        if problem is None:
            limit = "" if wish == "native" else '. Your own tf.function needs jit_compile="native"'
            return f"native loops for what they can compute{limit}"
        has_xla = not xla.may_need_determinism() and all(map(xla.xla_works, in_use))
        return f"{'XLA' if has_xla else 'none'}. There are no native loops, because {problem}"

    # Inside a step: reading

    def _convert(self, value: Array, dtype: str | None = None) -> Array:
        return tf.convert_to_tensor(value, dtype)

    def squared_norm(self, x: Array) -> Array:
        return 2 * tf.nn.l2_loss(x)  # One op, which does not write the squares out.

    # Inside a step: assigning

    def assign(self, variable: tf.Variable, value: Array) -> None:
        variable.assign(value, read_value=False)

    def increment(self, counter: tf.Variable, amount: Array = 1) -> None:
        # This is atomic, for workers that share a parameter server.
        counter.assign_add(amount, read_value=False)

    def copy_if(self, condition: Array, variable: tf.Variable, slot: tf.Variable) -> None:
        super().copy_if(condition, variable, slot)
        if inside_xla():
            # This writes the value that the variable already has. If the loop in `when` only read
            # the variable, XLA would copy it at every step.
            copy = self.read(slot, ops.dtype(variable))
            self.assign(variable, tf.where(condition, copy, self.read(variable)))

    # Inside a step: control

    def when(self, condition: Array, action: Callable[[], object]) -> None:
        def as_branch() -> None:
            action()

        def as_loop_that_runs_once(_: tf.Tensor) -> list[tf.Tensor]:
            action()
            return [tf.constant(False)]

        if inside_xla():
            # XLA copies every variable that a branch touches, but a loop works in place.
            tf.while_loop(lambda goes_on: goes_on, as_loop_that_runs_once, [condition])
        else:
            tf.cond(condition, as_branch, lambda: None)

    def alarm(self, condition: Array, message: str, is_error: bool) -> None:
        def warn() -> None:
            sound_alarm(message, is_error=False)

        if tf.executing_eagerly():
            super().alarm(condition, message, is_error)
        elif inside_xla():
            pass  # No message gets out of XLA, so `training/skips.py` watches from outside.
        elif is_error:
            tf.raw_ops.Assert(condition=~condition, data=[message])
        elif tf.distribute.has_strategy():  # The step may run in another process.
            self.when(condition, lambda: tf.print(f"WARNING: {message}"))
        else:
            self.when(condition, lambda: tf.numpy_function(warn, [], []))

    def in_order(self, work: Callable[[], object]) -> Callable[[], Op]:
        """A v1 graph runs ops in any order, but a function inside it keeps that of its code."""
        if not in_v1_graph():
            return work

        def with_output() -> tf.Tensor:
            work()
            return tf.constant(True)

        return tf.function(with_output, autograph=False)

    def after(self, values: Sequence[Array]) -> Scope:
        return tf.control_dependencies(values)

    def once_written(self, param: Param) -> list[Array]:
        if inside_xla():
            return []
        variables: list[tf.Variable] = [param.variable, *param.slots.values()]
        # This op waits for earlier writes as a read would, but holds no value.
        return [variable.is_initialized(name="written") for variable in variables]

    # Inside a step: devices

    def beside(self, param: Param) -> Scope:
        """So that a parameter server's state stays where it is."""
        device = device_of(param.variable)
        return tf.device(device) if device else contextlib.nullcontext()

    def bits_dtype(self, param: Param) -> str:
        # Beside a GPU, TensorFlow does int32 arithmetic on the CPU, and would copy slots there.
        return "int32" if inside_xla() or _is_on_cpu(param.variable) else "int64"

    # Inside a step: gradients

    @contextlib.contextmanager
    def checked(self, params: Sequence[Param]) -> Iterator[list[Param]]:
        with_rows = [param for param in params if sparse.is_sparse(param.gradient)]
        # XLA drops assertions, so there a row outside the variable becomes padding.
        range_checks = [] if inside_xla() else list(map(sparse.range_check, with_rows))
        with tf.control_dependencies(range_checks), super().checked(params) as checked:
            yield checked

    def _with_checked_gradient(self, param: Param) -> Param:
        if param.gradient is None:
            return param
        shape = ops.shape(param.variable)
        if sparse.is_sparse(param.gradient):
            _check_shape(param, param.gradient.values, [None, *shape[1:]])
            if param.is_lazy:
                _check_runs_on_rows(param)
            if inside_xla():
                return param.with_gradient(sparse.sum_repeated_rows_padded(param))
            summed = sparse.sum_repeated_rows(param)
            return param._replace(gradient=summed, given_rows=param.gradient)
        gradient = tf.convert_to_tensor(param.gradient, dtype_hint=param.dtype)
        _check_shape(param, gradient, shape)
        if not gradient.shape.is_fully_defined():
            gradient = tf.ensure_shape(gradient, shape)
        return param.with_gradient(gradient)

    def prepared(self, task: Task, params: Sequence[Param]) -> Sequence[Param]:
        return [self._dense_if_needed(task, param) for param in params]

    def _dense_if_needed(self, task: Task, param: Param) -> Param:
        """Makes a sparse gradient dense, if the task must see the whole weight."""
        needs_dense = param.reads_weight and not self.runs_on_rows(task, param)
        if not sparse.is_sparse(param.gradient) or not needs_dense:
            return param
        with self.beside(param):
            return param.with_gradient(sparse.densified(param))

    def runs_on_rows(self, task: Task, param: Param) -> bool:
        if not sparse.is_sparse(param.gradient):
            return False
        if param.is_lazy or task is tasks.accumulate:
            return True
        formula = param.formula
        leaves_other_rows = formula.rule.ignores_zero_gradients() and not formula.transforms
        return task is tasks.update and leaves_other_rows

    def moving_rows(self, param: Param) -> Array:
        if not self.runs_on_rows(tasks.update, param):
            return None
        rows = sparse.rows_after_forward_pass(param.gradient)
        values = tf.cast(sparse.read_rows(param.variable, tf.maximum(rows, 0)), "float32")
        if not inside_xla():
            sparse.allow_plain_reads(param.variable)
        return values * tf.cast(sparse.is_real(rows, values), "float32")

    def values_of(self, gradient: Gradient) -> Array:
        return gradient.values if sparse.is_sparse(gradient) else gradient

    def scaled(self, gradient: Gradient, factor: Array) -> Gradient:
        if not sparse.is_sparse(gradient):
            return super().scaled(tf.convert_to_tensor(gradient), factor)
        values = super().scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)

    # Accumulation

    def add_to(self, total: tf.Variable, gradient: Gradient) -> None:
        if sparse.is_sparse(gradient):
            sparse.add_to_rows(total, gradient.indices, gradient.values)
        else:
            super().add_to(total, gradient)

    def mark_rows(self, rows: tf.Variable, gradient: Gradient) -> None:
        if sparse.is_sparse(gradient) and rows.shape.rank:
            sparse.write_rows(rows, gradient.indices, tf.ones_like(gradient.indices, rows.dtype))
        else:
            super().mark_rows(rows, gradient)

    def accumulated_mean(
        self, param: Param, total: tf.Variable, rows: tf.Variable, batches: Array
    ) -> Gradient:
        has_flag_for_each_row = bool(rows.shape.rank)
        # Without a latest gradient to go by, the earlier ones may have been sparse.
        may_be_sparse = param.gradient is None or sparse.is_sparse(param.gradient)
        refuses_rows = _needing_whole_variable(param) or param.ambiguous_slots
        if not has_flag_for_each_row or not may_be_sparse or refuses_rows:
            return super().accumulated_mean(param, total, rows, batches)
        if inside_xla():
            indices = tf.where(rows > 0, tf.range(tf.size(rows)), sparse.PADDING)
            whole = super().accumulated_mean(param, total, rows, batches)
            return tf.IndexedSlices(whole, indices)
        indices = tf.cast(tf.where(rows > 0)[:, 0], tf.int32)
        sums = self._unpacked_total(param, sparse.read_rows(total, indices))
        return tf.IndexedSlices(sums / batches, indices)

    def clear_accumulated(self, total: tf.Variable, rows: tf.Variable, mean: Gradient) -> None:
        if not sparse.is_sparse(mean):
            super().clear_accumulated(total, rows, mean)
            return
        sparse.write_rows(total, mean.indices, tf.zeros_like(mean.values, total.dtype))
        self.assign(rows, tf.zeros_like(rows))

    # Where the caller is

    def in_v1_graph(self) -> bool:
        return in_v1_graph()

    def is_eager(self) -> bool:
        is_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        return tf.executing_eagerly() and not is_replica

    def present_graph(self) -> tf.Graph | None:
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def ask_for_second_trace(self) -> None:
        """TensorFlow redoes a first trace that makes a variable. Keras 2 hides its own from it."""
        # A replica's copy would start from the first one's, and then the first trace would be run.
        with _starting_from(0.0), contextlib.suppress(ValueError):  # A later trace refuses it.
            variable = tf.Variable(0.0)
            tf.compat.v1.get_default_graph().add_to_collection("tfa_optreg", variable)  # Keeps it.

    # Reading variables, outside a step

    def key(self, variable: Variable) -> Hashable:
        return id(container_of(variable))

    def is_shard(self, variable: Variable) -> bool:
        return is_shard(variable)

    def numpy(self, value: Array) -> np.ndarray:
        if _is_plain_value(value):
            return np.array(value)
        if in_v1_graph():
            return np.asarray(keras2_library().backend.get_value(value))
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
            return in_v1_graph() or bool(copies_of(variable)[0].is_initialized())

    def readable(self, variable: Variable) -> Array:
        if not self.has_value(variable):
            return tf.zeros(ops.shape(variable))
        if in_v1_graph():
            return self.numpy(variable)
        return tf.convert_to_tensor(copies_of(variable)[0])

    def sampler(self, variables: Sequence[Variable], sample: Callable[[Array], Array]) -> Sampler:
        plain = [copies_of(variable)[0] for variable in variables]

        def rows() -> tf.Tensor:
            # A plain read would copy all of a table whose rows a layer has gathered.
            return tf.stack([sample(variable.read_value_no_copy()) for variable in plain])

        traced = tf.function(rows, autograph=False).get_concrete_function()
        return lambda: traced().numpy()

    def stack_readable(self, arrays: list[Array]) -> Array:
        return np.stack(arrays) if in_v1_graph() else tf.stack(arrays)

    # Writing and making variables

    def set_value(self, variable: tf.Variable, value: Array) -> Op:
        if not _is_plain_value(value):
            return variable.assign(tf.cast(value, variable.dtype))
        if tf.executing_eagerly() and not self.is_eager():
            # Only the replica that builds the state is here, so it must not wait for the others.
            return self.joined([copy.assign(value) for copy in copies_of(variable)])
        if not in_v1_graph():
            return variable.assign(value)
        if not isinstance(variable, GraphChange):
            return keras2_library().backend.set_value(variable, value)
        if tf.compat.v1.get_default_session() is None:
            raise RuntimeError(
                "In a v1 graph, set an argument inside `with session.as_default():`."
            )
        return variable.assign(value).run()

    def fill(self, variable: tf.Variable, initial: float | Variable) -> None:
        if in_v1_graph():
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
                strategy = _strategy_of(beside)
                if strategy is not tf.distribute.get_strategy():
                    scopes.enter_context(strategy.scope())
                scopes.enter_context(strategy.extended.colocate_vars_with(container_of(beside)))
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
        return _starting_from(functools.partial(filled, initial, shape, dtype))

    # Gradients, before a step

    def is_sparse(self, gradient: Gradient) -> bool:
        return sparse.is_sparse(gradient)

    def gradient_for_step(self, gradient: Gradient) -> Gradient:
        if not sparse.is_sparse(gradient):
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
        return summed_over_replicas(context, gradients) if has_sum_to_do else gradients

    def highest(self, values: list[Array]) -> list[Array]:
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync == 1:
            return values
        as_rows = [tf.convert_to_tensor(value)[None] for value in values]
        return [tf.reduce_max(gathered_from_replicas(context, row), 0) for row in as_rows]

    # Replicas

    def copies(self, variable: Variable) -> tuple[Variable, ...]:
        return copies_of(variable)

    def replica_id(self) -> int | None:
        return replica_id()

    def replicas_share_variables(self) -> bool:
        strategy = tf.distribute.get_strategy()
        if isinstance(strategy, tf.distribute.experimental.CentralStorageStrategy):
            return bool(strategy.num_replicas_in_sync > 1)
        return isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy)

    def replica_views(self, variables: Sequence[Variable]) -> list[ReplicaView]:
        return replica_views(variables)

    # Several devices

    def device_count(self, variable: Variable) -> int:
        is_mirrored = isinstance(container_of(variable), tf.distribute.DistributedValues)
        return int(_strategy_of(variable).num_replicas_in_sync) if is_mirrored else 1

    def has_other_devices(self, variable: Variable) -> bool:
        return super().has_other_devices(variable) or self.replicas_share_variables()

    def own_share(self, step: Step) -> contextlib.AbstractContextManager[Step]:
        return rounds.own_share(step)

    # The order of work in a v1 graph

    def joined(self, results: Sequence[Op]) -> Op:
        """Outside a v1 graph it is a constant, which a program may still pass to `tf.group`."""
        return tf.group(results) if in_v1_graph() else tf.constant(True)

    def following(self, result: Op) -> Scope:
        return tf.control_dependencies([result]) if in_v1_graph() else contextlib.nullcontext()

    # Tracing and differentiating a model

    def trace(
        self, library: ModuleType, branch: Branch, call: Call, specs: Sequence[Spec]
    ) -> Trace:
        return tracing.trace(library, branch, call, specs)

    def check_can_differentiate(self, variables: Sequence[Variable]) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError("L-BFGS cannot run inside a tf.function or a v1 graph.")
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            # There Keras divides each loss by the number of replicas.
            raise RuntimeError("L-BFGS runs on one device. Call it outside the strategy's scope.")

    def with_gradients(
        self,
        loss: LossFunction,
        variables: Sequence[Variable],
        run_eagerly: bool,
        must_depend: bool = False,
    ) -> LossAndGradients:
        sources = [unwrapped(variable) for variable in variables]

        def evaluate(*arguments: Array) -> tuple[Array, list[Array]]:
            with tf.GradientTape() as tape:
                value = as_scalar(loss(*arguments))
            gradients = tape.gradient(value, sources)
            if must_depend and all(gradient is None for gradient in gradients):
                raise not_from_variables()
            return value, list(map(_dense, gradients, sources))

        return evaluate if run_eagerly else tf.function(evaluate, reduce_retracing=True)


def _strategy_of(variable: Variable) -> tf.distribute.Strategy:
    own = getattr(container_of(variable), "_distribute_strategy", None)
    return own or tf.distribute.get_strategy()


def _is_on_cpu(variable: tf.Variable) -> bool:
    device = device_of(variable)
    if device:
        return "CPU" in device.upper()
    return not tf.config.get_visible_devices("GPU")  # The graph will choose a GPU if there is one.


def _needing_whole_variable(param: Param) -> list[str]:
    return [each.name for each in param.formula.transforms if not each.transform.supports_lazy]


def _check_runs_on_rows(param: Param) -> None:
    names = _needing_whole_variable(param)
    if names:
        raise ValueError(
            f"{names[0]} needs the whole of {param.path}, but a lazy step sees only the rows in "
            'the batch. Leave that variable out, as with only="@matrices", or pass '
            "lazy_update=False."
        )


def _check_shape(param: Param, gradient: tf.Tensor, expected: Sequence[int | None]) -> None:
    if not gradient.shape.is_compatible_with(expected):
        raise wrong_shape(param, gradient.shape)


def _starting_from(initial_value: object) -> Scope:
    """A scope in which each replica makes a new variable with this value, whatever its strategy."""

    def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        return next_creator(**arguments | {"initial_value": initial_value})

    graph = tf.compat.v1.get_default_graph()
    private.require(tf, graph, "_variable_creator_scope")
    return graph._variable_creator_scope(create, priority=_AFTER_THE_STRATEGY)


def _is_plain_value(value: object) -> bool:
    """Whether this is a value of Python or NumPy."""
    return isinstance(value, np.ndarray | np.generic | int | float)


def _widened_and_unscaled(gradient: Gradient, loss_scale: float | None) -> Gradient:
    """In its working type, so that neither a sum nor a quotient leaves the range of 16 bits."""
    if sparse.is_sparse(gradient):
        values = _widened_and_unscaled(gradient.values, loss_scale)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    gradient = tf.convert_to_tensor(gradient)
    gradient = tf.cast(gradient, working_dtype(gradient))
    return gradient / loss_scale if loss_scale else gradient


def _dense(gradient: tf.Tensor | tf.IndexedSlices | None, variable: tf.Variable) -> tf.Tensor:
    if gradient is None:
        return tf.zeros(variable.shape, variable.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])
    return gradient


def gradients_of(
    loss: Array,
    variables: Any,
    grad_loss: Array,
    tape: tf.GradientTape | None,
    scale_loss: Callable[[Array], Array] = lambda loss: loss,
) -> list[tuple[Gradient, Variable]]:
    """The pairs for `minimize`. The loss and the variables may each be a function."""
    if tape is None:
        if not callable(loss):
            raise ValueError(
                f"`tape` is required when the loss is a tensor. Received: loss={loss!r}"
            )
        tape = tf.GradientTape()
    with tape:
        if not callable(variables):
            tape.watch([unwrapped(variable) for variable in tf.nest.flatten(variables)])
        loss = scale_loss(loss() if callable(loss) else loss)
    # Only now, because computing the loss may be what makes the variables.
    variables = tf.nest.flatten(variables() if callable(variables) else variables)
    gradients = tape.gradient(loss, variables, grad_loss)
    return list(zip(gradients, variables, strict=True))


BACKEND = TensorFlowBackend()
