"""`skip_spikes`, and what "auto" does with bad batches."""

import numpy as np
import pytest

from tests import support
from tests.support import HOSTS, NEW_HOSTS, assert_close, assert_same, library, space
from tests.training.troubles import X, Y, batch_norm, dense, fit, loss_of, net, with_rows
from tfa_optreg.training.outliers import wild_rows

MAIN = HOSTS[0]
NOISE = np.random.RandomState(0).normal(size=(60, 8)).astype("float32")


def skipped(optimizer):
    return int(support.as_numpy(optimizer.skipped_steps))


def after(host, gradients, name="Adam", **arguments):
    weight = support.variable(host, np.ones(8, "float32"))
    optimizer = support.make(name, host, **arguments)
    for gradient in gradients:
        support.step(optimizer, [gradient], [weight])
    return optimizer, support.values([weight])


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("scale", [1e-8, 1e6])
def test_a_spike_is_as_if_its_batch_were_not_there(host, scale):
    gradients = scale * NOISE[:16]
    gradients[[1, 9, 10]] *= 50
    gradients[12, 3] = np.nan
    optimizer, weights = after(host, gradients, "SGD", momentum=0.9, skip_spikes=True)
    _, expected = after(host, np.delete(gradients, [1, 9, 10, 12], 0), "SGD", momentum=0.9)
    assert_same(weights, expected)
    assert skipped(optimizer) == 4


@pytest.mark.parametrize(
    ("factors", "skips"),
    [
        pytest.param([1] * 25 + [1e4] * 35, 5, id="a lasting rise"),
        pytest.param([1] * 25 + [1e-4] * 25 + [0.5] * 10, 0, id="a fall and back"),
        pytest.param(1.3 ** np.arange(60), 0, id="a steady rise"),
        pytest.param([1] * 25 + [0] * 25 + [3] * 10, 0, id="zeros"),
        pytest.param([1e6] + [1] * 30 + [1e4] + [1] * 28, 1, id="a wild first batch"),
        pytest.param([1] * 20 + [1e4] * 10 + [1e6] + [1e4] * 29, 6, id="a spike after a rise"),
    ],
)
def test_what_counts_as_a_spike(factors, skips):
    gradients = NOISE * np.array(factors, "float32")[:, None]
    optimizer, _ = after(MAIN, gradients, "SGD", skip_spikes=True)
    assert skipped(optimizer) == skips


def test_the_history_is_saved():
    gradients = with_rows(NOISE[:12], 1e3, 3, 8)
    _, expected = after(MAIN, gradients, skip_spikes=True)
    first, (halfway,) = after(MAIN, gradients[:8], skip_spikes=True)
    weight = support.variable(MAIN, halfway)
    second = type(first).from_config(first.get_config())
    second.set_weights(first.get_weights())
    for gradient in gradients[8:]:
        support.step(second, [gradient], [weight])
    assert_same(support.values([weight]), expected)
    assert skipped(second) == 2


@pytest.mark.filterwarnings("ignore:10 steps in a row")
def test_a_loop_in_which_most_batches_are_bad_raises():
    gradients = NOISE.copy()
    gradients[np.arange(60) % 4 > 0] = np.nan
    with pytest.raises(Exception, match="Most batches were skipped"):
        after(MAIN, gradients, skip_spikes=True)


WAYS = [
    {},
    pytest.param({"steps_per_execution": 4}, marks=pytest.mark.slow),
    pytest.param({"jit_compile": support.ON_TENSORFLOW}, marks=support.SLOW_ONCE),
]


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize("arguments", WAYS)
def test_fit_says_what_it_skipped_and_logs_the_other_batches(host, arguments):
    def new_model():
        optimizer = space(host).SGD(0.05, skip_spikes=True)
        return net(host, optimizer, dense("first"), batch_norm, metrics=["mae"], **arguments)

    x, y = with_rows(X, np.nan, 100), with_rows(Y, 1e5, 300)
    model, expected = new_model(), new_model()
    with pytest.warns(UserWarning, match="4 of this fit's 80 .* first was batch 7 of epoch 1"):
        history = fit(model, x=x, y=y)
    kept = ~np.isin(np.arange(640) // 16, [6, 18])
    expected_history = fit(expected, x=X[kept], y=Y[kept])
    assert_close(model.get_weights(), expected.get_weights())
    assert_close(list(history.values()), list(expected_history.values()))

    with pytest.warns(UserWarning, match="1 of this fit's 40 .* first was batch 19 of epoch 3"):
        fit(model, y=y, epochs=3, initial_epoch=2)
    lines = []
    model.optimizer.summary(lines.append)
    assert "skipped: 5, of which the first was batch 7 of the run" in lines[0]


@pytest.mark.slow
@support.slow_after_the_first(NEW_HOSTS)
def test_auto_ends_near_the_clean_run(host):
    clean, model = (net(host, "auto", dense("first"), batch_norm, dense("second")) for _ in "ab")
    fit(clean, epochs=8)
    with pytest.warns(UserWarning, match="Auto skipped 40 of this fit's 320 batches"):
        fit(model, x=with_rows(X, np.nan, 5, 200), y=with_rows(Y, -9999, 90, 400, 600), epochs=8)
    assert loss_of(model) < 1.1 * loss_of(clean)
    model.optimizer.track_metrics()
    model.make_train_function(force=True)
    model.train_on_batch(X[:16], Y[:16])
    rate_after_the_end = model.optimizer.read_metrics()["effective_learning_rate"]
    assert rate_after_the_end < 1e-4  # The skipped batches have counted towards its fall.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:10 steps in a row")
@pytest.mark.parametrize(("rows", "epochs_before"), [(64, 0), (640, 0), (640, 3)])
def test_a_fit_in_which_most_batches_are_bad_raises(rows, epochs_before):
    model = net(MAIN, "auto")
    fit(model, epochs=epochs_before)
    y = np.where(np.arange(640)[:, None] % 64 < 48, np.nan, Y)
    with pytest.raises(Exception, match=r"[Mm]ost (batches|of them)"):
        fit(model, x=X[:rows], y=y[:rows], epochs=2 if rows > 64 else 1)
    assert np.isfinite(loss_of(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:10 steps in a row")
def test_bad_batches_that_all_come_first_are_not_most():
    with pytest.warns(
        UserWarning, match="skipped 30 of this fit's 80 batches. The first was batch 1 "
    ):
        fit(net(MAIN, "auto"), x=np.r_[X[:480] * np.nan, X, X[:160]], y=np.r_[Y, Y], epochs=1)


def test_wild_targets_in_most_batches_raise_before_any_step():
    model, y = net(MAIN, "auto"), with_rows(Y, 9999, *range(7, 640, 16))
    with pytest.raises(RuntimeError, match="40 of the 640 targets are wild, first that in row 7 "):
        fit(model, y=y)
    assert support.as_numpy(model.optimizer.iterations) == 0
    fit(model, y=y, sample_weight=(y[:, 0] < 9999) * 1.0, epochs=1)


def test_a_long_tail_and_a_dark_pixel_have_no_wild_rows():
    table = np.random.RandomState(0).lognormal(sigma=4, size=(1000, 2))
    pixels = np.c_[X, with_rows(Y / 10_000, 1.0, 5)]
    assert not wild_rows(table).any()
    assert not wild_rows(pixels).any()
    assert list(np.flatnonzero(wild_rows([table, with_rows(np.arange(1000), 1e7, 5)]))) == [5]


@pytest.mark.slow
def test_auto_learns_a_rare_class_with_a_large_weight():
    x = np.random.RandomState(1).normal(size=(6400, 6)).astype("float32")
    y = (x[:, 0] > 2.7).astype("float32")
    loss = library(MAIN).losses.BinaryCrossentropy(from_logits=True)
    model = net(MAIN, "auto", loss=loss)
    fit(model, x=x, y=y, class_weight={0: 1.0, 1: 1 / y.mean()})
    assert skipped(model.optimizer) == 0
    assert np.mean(support.as_numpy(model(x[y > 0])) > 0) > 0.8


@pytest.mark.filterwarnings("ignore:10 steps in a row")
def test_train_on_batch_tells_of_the_first_skip_and_raises_at_most():
    model = net(MAIN, "auto")
    model.train_on_batch(X[:16], Y[:16])
    with pytest.warns(UserWarning, match="Auto has skipped batch 2"):
        assert np.isnan(model.train_on_batch(X[:16], Y[:16] * np.nan))
    for _ in range(19):
        model.train_on_batch(X[:16], Y[:16] * np.nan)
    with pytest.raises(RuntimeError, match="Most batches"):
        model.train_on_batch(X[:16], Y[:16] * np.nan)


@support.needs_keras3
@pytest.mark.filterwarnings("ignore:SGD skipped")
def test_bad_batches_do_not_wear_a_loss_scale_down():
    inner = space("keras3").SGD(skip_spikes=True)
    scaler = library("keras3").optimizers.LossScaleOptimizer(inner, initial_scale=4.0)
    fit(net("keras3", scaler), x=with_rows(X, np.nan, 50, 150, 250, 350))
    assert support.as_numpy(scaler.dynamic_scale) == 1


@pytest.mark.slow
@support.needs_tensorflow
@support.slow_after_the_first(NEW_HOSTS)
def test_on_replicas(host, mirrored):
    with mirrored.scope():
        model = net(host, "auto", dense("first"), batch_norm, metrics=["mae"])
    with pytest.warns(UserWarning, match="4 of this fit's 80 .* first was batch 7 of epoch 1"):
        history = fit(model, x=with_rows(X, np.nan, 100), y=with_rows(Y, 1e5, 300))
    assert np.max(list(history.values())) < 2
