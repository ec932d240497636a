"""What bad rows cost "auto" in loss, and what Rescue and TrainingReport cost in time."""

import dataclasses
import time
import warnings

import keras
import numpy as np

import tfa_optreg as tfa
from benchmarks import models

REGRESSIONS = ["small_inputs", "concrete", "house_prices", "sacramento", "wages"]
CLASSIFICATIONS = ["cells"]
BAD_ROWS = 3

# For each kind of bad row: the part of the data, and what becomes of its values.
DAMAGE = {
    "NaN inputs": (0, lambda values: values * np.nan),
    "NaN targets": (1, lambda values: values * np.nan),
    "targets times 1,000": (1, lambda values: values * 1000),
}


def _loss(name, damage=None):
    from benchmarks.programs import PROGRAMS  # It needs the packages with the data.

    losses = []
    for seed in (1, 2, 3):
        program = PROGRAMS[name](seed)
        train = [np.array(part, "float32") for part in program.train]
        if damage:
            part, change = DAMAGE[damage]
            rows = np.random.RandomState(seed).choice(len(train[0]) // 2, BAD_ROWS, replace=False)
            train[part][rows] = change(train[part][rows])  # Validation takes the last rows.
        keras.utils.set_random_seed(seed)
        losses.append(dataclasses.replace(program, train=train).score(lambda: "auto"))
    return np.exp(np.log(losses).mean())


def bad_rows():
    warnings.filterwarnings("ignore", "Auto skipped")
    print(f"\n| Program | {' | '.join(DAMAGE)} |\n|---|---|---|---|")
    for name in REGRESSIONS + CLASSIFICATIONS:
        clean = _loss(name)
        kinds = list(DAMAGE)[: 3 if name in REGRESSIONS else 1]
        ratios = [f"{_loss(name, damage) / clean:.2f}" for damage in kinds]
        print(f"| {name} | {' | '.join(ratios)} |", flush=True)


# For each model: how to make it, its batch size, and the batches of an epoch.
WATCHED = {
    "784-256-128-64-1": (models.dense_net, 32, 400),
    "transformer of width 128": (lambda: models.transformer(2, 128), 16, 100),
}
EPOCHS = 10
ROUNDS = 3


class _Laps(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.marks = []

    def on_epoch_end(self, epoch, logs=None):
        self.marks.append(time.perf_counter())


def _epoch_seconds(model, x, batch_size, callback_class):
    """Without the first, in which the step may be compiled."""
    laps = _Laps()
    callbacks = [laps, callback_class()] if callback_class else [laps]
    model.fit(x, x.reshape(len(x), -1)[:, :1], batch_size, EPOCHS, 0, callbacks)
    return np.diff(laps.marks)


def watching():
    """It runs on any backend. Two runs without a callback show the noise."""
    classes = [None, None, tfa.callbacks.Rescue, tfa.callbacks.TrainingReport]
    print(f"\n| On {keras.backend.backend()} | ms | Neither | Rescue | TrainingReport |")
    print("|---|---|---|---|---|")
    for name, (build, batch_size, batches) in WATCHED.items():
        nets = [build() for _ in classes]
        for net in nets:
            net.compile(tfa.optimizers.Adam(), "mse")
        x = np.random.rand(batch_size * batches, *nets[0].input_shape[1:]).astype("float32")
        pairs = list(zip(nets, classes, strict=True))
        epochs = [
            [_epoch_seconds(net, x, batch_size, cls) for net, cls in pairs] for _ in range(ROUNDS)
        ]
        plain, *others = np.quantile(epochs, 0.25, axis=(0, 2))  # Noise only makes epochs longer.
        ratios = " | ".join(f"{seconds / plain:.2f}" for seconds in others)
        print(f"| {name} | {1000 * plain / batches:.1f} | {ratios} |", flush=True)
