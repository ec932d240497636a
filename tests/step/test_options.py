import re

import numpy as np
import pytest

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
    variable,
)

MAIN = HOSTS[0]
every_host = pytest.mark.parametrize("host", HOSTS)


def descend(
    host,
    steps=1,
    gradients=([3.0, -4.0], [12.0]),
    paths=("dense/kernel", "dense/bias"),
    **arguments,
):
    """How far plain SGD moves two variables that start at 1."""
    weights = support.variables(
        host, [np.ones(len(gradient), "float32") for gradient in gradients], paths
    )
    optimizer = space(host).SGDW(**{"weight_decay": 0, **arguments})
    for _ in range(steps):
        step(optimizer, gradients, weights)
    return [1 - value for value in values(weights)]


@every_host
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"clipvalue": 3.5}, [[3, -3.5], [3.5]]),
        ({"clipnorm": 10}, [[3, -4], [10]]),
        ({"global_clipnorm": 6.5}, [[1.5, -2], [6]]),
        ({"clipvalue": 3, "clipnorm": 2**0.5}, [[1, -1], [2**0.5]]),
        ({"lr_multipliers": {"bias": 0.5, "dense": 2}}, [[6, -8], [6]]),
        ({"weight_decay": 0.5, "exclude_from_weight_decay": " dense/bias "}, [[3.5, -3.5], [12]]),
        (
            {"weight_decay": 0.5, "exclude_from_weight_decay": [re.compile("BIAS", re.I)]},
            [[3.5, -3.5], [12]],
        ),
    ],
)
def test_one_step(host, arguments, expected):
    assert_close(descend(host, lr=1, **arguments), expected)


@every_host
@pytest.mark.filterwarnings("ignore:learning_rate (has no get_config|is a callable)")
def test_rates_of_every_form(host):
    schedule = library(host).optimizers.schedules.InverseTimeDecay(1.0, 1, 1.0)
    for arguments in (
        {"lr": 1, "decay": 1},
        {"lr": schedule},
        {"lr": lambda step: 1 / (1 + step)},
        {"lr": lambda: 0.75},
        {"lr": np.float64(0.75)},
        {"lr": np.array(0.75)},
        {"lr": variable(host, 0.75)},
    ):
        assert_close(descend(host, 2, **arguments)[1:], [[18]])


@support.needs_tensorflow
@pytest.mark.filterwarnings("ignore:learning_rate has no get_config")
def test_schedules_may_want_a_float_or_an_integer_step():
    tf = support.tf
    for schedule in (
        lambda step: tf.math.rsqrt(1 + 3 * step),
        lambda step: tf.gather([1.0, 0.5], step),
    ):
        assert_close(descend(MAIN, 2, lr=schedule)[1:], [[18]])


@every_host
@pytest.mark.filterwarnings("ignore:(momentum|weight_decay) has no get_config")
def test_decay_and_momentum_take_schedules(host):
    moved = descend(
        host, 2, lr=1, momentum=lambda step: 0.5 * step, weight_decay=lambda step: 0.25 * (1 - step)
    )
    assert_close(moved[1:], [[0.25 + 12 + 18]])


@every_host
def test_constraints_follow_the_step(host):
    weight = variable(host, [1.0, 1.0])
    weight._constraint = lambda value: support.tfa.ops.maximum(value, 0.0)
    step(space(host).SGDW(0, 1), [[3.0, -1.0]], [weight])
    assert_same(values([weight]), [[0, 2]])


@every_host
def test_patterns_that_match_nothing_or_are_invalid(host):
    with pytest.warns(
        UserWarning, match="'bais' in exclude_from_weight_decay matches no variable.*dense/kernel"
    ):
        descend(host, exclude_from_weight_decay="bais")
    with pytest.raises(ValueError, match="'head' in lr_multipliers"):
        descend(host, lr_multipliers={"head": 2})
    for arguments in ({"exclude_from_weight_decay": "*bias"}, {"lr_multipliers": {"(": 1}}):
        with pytest.raises(ValueError, match="invalid regular expression"):
            descend(host, **arguments)


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.slow
def test_the_exclusion_method_survives_a_reload(host, tmp_path):
    model = small_model(host, make("Adam", host, learning_rate=0.1, weight_decay=0.5))
    model.optimizer.exclude_from_weight_decay(
        var_list=model.layers[-1].weights, var_names=["hidden/bias"]
    )
    same = small_model(
        host,
        make(
            "Adam",
            host,
            learning_rate=0.1,
            weight_decay=0.5,
            exclude_from_weight_decay=["head", "hidden/bias"],
        ),
    )
    fit(model)
    model.save(tmp_path / "m.keras")
    loaded = library(host).models.load_model(tmp_path / "m.keras")
    fit(loaded)
    fit(same, 2)
    assert_same(loaded.get_weights(), same.get_weights())
    with pytest.raises(ValueError, match="before the first step"):
        model.optimizer.exclude_from_weight_decay(var_names="kernel")


@every_host
def test_bad_variables_and_gradients_are_refused(host):
    optimizer, weight = make("Adam", host), variable(host, [1.0, 2.0])
    if support.ON_TENSORFLOW:
        for dtype in ("int32", "complex64"):
            with pytest.raises(TypeError, match=f"floating-point.*{dtype}"):
                step(optimizer, [np.ones(2, dtype)], [support.tf.Variable(np.ones(2, dtype))])
    with pytest.raises(ValueError, match="has shape"):
        step(optimizer, [[1.0]], [weight])
    with pytest.raises(ValueError, match="No gradients provided"):
        step(optimizer, [None], [weight])
    with pytest.raises(ValueError, match="listed twice"):
        step(optimizer, [[1.0, 1.0]] * 2, [weight] * 2)
    assert_same(values([weight, optimizer.iterations]), [[1, 2], 0])


@support.needs_tensorflow
@every_host
def test_precisions_mix_in_one_step(host):
    dtypes = ["float16", "bfloat16", "float32", "float64"]
    weights = support.variables(host, [np.zeros(4, dtype) for dtype in dtypes])
    step(
        space(host).SGDW(0, 1, global_clipnorm=4),
        [np.full(4, 512, dtype) for dtype in dtypes],
        weights,
    )
    assert [(value.dtype.name, value[0]) for value in values(weights)] == [
        (dtype, -1) for dtype in dtypes
    ]


@support.needs_tensorflow
def test_float64_keeps_its_digits_and_float16_its_decay():
    wide, narrow = support.variables(MAIN, [np.ones(1, "float64"), np.ones(1, "float16")])
    step(space(MAIN).SGDW(0, 1), [np.full(1, 1e-12)], [wide])
    assert values([wide])[0] == 1 - 1e-12
    optimizer = make("Adam", MAIN, beta_2=0.9999)
    step(optimizer, [np.ones(1, "float16")], [narrow])
    assert values([optimizer.get_slot(narrow, "v")])[0] == pytest.approx(1e-4, rel=1e-3)


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize(
    "policy", ["mixed_float16", pytest.param("mixed_bfloat16", marks=support.SLOW_ONCE)]
)
@pytest.mark.parametrize("name", ["Novograd", "Lookahead"])
@pytest.mark.slow
def test_mixed_precision_follows_float32(host, policy, name):
    keras = library(host)

    def optimizer():
        inner = make("NovoGrad", host, learning_rate=0.02)
        return inner if name == "Novograd" else space(host).Lookahead(inner, 3, 0.8)

    results = []
    for chosen in (policy, "float32"):
        keras.mixed_precision.set_global_policy(chosen)
        try:
            model = small_model(host, optimizer())
        finally:
            # In Keras 2, any policy but None would overrule a later test's `set_floatx`.
            keras.mixed_precision.set_global_policy("float32" if host == "keras3" else None)
        assert ("LossScale" in type(model.optimizer).__name__) == (chosen == "mixed_float16")
        if host == "keras3" and chosen == "mixed_float16":
            model.optimizer.initial_scale = 256.0
        elif chosen == "mixed_float16":
            model.compile(
                keras.mixed_precision.LossScaleOptimizer(optimizer(), initial_scale=256), "mse"
            )
        fit(
            model,
            2,
            callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)],
        )
        assert values([model.optimizer.learning_rate])[0] == pytest.approx(0.005)
        results.append(model.get_weights())
    assert_close(*results, 5e-3)
    assert np.abs(results[0][-1] - small_model(host).get_weights()[-1]).max() > 0.02


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.slow
def test_a_frozen_layer_can_join_later(host, tmp_path):
    model = small_model(host)
    before, model.layers[0].trainable = model.get_weights()[0], False
    model.compile(make("NovoGrad", host), "mse")
    fit(model)
    assert_same(model.get_weights()[:1], [before])
    model.layers[0].trainable = True
    model.compile(model.optimizer, "mse")
    if support.keras.backend.backend() == "jax":
        model.optimizer.build(model.trainable_variables)
    fit(model)
    assert (model.get_weights()[0] != before).any()
    path = str(tmp_path / ("m.h5" if host == "legacy" else "m.keras"))
    model.save(path)
    loaded = library(host).models.load_model(path)
    fit(loaded), fit(model)
    assert_same(loaded.get_weights(), model.get_weights())


@support.slow_after_the_first(NEW_HOSTS)
def test_ema_is_what_fit_leaves(host):
    models = [
        small_model(host, source.Adam(0.05, use_ema=True, ema_momentum=0.7))
        for source in (space(host), support.stock(host))
    ]
    for model in models:
        model.layers[0].trainable = False  # Keras 3's own Adam is wrong on repeated rows.
        model.compile(model.optimizer, "mse")
        swap = [library(host).callbacks.SwapEMAWeights()] if host == "keras3" else []
        model.losses_seen = fit(
            model, 2, validation_data=(support.X, support.Y), callbacks=swap
        ).history["val_loss"]
    assert_close(*([*model.get_weights(), np.array(model.losses_seen)] for model in models), 1e-4)
