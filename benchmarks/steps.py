"""Functions that each take one optimizer step on a workload, inside `tf.function` as `fit` does."""

import itertools

import keras
import tensorflow as tf

import tfa_optreg as tfa
from benchmarks import workloads


def ours(name, **arguments):
    """With "native", the functions here get the loops that `fit` gets by default."""
    return tfa.create_optimizer(f"tfa_optreg>{name}", jit_compile="native", **arguments)


def _variables(optimizer, shapes):
    is_keras3 = hasattr(optimizer, "stateless_apply")
    return [
        (keras.Variable if is_keras3 else tf.Variable)(array)
        for array in workloads.arrays(shapes, 0)
    ]


def dense(optimizer, shapes, jit_compile=False):
    # Gradients are held in variables, because passing many tensors into a function costs
    # milliseconds.
    weights, gradients = (
        _variables(optimizer, shapes),
        [tf.Variable(array) for array in workloads.arrays(shapes, 1)],
    )

    @tf.function(jit_compile=jit_compile)
    def step():
        optimizer.apply_gradients(
            zip([gradient.read_value() for gradient in gradients], weights, strict=True)
        )

    return step


def floor(shapes):
    """`w += g`, which is three passes over memory."""
    pairs = [(tf.Variable(array), tf.Variable(array)) for array in workloads.arrays(shapes, 0)]

    @tf.function
    def step():
        for weight, gradient in pairs:
            weight.assign_add(gradient, read_value=False)

    return step


def table(optimizer, rows=1_000_000, jit_compile=False):
    (weight,), values = (
        _variables(optimizer, [(rows, 64)]),
        tf.Variable(workloads.arrays([(4096, 64)], 1)[0]),
    )
    batches = itertools.cycle(map(tf.constant, workloads.zipf_ids(rows, (16, 4096))))

    @tf.function(jit_compile=jit_compile)
    def step(ids):
        optimizer.apply_gradients(
            [(tf.IndexedSlices(values.read_value(), ids, tf.constant([rows, 64])), weight)]
        )

    return lambda: step(next(batches))
