"""Programs that fine-tune. All but the first need keras-hub, and download their model."""

import functools

import keras
import numpy as np
from keras import layers

from benchmarks.programs import data
from benchmarks.programs.program import Program, on_logits, split, stack

ENCODER = "hf://sentence-transformers/all-MiniLM-L6-v2"
RESNET = "hf://timm/resnet18.a1_in1k"
TOKENS = 16


def small_backbone(seed):
    """A small net that has learned five kinds of clothes gets a new head for the other five."""
    x, y = data.small_clothes()
    is_known = np.isin(y, [1, 5, 7, 8, 9])
    hidden = [layers.Dense(64, "relu"), layers.Dense(64, "relu")]

    def build_model():
        backbone = stack(x.shape[1:], layers.Flatten(), *hidden)()
        earlier = keras.Sequential([backbone, layers.Dense(10)])
        earlier.compile("adam", on_logits())
        earlier.fit(x[is_known], y[is_known], 128, verbose=0)
        return keras.Sequential([keras.Input(x.shape[1:]), backbone, layers.Dense(10)])

    parts = split(x[~is_known], y[~is_known], seed, 5000, most=6400)
    return Program(build_model, on_logits(), *parts, 32, 3)


@functools.cache
def _backbone(preset):
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(preset)
    return backbone, backbone.get_weights()


def _as_downloaded(preset):
    backbone, weights = _backbone(preset)
    backbone.set_weights(weights)
    return backbone


def _text_program(texts, labels, seed):
    import keras_hub

    preprocessor = keras_hub.models.BertTextClassifierPreprocessor
    tokenize = preprocessor.from_preset(ENCODER, sequence_length=TOKENS)
    parts = split(np.array(texts, object), labels, seed, 500, most=480)
    parts = [(np.array(tokenize(list(x))["token_ids"]), y) for x, y in parts]

    def build_model():
        encoder = _as_downloaded(ENCODER)
        encoder.pooled_dense.trainable = False  # This model does not use it.
        given = keras.Input((TOKENS,), dtype="int32")
        is_word = keras.ops.not_equal(given, 0)
        inputs = {
            "token_ids": given,
            "segment_ids": keras.ops.zeros_like(given),
            "padding_mask": keras.ops.cast(is_word, "int32"),
        }
        mean = layers.GlobalAveragePooling1D()(encoder(inputs)["sequence_output"], mask=is_word)
        return keras.Model(given, layers.Dense(int(labels.max()) + 1)(mean))

    return Program(build_model, on_logits(), *parts, 16, 1, first_rate=0.0001)


def text_near(seed):
    """MiniLM learns the sentiment of reviews."""
    return _text_program(*data.reviews("rotten_tomatoes"), seed)


def text_far(seed):
    """MiniLM learns the families of genes."""
    return _text_program(*data.genes(), seed)


def _image_program(images, labels, seed):
    grey = (images - images.mean()) / images.std()

    def build_model():
        given = keras.Input(images.shape[1:])
        coloured = layers.Concatenate()([layers.Resizing(32, 32)(given)] * 3)
        features = layers.GlobalAveragePooling2D()(_as_downloaded(RESNET)(coloured))
        return keras.Model(given, layers.Dense(10)(features))

    parts = split(grey, labels, seed, 500, most=960)
    return Program(build_model, on_logits(), *parts, 16, 1, first_rate=0.001)


def images_near(seed):
    """ResNet-18 learns photographs of clothes."""
    return _image_program(*data.clothes(), seed)


def images_far(seed):
    """ResNet-18 learns spoken digits from their cepstra."""
    x, y = data.spoken_digits()
    return _image_program(data.standardized(x)[..., None], y, seed)
