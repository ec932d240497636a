"""The callback Rescue."""

import itertools

import numpy as np
import pytest

from tests import support
from tests.support import HOSTS, KERAS_HOSTS, NEW_HOSTS, assert_same, library, space, stock
from tests.training.troubles import (
    BATCHES,
    X,
    Y,
    batch_norm,
    callbacks,
    dense,
    fit,
    loss_of,
    net,
    with_rows,
)

MAIN = HOSTS[0]
GOOD_LOSS = 0.25  # The targets' variance is 0.6, and their noise 0.09.
pytestmark = pytest.mark.filterwarnings("ignore:The .* Rescue went back")


def new_rescue(host=MAIN, **arguments):
    return callbacks(host).Rescue(**arguments)


def dropout(layers):
    return layers.Dropout(0.2)


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize("is_ours", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sound_run_is_unchanged(host, is_ours):
    def run(*watching):
        optimizer = (space(host) if is_ours else stock(host)).Adam(0.01)
        model = net(host, optimizer, dense("first"), batch_norm, dropout, is_built=is_ours)
        history = fit(model, *watching, shuffle=True)
        return [*model.get_weights(), *support.state(optimizer), history["loss"]]

    assert_same(run(new_rescue(host)), run())


def schedule(host, rate):
    return library(host).optimizers.schedules.CosineDecay(rate, 4 * BATCHES)


TOO_HIGH = {
    "Keras's SGD": lambda host: stock(host).SGD(100.0, momentum=0.9),
    "Keras's Adam": lambda host: stock(host).Adam(10.0),
    "Keras's with a schedule": lambda host: stock(host).SGD(schedule(host, 100.0)),
    "ours with a schedule": lambda host: space(host).SGD(schedule(host, 100.0)),
    "wrapped": lambda host: space(host).Lookahead(stock(host).SGD(100.0)),
    "schedule-free": lambda host: space(host).ScheduleFreeSGD(1000.0),
    "skipping": lambda host: space(host).SGD(10.0, skip_nonfinite=True),
    "groups": lambda host: space(host).MultiOptimizer(
        [(space(host).SGD(50.0), "@head")], default=space(host).SGD(100.0)
    ),
}


@pytest.mark.slow
@pytest.mark.grid
@pytest.mark.filterwarnings("ignore:10 steps in a row")
@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.parametrize("name", TOO_HIGH)
def test_a_rate_that_is_far_too_high_is_lowered_enough(host, name):
    model = net(host, TOO_HIGH[name](host), dense("first"), dense("second"))
    history = fit(model, new_rescue(host), epochs=4)
    assert loss_of(model) < GOOD_LOSS
    assert history["loss"][-1] < 2 * GOOD_LOSS


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize("is_built", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_run_goes_on_exactly_as_one_that_began_at_the_lower_rate(host, is_built):
    """Adagrad's state does not begin at 0, and on TensorFlow only the first step makes it."""

    def new_model(rate):
        return net(host, stock(host).Adagrad(rate), dense("first"), batch_norm, is_built=is_built)

    model, rescue = new_model(0.125), new_rescue(host)
    with pytest.warns(UserWarning, match="nan at batch 6 of epoch 1. Rescue went back 10 batches"):
        fit(model, rescue, y=with_rows(Y, np.nan, 5 * 16), epochs=1)
    expected = new_model(0.0625)
    fit(expected, x=X[160:], y=Y[160:], epochs=1)
    assert_same(model.get_weights(), expected.get_weights())
    assert rescue.rescues == [(0, 5, 10, 0.5)]


@pytest.mark.parametrize("tries", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_after_its_tries_it_raises_and_leaves_sound_weights(tries):
    model = net(MAIN, stock(MAIN).Adam(0.01), dense("first"), batch_norm)
    untrained, rescue = loss_of(model), new_rescue(tries=tries)
    with pytest.raises(RuntimeError, match=f"batch 39 of epoch {tries + 1}.* its {tries} tries"):
        fit(model, rescue, y=with_rows(Y, np.inf, 38 * 16), epochs=5)
    assert loss_of(model) < untrained / 2
    assert all(np.isfinite(value).all() for value in support.state(model.optimizer))


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_a_scheduler_cannot_bring_the_failed_rate_back(steps_per_execution, tmp_path):
    keras = library(MAIN)
    model = net(MAIN, stock(MAIN).SGD(), steps_per_execution=steps_per_execution)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, _: 10.0 if epoch else 0.05)
    checkpoint = keras.callbacks.ModelCheckpoint(str(tmp_path / "m.keras"))
    rescue = new_rescue()
    fit(model, checkpoint, rescue, scheduler, epochs=6)
    assert {each.epoch for each in rescue.rescues} <= {1, 2, 3}
    assert loss_of(keras.models.load_model(tmp_path / "m.keras")) < GOOD_LOSS


@pytest.mark.slow
@pytest.mark.once
def test_callbacks_that_are_listed_earlier_see_no_spoiled_weights():
    """In a process that has made none of our optimizers, and with the callback made in the call."""
    program = """
        import keras, numpy as np, tfa_optreg as tfa
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        check = lambda *_: print("finite:", np.isfinite(model.get_weights()[0]).all())
        first = keras.callbacks.LambdaCallback(on_epoch_end=check)
        x = np.array([[1.0], [np.nan]])
        model.fit(x, x, 1, shuffle=False, verbose=0, callbacks=[first, tfa.callbacks.Rescue()])
    """
    assert "finite: True" in support.run_python(program).stdout


@pytest.mark.slow
def test_a_lowered_schedule_of_keras_is_saved(tmp_path):
    model, rescue = net(MAIN, stock(MAIN).SGD(schedule(MAIN, 100.0))), new_rescue()
    fit(model, rescue)
    model.save(tmp_path / "m.keras")
    loaded = library(MAIN).models.load_model(tmp_path / "m.keras")
    step = int(support.as_numpy(model.optimizer.iterations))
    factor = np.prod([each.rate_factor for each in rescue.rescues])
    expected = factor * float(support.as_numpy(schedule(MAIN, 100.0)(step)))
    config = loaded.optimizer.get_config()["learning_rate"]
    saved = library(MAIN).optimizers.schedules.deserialize(config)
    assert float(support.as_numpy(saved(step))) == pytest.approx(expected, rel=1e-5)
    assert factor < 0.02


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Auto skipped|10 steps in a row")
def test_batches_that_the_optimizer_skips_need_no_rescue():
    model, rescue = net(MAIN, "auto", dense("first"), batch_norm), new_rescue()
    x = with_rows(X, np.nan, 0, 100, 116, *range(400, 600))
    fit(model, rescue, x=x, y=with_rows(Y, 1e6, 300, 639))
    assert not rescue.rescues


def one_step_at(rate, batch, usual=0.003):
    """It is a batch of the run, and not of an epoch."""
    positions = itertools.count()

    def set_rate(_, logs=None):
        callback.model.optimizer.learning_rate = rate if next(positions) == batch else usual

    callback = library(MAIN).callbacks.LambdaCallback(on_train_batch_begin=set_rate)
    return callback


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "skips", "scale"),
    [
        pytest.param(39, False, 1, id="just before a copy"),
        pytest.param(74, True, 1, id="near the end, with skipping"),
        pytest.param(50, False, 1e-8, id="of a tiny loss"),
    ],
)
def test_one_wild_step_is_undone(batch, skips, scale):
    optimizer = space(MAIN).Adam(skip_nonfinite=skips, epsilon=1e-15)
    model, rescue = net(MAIN, optimizer, loss_weights=[scale]), new_rescue()
    fit(model, one_step_at(5.0, batch), rescue)
    assert len(rescue.rescues) == 1
    assert loss_of(model) < 0.5  # A rescue this early leaves a low rate for the rest.


@pytest.mark.slow
def test_a_loss_that_loses_all_it_had_gained_has_exploded():
    """Its worst is 2 to 10 times the first."""
    model, rescue = net(MAIN, stock(MAIN).Adam(), dense("first", "tanh")), new_rescue()
    y = 3 + X[:, :1] / 10

    def spoil(epoch, logs=None):
        if epoch == 5:
            *others, bias = model.get_weights()
            model.set_weights([*others, bias + 6])

    spoiler = library(MAIN).callbacks.LambdaCallback(on_epoch_begin=spoil)
    history = fit(model, one_step_at(0, None, usual=0.02), spoiler, rescue, y=y, epochs=6)
    assert len(rescue.rescues) == 1
    assert history["loss"][-1] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [16, 640])
def test_keras_stoppers_do_not_end_a_rescued_run(batch_size):
    stock_callbacks = library(MAIN).callbacks
    stoppers = [stock_callbacks.TerminateOnNaN(), stock_callbacks.EarlyStopping("loss", patience=3)]
    model = net(MAIN, stock(MAIN).SGD(3.0 if batch_size > 16 else 100.0))
    arguments = {"verbose": 0, "callbacks": [*stoppers, new_rescue()]}
    history = model.fit(X, Y, batch_size, epochs=20, **arguments).history
    assert min(history["loss"]) < GOOD_LOSS


@pytest.mark.slow
def test_a_classifier_whose_loss_keras_clips():
    keras = library(MAIN)
    labels = np.c_[X, -X].argmax(1)
    body = [dense(name)(keras.layers) for name in "ab"]
    clipped = [keras.layers.Dense(12, "softmax"), keras.layers.Lambda(lambda p: p + 0)]
    model = keras.Sequential([keras.Input((6,)), *body, *clipped])
    model.compile(stock(MAIN).Adam(10.0), "sparse_categorical_crossentropy")
    assert fit(model, new_rescue(), y=labels, epochs=6)["loss"][-1] < 1.5


@pytest.mark.slow
def test_a_schedule_that_jumps_too_high_is_brought_down_at_once():
    jumping = library(MAIN).optimizers.schedules.PiecewiseConstantDecay([100], [0.01, 3.0])
    model, rescue = net(MAIN, stock(MAIN).Adam(jumping)), new_rescue()
    fit(model, rescue, epochs=5)
    assert [each.rate_factor for each in rescue.rescues] == [pytest.approx(0.01 / 3)]
    assert loss_of(model) < GOOD_LOSS


@pytest.mark.slow
def test_a_high_loss_that_the_data_causes_needs_no_rescue():
    model, rescue = net(MAIN, stock(MAIN).Adam()), new_rescue()
    fit(model, rescue, y=Y * np.where(np.arange(640) < 320, 1, 100)[:, None])
    assert not rescue.rescues


@pytest.mark.slow
def test_a_last_step_that_spoils_the_weights_is_undone():
    def root(layers):
        return layers.Lambda(lambda x: (x * x) ** 0.5)

    model = net(MAIN, stock(MAIN).SGD(), dense("first", None, use_bias=False), root)
    fit(model, new_rescue(), x=with_rows(X, 0.0, 639), epochs=1)
    assert np.isfinite(loss_of(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_data_of_unknown_length():
    model = net(MAIN, stock(MAIN).SGD(100.0))
    batches = ((X[rows], Y[rows]) for rows in np.split(np.arange(2560) % 640, 160))
    model.fit(batches, shuffle=False, verbose=0, callbacks=[new_rescue()])
    assert loss_of(model) < GOOD_LOSS


@pytest.mark.slow
@support.needs_tensorflow
@support.slow_after_the_first(NEW_HOSTS)
def test_on_replicas(host, mirrored):
    with mirrored.scope():
        model = net(host, space(host).SGD(100.0), dense("first"), batch_norm, is_built=False)
    fit(model, new_rescue(host), epochs=4)
    assert loss_of(model) < GOOD_LOSS


def test_bad_input():
    with pytest.raises(ValueError, match="tries"):
        new_rescue(tries=-1)
    model = net(MAIN, "sgd")
    model.set_weights([weight * np.nan for weight in model.get_weights()])
    with pytest.raises(RuntimeError, match="no sound weights"):
        fit(model, new_rescue())


@pytest.mark.slow
@support.needs_tensorflow
@support.needs_keras3
def test_a_model_that_a_bad_first_batch_builds_has_no_sound_weights():
    """Keras 2 looks at a generator's first batch, and builds the model before any step."""
    model = net(MAIN, "sgd", dense("first", None), is_built=False)
    batches = ((X[:16] * np.nan, Y[:16]) for _ in range(9))
    with pytest.raises(RuntimeError, match="no sound weights"):
        model.fit(batches, shuffle=False, verbose=0, callbacks=[new_rescue()])
