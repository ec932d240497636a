"""The time of a step of `fit`, and the bytes of state, with "auto" over those with "adam"."""

import time

import keras
import numpy as np

import tfa_optreg as tfa
from benchmarks.programs import PROGRAMS
from benchmarks.programs.program import Program, on_logits, stack

NAMES = [
    "cancer",
    "flights",
    "films",
    "electricity",
    "short_reviews",
    "quotations",
    "clothes_dense",
    "clothes_convolutional",
    "autoencoder",
]
STEPS = 160
ROUNDS = 3


def _wide():
    x, y = np.random.rand(STEPS * 32, 784).astype("float32"), np.arange(STEPS * 32) % 10
    hidden = [keras.layers.Dense(512, "relu") for _ in range(2)]
    return Program(stack((784,), *hidden, keras.layers.Dense(10)), on_logits(), (x, y), (), 32, 1)


class _Laps(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds = time.perf_counter() - self.start


def _compared(program):
    rows = np.arange(STEPS * program.batch_size) % len(program.train[1])
    data = [part[rows] for part in program.train]
    models = [program.build_model() for _ in range(2)]
    # The choices are those for a long run, which takes all of Muon's steps that it can afford.
    for model, optimizer in zip(models, [tfa.optimizers.Auto(steps=10_000), "adam"], strict=True):
        model.compile(optimizer, program.loss)

    def seconds(model):
        laps = _Laps()
        model.fit(*data, program.batch_size, verbose=0, callbacks=[laps])
        return laps.seconds

    ours, theirs = np.min([list(map(seconds, models)) for _ in range(1 + ROUNDS)][1:], axis=0)
    our_state, their_state = (sum(v.numpy().nbytes for v in m.optimizer.variables) for m in models)
    return f"{1000 * theirs / STEPS:.2f} | {ours / theirs:.2f} | {our_state / their_state:.2f}"


def auto_step():
    print(
        f"\n| On {keras.backend.backend()} | Adam's step in ms | Time | State |\n|---|---|---|---|"
    )
    programs = {name: PROGRAMS[name](1) for name in NAMES} | {"784-512-512-10": _wide()}
    for name, program in programs.items():
        print(f"| {name} | {_compared(program)} |", flush=True)
