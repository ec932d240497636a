"""The runtime on TensorFlow: strategies, v1 graphs and the choice to compile."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_optreg import hosts, ops
from tfa_optreg.core.runtime import Pick, Runtime
from tfa_optreg.hosts import devices, private
from tfa_optreg.step.options import Options
from tfa_optreg.step.storage import identifier
from tfa_optreg.step.tasks import working_dtype
from tfa_optreg.step.tensorflow_engine import TensorFlowEngine


def plain(variable: Any) -> Any:
    """The TensorFlow variable behind a Keras 3 variable or a mixed-precision one."""
    if hasattr(variable, "path"):
        value = getattr(variable, "_value", None)
        variable = variable.value if value is None else value
    is_mixed = hasattr(variable, "true_dtype") or hasattr(variable, "_cast_dtype")
    return getattr(variable, "_variable", variable) if is_mixed else variable


def _container(variable: Any) -> Any:
    """The distributed variable that this is one copy of, or else itself."""
    return private.find(tf, "python.distribute.distribute_utils.value_container")(plain(variable))


def _replica_id() -> int | None:
    """None where one trace stands for all replicas, as on a TPU."""
    return private.find(tf, "python.distribute.values_util.get_current_replica_id_as_int")()


def is_reference(variable: Any) -> bool:
    """Whether this is TensorFlow 1's older kind of variable."""
    return str(getattr(variable.dtype, "name", "")).endswith("_ref")


def _server_wrappers() -> Any:
    """The classes that wrap a parameter server's variables."""
    has_servers = "ParameterServer" in type(tf.distribute.get_strategy()).__name__
    find = private.find if has_servers else private.optional
    found = [
        find(tf, f"python.distribute.ps_values.{name}")
        for name in ("AggregatingVariable", "CachingVariable")
    ]
    return tuple(filter(None, found))


def _copies(variable: Any) -> tuple[Any, ...]:
    variable = plain(variable)
    while isinstance(variable, _server_wrappers()):
        private.require(tf, variable, "_v")
        variable = plain(variable._v)
    return (
        tuple(map(plain, variable.values))
        if isinstance(variable, tf.distribute.DistributedValues)
        else (variable,)
    )


def _pick(index: int, variable: Any) -> Any:
    copies = _copies(
        getattr(variable, "_tfa_optreg_mirror", variable)
    )  # See `v1.py` for reference variables.
    return copies[min(index, len(copies) - 1)]


def _unscaled(gradient: Any, scale: float | None) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(
            _unscaled(gradient.values, scale), gradient.indices, gradient.dense_shape
        )
    gradient = tf.convert_to_tensor(gradient)
    gradient = tf.cast(gradient, working_dtype(gradient))
    return gradient / scale if scale else gradient


def _summed(context: tf.distribute.ReplicaContext, gradients: list[Any]) -> list[Any]:
    """Sums gradients over replicas.

    A function that makes variables has its first call wrapped in a `cond`, where collectives lose an input.
    Early Keras 3 builds models and LossScaleOptimizers so. Among CPUs, that one call can do without a collective.
    """
    is_local = isinstance(context.strategy, tf.distribute.MirroredStrategy)
    is_among_cpus = is_local and all(
        "CPU" in device for device in context.strategy.extended.worker_devices
    )
    if not (is_among_cpus and _is_making_variables()):
        return list(context.all_reduce(tf.distribute.ReduceOp.SUM, gradients))

    def on_one_device(_: tf.distribute.Strategy, values: list[Any]) -> Any:
        pairs = [(value, value) for value in values]
        return tf.distribute.ReductionToOneDevice().batch_reduce(tf.distribute.ReduceOp.SUM, pairs)

    # Copies, because one tensor that all replicas share would count once.
    return list(context.merge_call(on_one_device, (list(map(tf.identity, gradients)),)))


def _is_making_variables() -> bool:
    """Whether a function that is being traced has made a variable. TensorFlow adds one op to it for each."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        if any(
            op.name.rpartition("/")[2].startswith("VarIsInitializedOp")
            for op in graph.get_operations()
        ):
            return True
        graph = graph.outer_graph
    return False


class TensorFlowRuntime(Runtime):
    """Each replica sums gradients with the others, and then updates its own copy of every variable."""

    alarms_when_compiled = False
    has_sparse_steps = True
    counter_dtype = (
        "int64"  # TensorFlow keeps int32 variables on the host, out of a compiled GPU step's reach.
    )

    def engine(
        self, options: Options | None = None, compiles: bool = False, kernels: Any = None
    ) -> TensorFlowEngine:
        is_in_xla = private.find(tf, "python.ops.control_flow_util.GraphOrParentsInXlaContext")
        inside_xla = not tf.executing_eagerly() and is_in_xla(tf.compat.v1.get_default_graph())
        compiles = (
            compiles
            and not tf.config.functions_run_eagerly()
            and not devices.may_need_determinism()
        )
        lazy = options is not None and options.lazy_update
        xla_works = devices.xla_works if compiles else None
        return TensorFlowEngine(
            xla_works, inside_xla, lazy, devices.has_fused_kernels(), kernels, devices.barrier
        )

    def key(self, variable: Any) -> Hashable:
        return id(_container(variable))

    def is_graph(self) -> bool:
        return hosts.in_v1_graph()

    def numpy(self, value: Any) -> np.ndarray:
        if isinstance(value, np.ndarray | np.generic | int | float):
            return np.array(value)
        if hosts.in_v1_graph():
            return np.asarray(hosts.keras2_library().backend.get_value(value))
        with tf.init_scope():
            return np.array(value.numpy())

    def has_value(self, variable: Any) -> bool:
        with tf.init_scope():
            return hosts.in_v1_graph() or bool(_copies(variable)[0].is_initialized())

    def sampled(self, variable: Any) -> Any:
        if not self.has_value(variable):
            return tf.zeros(ops.shape(variable))
        return (
            self.numpy(variable)
            if hosts.in_v1_graph()
            else tf.convert_to_tensor(_copies(variable)[0])
        )

    def stacked(self, arrays: list[Any]) -> Any:
        return np.stack(arrays) if hosts.in_v1_graph() else tf.stack(arrays)

    def peek(self, variable: Any) -> float | None:
        if isinstance(variable, _GraphChange):
            session = tf.compat.v1.get_default_session()
            return (
                None
                if session is None or session.graph is not variable.graph
                else session.run(variable.value)
            )
        return float(self.numpy(variable))

    def store(self, variable: Any, value: Any) -> Any:
        is_number = isinstance(value, np.ndarray | np.number | int | float)
        if not hosts.in_v1_graph() or not is_number:
            return variable.assign(value if is_number else tf.cast(value, variable.dtype))
        if not isinstance(variable, _GraphChange):
            return hosts.keras2_library().backend.set_value(variable, value)
        if tf.compat.v1.get_default_session() is None:
            raise RuntimeError(
                "In a v1 graph, set an argument inside `with session.as_default():`."
            )
        return variable.assign(value).run()

    def fill(self, variable: Any, initial: Any) -> None:
        if hosts.in_v1_graph():
            return super().fill(variable, initial)
        is_number = isinstance(initial, int | float)
        variable.assign(
            tf.cast(
                tf.fill(ops.shape(variable), np.float64(initial)) if is_number else initial,
                variable.dtype,
            )
        )

    def highest(self, values: list[Any]) -> list[Any]:
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync == 1:
            return values
        return [
            tf.reduce_max(context.all_gather(tf.convert_to_tensor(value)[None], 0), 0)
            for value in values
        ]

    @contextlib.contextmanager
    def creating(self, beside: Any = None) -> Iterator[None]:
        with tf.init_scope(), contextlib.ExitStack() as scopes:
            if beside is not None:
                beside = _container(beside)
                strategy = (
                    getattr(beside, "_distribute_strategy", None) or tf.distribute.get_strategy()
                )
                if strategy is not tf.distribute.get_strategy():
                    scopes.enter_context(strategy.scope())
                scopes.enter_context(strategy.extended.colocate_vars_with(beside))
            yield

    def filling(
        self, number: Any, shape: tuple[int, ...], dtype: str
    ) -> contextlib.AbstractContextManager[Any]:
        """Several workers broadcast each initial value, by an op that takes no narrow integers. A number needs none."""
        has_workers = isinstance(
            tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy
        )
        if not has_workers or dtype not in ("int8", "uint8", "int16"):
            return contextlib.nullcontext()

        def create(next_creator: Callable[..., Any], **arguments: Any) -> Any:
            return next_creator(
                **arguments | {"initial_value": functools.partial(_filled, number, shape, dtype)}
            )

        graph = tf.compat.v1.get_default_graph()
        private.require(tf, graph, "_variable_creator_scope")
        # It must run after the strategy's creator, at 100, and before a tf.function's, at 50, which calls no other.
        return graph._variable_creator_scope(create, priority=75)

    def standard(self, gradient: Any) -> Any:
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        values, rows = map(tf.convert_to_tensor, (gradient.values, gradient.indices))
        return tf.IndexedSlices(values, rows, gradient.dense_shape)

    def combined(self, gradients: list[Any], scale: float | None, aggregate: bool) -> list[Any]:
        context = tf.distribute.get_replica_context()
        if context is None:
            raise RuntimeError(
                "Gradients cannot be applied in a cross-replica context. Call this in strategy.run."
            )
        aggregate = aggregate and context.num_replicas_in_sync > 1
        if scale or aggregate:
            gradients = [_unscaled(gradient, scale) for gradient in gradients]
        if not aggregate:
            return gradients
        # Where one trace stands for all replicas, as on a TPU, the sum would make a sparse gradient dense.
        gathers = _replica_id() is None
        gathered = {
            index: tf.IndexedSlices(
                context.all_gather(g.values, 0), context.all_gather(g.indices, 0), g.dense_shape
            )
            for index, g in enumerate(gradients)
            if gathers and isinstance(g, tf.IndexedSlices)
        }
        rest = [gradient for index, gradient in enumerate(gradients) if index not in gathered]
        summed = iter(_summed(context, rest) if rest else ())
        return [
            gathered[index] if index in gathered else next(summed)
            for index in range(len(gradients))
        ]

    def copies(self, variable: Any) -> tuple[Any, ...]:
        return _copies(variable)

    def on_copies(self, variables: Sequence[Any], action: Callable[[Pick], None]) -> Any:
        count = max((len(_copies(variable)) for variable in variables), default=1)
        in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        replica = _replica_id() if in_replica else None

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
        return (
            tf.control_dependencies([result]) if hosts.in_v1_graph() else contextlib.nullcontext()
        )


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


def _filled(number: float, shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    return tf.fill(shape, tf.constant(int(number) if "int" in dtype else number, dtype))


def new_variable(
    name: str, initial: Any, shape: tuple[int, ...], dtype: str, is_shared: bool
) -> tf.Variable:
    """A resource variable that starts from a number or from another variable's value."""

    def value() -> tf.Tensor:
        if isinstance(initial, int | float):
            return _filled(initial, shape, dtype)
        source = _copies(initial)[0]
        if is_reference(source):
            return tf.cast(source.initial_value, dtype)
        if hosts.in_v1_graph():  # The initializer must work before the variable's own has run.
            return tf.cast(
                tf.cond(
                    tf.compat.v1.is_variable_initialized(source),
                    source.read_value,
                    lambda: source.initial_value,
                ),
                dtype,
            )
        return tf.cast(source.read_value(), dtype)

    aggregation = (
        tf.VariableAggregation.ONLY_FIRST_REPLICA if is_shared else tf.VariableAggregation.NONE
    )
    return tf.Variable(
        value,
        trainable=False,
        name=identifier(name),
        dtype=dtype,
        shape=shape,
        aggregation=aggregation,
    )


class _GraphChange:
    """An `Adjustable`'s variable in a v1 graph. It needs no initializer, and a Saver does not ask for it."""

    dtype = tf.float32

    def __init__(self) -> None:
        with tf.init_scope():
            self._handle = tf.raw_ops.VarHandleOp(
                dtype=self.dtype, shape=(), shared_name=f"change_{uuid.uuid4().hex}"
            )
            self.graph, self.value = self._handle.graph, self.__tf_tensor__()

    def assign(self, value: Any) -> Any:
        return tf.raw_ops.AssignVariableOp(resource=self._handle, value=tf.cast(value, self.dtype))

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        def read() -> tf.Tensor:
            return tf.reshape(
                tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=self.dtype), ()
            )

        return tf.cond(
            tf.raw_ops.VarIsInitializedOp(resource=self._handle), read, lambda: tf.constant(0.0)
        )


def new_change() -> Any:
    return _GraphChange()
