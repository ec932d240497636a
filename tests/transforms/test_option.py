"""`transforms` as an option: choosing variables, users' own, configs, saving and sparse steps."""

import copy
import json
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    NEW_HOSTS,
    assert_close,
    assert_same,
    fit,
    library,
    make,
    small_model,
    values,
)
from tfa_optreg import ops
from tfa_optreg.transforms import AdaptiveClip, Cautious, Centralize, KeepNorm, LowRank

MAIN = HOSTS[0]


@dataclass(frozen=True)
class Smooth(tfa.Transform):
    keep: float = 0.5

    def slots(self):
        return [tfa.Slot("mean")]

    def on_gradient(self, gradient, context):
        mean = self.keep * context.state["mean"] + (1 - self.keep) * gradient
        return mean, {"mean": mean}


@dataclass(frozen=True)
class Noise(tfa.Transform):
    seed: tfa.Seed = 0

    def on_move(self, move, context):
        return move + 0.01 * ops.random_normal(move, self.seed), {}


def wide_model(host, optimizer):
    keras = library(host)
    layers = keras.layers
    first = [keras.Input((2,), dtype="int32"), layers.Embedding(12, 24), layers.Flatten()]
    last = [
        layers.Dense(300, "tanh"),
        layers.LayerNormalization(),
        layers.Dense(8),
        layers.Dense(1),
    ]
    model = keras.Sequential([*first, *last])
    random = np.random.RandomState(0)
    model.set_weights([0.1 * random.normal(size=weight.shape) for weight in model.get_weights()])
    model.compile(optimizer(model), "mse")
    return model


def acting(model):
    """The transforms of each variable, as the summary lists them."""
    printed = []
    model.optimizer.summary(printed.append, expand=True)
    heading, _, *rows = printed[0][printed[0].index("Variable") :].splitlines()
    cells = slice(heading.index("Transforms"), heading.index("State"))
    return [row[cells].strip() for row in rows[: len(model.trainable_variables)]]


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_each_has_its_default_variables_and_only_replaces_them(host):
    model = small_model(host, make("Adam", host, transforms=[Cautious, Centralize, KeepNorm]))
    hidden, head = "Cautious, Centralize, KeepNorm", "Cautious, Centralize"
    assert acting(model) == ["Cautious", hidden, "Cautious", head, "Cautious"]
    chosen = [KeepNorm(only=["@head", "@embeddings"]), Cautious(only="@biases")]
    model = small_model(host, make("Adam", host, transforms=chosen))
    assert acting(model) == ["KeepNorm", "", "Cautious", "KeepNorm", "Cautious"]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("transform", [AdaptiveClip(0.1), KeepNorm(), LowRank(1)])
def test_without_a_model_one_that_spares_the_head_is_refused(host, transform):
    weights = support.variables(host, [np.ones((2, 3), "float32")], ["dense/kernel"])
    with pytest.raises(ValueError, match=r"leaves out a model's head.*compile.*`only`"):
        support.step(make("SGD", host, transforms=transform), values(weights), weights)
    assert_same(values(weights), [np.ones((2, 3))])


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_adaptive_clip_spares_the_head_unless_it_is_chosen(host):
    model = small_model(host, make("SGD", host, transforms=AdaptiveClip(0.1)))
    assert acting(model) == ["AdaptiveClip"] * 3 + [""] * 2
    model = small_model(host, make("SGD", host, transforms=AdaptiveClip(0.1, only=".*")))
    assert acting(model) == ["AdaptiveClip"] * 5


@pytest.mark.parametrize("host", HOSTS)
def test_useless_choices_warn_and_a_mistyped_one_is_refused(host):
    weights = support.variables(host, [np.ones((2, 3), "float32")], ["dense/kernel"])
    with pytest.raises(ValueError, match="'kernal' in Cautious's only matches no variable"):
        support.step(
            make("SGD", host, transforms=Cautious(only="kernal")), values(weights), weights
        )
    useless = [LowRank(2, only="."), "CautiousDecay"]
    optimizer = make("SGD", host, transforms=useless)
    with pytest.warns(UserWarning) as caught:
        support.step(optimizer, values(weights), weights)
    messages = " ".join(str(each.message) for each in caught)
    assert "LowRank acts on no variable" in messages
    assert "CautiousDecay has no effect" in messages


def test_low_rank_shrinks_the_slots_and_the_first_counts():
    both = [LowRank(2, only=lambda variable: 8 in variable.shape), LowRank(4)]
    model = wide_model(MAIN, lambda _: make("Adam", MAIN, transforms=both))
    model.optimizer.build(model.trainable_variables)
    kernels = [layer.kernel for layer in model.layers if hasattr(layer, "kernel")]
    shapes = [tuple(model.optimizer.get_slot(kernel, "m").shape) for kernel in kernels]
    assert shapes == [(4, 300), (300, 2), (8, 1)]
    assert tuple(model.optimizer.get_slot(kernels[0], "LowRank_basis").shape) == (48, 4)


@pytest.mark.parametrize("host", HOSTS)
def test_users_own_run_in_order_with_slots_of_their_own(host):
    weights = support.variables(host, [[0.0]])
    optimizer = make("SGD", host, learning_rate=1.0, transforms=[Smooth(0.5), Smooth(0.75)])
    for gradient in (8.0, 0.0):
        support.step(optimizer, [[gradient]], weights)
    # The first gives 4 and 2, and from those the second 1 and 1.25.
    assert_same(values(weights), [[-2.25]])
    assert set(optimizer.get_slot_names()) == {"Smooth_mean", "Smooth1_mean"}


def test_random_numbers_differ_by_seed_step_variable_and_transform():
    def moves(*transforms):
        weights = support.variables(MAIN, [np.zeros(500, "float32")] * 2)
        optimizer = make("SGD", MAIN, transforms=transforms)
        found = []
        for _ in range(2):
            before = values(weights)
            support.step(optimizer, [0 * before[0]] * 2, weights)
            found += list(np.subtract(values(weights), before))
        return found

    assert_same(moves(Noise()), moves(Noise()))
    draws = np.array([*moves(Noise()), *moves(Noise(1)), moves(Noise(), Noise())[0]])
    draws[-1] -= draws[0]
    assert abs(np.corrcoef(draws) - np.eye(9)).max() < 0.2


@support.slow_after_the_first(KERAS_HOSTS)
def test_keep_norm_holds_the_norm_of_weights_that_are_set_in_the_middle_of_a_run(host):
    model = small_model(host, make("SGD", host, transforms=KeepNorm()))
    kernel = model.weights[1]
    first_norm = np.linalg.norm(values([kernel]))
    fit(model)
    model.set_weights([3 * weight for weight in model.get_weights()])
    fit(model)
    assert np.linalg.norm(values([kernel])) == pytest.approx(3 * first_norm, rel=1e-5)


# Saving


def everything(host, **more):
    def optimizer(model):
        transforms = [
            AdaptiveClip(0.5, only=model.layers[2]),
            Smooth(only=lambda variable: len(variable.shape) == 2),
            Centralize(),
            LowRank(4, period=3),
            Noise(only="@biases"),
            "Cautious",
            "CautiousDecay",
            KeepNorm(),
        ]
        return make("Adam", host, weight_decay=0.1, transforms=transforms, **more)

    return wide_model(host, optimizer)


@pytest.mark.slow
@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize("more", [{}, {"state_dtype": "int8", "gradient_accumulation_steps": 3}])
@pytest.mark.grid
def test_a_saved_model_resumes_exactly(host, more, tmp_path):
    model = everything(host, **more)
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = library(host).models.load_model(tmp_path / "model.keras")
    assert acting(loaded) == acting(model)
    fit(model, 2), fit(loaded, 2)
    assert_same(loaded.get_weights(), model.get_weights())


@pytest.mark.slow
def test_projected_slots_load_under_another_state_dtype(tmp_path):
    model, packed = everything(MAIN), everything(MAIN, state_dtype="bfloat16")
    fit(model)
    model.save_weights(str(tmp_path / "a.weights.h5"))
    packed.optimizer.build(packed.trainable_variables)
    packed.load_weights(str(tmp_path / "a.weights.h5"))
    found, expected = (
        each.optimizer.get_slot(each.layers[2].kernel, "m") for each in (packed, model)
    )
    np.testing.assert_allclose(*values([found, expected]), rtol=0.01)


@pytest.mark.parametrize("host", HOSTS)
def test_configs_and_copies_keep_them(host):
    given = (AdaptiveClip(0.1, only="@matrices"), Smooth(0.25), Cautious(only=[]))
    optimizer = make("Adam", host, transforms=given)
    config = json.loads(json.dumps(optimizer.get_config()))
    assert type(optimizer).from_config(config).transforms == given
    assert copy.deepcopy(optimizer).transforms == given
    assert pickle.loads(pickle.dumps(optimizer)).transforms == given


@pytest.mark.parametrize("host", HOSTS)
def test_a_plain_config_names_them_as_people_type(host):
    listed = [{"name": " adaptive_clip", "Clipping": "1e-2", "only": "1"}, "cautious", "smooth"]
    optimizer = tfa.create_optimizer({"name": "adam", "transforms": listed}, host=host)
    assert optimizer.transforms == (AdaptiveClip(0.01, only="1"), Cautious(), Smooth())


def test_a_users_class_with_one_of_our_names_stays_apart():
    own = type("Centralize", (Smooth,), {})
    config = make("Adam", MAIN, transforms=[own(), "Centralize"]).get_config()
    loaded = support.space(MAIN).Adam.from_config(config)
    assert list(map(type, loaded.transforms)) == [own, Centralize]


# Mistakes


class Idle(tfa.Transform):
    def on_gradients(self, gradient, context):
        return gradient, {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("Cautios", "Did you mean 'Cautious'"),
        ({"name": "LowRank", "rank": 0}, r"transforms\[0\].rank: rank must be a whole number"),
        ({"name": "LowRank", "rnak": 2}, "rnak.*rank"),
        ("AdaptiveClip", "clipping"),
        (len, "transforms takes objects"),
        (Idle, "Idle must define one of on_gradient"),
    ],
)
def test_a_bad_transform_is_refused_at_once(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfa.create_optimizer({"name": "adam", "transforms": [given]}, host=MAIN)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda x: x, "must return an array and its slots"),
        (lambda x: (ops.sum(x), {}), "returned shape"),
        (lambda x: (x, {"maen": x}), r"returned \['maen'\], but its slots are \['mean'\]"),
    ],
)
def test_a_wrong_result_is_refused(returned, message):
    class Wrong(Smooth):
        def on_gradient(self, gradient, context):
            return returned(gradient)

    weights = support.variables(MAIN, [np.ones((2, 2), "float32")])
    with pytest.raises((TypeError, ValueError), match=message):
        support.step(make("SGD", MAIN, transforms=Wrong), values(weights), weights)


# Sparse gradients

TABLE = np.random.RandomState(0).normal(size=(5, 3)).astype("float32")
ROWS = (np.float32([[1, -2, 3], [4, 5, -6], [-7, 8, 9]]), np.int32([3, 0, 3]))


@support.needs_tensorflow
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])  # Without transforms, these skip other rows.
@pytest.mark.parametrize("transform", [AdaptiveClip(0.1), Centralize(only="."), Smooth()])
def test_a_step_that_is_not_lazy_is_the_dense_one(name, transform):
    results = []
    sparse = [ROWS, (ROWS[0][:1], np.int32([1]))]
    for gradients in (sparse, [support.densified(each, TABLE.shape) for each in sparse]):
        weights = support.variables(MAIN, [TABLE], ["embedding/embeddings"])
        optimizer = make(name, MAIN, lazy_update=False, transforms=transform)
        for gradient in gradients:
            support.step(optimizer, [gradient], weights)
        results.append(values(weights))
    assert_close(*results, 1e-6)


@support.needs_tensorflow
@pytest.mark.parametrize("host", HOSTS)
def test_a_lazy_step_transforms_its_rows_or_says_that_it_cannot(host):
    weights = support.variables(host, [TABLE], ["embedding/embeddings"])
    with pytest.raises(ValueError, match=r"AdaptiveClip needs the whole of embedding/embeddings"):
        support.step(make("LazyAdam", host, transforms=AdaptiveClip(0.1)), [ROWS], weights)
    assert_same(values(weights), [TABLE])

    arguments = {"weight_decay": 0.5, "transforms": [Smooth(), "Cautious", "CautiousDecay"]}
    support.step(make("LazyAdam", host, **arguments), [ROWS], weights)
    rows = support.variables(host, [TABLE[[0, 3]]])
    support.step(make("Adam", host, **arguments), [support.densified(ROWS, (5, 3))[[0, 3]]], rows)
    (table,) = values(weights)
    assert_close([table[[0, 3]]], values(rows), 1e-6)
    assert_same([table[[1, 2, 4]]], [TABLE[[1, 2, 4]]])
