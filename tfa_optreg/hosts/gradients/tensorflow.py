"""On TensorFlow, a tape inside a `tf.function`."""

import tensorflow as tf

from tfa_optreg.hosts.gradients.base import (
    Differentiator,
    LossAndGradients,
    LossFunction,
    as_scalar,
    not_from_variables,
)
from tfa_optreg.hosts.runtimes.tensorflow import TensorFlowRuntime
from tfa_optreg.hosts.runtimes.tensorflow_variables import unwrapped
from tfa_optreg.ops import Array


class TensorFlowDifferentiator(Differentiator):
    runtime = TensorFlowRuntime()

    def check(self) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError("L-BFGS cannot run inside a tf.function or a v1 graph.")
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            # There Keras divides each loss by the number of replicas.
            raise RuntimeError("L-BFGS runs on one device. Call it outside the strategy's scope.")

    def with_gradients(self, loss: LossFunction, must_depend: bool = False) -> LossAndGradients:
        sources = [unwrapped(variable) for variable in self.variables]

        def evaluate(*arguments: Array) -> tuple[Array, list[Array]]:
            with tf.GradientTape() as tape:
                value = as_scalar(loss(*arguments))
            gradients = tape.gradient(value, sources)
            if must_depend and all(gradient is None for gradient in gradients):
                raise not_from_variables()
            return value, list(map(_dense, gradients, sources))

        return evaluate if self.run_eagerly else tf.function(evaluate, reduce_retracing=True)


def _dense(gradient: tf.Tensor | tf.IndexedSlices | None, variable: tf.Variable) -> tf.Tensor:
    if gradient is None:
        return tf.zeros(variable.shape, variable.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])
    return gradient


DIFFERENTIATOR = TensorFlowDifferentiator
