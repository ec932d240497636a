"""Roles, layer classes and functions as selectors, before and after a reload."""

import copy
import pickle

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, KERAS_HOSTS, library, space, step, values

MAIN = HOSTS[0]
ALL = ["table", "gamma", "beta", "kernel", "bias", "last_kernel", "last_bias"]


def net(host):
    """Its names mislead."""
    keras = library(host)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            layers.Embedding(5, 4, name="head"),
            layers.BatchNormalization(name="bias_remover"),
            layers.Conv1D(4, 1, name="norm"),
            layers.Dense(2),
        ]
    )


def moving(model):
    weights = model.trainable_variables
    before = values(weights)
    step(model.optimizer, [np.ones_like(each) for each in before], weights)
    changed = [not np.array_equal(*pair) for pair in zip(before, values(weights), strict=True)]
    return [name for name, has_moved in zip(ALL, changed, strict=True) if has_moved]


def selectors(keras):
    return [
        ("@embeddings", "table"),
        (" @Norms ", "gamma beta"),
        ("@biases", "bias last_bias"),
        ("@matrices", "kernel last_kernel"),
        ("@head", "last_kernel last_bias"),
        (keras.layers.Conv1D, "kernel bias"),
        (lambda variable: len(variable.shape) == 3, "kernel"),
        (["@head", "gamma", keras.layers.Embedding], "table gamma last_kernel last_bias"),
    ]


def only(host, selector):
    return space(host).SGD(1.0, lr_multipliers=[(selector, 1), (".*", 0)])


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_each_kind_of_selector(host):
    for selector, expected in selectors(library(host)):
        model = net(host)
        model.compile(only(host, selector), "mse")
        assert moving(model) == expected.split()


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_each_kind_means_the_same_after_a_reload(host, tmp_path):
    path = str(tmp_path / ("model.h5" if host == "legacy" else "model.keras"))
    for selector, expected in selectors(library(host))[-4:]:
        model = net(host)
        model.compile(only(host, selector), "mse")
        model.save(path)
        reloaded = library(host).models.load_model(path)
        assert moving(reloaded) == expected.split()
        for twin in (copy.deepcopy(model.optimizer), pickle.loads(pickle.dumps(model.optimizer))):
            other = net(host)
            other.compile(twin, "mse")
            assert moving(other) == expected.split()


def test_a_class_is_not_confused_with_another_of_its_name():
    keras = library(MAIN)
    Dense = type("Dense", (keras.layers.Conv1D,), {})

    def build(optimizer):
        model = net(MAIN)
        model = keras.Sequential(
            [keras.Input((3,)), *model.layers[:2], Dense(4, 1), model.layers[3]]
        )
        model.compile(optimizer, "mse")
        return model

    original = build(only(MAIN, Dense))
    optimizer = original.optimizer
    assert moving(build(type(optimizer).from_config(optimizer.get_config()))) == ["kernel", "bias"]


@pytest.mark.parametrize("host", HOSTS)
def test_without_a_model_roles_follow_names_and_shapes_and_the_head_raises(host):
    paths = ["bn1/beta", "dense/bias", "dense/kernel", "words/embeddings"]
    start = [np.ones(shape, "float32") for shape in [2, 2, (2, 2), (2, 2)]]
    factors = {"@norms": 1, "@biases": 2, "@matrices": 3, "@embeddings": 4}
    weights = support.variables(host, start, paths)
    step(space(host).SGD(1.0, lr_multipliers=factors), start, weights)
    assert [float(each.mean()) for each in values(weights)] == [0, -1, -2, -3]
    for selector in ("@head", library(host).layers.Dense):
        with pytest.raises(ValueError, match="Only a model can tell"):
            step(only(host, selector), start, weights)


def test_an_optimizer_that_was_built_first_learns_the_roles_when_it_is_compiled():
    keras = library(MAIN)

    class RMSNorm(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(name="w", shape=shape[-1:], initializer="ones")

        def call(self, x):
            return x * self.w

    model = keras.Sequential([keras.Input((2,)), RMSNorm(name="first")])
    optimizer = only(MAIN, "@norms")
    optimizer.build(model.trainable_variables)
    model.compile(optimizer, "mse")
    step(optimizer, [[1.0, 1.0]], model.trainable_variables)
    support.assert_same(model.get_weights(), [[0, 0]])


def test_groups_take_roles():
    ours = space(MAIN)
    model = net(MAIN)
    model.compile(ours.MultiOptimizer([(ours.SGD(1.0), ["@head", "@norms"])], default=ours.SGD(0)))
    twin = net(MAIN)
    twin.compile(ours.MultiOptimizer.from_config(model.optimizer.get_config()))
    assert moving(model) == moving(twin) == ["gamma", "beta", "last_kernel", "last_bias"]


def test_addons_helper_takes_roles():
    bias = support.variable(MAIN, [1.0], "dense/bias")
    is_matched = tfa.optimizers.utils.is_variable_matched_by_regexes
    assert is_matched(bias, "@biases") and not is_matched(bias, "@norms")


def test_a_mistyped_role_raises_and_one_that_matches_nothing_warns():
    with pytest.raises(ValueError, match="Did you mean '@norms'"):
        only(MAIN, "@norm")
    model = net(MAIN)
    model.compile(only(MAIN, ["@head", "@adapters"]), "mse")
    with pytest.warns(UserWarning, match="'@adapters' in lr_multipliers matches no variable"):
        moving(model)


def test_an_optimizer_that_was_built_with_the_wrong_slots_warns_when_it_is_compiled():
    keras = library(MAIN)

    class MyEmbedding(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(name="w", shape=(2, 2))

        def call(self, x):
            return x @ self.w

    model = keras.Sequential([keras.Input((2,)), MyEmbedding(name="first")])
    optimizer = space(MAIN).Muon()
    optimizer.build(model.trainable_variables)
    with pytest.warns(UserWarning, match="wrong slots for .*first/w"):
        model.compile(optimizer, "mse")


def test_a_variable_can_be_a_level():
    model = net(MAIN)
    levels = [model.weights[0], [model.weights[-1], "unused"], "/"]
    multipliers = tfa.layerwise_decay(levels, 0.5)
    assert list(multipliers.values()) == [0.25, 0.5, 1]


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_addons_extension_of_a_stock_class_takes_what_needs_no_model(host):
    extended = tfa.optimizers.extend_with_decoupled_weight_decay(support.stock(host).SGD)
    with pytest.raises(ValueError, match="does not know its model"):
        extended(0.5, exclude_from_weight_decay="@head")
    weights = support.variables(host, [[1.0]] * 3, ["a/kernel", "a/bias", "b/kernel"])
    optimizer = extended(0.5, exclude_from_weight_decay=["@biases", weights[2]])
    step(extended.from_config(optimizer.get_config()), [[0.0]] * 3, weights)
    support.assert_same(values(weights), [[0.5], [1], [1]])


def test_an_optimizer_knows_all_models_that_were_compiled_with_it():
    keras = library(MAIN)
    parts = [keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]) for _ in range(2)]
    optimizer = only(MAIN, keras.layers.Dense)
    for part in parts:
        part.compile(optimizer)
    biases = [part.layers[0].bias for part in parts]
    step(optimizer, [[1.0, 1.0]] * 2, biases)
    support.assert_same(values(biases), [[-1, -1]] * 2)


@pytest.mark.parametrize("host", support.NEW_HOSTS)
@pytest.mark.parametrize("in_place", [False, True])
def test_the_head_moves_on_when_a_layer_is_added(host, in_place):
    keras = library(host)
    old, new = keras.layers.Dense(2), keras.layers.Dense(2)
    model = keras.Sequential([keras.Input((2,)), old])
    optimizer = only(host, "@head")
    model.compile(optimizer, "mse")
    step(optimizer, [[1.0, 1.0]], [old.bias])
    if in_place:
        model.add(new)
    else:
        model = keras.Sequential([model, new])
    model.compile(optimizer, "mse")
    model(np.zeros((1, 2), "float32"))
    step(optimizer, [[1.0, 1.0]] * 2, [old.bias, new.bias])
    support.assert_same(values([old.bias, new.bias]), [[-1, -1]] * 2)


def test_a_role_inside_a_pattern_raises():
    with pytest.raises(ValueError, match="Give a list"):
        only(MAIN, "bias|@norms")
