"""An exhibit's own variables, with gradients from backward passes.

Each is made once, when it is first needed.
"""

import functools
import zlib
from typing import NamedTuple

import numpy as np

from tests import support
from tests.zoo import custom, exhibits, on_jax
from tests.zoo.exhibits import BACKEND


class Specimen(NamedTuple):
    layer: object
    variables: list
    start: list  # The values that Keras gave the variables.
    passes: list  # For each of two batches, the variables' gradients as the framework gave them.


def is_sparse(gradient):
    return hasattr(gradient, "dense_shape")


def densified(gradient):
    return support.tf.convert_to_tensor(gradient) if is_sparse(gradient) else gradient


def as_arrays(gradients):
    return [
        g if isinstance(g, np.ndarray | np.generic) else support.as_numpy(densified(g))
        for g in gradients
    ]


def assign(variables, values):
    """In place, so that a variable keeps its layout in memory."""
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _backward_function(layer, loss_of, example):
    """A function from the layer's arguments to the gradients of its trainable variables."""
    variables = layer.trainable_variables

    def on_tensorflow(arguments):
        with support.tf.GradientTape() as tape:
            loss = loss_of(layer(*arguments))
        return tape.gradient(loss, variables)

    def on_torch(arguments):
        import torch

        return list(
            torch.autograd.grad(
                loss_of(layer(*arguments)), [variable.value for variable in variables]
            )
        )

    if BACKEND == "jax":
        return on_jax.backward_function(layer, loss_of, example)
    return on_tensorflow if BACKEND == "tensorflow" else on_torch


def symbolic_input(keras, exhibit):
    return keras.Input(exhibit.shape, dtype="int32" if exhibit.ids else "float32")


@functools.cache
def specimen(keras, name):
    exhibit, ops = exhibits.everything(keras)[name], custom.operations(keras)
    seed = zlib.crc32(name.encode()) % 10**6
    keras.utils.set_random_seed(seed)
    random = np.random.RandomState(seed)
    batches = [exhibit.arguments(support.tensor(exhibit.batch(random))) for _ in range(2)]
    is_symbolic = BACKEND == "jax"  # A real call would compile each of its operations.
    arguments = exhibit.arguments(symbolic_input(keras, exhibit)) if is_symbolic else batches[0]
    with on_jax.cheap_initializers(seed):
        layer = exhibit.make()
        layer(*arguments)
    variables = list(layer.trainable_variables)
    start = [np.array(value) for value in support.values(variables)]
    backward = _backward_function(layer, lambda output: ops.sum(ops.sin(output + 1)), batches[0])
    first = backward(batches[0])
    # The second pass is from a little way downhill, where no LoRA factor is zero, and so both have
    # a gradient.
    slopes = as_arrays(first)
    assign(
        variables,
        [value - 0.02 * np.sign(slope) for value, slope in zip(start, slopes, strict=True)],
    )
    second = backward(batches[1])
    assign(variables, start)
    return Specimen(layer, variables, start, [first, second])


def gathered(keras, names):
    """Several specimens as one, with its variables back at their start. Its `layer` is a list."""
    parts = [specimen(keras, name) for name in names]
    variables = [variable for part in parts for variable in part.variables]
    start = [value for part in parts for value in part.start]
    passes = [[gradient for part in parts for gradient in part.passes[index]] for index in range(2)]
    assign(variables, start)
    return Specimen([part.layer for part in parts], variables, start, passes)


def _scaled(gradient, factor):
    if is_sparse(gradient):
        return support.tf.IndexedSlices(
            gradient.values * factor, gradient.indices, gradient.dense_shape
        )
    return np.asarray(gradient * factor) if BACKEND == "jax" else gradient * factor


def gradient_steps(sample, count, spoiled=None):
    """Gradients for that many steps, which change in size, sign and rows.

    One at step `spoiled` is not finite.
    """
    factors = [1.0, 0.7, -0.4, 2.0, 0.03, -1.3, 0.9]
    steps = [
        [_scaled(gradient, factors[index]) for gradient in sample.passes[index % 2]]
        for index in range(count)
    ]
    if spoiled is not None:
        steps[spoiled][-1] = _scaled(steps[spoiled][-1], float("nan"))
    return steps


def as_dense(steps):
    return [[densified(gradient) for gradient in gradients] for gradients in steps]
