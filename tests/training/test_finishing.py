"""Finishing a cycle of `gradient_accumulation_steps` early."""

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    NEW_HOSTS,
    X,
    Y,
    assert_close,
    assert_same,
    fit,
    library,
    make,
    small_model,
    space,
    values,
)

MAIN = NEW_HOSTS[0]
START = [np.random.RandomState(0).normal(size=shape).astype("float32") for shape in [(4, 3), (3,)]]
PATHS = ["dense/kernel", "dense/bias"]

TREES = {
    "plain": lambda host, **more: make("Adam", host, use_ema=True, clipnorm=1.0, **more),
    "lazy": lambda host, **more: make("NovoGrad", host, transforms="Centralize", **more),
    "wrapped": lambda host, **more: space(host).Lookahead(make("Adam", host, **more), 2),
    "groups": lambda host, **more: space(host).MultiOptimizer(
        [(make("Lion", host, **more), "bias")], default=make("Adam", host, **more)
    ),
}


def finishing(host):
    return getattr(tfa.callbacks, host).FinishAccumulation()


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("tree", TREES)
def test_it_steps_on_the_mean_and_begins_a_new_cycle(host, tree):
    weights, expected = (support.variables(host, START, PATHS) for _ in range(2))
    optimizer = TREES[tree](host, learning_rate=0.1, gradient_accumulation_steps=4)
    plain = TREES[tree](host, learning_rate=0.1)
    optimizer.finish_accumulation()
    random = np.random.RandomState(1)
    for length in (3, 1, 4, 2):
        stacks = [random.normal(size=(length, *each.shape)).astype("float32") for each in START]
        for gradients in zip(*stacks, strict=True):
            support.step(optimizer, gradients, weights)
        for _ in range(2):
            optimizer.finish_accumulation()
        plain.finish_accumulation()
        support.step(plain, [stack.mean(0) for stack in stacks], expected)
        assert_close(values(weights), values(expected))
    assert support.as_numpy(optimizer.iterations) == 4


@support.needs_tensorflow
def test_a_lazy_cycle_moves_only_its_rows():
    weights = support.variables(MAIN, START[:1], ["embedding/embeddings"])
    optimizer = make("LazyAdam", MAIN, weight_decay=1.0, gradient_accumulation_steps=4)
    for row in (0, 2):
        support.step(optimizer, [(START[0][:1], np.int32([row]))], weights)
    optimizer.finish_accumulation()
    assert (values(weights)[0] != START[0]).any(axis=1).tolist() == [True, False, True, False]


def trains_as_whole_batches(host, model):
    """An epoch has four batches of 8, of which the cycle of 3 leaves one over."""
    history = fit(model, 2, callbacks=[finishing(host)], validation_data=(X, Y)).history
    plain = small_model(host, make("Adam", host, learning_rate=0.1))
    expected = fit(plain, 2, batch_size=24, validation_data=(X, Y)).history
    assert_close(model.get_weights(), plain.get_weights())
    assert_close(history["val_loss"], expected["val_loss"])
    fit(model, callbacks=[finishing(host)]), fit(plain, batch_size=24)
    assert_close(model.get_weights(), plain.get_weights())


def accumulating(host, steps=3):
    return make("Adam", host, learning_rate=0.1, gradient_accumulation_steps=steps)


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("scales", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_callback_finishes_each_epoch_before_its_validation(host, scales):
    optimizer = accumulating(host)
    if scales:
        optimizer = library(host).mixed_precision.LossScaleOptimizer(optimizer)
    trains_as_whole_batches(host, small_model(host, optimizer))


@pytest.mark.slow
@support.needs_tensorflow
@support.slow_after_the_first(NEW_HOSTS)
def test_replicas_finish_together(host, mirrored):
    with mirrored.scope():
        model = small_model(host, space(host).MovingAverage(accumulating(host)))
    trains_as_whole_batches(host, model)


@support.slow_after_the_first(NEW_HOSTS)
def test_a_fit_without_a_step_warns_and_its_cycle_survives_saving(host, tmp_path):
    model = small_model(host, accumulating(host, 5))
    start = model.get_weights()
    with pytest.warns(UserWarning, match="took no step: Adam holds 4 of the 5 batches"):
        fit(model)
    model.save(tmp_path / "model.keras")
    loaded = library(host).models.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.optimizer.finish_accumulation()
    assert_same(loaded.get_weights(), model.get_weights())
    assert (model.get_weights()[-1] != start[-1]).all()
    fit(model, callbacks=[finishing(host)])
    fit(model, 2)


def test_a_fit_that_skips_every_batch_warns():
    model = small_model(MAIN, make("Adam", MAIN, skip_nonfinite=True))
    with pytest.warns(UserWarning, match="took no step: Adam skipped every batch"):
        model.fit(X, Y * np.nan, verbose=0)


@support.needs_keras3
def test_kerass_own_cycle_is_refused():
    own = library("keras3").optimizers.Adam(gradient_accumulation_steps=3)
    with pytest.raises(TypeError, match="Keras's Adam cannot finish a cycle early"):
        fit(small_model("keras3", own), callbacks=[finishing("keras3")])
    with pytest.raises(TypeError, match="Keras's Adam cannot finish a cycle early"):
        space("keras3").Lookahead(own).finish_accumulation()
