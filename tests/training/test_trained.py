"""How `tfa.recipe` tells which weights are trained."""

import functools
import random

import numpy as np
import pytest

from tests import support
from tests.fixtures.record_recipe import choices, version_1
from tests.support import HOSTS, NEW_HOSTS, assert_same, library
from tfa_optreg.training.recipes import trained as evidence
from tfa_optreg.training.recipes.trained import Sign

keras = library(HOSTS[0])
X = np.random.RandomState(0).normal(size=(32, 16)).astype("float32")
Y = np.sin(X[:, :8])


def net(keras=keras, seed=0, **options):
    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(48, "relu", **options) for _ in range(2)]
    return keras.Sequential([keras.Input((16,)), *hidden, keras.layers.Dense(8, **options)])


def nudge(*layers, size=0.01):
    """Moves each weight as ten of Adam's steps might, but without the structure that those have."""
    generator = np.random.default_rng(0)
    for weight in (weight for layer in layers for weight in layer.trainable_weights):
        [value] = support.values([weight])
        weight.assign(value + generator.normal(0, size, value.shape).astype(value.dtype))


def reloaded_as(twin, model):
    twin.set_weights(model.get_weights())
    return twin


def assert_told(model, pretrained):
    assert choices(version_1(model, 100)) == choices(version_1(model, 100, pretrained=pretrained))


def low_rank(rows, columns):
    generator = np.random.default_rng(0)
    return generator.normal(0, 0.3, (rows, 3)) @ generator.normal(size=(3, columns))


# Telling


def every_kind(keras, seed, use_bias):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    tokens = keras.Input((8,), dtype="int32")
    x = layers.Conv1D(16, 3, use_bias=use_bias)(layers.Embedding(40, 16)(tokens))
    x = layers.DepthwiseConv1D(2, use_bias=use_bias)(x)
    x = layers.SeparableConv1D(16, 2, use_bias=use_bias)(x)
    x = layers.MultiHeadAttention(2, 16, use_bias=use_bias)(x, x)
    if use_bias:
        x = layers.BatchNormalization()(layers.LayerNormalization()(layers.PReLU()(x)))
    x = layers.LSTM(16, use_bias=use_bias)(x)
    return keras.Model(tokens, layers.Dense(16, use_bias=use_bias)(x))


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.slow
def test_every_kind_of_layer_is_told_also_in_another_copy(host, use_bias):
    model, twin = (every_kind(library(host), seed, use_bias) for seed in (0, 1))
    assert_told(model, False)
    assert_told(reloaded_as(twin, model), False)
    nudge(model)
    assert_told(model, model)
    assert_told(reloaded_as(twin, model), twin)


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("initializer", ["glorot_uniform", "he_normal", "orthogonal"])
def test_a_backbone_without_biases_is_told_from_the_new_layers_on_it(host, initializer):
    keras = library(host)
    build = functools.partial(net, keras, use_bias=False, kernel_initializer=initializer)
    model, twin = build(seed=0), build(seed=1)
    nudge(model.layers[0], size=0.03)
    assert_told(model, model.layers[0])
    assert_told(reloaded_as(twin, model), twin.layers[0])


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_a_few_real_steps_show(host):
    model = net(library(host), use_bias=False, kernel_initializer="random_normal")
    model.compile("adam", "mse")
    for _ in range(3):
        model.train_on_batch(X, Y)
    assert_told(model, model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_are_told_and_their_rounding_is_no_training(dtype):
    model, wide = net(use_bias=False, dtype=dtype), net(seed=1, use_bias=False)
    assert_told(model, False)
    assert_told(reloaded_as(net(seed=2, use_bias=False, dtype=dtype), wide), False)
    wide.set_weights([value.astype("float32") for value in support.values(model.weights)])
    assert_told(wide, False)
    nudge(wide, size=0.03)
    assert_told(reloaded_as(model, wide), model)


@support.needs_keras3
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_quantized_backbone_is_told(is_trained):
    model = net(use_bias=False)
    if is_trained:
        model.layers[1].set_weights([low_rank(48, 48)])
    for layer in model.layers[:2]:
        layer.quantize("int8")
    assert_told(model, model.layers[:2] if is_trained else False)


def own_net(initializer, has_bias):
    class Own(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(name="w", shape=(shape[-1], 64), initializer=initializer)
            self.b = self.add_weight(name="b", shape=(64,), initializer="zeros") if has_bias else 0

        def call(self, x):
            return x @ self.w + self.b

    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((64,)), Own(), Own(), keras.layers.Dense(8)])


@pytest.mark.parametrize(("initializer", "has_bias"), [(None, False), ("random_normal", True)])
def test_a_users_own_weights_are_told(initializer, has_bias):
    model = own_net(initializer, has_bias)
    assert_told(model, False)
    nudge(*model.layers[:2])
    model.layers[1].w.assign(low_rank(64, 64))
    assert_told(model, model.layers[:2])


def test_weights_that_show_nothing_raise():
    build = functools.partial(net, use_bias=False, kernel_initializer="random_normal")
    for model in (reloaded_as(build(seed=1), build()), own_net("random_normal", has_bias=False)):
        with pytest.raises(ValueError, match=r"do not show.*pretrained=False"):
            version_1(model, 100)
        assert type(version_1(model, 100, pretrained=False)).__name__ == "Muon"


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_telling_changes_no_weight_and_no_random_stream(host):
    keras = library(host)
    calls = []

    def by_hand(shape, dtype=None):
        calls.append(shape)
        return np.random.normal(0, 0.1, shape).astype("float32")

    model = net(keras)
    model.add(keras.layers.Dense(8, kernel_initializer=by_hand))
    if host == "keras3":
        initializer = keras.initializers.HeUniform(keras.random.SeedGenerator(1))
        model.add(keras.layers.Dense(8, kernel_initializer=initializer))
    state = model.variables + ([initializer.seed.state] if host == "keras3" else [])
    before, stream, call_count = support.values(state), random.getstate(), len(calls)
    assert_told(model, False)
    assert_same(support.values(state), before)
    assert (random.getstate(), len(calls)) == (stream, call_count)


def test_fresh_draws_show_no_training():
    generator = np.random.default_rng(0)
    draws = {
        evidence._UNIFORM: lambda shape: generator.uniform(-(3**0.5), 3**0.5, shape),
        evidence._NORMAL: lambda shape: generator.normal(size=shape),
    }
    signs = set()
    for family, draw in draws.items():
        for shape in [(2, 1), (3, 3), (4, 2), (8, 8), (40, 3), (20, 30)] * 25:
            values, other = (draw(shape).astype("float32") for _ in range(2))
            start = evidence.Start(other, [evidence._Law(family, 0.0, 1.0)], is_random=True)
            signs |= {evidence.sign_of_matrix(values, each) for each in (start, None)}
    assert signs == {Sign.UNWORN, Sign.OTHER_DRAW, Sign.NOISE}


# A new model with a part that is frozen, or given


def test_frozen_random_layers_are_not_pretrained():
    model = net()
    model.layers[0].trainable = False
    assert_told(model, False)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_values_set_by_hand_or_from_data_are_no_training(is_reloaded):
    def build(seed):
        keras.utils.set_random_seed(seed)
        layers = keras.layers
        body = [layers.Normalization(), layers.Dense(32), layers.BatchNormalization()]
        return keras.Sequential([keras.Input((16,)), *body, layers.Dense(32), layers.Dense(3)])

    model = build(0)
    scaling, first, _, second, head = model.layers
    scaling.adapt(X)
    model(X, training=True)
    first.kernel.assign(np.random.default_rng(0).normal(0, 0.02, (16, 32)))
    second.kernel.assign(0.1 * support.as_numpy(second.kernel))
    second.bias.assign(np.full(32, 0.123456))
    head.bias.assign(np.log([0.1, 0.2, 0.7]))
    assert_told(reloaded_as(build(1), model) if is_reloaded else model, False)


def with_table(**options):
    table = keras.layers.Embedding(100, 16, **options)
    top = [keras.layers.Flatten(), keras.layers.Dense(16), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((2,), dtype="int32"), table, *top]), table


@pytest.mark.parametrize("is_in_initializer", [False, True])
def test_a_given_table_is_kept_and_if_frozen_leaves_the_model_new(is_in_initializer):
    vectors = np.random.default_rng(0).normal(size=(100, 16)).astype("float32")
    initializer = keras.initializers.Constant(vectors) if is_in_initializer else "uniform"
    model, table = with_table(embeddings_initializer=initializer)
    table.set_weights([vectors])
    assert_told(model, table)
    table.trainable = False
    assert_told(model, False)


def test_a_padding_row_of_zeros_is_no_training():
    model, table = with_table()
    table.set_weights([table.get_weights()[0] * (np.arange(100) > 0)[:, None]])
    assert_told(model, False)


def test_a_trial_step_leaves_a_model_new_unless_any_layer_has_learned():
    model = net()
    nudge(model, size=0.001)
    assert_told(model, False)
    nudge(model.layers[-1])
    assert_told(model, model)
