"""What a program is, and the ways in which users run and end one."""

import dataclasses
import math
from collections.abc import Callable

import keras
import numpy as np

VALIDATION_SHARE = 0.2


def all_epochs(model, program):
    model.fit(*program.train, program.batch_size, program.epochs, **program.usual)


def _validated(model, program, callback):
    arguments = program.usual | {"validation_split": VALIDATION_SHARE}
    arguments["callbacks"].append(callback)
    model.fit(*program.train, program.batch_size, program.epochs, **arguments)


def early_stopping(model, program):
    _validated(model, program, keras.callbacks.EarlyStopping(patience=program.patience))


def restoring(model, program):
    stopper = keras.callbacks.EarlyStopping(patience=program.patience, restore_best_weights=True)
    _validated(model, program, stopper)


def on_plateau(model, program):
    _validated(model, program, keras.callbacks.ReduceLROnPlateau(patience=program.patience))


def short_then_long(model, program):
    for epochs in (1, program.epochs - 1):
        model.fit(*program.train, program.batch_size, epochs, **program.usual)


def epoch_by_epoch(model, program):
    for _ in range(program.epochs):
        model.fit(*program.train, program.batch_size, **program.usual)


def from_generator(model, program):
    model.fit(program.batches(), shuffle=False, **program.usual)


def batch_by_batch(model, program):
    for x, y in program.batches():
        model.train_on_batch(x, y)


@dataclasses.dataclass
class Program:
    """A model, its data and how it is trained.

    Attributes:
        train: A pair (x, y). Callbacks validate on a part of it.
        test: The pair that gives the score, which no training sees.
        first_rate: Where the search for AdamW's rate starts.
        callbacks: Further ones for each call of `fit`.
    """

    build_model: Callable[[], keras.Model]
    loss: object
    train: tuple
    test: tuple
    batch_size: int
    epochs: int
    fit: Callable = all_epochs
    patience: int = 5
    first_rate: float = 0.003
    callbacks: tuple = ()

    @property
    def usual(self):
        """Arguments for each call of `fit`."""
        return {"verbose": 0, "callbacks": list(self.callbacks)}

    @property
    def steps(self):
        """Those of a run that no callback stops."""
        is_validated = self.fit in (early_stopping, restoring, on_plateau)
        rows = len(self.train[1]) * (1 - VALIDATION_SHARE if is_validated else 1)
        return self.epochs * math.ceil(rows / self.batch_size)

    def batches(self):
        x, y = self.train
        for _ in range(self.epochs):
            order = np.random.permutation(len(y))
            for start in range(0, len(y), self.batch_size):
                rows = order[start : start + self.batch_size]
                yield x[rows], y[rows]

    def score(self, make_optimizer):
        """Trains a new model, and gives its loss on the test data."""
        model = self.build_model()
        model.compile(make_optimizer(), self.loss)
        self.fit(model, self)
        return model.evaluate(*self.test, batch_size=500, verbose=0)


def split(x, y, seed, tested=0.3, most=None):
    """The pairs for training and for the test. `tested` is a share or a number of rows."""
    order = np.random.RandomState(seed).permutation(len(y))
    count = int(tested * len(y)) if tested < 1 else tested
    test, train = order[:count], order[count:][:most]
    return (x[train], y[train]), (x[test], y[test])


def stack(shape, *layers, dtype="float32"):
    """How to make a Sequential. The layers are copied, so each model has its own."""

    def build_model():
        copies = [type(layer).from_config(layer.get_config()) for layer in layers]
        return keras.Sequential([keras.Input(shape, dtype=dtype), *copies])

    return build_model


def on_logits():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
