"""Compares SAM with plain training on scikit-learn's digits, when 40% of the labels are wrong.

python examples/noisy_labels.py [--epochs 100] [--seeds 3]

SAM takes two passes for each batch, so it gets half the epochs. Held-out labels are clean.
"""

import argparse

import keras
import numpy as np
from digits import build_model, data

import tfa_optreg as tfa

WRONG_SHARE = 0.4
BATCH = 64

# Each is a share of the epochs, and SAM's arguments or None.
RUNS = {
    "plain": (1.0, None),
    "plain, half the epochs": (0.5, None),
    "SAM, rho=0.05": (0.5, {"rho": 0.05}),
    "SAM, rho=0.2": (0.5, {"rho": 0.2}),
    "SAM, adaptive, rho=1": (0.5, {"rho": 1.0, "adaptive": True}),
}


def with_wrong_labels(labels, seed):
    random = np.random.RandomState(seed)
    is_wrong = random.rand(len(labels)) < WRONG_SHARE
    another = (labels + random.randint(1, 10, len(labels))) % 10
    return np.where(is_wrong, another, labels)


def accuracies(epochs, sam_arguments, seed):
    """The held-out accuracy after each epoch."""
    keras.utils.set_random_seed(seed)
    (images, labels), held_out = data()
    steps = epochs * -(-len(images) // BATCH)
    optimizer = tfa.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, steps), momentum=0.9)
    if sam_arguments is not None:
        optimizer = tfa.optimizers.SAM(optimizer, **sam_arguments)
    history = build_model(optimizer).fit(
        images, with_wrong_labels(labels, seed), BATCH, epochs, validation_data=held_out, verbose=0
    )
    return history.history["val_accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Training | Passes over the data | Last accuracy | Best epoch's |\n|---|---|---|---|")
    for name, (share, sam_arguments) in RUNS.items():
        epochs = int(share * arguments.epochs)
        runs = np.array([accuracies(epochs, sam_arguments, n) for n in range(arguments.seeds)])
        passes = epochs if sam_arguments is None else 2 * epochs
        last, best = (f"{x.mean():.3f} ± {x.std():.3f}" for x in (runs[:, -1], runs.max(axis=1)))
        print(f"| {name} | {passes} | {last} | {best} |", flush=True)


if __name__ == "__main__":
    main()
