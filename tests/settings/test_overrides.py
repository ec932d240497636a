"""A variable with overrides steps as it would under an optimizer that had those arguments."""

import copy
import pickle
from typing import Literal, get_args, get_origin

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
    space,
    step,
    values,
)
from tfa_optreg import rules
from tfa_optreg.rules import fields
from tfa_optreg.step.settings import overridable

MAIN = HOSTS[0]
PATHS = ["one/kernel", "two/kernel"]


def trained(optimizer, host=MAIN, shape=(4, 3), sparse=False, before_each=lambda index: None):
    """Two variables after three steps."""
    random = np.random.default_rng(0)
    weights = support.variables(host, random.normal(size=(2, *shape)).astype("float32"), PATHS)
    for index in range(3):
        before_each(index)
        gradients = list(random.normal(size=(2, *shape)).astype("float32"))
        if sparse:
            gradients = [(each[:2], np.array([index, 3])) for each in gradients]
        step(optimizer, gradients, weights)
    return values(weights)


def assert_like_two_optimizers(name, usual, own, host=MAIN, **how):
    first, _ = trained(make(name, host, **usual), host, **how)
    _, second = trained(make(name, host, **usual | own), host, **how)
    result = trained(make(name, host, **usual, overrides={"two/": own}), host, **how)
    assert_close(result, [first, second])


def other_value(rule, name):
    default, annotation = getattr(rule(), name), fields.annotations(rule)[name]
    if get_origin(annotation) is Literal:
        return next(choice for choice in get_args(annotation) if choice != default)
    if isinstance(default, bool):
        return not default
    if isinstance(default, int):
        return 3 if default == 2 else 2
    if isinstance(default, tuple):
        return tuple(0.9 * each for each in default)
    special = {"ns_dtype": "bfloat16", "learning_rate_power": -0.3, "epsilon_1": 0.01}
    special |= {"beta_2_decay": -0.3} | ({"alpha": 3.0} if rule is rules.COCOB else {})
    special |= {"start_preconditioning_step": 1, "inverse_root": 3.0}
    return special.get(name, 2.0 if name.endswith(("steps", "warmup")) else 0.3)


SHARE_STATE = (rules.Prodigy, rules.ScheduleFreeAdamW, rules.ScheduleFreeSGD)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rule", [rule for rule in rules.BUILT_IN if rule not in SHARE_STATE])
@pytest.mark.grid
@pytest.mark.slow
def test_every_argument_of_every_rule_in_both_directions(rule):
    names = [name for name in fields.annotations(rule) if name in overridable(rule)]
    if issubclass(rule, rules.Muon | rules.Auto):
        names.remove("period")  # A matrix's turn depends on which others share its period.
    usual = {name: getattr(rule(), name) for name in names}
    others = {name: other_value(rule, name) for name in names}
    assert_like_two_optimizers(rule.__name__, usual, others)
    assert_like_two_optimizers(rule.__name__, others, usual)


OPTIONS = [
    {"weight_decay": 0.3},
    {"clipnorm": 0.5},
    {"clipvalue": 0.2},
    {"momentum": 0.5, "nesterov": True},
]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("own", OPTIONS, ids=str)
def test_options_and_slots_on_every_host(host, own):
    off = {"weight_decay": None, "clipnorm": None, "clipvalue": 0, "momentum": 0, "nesterov": False}
    usual = {"learning_rate": 0.1}
    assert_like_two_optimizers("SGD", usual, own, host)
    assert_like_two_optimizers("SGD", usual | own, {name: off[name] for name in own}, host)


@pytest.mark.usefixtures("by_xla")
@pytest.mark.parametrize(
    "own", [{"amsgrad": True}, {"epsilon": 0.5}, {"state_dtype": "int8"}], ids=str
)
def test_large_variables_that_take_a_fused_kernel(own):
    usual = {"learning_rate": 0.1, "beta_2": 0.1}
    if "state_dtype" not in own:
        assert_like_two_optimizers("Adam", usual, own, shape=(256, 256))
        return
    optimizer = make("Adam", MAIN, **usual, overrides={"two/": own})
    first, second = trained(optimizer, shape=(256, 256))
    exact = trained(make("Adam", MAIN, **usual), shape=(256, 256))
    assert_close([first], exact[:1])
    assert 1e-5 < np.abs(second - exact[1]).mean() < 0.01
    assert sum(each.nbytes for each in support.state(optimizer)) < 11 * 256 * 256


@support.needs_tensorflow
@pytest.mark.parametrize(
    ("name", "usual", "own"),
    [
        ("Adam", {}, {"lazy_update": True}),
        ("LazyAdam", {"gradient_accumulation_steps": 2}, {"lazy_update": False}),
        ("Adagrad", {}, {"weight_decay": 0.3}),
        ("Adagrad", {"weight_decay": 0.3}, {"weight_decay": 0.6}),
    ],
)
def test_sparse_gradients(name, usual, own):
    assert_like_two_optimizers(name, usual | {"learning_rate": 0.1}, own, sparse=True)


def schedule(host, start):
    return library(host).optimizers.schedules.ExponentialDecay(start, 1, 0.5)


@pytest.mark.parametrize("base_is_schedule", [False, True])
def test_schedules_and_the_option_decay(base_is_schedule):
    usual = {"learning_rate": schedule(MAIN, 0.1) if base_is_schedule else 0.1, "decay": 0.5}
    own = {"learning_rate": schedule(MAIN, 0.4), "beta_1": schedule(MAIN, 0.8)}
    assert_like_two_optimizers("Adam", usual, own)


@pytest.mark.filterwarnings("ignore:The pattern 'one/' .* has no effect")
def test_for_each_argument_the_first_match_counts_and_shorthands_come_last():
    overrides = [("two/", {"beta_1": 0.5}), ("kernel", {"beta_1": 0.7, "weight_decay": 0.4})]
    overrides.append(("two/", {"lr_multiplier": 2}))
    shorthands = {"lr_multipliers": {"kernel": 3}, "exclude_from_weight_decay": "one/"}
    result = trained(make("Adam", MAIN, learning_rate=0.1, overrides=overrides, **shorthands))
    first, _ = trained(make("Adam", MAIN, learning_rate=0.3, beta_1=0.7, weight_decay=0.4))
    _, second = trained(make("Adam", MAIN, learning_rate=0.2, beta_1=0.5, weight_decay=0.4))
    assert_close(result, [first, second])


@pytest.mark.parametrize("name", ["Adam", "Muon", "LAMB"])
def test_a_decay_of_zero_is_an_exclusion(name):
    usual = {"learning_rate": 0.1, "weight_decay": 0.3}
    if name == "Muon":
        usual |= {"adam_weight_decay": 0.3, "exclude_layers": "two/"}
    if name == "LAMB":
        usual |= {"exclude_from_layer_adaptation": "one/"}
    overridden = make(name, MAIN, **usual, overrides={"two/": {"weight_decay": 0}})
    excluded = make(name, MAIN, **usual, exclude_from_weight_decay="two/")
    assert_same(trained(overridden), trained(excluded))


def test_there_is_one_global_norm_of_the_gradients_as_each_is_clipped():
    weights = support.variables(MAIN, [[0.0], [0.0]], PATHS)
    optimizer = space(MAIN).SGD(1.0, global_clipnorm=1, overrides={"two/": {"clipvalue": 4}})
    step(optimizer, [[3.0], [9.0]], weights)
    assert_close(values(weights), [[-0.6], [-0.8]])


# The rate


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("first_change", [0, 1])
def test_overridden_rates_move_in_proportion(host, first_change):
    def run(rate, **arguments):
        optimizer = space(host).Adam(rate, **arguments)

        def set_rate(index):
            if index >= first_change:
                optimizer.learning_rate = rate * [0.0, 0.5, 3.0][index]

        return trained(optimizer, host, before_each=set_rate)

    result = run(0.1, overrides={"two/": {"learning_rate": 0.4}})
    assert_close(result, [run(0.1)[0], run(0.4)[1]])


def test_an_overridden_rate_stays_where_the_optimizer_s_began_at_zero():
    optimizer = space(MAIN).Adam(0.0, overrides={"two/": {"learning_rate": 0.4}})
    optimizer.learning_rate = 0.1
    expected = space(MAIN).Adam(0.1, overrides={"two/": {"learning_rate": 0.4}})
    assert_close(trained(optimizer), trained(expected))


@pytest.mark.slow
@support.slow_after_the_first(KERAS_HOSTS)
def test_a_run_resumes_exactly_after_a_callback_has_set_the_rate(host, tmp_path):
    keras = library(host)
    overrides = [
        ("@head", {"learning_rate": 0.04, "beta_2": 0.5, "amsgrad": True}),
        (["@biases", "@embeddings"], {"weight_decay": schedule(host, 0.5), "clipnorm": 0.01}),
    ]
    model = small_model(host, space(host).Lookahead(space(host).Adam(0.01), overrides=overrides))
    halving = keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)
    fit(model, callbacks=[halving])
    path = str(tmp_path / ("model.h5" if host == "legacy" else "model.keras"))
    model.save(path)
    twins = [keras.models.load_model(path)]
    for optimizer in (copy.deepcopy(model.optimizer), pickle.loads(pickle.dumps(model.optimizer))):
        twins.append(small_model(host))
        twins[-1].set_weights(model.get_weights())
        twins[-1].compile(optimizer, "mse")
    for each in (model, *twins):
        fit(each)
    for twin in twins:
        assert_same(twin.get_weights(), model.get_weights())


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_the_range_test_keeps_the_proportion_of_the_peaks(host):
    def losses(**arguments):
        model = small_model(host, space(host).SGD(schedule(host, 0.1), **arguments))
        return tfa.find_learning_rate(model, support.X, support.Y, steps=8, verbose=0).losses

    overridden = losses(overrides={"@head": {"learning_rate": schedule(host, 0.05)}})
    assert_close([overridden], [losses(lr_multipliers={"@head": 0.5})], 1e-4)


# Wrappers and groups


def test_a_wrapper_keeps_its_own_arguments_and_passes_on_the_rest():
    ours = space(MAIN)
    own = {"slow_step_size": 0.2, "momentum": 0.5}
    wrapper = ours.Lookahead(ours.SGD(0.1), 2, overrides={"two/": own})
    first, _ = trained(ours.Lookahead(ours.SGD(0.1), 2))
    _, second = trained(ours.Lookahead(ours.SGD(0.1, 0.5), 2, 0.2))
    assert_close(trained(ours.Lookahead.from_config(wrapper.get_config())), [first, second])
    assert_close(trained(wrapper), [first, second])
    assert wrapper.overrides == [("two/", {name: value}) for name, value in own.items()]


def test_groups_take_overrides_or_are_left_as_they_were():
    ours = space(MAIN)
    adam = ours.Adam()
    with pytest.raises(TypeError, match="SGD has no argument 'beta_1'"):
        ours.MultiOptimizer([(adam, "one/")], default=ours.SGD(), overrides={"/": {"beta_1": 0}})
    with pytest.raises(TypeError, match="Keras's SGD cannot override"):
        ours.Lookahead(support.stock(MAIN).SGD(), overrides={"two/": {"momentum": 0.5}})
    assert adam.overrides == []
    ours.MultiOptimizer([(adam, "one/")], default=ours.Lion(), overrides={"/": {"beta_1": 0}})
    assert adam.overrides == [("/", {"beta_1": 0})]


def test_each_group_keeps_its_overrides_to_itself():
    ours = space(MAIN)
    first = ours.SGD(overrides={"/": {"lr_multiplier": 0}})
    wrapper = ours.Lookahead(ours.MultiOptimizer([(first, "one/")], default=ours.SGD()))
    assert wrapper.overrides == []
    with pytest.raises(AttributeError, match="Set them on a group's optimizer"):
        wrapper.overrides = [("two/", {"momentum": 0.5})]


@pytest.mark.parametrize("wrapped", [False, True])
def test_adding_an_override_leaves_the_present_rates(wrapped):
    ours = space(MAIN)
    wrap = ours.Lookahead if wrapped else lambda inner: inner
    optimizer = wrap(ours.SGD(0.1, overrides={"two/": {"learning_rate": 1}}))
    optimizer.learning_rate = 0.01
    optimizer.overrides = [*optimizer.overrides, ("one/", {"Momentum": 0.5})]
    both = {"two/": {"learning_rate": 0.1}, "one/": {"momentum": 0.5}}
    assert_close(trained(optimizer), trained(wrap(ours.SGD(0.01, overrides=both))))


# Mistakes


@pytest.mark.parametrize(
    ("name", "own", "message"),
    [
        (
            "Adam",
            {"bta_2": 0.9},
            "for '@head': Adam has no argument 'bta_2'.*Did you mean 'beta_2'",
        ),
        ("Adam", {"beta_2": 1.5}, r"beta_2 must be a number in \[0, 1\)"),
        ("Adam", {"global_clipnorm": 1}, "concerns all variables together"),
        ("Adam", {"lr": 1, "learning_rate": 2}, "two names"),
        ("Adam", 0.1, "must be a dict of arguments"),
        ("Prodigy", {"d_coef": 2}, "concerns all variables together"),
        ("Muon", {"lazy_update": True}, "needs whole variables"),
        ("Muon", {"exclude_layers": "x"}, "chooses variables itself"),
        ("COCOB", {"learning_rate": 1}, "no argument 'learning_rate'"),
    ],
)
def test_a_bad_override_raises_at_once(name, own, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(name, MAIN, overrides={"@head": own})


def test_an_override_that_earlier_ones_shadow_raises():
    optimizer = space(MAIN).Adam(overrides=[("kernel", {"beta_1": 0.5}), ("two/", {"beta_1": 0.1})])
    with pytest.raises(ValueError, match="'two/' in overrides has no effect"):
        trained(optimizer)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("SGD", {"lr_multipliers": {"two/": 0}}, "'two/' in lr_multipliers has no effect"),
        ("SGD", {"exclude_from_weight_decay": "two/"}, "in exclude_from_weight_decay has no"),
    ],
)
def test_an_argument_that_reaches_no_variable_warns(name, arguments, message):
    overrides = {"/": {"lr_multiplier": 0.5, "weight_decay": 0.1}}
    with pytest.warns(UserWarning, match=message):
        trained(make(name, MAIN, overrides=overrides, **arguments))


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
@pytest.mark.parametrize(("more", "kept"), [({}, 0.75), ({"adam_weight_decay": 1.0}, 0.5)])
def test_a_decay_override_reaches_the_variables_that_take_adam_s_step(name, more, kept):
    weights = support.variables(MAIN, [np.ones((2, 2), "f"), [1.0]], ["a/kernel", "a/bias"])
    optimizer = make(name, MAIN, lr=0.5, overrides={"a/": {"weight_decay": 0.5, **more}})
    support.step(optimizer, [np.zeros((2, 2), "f"), [0.0]], weights)
    assert_close(support.values(weights), [np.full((2, 2), 0.75), [kept]])


def test_an_override_may_replace_a_full_rate_without_a_warning(recwarn):
    multipliers = tfa.layerwise_decay(["one/", "two/"], 0.5)
    trained(space(MAIN).SGD(lr_multipliers=multipliers, overrides={"two/": {"lr_multiplier": 9}}))
    assert not [each for each in recwarn if "no effect" in str(each.message)]
