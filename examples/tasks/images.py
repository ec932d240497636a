"""A dense net and two convolutional ones, on images."""

import gzip

import digits
import keras
import numpy as np
from keras import layers

from tasks.task import Task, debian_folder, split


def fashion_mnist(part):
    """Zalando's photographs of clothes (Xiao et al., 2017), and their labels."""
    folder = debian_folder("/usr/share/datasets/fashion-mnist", "dataset-fashion-mnist")

    def read(kind, header_bytes):
        content = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, "uint8", offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1)
    return images.astype("float32") / 255, read("labels-idx1", 8).astype("int32")


def dense():
    """A wide dense net in small batches, for two epochs. Muon's iteration outweighs the model."""

    def build_model():
        hidden = [layers.Dense(512, "relu") for _ in range(2)]
        given = keras.Input((28, 28, 1))
        return keras.Sequential([given, layers.Flatten(), *hidden, layers.Dense(10)])

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    parts = fashion_mnist("train"), fashion_mnist("t10k")
    return Task(build_model, loss, *parts, batch_size=32, steps=3750, first_rate=0.002)


def normed_convolution(x, filters, size=3, strides=1):
    x = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.9)(x)


def residual_block(x, filters, strides):
    inner = layers.ReLU()(normed_convolution(x, filters, strides=strides))
    inner = normed_convolution(inner, filters)
    if strides > 1:
        x = normed_convolution(x, filters, size=1, strides=strides)
    return layers.ReLU()(x + inner)


def residual():
    """ResNet-8 tells ten kinds of clothes apart."""

    def build_model():
        given = keras.Input((28, 28, 1))
        x = layers.ReLU()(normed_convolution(given, 16, strides=2))
        for filters, strides in [(16, 1), (32, 2), (64, 2)]:
            x = residual_block(x, filters, strides)
        return keras.Model(given, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    parts = fashion_mnist("train"), fashion_mnist("t10k")
    return Task(build_model, loss, *parts, batch_size=128, steps=600)


def convolutional():
    """Reads scikit-learn's digits, each placed anywhere on a canvas of 12 by 12.

    It takes seconds, and is too noisy to rank optimizers by.
    """
    (train_images, train_labels), (test_images, test_labels) = digits.data()
    images = np.concatenate([train_images, test_images])
    labels = np.concatenate([train_labels, test_labels])
    random = np.random.RandomState(0)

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

    train, validation = split(images, labels, 300)
    parts = placed(*train, copies=20), placed(*validation, copies=5)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return Task(build_model, loss, *parts, batch_size=64, steps=600, tuning_seeds=(0, 100))
