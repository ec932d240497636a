"""Our numbers against those of other packages."""

import contextlib
import inspect
import json

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.oracles import problem
from tests.support import HOSTS, KERAS_HOSTS, ON_TENSORFLOW, space, values
from tfa_optreg.rules.traits import traits_of


def make(host, name, arguments):
    def real(value):
        if isinstance(value, dict) and "falling" in value:
            return support.library(host).optimizers.schedules.ExponentialDecay(
                value["falling"], 1, 0.9
            )
        return make(host, value["class"], value["arguments"]) if isinstance(value, dict) else value

    return getattr(space(host), name)(**{key: real(value) for key, value in arguments.items()})


def trajectory(host, optimizer, sparse=False, frozen=(), evaluates=False, **more):
    weights = support.variables(host, problem.initial_weights(), problem.SHAPES)
    path = []
    for step in range(problem.STEPS):
        given = problem.gradients(step, values(weights), sparse)
        trained = [index for index, name in enumerate(problem.SHAPES) if name not in frozen]
        support.step(optimizer, [given[i] for i in trained], [weights[i] for i in trained], **more)
        if step in problem.KEPT:
            with (
                tfa.optimizers.averaged_weights(weights, optimizer)
                if evaluates
                else contextlib.nullcontext()
            ):
                path.append(problem.flat(values(weights)))
    return np.array(path)


def assert_follows(actual, expected, share):
    """Each variable stays within a share of the distance that it has moved."""
    start = problem.flat(problem.initial_weights())
    ends = np.cumsum([np.prod(shape) for shape in problem.SHAPES.values()])[:-1]
    assert np.linalg.norm(expected[-1] - start) > 1e-3
    for name, error, moved in zip(
        problem.SHAPES,
        np.split(actual - expected, ends, 1),
        np.split(expected - start, ends, 1),
        strict=True,
    ):
        assert (np.linalg.norm(error, axis=1) <= share * np.linalg.norm(moved, axis=1)).all(), name


def recorded(file, share):
    """Every case on the first host.

    Each class's last case is quick. It is also the one that XLA and the other hosts get, since the
    zoo and the contract compare those with the first.
    """
    last = {case["class"]: index for index, (case, _) in enumerate(problem.load(file))}
    slow = support.SLOW_ONCE if ON_TENSORFLOW else [pytest.mark.slow]
    for index, (case, expected) in enumerate(problem.load(file)):
        if case.get("sparse") and not ON_TENSORFLOW:
            continue
        is_last = last[case["class"]] == index
        runs = [(HOSTS[0], False, [] if is_last else slow)]
        refuses_xla = case["class"] == "Shampoo" or case["arguments"].get("ord") == "nuclear"
        if is_last and ON_TENSORFLOW and not refuses_xla:
            runs.append((HOSTS[0], True, slow))
        if is_last:
            hosts = KERAS_HOSTS if "optimizer" in case["arguments"] else HOSTS
            runs += [(host, False, slow) for host in hosts[1:]]
        for host, is_by_xla, marks in runs:
            name = f"{file}{index}-{case['class']}-{'xla' if is_by_xla else host}"
            yield pytest.param(host, is_by_xla, case, expected, share, id=name, marks=marks)


@pytest.mark.parametrize(
    ("host", "is_by_xla", "case", "expected", "share"),
    [*recorded("addons", 5e-4), *recorded("modern", 1e-3), *recorded("everyday", 5e-4)],
)
@pytest.mark.filterwarnings("ignore:This AdamW takes")
def test_recorded_trajectory(host, is_by_xla, case, expected, share):
    optimizer = make(host, case["class"], case["arguments"])
    evaluates = case.get("evaluates") or case["class"] in ("MovingAverage", "SWA")
    with support.by_xla(is_by_xla):
        path = trajectory(host, optimizer, case.get("sparse"), case.get("frozen", ()), evaluates)
    assert_follows(path, expected, share)


@pytest.mark.parametrize("host", support.NEW_HOSTS)
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"amsgrad": True, "weight_decay": 0.2},
        {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 4},
    ],
)
def test_adam_is_keras_adam(host, more):
    rate = support.library(host).optimizers.schedules.ExponentialDecay(0.05, 1, 0.9)
    arguments = {
        "learning_rate": rate,
        "beta_1": 0.8,
        "beta_2": 0.95,
        "epsilon": 1e-3,
        "clipnorm": 2.0,
        **more,
    }
    expected = trajectory(host, support.stock(host).Adam(**arguments))
    assert_follows(trajectory(host, space(host).Adam(**arguments)), expected, 1e-5)


@support.needs_tensorflow
@pytest.mark.parametrize("host", HOSTS)
def test_adagrad_da_is_tensorflows(host):
    tf = support.tf
    arguments = {
        "initial_gradient_squared_accumulator_value": 0.5,
        "l1_regularization_strength": 0.05,
        "l2_regularization_strength": 0.2,
    }
    count = tf.Variable(0, dtype="int64")
    oracle = tf.compat.v1.train.AdagradDAOptimizer(0.5, count, **arguments)
    expected = trajectory("v1", oracle, global_step=count)
    assert_follows(trajectory(host, space(host).AdagradDA(0.5, **arguments)), expected, 1e-5)


@pytest.mark.parametrize("host", support.NEW_HOSTS)
@pytest.mark.parametrize(("case", "expected"), problem.load("schedules"))
def test_cyclical_rates(host, case, expected):
    more = {"scale_fn": lambda x: 1 / (1 + x)} if case["class"] == "CyclicalLearningRate" else {}
    schedule = getattr(space(host), case["class"])(**case["arguments"], **more)
    np.testing.assert_allclose(values(schedule(step) for step in problem.KEPT), expected, rtol=1e-5)


def test_every_rule_has_an_oracle():
    covered = {
        case["class"] for file in ("addons", "modern", "everyday") for case, _ in problem.load(file)
    }
    # AdagradDA's runs above, and Auto's in test_auto.py.
    assert {rule.__name__ for rule in support.RULES.values()} - covered == {"AdagradDA", "Auto"}


@support.needs_keras3
@pytest.mark.parametrize(
    "name", [name for name, rule in support.RULES.items() if traits_of(rule).has_keras_signature]
)
def test_keras_s_signature_is_ours(name):
    name = support.RULES[name].__name__
    classes = (
        getattr(support.stock("keras3"), name.removeprefix("Rowwise")),
        getattr(space("keras3"), name),
    )
    theirs, ours = (
        [(p.name, p.default) for p in inspect.signature(cls).parameters.values()] for cls in classes
    )
    assert (
        ours[: len(theirs) - 2] == theirs[:-2]
        and ours[len(theirs) - 2][0] == theirs[-2][0] == "name"
    )


@pytest.mark.parametrize("host", support.NEW_HOSTS)
@pytest.mark.parametrize(("case", "expected"), problem.load("rates"))
def test_schedules_before_and_after_saving(host, case, expected):
    utils, schedule = support.library(host).utils, make(host, case["class"], case["arguments"])
    assert type(schedule) is getattr(getattr(tfa.schedules, host), case["class"])
    loaded = utils.deserialize_keras_object(
        json.loads(json.dumps(utils.serialize_keras_object(schedule)))
    )
    for each in (schedule, loaded):
        np.testing.assert_allclose(
            values(each(step) for step in problem.KEPT), expected, 1e-5, 1e-7
        )
