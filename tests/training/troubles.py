"""Small runs for the tests of spikes, Rescue and TrainingReport."""

import numpy as np

from tests import support

RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(640, 6)).astype("float32")
Y = (np.tanh(X[:, :2].sum(1)) + 0.3 * RANDOM.normal(size=640)).astype("float32")[:, None]
BATCH_SIZE, BATCHES = 16, 40


def net(host, optimizer, *hidden, loss="mse", is_built=True, **arguments):
    """The same weights at each call. `hidden` are functions that make a layer from `layers`."""
    keras = support.library(host)
    keras.utils.set_random_seed(1)
    body = [make(keras.layers) for make in hidden or [dense("first"), dense("second")]]
    inputs = [keras.Input((6,))] if is_built else []
    model = keras.Sequential([*inputs, *body, keras.layers.Dense(1, name="head")])
    model.compile(optimizer, loss, **arguments)
    return model


def dense(name, activation="relu", **arguments):
    return lambda layers: layers.Dense(16, activation, name=name, **arguments)


def batch_norm(layers):
    return layers.BatchNormalization(momentum=0.8)


def fit(model, *callbacks, x=X, y=Y, epochs=2, **arguments):
    arguments = {"shuffle": False, "verbose": 0, "callbacks": list(callbacks)} | arguments
    return model.fit(x, y, BATCH_SIZE, epochs, **arguments).history


def loss_of(model):
    return float(np.mean((support.as_numpy(model(X)) - Y) ** 2))


def with_rows(array, value, *rows):
    changed = array.copy()
    changed[list(rows)] = value
    return changed


def callbacks(host):
    return getattr(support.tfa.callbacks, "keras3" if host == "keras3" else "keras2")
