"""A batch that `skip_nonfinite` skips leaves what its forward pass writes as it was."""

import contextlib

import keras
import numpy as np
import pytest

from tests import support
from tests.support import HOSTS, KERAS_HOSTS, NEW_HOSTS, assert_close, assert_same, library, space

MAIN = HOSTS[0]
BACKEND = keras.backend.backend()
RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(16, 3, 2)).astype("float32")
Y = RANDOM.normal(size=(16, 1)).astype("float32")
BATCHES = np.split(np.arange(16), 4)

# The first and the third batch are bad. The third's statistics are finite, and must go too.
BAD_X, BAD_Y = X.copy(), Y.copy()
BAD_X[1, 0, 0] = BAD_Y[10] = np.nan
GOOD = np.concatenate([BATCHES[1], BATCHES[3]])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def skipping(host, **arguments):
    return space(host).SGD(0.1, skip_nonfinite=True, **arguments)


def new_model(host, optimizer, train_step=None, is_built=True, stateful=True, **arguments):
    keras, layers = library(host), library(host).layers
    start = keras.initializers.Constant
    rnn = layers.SimpleRNN(
        2,
        stateful=stateful,
        unroll=True,
        kernel_initializer=start(0.3),
        recurrent_initializer=start(0.4),
    )
    stack = [rnn, layers.BatchNormalization(momentum=0.5)]
    stack.append(layers.Dense(1, kernel_initializer=start(0.2)))
    inputs = [keras.Input((3, 2), batch_size=4 if stateful else None)] if is_built else []
    members = {"train_step": train_step}
    cls = type("Own", (keras.Sequential,), members) if train_step else keras.Sequential
    model = cls([*inputs, *stack])
    model.compile(optimizer, "mse", **arguments)
    return model


def everything(model):
    rnn = model.layers[0]
    return support.values([*model.weights, *(rnn.states if rnn.stateful else [])])


def assert_as_without_bad_batches(make_model):
    model, expected = make_model(), make_model()
    model.fit(BAD_X, BAD_Y, batch_size=4, shuffle=False, verbose=0)
    expected.fit(X[GOOD], Y[GOOD], batch_size=4, shuffle=False, verbose=0)
    assert_close(everything(model), everything(expected), 1e-6)
    assert support.as_numpy(model.layers[1].moving_mean).all()


def scaled(host, **arguments):
    return library(host).mixed_precision.LossScaleOptimizer(skipping(host), **arguments)


OPTIMIZERS = {
    "plain": skipping,
    "wrapped": lambda host: space(host).Lookahead(skipping(host, gradient_accumulation_steps=2)),
    "groups": lambda host: space(host).MultiOptimizer(
        [(skipping(host), "@head")], default=skipping(host)
    ),
    "sam": lambda host: space(host).SAM(skipping(host)),
    "scaled": lambda host: scaled(host, initial_scale=8.0, dynamic_growth_steps=1),
    "scale at its floor": lambda host: scaled(host, initial_scale=1.0),
}


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_a_fit_ends_as_if_the_bad_batches_were_not_there(host):
    assert_as_without_bad_batches(lambda: new_model(host, skipping(host)))


@pytest.mark.slow
@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("name", list(OPTIMIZERS)[1:])
@pytest.mark.grid
def test_inside_other_optimizers(host, name):
    assert_as_without_bad_batches(lambda: new_model(host, OPTIMIZERS[name](host)))


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize(
    "arguments",
    [
        slow({"steps_per_execution": 4}),
        slow({"run_eagerly": True}),
        pytest.param({"jit_compile": True}, marks=support.SLOW_ONCE),
    ],
)
@pytest.mark.grid
def test_however_the_step_is_run(host, arguments):
    assert_as_without_bad_batches(lambda: new_model(host, skipping(host), **arguments))


@pytest.mark.slow
@support.slow_after_the_first(NEW_HOSTS)
def test_a_model_that_its_first_batch_builds(host):
    def unbuilt(**arguments):
        return new_model(host, skipping(host), is_built=False, stateful=False, **arguments)

    assert_as_without_bad_batches(unbuilt)
    if support.ON_TENSORFLOW:
        with pytest.raises(RuntimeError, match="build it before"):
            unbuilt(run_eagerly=True).fit(BAD_X, BAD_Y, shuffle=False, verbose=0)


@pytest.mark.slow
@support.needs_tensorflow
@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize(("name", "is_built"), [("plain", False), ("scaled", True)])
@pytest.mark.grid
def test_a_bad_sample_on_one_replica_is_undone_on_all(host, name, is_built, mirrored):
    with mirrored.scope():
        model = new_model(host, OPTIMIZERS[name](host), is_built=is_built, stateful=False)

    def copies():
        weights = [getattr(weight, "_value", weight) for weight in model.weights]
        return [copy.numpy() for weight in weights for copy in weight.values]

    model.fit(X, Y, batch_size=4, verbose=0)
    before = copies()
    with pytest.warns(UserWarning) if name == "plain" else contextlib.nullcontext():
        model.fit(BAD_X[:4], Y[:4], batch_size=4, verbose=0)
    assert_same(copies(), before)


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_skips_count_once_a_loss_scale_can_no_longer_be_their_cause(host):
    inner = skipping(host, max_consecutive_skips=2)
    scaler = library(host).mixed_precision.LossScaleOptimizer(inner, initial_scale=4.0)
    model = new_model(host, scaler)
    for _ in range(3):
        model.train_on_batch(BAD_X[:4], Y[:4])
    assert support.as_numpy(inner.skipped_steps) == 1
    with pytest.raises(Exception, match="max_consecutive_skips: 2") as raised:
        model.train_on_batch(BAD_X[:4], Y[:4])
    # On JAX, an error from inside the step would be one of JAX's, and would lose the weights.
    assert BACKEND != "jax" or raised.type is RuntimeError


def own_step(model, x, y, call=None):
    call = call or model
    if BACKEND == "torch":
        model.zero_grad()
        ((call(x, training=True) - y) ** 2).mean().backward()
        gradients = [weight.value.grad for weight in model.trainable_variables]
    else:
        with support.tf.GradientTape() as tape:
            loss = support.tf.reduce_mean((call(x, training=True) - y) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
    model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_a_models_own_train_step(host):
    def by_layers(model, data):
        def call(x, training):
            rnn, norm, dense = model.layers
            return dense(norm(rnn(x), training=training))

        own_step(model, *data, call)
        return {"loss": 0.0}

    def by_super(model, *arguments):
        return super(type(model), model).train_step(*arguments)

    step = by_super if BACKEND == "jax" else by_layers
    assert_as_without_bad_batches(lambda: new_model(host, skipping(host), step))


@support.needs_tensorflow
def test_autograph_still_converts_a_train_step_that_a_user_traces():
    def branching(model, x):
        if x > 0:
            x = 2 * x
        return x

    model = new_model(MAIN, skipping(MAIN), branching)
    assert support.tf.function(lambda x: model.train_step(x))(support.tensor(1.0)) == 2


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_train_on_batch_keeps_statistics_that_were_set_from_outside(host):
    model = new_model(host, skipping(host))
    model.train_on_batch(X[:4], Y[:4])
    model.set_weights([weight + 1 for weight in model.get_weights()])
    before = everything(model)
    model.train_on_batch(BAD_X[:4], Y[:4])
    assert_same(everything(model), before)


@pytest.mark.skipif(BACKEND == "jax", reason="a loop on JAX is stateless")
@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("name", ["plain", slow("scaled")])
@pytest.mark.parametrize("is_traced", [False, True] if support.ON_TENSORFLOW else [False])
def test_a_users_own_loop(host, name, is_traced):
    model = new_model(host, OPTIMIZERS[name](host))
    step = support.tf.function(own_step) if is_traced else own_step
    for index, batch in enumerate(BATCHES):
        before = everything(model)
        step(model, support.tensor(BAD_X[batch]), support.tensor(BAD_Y[batch]))
        is_same = all(map(np.array_equal, everything(model), before))
        assert is_same == (index in (0, 2))


@support.needs_keras3
def test_a_pass_out_of_the_steps_reach_never_spoils_the_statistics():
    model = new_model(MAIN, skipping(MAIN))
    before = support.values(model.non_trainable_variables)

    def after_pass(x):
        if BACKEND == "jax":
            others = [variable.value for variable in model.non_trainable_variables]
            call = pytest.importorskip("jax").jit(
                lambda x: model.stateless_call(model.trainable_variables, others, x, training=True)
            )
            return support.values(call(x)[1])
        wrap = support.tf.function if support.ON_TENSORFLOW else lambda function: function
        wrap(lambda x: model(x, training=True))(x)
        return support.values(model.non_trainable_variables)

    assert_same(after_pass(BAD_X[:4]), before)
    assert not np.array_equal(after_pass(X[:4])[-1], before[-1])


@support.needs_keras3
def test_spectral_normalization_is_undone_and_seeds_move_on():
    layers = keras.layers
    stack = [layers.Dropout(0.5, seed=1), layers.SpectralNormalization(layers.Dense(2))]
    model = keras.Sequential([keras.Input((3, 2)), *stack])
    model.compile(skipping("keras3"), "mse")
    before, seed = model.get_weights(), support.as_numpy(stack[0].seed_generator.state)
    model.train_on_batch(X, X * np.nan)
    assert_same(model.get_weights(), before)
    assert not np.array_equal(support.as_numpy(stack[0].seed_generator.state), seed)


def test_a_model_that_skips_nothing_is_not_looked_at(monkeypatch):
    model = new_model(MAIN, skipping(MAIN))
    model.compile(space(MAIN).SGD(), "mse")
    monkeypatch.delattr("tfa_optreg.training.forward.written")
    model.train_on_batch(BAD_X[:4], Y[:4])
    assert np.isnan(support.as_numpy(model.layers[1].moving_mean)).all()
