"""No copy that an optimizer keeps pulls back a weight that something else has changed."""

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, KERAS_HOSTS, NEW_HOSTS, X, Y, assert_close, assert_same, fit, space

MAIN = HOSTS[0]
KEEPERS = {
    "lookahead": lambda ours: ours.Lookahead(ours.SGD(0.05), 3),
    "average": lambda ours: ours.MovingAverage(ours.SGD(0.05)),
    "swa": lambda ours: ours.SWA(ours.SGD(0.05), 1, 2),
    "ema": lambda ours: ours.SGD(0.05, use_ema=True),
    "stock ema": lambda ours: ours.Lookahead(support.stock(MAIN).SGD(0.05, use_ema=True), 3),
    "schedule-free": lambda ours: ours.ScheduleFreeAdamW(0.05),
    "madgrad": lambda ours: ours.MADGRAD(0.05),
    "groups": lambda ours: ours.MultiOptimizer(
        [(ours.ScheduleFreeSGD(0.05), "kernel")], default=ours.Lookahead(ours.SGD(0.05), 3)
    ),
}


def steps(optimizer, weights, size, count=4):
    for index in range(count):
        gradients = [np.full(each.shape, size * (index + 1), "float32") for each in weights]
        support.step(optimizer, gradients, weights)


def assign(model, values):
    for weight, value in zip(model.weights, values, strict=True):
        weight.assign(value)


def moved(model):
    return [value + 1 for value in model.get_weights()]


@pytest.mark.parametrize("kind", KEEPERS)
@pytest.mark.parametrize("change", [assign, lambda model, values: model.set_weights(values)])
def test_between_the_steps_of_a_custom_loop(kind, change):
    model = support.small_model(MAIN, KEEPERS[kind](space(MAIN)))
    steps(model.optimizer, model.trainable_variables, 1.0)
    values = moved(model)
    change(model, values)
    steps(model.optimizer, model.trainable_variables, 0.0, count=6)  # Only a copy can move them.
    assert_close(model.get_weights(), values)
    if kind in ("average", "swa"):
        model.optimizer.assign_average_vars(model.weights)
    model.optimizer.finalize_variable_values(model.trainable_variables)
    assert_close(model.get_weights(), values)


def test_a_weight_that_joins_a_custom_loop_later():
    model = support.small_model(MAIN, KEEPERS["lookahead"](space(MAIN)))
    first, *_, last = model.trainable_variables
    steps(model.optimizer, [first], 1.0, count=3)
    steps(model.optimizer, [first, last], 1.0, count=3)
    (value,) = support.values([last])
    last.assign(value + 1)
    steps(model.optimizer, [first, last], 0.0, count=6)
    assert_close(support.values([last]), [value + 1])


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize("way", ["assign", "load", "one element", "callback", "lbfgs"])
@pytest.mark.grid
def test_between_and_inside_calls_of_fit(host, way, tmp_path):
    keras, ours = support.library(host), space(host)
    model = support.small_model(host, ours.MovingAverage(ours.Lookahead(ours.SGD(0.05), 3)))
    fit(model)
    model.optimizer.learning_rate = 0.0
    values, callbacks = moved(model), []
    if way == "assign":
        assign(model, values)
    elif way == "load":
        other = support.small_model(host)
        other.set_weights(values)
        path = str(tmp_path / ("other.weights.h5" if host == "keras3" else "other.h5"))
        other.save_weights(path)
        model.load_weights(path)
    elif way == "one element":
        table = model.get_weights()[0]
        table[0, 1] = 5  # It is in no fingerprint.
        model.layers[0].set_weights([table])
        values = [table]
    elif way == "callback":

        class Setting(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if batch == 0:
                    self.model.set_weights(values)

        callbacks = [Setting()]
    else:
        tfa.fit_lbfgs(model, X, Y, max_iterations=3, verbose=0)
        values = model.get_weights()
    fit(model, callbacks=callbacks)
    assert_close(model.get_weights()[: len(values)], values)
    with tfa.optimizers.averaged_weights(model):
        assert_close(model.get_weights()[: len(values)], values)


@support.needs_tensorflow
@pytest.mark.parametrize("way", ["lbfgs", "checkpoint"])
def test_a_step_that_is_traced_already(way, tmp_path):
    tf = support.tf
    weight, other = support.variables(MAIN, [[1.0, 2.0], [7.0, 7.0]])
    optimizer = KEEPERS["lookahead"](space(MAIN))
    step = tf.function(lambda size: support.step(optimizer, [size * weight], [weight]))
    step(support.tensor(1.0))
    if way == "lbfgs":
        tfa.minimize(lambda: tf.reduce_sum((weight - other) ** 2), [weight], verbose=0)
    else:
        path = tf.train.Checkpoint(weight=other).save(str(tmp_path / "other"))
        tf.train.Checkpoint(weight=weight).restore(path)
    for _ in range(3):
        step(support.tensor(0.0))
    assert_close(support.values([weight]), [[7, 7]], 1e-3)


@pytest.mark.parametrize("kind", ["average", "swa", "ema", "groups"])
def test_a_program_that_puts_the_weights_back_loses_nothing(kind):
    pair = [support.small_model(MAIN, KEEPERS[kind](space(MAIN))) for _ in range(2)]
    for model in pair:
        steps(model.optimizer, model.trainable_variables, 1.0)
    model, backup = pair[0], pair[0].get_weights()
    if kind in ("average", "swa"):
        model.optimizer.assign_average_vars(model.weights)
    model.set_weights(moved(model))
    model.set_weights(moved(model))
    model.set_weights(backup)
    for model in pair:
        steps(model.optimizer, model.trainable_variables, 1.0)
    assert_same(pair[0].get_weights(), pair[1].get_weights())
    assert_same(support.state(pair[0].optimizer), support.state(pair[1].optimizer))


@pytest.mark.parametrize("change", [assign, lambda model, values: model.set_weights(values)])
def test_an_average_outlasts_a_small_change_after_every_step(change):
    keras = support.library(MAIN)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), layer])
    optimizer = space(MAIN).MovingAverage(space(MAIN).SGD(0.0), 0.5)
    for _ in range(4):
        steps(optimizer, model.weights, 0.0, count=1)
        change(model, [model.get_weights()[0] + 1 / 16])
    lag = model.get_weights()[0] - support.as_numpy(optimizer.get_slot(layer.kernel, "average"))
    assert lag.item() > 1.5 / 16


def test_state_that_is_loaded_before_its_weights_stays_whole():
    trained, model = (support.small_model(MAIN, KEEPERS["swa"](space(MAIN))) for _ in range(2))
    steps(trained.optimizer, trained.trainable_variables, 1.0)
    steps(model.optimizer, model.trainable_variables, -1.0, count=1)
    model.optimizer.set_weights(trained.optimizer.get_weights())
    model.set_weights(trained.get_weights())
    assert_same(support.state(model.optimizer), support.state(trained.optimizer))


def test_swapping_twice_keeps_every_bit_of_a_16_bit_weight_s_average():
    dtype = "float16"
    weight = support.variable(MAIN, np.linspace(0, 1, 64).astype(dtype))
    optimizer = space(MAIN).MovingAverage(space(MAIN).SGD(0.1))
    steps(optimizer, [weight], 1.0)
    before = support.values([weight, optimizer.get_slot(weight, "average")])
    for _ in range(2):
        optimizer.swap_weights()
        assert_close(support.values([weight]), before[1:], 1e-3)
        optimizer.swap_weights()
        assert_same(support.values([weight, optimizer.get_slot(weight, "average")]), before)


@support.slow_after_the_first(NEW_HOSTS)
def test_all_of_fit_sees_a_schedule_free_optimizer_s_evaluation_weights(host, tmp_path):
    keras = support.library(host)
    model, resumed = (support.small_model(host, space(host).ScheduleFreeSGD(0.3)) for _ in range(2))
    seen = []
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights())),
        keras.callbacks.ModelCheckpoint(
            str(tmp_path / "{epoch}.weights.h5"), save_weights_only=True, save_freq=4
        ),
    ]
    history = fit(model, 2, validation_data=(X, Y), callbacks=callbacks).history
    assert history["val_loss"][-1] == model.evaluate(X, Y, 8, verbose=0)
    assert_same(seen[-1], model.get_weights())

    resumed.load_weights(str(tmp_path / "1.weights.h5"))
    assert resumed.evaluate(X, Y, 8, verbose=0) == history["val_loss"][0]
    fit(resumed)
    assert_same(resumed.get_weights(), model.get_weights())

    model.train_on_batch(X, Y)
    trained = model.get_weights()
    with tfa.optimizers.averaged_weights(model):
        expected = support.as_numpy(model(X))
    assert_close([model.predict(X, verbose=0)], [expected])
    assert_same(model.get_weights(), trained)

    model.save_weights(str(tmp_path / "batch.weights.h5"))
    slow = support.small_model(host, space(host).ScheduleFreeSGD(1e-9))
    for each in (resumed, slow):
        each.load_weights(str(tmp_path / "batch.weights.h5"))
    assert_close([support.as_numpy(resumed(X))], [expected])
    for each in (model, resumed, slow):
        each.train_on_batch(X, Y)
    assert_same(resumed.get_weights(), model.get_weights())
    assert_close([support.as_numpy(slow(X))], [expected])
