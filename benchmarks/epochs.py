"""Whole epochs of `fit`."""

import functools
import time

import keras
import numpy as np

import tfa_optreg as tfa
from benchmarks import models
from benchmarks.workloads import medians, report, zipf_ids

SEQUENCES = np.random.default_rng(0).standard_normal((160, 16, 256), "float32")


class NoStep(keras.optimizers.SGD):
    """Reads one number of each gradient, so that the backward pass runs and little else."""

    def apply(self, grads, trainable_variables=None):
        firsts = [keras.ops.reshape(gradient, [-1])[0] for gradient in grads]
        self.learning_rate = keras.ops.sum(keras.ops.stack(firsts)) * 0


def _epoch_seconds(model, x, y, batch_size):
    """From inside `fit`, which can idle afterwards until tf.data's tuning thread wakes."""
    marks = []

    def mark(_):
        marks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_train_begin=mark, on_train_end=mark)
    model.fit(x, y, batch_size, callbacks=[clock], verbose=0)
    return marks[1] - marks[0]


def _epochs(build, optimizers, x, batch_size, rounds=5, y=None, loss="mse"):
    """Each optimizer's median milliseconds."""
    y = np.ones((len(x), 1)) if y is None else y
    epochs = {}
    for optimizer in optimizers:
        model = build()
        model.compile(optimizer, loss)
        epochs[model] = functools.partial(_epoch_seconds, model, x, y, batch_size)
    return medians(epochs, rounds, repeats=2, timer=lambda epoch: epoch()).values()


def fit():
    for batch_size in (8, 80):
        optimizers = [tfa.optimizers.Adam(), keras.optimizers.Adam(), NoStep()]
        mine, theirs, rest = _epochs(models.transformer, optimizers, SEQUENCES, batch_size)
        title = f"fit epoch, transformer, batches of {batch_size}"
        report(f"{title}: Adam / Keras Adam", mine, theirs)
        report(f"{title}: no step / Adam", rest, mine)
    optimizers = [tfa.optimizers.LazyAdam(), keras.optimizers.Adam()]
    times = _epochs(models.embedding_model, optimizers, zipf_ids(1_000_000, (2560, 16)), 256)
    report("fit epoch, embedding model: LazyAdam / Keras Adam", *times)


def metrics():
    measured = tfa.optimizers.Adam()
    measured.track_metrics()
    times = _epochs(models.transformer, [measured, tfa.optimizers.Adam()], SEQUENCES, 8, rounds=9)
    report("fit epoch, transformer: with metrics / without", *times, 1.05)


def period():
    """It runs on any backend."""
    random = np.random.default_rng(0)
    batches = 128  # Whole periods.
    x = random.random((32 * batches, 784), "float32")
    y = random.integers(0, 10, len(x))
    periods = (1, 16, 32)
    optimizers = [tfa.optimizers.Muon(exclude_layers="@head", period=each) for each in periods]
    optimizers.append(keras.optimizers.Adam())
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    epochs = _epochs(models.wide_net, optimizers, x, 32, rounds=3, y=y, loss=loss)
    *muons, adam = (milliseconds / batches for milliseconds in epochs)
    steps = dict(zip(periods, muons, strict=True))
    title = f"fit step, wide net, {keras.backend.backend()}"
    report(f"{title}: period 16 / period 1", steps[16], steps[1], 0.2)
    targets = {32: 1.25} if keras.backend.backend() == "tensorflow" else {}
    for each, step in steps.items():
        report(f"{title}: period {each} / Keras Adam", step, adam, targets.get(each))
