"""Programs that classify images."""

from keras import layers
from sklearn.datasets import load_digits

from benchmarks.programs import data, program
from benchmarks.programs.program import Program, on_logits, split, stack


def digits(seed):
    """A dense net on raw pixels, by train_on_batch."""
    x, y = load_digits(return_X_y=True)
    net = stack((64,), layers.Dense(128, "relu"), layers.Dense(64, "relu"), layers.Dense(10))
    parts = split(x.astype("float32"), y, seed)
    return Program(net, on_logits(), *parts, 32, 30, program.batch_by_batch)


def few_digits(seed):
    """Convolutions on 500 digits, for 60 epochs."""
    x, y = load_digits(return_X_y=True)
    body = [layers.Conv2D(filters, 3, activation="relu") for filters in (16, 32)]
    net = stack((8, 8, 1), *body, layers.Flatten(), layers.Dense(10))
    images = x.astype("float32").reshape(-1, 8, 8, 1) / 16
    return Program(net, on_logits(), *split(images, y, seed, 1000, most=500), 32, 60)


def clothes_dense(seed):
    """A dense net, for 21,000 steps."""
    x, y = data.small_clothes()
    hidden = [layers.Dense(128, "relu"), layers.Dense(64, "relu")]
    net = stack(x.shape[1:], layers.Flatten(), *hidden, layers.Dense(10))
    return Program(net, on_logits(), *split(x, y, seed, 10_000, most=48_000), 32, 14)


def clothes_convolutional(seed):
    """Convolutions with batch norm, and EarlyStopping."""
    x, y = data.small_clothes()
    body = []
    for filters in (16, 32):
        body += [layers.Conv2D(filters, 3, 2, "same"), layers.BatchNormalization(), layers.ReLU()]
    net = stack(x.shape[1:], *body, layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10))
    parts = split(x, y, seed, 5000, most=10_000)
    return Program(net, on_logits(), *parts, 64, 30, program.early_stopping, patience=3)
