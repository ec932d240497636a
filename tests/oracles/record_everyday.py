"""Records everyday.npz. Needs Keras 3 and optax.

KERAS_BACKEND=jax python -m tests.oracles.record_everyday
"""

import keras
import numpy as np
import optax

from tests.oracles import problem
from tests.oracles.problem import falling, value_at

CHANGED = {
    "SGD": [{"momentum": 0.8}, {"momentum": 0.7, "nesterov": True}],
    "RMSprop": [
        {"rho": 0.7, "momentum": 0.6, "epsilon": 1e-2},
        {"rho": 0.8, "centered": True, "epsilon": 1e-2},
    ],
    "Adagrad": [
        {"initial_accumulator_value": 0.5},
        {"initial_accumulator_value": 0.0, "epsilon": 0.3},
    ],
    "Adadelta": [{"rho": 0.8, "epsilon": 1e-2}],
    "Adamax": [{"beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.1}],
    "Nadam": [{"beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.1}],
    "Ftrl": [
        {
            "learning_rate_power": -0.6,
            "initial_accumulator_value": 0.3,
            "l1_regularization_strength": 0.5,
            "l2_regularization_strength": 0.4,
            "l2_shrinkage_regularization_strength": 0.1,
            "beta": 0.2,
        }
    ],
    "Lion": [{"beta_1": 0.7, "beta_2": 0.9}],
    "Adafactor": [
        {
            "beta_2_decay": -0.6,
            "epsilon_1": 1e-2,
            "epsilon_2": 0.9,
            "clip_threshold": 0.7,
            "relative_step": False,
        }
    ],
}


def with_keras(name, arguments):
    if "learning_rate" in arguments:
        schedule = keras.optimizers.schedules.ExponentialDecay(
            arguments["learning_rate"]["falling"], 1, 0.9
        )
        arguments = arguments | {"learning_rate": schedule}
    optimizer = getattr(keras.optimizers, name)(**arguments)
    weights = list(map(keras.Variable, problem.initial_weights()))
    for step in range(problem.STEPS):
        gradients = problem.gradients(step, [weight.numpy() for weight in weights])
        optimizer.apply(list(map(keras.ops.convert_to_tensor, gradients)), weights)
        yield problem.flat(weight.numpy() for weight in weights)


def with_optax_sm3(learning_rate=0.1, momentum=0.9, epsilon=1e-8):
    rate = optax.scale_by_learning_rate(lambda step: value_at(learning_rate, step))
    transform, weights = (
        optax.chain(optax.scale_by_sm3(momentum, eps=epsilon), rate),
        problem.initial_weights(),
    )
    state = transform.init(weights)
    for step in range(problem.STEPS):
        updates, state = transform.update(
            problem.gradients(step, list(map(np.asarray, weights))), state
        )
        weights = optax.apply_updates(weights, updates)
        yield problem.flat(weights)


def with_rowwise_formula(
    learning_rate=0.001, initial_accumulator_value=0.1, epsilon=1e-7, sparse=False
):
    weights = problem.initial_weights()
    sums = [np.full(len(weight), initial_accumulator_value) for weight in weights]
    for step in range(problem.STEPS):
        for weight, total, gradient in zip(
            weights, sums, problem.gradients(step, weights, sparse), strict=True
        ):
            values, rows = (
                gradient if isinstance(gradient, tuple) else (gradient, np.arange(len(weight)))
            )
            for row in np.unique(rows):
                g = values[rows == row].sum(axis=0)
                total[row] += np.mean(np.square(g))
                weight[row] -= value_at(learning_rate, step) * g / (np.sqrt(total[row]) + epsilon)
        yield problem.flat(weights)


def cases():
    for name, changes in CHANGED.items():
        for arguments in [
            {},
            *({"learning_rate": falling(0.5), "weight_decay": 0.1, **change} for change in changes),
        ]:
            # Adadelta's default steps are too short to measure.
            arguments = arguments or ({"learning_rate": falling(1.0)} if name == "Adadelta" else {})
            yield {"class": name, "arguments": arguments}, with_keras(name, arguments)
    for arguments in (
        {},
        {"learning_rate": falling(0.3), "momentum": 0.6, "epsilon": 0.1},
        {"momentum": 0.0},
    ):
        yield {"class": "SM3", "arguments": arguments}, with_optax_sm3(**arguments)
    changed = {"learning_rate": falling(0.3), "initial_accumulator_value": 0.5, "epsilon": 0.2}
    for arguments, sparse in (({}, False), (changed, False), (changed, True)):
        case = {"class": "RowwiseAdagrad", "arguments": arguments, "sparse": sparse}
        yield case, with_rowwise_formula(**arguments, sparse=sparse)


if __name__ == "__main__":
    source = f"keras {keras.__version__}, optax {optax.__version__}"
    problem.save("everyday", source, [(case, list(path)) for case, path in cases()])
