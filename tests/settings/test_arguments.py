"""Setting arguments, resetting and copying."""

import copy
import cProfile
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    assert_close,
    assert_same,
    fit,
    library,
    small_model,
    space,
    step,
    values,
)

every_host = pytest.mark.parametrize("host", HOSTS)


@support.needs_tensorflow
@every_host
@pytest.mark.parametrize("by", ["attribute", "set_value"])
@pytest.mark.filterwarnings("ignore:learning_rate has no get_config")
def test_a_traced_step_follows_new_numbers(host, by):
    optimizer, weight = (
        space(host).SGD(lambda _: 1.0, 0.5, weight_decay=0.0),
        support.variable(host, [0.0]),
    )
    traced = support.tf.function(lambda: step(optimizer, [[1.0]], [weight]))
    traced()
    traces, optimizer.learning_rate = traced.experimental_get_tracing_count(), 2
    for name, value in (("momentum", 0.0), ("weight_decay", 0.125)):
        if by == "attribute":
            setattr(optimizer, name, value)
        else:
            library("keras2").backend.set_value(getattr(optimizer, name), value)
        assert float(getattr(optimizer, name)) == optimizer.get_config()[name] == value
    traced()
    assert values([weight]) == [-0.75 - 2] and traced.experimental_get_tracing_count() == traces
    assert host == "legacy" or isinstance(optimizer.momentum, float)


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.slow
def test_a_decay_that_starts_as_none_or_is_a_variable_is_followed_in_fit(host):
    decay = support.variable(host, 0.0)
    models = [
        small_model(host, space(host).Adam(0.05, weight_decay=given))
        for given in (None, decay, 0.0)
    ]
    for model in models:
        fit(model)
    models[0].optimizer.weight_decay = 0.5
    decay.assign(0.5)
    for model in models:
        fit(model)
    assert_close(models[0].get_weights(), models[1].get_weights())
    assert np.abs(models[0].get_weights()[1] - models[2].get_weights()[1]).max() > 0.01


@support.needs_tensorflow
def test_a_v1_graph_follows_new_numbers():
    v1 = support.tf.compat.v1
    with support.tf.Graph().as_default(), v1.Session() as session:
        weight, optimizer = v1.Variable(0.0, use_resource=True), space("v1").SGD(1.0)
        train = optimizer.minimize(weight * 1)
        session.run(v1.global_variables_initializer())
        session.run(train)
        optimizer.learning_rate = 0.25
        session.run(train)
        library("keras2").backend.set_value(optimizer.learning_rate, 2.0)
        session.run(train)
        assert session.run(weight) == -3.25 and optimizer.learning_rate == 2


@every_host
def test_setting_one_argument_keeps_the_others(host):
    optimizer = space(host).Adam(0.1)
    optimizer.learning_rate.assign(0.5)
    optimizer.clipnorm = 1
    assert float(optimizer.learning_rate) == 0.5


@every_host
def test_zeroing_all_state_keeps_the_arguments(host):
    optimizer, weight = space(host).Prodigy(beta_1=0.5), support.variable(host, [1.0])
    step(optimizer, [[1.0]], [weight])
    first = values([weight])
    for variable in optimizer.variables():
        if "learning_rate" not in variable.name:
            variable.assign(np.zeros_like(values([variable])[0]))
    weight.assign([1.0])
    step(optimizer, [[1.0]], [weight])
    assert_same(values([weight]), first)


def test_a_rule_s_own_field_wins_over_an_option():
    @dataclass(frozen=True)
    class Plain(tfa.Rule):
        learning_rate: tfa.Rate = 1.0
        decay: float = 0.5

        def update(self, weight, gradient, state, step):
            return weight - self.learning_rate * self.decay * gradient, {}

    optimizer, weight = (
        tfa.create_optimizer(Plain, host=HOSTS[0]),
        support.variable(HOSTS[0], [0.0]),
    )
    for _ in range(3):
        step(optimizer, [[1.0]], [weight])
    assert values([weight]) == [-1.5]


def nested(host):
    ours = space(host)
    if host == "v1":
        return ours.MADGRAD(0.1, skip_nonfinite=True)
    return ours.SWA(ours.Lookahead(support.stock(host).Adagrad(0.1), 2), 1, 2)


def train(optimizer, weights):
    for _ in range(3):
        step(optimizer, [np.sin(value) for value in values(weights)], weights)
    return values(weights)


@every_host
def test_training_repeats_after_a_reset(host):
    optimizer, weights = nested(host), support.variables(host, [[1.0, 2.0], [3.0]])
    first = train(optimizer, weights) + support.state(optimizer)
    optimizer.reset_state()
    weights[0].assign([1.0, 2.0]), weights[1].assign([3.0])
    assert_same(train(optimizer, weights) + support.state(optimizer), first)


@every_host
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
def test_a_copy_goes_on_as_the_original(host, duplicate):
    optimizer, weights = nested(host), support.variables(host, [[1.0, 2.0], [3.0, 5.0]])
    copies = support.variables(host, train(optimizer, weights))
    optimizer.note = "kept"
    twin = duplicate(optimizer)
    assert_same(train(twin, copies[::-1])[::-1], train(optimizer, weights))
    assert type(twin) is type(optimizer) and twin.note == "kept"


@every_host
@pytest.mark.parametrize("name", ["Adam", "LARS", "MADGRAD", "Nadam"])
def test_a_variable_that_joins_late_starts_as_it_would_have_at_first(host, name):
    optimizer, alone = support.make(name, host), support.make(name, host)
    early, late, reference = support.variables(host, [[1.0, 2.0]] * 3)
    train(optimizer, [early])
    assert_close(train(optimizer, [early, late])[1:], train(alone, [reference]), 1e-6)


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("name", ["learning_rate", "beta_1"])
def test_setting_a_number_takes_as_many_calls_for_many_variables_as_for_few(name, has_stepped):
    def calls(count):
        optimizer = space(HOSTS[0]).Lookahead(space(HOSTS[0]).Adam())
        weights = [support.variable(HOSTS[0], [1.0], f"w_{index}") for index in range(count)]
        optimizer.build(weights)
        if has_stepped:
            support.step(optimizer, [[1.0]] * count, weights)
        setattr(optimizer, name, 0.25)
        with cProfile.Profile() as profile:
            setattr(optimizer, name, 0.5)
        assert support.values([getattr(optimizer, name)]) == [0.5]
        return sum(row.callcount for row in profile.getstats() if "tfa_optreg" in str(row.code))

    assert calls(12) == calls(2)


@pytest.mark.parametrize("host", HOSTS)
def test_a_config_holds_numbers_as_they_were_typed(host):
    optimizer = space(host).LAMB(1e-4, beta_1=0.7)
    support.step(optimizer, [[1.0]], [support.variable(host, [1.0])])
    assert [optimizer.get_config()[name] for name in ("learning_rate", "beta_1")] == [1e-4, 0.7]


@pytest.mark.parametrize("name", ["AdamW", "SGDW"])
def test_a_lone_argument_that_looks_like_a_rate_warns(name, recwarn):
    cls = getattr(space(HOSTS[0]), name)
    cls(1e-5, 1e-3), cls(weight_decay=1e-5), cls(1e-5, learning_rate=1e-3)
    assert not [warning for warning in recwarn if "first argument" in str(warning.message)]
    with pytest.warns(UserWarning, match="Write learning_rate=3e-05"):
        cls(3e-5)


@support.needs_tensorflow
@pytest.mark.parametrize("host", HOSTS)
def test_slices_may_hold_numpy_values(host):
    weight = support.variable(host, [[1.0], [2.0]])
    gradient = support.tf.IndexedSlices(np.array([[0.5], [0.25]]), np.array([1, 1]))
    space(host).SGD(1).apply_gradients([(gradient, weight)])
    assert support.values([weight])[0].ravel().tolist() == [1, 1.25]


@support.needs_tensorflow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("RMSprop", {"momentum": 0.5, "centered": True}), ("Adadelta", {}), ("Adamax", {})],
)
def test_slots_answer_to_the_names_of_the_legacy_class(name, arguments):
    optimizers = [
        getattr(source, name)(0.1, **arguments)
        for source in (support.stock("legacy"), space("legacy"))
    ]
    weights = support.variables("legacy", [[1.0], [1.0]])
    for optimizer, weight in zip(optimizers, weights, strict=True):
        support.step(optimizer, [[2.0]], [weight])
    for slot in optimizers[0].get_slot_names():
        theirs, ours = (
            each.get_slot(weight, slot) for each, weight in zip(optimizers, weights, strict=True)
        )
        support.assert_close([ours], [theirs])
