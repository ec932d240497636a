"""One timed run of a task, from a new model to its validation loss."""

import time
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

STEPS_PER_CALL = 5


class Run(NamedTuple):
    steps: int
    loss: float
    seconds: float  # Without compiling.
    compile_seconds: float


class _Laps(keras.callbacks.Callback):
    """The seconds of each call of the training function, with Keras's work between them."""

    def on_train_begin(self, logs=None):
        self.times = [time.perf_counter()]

    def on_train_batch_begin(self, batch, logs=None):
        if batch:
            self.times.append(time.perf_counter())

    def on_train_end(self, logs=None):
        self.times.append(time.perf_counter())
        self.seconds = np.diff(self.times)


def whole_calls(steps):
    """The nearest length that a run can have."""
    return STEPS_PER_CALL * max(2, round(steps / STEPS_PER_CALL))


def _batches(task, steps, seed):
    x, y = task.train
    random = np.random.RandomState(seed)
    epochs = steps * task.batch_size // len(x) + 1
    order = np.concatenate([random.permutation(len(x)) for _ in range(epochs)])
    rows = order[: steps * task.batch_size].reshape(steps, task.batch_size)
    return tf.data.Dataset.from_tensor_slices((x[rows], y[rows]))


def run(task, make_optimizer, steps, seed):
    """`make_optimizer` takes the model and the steps. A seed fixes the weights and the batches."""
    keras.utils.clear_session()
    keras.utils.set_random_seed(seed)
    model = task.build_model()
    batches = _batches(task, steps, seed)

    start = time.perf_counter()
    model.compile(make_optimizer(model, steps), task.loss, steps_per_execution=STEPS_PER_CALL)
    laps = _Laps()
    model.fit(batches, verbose=0, shuffle=False, callbacks=[laps])
    later_laps = laps.seconds[1:]
    seconds = later_laps.sum() + np.median(later_laps)
    compile_seconds = laps.times[-1] - start - seconds

    loss = model.evaluate(*task.validation, batch_size=250, verbose=0)
    return Run(steps, float(np.nan_to_num(loss, nan=np.inf)), seconds, compile_seconds)


def tuning_loss(task, make_optimizer):
    """The loss of a full run, on other seeds than those of the scores."""
    results = [run(task, make_optimizer, task.steps, seed) for seed in task.tuning_seeds]
    return np.mean([result.loss for result in results])
