"""`minimize` and `fit_lbfgs`, against closed forms, SciPy called directly, and `evaluate`."""

import contextlib
import sys
import types

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import NEW_HOSTS, ON_TENSORFLOW, as_numpy, keras, library
from tfa_optreg import ops

optimize = pytest.importorskip("scipy.optimize")

BACKEND = keras.backend.backend()
MAIN = NEW_HOSTS[0]
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(23, 3))
Y = X @ [[1.0], [-2.0], [0.5]] + 1 + 0.3 * RANDOM.normal(size=(23, 1))
WEIGHT = RANDOM.uniform(0.1, 3, 23)
# Sorted by length, so that the batches have different numbers of unmasked steps.
TOKENS = RANDOM.integers(1, 6, (23, 4)) * (np.arange(4) <= np.arange(23)[:, None] // 6)
STEP_TARGETS = RANDOM.normal(size=(23, 4, 1))
START = np.array([-1.2, 1.0, 0.5])

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
on_each_host = support.slow_after_the_first(NEW_HOSTS)


@contextlib.contextmanager
def x64_mode(mode):
    """Keras's switch for float64 on JAX and PyTorch. Switching it off leaves JAX's flag on."""
    if ON_TENSORFLOW:
        yield
        return
    if not hasattr(keras.config, "set_x64_mode"):
        pytest.skip("needs Keras 3.16")
    before = keras.config.x64_mode()
    keras.config.set_x64_mode(mode)
    try:
        yield
    finally:
        if BACKEND == "jax" and before == "off":
            sys.modules["jax"].config.update("jax_explicit_x64_dtypes", "warn")
        keras.config.set_x64_mode(before)


@pytest.fixture
def float64():
    def switch(dtype):
        for host in NEW_HOSTS:
            library(host).backend.set_floatx(dtype)
        if MAIN == "keras3":
            keras.config.set_dtype_policy(dtype)

    with x64_mode("explicit_x64"):
        switch("float64")
        yield
        switch("float32")


def minimize(loss, variables, **arguments):
    return tfa.minimize(loss, variables, **{"verbose": 0} | arguments)


def train(model, x=X, y=Y, **arguments):
    return tfa.fit_lbfgs(model, x, y, **{"verbose": 0} | arguments)


def rosenbrock(variable):
    x = variable * 1
    return ops.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def compiled(model, loss="mse", **arguments):
    model.compile("adam", loss, **arguments)
    for index, weight in enumerate(model.trainable_weights):
        weight.assign(np.random.default_rng(index).normal(0, 0.5, tuple(weight.shape)))
    return model


def stack(host, *layers, loss="mse", **arguments):
    return compiled(
        library(host).Sequential([library(host).Input((3,)), *layers]), loss, **arguments
    )


def linear(host, loss="mse", **arguments):
    return stack(host, library(host).layers.Dense(1, **arguments), loss=loss)


def subclassed(host, **methods):
    """A model with one dense layer, which is not yet built."""

    class Custom(library(host).Model):
        def __init__(self):
            super().__init__()
            self.dense = library(host).layers.Dense(1, kernel_regularizer="l2")

        def call(self, x):
            return self.dense(x)

    return type("Mine", (Custom,), methods)()


# minimize


@on_each_host
def test_rosenbrock_takes_scipys_own_path(host, float64):
    expected = [optimize.rosen(START)]
    optimize.minimize(
        optimize.rosen,
        START,
        jac=optimize.rosen_der,
        method="L-BFGS-B",
        callback=lambda x: expected.append(optimize.rosen(x)),
        options={"maxcor": 3},
    )
    x = support.variable(host, START)
    result = minimize(lambda: rosenbrock(x), [x], history_size=3)
    np.testing.assert_allclose(result.losses[:20], expected[:20], rtol=1e-6)
    np.testing.assert_allclose(as_numpy(x), 1, atol=1e-9)
    assert result.reason == "converged"
    assert result.evaluations >= len(result.losses) == result.iterations + 1


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_size_of_the_loss_does_not_matter(scale, float64):
    x = support.variable(MAIN, START)
    assert minimize(lambda: scale * rosenbrock(x), x).reason == "converged"
    np.testing.assert_allclose(as_numpy(x), 1, atol=1e-9)


def test_the_limit_and_the_tolerance_stop_it(float64):
    def run(**arguments):
        x = support.variable(MAIN, np.full(20, -1.0))
        return minimize(lambda: 100 + rosenbrock(x), x, **arguments)

    for limit in (0, 5):
        limited = run(max_iterations=limit)
        assert (limited.reason, limited.iterations) == ("max_iterations", limit)
    loose = run(tolerance=0.05)
    falls = (loose.losses[:-10] - loose.losses[10:]) / loose.losses[10:]
    assert loose.reason == "converged" and falls[-1] <= 0.05 < falls[:-1].min()


def test_a_steep_direction_does_not_hide_a_flat_one():
    x = support.variable(MAIN, np.ones(2, "float32"))
    minimize(lambda: 1e6 * (x[0] - 3) ** 2 + 1e-2 * (x[1] - 50) ** 2, x)
    np.testing.assert_allclose(as_numpy(x), [3, 50], rtol=1e-4)


def linear_model(optimizer):
    layers = library(MAIN).layers
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = library(MAIN).Sequential([layers.Input((3,)), dense])
    model.compile(optimizer, "mse")
    return model


def test_unscaled_features_are_solved_or_not_called_converged():
    x = (X * [1000, 0.1, 0]).astype("float32")
    model = linear_model("sgd")
    result = train(model, x, x @ np.float32([[3], [50], [0]]))
    is_solved = abs(model.get_weights()[0][1, 0] - 50) < 1
    assert is_solved or result.reason == "stalled"


@on_each_host
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_kerass_own_averages_go_on_from_the_result(host, is_wrapped):
    optimizer = library(host).optimizers.SGD(0.0, use_ema=True)
    model = linear(host)
    model.compile(support.space(host).SAM(optimizer) if is_wrapped else optimizer, "mse")
    model.fit(X, Y, verbose=0)
    train(model, max_iterations=5)
    result = model.get_weights()
    model.fit(X, Y, verbose=0)
    support.assert_close(model.get_weights(), result)


def test_a_random_loss_is_refused():
    x = support.variable(MAIN, np.arange(1, 17, dtype="float32"))
    dropout = library(MAIN).layers.Dropout(0.5, seed=0)
    with pytest.raises(ValueError, match="one loss for the same weights"):
        minimize(lambda: ops.sum(dropout(x * x, training=True)), x)
    np.testing.assert_array_equal(as_numpy(x), np.arange(1, 17))


def test_scipy_never_gets_a_workspace_that_it_cannot_index(monkeypatch):
    histories = []
    monkeypatch.setattr(
        optimize, "minimize", lambda *_, options, **__: histories.append(options["maxcor"])
    )
    x = support.variable(MAIN, np.ones(1_100_000, "float32"))
    minimize(lambda: ops.sum(x * x), x, history_size=1000, max_iterations=2)
    with pytest.warns(UserWarning, match="only 968 steps"):
        minimize(lambda: ops.sum(x * x), x, history_size=1000)
    assert histories == [2, 968]


def test_a_wrong_gradient_is_not_called_convergence():
    x = support.variable(MAIN, [0.25])
    result = minimize(lambda: ops.sum(x - 2 * ops.round(1000 * x) / 1000), x, max_iterations=50)
    assert result.reason == "stalled"


@on_each_host
def test_sparse_missing_and_repeated_variables(host):
    table = library(host).layers.Embedding(4, 2)
    table.build((None,))
    before = as_numpy(table.embeddings)
    unused = support.variable(host, [7.0])
    rows = support.tensor(np.array([1, 1, 3], "int32"))
    targets = support.tensor([[1.0], [2.0], [5.0]])
    variables = [table.embeddings, unused, table.embeddings]
    minimize(lambda: ops.sum((table(rows) - targets) ** 2), variables)
    np.testing.assert_allclose(as_numpy(table.embeddings)[[1, 3], 0], [1.5, 5], atol=1e-3)
    support.assert_same([as_numpy(table.embeddings)[::2], as_numpy(unused)], [before[::2], [7]])


def slope(function, x):
    if BACKEND == "jax":
        return sys.modules["jax"].grad(lambda x: function(x).sum())(x)
    if BACKEND == "torch":
        x = x.detach().requires_grad_()
        return sys.modules["torch"].autograd.grad(function(x).sum(), x, create_graph=True)[0]
    with support.tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


@on_each_host
def test_the_loss_may_differentiate_and_use_a_models_losses(host):
    """The slope is the kernel, and (k - 3)**2 + k**2 is lowest at 1.5."""
    l2 = library(host).regularizers.L2(1.0)
    model = linear(host, kernel_regularizer=l2, bias_regularizer=l2)
    x = support.tensor(X[:1].astype("float32"))
    minimize(lambda: ops.sum((slope(model, x) - 3) ** 2) + sum(model.losses), model.weights[:1])
    np.testing.assert_allclose(model.get_weights()[0], 1.5, atol=1e-3)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_the_loss_is_compiled_once_unless_that_is_turned_off(run_eagerly):
    x = support.variable(MAIN, START.astype("float32"))
    calls = []
    result = minimize(
        lambda: calls.append(1) or rosenbrock(x), x, max_iterations=4, run_eagerly=run_eagerly
    )
    assert len(calls) == (result.evaluations if run_eagerly or BACKEND == "torch" else 1)


class Failing:
    """Rosenbrock's function, until at one call and all later ones `fail` takes its result."""

    def __init__(self, call, fail):
        self.x = support.variable(MAIN, START.astype("float32"))
        self.calls_left = call
        self.fail = fail

    def __call__(self):
        self.calls_left -= 1
        loss = rosenbrock(self.x)
        return loss if self.calls_left >= 0 else self.fail(loss, self.x)

    def present_loss(self):
        return optimize.rosen(as_numpy(self.x).astype("float64"))


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


FAILURES = {
    "interrupt": (raising(KeyboardInterrupt), "interrupted"),
    "nan": (lambda loss, x: loss * np.nan, "not_finite"),
    "minus infinity": (lambda loss, x: loss - np.inf, "not_finite"),
    "nan gradient": (lambda loss, x: ops.sum(ops.sqrt(x - x)), "not_finite"),
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("call", [0, 1, 25])
def test_the_best_weights_stay_after_a_failure(failure, call):
    fail, reason = FAILURES[failure]
    loss = Failing(call, fail)
    result = minimize(loss, loss.x, run_eagerly=True)
    assert result.reason == reason
    if call <= 1:
        np.testing.assert_array_equal(as_numpy(loss.x), START.astype("float32"))
    if call >= 1:
        assert result.loss == pytest.approx(loss.present_loss(), rel=1e-4)
    if call == 25:
        assert result.loss <= result.losses.min() < 0.1 * result.losses[0]


def test_any_other_exception_passes_through_and_leaves_the_best_weights():
    interrupted = Failing(9, raising(KeyboardInterrupt))
    minimize(interrupted, interrupted.x, run_eagerly=True)
    broken = Failing(9, raising(KeyError("mine")))
    with pytest.raises(KeyError, match="mine"):
        minimize(broken, broken.x, run_eagerly=True)
    assert broken.present_loss() == interrupted.present_loss() < optimize.rosen(START)


def test_the_search_steps_back_from_a_nan(float64):
    """The first step has length 1, and so leaves the domain of the logarithm."""
    x = support.variable(MAIN, np.array([0.3]))
    result = minimize(lambda: ops.sum(100 * x - ops.log(x * 1)), x)
    assert result.reason == "converged"
    np.testing.assert_allclose(as_numpy(x), 0.01, rtol=1e-6)


@pytest.mark.parametrize(("verbose", "lines"), [(0, 0), (True, 12), (2, 22)])
def test_verbose(verbose, lines, capsys):
    x = support.variable(MAIN, START.astype("float32"))
    result = minimize(lambda: rosenbrock(x), x, max_iterations=20, verbose=verbose)
    printed = capsys.readouterr().out.splitlines()
    assert len(printed) == lines
    assert not verbose or ("max_iterations" in printed[-1] and f"{result.loss:.6e}" in printed[-1])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_iterations", -1),
        ("tolerance", float("nan")),
        ("history_size", 0),
        ("verbose", 3),
        ("run_eagerly", "no"),
        ("loss", 1.0),
        ("variables", []),
        ("variables", [np.ones(2)]),
    ],
)
def test_a_bad_argument_is_named(name, value):
    x = support.variable(MAIN, [1.0, 2.0])
    with pytest.raises((TypeError, ValueError), match=name):
        tfa.minimize(**{"loss": lambda: rosenbrock(x), "variables": [x], name: value})


def test_what_cannot_be_minimized_is_explained():
    x = support.variable(MAIN, [1.0, 2.0])
    with pytest.raises(ValueError, match="one number"):
        minimize(lambda: x * x, x)
    with pytest.raises(TypeError, match="float tensor"):
        minimize(lambda: 1.0, x)
    with pytest.raises(ValueError, match="frozen is not trainable"):
        minimize(lambda: rosenbrock(x), [support.variable(MAIN, [1.0], "frozen", trainable=False)])
    with pytest.raises(ValueError, match="in float16"):
        minimize(lambda: rosenbrock(x), [support.variable(MAIN, np.ones(2, "float16"))])
    computed_before = support.tensor(2.0)
    with pytest.raises(ValueError, match="no gradient by any"):
        minimize(lambda: computed_before, x)
    with pytest.warns(UserWarning, match="gradient is zero"):
        minimize(lambda: 1 + ops.sum(0 * x), x)


@pytest.mark.skipif(ON_TENSORFLOW, reason="TensorFlow always has float64")
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_float64_is_refused_where_keras_would_round_it():
    with x64_mode("off"), pytest.raises(ValueError, match="set_x64_mode"):
        x = support.variable(MAIN, START)
        minimize(lambda: rosenbrock(x), x)


def test_a_missing_scipy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(ImportError, match="pip install scipy"):
        train(linear(MAIN))


@pytest.mark.once
def test_importing_the_package_does_not_import_scipy():
    support.run_python(
        "import sys, tfa_optreg; tfa_optreg.minimize\n"
        "assert not {'scipy', 'keras', 'tensorflow', 'jax', 'torch'} & sys.modules.keys()"
    )


# fit_lbfgs


@on_each_host
@pytest.mark.parametrize("batch_size", [None, 10])
def test_weighted_ridge_regression_reaches_its_closed_form(host, batch_size, float64):
    model = linear(host, kernel_regularizer=library(host).regularizers.L2(0.25))
    result = train(model, sample_weight=WEIGHT, batch_size=batch_size)
    design = np.hstack([X, np.ones((23, 1))])
    weighted = design.T * WEIGHT / 23
    expected = np.linalg.solve(weighted @ design + np.diag([0.25] * 3 + [0]), weighted @ Y)
    np.testing.assert_allclose(np.vstack(model.get_weights()), expected, atol=1e-7)
    assert result.reason == "converged"


def regularized(host):
    layers = library(host).layers
    hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l2")
    model = stack(host, hidden, layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1))
    return model, X, Y, WEIGHT


def reduced_by(reduction):
    def case(host):
        if host != "keras3" and reduction != "sum":
            pytest.skip("Keras 2 has no such reduction")
        loss = library(host).losses.MeanSquaredError(reduction=reduction)
        return linear(host, loss, kernel_regularizer="l2", activity_regularizer="l2"), X, Y, WEIGHT

    return case


def masked(host):
    layers = library(host).layers
    table = layers.Embedding(6, 2, mask_zero=True, embeddings_regularizer="l2")
    model = library(host).Sequential(
        [library(host).Input((4,), dtype="int32"), table, layers.Dense(1)]
    )
    return compiled(model), TOKENS, STEP_TARGETS, None


def two_heads(host):
    layers = library(host).layers
    inputs = {name: library(host).Input((3,), name=name) for name in "ab"}
    joined = layers.Concatenate()(list(inputs.values()))
    model = library(host).Model(
        inputs, [layers.Dense(1)(joined), layers.Dense(2, "softmax")(joined)]
    )
    compiled(model, ["mse", "sparse_categorical_crossentropy"], loss_weights=[0.5, 3.0])
    return model, {"a": X, "b": X**2}, [Y, (Y[:, 0] > 1).astype("int64")], [WEIGHT, 1 / WEIGHT]


def adding(host, reduce=ops.mean):
    def call(self, x):
        output = self.dense(x)
        self.add_loss(reduce((output - x[:, :1] ** 2) ** 2))
        return output

    model = subclassed(host, call=call)
    model(X[:1])
    return compiled(model, None), X, None, None


def computing(host):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.mean((y_pred - y) ** 4)

    model = subclassed(host, compute_loss=compute_loss)
    model(X[:1])
    return compiled(model, None), X, Y, None


CASES = {
    "regularizers and inference mode": regularized,
    "sum": reduced_by("sum"),
    "mean_with_sample_weight": reduced_by("mean_with_sample_weight"),
    "mask": masked,
    "two heads": two_heads,
    "add_loss": adding,
    "compute_loss": computing,
}


@pytest.mark.slow
@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("case", CASES)
def test_the_loss_is_that_of_evaluate_whatever_the_batch_size(host, case, float64):
    model, x, y, sample_weight = CASES[case](host)
    start = model.get_weights()
    outcomes = []
    for batch_size in (None, 10):
        model.set_weights(start)
        result = train(
            model, x, y, sample_weight=sample_weight, batch_size=batch_size, max_iterations=4
        )
        outcomes.append([result.losses, *model.get_weights()])
    support.assert_close(*outcomes, tolerance=1e-11)
    if case == "compute_loss":  # Keras 2 does not report an overridden loss.
        expected = np.mean((as_numpy(model(x)) - y) ** 4)
    else:
        arguments = {"sample_weight": sample_weight, "batch_size": 23, "return_dict": True}
        expected = model.evaluate(x, y, verbose=0, **arguments)["loss"]
    assert result.losses[0] > result.loss == pytest.approx(expected, rel=1e-6)


def test_batches_of_one_and_a_second_run_at_an_exact_fit():
    model = linear(MAIN)
    exact = X[:6] @ [[1.0], [2.0], [3.0]]
    assert train(model, X[:6], exact, batch_size=1).loss < 1e-9
    assert train(model, X[:6], exact, batch_size=4).loss < 1e-9


def ignoring_a_class(host):
    loss = library(host).losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    return stack(host, library(host).layers.Dense(6), loss=loss), X, TOKENS[:, 2], None


def mixed_reductions(host):
    model, *data = two_heads(host)
    model.compile("adam", [library(host).losses.MeanSquaredError(reduction="sum"), "mse"])
    return model, *data


@pytest.mark.parametrize(
    "case", [lambda host: adding(host, ops.sum), ignoring_a_class, mixed_reductions]
)
def test_a_loss_that_batches_would_change_is_refused(case):
    model, x, y, _ = case(MAIN)
    before = model.get_weights()
    with pytest.raises(ValueError, match="batch_size=None"):
        train(model, x, y, batch_size=12)
    support.assert_same(model.get_weights(), before)


@pytest.mark.slow
@support.slow_after_the_first(NEW_HOSTS)
def test_nothing_changes_but_the_trainable_weights(host, tmp_path):
    model, x, y, _ = two_heads(host)
    frozen = model.layers[-1]
    frozen.trainable = False
    model.compile("adam", model.loss)
    model.fit(x, y, verbose=0)

    def all_else():
        of_metrics = [variable for metric in model.metrics for variable in metric.variables]
        return support.values([*frozen.weights, *of_metrics]) + support.state(model.optimizer)

    before = all_else()
    result = train(model, x, y, batch_size=10, max_iterations=5)
    support.assert_same(all_else(), before)
    model.save(tmp_path / "model.keras")
    loaded = library(host).models.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(x, y, verbose=0)[0] == pytest.approx(result.loss, rel=1e-5)
    assert model.fit(x, y, verbose=0).history["loss"][0] == pytest.approx(result.loss, rel=1e-5)


@on_each_host
def test_metrics_that_the_first_loss_makes_are_left_clean(host):
    model, x, y, _ = two_heads(host)
    train(model, x, y, max_iterations=1)
    assert [float(as_numpy(metric.result())) for metric in model.metrics] == [0, 0, 0]


@on_each_host
def test_an_unbuilt_model_is_built_and_its_run_eagerly_is_honoured(host):
    modes = []

    def call(self, x, training=None):
        modes.append(training)
        return self.dense(x)

    model = subclassed(host, call=call)
    model.compile("adam", "mse", run_eagerly=True)
    result = train(model, max_iterations=8)
    assert result.loss < 0.2 and modes.count(False) >= result.evaluations > 8 and not any(modes)


def test_an_interrupt_while_batches_are_checked_changes_nothing():
    model = linear(MAIN, loss=raising(KeyboardInterrupt))
    before = model.get_weights()
    result = train(model, batch_size=10, run_eagerly=True)
    assert (result.reason, len(result.losses)) == ("interrupted", 0)
    support.assert_same(model.get_weights(), before)


@on_each_host
def test_non_negative_weights_are_those_of_scipys_nnls(host, float64):
    model = linear(host, use_bias=False, kernel_constraint="non_neg")
    assert train(model).reason == "converged"
    expected, _ = optimize.nnls(X, Y[:, 0])
    assert 0 in expected
    np.testing.assert_allclose(model.get_weights()[0][:, 0], expected, atol=1e-7)
    with pytest.raises(ValueError, match=r"kernel has .*MaxNorm"):
        train(linear(host, kernel_constraint="max_norm"))


@on_each_host
def test_a_custom_train_step_is_never_passed_over_in_silence(host):
    model = subclassed(host, train_step=lambda self, data: {})
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="Mine has its own train_step"):
        train(model)
    model, *_ = computing(host)
    model.train_step = types.MethodType(lambda self, data: {}, model)
    with pytest.raises(ValueError, match="Mine has its own train_step"):
        train(model)


@on_each_host
def test_bad_data_and_models_are_explained(host):
    model = linear(host)
    with pytest.raises(ValueError, match="x=23, y=22"):
        train(model, X, Y[1:])
    with pytest.raises(TypeError, match="generator in x"):
        train(model, (row for row in X))
    with pytest.raises(ValueError, match="needs y"):
        train(model, X, None)
    with pytest.raises(ValueError, match="batch_size"):
        train(model, batch_size=0)
    with pytest.raises(ValueError, match="Compile"):
        train(subclassed(host))
    with pytest.raises(ValueError, match="would be ignored"):
        train(linear(host, loss=None, kernel_regularizer="l2"))
    with pytest.raises(ValueError, match="has no loss"):
        train(linear(host, loss=None), X, None)


@on_each_host
def test_a_mixed_policy_is_set_aside_or_refused(host):
    model = linear(host, dtype="mixed_bfloat16")
    if host != "keras3":
        with pytest.raises(ValueError, match="16 bits"):
            train(model)
        return
    train(model)
    expected, *_ = np.linalg.lstsq(np.hstack([X, np.ones((23, 1))]), Y, rcond=None)
    np.testing.assert_allclose(np.vstack(model.get_weights()), expected, atol=2e-4)
    assert ops.dtype(model(X)) == "bfloat16"


@on_each_host
@pytest.mark.parametrize("is_built", [True, False])
def test_a_stateful_rnn_starts_each_evaluation_from_its_present_states(host, is_built):
    layers = library(host).layers
    # Keras 3 draws this layer's masks even in inference, where it does not use them.
    rnn = layers.SimpleRNN(3, stateful=True, unroll=True, dropout=0.5)
    inputs = [layers.Input((3, 1), batch_size=23)] if is_built else []
    model = library(host).Sequential([*inputs, rnn, layers.Dense(1)])
    model.compile("sgd", "mse")
    x, start = X[..., None].astype("float32"), np.zeros((23, 3), "float32")
    if is_built:
        start += 0.5
        rnn.states[0].assign(start)
    result = train(model, x, max_iterations=10)
    support.assert_same(support.values(rnn.states), [start])
    assert result.loss == pytest.approx(np.mean((as_numpy(model(x)) - Y) ** 2), rel=1e-4)
    assert result.reason == "max_iterations"
    with pytest.raises(ValueError, match="exactly one batch of 23"):
        train(model, np.vstack([x, x]), np.vstack([Y, Y]), batch_size=23)


def test_lost_precision_is_announced():
    with x64_mode("explicit_x64"), pytest.warns(UserWarning, match="set_floatx"):
        x = support.variable(MAIN, START)
        minimize(lambda: ops.cast(rosenbrock(x), "float32"), x, max_iterations=1)


@support.needs_keras3
def test_a_float32_loss_object_on_float64_weights_is_announced(float64):
    with pytest.warns(UserWarning, match="computes in float32"):
        train(linear(MAIN, keras.losses.Huber(dtype="float32")), max_iterations=1)


@support.needs_tensorflow
@support.slow_after_the_first(NEW_HOSTS)
def test_several_replicas_are_refused(host, mirrored):
    with mirrored.scope():
        model = linear(host)
        with pytest.raises(RuntimeError, match="one device"):
            minimize(lambda: ops.sum(model(X)), model.weights)
    with pytest.raises(ValueError, match="one device"):
        train(model)
