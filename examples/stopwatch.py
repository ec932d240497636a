"""Times training from inside `fit`.

`fit` can idle for seconds afterwards, until tf.data's tuning thread wakes.
"""

import time

import keras


class Stopwatch(keras.callbacks.Callback):
    """`seconds` adds up every `fit` that it was given to."""

    seconds = 0.0

    def on_train_begin(self, logs=None):
        self.start = time.perf_counter()

    def on_train_end(self, logs=None):
        self.seconds += time.perf_counter() - self.start
