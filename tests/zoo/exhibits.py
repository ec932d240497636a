"""What the zoo holds. Most sizes are 4, because XLA compiles anew for each distinct shape."""

import functools
import importlib.util
import math
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests import support
from tests.zoo import custom
from tfa_optreg.step import metrics, packing

BACKEND = support.keras.backend.backend()
LONGEST_PRECONDITIONED = (
    6  # SOAP's `max_precondition_dim` in these tests. Its default would take minutes.
)


class Exhibit(NamedTuple):
    """A function that makes a layer, and the shape of one example.

    With `ids`, examples are whole numbers below it.
    """

    make: Callable
    shape: tuple
    ids: int = 0
    copies: int = 1  # How many inputs the layer takes.
    as_list: bool = False

    def batch(self, random):
        shape = (3, *self.shape)
        if self.ids:
            return random.randint(0, self.ids, shape).astype("int32")
        return random.normal(size=shape).astype("float32")

    def arguments(self, x):
        inputs = [x] * self.copies
        return [inputs] if self.as_list else inputs


VECTOR, SEQUENCE = (4,), (3, 4)


def _spatial(rank):
    return (*[3] * rank, 4)


def stock(keras):
    """An exhibit for each class of `keras.layers` that has weights, under the class's name."""
    layers = keras.layers

    def plain(name, shape, *arguments, **keywords):
        return {name: Exhibit(lambda: getattr(layers, name)(*arguments, **keywords), shape)}

    def recurrent(name):
        return {name: Exhibit(lambda: layers.RNN(getattr(layers, name)(4)), SEQUENCE)}

    found = {
        **plain("Dense", VECTOR, 4),
        **plain("TernaryDense", VECTOR, 4),
        **plain("EinsumDense", VECTOR, "ab,bcd->acd", (2, 4), bias_axes="cd"),
        **plain("PReLU", VECTOR),
        **plain("BatchNormalization", VECTOR),
        **plain("LayerNormalization", VECTOR),
        **plain("RMSNormalization", VECTOR),
        **plain("GroupNormalization", SEQUENCE, 2),
        **plain("SimpleRNN", SEQUENCE, 4),
        **plain("GRU", SEQUENCE, 4),
        **plain("LSTM", SEQUENCE, 4),
        **plain("STFTSpectrogram", (8, 1), "real", frame_length=4, frame_step=2, fft_length=4),
        **recurrent("SimpleRNNCell"),
        **recurrent("GRUCell"),
        **recurrent("LSTMCell"),
        "RNN": Exhibit(lambda: layers.RNN(layers.SimpleRNNCell(4), go_backwards=True), SEQUENCE),
        "StackedRNNCells": Exhibit(
            lambda: layers.RNN([layers.SimpleRNNCell(4), layers.SimpleRNNCell(4)]), SEQUENCE
        ),
        "Bidirectional": Exhibit(lambda: layers.Bidirectional(layers.SimpleRNN(4)), SEQUENCE),
        "TimeDistributed": Exhibit(lambda: layers.TimeDistributed(layers.Dense(4)), SEQUENCE),
        "SpectralNormalization": Exhibit(
            lambda: layers.SpectralNormalization(layers.Dense(4)), VECTOR
        ),
        "Normalization": Exhibit(
            lambda: keras.Sequential([layers.Normalization(), layers.Dense(4)]), VECTOR
        ),
        "Pipeline": Exhibit(lambda: layers.Pipeline([layers.Dense(4)]), VECTOR),
        "Embedding": Exhibit(lambda: layers.Embedding(12, 4), (3,), ids=12),
        "ReversibleEmbedding": Exhibit(lambda: layers.ReversibleEmbedding(12, 4), (3,), ids=12),
        "Attention": Exhibit(
            lambda: layers.Attention(use_scale=True), SEQUENCE, copies=2, as_list=True
        ),
        "AdditiveAttention": Exhibit(
            lambda: layers.AdditiveAttention(), SEQUENCE, copies=2, as_list=True
        ),
        "MultiHeadAttention": Exhibit(lambda: layers.MultiHeadAttention(2, 4), SEQUENCE, copies=2),
        "GroupQueryAttention": Exhibit(
            lambda: layers.GroupQueryAttention(4, 2, 1), SEQUENCE, copies=2
        ),
    }
    for rank in (1, 2, 3):
        found |= plain(f"Conv{rank}D", _spatial(rank), 4, 2)
        found |= plain(f"Conv{rank}DTranspose", _spatial(rank), 4, 2)
        found |= plain(f"ConvLSTM{rank}D", (2, *_spatial(rank)), 4, 2)
        found |= plain(f"DepthwiseConv{rank}D", _spatial(rank), 2)
        found |= plain(f"SeparableConv{rank}D", _spatial(rank), 4, 2)
        found |= plain(f"LocallyConnected{rank}D", _spatial(rank), 4, 2)
    if keras is not support.library(
        support.HOSTS[0]
    ):  # tf-keras's own fails where `tf.keras` is Keras 3.
        del found["SpectralNormalization"]
    return {name: exhibit for name, exhibit in found.items() if hasattr(layers, name)}


def _square():
    return np.random.RandomState(0).normal(size=(4, 4)).astype("float32")


def foreign(keras):
    """The classes of `keras.layers` that adopt a framework's own variables.

    Each is given only where that framework is the backend.
    """
    layers = keras.layers

    def torch_module():
        import torch

        return layers.TorchModuleWrapper(torch.nn.Linear(4, 4))

    def jax_function():
        return layers.JaxLayer(
            lambda params, inputs: inputs @ params["kernel"], params={"kernel": _square()}
        )

    def flax_module():
        import flax.linen

        params = {"kernel": _square(), "bias": np.zeros(4, "float32")}
        return layers.FlaxLayer(flax.linen.Dense(4), variables={"params": params})

    def saved_model():
        tf = support.tf
        module = tf.Module()
        module.kernel = tf.Variable(_square(), name="kernel")
        module.serve = tf.function(
            lambda x: x @ module.kernel, input_signature=[tf.TensorSpec((None, 4))]
        )
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder)
            return layers.TFSMLayer(folder)

    def feature_columns():
        columns = support.tf.feature_column
        column = columns.embedding_column(columns.categorical_column_with_identity("ids", 12), 4)
        ids = keras.Input((3,), dtype="int32")
        return keras.Model(ids, layers.DenseFeatures([column])({"ids": ids}))

    if not hasattr(keras, "ops"):
        return {"DenseFeatures": Exhibit(feature_columns, (3,), ids=12)}
    if BACKEND == "tensorflow":
        return {"TFSMLayer": Exhibit(saved_model, VECTOR)}
    if BACKEND == "torch":
        return {"TorchModuleWrapper": Exhibit(torch_module, VECTOR)}
    with_flax = (
        {"FlaxLayer": Exhibit(flax_module, VECTOR)} if importlib.util.find_spec("flax") else {}
    )
    return {"JaxLayer": Exhibit(jax_function, VECTOR), **with_flax}


def composed(keras):
    """Tied, nested and custom layers."""
    layers, ours = keras.layers, custom.classes(keras)

    def nested():
        inner = keras.Sequential([layers.Dense(4), layers.LayerNormalization()])
        return keras.Sequential([inner, ours["Block"]()])

    return {
        "shared": Exhibit(ours["Shared"], VECTOR),
        "tied": Exhibit(ours["Tied"], (3,), ids=12),
        "nested": Exhibit(nested, VECTOR),
        "custom": Exhibit(lambda: ours["Shaped"]([(), (1,), (4, 1)]), VECTOR),
        "constrained": Exhibit(lambda: layers.Dense(4, kernel_constraint="unit_norm"), VECTOR),
    }


def low_rank(keras):
    """Layers with LoRA, which only Keras 3 has."""
    layers = keras.layers

    def attention():
        x = keras.Input(SEQUENCE)
        layer = layers.MultiHeadAttention(2, 4)
        model = keras.Model(x, layer(x, x))
        layer.query_dense.enable_lora(2)
        layer.value_dense.enable_lora(2)
        return model

    if not hasattr(keras, "ops"):
        return {}
    return {
        "lora_dense": Exhibit(lambda: layers.Dense(4, lora_rank=2), VECTOR),
        "lora_einsum": Exhibit(
            lambda: layers.EinsumDense("ab,bcd->acd", (2, 4), lora_rank=2), VECTOR
        ),
        "lora_conv": Exhibit(lambda: layers.Conv1D(4, 2, lora_rank=2), SEQUENCE),
        "lora_embedding": Exhibit(lambda: layers.Embedding(12, 4, lora_rank=2), (3,), ids=12),
        "lora_attention": Exhibit(attention, SEQUENCE),
    }


def _matrix(size):
    """The shape of that size which is nearest to a square."""
    rows = max(rows for rows in range(1, math.isqrt(size) + 1) if size % rows == 0)
    return rows, size // rows


def _stored_rows(length):
    """A shape with rows of that length, which is large enough to be stored in few bits."""
    return math.ceil(packing.SMALLEST_VARIABLE / length), length


def thresholds(keras):
    """Variables on both sides of each size at which a step changes its ways."""
    longest = LONGEST_PRECONDITIONED
    shapes = {
        "smallest_stored": [
            _matrix(packing.SMALLEST_VARIABLE - 1),
            _matrix(packing.SMALLEST_VARIABLE),
        ],
        "shortest_row": [
            _stored_rows(packing.SHORTEST_ROW - 1),
            _stored_rows(packing.SHORTEST_ROW),
        ],
        "block": [
            _stored_rows(length)
            for length in (
                packing.SMALLEST_BLOCK - 1,
                packing.SMALLEST_BLOCK + 1,
                2 * packing.SMALLEST_BLOCK,
            )
        ],
        "sample": [_matrix(metrics._SAMPLE_SIZE), _matrix(metrics._SAMPLE_SIZE + 1)],
        "preconditioned": [(longest, longest + 1), (longest + 1, longest + 1)],
    }
    if support.ON_TENSORFLOW:
        from tfa_optreg.backends.tensorflow import xla
        from tfa_optreg.backends.tensorflow.native import engine

        most = xla.MOST_WEIGHTS_IN_A_CALL
        shapes["most_in_an_op"] = [(4,)] * (engine.MOST_PARAMS_IN_AN_OP + 1)
        shapes["chunk"] = [_matrix(2**15 + more) for more in (-1, 0, 1)]
        shapes["most_weights"] = [_matrix(most // 2)] * 3 + [_matrix(most + 1)]
        shapes["most_variables"] = [(4,)] * (xla.MOST_VARIABLES_IN_A_CALL + 1)
    shaped = custom.classes(keras)["Shaped"]
    found = {
        name: Exhibit(functools.partial(shaped, sizes), VECTOR) for name, sizes in shapes.items()
    }
    rows, length = _stored_rows(packing.SMALLEST_BLOCK)
    return found | {
        "stored_table": Exhibit(lambda: keras.layers.Embedding(rows, length), (3,), ids=rows)
    }


@functools.cache
def layer_kinds(keras):
    """All but the thresholds."""
    return stock(keras) | foreign(keras) | composed(keras) | low_rank(keras)


@functools.cache
def everything(keras):
    return layer_kinds(keras) | thresholds(keras)
