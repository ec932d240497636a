"""Muon's iteration and its period, against the same maths on singular values in NumPy."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    ON_TENSORFLOW,
    assert_close,
    assert_same,
    library,
    make,
    needs_tensorflow,
    space,
    values,
)
from tests.zoo import ways
from tests.zoo.exhibits import BACKEND
from tfa_optreg.rules import newton_schulz

MAIN = HOSTS[0]
KERAS = library(MAIN)
JORDANS = [(3.4445, -4.775, 2.0315)] * 5
ONE_FOR_EACH_STEP = [(3.3, -3.1, 0), (4.0, -2.8, 0.5), (2.4, -1.3, 0), (1.9, -1.3, 0.4)]


def orthogonal(matrix, steps=JORDANS):
    u, singular, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for a, b, c in steps:
        singular = a * singular + b * singular**3 + c * singular**5
    return (u * singular) @ vt


def assert_near(actual, expected, share=1e-4):
    assert np.linalg.norm(actual - expected) <= share * np.linalg.norm(expected)


# The iteration


def ill_conditioned(rows, columns, seed=0):
    """As a momentum is: its singular values span four powers of ten."""
    random = np.random.default_rng(seed)
    u, _, vt = np.linalg.svd(random.normal(size=(rows, columns)), full_matrices=False)
    matrix = (u * np.logspace(0, -4, min(rows, columns))) @ vt
    return (matrix / np.linalg.norm(matrix)).astype("float32")


@pytest.mark.parametrize("steps", [JORDANS, JORDANS[:1], JORDANS * 2, ONE_FOR_EACH_STEP], ids=len)
@pytest.mark.parametrize("shape", [(1, 7), (20, 20), (90, 24), (513, 515), (512, 800)], ids=str)
@pytest.mark.once
def test_the_iteration_in_float32(shape, steps):
    matrix = ill_conditioned(*shape)
    result = newton_schulz.iterated(matrix, steps)
    assert result.dtype == "float32"
    # Each step more than triples the rounding errors in weak directions.
    assert_near(result, orthogonal(matrix.astype("float64"), steps), 3e-3 if steps[5:] else 1e-4)


def test_a_stack_in_halves_on_this_backend(monkeypatch):
    monkeypatch.setattr(newton_schulz, "_FEWEST_ROWS_TO_HALVE", 5)
    stack = np.stack([ill_conditioned(12, 5, seed) for seed in (0, 1)])
    (result,) = values([newton_schulz.iterated(support.tensor(stack), JORDANS[:3])])
    assert_near(result, [orthogonal(matrix, JORDANS[:3]) for matrix in stack])


class Counted(np.ndarray):
    multiplications = 0

    def __matmul__(self, other):
        Counted.multiplications += self.size * other.shape[-1]
        return super().__matmul__(other)

    def __array_function__(self, *arguments):
        return super().__array_function__(*arguments).view(type(self))


class Rounding(Counted):
    """It multiplies as a TPU does, with operands in bfloat16."""

    def __matmul__(self, other):
        x, y = ((each.view("int32") + 2**15) & -(2**16) for each in map(np.asarray, (self, other)))
        return (x.view("float32") @ y.view("float32")).view(Rounding)


def test_rounded_products_take_no_shortcut(monkeypatch):
    """Steps on the Gram matrix would diverge."""
    monkeypatch.setattr(tfa.ops.products, "is_exact_on_cpu", lambda x: False)
    random = np.random.default_rng(0)
    matrix = (random.normal(size=(64, 1)) @ random.normal(size=(1, 256))).astype("float32")
    result = newton_schulz.iterated((matrix / np.linalg.norm(matrix)).view(Rounding), JORDANS * 2)
    assert np.linalg.norm(np.asarray(result), 2) < 1.3
    exact = ill_conditioned(8, 20)
    result = newton_schulz.iterated(exact, ONE_FOR_EACH_STEP)
    assert_near(result, orthogonal(exact, ONE_FOR_EACH_STEP))


def test_only_a_cpu_in_full_precision_counts_as_exact(monkeypatch):
    is_exact, x = tfa.ops.products.is_exact_on_cpu, support.tensor([1.0])
    assert is_exact(x) and not is_exact(tfa.ops.cast(x, "bfloat16"))
    if ON_TENSORFLOW:
        gpu = support.tf.config.LogicalDevice("/device:GPU:0", "GPU")
        monkeypatch.setattr(support.tf.config, "list_logical_devices", lambda: [gpu])
    elif BACKEND == "jax":
        monkeypatch.setattr("jax.default_backend", lambda: "tpu")
    else:
        rounding = mock.Mock(fp32_precision="bf16")
        monkeypatch.setattr("torch.backends.mkldnn.matmul", rounding)
    assert not is_exact(x)


@pytest.mark.parametrize(("columns", "cubes"), [(512, 12.5), (2048, 24.5)])
def test_the_iteration_multiplies_less_than_the_plain_one(columns, cubes):
    """That takes 15 and 45 times the cube of the rows."""
    Counted.multiplications = 0
    newton_schulz.iterated(np.zeros((512, columns), "float32").view(Counted), JORDANS)
    assert Counted.multiplications == cubes * 512**3


def test_coefficients_for_each_step_survive_a_config():
    given = make("Muon", MAIN, lr=1, ns_steps=4, ns_coeffs=np.array(ONE_FOR_EACH_STEP))
    optimizer = type(given).from_config(given.get_config())
    weight, gradient = support.variable(MAIN, np.zeros((6, 4), "float32")), GRADIENTS[0][0]
    ways.cheaply(optimizer, [weight], [[support.tensor(gradient)]])
    assert_near(-values([weight])[0], orthogonal(gradient, ONE_FOR_EACH_STEP))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ns_coeffs": ONE_FOR_EACH_STEP}, "ns_steps must be 4"),
        ({"ns_coeffs": [(1, 2)] * 5}, "ns_coeffs must be"),
        *(
            ({"period": bad}, r"period must be a whole number in \[1, 256\]")
            for bad in (0, -4, 2.5, 257, True, None, "often", float("nan"), lambda: 2)
        ),
        ({"overrides": {"kernel": {"period": 0}}}, "In overrides.*period must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make("Muon", MAIN, **arguments)


# The period

SHAPES = {"a/kernel": (6, 4), "b/kernel": (6, 4), "c/kernel": (3, 8), "c/bias": (8,)}
_random = np.random.default_rng(0)
START = [_random.normal(size=shape).astype("float32") for shape in SHAPES.values()]
GRADIENTS = [
    [size * _random.normal(size=shape).astype("float32") for shape in SHAPES.values()]
    for size in (1, 0.2, 3, 1, 0.5, 2, 1, 0.1)
]
ARGUMENTS = {"momentum": 0.6, "weight_decay": 0.3}


def rate_at(done):
    return 0.1 * 0.8**done


def expected_matrix(index, period, wait, beta_2=None):
    weight, m, v = START[index].astype("float64"), 0, 0
    momentum = max(ARGUMENTS["momentum"], 1 - 1 / period)
    for done, gradients in enumerate(GRADIENTS):
        gradient = gradients[index]
        m = momentum * m + (1 - momentum) * gradient
        if done % period != wait:
            continue
        ahead = momentum * m / (1 - momentum ** (done + 2))
        ahead += (1 - momentum) * gradient / (1 - momentum ** (done + 1))
        x = orthogonal(ahead) * max(1, weight.shape[1] / weight.shape[0]) ** 0.5
        if beta_2:
            v = beta_2 * v + (1 - beta_2) * np.mean(x**2, 0)
            x = x / v**0.5 * np.linalg.norm(x) / np.linalg.norm(x / v**0.5)
        rate = rate_at(done) * min(done + 1, period) ** 0.75
        weight = weight - rate * (x + ARGUMENTS["weight_decay"] * weight)
    return weight


def trained(way, rule="Muon", host=MAIN, gradients=GRADIENTS, **arguments):
    weights = support.variables(host, [array.copy() for array in START], SHAPES)
    schedule = library(host).optimizers.schedules.ExponentialDecay(0.1, 1, 0.8)
    optimizer = make(rule, host, learning_rate=schedule, **ARGUMENTS | arguments)
    way(optimizer, weights, [list(map(support.tensor, step)) for step in gradients])
    return values(weights)


def assert_follows_numpy(weights, periods, waits, **more):
    for index, (period, wait) in enumerate(zip(periods, waits, strict=True)):
        expected = expected_matrix(index, period, wait, **more)
        assert_near(weights[index] - START[index], expected - START[index])


def each_way():
    yield pytest.param(ways.cheaply, {}, id="usual")
    if ON_TENSORFLOW:
        yield pytest.param(ways.eagerly_or_traced, {"jit_compile": "native"}, id="in a graph")
        yield pytest.param(ways.inside_xla, {}, id="inside XLA", marks=pytest.mark.slow)


@pytest.mark.parametrize(("way", "arguments"), list(each_way()))
def test_matrices_take_turns_and_vectors_step_as_ever(way, arguments):
    weights = trained(way, "NorMuon", period=3, beta_2=0.7, **arguments)
    assert_follows_numpy(weights, periods=[3, 3, 3], waits=[0, 2, 1], beta_2=0.7)
    assert_close(weights[3:], trained(ways.cheaply, jit_compile=False)[3:])


@support.slow_after_the_first(HOSTS)
def test_periods_by_override(host):
    overrides = {"a/": {"period": 1}, "c/": {"period": 2}}
    weights = trained(ways.cheaply, host=host, period=4, overrides=overrides, jit_compile=False)
    assert_follows_numpy(weights, periods=[1, 4, 2], waits=[0, 0, 0])


def test_only_whole_cycles_and_finite_batches_count():
    spoiled = [np.nan * gradient for gradient in GRADIENTS[0]]
    halves = [[factor * each for each in step] for step in GRADIENTS for factor in (0.5, 1.5)]
    halves.insert(3, spoiled)
    options = {"gradient_accumulation_steps": 2, "skip_nonfinite": True, "jit_compile": False}
    weights = trained(ways.cheaply, gradients=halves, period=3, **options)
    assert_follows_numpy(weights, periods=[3, 3, 3], waits=[0, 2, 1])


def test_a_subclass_may_name_its_arguments_freely():
    @dataclasses.dataclass(frozen=True)
    class Own(tfa.rules.Muon):
        batches: int = 1000
        is_turn: bool = False

    tfa.register_optimizer(Own)
    weights = trained(ways.cheaply, "Own", period=3, jit_compile=False)
    assert_follows_numpy(weights, periods=[3, 3, 3], waits=[0, 2, 1])


def test_a_transform_that_sets_the_decay_apart_changes_nothing_else():
    class Idle(tfa.transforms.Transform):
        def on_decay(self, factor, context):
            return factor, {}

    weights = trained(ways.cheaply, period=3, transforms=[Idle()], jit_compile=False)
    assert_follows_numpy(weights, periods=[3, 3, 3], waits=[0, 2, 1])


def moved_in_each_step(optimizer, weights, steps):
    """Each step lists the indices of the weights that get a gradient."""
    found = []
    for indices in steps:
        before = [np.array(value) for value in values(weights)]
        chosen = [weights[index] for index in indices]
        support.step(optimizer, [np.ones(each.shape, "float32") for each in chosen], chosen)
        pairs = enumerate(zip(before, values(weights), strict=True))
        found.append([index for index, (old, new) in pairs if (old != new).any()])
    return found


def test_small_matrices_share_a_turn_and_a_large_one_has_its_own():
    arrays = [np.zeros((size, size), "float32") for size in (12, 4, 4, 4)]
    weights = support.variables(MAIN, arrays)
    optimizer = make("Muon", MAIN, period=2, jit_compile=False)
    assert moved_in_each_step(optimizer, weights, [range(4)] * 4) == [[0], [1, 2, 3]] * 2


def test_few_matrices_are_spread_over_the_period():
    weights = support.variables(MAIN, [np.zeros((4, 4), "float32") for _ in range(2)])
    optimizer = make("Muon", MAIN, period=4, jit_compile=False)
    assert moved_in_each_step(optimizer, weights, [[0, 1]] * 4) == [[0], [], [1], []]


def test_a_matrix_counts_only_its_own_batches():
    """By the optimizer's count, a GAN's generator might never have a turn."""
    weights = support.variables(MAIN, [np.zeros((4, 4), "float32") for _ in range(2)])
    optimizer = make("Muon", MAIN, period=2, jit_compile=False)
    optimizer.build(weights)
    moved = moved_in_each_step(optimizer, weights, [[0], [1]] * 3)
    assert moved == [[0], [], [], [1], [0], []]


def test_the_iteration_runs_only_at_a_turn(monkeypatch):
    """Compiled code keeps a callback in its branch, as it does the products."""
    calls = []

    def noted(x, steps):
        if BACKEND == "jax":
            import jax

            jax.debug.callback(lambda: calls.append(1))
        elif ON_TENSORFLOW:
            support.tf.numpy_function(lambda: calls.append(1), [], [])
        else:
            calls.append(1)
        return x

    monkeypatch.setattr(newton_schulz, "iterated", noted)
    trained(ways.in_a_trace, period=4, jit_compile=False)
    assert len(calls) == 6  # Three matrices, twice in eight steps.


@support.needs_loops
def test_a_resting_matrix_is_a_native_loop():
    optimizer, weight = make("NorMuon", MAIN, period=2), support.variable(MAIN, START[0])
    for expected in ({"xla"}, {"loops"}):
        with support.engines_used() as used:
            support.step(optimizer, GRADIENTS[0][:1], [weight])
        assert used.for_updates == expected


def test_matrices_of_one_shape_are_iterated_as_one_stack():
    spy = mock.patch.object(newton_schulz, "iterated", side_effect=lambda x, steps: x)
    with spy as iterated:
        trained(ways.cheaply, gradients=GRADIENTS[:1], ns_steps=17)  # No other test's code serves.
    assert iterated.call_count == 2


# In a model

X = np.random.default_rng(1).normal(size=(24, 8)).astype("float32")


def compiled(optimizer, width=8, **more):
    layers = [KERAS.layers.Dense(width, "tanh", name=name) for name in "abc"]
    model = KERAS.Sequential([KERAS.Input((8,)), *layers, KERAS.layers.Dense(8, name="head")])
    random = np.random.default_rng(0)
    model.set_weights([0.2 * random.normal(size=each.shape) for each in model.get_weights()])
    model.compile(optimizer, "mse", **more)
    return model


def fit(model):
    """Six batches."""
    model.fit(X, X, batch_size=4, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.slow
def test_it_resumes_in_mid_period(tmp_path):
    inner = make("NorMuon", MAIN, lr=0.05, period=4, exclude_layers="@head", state_dtype="int8")
    model = compiled(space(MAIN).Lookahead(inner, 5), width=64)
    fit(model)
    model.save(str(tmp_path / "model.keras"))
    assert_same(fit(KERAS.models.load_model(str(tmp_path / "model.keras"))), fit(model))


@pytest.mark.parametrize(("saved", "loading"), [(1, 2), (200, 2), (3, 1)])
def test_state_moves_to_another_period(saved, loading):
    weights = support.variables(MAIN, [array.copy() for array in START[:1]])
    old, new = (make("Muon", MAIN, period=each, jit_compile=False) for each in (saved, loading))
    moved_in_each_step(old, weights, [[0]])
    new.build(weights)
    new.set_weights(old.get_weights())
    assert_same(*(values([each.get_slot(weights[0], "m")]) for each in (old, new)))
    assert [0] in moved_in_each_step(new, weights, [[0]] * 3)


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.once
def test_replicas_take_the_same_turns(mirrored):
    with mirrored.scope():
        model = compiled(make("Muon", MAIN, lr=0.05, period=4))
    expected = fit(compiled(make("Muon", MAIN, lr=0.05, period=4), run_eagerly=True))
    fit(model)
    copies = [mirrored.experimental_local_results(getattr(w, "_value", w)) for w in model.weights]
    for on_one_replica in zip(*copies, strict=True):
        assert_close(values(on_one_replica), expected, 1e-3)


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.once
def test_a_v1_graph():
    v1 = support.tf.compat.v1
    with support.tf.Graph().as_default(), v1.Session() as session:
        weights = support.variables("v1", START, SHAPES)
        gradients = [v1.placeholder("float32", shape) for shape in SHAPES.values()]
        optimizer = make("Muon", "v1", learning_rate=rate_at, period=3, **ARGUMENTS)
        train = optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))
        session.run(v1.global_variables_initializer())
        for step in GRADIENTS:
            session.run(train, dict(zip(gradients, step, strict=True)))
        assert_follows_numpy(session.run(weights), periods=[3, 3, 3], waits=[0, 2, 1])
