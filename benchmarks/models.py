"""The models that are timed in `fit`."""

import keras


def transformer(depth=4, width=256):
    x = tokens = keras.Input((16, width))
    for _ in range(depth):
        x = keras.layers.LayerNormalization()(
            x + keras.layers.MultiHeadAttention(width // 64, 64)(x, x)
        )
        x = keras.layers.LayerNormalization()(
            x + keras.layers.Dense(width)(keras.layers.Dense(4 * width, "relu")(x))
        )
    return keras.Model(tokens, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x)))


def embedding_model():
    layers = [
        keras.layers.Embedding(1_000_000, 64),
        keras.layers.Flatten(),
        keras.layers.Dense(64, "relu"),
    ]
    return keras.Sequential([keras.Input((16,), dtype="int32"), *layers, keras.layers.Dense(1)])


def dense_net():
    hidden = [keras.layers.Dense(width, "relu") for width in (256, 128, 64)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(1)])


def wide_net():
    hidden = [keras.layers.Dense(512, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])


def mobilenet():
    return keras.applications.MobileNetV2((32, 32, 3), weights=None, classes=10)
