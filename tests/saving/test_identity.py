"""Which variable is which, when layers were made in another order than they are listed."""

import types

import numpy as np
import pytest

from tests import support
from tests.saving.test_loading import net, train
from tests.support import KERAS_HOSTS, NEW_HOSTS, assert_close, library, space
from tfa_optreg.saving import identity
from tfa_optreg.step.saved_selectors import Resolver, SavedPaths, SavedSelection
from tfa_optreg.step.state import FINGERPRINT_SIZE

LAYERS = {"dense", "block"}


@pytest.mark.parametrize(
    ("saved", "present", "in_model_order", "meant"),
    [
        ("a/dense_1 b/dense", "a/dense_2 b/dense_3", False, 0),
        ("block_1/dense_1 block/dense", "block_1/dense block/dense_1", False, 0),
        ("dense_1 dense", "dense dense_1", True, 0),
        ("task_1 task_2", "task_2 task_1", True, 1),
        ("a/dense b/dense_1", "b/dense a/dense_1", True, 1),
        ("model/dense_1 model/dense", "dense_2 dense_3", True, 0),
    ],
)
def test_a_config_s_choice_follows_given_names_and_else_the_structure(
    saved, present, in_model_order, meant, recwarn
):
    listing = SavedPaths(tuple(f"{layer}/kernel" for layer in saved.split()), in_model_order)
    variables = [types.SimpleNamespace(path=f"{layer}/kernel") for layer in present.split()]
    chosen = Resolver(listing, variables, LAYERS).resolve(SavedSelection((), (0,)))
    assert chosen.holders == (variables[meant],) and not recwarn.list


def test_a_choice_in_doubt_warns():
    listing = SavedPaths(("dense_1/kernel", "dense/kernel"))
    variables = [types.SimpleNamespace(path=path) for path in ("dense/kernel", "dense_1/kernel")]
    with pytest.warns(UserWarning, match="whose order has changed"):
        Resolver(listing, variables, LAYERS).resolve(SavedSelection((), (0,)))


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_a_config_written_without_a_model_is_not_read_by_place(host):
    keras, ours = library(host), space(host)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(4)])
    backbone, head = model.layers
    optimizer = ours.SGD(0.1, lr_multipliers=[(head, 1.0), (backbone, 0.0)])
    model.compile(ours.SGD.from_config(optimizer.get_config()), "mse")
    before = support.values([backbone.kernel, head.kernel])
    model.train_on_batch(np.ones((2, 4)), np.zeros((2, 4)))
    after = support.values([backbone.kernel, head.kernel])
    assert list(map(np.array_equal, before, after)) == [True, False]


def paired(saved, present, in_model=True):
    """Each side is a dict from path to a number.

    Zero stands for all zeros, and others for distinct values.
    """
    sides = [
        dict(enumerate(identity.describe(list(side), [(4,)] * len(side))))
        for side in (saved, present)
    ]
    prints = [
        np.outer(list(side.values()), np.arange(FINGERPRINT_SIZE, dtype="f")).astype("f")
        for side in (saved, present)
    ]
    pairs = identity.pair_by_value(
        sides[0], prints[0], sides[1], dict(enumerate(prints[1])), {}, in_model
    )
    return {list(present)[ours]: list(saved)[theirs] for ours, theirs in pairs.items()}


def test_equal_variables_follow_their_layers_whatever_the_order():
    saved = {"d/k": 1, "d/b": 0, "d_1/k": 2, "d_1/b": 0, "d_2/k": 3, "d_2/b": 0}
    present = {"d_4/b": 0, "d_4/k": 3, "d_5/b": 0, "d_5/k": 1, "d_3/b": 0, "d_3/k": 2}
    pairs = paired(saved, present)
    assert [pairs[f"d_{number}/b"] for number in (3, 4, 5)] == ["d_1/b", "d_2/b", "d/b"]


def test_equal_layers_follow_a_model_s_structure_and_in_doubt_nothing():
    saved, present = {"n_1/g": 0, "n/g": 0}, {"n_2/g": 0, "n_3/g": 0}
    assert paired(saved, present) == {"n_2/g": "n_1/g", "n_3/g": "n/g"}
    assert paired(saved, present, in_model=False) == {"n_2/g": "n/g", "n_3/g": "n_1/g"}
    assert "n_2/g" not in paired(saved | {"d/k": 1, "d_1/k": 2}, present | {"d/k": 2, "d_1/k": 1})


def test_all_zeros_identify_nothing():
    assert paired({"first/bias": 0}, {"second/offset": 0}) == {}


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_a_config_of_groups_lists_its_members_before_the_variables_are_known(host):
    first, second = net(host, "sgd").layers
    made = space(host).MultiOptimizer([(space(host).Adam(), first), (space(host).SGD(), second)])
    loaded = type(made).from_config(made.get_config())
    members = [[spec["weights"] for spec in each.optimizer_specs] for each in (loaded, made)]
    assert members[0] == members[1] and all(members[0])
    assert loaded.get_config() == made.get_config()


@support.needs_tensorflow
def test_keras_2_lists_frozen_layers_last_which_moves_no_choice():
    keras = library("keras2")

    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = keras.layers.Dense(4), keras.layers.Dense(4)

        def call(self, x):
            return self.second(self.first(x))

    source, target = (keras.Sequential([keras.Input((4,)), Block()]) for _ in range(2))
    source.layers[0].first.trainable = False
    source.compile(space("keras2").Adam(lr_multipliers={source.layers[0].second: 0.0}), "mse")
    target.compile(space("keras2").Adam.from_config(source.optimizer.get_config()), "mse")
    before = target.get_weights()
    assert [
        np.array_equal(*pair) for pair in zip(train(target)[::2], before[::2], strict=True)
    ] == [False, True]


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("use", ["context", "method"])
def test_averages_load_into_a_model_with_its_own_train_step(host, use, tmp_path):
    keras = library(host)

    class Own(keras.Sequential):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    source, target = (Own([keras.Input((4,)), keras.layers.Dense(4)]) for _ in range(2))
    for model in (source, target):
        model.compile(space(host).MovingAverage(space(host).Adam(0.1), 0.9), "mse")
    train(source)
    source.save_weights(path := f"{tmp_path}/m.weights.h5")
    target.load_weights(path)
    source.optimizer.assign_average_vars(source.weights)
    if use == "method":
        target.optimizer.assign_average_vars(target.weights)
        assert_close(target.get_weights(), source.get_weights())
    else:
        with support.tfa.optimizers.averaged_weights(target):
            assert_close(target.get_weights(), source.get_weights())
