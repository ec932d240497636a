"""Our Adam against optax's, both jitted with their state donated.

Needs KERAS_BACKEND=jax and optax.
"""

import jax
import keras
import optax

import tfa_optreg as tfa
from benchmarks.workloads import LARGE, arrays, medians, report


def _stepper(update, state):
    gradients, update = (
        [jax.numpy.array(array) for array in arrays(LARGE, 1)],
        jax.jit(update, donate_argnums=0),
    )

    def step():
        nonlocal state
        state = jax.block_until_ready(update(state, gradients))

    return step


def optax_adam():
    weights, optimizer = (
        [keras.Variable(array) for array in arrays(LARGE, 0)],
        tfa.optimizers.Adam(),
    )
    optimizer.build(weights)
    ours = _stepper(
        lambda state, gradients: optimizer.stateless_apply(state[1], gradients, state[0]),
        tuple(
            [jax.numpy.array(variable.value) for variable in group]
            for group in (weights, optimizer.variables)
        ),
    )
    transform, parameters = optax.adam(1e-3), [jax.numpy.array(array) for array in arrays(LARGE, 0)]

    def update(state, gradients):
        updates, moments = transform.update(gradients, state[1])
        return optax.apply_updates(state[0], updates), moments

    times = medians(
        {"ours": ours, "optax": _stepper(update, (parameters, transform.init(parameters)))}
    )
    report("large, on JAX: Adam / optax.adam", *times.values(), 1.1)
