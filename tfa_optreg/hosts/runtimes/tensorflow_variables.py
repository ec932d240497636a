"""TensorFlow's variables: making them, and finding the plain ones behind its many wrappers."""

import uuid
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.hosts import private
from tfa_optreg.interfaces.host import NewVariable
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Op
from tfa_optreg.step.storage.packing import as_identifier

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


def step_in_place_of(reference: tf.Variable, stand_in: tf.Variable) -> None:
    """Makes the coming step update a resource variable in place of a reference variable."""
    setattr(reference, _STAND_IN, stand_in)


def as_stepped(variable: tf.Variable) -> tf.Variable:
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
    if not hosts.in_v1_graph():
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
