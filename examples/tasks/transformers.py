"""Two transformers that are trained from scratch."""

import keras
import numpy as np
import phonemes
from keras import layers

from tasks.task import Task, debian_folder, split


def embedded(tokens, vocabulary, width):
    length = tokens.shape[1]
    places = keras.ops.cumsum(keras.ops.ones_like(tokens), 1) - 1
    return layers.Embedding(vocabulary, width)(tokens) + layers.Embedding(length, width)(places)


def block(x, heads, expansion, activation):
    width = x.shape[-1]
    normal = layers.LayerNormalization()(x)
    attention = layers.MultiHeadAttention(heads, width // heads)
    x = x + attention(normal, normal, use_causal_mask=True)
    normal = layers.LayerNormalization()(x)
    hidden = layers.Dense(expansion * width, activation)(normal)
    return x + layers.Dense(width)(hidden)


def pronouncing(width=64):
    """Reads a word's letters, and predicts each of its phonemes from the earlier ones."""
    _, letters, sounds = phonemes.data(None)
    tokens = np.concatenate([letters + len(phonemes.PHONEMES), sounds[:, :-1]], 1)

    def build_model():
        given = keras.Input(tokens.shape[1:], dtype="int32")
        x = embedded(given, int(tokens.max()) + 1, width)
        for _ in range(2):
            x = block(x, heads=2, expansion=2, activation="relu")
        said = layers.LayerNormalization()(x[:, phonemes.LENGTH :])
        return keras.Model(given, layers.Dense(len(phonemes.PHONEMES))(said))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=phonemes.PAD)
    return Task(build_model, loss, *split(tokens, sounds[:, 1:], 4000), batch_size=128, steps=600)


def language_model(width=96, context=64):
    """Predicts the next byte of the quotations and jokes in Debian's `fortunes`."""
    folder = debian_folder("/usr/share/games/fortunes", "fortunes")
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and not path.suffix]
    text = np.frombuffer(b"".join(path.read_bytes() for path in files), "uint8")
    whole_rows = len(text) // (context + 1)
    rows = text[: whole_rows * (context + 1)].reshape(whole_rows, -1).astype("int32")
    rows = np.random.RandomState(0).permutation(rows)

    def build_model():
        given = keras.Input((context,), dtype="int32")
        x = embedded(given, 256, width)
        for _ in range(2):
            x = block(x, heads=3, expansion=4, activation="gelu")
        return keras.Model(given, layers.Dense(256)(layers.LayerNormalization()(x)))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    parts = split(rows[:, :-1], rows[:, 1:], 1000)
    return Task(build_model, loss, *parts, batch_size=32, steps=600)
