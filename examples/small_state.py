"""What 16-bit and 8-bit state cost in held-out loss.

python examples/small_state.py phonemes  # Adam, NovoGrad and Lion on the transformer, 3 seeds each
python examples/small_state.py digits    # every rule, one seed
"""

import argparse
import functools

import baseline
import digits
import keras
import numpy as np
import runs
from tasks import TASKS

import tfa_optreg as tfa

FORMS = (None, "bfloat16", "int8")
# Where a rule's defaults learn too little on the digits to show a difference.
RATES = {
    "Adadelta": 1.0,
    "AdagradDA": 0.3,
    "Adafactor": 0.03,
    "LAMB": 0.01,
    "Muon": 0.01,
    "NovoGrad": 0.01,
    "Adagrad": 0.05,
    "Ftrl": 0.05,
    "ProximalAdagrad": 0.05,
    "RowwiseAdagrad": 0.05,
    "SGD": 0.05,
    "SGDW": 0.05,
}
ARGUMENTS = {
    "ConditionalGradient": {"learning_rate": 0.99, "lambda_": 20.0},
    "Ftrl": {"initial_accumulator_value": 1e-8},
    "SGD": {"momentum": 0.9},
    "SGDW": {"momentum": 0.9},
}


def on_phonemes():
    task = TASKS["transformer"]()
    for name, rate in (("Adam", 0.01), ("NovoGrad", 0.03), ("Lion", 0.002)):
        cells = []
        for form in FORMS:
            make_optimizer = functools.partial(with_state_dtype, name, rate, form)
            losses = [runs.run(task, make_optimizer, 200, seed).loss for seed in (1, 2, 3)]
            cells.append(f"{np.mean(losses):.3f} ± {np.std(losses):.3f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def with_state_dtype(name, rate, form, model, steps):
    schedule = baseline.Settings(rate).schedule(steps)
    return getattr(tfa.optimizers, name)(schedule, state_dtype=form)


def linear_model(optimizer):
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def on_digits():
    train, test = digits.data()
    for rule in tfa.rules.BUILT_IN:
        name = rule.__name__
        cells = []
        for form in FORMS:
            keras.utils.set_random_seed(0)
            arguments = {"learning_rate": RATES.get(name)} | ARGUMENTS.get(name, {})
            optimizer = tfa.create_optimizer(
                f"tfa_optreg>{name}", state_dtype=form, jit_compile=False, **arguments
            )
            # AdagradDA forgets the initial weights, which hidden layers need.
            build_model = linear_model if name == "AdagradDA" else digits.build_model
            model = build_model(optimizer)
            model.fit(*train, epochs=10, verbose=0)
            loss, accuracy = model.evaluate(*test, 360, verbose=0)
            cells.append(f"{loss:.3f}, {accuracy:.3f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=["phonemes", "digits"])
    task = parser.parse_args().task
    print("| Rule | float32 | bfloat16 | int8 |\n|---|---|---|---|")
    if task == "phonemes":
        on_phonemes()
    else:
        on_digits()
