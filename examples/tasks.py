"""Three training tasks, and timed runs of any length on them, for compare.py and small_state.py."""

import dataclasses
from collections.abc import Callable

import digits
import keras
import numpy as np
import phonemes
import recommender
import tensorflow as tf
from stopwatch import Stopwatch

import tfa_optreg as tfa


@dataclasses.dataclass
class Task:
    """`validation` picks rates, and `test` gives the scores. Each part is a pair (x, y)."""

    build_model: Callable[[], keras.Model]
    loss: keras.losses.Loss
    train: tuple
    validation: tuple
    test: tuple
    batch_size: int
    steps: int
    trials: int = 7  # Of the rate, for each candidate.
    tuning_seeds: tuple = (0, 100)  # Scores come from seeds 1, 2, 3 and so on.


def split(x, y, held_out):
    train = x[2 * held_out :], y[2 * held_out :]
    validation = x[:held_out], y[:held_out]
    test = x[held_out : 2 * held_out], y[held_out : 2 * held_out]
    return train, validation, test


def transformer(width=64):
    """Reads a word's letters, and predicts each of its phonemes from the earlier ones."""
    _, letters, sounds = phonemes.data(60_000)
    tokens = np.concatenate([letters + len(phonemes.PHONEMES), sounds[:, :-1]], 1)
    length = tokens.shape[1]
    layers = keras.layers

    def build_model():
        given = keras.Input((length,), dtype="int32")
        places = keras.ops.cumsum(keras.ops.ones_like(given), 1) - 1
        embedded_tokens = layers.Embedding(int(tokens.max()) + 1, width)(given)
        embedded_places = layers.Embedding(length, width)(places)
        x = embedded_tokens + embedded_places
        for _ in range(2):
            normal = layers.LayerNormalization()(x)
            x = x + layers.MultiHeadAttention(2, width // 2)(normal, normal, use_causal_mask=True)
            narrow = layers.Dense(width)
            widen = layers.Dense(2 * width, "relu")
            normal = layers.LayerNormalization()(x)
            x = x + narrow(widen(normal))
        said = layers.LayerNormalization()(x[:, phonemes.LENGTH :])
        logits = layers.Dense(len(phonemes.PHONEMES))(said)
        return keras.Model(given, logits)

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=phonemes.PAD)
    return Task(
        build_model,
        loss,
        *split(tokens, sounds[:, 1:], 2000),
        batch_size=128,
        steps=400,
        trials=5,
        tuning_seeds=(0,),
    )


def convolutional():
    """Reads the digits, each placed anywhere on a canvas of 12 by 12."""
    (train_images, train_labels), (test_images, test_labels) = digits.data()
    images = np.concatenate([train_images, test_images])
    labels = np.concatenate([train_labels, test_labels])
    random = np.random.RandomState(0)
    layers = keras.layers

    def placed(x, y, copies):
        corners = random.randint(0, 5, (copies * len(x), 2))
        canvases = [
            np.pad(image.reshape(8, 8), ((top, 4 - top), (left, 4 - left)))
            for image, (top, left) in zip(np.tile(x, (copies, 1)), corners, strict=True)
        ]
        return np.array(canvases)[..., None], np.tile(y, copies)

    def build_model():
        body = [layers.Conv2D(16, 3, activation="relu"), layers.Conv2D(32, 3, 2, activation="relu")]
        top = [
            layers.Conv2D(64, 3, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(10),
        ]
        return keras.Sequential([keras.Input((12, 12, 1)), *body, *top])

    train, validation, test = split(images, labels, 300)
    parts = [placed(*train, copies=20), placed(*validation, copies=5), placed(*test, copies=5)]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return Task(build_model, loss, *parts, batch_size=64, steps=600)


def ratings():
    pairs, scores = recommender.data()
    parts = split(pairs, scores, 10_000)
    return Task(
        lambda: recommender.build_model(pairs),
        keras.losses.MeanSquaredError(),
        *parts,
        batch_size=256,
        steps=600,
    )


TASKS = {"transformer": transformer, "convolutional": convolutional, "recommender": ratings}


class Fitted(keras.optimizers.schedules.LearningRateSchedule):
    """A tenth of a run warms up, and the rest decays in a line.

    Variables hold the peak and the length.
    """

    def __init__(self):
        self.peak = tf.Variable(0.0)
        self.steps = tf.Variable(1.0)
        self.shape = tfa.schedules.WarmupStableDecay(1.0, 100, 0, 900)

    def __call__(self, step):
        thousandths = 1000 * (tf.cast(step, "float32") + 0.5) / self.steps
        return self.peak * self.shape(thousandths)

    def get_config(self):
        return {}


class Runner:
    """One model and optimizer, traced once and then reset for each run.

    `make` takes the rate's schedule.
    """

    def __init__(self, task, make):
        self.task = task
        self.schedule = Fitted()
        self.model = task.build_model()
        self.model.compile(make(self.schedule), task.loss, steps_per_execution=20)
        cold_seconds = self.run(0.0, 20, 0)
        warm_seconds = self.run(0.0, 20, 0)
        self.compile_seconds = cold_seconds - warm_seconds

    def run(self, rate, steps, seed):
        """Trains from the start, and returns the seconds that took."""
        keras.utils.set_random_seed(seed)
        self.model.set_weights(self.task.build_model().get_weights())
        if hasattr(self.model.optimizer, "reset_state"):
            self.model.optimizer.reset_state()
        else:
            for variable in self.model.optimizer.variables:
                variable.assign(np.zeros(variable.shape))
        self.schedule.peak.assign(rate)
        self.schedule.steps.assign(steps)
        x, y = self.task.train
        size = self.task.batch_size
        random = np.random.RandomState(seed)
        epochs = steps * size // len(x) + 1
        shuffles = [random.permutation(len(x)) for _ in range(epochs)]
        order = np.concatenate(shuffles)[: steps * size]
        x_batches = x[order].reshape(steps, size, *x.shape[1:])
        y_batches = y[order].reshape(steps, size, *y.shape[1:])
        batches = tf.data.Dataset.from_tensor_slices((x_batches, y_batches))
        stopwatch = Stopwatch()
        self.model.fit(batches, verbose=0, shuffle=False, callbacks=[stopwatch])
        return stopwatch.seconds

    def loss(self, part):
        loss = self.model.evaluate(*part, 500, verbose=0)
        return float(np.nan_to_num(loss, nan=np.inf))
