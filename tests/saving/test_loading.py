"""The table of outcomes in docs/saving.md, and how a saved variable is found."""

import contextlib
import warnings

import h5py
import numpy as np
import pytest

from tests import support
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    NEW_HOSTS,
    assert_close,
    assert_same,
    library,
    space,
    state,
    values,
)

X, Y = (np.random.RandomState(seed).normal(size=(16, 4)).astype("float32") for seed in (0, 1))
MAIN = HOSTS[0]
ROUTES = ["list", ".weights.h5", *["checkpoint"] * support.ON_TENSORFLOW]
every_route = pytest.mark.parametrize(
    ("host", "route"),
    [
        pytest.param(host, route, marks=[pytest.mark.slow] * (host != MAIN))
        for host in KERAS_HOSTS
        for route in ROUTES
        if (host, route) != ("legacy", ".weights.h5")
    ],
)


def net(host, optimizer, frozen=()):
    """Two nested models.

    Their automatic names shift with each build, and their shapes are all alike.
    """
    keras = library(host)
    parts = [keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh")]) for _ in range(2)]
    model = keras.Sequential([keras.Input((4,)), *parts])
    random = np.random.RandomState(2)
    model.set_weights([0.5 * random.normal(size=weight.shape) for weight in model.get_weights()])
    for index in frozen:
        parts[index].trainable = False
    model.compile(optimizer(model) if callable(optimizer) else optimizer, "mean_squared_error")
    return model


def train(model, steps=2):
    """Gradients that differ for each variable, without the cost of tracing."""
    for _ in range(steps):
        weights = model.trainable_weights
        support.step(model.optimizer, [np.sin(5 * value) for value in values(weights)], weights)
    return model.get_weights()


def transfer(source, target, route, folder):
    if route == "list":
        target.set_weights(source.get_weights())
        target.optimizer.set_weights(source.optimizer.get_weights())
    elif route == "checkpoint":
        path = support.tf.train.Checkpoint(model=source, optimizer=source.optimizer).write(
            f"{folder}/c"
        )
        support.tf.train.Checkpoint(model=target, optimizer=target.optimizer).read(
            path
        ).expect_partial()
    else:
        source.save_weights(f"{folder}/m{route}")
        target.load_weights(f"{folder}/m{route}")


@contextlib.contextmanager
def warned(*patterns):
    """Exactly these warnings of ours."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught if "tfa_optreg" in warning.filename]
    assert len(messages) == len(patterns) and all(map(str.__contains__, messages, patterns)), (
        messages
    )


def head(model):
    return [
        float(value)
        for value in values([model.optimizer.iterations, model.optimizer.learning_rate])
    ]


def moments(model, layer):
    return values([model.optimizer.get_slot(weight, "m") for weight in model.layers[layer].weights])


@every_route
def test_the_same_variables(host, route, tmp_path):
    source, target = net(host, space(host).Adam(0.25)), net(host, space(host).Adam(0.25))
    train(source)
    source.optimizer.learning_rate = source.optimizer.beta_1 = 0.5
    with warned():
        transfer(source, target, route, tmp_path)
    assert head(target) == [2, 0.5]
    if (host, route) == ("legacy", "list"):
        target.optimizer.beta_1 = 0.5
    assert_same(train(target), train(source))


@every_route
def test_layers_frozen_since(host, route, tmp_path):
    source, target = net(host, space(host).Adam(0.5)), net(host, space(host).Adam(0.25), frozen=[0])
    train(source)
    with warned("2 variables that are not trained here is dropped"):
        transfer(source, target, route, tmp_path)
    assert head(target) == [2, 0.25]
    assert_same(moments(target, 1), moments(source, 1))


@every_route
def test_layers_unfrozen_since(host, route, tmp_path):
    source, target = net(host, space(host).Adam(0.5), frozen=[0]), net(host, space(host).Adam(0.25))
    train(source)
    with warned("2 variables have none that fits"):
        transfer(source, target, route, tmp_path)
    assert head(target) == [0, 0.25]
    assert_same(moments(target, 1), moments(source, 1))
    assert not any(moment.any() for moment in moments(target, 0))


@every_route
def test_no_variable_gets_the_state_of_another_that_looks_like_it(host, route, tmp_path):
    source, target = (
        net(host, space(host).Adam(0.5), frozen=[0]),
        net(host, space(host).Adam(0.25), frozen=[1]),
    )
    train(source)
    with warned("start fresh"):
        transfer(source, target, route, tmp_path)
        train(target, 1)
    fresh = net(host, space(host).Adam(0.25), frozen=[1])
    assert_same(train(fresh, 1)[:2], target.get_weights()[:2])


@support.needs_keras3
@pytest.mark.parametrize("is_built", [False, True])
def test_keras_s_loss_scale_around_ours_loads_its_own_state_after_freezing(is_built, tmp_path):
    def scaled(initial_scale):
        return library(MAIN).optimizers.LossScaleOptimizer(space(MAIN).Adam(0.5), initial_scale)

    source, target = net(MAIN, scaled(8.0)), net(MAIN, scaled(64.0), frozen=[0])
    for _ in range(2):
        source.train_on_batch(X, Y)  # On JAX, Keras's wrapper cannot step outside a model.
    if is_built:
        target.optimizer.build(target.trainable_weights)
    with warned("2 variables that are not trained here is dropped"):
        transfer(source, target, ".weights.h5", tmp_path)
    assert values([target.optimizer.dynamic_scale, target.optimizer.step_counter]) == [8, 2]
    loaded, saved = (
        values(
            [
                model.optimizer.inner_optimizer.get_slot(weight, "m")
                for weight in model.layers[1].weights
            ]
        )
        for model in (target, source)
    )
    assert_same(loaded, saved)


@pytest.mark.parametrize("host", [host for host in KERAS_HOSTS if host != "keras3"])
def test_an_h5_file_says_whose_state_it_holds(host, tmp_path):
    source = net(host, space(host).Adam(0.5), frozen=[0])
    train(source)
    # The state now fits the wrong layer.
    source.layers[0].trainable, source.layers[1].trainable = True, False
    source.save(tmp_path / "m.h5")
    with warned("start fresh"):
        target = library(host).models.load_model(tmp_path / "m.h5")
        train(target, 1)
    fresh = net(host, space(host).Adam(0.5), frozen=[1])
    assert_same(train(fresh, 1)[:2], target.get_weights()[:2])


@every_route
@pytest.mark.parametrize("other", ["ours", "stock"])
def test_another_optimizer_s_state(host, route, other, tmp_path):
    source = net(
        host, space(host).LAMB(0.5) if other == "ours" else support.stock(host).RMSprop(0.5)
    )
    if not hasattr(source.optimizer, "get_weights"):
        source.optimizer.get_weights = lambda: state(source.optimizer)
    target, fresh = net(host, space(host).Adam(0.25)), net(host, space(host).Adam(0.25))
    train(source), train(target)
    if (route, other) == ("checkpoint", "stock") and host == "keras3":
        source.optimizer._self_unconditional_checkpoint_dependencies[:] = [
            child
            for child in source.optimizer._checkpoint_dependencies
            if child.name != "_trainable_variables"
        ]
    with warned("fresh"):
        transfer(source, target, route, tmp_path)
    fresh.set_weights(source.get_weights())
    assert_same(train(target), train(fresh))


@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays: arrays[:4] + arrays[5:],
        lambda arrays: arrays[:-1],
        lambda arrays: [*arrays[:-1], arrays[-1][:-9]],
        lambda arrays: [*arrays[:4], np.zeros((3, 3)), *arrays[5:]],
    ],
)
def test_damaged_state_raises_and_changes_nothing(host, damage):
    source, target = net(host, space(host).Adam(0.5)), net(host, space(host).Adam(0.25))
    train(source), train(target, 1)
    before = state(target.optimizer)
    with pytest.raises(RuntimeError, match="damaged"):
        target.optimizer.set_weights(damage(source.optimizer.get_weights()))
    assert_same(state(target.optimizer), before)


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_a_file_that_lacks_an_array_raises(host, tmp_path):
    train(model := net(host, space(host).Adam(0.5)))
    model.save_weights(path := str(tmp_path / "m.weights.h5"))
    with h5py.File(path, "a") as file:
        del file["optimizer/vars/3"]
    with pytest.raises(Exception, match="damaged"):
        model.load_weights(path)


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_a_subclassed_model_whose_layers_load_after_its_optimizer(host, tmp_path):
    keras = library(host)

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.z = keras.layers.Dense(4), keras.layers.Dense(4)

        def call(self, x):
            return self.z(self.a(x))

    source, target = Own(), Own()
    for model in (source, target):
        model(X)
        model.compile(space(host).Adam(0.1), "mse")
        train(model)
    with warned():
        transfer(source, target, ".weights.h5", tmp_path)
    assert_same(train(target), train(source))


@pytest.mark.parametrize("host", HOSTS)
def test_a_list_waits_for_its_variables_and_may_come_before_the_weights(host):
    def start():
        return support.variables(host, [[1.0, 2.0], [3.0, 4.0]])

    optimizer, weights = space(host).Adam(0.1), start()
    support.step(optimizer, [[1.0, 2.0], [-3.0, 1.0]], weights)
    waiting, built, first, second = space(host).Adam(), space(host).Adam(0.1), start(), start()
    waiting.learning_rate = 0.1
    support.step(built, [[5.0, 5.0]] * 2, second)
    waiting.set_weights(optimizer.get_weights())
    with warned("their names and order identify it"):
        built.set_weights(optimizer.get_weights())
    for copies in (first, second):
        for copy, value in zip(copies, values(weights), strict=True):
            copy.assign(value)
    for each, variables in ((optimizer, weights), (waiting, first), (built, second)):
        support.step(each, [[2.0, 1.0], [1.0, 1.0]], variables[::-1])
    assert_same(values(first + second), values(weights * 2))


@support.needs_tensorflow
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.filterwarnings("ignore:This Adam has trained none")
def test_a_checkpoint_of_the_optimizer_alone_or_of_two_calls_that_take_turns(host, tmp_path):
    def turns(optimizer, weights):
        for weight in weights * 2:
            support.step(optimizer, [np.sin(values([weight])[0])], [weight])
        return values(weights)

    tf, optimizer, weights = (
        support.tf,
        space(host).Adam(0.1),
        support.variables(host, [[1.0, 2.0], [3.0, 4.0]]),
    )
    saved = turns(optimizer, weights)
    alone = tf.train.Checkpoint(optimizer=optimizer).write(f"{tmp_path}/alone")
    both = tf.train.Checkpoint(optimizer=optimizer, weights=weights).write(f"{tmp_path}/both")
    restored, copies = space(host).Adam(0.1), support.variables(host, [[0.0, 0.0]] * 2)
    tf.train.Checkpoint(optimizer=restored, weights=copies).read(both).assert_consumed()
    expected = turns(optimizer, weights)
    assert_same(turns(restored, copies), expected)
    for copy, value in zip(copies, saved, strict=True):
        copy.assign(value)
    tf.train.Checkpoint(optimizer=restored).read(alone).assert_consumed()
    assert_same(turns(restored, copies), expected)


@support.needs_tensorflow
@pytest.mark.parametrize("saver", ["Adam", "LAMB"])
def test_variables_made_after_a_restore_get_their_state_unless_it_is_foreign(saver, tmp_path):
    tf, ours = support.tf, space(MAIN)
    source, weights = getattr(ours, saver)(0.1), support.variables(MAIN, [[1.0, 2.0], [3.0, 4.0]])
    support.step(source, [[1.0, 2.0], [-3.0, 1.0]], weights)
    path = tf.train.Checkpoint(optimizer=source, a=weights[0], b=weights[1]).write(tmp_path / "c")
    target, copies = ours.Adam(0.1), support.variables(MAIN, [[0.0, 0.0]] * 2)
    checkpoint = tf.train.Checkpoint(optimizer=target, a=copies[0])
    with warned("is dropped" if saver == "Adam" else "saved by LAMB"):
        checkpoint.read(path).expect_partial()
        target.build(copies[:1])
    checkpoint.b = copies[1]
    target.build(copies)
    saved, loaded = values([source.get_slot(weights[1], "m"), target.get_slot(copies[1], "m")])
    assert_same([loaded], [saved if saver == "Adam" else 0 * saved])


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_a_stock_optimizer_s_state_follows_its_variables_inside_a_wrapper(host, tmp_path):
    source, target = (
        net(host, space(host).Lookahead(support.stock(host).Adam(0.1), 3), f) for f in ([], [0])
    )
    train(source)
    with warned("dropped"):
        transfer(source, target, ".weights.h5", tmp_path)
    assert_close(train(target)[2:], train(source)[2:], 1e-6)


@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.parametrize("kind", ["patterns", "layers", "groups"])
def test_selections_mean_the_same_when_automatic_names_have_shifted(host, kind):
    def optimizer(model):
        first, second = (part.layers[0] for part in model.layers)
        if kind == "groups":
            return space(host).MultiOptimizer(
                [(space(host).Adam(0.01), first), (space(host).Adam(0.3), second)]
            )
        first, second = (
            f"{layer.name}/" if kind == "patterns" else layer for layer in (first, second)
        )
        made = space(host).LAMB(
            0.1, weight_decay=0.5, exclude_from_weight_decay=first, lr_multipliers={second: 3}
        )
        made.exclude_from_weight_decay(var_list=model.layers[1].weights[1:])
        return made

    source = net(host, optimizer)
    with warned():
        target = net(host, type(source.optimizer).from_config(source.optimizer.get_config()))
        again = net(host, type(source.optimizer).from_config(target.optimizer.get_config()))
        assert_same(train(target), train(source))
        assert_same(train(again), source.get_weights())


@pytest.mark.parametrize("host", HOSTS)
def test_a_step_with_only_new_variables_warns_once(host):
    optimizer, weights = space(host).Adam(), support.variables(host, [1.0, 2.0, 3.0])
    with warned("reused for another model"):
        for weight in weights:
            support.step(optimizer, [1.0], [weight])
