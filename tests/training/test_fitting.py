"""The wrappers of `compile` and `fit`, for each way of calling those."""

import pickle

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import NEW_HOSTS, X, Y, library, make, small_model

pytestmark = pytest.mark.parametrize("host", NEW_HOSTS)


def trained(host, fit):
    """The logs of an early callback, and the weights. Both need our callbacks to be right."""
    model = small_model(host, make("ScheduleFreeSGD", host, lr=0.1))
    seen = []
    early = library(host).callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.extend(logs))
    fit(model, [early, getattr(tfa.callbacks, host).OptimizerMetrics()])
    return seen, model.get_weights()


def by_keyword(model, callbacks):
    model.fit(X, Y, 4, 2, verbose=0, shuffle=False, callbacks=callbacks)


def test_callbacks_may_come_in_any_form(host):
    def by_position(model, callbacks):
        model.fit(X, Y, 4, 2, 0, tuple(callbacks), shuffle=False)

    def as_callback_list(model, callbacks):
        ready = library(host).callbacks.CallbackList(callbacks, add_history=True, model=model)
        before = set(ready.callbacks)
        by_keyword(model, ready)
        assert set(ready.callbacks) == before

    _, expected = trained(host, by_keyword)
    for fit in (by_position, as_callback_list):
        seen, weights = trained(host, fit)
        assert "gradient_norm" in seen
        support.assert_close(weights, expected)


@pytest.fixture
def callback_lists(host, monkeypatch):
    """Those that `fit` makes."""
    cls, found = library(host).callbacks.CallbackList, []
    original = cls.on_train_begin

    def on_train_begin(self, logs=None):
        found.append(self)
        original(self, logs)

    monkeypatch.setattr(cls, "on_train_begin", on_train_begin)
    return found


def test_a_model_without_our_optimizers_gets_no_callback(host, callback_lists):
    make("Adam", host)
    small_model(host, "sgd").fit(X, Y, verbose=0)
    assert [type(each).__name__ for each in callback_lists[0].callbacks] == ["History"]


def test_fit_does_not_wait_for_a_batch_s_logs(host, callback_lists):
    optimizer = make("ScheduleFreeSGD", host, skip_nonfinite=True)
    for each in ("sgd", optimizer):
        small_model(host, each).fit(X, Y, verbose=0)
    stock, ours = map(vars, callback_lists)
    for name in ("_async_train", "_batch_hooks_support_tf_logs", "_check_timing"):
        assert ours.get(name) == stock.get(name)


def test_after_an_error_the_user_sets_the_rate_again(host):
    schedule = library(host).optimizers.schedules.CosineDecay(0.1, 100)
    model = small_model(host, make("SGD", host, lr=schedule))
    failing = library(host).callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, verbose=0, callbacks=[failing])
    model.optimizer.learning_rate = 0.5
    assert model.optimizer.get_config()["learning_rate"] == 0.5


def test_jit_compile_may_come_by_position(host):
    model = small_model(host, "sgd")
    optimizer = make("Adam", host, jit_compile=True)
    model.compile(optimizer, "mse", None, None, None, False, 1, False)
    assert not optimizer.jit_compile


def test_a_wrapped_method_can_be_pickled(host):
    model = small_model(host, make("Adam", host))
    predict = pickle.loads(pickle.dumps(model.predict_on_batch))
    np.testing.assert_allclose(predict(X), model.predict_on_batch(X))
