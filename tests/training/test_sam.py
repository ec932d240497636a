"""SAM in `fit` and in users' own loops."""

import keras
import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.oracles import problem
from tests.rules import test_oracles as oracles
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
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
    stock,
    values,
)
from tfa_optreg.hosts.facade import stepper_of

MAIN = HOSTS[0]
BACKEND = keras.backend.backend()


def sam(host, inner=None, rho=0.5, **arguments):
    return space(host).SAM(inner or make("SGD", host, learning_rate=0.1), rho, **arguments)


def busy_model(host, optimizer, dropout=0.0, dtype=None, seed=1, **compile_arguments):
    """With a table, batch norm, a penalty, and two outputs whose losses have metrics."""
    layers = library(host).layers
    tokens = layers.Input((2,), dtype="int32")
    x = layers.Flatten()(layers.Embedding(12, 3)(tokens))
    x = layers.Dense(8, "tanh", kernel_regularizer="l2", dtype=dtype)(x)
    x = layers.Dropout(dropout, seed=seed)(layers.BatchNormalization(momentum=0.5)(x))
    model = library(host).Model(tokens, [layers.Dense(1, name=name)(x) for name in "ab"])
    random = np.random.RandomState(0)
    for weight in model.trainable_weights:
        weight.assign(0.5 * random.normal(size=weight.shape).astype("float32"))
    model.compile(optimizer, ["mse", "mae"], metrics={"a": ["mae"]}, **compile_arguments)
    return model


def train(model, **arguments):
    arguments = {"batch_size": 8, "shuffle": False, "verbose": 0} | arguments
    return model.fit(X, [Y, -Y], **arguments).history


def by_hand(host, rho, rate, **model_arguments):
    """The weights after SAM on `train`'s batches. Each gradient is read off a step of stock SGD."""
    probe = busy_model(host, stock(host).SGD(1.0), **model_arguments)
    weights = values(probe.trainable_weights)

    def gradient_at(point, batch):
        for variable, value in zip(probe.trainable_weights, point, strict=True):
            variable.assign(value)
        probe.train_on_batch(X[batch], [Y[batch], -Y[batch]])
        return [old - new for old, new in zip(point, values(probe.trainable_weights), strict=True)]

    for batch in np.split(np.arange(len(X)), 4):
        first = gradient_at(weights, batch)
        factor = np.float32(rho / np.linalg.norm(problem.flat(first)))
        second = gradient_at([w + factor * g for w, g in zip(weights, first, strict=True)], batch)
        weights = [w - rate * g for w, g in zip(weights, second, strict=True)]
    return weights


RECORDED = [pair for pair in problem.load("transforms") if pair[0]["class"] == "SAM"]


@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.parametrize(("case", "expected"), RECORDED, ids=["plain", "adaptive"])
def test_a_loop_follows_the_recorded_trajectory(host, case, expected):
    optimizer = oracles.make(host, "SAM", case["arguments"])
    # The reference scales biases too, as a run that is resumed from a former release does.
    stepper_of(optimizer).follow_defaults(are_former=case["arguments"]["adaptive"])
    weights = support.variables(host, problem.initial_weights(), problem.SHAPES)
    path = []
    for step in range(problem.STEPS):
        before = values(weights)
        with optimizer.perturbed(map(support.tensor, problem.gradients(step, before)), weights):
            second = problem.gradients(step, values(weights))
        assert_same(values(weights), before)
        support.step(optimizer, second, weights)
        path.append(problem.flat(values(weights)))
    oracles.assert_follows(np.array(path)[list(problem.KEPT)], expected, 1e-4)


@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.parametrize(
    ("inner", "compile_arguments"),
    [
        ("ours", {}),
        pytest.param("stock", {"run_eagerly": True}, marks=pytest.mark.slow),
        pytest.param("ours", {"steps_per_execution": 2}, marks=pytest.mark.slow),
        pytest.param("ours", {"jit_compile": True}, marks=support.SLOW_ONCE),
    ],
)
@pytest.mark.grid
def test_fit_takes_two_passes_for_one_step(host, inner, compile_arguments):
    optimizer = sam(host, stock(host).SGD(0.1) if inner == "stock" else None)
    model = busy_model(host, optimizer, **compile_arguments)
    train(model)
    assert support.as_numpy(optimizer.iterations) == 4
    assert_close(values(model.trainable_weights), by_hand(host, rho=0.5, rate=0.1))


@pytest.mark.slow
@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_the_second_pass_leaves_no_trace(host):
    model = busy_model(host, sam(host, make("SGD", host, learning_rate=0.0)))
    plain = busy_model(host, stock(host).SGD(0.0))
    start = values(model.trainable_weights)
    logs, expected = train(model, epochs=2), train(plain, epochs=2)
    assert_same(values(model.trainable_weights), start)
    assert_close(model.get_weights(), plain.get_weights(), 1e-6)
    assert logs.keys() == expected.keys()
    assert_close(list(logs.values()), [expected[name] for name in logs], 1e-6)


@support.needs_keras3
@pytest.mark.parametrize("seed", [1, None])
def test_both_passes_drop_out_the_same_units(seed):
    def trained(optimizer):
        keras.utils.set_random_seed(0)
        model = busy_model("keras3", optimizer, dropout=0.5, seed=seed)
        train(model)
        return model.get_weights()

    assert_close(trained(sam("keras3", rho=0.0)), trained(keras.optimizers.SGD(0.1)))


@pytest.mark.slow
@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_loss_scaling_skips_an_overflow_and_changes_no_other_step(host):
    def scaled(initial_scale):
        scaler = library(host).mixed_precision.LossScaleOptimizer
        model = busy_model(host, scaler(sam(host), initial_scale=initial_scale), dtype=half)
        start = values(model.trainable_weights)
        train(model)
        return model, start

    half = "mixed_float16"
    model, _ = scaled(256.0)
    assert_close(values(model.trainable_weights), by_hand(host, 0.5, 0.1, dtype=half), 5e-3)
    model, start = scaled(2.0**40)
    assert_same(values(model.trainable_weights), start)
    scale = "dynamic_scale" if host == "keras3" else "loss_scale"
    assert support.as_numpy(getattr(model.optimizer, scale)) == 2.0**36


@pytest.mark.slow
@pytest.mark.parametrize("host", NEW_HOSTS)
def test_accumulation_averages_the_second_gradients(host):
    accumulating = make("SGD", host, learning_rate=0.1, gradient_accumulation_steps=3)
    model = small_model(host, space(host).MovingAverage(sam(host, accumulating)))
    start = model.get_weights()
    for batch in (slice(0, 8), slice(8, 16)):
        model.train_on_batch(X[batch], Y[batch])
    model.optimizer.finish_accumulation()
    single = small_model(host, sam(host))
    ends = []
    for batch in (slice(0, 8), slice(8, 16)):
        single.set_weights(start)
        single.train_on_batch(X[batch], Y[batch])
        ends.append(single.get_weights())
    assert_close(model.get_weights(), [(a + b) / 2 for a, b in zip(*ends, strict=True)], 1e-6)


@pytest.mark.slow
@support.needs_tensorflow
@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.grid
def test_replicas_equal_one_device(host, scales, mirrored):
    def trained():
        optimizer = sam(host, make("LazyAdam", host, learning_rate=0.05))
        if scales:
            optimizer = library(host).mixed_precision.LossScaleOptimizer(optimizer)
        return small_model(host, optimizer)

    with mirrored.scope():
        model = trained()
    single = trained()
    assert_close(*(fit(each, 2).history["loss"] for each in (model, single)))
    assert_close(model.get_weights(), single.get_weights())
    for weight in model.weights:
        first, second = getattr(weight, "_value", weight).values
        assert_same([first.numpy()], [second.numpy()])


@pytest.mark.slow
@support.needs_tensorflow
@support.slow_after_the_first(NEW_HOSTS)
def test_replicas_keep_the_first_passs_statistics(host, mirrored):
    with mirrored.scope():
        model = busy_model(host, sam(host, make("SGD", host, learning_rate=0.0)))
        plain = busy_model(host, make("SGD", host, learning_rate=0.0))
    assert_close(*(train(each)["loss"] for each in (model, plain)), 1e-6)
    assert_close(model.get_weights(), plain.get_weights(), 1e-6)


@pytest.mark.slow
@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize("inner", ["tfa_optreg>Adam", "adam"])
@pytest.mark.grid
def test_a_saved_model_resumes_exactly_and_takes_frozen_layers(host, inner, tmp_path):
    config = {"name": "sam", "optimizer": inner, "rho": "1", "adaptive": "true"}
    model = small_model(host, tfa.create_optimizer(config, host=host))
    model.get_layer("embedding").trainable = False
    model.compile(model.optimizer, "mse")
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = library(host).models.load_model(tmp_path / "model.keras")
    assert (loaded.optimizer.rho, loaded.optimizer.adaptive) == (1.0, True)
    fit(model), fit(loaded)
    assert_same(loaded.get_weights(), model.get_weights())


def test_variables_with_a_rho_of_zero_neither_move_nor_count():
    weights = support.variables(MAIN, [[0.0], [0.0]], ["dense/kernel", "dense/bias"])
    optimizer = sam(MAIN, overrides={"@biases": {"rho": 0}})
    with optimizer.perturbed([support.tensor([3.0]), support.tensor([4.0])], weights):
        assert_close(values(weights), [[0.5], [0.0]])


@pytest.mark.parametrize("gradient", [0.0, np.inf, np.nan])
def test_a_gradient_without_a_direction_moves_nothing(gradient):
    weights = support.variables(MAIN, [[1.0]])
    with sam(MAIN).perturbed([support.tensor([gradient])], weights):
        assert_same(values(weights), [[1.0]])


def test_adaptive_scales_weights_as_its_authors_do_and_leaves_biases_unscaled():
    paths = ["dense/kernel", "dense/bias", "layer_norm/gamma", "layer_norm/beta"]
    weights = support.variables(MAIN, [[[0.0, -1.99]], [0.0], [0.49], [3.0]], paths)
    gradients = map(support.tensor, [[[100.0, 1.0]], [2.0], [0.0], [-4.0]])
    # The sizes are 0.01, 2, 1, 0.5 and 1, and so the slopes' norm is 5.
    with sam(MAIN, rho=5.0, adaptive=True).perturbed(gradients, weights):
        assert_close(values(weights), [[[0.01, 2.01]], [2.0], [0.49], [-1.0]])


def stateful_model(host, optimizer):
    library(host).utils.set_random_seed(0)
    layers = library(host).layers
    rnn = layers.LSTM(3, stateful=True, unroll=True)
    model = library(host).Sequential([layers.Input((2, 1), batch_size=8), rnn, layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("loop", ["fit", *([] if BACKEND == "jax" else ["own"])])
def test_both_passes_start_from_the_same_states_of_an_rnn(host, loop):
    x, y = X[:16, :, None].astype("float32") / 10, Y[:16].astype("float32")
    plain = stateful_model(host, make("SGD", host, learning_rate=0.1))
    model = stateful_model(host, sam(host, rho=0.0))
    for batch in (slice(0, 8), slice(8, 16)):
        plain.train_on_batch(x[batch], y[batch])
        if loop == "fit":
            model.train_on_batch(x[batch], y[batch])
        else:
            step_on_variables(model, (support.tensor(x[batch]), support.tensor(y[batch])))
    assert_close(model.get_weights(), plain.get_weights(), 1e-6)
    assert_close(values(model.layers[0].states), values(plain.layers[0].states), 1e-6)


def test_an_rnn_whose_earlier_states_are_unknown_is_refused():
    model = stateful_model(MAIN, "sgd")
    with (
        pytest.raises(RuntimeError, match="stateful RNN"),
        sam(MAIN).perturbed(model.trainable_variables, model),
    ):
        pass


@support.slow_after_the_first(NEW_HOSTS)
def test_the_second_pass_gets_what_the_first_took_out_of_the_batch(host):
    class Popping(library(host).Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return tfa.ops.mean((y.pop("target") - y_pred) ** 2)

    model = Popping([library(host).Input((2,)), library(host).layers.Dense(1)])
    model.compile(sam(host))
    model.fit(X.astype("float32"), {"target": Y}, verbose=0)
    assert support.as_numpy(model.optimizer.iterations) == 1


# Never a plain step


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_each_step_needs_a_second_pass_that_has_ended(host):
    weights = support.variables(host, [[1.0]])
    optimizer, gradients = sam(host), [support.tensor([2.0])]
    refusal = pytest.raises(RuntimeError, match="SAM has had no second pass")
    with refusal:
        support.step(optimizer, gradients, weights)
    with refusal, optimizer.perturbed(gradients, weights):
        support.step(optimizer, gradients, weights)
    assert_same(values(weights), [[1.0]])
    with optimizer.perturbed(gradients, weights):
        pass
    support.step(optimizer, gradients, weights)
    with refusal:
        support.step(optimizer, gradients, weights)


def test_it_goes_around_groups_and_not_inside_them():
    with pytest.raises(TypeError, match="put the SAM around the MultiOptimizer"):
        space(MAIN).MultiOptimizer([(sam(MAIN), "@head")], default="sgd")
    with pytest.raises(TypeError, match="cannot hold another SAM"):
        sam(MAIN, space(MAIN).Lookahead(sam(MAIN)))


def with_own_step(host, train_step):
    model = small_model(host)
    own = type("Own", (library(host).Model,), {"train_step": train_step})
    model = own(model.inputs[0], model.outputs[0])
    model.compile(sam(host), "mse")
    return model


def gradients_of(model, x, y):
    if BACKEND == "torch":
        model.zero_grad()
        model.compute_loss(x, y, model(x, training=True)).backward()
        return [weight.value.grad for weight in model.trainable_variables]
    with support.tf.GradientTape() as tape:
        loss = model.compute_loss(x, y, model(x, training=True))
    return tape.gradient(loss, model.trainable_variables)


def step_on_variables(model, data, perturbs=True):
    gradients = gradients_of(model, *data)
    if perturbs:
        with model.optimizer.perturbed(gradients, model.trainable_variables):
            gradients = gradients_of(model, *data)
    model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return {"loss": 0.0}


def step_on_values(model, state, data, perturbs=True):
    import jax

    weights, others, optimizer_state, metrics = state
    x, y = data

    @jax.grad
    def gradients_at(weights):
        return ((model.stateless_call(weights, others, x)[0] - y) ** 2).mean()

    gradients = gradients_at(weights)
    if perturbs:
        gradients = gradients_at(
            model.optimizer.stateless_perturb(optimizer_state, gradients, weights)
        )
    weights, optimizer_state = model.optimizer.stateless_apply(optimizer_state, gradients, weights)
    return {"loss": 0.0}, (weights, others, optimizer_state, metrics)


@support.slow_after_the_first(KERAS_HOSTS)
def test_a_users_train_step_perturbs_calls_keras_or_raises(host):
    own_step = step_on_values if BACKEND == "jax" else step_on_variables
    expected = small_model(host, sam(host))
    fit(expected)
    for train_step in (own_step, lambda model, *a: super(type(model), model).train_step(*a)):
        model = with_own_step(host, train_step)
        fit(model)
        assert_close(model.get_weights(), expected.get_weights())
    with pytest.raises(RuntimeError, match="SAM has had no second pass"):
        fit(with_own_step(host, lambda *arguments: own_step(*arguments, perturbs=False)))


@support.needs_tensorflow
def test_it_refuses_variables_that_replicas_share():
    strategy = support.tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        weights, optimizer = support.variables("keras2", [[1.0]]), sam("keras2")
        with (
            pytest.raises(NotImplementedError, match="replicas share"),
            optimizer.perturbed([support.tensor([1.0])], weights),
        ):
            pass
