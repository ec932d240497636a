"""Summaries, metrics, alarms, selections and the range test."""

import csv
import re

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.saving.test_loading import warned
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    X,
    Y,
    assert_close,
    assert_same,
    fit,
    library,
    small_model,
    space,
    step,
    values,
)

MAIN = HOSTS[0]


def callbacks(host):
    return tfa.callbacks.keras3 if host == "keras3" else tfa.callbacks.keras2


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_the_summary_sees_through_wrappers_and_groups(host):
    ours, lines = space(host), []

    def optimizer(model):
        rest = ours.Adam(
            weight_decay=0.25,
            exclude_from_weight_decay="bias",
            lr_multipliers={model.layers[2]: 0.5},
        )
        return ours.Lookahead(
            ours.MultiOptimizer([(support.stock(host).SGD(), "embedding")], default=rest)
        )

    model = small_model(host, optimizer)
    model.optimizer.summary(lines.append, expand=True)
    rows = {
        line.split()[0].removeprefix("small/"): line.split(")  ", 1)[-1].split()
        for line in lines[0].splitlines()
    }
    counter = 8 if support.ON_TENSORFLOW else 4
    assert rows["hidden/kernel"] == [
        "Lookahead(Adam)",
        "0.5",
        "0.25",
        str(3 * 96 + 3 * counter),
        "B",
    ]
    assert rows["head/bias"][:3] == ["Lookahead(Adam)", "1", "0"] and "SGD" in " ".join(
        rows["embedding/embeddings"]
    )
    assert "5 variables, 69 weights" in lines[0]


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_the_summary_has_a_header_folded_rows_and_the_useless_selectors(host):
    keras, ours, lines = library(host), space(host), []
    model = keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in range(12))])
    model.layers[0].trainable = False
    overrides = {"@head": {"learning_rate": 0.25}, keras.layers.Conv2D: {"beta_1": 0}}
    inner = ours.Adam(0.5, clipnorm=2, overrides=overrides, exclude_from_weight_decay="@norms")
    model.compile(ours.MultiOptimizer([(ours.SGD(ours.WarmUp(0.1, 5)), "haed")], default=inner))
    inner.learning_rate = 1.0
    model.optimizer.summary(lines.append)
    header, _, table, end = re.split(r"\n-+\n|\n(?=Variable)", lines[0])
    assert "Learning rate of Adam: 1\nSchedule of Adam: none\n" in header
    assert "Schedule of SGD: WarmUp(" in header and "warmup_steps=5" in header
    assert "Clipping: clipnorm=2 in Adam\nFrozen: 6 weights in 2 variables" in header
    rows = [re.split("  +", row) for row in table.splitlines()]
    assert [row[1] for row in rows] == ["matrix", "bias", "matrix, head", "bias, head"]
    assert rows[0][0].endswith("kernel and 9 more") and rows[2][-2] == "learning_rate=0.5"
    for selector in ("'haed'", "Conv2D", "'@norms'"):
        assert selector in end


@pytest.mark.parametrize("host", HOSTS)
def test_a_custom_loop_reads_the_metrics(host):
    optimizer = space(host).SGD(1.0, global_clipnorm=5, skip_nonfinite=True, decay=1)
    weights = support.variables(host, [[6.0], [8.0]])
    optimizer.track_metrics()
    for gradients in ([[6.0], [8.0]], [[np.nan], [0.0]], [[0.0], [2.0]]):
        step(optimizer, gradients, weights)
    expected = {
        "gradient_norm": 6,
        "clipped_fraction": 0.5,
        "update_ratio": 6 / 15,
        "effective_learning_rate": 0.5,
    }
    assert optimizer.read_metrics() == pytest.approx(expected | {"skipped_steps": 1})
    assert np.isnan(optimizer.read_metrics()["gradient_norm"])


def test_the_effective_rate_and_the_update_ratio_of_a_large_variable():
    initial, gradient = np.random.RandomState(0).normal(size=(2, 512, 256)).astype("float32")
    for optimizer, rate in (
        (space(MAIN).Prodigy(d0=0.25), 0.25),
        (space(MAIN).RectifiedAdam(1.0, total_steps=40), 0.25),
    ):
        weight = support.variable(MAIN, initial)
        optimizer.track_metrics()
        step(optimizer, [gradient], [weight])
        read, ratio = (
            optimizer.read_metrics(),
            np.linalg.norm(values([weight])[0] - initial) / np.linalg.norm(initial),
        )
        assert read["effective_learning_rate"] == rate and read["update_ratio"] == pytest.approx(
            ratio, 0.03
        )


@support.slow_after_the_first(KERAS_HOSTS)
def test_the_callback_logs_changes_nothing_and_is_not_saved(host, tmp_path):
    model, plain = (
        small_model(host, space(host).Lookahead(space(host).LazyAdam(0.05, clipnorm=1e-3)))
        for _ in range(2)
    )
    fit(model)
    logger = library(host).callbacks.CSVLogger(str(tmp_path / "log.csv"))
    history = fit(model, 2, callbacks=[logger, callbacks(host).OptimizerMetrics()]).history
    fit(plain, 3)
    assert_same(
        model.get_weights() + support.state(model.optimizer),
        plain.get_weights() + support.state(plain.optimizer),
    )
    assert history["clipped_fraction"] == [1, 1] and 0 < history["update_ratio"][1] < 0.2
    with open(tmp_path / "log.csv") as file:
        assert float(next(csv.DictReader(file))["effective_learning_rate"]) == pytest.approx(0.05)


@support.slow_after_the_first(KERAS_HOSTS[:2])
@pytest.mark.parametrize("jit_compile", [False, True] if support.ON_TENSORFLOW else ["auto"])
def test_skipped_steps_in_a_row_warn_and_then_stop_a_fit(host, jit_compile):
    model = small_model(
        host,
        space(host).SGD(skip_nonfinite=True, max_consecutive_skips=12),
        jit_compile=jit_compile,
    )
    with (
        pytest.warns(UserWarning, match="10 steps in a row"),
        pytest.raises(Exception, match="max_consecutive_skips: 12"),
    ):
        model.fit(X, Y * np.nan, batch_size=1, verbose=0)


def test_a_good_step_ends_a_run_of_skips():
    optimizer, weight = (
        space(MAIN).SGD(skip_nonfinite=True, max_consecutive_skips=2),
        support.variable(MAIN, [0.0]),
    )
    for gradient in (np.nan, 1.0, np.nan):
        step(optimizer, [[gradient]], [weight])
    with pytest.raises(RuntimeError, match="2 steps in a row"):
        step(optimizer, [[np.nan]], [weight])


def ones(model):
    before = model.get_weights()
    step(
        model.optimizer,
        [np.ones(weight.shape, "float32") for weight in model.trainable_weights],
        model.trainable_weights,
    )
    return [float(np.mean(old - new)) for old, new in zip(before, model.get_weights(), strict=True)]


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_layerwise_decay_and_a_scheduled_multiplier_survive_saving(host, tmp_path):
    def optimizer(model):
        schedules = tfa.schedules.keras3 if host == "keras3" else tfa.schedules.keras2
        multipliers = tfa.layerwise_decay(model, 0.5) | {model.layers[0]: schedules.WarmUp(0.25, 2)}
        return space(host).SGD(1.0, lr_multipliers=multipliers)

    model = small_model(host, optimizer)
    assert_close(ones(model), [0, 0.5, 0.5, 1, 1])
    model.save(path := str(tmp_path / ("m.h5" if host == "legacy" else "m.keras")))
    assert_close(ones(library(host).models.load_model(path)), [0.125, 0.5, 0.5, 1, 1])


def test_a_shadowed_pattern_raises_and_one_for_frozen_layers_does_not():
    model = small_model(MAIN)
    model.layers[0].trainable = False
    model.compile(
        space(MAIN).SGD(lr_multipliers={"embedding": 0.1, "head": 2, "head/bias": 3}), "mse"
    )
    with pytest.raises(ValueError, match="'head/bias' in lr_multipliers has no effect"):
        ones(model)


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_groups_have_a_default_and_a_joint_norm(host):
    def optimizer(model):
        groups = [
            (support.stock(host).SGD(1.0), [model.layers[0], model.layers[3].bias]),
            (space(host).SGD(2.0), "hidden"),
        ]
        return space(host).MultiOptimizer(
            groups, default=space(host).SGD(3.0), global_clipnorm=69**0.5 / 2
        )

    model = small_model(host, optimizer)
    again = small_model(host, space(host).MultiOptimizer.from_config(model.optimizer.get_config()))
    assert_close(ones(model) + ones(again), [0.5, 1, 1, 1.5, 0.5] * 2)


def test_doubtful_arguments_warn_when_they_are_given():
    with warned("cannot be saved", "only its value", "optimizers.Adam(weight_decay"):
        space(MAIN).Adam(lambda step: 0.1)
        space(MAIN).Adam().beta_1 = lambda: 0.5
        tfa.create_optimizer("tfa_optreg>AdamW", 1e-3, weight_decay=0.01, host=MAIN)
        space(MAIN).AdamW(1e-4, tfa.schedules.OneCycle(0.1, 100))


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.filterwarnings("ignore:SGD is past the end")
def test_the_range_test_suggests_a_rate_and_leaves_everything_as_it_was(host):
    keras, x = library(host), np.random.RandomState(0).normal(size=(256, 4)).astype("float32")
    model = keras.Sequential(
        [
            keras.layers.BatchNormalization(scale=False),
            keras.layers.Dense(1, kernel_initializer="zeros"),
        ]
    )
    model.compile(
        space(host).Lookahead(space(host).SGD(keras.optimizers.schedules.CosineDecay(0.01, 9))),
        "mse",
    )
    result = tfa.find_learning_rate(
        model, x, x.sum(1), steps=60, min_rate=1e-4, batch_size=64, verbose=0
    )
    assert (
        0.01 < result.suggestion < 0.15
        and len(result.rates) < 60
        and result.losses[-1] > result.losses[0]
    )
    model.fit(x, x.sum(1), verbose=0)
    before = model.get_weights() + model.optimizer.get_weights()

    def fail(batch, logs):
        if batch == 2:
            raise KeyError

    with pytest.raises(KeyError):
        tfa.find_learning_rate(
            model,
            x,
            x.sum(1),
            callbacks=[keras.callbacks.LambdaCallback(on_batch_end=fail)],
            verbose=0,
        )
    assert_same(model.get_weights() + model.optimizer.get_weights(), before)
    model.fit(x, x.sum(1), verbose=0)
    assert values([model.optimizer.iterations]) == [16]


@pytest.mark.parametrize("limit", [None, 5])
def test_groups_have_the_metrics_of_one_optimizer(limit):
    def metrics(optimizer):
        weights = support.variables(MAIN, [[1.0], [2.0]])
        optimizer.track_metrics()
        for gradients in ([[3.0], [0.1]], [[0.1], [8.0]]):
            step(optimizer, gradients, weights)
        found = optimizer.read_metrics()
        return [found["gradient_norm"], found["clipped_fraction"]]

    ours = space(MAIN)
    groups = ours.MultiOptimizer([(ours.SGD(), "a$")], default=ours.SGD(), global_clipnorm=limit)
    assert_close(metrics(groups), metrics(ours.SGD(global_clipnorm=limit)))
