"""On TensorFlow a call is traced into a graph that never runs."""

import contextlib
import re
from collections.abc import Hashable, Iterator, Sequence
from types import ModuleType

import tensorflow as tf

from tfa_optreg.parts.calls import Call, Operation, Spec, Tensor, Trace
from tfa_optreg.parts.layers import Branch

_MAY_MULTIPLY = re.compile(r"MatMul|Einsum|Conv|Dot|Solve|RNN|LSTM|GRU|While|If$|Case|Call|PyFunc")


def trace(library: ModuleType, branch: Branch, call: Call, specs: Sequence[Spec]) -> Trace:
    variables: dict[Hashable, Tensor] = {}
    # In Keras 3 this keeps the call's losses apart from those of a step that is being traced.
    scope = getattr(library, "StatelessScope", contextlib.nullcontext)

    @tf.function
    def forward(*tensors: tf.Tensor) -> list[tf.Tensor]:
        for key, variable in branch.variables.items():
            variables[key] = _described(_handle_behind(tf.convert_to_tensor(variable)))
        with scope(), _functions_inlined():
            return call.run(branch.layer, tensors)

    with tf.init_scope():
        signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
        graph = forward.get_concrete_function(*signature).graph
    operations = list(map(_as_operation, graph.get_operations()))
    inputs = list(map(_described, graph.inputs[: len(specs)]))
    return Trace(inputs, variables, operations, list(map(_described, graph.outputs)))


def _as_operation(op: tf.Operation) -> Operation:
    multiplies = bool(_MAY_MULTIPLY.search(op.type))
    return Operation(
        list(map(_described, op.inputs)), list(map(_described, op.outputs)), multiplies
    )


def _described(tensor: tf.Tensor) -> Tensor:
    return Tensor.of(tensor.name, tensor.dtype.name)


def _handle_behind(value: tf.Tensor) -> tf.Tensor:
    while value.op.inputs:
        value = value.op.inputs[0]
    return value


@contextlib.contextmanager
def _functions_inlined() -> Iterator[None]:
    """A `call` with a `tf.function` of its own would otherwise be a single operation."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
