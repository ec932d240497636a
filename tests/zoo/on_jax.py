"""Makes the zoo cheap to build on JAX.

JAX compiles each operation for each shape, which would make building the zoo cost more than testing
it.
"""

import contextlib
from unittest import mock

import numpy as np

from tests.support import keras

_RANDOM = ("VarianceScaling", "Orthogonal", "RandomNormal", "RandomUniform")


@contextlib.contextmanager
def cheap_initializers(seed):
    """NumPy draws the random weights.

    Unlike PyTorch's, a JAX array keeps no trace of how it was computed.
    """
    random = np.random.RandomState(seed)

    def draw(_, shape, dtype=None):
        return random.uniform(-0.5, 0.5, shape).astype("float32")

    with contextlib.ExitStack() as patches:
        for name in _RANDOM if keras.backend.backend() == "jax" else ():
            patches.enter_context(
                mock.patch.object(getattr(keras.initializers, name), "__call__", draw)
            )
        yield


def backward_function(layer, loss_of, example):
    """A function from the layer's arguments to its variables' gradients, as NumPy arrays."""
    import jax

    def weights():
        return [variable.value for variable in layer.trainable_variables]

    def loss_at(trainable, arguments):
        others = [variable.value for variable in layer.non_trainable_variables]
        output, _ = layer.stateless_call(trainable, others, *arguments)
        return loss_of(output)

    lowered = jax.jit(jax.grad(loss_at)).lower(weights(), example)
    compiled = lowered.compile({"xla_backend_optimization_level": 0})
    return lambda arguments: [np.asarray(gradient) for gradient in compiled(weights(), arguments)]
