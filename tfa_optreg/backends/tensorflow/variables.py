"""TensorFlow's variables: making them, and finding each replica's plain one behind the wrappers."""

import uuid
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfa_optreg import private
from tfa_optreg.backends import in_v1_graph
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Op, Variable
from tfa_optreg.step.packing import as_identifier
from tfa_optreg.step.param import ReplicaView
from tfa_optreg.step.state import NewVariable

_STAND_IN = "_tfa_optreg_stand_in"


def unwrapped(variable: Any) -> tf.Variable:
    """The variable inside one of Keras 3 or of mixed precision. It may still be distributed."""
    if hasattr(variable, "path"):
        value = getattr(variable, "_value", None)
        variable = variable.value if value is None else value
    is_mixed = hasattr(variable, "true_dtype") or hasattr(variable, "_cast_dtype")
    return getattr(variable, "_variable", variable) if is_mixed else variable


def container_of(variable: tf.Variable) -> tf.Variable:
    """The distributed variable that this is one copy of, or else itself."""
    value_container = private.find(tf, "python.distribute.distribute_utils.value_container")
    return value_container(unwrapped(variable))


def copies_of(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """The plain variable on each replica of this process."""
    variable = unwrapped(variable)
    while isinstance(variable, _parameter_server_wrappers()):
        private.require(tf, variable, "_v")
        variable = unwrapped(variable._v)
    if isinstance(variable, tf.distribute.DistributedValues):
        return tuple(map(unwrapped, variable.values))
    return (variable,)


def _parameter_server_wrappers() -> tuple[Any, ...]:
    has_servers = "ParameterServer" in type(tf.distribute.get_strategy()).__name__
    find = private.find if has_servers else private.optional
    names = ("AggregatingVariable", "CachingVariable")
    found = [find(tf, f"python.distribute.ps_values.{name}") for name in names]
    return tuple(cls for cls in found if cls is not None)


def is_shard(variable: tf.Variable) -> bool:
    """Whether it is one of several parts of a ShardedVariable, or of a v1 partitioned variable."""
    if not hasattr(variable, "_sharded_container"):  # The mark may be on a mixed-precision wrapper.
        variable = container_of(variable)
    if hasattr(variable, "_sharded_container"):
        whole = variable._sharded_container()  # A weak reference.
        return whole is None or len(whole.variables) > 1
    part = getattr(variable, "_save_slice_info", None)
    return part is not None and list(part.var_shape) != list(part.full_shape)


def is_reference(variable: tf.Variable) -> bool:
    """Whether this is TensorFlow 1's older kind of variable."""
    return str(getattr(variable.dtype, "name", "")).endswith("_ref")


def device_of(variable: tf.Variable) -> str:
    """Empty in a v1 graph that has not placed the variable yet."""
    return str(variable.device)


def inside_xla() -> bool:
    """Whether the caller is itself being compiled."""
    is_in_xla = private.find(tf, "python.ops.control_flow_util.GraphOrParentsInXlaContext")
    return not tf.executing_eagerly() and is_in_xla(tf.compat.v1.get_default_graph())


def step_in_place_of(reference: tf.Variable, stand_in: tf.Variable) -> None:
    """Makes the coming step update a resource variable in place of a reference variable."""
    setattr(reference, _STAND_IN, stand_in)


def _as_stepped(variable: tf.Variable) -> tf.Variable:
    return getattr(variable, _STAND_IN, variable)


# Making variables


def new_variable(path: str, wanted: NewVariable) -> tf.Variable:
    def initial_value() -> tf.Tensor:
        if isinstance(wanted.initial, int | float):
            return filled(wanted.initial, wanted.shape, wanted.dtype)
        return tf.cast(_value_at_start(copies_of(wanted.initial)[0]), wanted.dtype)

    aggregations = tf.VariableAggregation
    is_shared = wanted.owner is None
    return tf.Variable(
        initial_value,
        trainable=False,
        name=as_identifier(path),
        dtype=wanted.dtype,
        shape=wanted.shape,
        aggregation=aggregations.ONLY_FIRST_REPLICA if is_shared else aggregations.NONE,
    )


def filled(number: float, shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    return tf.fill(shape, tf.constant(int(number) if "int" in dtype else number, dtype))


def _value_at_start(source: tf.Variable) -> tf.Tensor:
    if is_reference(source):
        return source.initial_value
    if not in_v1_graph():
        return source.read_value()
    # A graph may run the slot's initializer before or after the variable's own.
    is_initialized = tf.compat.v1.is_variable_initialized(source)
    return tf.cond(is_initialized, source.read_value, lambda: source.initial_value)


class GraphChange:
    """An `Adjustable`'s variable in a v1 graph. It needs no initializer, and no Saver asks for it.

    Attributes:
        value: A tensor that reads it, and gives 0 until it has been assigned.
    """

    name = "change"
    shape = ()
    trainable = False
    dtype = tf.float32

    def __init__(self) -> None:
        shared_name = f"change_{uuid.uuid4().hex}"
        with tf.init_scope():
            self._handle = tf.raw_ops.VarHandleOp(
                dtype=self.dtype, shape=(), shared_name=shared_name
            )
            self.graph = self._handle.graph
            self.value = self.__tf_tensor__()

    def assign(self, value: Array) -> Op:
        return tf.raw_ops.AssignVariableOp(resource=self._handle, value=tf.cast(value, self.dtype))

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        def read() -> tf.Tensor:
            value = tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=self.dtype)
            return tf.reshape(value, ())

        is_assigned = tf.raw_ops.VarIsInitializedOp(resource=self._handle)
        return tf.cond(is_assigned, read, lambda: tf.constant(0.0))


# Under a strategy, each replica sums gradients with the others and updates its own variables


class _CopyView(ReplicaView):
    def __init__(self, index: int) -> None:
        self._index = index

    def copy_of(self, variable: Variable) -> Variable:
        copies = copies_of(_as_stepped(variable))
        return copies[min(self._index, len(copies) - 1)]  # One that is not mirrored has only one.


class _AllAtOnceView(ReplicaView):
    """Where one trace stands for all replicas, as on a TPU, a distributed variable stays whole."""

    def copy_of(self, variable: Variable) -> Variable:
        return unwrapped(variable)


def replica_views(variables: Sequence[Variable]) -> list[ReplicaView]:
    copy_count = max((len(copies_of(variable)) for variable in variables), default=1)
    is_in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    if not is_in_replica:
        return [_CopyView(index) for index in range(copy_count)]
    replica = replica_id()
    if replica is None:
        return [_AllAtOnceView()]
    return [_CopyView(replica)] if replica < copy_count else []


def replica_id() -> int | None:
    """None where one trace stands for all replicas."""
    return private.find(tf, "python.distribute.values_util.get_current_replica_id_as_int")()


def summed_over_replicas(
    context: tf.distribute.ReplicaContext, gradients: list[Gradient]
) -> list[Gradient]:
    """The gradients' sums over all replicas. Sparse ones stay sparse."""
    # Where one trace stands for all replicas, a sum would make a sparse gradient dense.
    gathers_rows = replica_id() is None
    sums = {}
    for index, gradient in enumerate(gradients):
        if gathers_rows and isinstance(gradient, tf.IndexedSlices):
            sums[index] = _gathered_rows(context, gradient)
    rest = [index for index in range(len(gradients)) if index not in sums]
    if rest:
        reduced = _all_reduce(context, [gradients[index] for index in rest])
        sums.update(zip(rest, reduced, strict=True))
    return [sums[index] for index in range(len(gradients))]


def gathered_from_replicas(context: tf.distribute.ReplicaContext, sent: tf.Tensor) -> tf.Tensor:
    """What each replica sends, joined along the first axis.

    Mirrored replicas in one process copy it. Every strategy numbers its collectives from the same
    start, so a gather could meet the sum of an earlier strategy.
    """
    if not isinstance(context.strategy, tf.distribute.MirroredStrategy):
        return context.all_gather(sent, 0)
    parts = context.merge_call(tf.distribute.Strategy.experimental_local_results, (sent,))
    return tf.concat(parts, 0)


def _gathered_rows(context: tf.distribute.ReplicaContext, gradient: Gradient) -> tf.IndexedSlices:
    values = gathered_from_replicas(context, gradient.values)
    rows = gathered_from_replicas(context, gradient.indices)
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def _all_reduce(context: tf.distribute.ReplicaContext, gradients: list[Gradient]) -> list[Gradient]:
    """A collective sum, except in the one call in which that fails.

    A function that makes variables has its first call wrapped in a `cond`, where collectives lose
    an input. Early Keras 3 builds models and LossScaleOptimizers so. Among one machine's CPUs,
    that call can do without a collective.
    """
    if not (_is_among_local_cpus(context.strategy) and is_making_variables()):
        return list(context.all_reduce(tf.distribute.ReduceOp.SUM, gradients))

    def on_one_device(_: tf.distribute.Strategy, values: list[Gradient]) -> list[Gradient]:
        with_destinations = [(value, value) for value in values]
        reduction = tf.distribute.ReductionToOneDevice()
        return reduction.batch_reduce(tf.distribute.ReduceOp.SUM, with_destinations)

    # Copies, because one tensor that all replicas share would count only once.
    own_copies = [tf.identity(gradient) for gradient in gradients]
    return list(context.merge_call(on_one_device, (own_copies,)))


def _is_among_local_cpus(strategy: tf.distribute.Strategy) -> bool:
    if not isinstance(strategy, tf.distribute.MirroredStrategy):
        return False
    return all("CPU" in device for device in strategy.extended.worker_devices)


def is_making_variables() -> bool:
    """Whether a function that is being traced has made a variable. Each leaves one op in it."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        names = (op.name.rpartition("/")[2] for op in graph.get_operations())
        if any(name.startswith("VarIsInitializedOp") for name in names):
            return True
        graph = graph.outer_graph
    return False
