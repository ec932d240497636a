"""Trains one model with "auto" in several processes, and resumes from its latest checkpoint.

It needs Keras 3.16, JAX, orbax-checkpoint and scikit-learn. Without --process, it starts both
processes on this machine, so these two commands stop a run and then finish it:

    KERAS_BACKEND=jax python examples/many_processes.py FOLDER --stop_after 2
    KERAS_BACKEND=jax python examples/many_processes.py FOLDER

On two machines that share FOLDER, run it on each with --process 0 or 1, and with --coordinator set
to the first one's address and a free port.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

import tfa_optreg  # noqa: F401 (it gives Keras the name "auto")

EPOCHS = 4
BATCH_SIZE = 384  # Of all processes together.
EXAMPLES = 4 * BATCH_SIZE  # A shorter last batch might not divide among the devices.


def build_model():
    """It has 65 MB of state, which is enough for "auto" to divide it."""
    hidden = [keras.layers.Dense(2048, "relu", name=f"hidden_{index}") for index in range(3)]
    layers = [keras.Input((64,)), *hidden, keras.layers.Dense(10, name="head")]
    model = keras.Sequential(layers, name="digits")  # A checkpoint finds weights by these names.
    model.compile("auto", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


class StopAfter(keras.callbacks.Callback):
    """Stands for whatever interrupts a long run."""

    def __init__(self, epochs):
        self.epochs = epochs

    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = epoch + 1 == self.epochs


def train(arguments):
    """Every process runs all of this. Each has its own share of the data."""
    keras.distribution.initialize(arguments.coordinator, arguments.processes, arguments.process)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    keras.utils.set_random_seed(0)
    images, labels = shuffle(*load_digits(return_X_y=True), random_state=0, n_samples=EXAMPLES)
    share = slice(arguments.process, None, arguments.processes)

    folder = arguments.folder.resolve()
    saved_epochs = [int(path.name) + 1 for path in folder.glob("*") if path.name.isdigit()]
    model = keras.saving.load_model(str(folder)) if saved_epochs else build_model()
    history = model.fit(
        (images[share] / 16).astype("float32"),
        labels[share],
        batch_size=BATCH_SIZE // arguments.processes,
        epochs=EPOCHS,
        initial_epoch=max(saved_epochs, default=0),
        shuffle=False,
        callbacks=[keras.callbacks.OrbaxCheckpoint(str(folder)), StopAfter(arguments.stop_after)],
        verbose=0,
    )
    if arguments.process == 0 and history.epoch:
        model.optimizer.summary()
        for epoch, loss in zip(history.epoch, history.history["loss"], strict=True):
            print(f"Epoch {epoch + 1}: loss {loss:.6f}")


def start_all_here(arguments):
    environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": arguments.coordinator}
    commands = [[sys.executable, *sys.argv, f"--process={i}"] for i in range(arguments.processes)]
    running = [subprocess.Popen(command, env=environment) for command in commands]
    codes = [process.wait() for process in running]
    sys.exit(any(codes))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--stop_after", type=int, metavar="EPOCHS")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--process", type=int, help="this one's number, from 0")
    parser.add_argument("--coordinator", default="127.0.0.1:23700")
    arguments = parser.parse_args()
    if arguments.process is None:
        start_all_here(arguments)
    train(arguments)


if __name__ == "__main__":
    main()
