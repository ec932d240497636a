"""What callbacks, overrides and further calls of `fit` do with a schedule."""

import numpy as np
import pytest

from tests import support
from tests.support import HOSTS, KERAS_HOSTS, NEW_HOSTS, as_numpy, library, space

MAIN = HOSTS[0]


def sloped(host, optimizer):
    """Its one weight has a gradient of 1, so plain SGD lowers it by the sum of the rates."""
    keras = library(host)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(optimizer, lambda _, predicted: predicted)
    return model


def fit(model, epochs=1, **more):
    """Two steps in each epoch. Gives the sum of their rates."""
    before = model.get_weights()[0].item()
    model.fit(np.ones((2, 1)), np.ones((2, 1)), 1, epochs, verbose=0, **more)
    return before - model.get_weights()[0].item()


def falling(host, steps):
    return library(host).optimizers.schedules.PolynomialDecay(1.0, steps, 0.0)


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_callback_scales_a_schedule_and_a_resume_keeps_that(host, is_grouped):
    def made():
        inner = space(host).SGD(space(host).WarmupStableDecay(1.0, 2, 2, 8))
        return space(host).MultiOptimizer([(inner, "kernel")]) if is_grouped else inner

    model = sloped(host, made())
    halving = library(host).callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    # The first halving is of a rate of 0, and so is none.
    assert fit(model, 3, callbacks=[halving]) == pytest.approx(0.5 + 2 / 2 + (1 + 7 / 8) / 4)
    resumed = sloped(host, made())
    resumed.set_weights(model.get_weights())
    resumed.optimizer.set_weights(model.optimizer.get_weights())
    assert fit(resumed) == pytest.approx((6 / 8 + 5 / 8) / 4)


@pytest.mark.parametrize(("initial", "wanted"), [(0.0, 0.5), (0.001, 0.5), (0.01, 0.001)])
def test_a_callback_that_would_blow_up_a_warm_up_raises_before_any_step(initial, wanted):
    schedule = space(MAIN).WarmupStableDecay(1.0, 2, 2, 8, initial=initial)
    model = sloped(MAIN, space(MAIN).SGD(schedule))
    fixed = library(MAIN).callbacks.LearningRateScheduler(lambda epoch: wanted)
    with pytest.raises(ValueError, match="schedule would later rise above that"):
        fit(model, callbacks=[fixed])
    assert model.get_weights()[0].item() == 0
    model.optimizer.learning_rate = 0.25  # Outside `fit`, a number takes the schedule's place.
    assert fit(model) == 0.5


@support.slow_after_the_first(KERAS_HOSTS)
def test_a_fit_after_the_end_of_a_schedule_like_the_recipe_s_begins_it_again(host):
    schedule = space(host).WarmupStableDecay(1.0, 0, 0, 4, final=2.0**-30)
    model = sloped(host, space(host).Lookahead(space(host).SGD(schedule), 1, 1.0))
    assert [fit(model), fit(model)] == [1.75, 0.75]
    with pytest.warns(UserWarning, match="begins it again"):
        assert fit(model, 3, initial_epoch=2) == 0.75  # A shorter fit takes its last part.
    assert fit(model, 2) == 2.5
    assert as_numpy(model.optimizer.iterations) == 10


def test_a_callback_s_scale_ends_with_its_schedule():
    schedule = space(MAIN).WarmupStableDecay(1.0, 0, 0, 2, final=2.0**-10)
    model = sloped(MAIN, space(MAIN).SGD(schedule))
    holding = library(MAIN).callbacks.LearningRateScheduler(lambda epoch: [1.0, 0.5][epoch])
    with pytest.warns(UserWarning, match="past the end"):
        fit(model, 2, callbacks=[holding])
    with pytest.warns(UserWarning, match="begins it again"):
        assert fit(model) == pytest.approx(1.5, abs=1e-3)


@pytest.mark.parametrize("kind", ["ours", "stock", "the rule's own"])
def test_any_other_ended_schedule_is_refused_unless_a_load_has_brought_its_end(kind):
    def made():
        if kind == "the rule's own":
            return space(MAIN).RectifiedAdam(2.0, total_steps=2, warmup_proportion=0.5)
        classes = support.stock(MAIN) if kind == "stock" else space(MAIN)
        return space(MAIN).MovingAverage(classes.SGD(falling(MAIN, 2)))

    model, loaded = sloped(MAIN, made()), sloped(MAIN, made())
    first = fit(model)
    with pytest.raises(ValueError, match="would learn nothing"):
        fit(model)
    if kind != "stock":
        loaded.set_weights(model.get_weights())
        loaded.optimizer.set_weights(model.optimizer.get_weights())
        with pytest.warns(UserWarning, match="begins it again"):
            assert fit(loaded) == pytest.approx(first)
        model.optimizer.set_weights(model.optimizer.get_weights())
        with pytest.warns(UserWarning, match="begins it again"):
            assert fit(model) == pytest.approx(first)


def test_a_schedule_that_ends_on_a_useful_rate_stays_there():
    schedule = library(MAIN).optimizers.schedules.PiecewiseConstantDecay([1], [1.0, 2.0**-10])
    model = sloped(MAIN, space(MAIN).SGD(schedule))
    assert [fit(model), fit(model)] == [2, 2.0**-9]


def test_a_run_that_its_backup_restores_goes_on_past_the_end_with_a_warning(tmp_path):
    def interrupt(epoch, _):
        if epoch == 1:
            raise KeyError

    callbacks = library(MAIN).callbacks
    first, second = (sloped(MAIN, space(MAIN).SGD(falling(MAIN, 2))) for _ in range(2))
    interrupting = callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyError):
        fit(first, 2, callbacks=[callbacks.BackupAndRestore(str(tmp_path)), interrupting])
    with pytest.warns(UserWarning, match="past the end of its schedule"):
        assert fit(second, 2, callbacks=[callbacks.BackupAndRestore(str(tmp_path))]) == 1.5


@pytest.mark.parametrize("host", HOSTS)
def test_a_custom_loop_is_told_of_an_ended_schedule(host):
    optimizer, weight = space(host).SGD(falling(host, 2)), support.variable(host, [0.0])
    with pytest.warns(UserWarning, match="past the end of its schedule"):
        for _ in range(33):
            support.step(optimizer, [[1.0]], [weight])


@support.needs_tensorflow
def test_so_is_a_traced_loop_that_has_loaded_a_finished_run():
    finished, optimizer = (space(MAIN).SGD(falling(MAIN, 1)) for _ in range(2))
    weight = support.variable(MAIN, [0.0])
    support.step(finished, [[1.0]], [weight])
    optimizer.set_weights(finished.get_weights())
    with pytest.warns(UserWarning, match="past the end of its schedule"):
        support.tf.function(lambda: support.step(optimizer, [[1.0]], [weight]))()


@pytest.mark.parametrize("host", HOSTS)
def test_an_overridden_rate_follows_the_schedule_from_its_peak(host):
    keras_host = MAIN if host == "v1" else host
    schedule = space(keras_host).WarmupStableDecay(0.5, 777, 0, 1000, initial=0.125)
    overrides = {"b$": {"learning_rate": 2.0}, "c$": {"learning_rate": falling(keras_host, 4)}}
    first = space(host).SGD(schedule, overrides=overrides)
    weights = support.variables(host, [[0.0]] * 3)
    support.step(first, [[1.0]] * 3, weights)
    support.assert_close(support.values(weights), [[-0.125], [-0.5], [-1.0]])
    assert first.overrides[0][1] == {"learning_rate": 2.0}

    second = type(first).from_config(first.get_config())
    support.step(second, [[1.0]] * 3, weights)
    support.assert_close(support.values(weights), [[-0.25], [-1.0], [-2.0]])
