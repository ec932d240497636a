"""Records addons.npz. Needs tensorflow 2.15 and tensorflow-addons 0.23.

python -m tests.oracles.record_addons
"""

import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa

from tests.oracles import problem
from tests.oracles.problem import falling

ADAM = {"learning_rate": falling(0.05), "beta_1": 0.8, "beta_2": 0.95, "epsilon": 1e-3}
RECTIFIED = {**ADAM, "weight_decay": falling(0.1), "amsgrad": True, "sma_threshold": 6.0}
WARM_UP = {"learning_rate": 0.05, "total_steps": 20, "warmup_proportion": 0.25, "min_lr": 0.01}
PENALTIES = {"l1_regularization_strength": 0.3, "l2_regularization_strength": 0.2}
INNER = {"class": "LAMB", "arguments": {**ADAM, "weight_decay": 0.1}}

DENSE = [
    ("NovoGrad", {}),
    ("NovoGrad", {**ADAM, "weight_decay": 0.1, "grad_averaging": True}),
    (
        "NovoGrad",
        {"learning_rate": 0.05, "beta_2": 0.5, "amsgrad": True, "decay": 0.1, "clipnorm": 2.0},
    ),
    ("LAMB", {}),
    (
        "LAMB",
        {
            **ADAM,
            "weight_decay": 0.1,
            "exclude_from_weight_decay": ["bias"],
            "global_clipnorm": 3.0,
        },
    ),
    (
        "LAMB",
        {
            **ADAM,
            "weight_decay_rate": 0.1,
            "exclude_from_weight_decay": ["bias:0"],
            "exclude_from_layer_adaptation": ["conv"],
        },
    ),
    ("RectifiedAdam", {}),
    ("RectifiedAdam", RECTIFIED),
    ("RectifiedAdam", WARM_UP),
    ("AdaBelief", {}),
    ("AdaBelief", RECTIFIED),
    ("AdaBelief", {**WARM_UP, "rectify": False, "clipvalue": 0.7}),
    ("Yogi", {}),
    (
        "Yogi",
        {"learning_rate": falling(0.05), "beta1": 0.8, "beta2": 0.9, "epsilon": 0.01, **PENALTIES},
    ),
    ("Yogi", {"beta1": 0.0, "initial_accumulator_value": 0.5, "activation": "tanh", "beta2": 0.9}),
    ("LazyAdam", {**ADAM, "amsgrad": True}),
    ("AdamW", {"weight_decay": 0.01}),
    (
        "AdamW",
        {
            **ADAM,
            "weight_decay": falling(0.05),
            "amsgrad": True,
            "exclude_from_weight_decay": ["bias"],
        },
    ),
    ("SGDW", {"weight_decay": 0.01}),
    (
        "SGDW",
        {
            "weight_decay": falling(0.05),
            "learning_rate": falling(0.05),
            "momentum": 0.8,
            "nesterov": True,
        },
    ),
    ("ProximalAdagrad", {}),
    (
        "ProximalAdagrad",
        {"learning_rate": falling(0.3), "initial_accumulator_value": 0.5, **PENALTIES},
    ),
    ("ConditionalGradient", {"learning_rate": 0.95}),
    ("ConditionalGradient", {"learning_rate": 0.9, "lambda_": 2.0, "epsilon": 0.1}),
    ("ConditionalGradient", {"learning_rate": 0.9, "lambda_": 2.0, "ord": "nuclear"}),
    ("COCOB", {}),
    ("COCOB", {"alpha": 5, "use_locking": True}),
    ("Lookahead", {"optimizer": INNER}),
    ("Lookahead", {"optimizer": INNER, "sync_period": 3, "slow_step_size": 0.3}),
    ("MovingAverage", {"optimizer": INNER}),
    (
        "MovingAverage",
        {"optimizer": INNER, "average_decay": 0.6, "start_step": 5, "dynamic_decay": True},
    ),
    ("MovingAverage", {"optimizer": INNER, "num_updates": 20}),
    ("SWA", {"optimizer": INNER}),
    ("SWA", {"optimizer": INNER, "start_averaging": 2, "average_period": 3}),
]
SPARSE = [
    ("NovoGrad", {**ADAM, "weight_decay": 0.1, "grad_averaging": True}),
    ("LazyAdam", ADAM),
    ("LAMB", {**ADAM, "weight_decay": 0.1}),
    ("ProximalAdagrad", {"learning_rate": falling(0.3), **PENALTIES}),
    ("ConditionalGradient", {"learning_rate": 0.9, "lambda_": 2.0}),
    ("SGDW", {"weight_decay": 0.05, "learning_rate": falling(0.05), "momentum": 0.8}),
    ("Lookahead", {"optimizer": {"class": "LazyAdam", "arguments": ADAM}, "sync_period": 3}),
]
SCHEDULES = [
    ("CyclicalLearningRate", {"scale_mode": "iterations"}),
    ("TriangularCyclicalLearningRate", {}),
    ("Triangular2CyclicalLearningRate", {}),
    ("ExponentialCyclicalLearningRate", {"gamma": 0.9}),
    ("ExponentialCyclicalLearningRate", {"gamma": 0.5, "scale_mode": "cycle"}),
]


def make(name, arguments):
    def real(value):
        if isinstance(value, dict) and "falling" in value:
            return tf.keras.optimizers.schedules.ExponentialDecay(value["falling"], 1, 0.9)
        return make(value["class"], value["arguments"]) if isinstance(value, dict) else value

    return getattr(tfa.optimizers, name)(**{key: real(value) for key, value in arguments.items()})


def trajectory(optimizer, sparse=False, frozen=()):
    variables = [
        tf.Variable(w, name=n)
        for n, w in zip(problem.SHAPES, problem.initial_weights(), strict=True)
    ]
    for step in range(problem.STEPS):
        given = problem.gradients(step, [variable.numpy() for variable in variables], sparse)
        given = [
            tf.IndexedSlices(*map(tf.constant, g)) if isinstance(g, tuple) else tf.constant(g)
            for g in given
        ]
        pairs = [
            pair
            for name, *pair in zip(problem.SHAPES, given, variables, strict=True)
            if name not in frozen
        ]
        optimizer.apply_gradients(pairs)
        if isinstance(optimizer, tfa.optimizers.AveragedOptimizerWrapper):
            yield problem.flat(optimizer.get_slot(variable, "average") for variable in variables)
        else:
            yield problem.flat(variables)


def main():
    cases = []
    for sparse, group in ((False, DENSE), (True, SPARSE)):
        for name, arguments in group:
            # Addons crashes above rank 2.
            frozen = ["conv/kernel"] * (arguments.get("ord") == "nuclear")
            case = {"class": name, "arguments": arguments, "sparse": sparse, "frozen": frozen}
            cases.append((case, list(trajectory(make(name, arguments), sparse, frozen))))
    problem.save("addons", f"tensorflow-addons {tfa.__version__}", cases)

    rates = []
    for name, arguments in SCHEDULES:
        arguments = {
            "initial_learning_rate": 0.1,
            "maximal_learning_rate": 0.9,
            "step_size": 3.5,
            **arguments,
        }
        more = {"scale_fn": lambda x: 1 / (1 + x)} if name == "CyclicalLearningRate" else {}
        schedule = getattr(tfa.optimizers, name)(**arguments, **more)
        rates.append(
            (
                {"class": name, "arguments": arguments},
                [schedule(np.float32(s)) for s in range(problem.STEPS)],
            )
        )
    problem.save("schedules", f"tensorflow-addons {tfa.__version__}", rates)


if __name__ == "__main__":
    main()
