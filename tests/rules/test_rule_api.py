"""What the guide promises to those who write rules, and the built-in rules on real layers."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    NEW_HOSTS,
    assert_close,
    assert_same,
    library,
    needs_tensorflow,
    space,
    step,
    values,
)
from tfa_optreg import ops

MAIN = HOSTS[0]
MATRIX = np.random.RandomState(0).normal(size=(3, 4, 2)).astype("float32")


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions_are_numpy_s(name, axis, keepdims):
    expected = getattr(np, name)(MATRIX, axis, keepdims=keepdims)
    for x in (MATRIX, support.tensor(MATRIX)):
        result = support.as_numpy(getattr(ops, name)(x, axis, keepdims))
        assert result.shape == expected.shape
        assert_close([result], [expected])


def test_the_other_functions():
    x = support.tensor([0.5, 1.5, -2.6, np.inf])
    results = values([ops.round(x), ops.isfinite(x), ops.ones_like(x), ops.eye(2, x)])
    assert_same(results, [[0, 2, -3, np.inf], [1, 1, 1, 0], [1] * 4, np.eye(2)])


def test_random_numbers_have_their_distribution_and_are_the_same_in_every_library():
    like = np.zeros((200, 500), "float32")
    first, second, uniform = (
        ops.random_normal(like, 1),
        ops.random_normal(like, 2),
        ops.random_uniform(like, 1),
    )
    assert_close(
        [first.mean(), first.std(), (first**4).mean() / 3, uniform.mean()], [0, 1, 1, 0.5], 0.015
    )
    assert (
        max(
            abs(np.mean(first * other))
            for other in (second, np.roll(first, 1), np.roll(first, 1, 0))
        )
        < 0.015
    )
    assert_close(values([ops.random_normal(support.tensor(like), 1)]), [first], 1e-4)


@dataclass(frozen=True)
class Noisy(tfa.Rule):
    seed: tfa.Seed = 0

    def update(self, weight, gradient, state, step):
        return ops.random_normal(weight, self.seed), {}


@pytest.mark.parametrize("host", HOSTS)
def test_randomness_depends_on_the_seed_the_step_and_the_variable_and_resumes(host):
    def draws(seed, resumes=False):
        optimizer, weights = (
            tfa.create_optimizer(Noisy, host=host, seed=seed),
            support.variables(host, [MATRIX] * 2),
        )
        step(optimizer, [MATRIX] * 2, weights)
        first = values(weights)
        if resumes:
            saved, optimizer = (
                optimizer.get_weights(),
                type(optimizer).from_config(optimizer.get_config()),
            )
            optimizer.set_weights(saved)
            weights = support.variables(host, first, "xy")
        step(optimizer, [MATRIX] * 2, weights[::-1])
        return first + values(weights)

    assert_same(draws(3, resumes=True), draws(3))
    assert len({draw.tobytes() for draw in draws(3) + draws(4)}) == 8


def counting(slot):
    """A rule that moves each row by how often it has been seen."""

    @dataclass(frozen=True)
    class Counting(tfa.Rule):
        def slots(self):
            return [slot]

        def update(self, weight, gradient, state, step):
            return weight + ops.reshape(state["n"] + 1, (-1, 1)), {"n": state["n"] + 1}

    return tfa.create_optimizer(Counting, host=MAIN, lazy_update=True)


@needs_tensorflow
@pytest.mark.parametrize(
    "slot", [tfa.Slot("n", axes=(0,)), tfa.Slot("n", (3,)), tfa.Slot("n", (3, 1))]
)
def test_a_slot_for_each_row_follows_the_rows(slot):
    optimizer, table = counting(slot), support.variable(MAIN, np.zeros((3, 2), "float32"))
    for rows in ([2], [2, 0, 1], [1, 2]):
        step(optimizer, [(np.ones((len(rows), 2), "float32"), rows)], [table])
    assert values([table])[0][:, 0].tolist() == [1, 3, 6]


@needs_tensorflow
def test_shapes_that_cannot_be_handled_are_refused():
    table, gradient = (
        support.variable(MAIN, np.zeros((3, 3), "float32")),
        (np.ones((3, 3), "float32"), [2, 0, 1]),
    )
    for slot, message in (
        (tfa.Slot("n", (3,)), "cannot tell whether"),
        (tfa.Slot("n", axes=(2,)), "keeps axes"),
        (tfa.Slot("n", (), "weight"), "starts as the weight"),
    ):
        with pytest.raises(ValueError, match=message):
            step(counting(slot), [gradient], [table])

    class Shared(Noisy):
        def shared_slots(self):
            return [tfa.Slot("n", (3,))]

    with pytest.raises(ValueError, match="A shared slot is one number"):
        tfa.create_optimizer(Shared)


@pytest.mark.usefixtures("by_xla")
def test_what_a_rule_knows_of_a_variable_stays_out_of_its_config():
    @dataclass(frozen=True)
    class Knowing(tfa.Rule):
        def for_variable(self, path, shape):
            return self.knowing(sign=-1 if "bias" in path else 1)

        def update(self, weight, gradient, state, step):
            return weight + self.sign * self.variable_shape[0], {}

    optimizer, weights = (
        tfa.create_optimizer(Knowing, host=MAIN),
        support.variables(MAIN, [[0.0] * 2] * 2, ["a/bias", "a/w"]),
    )
    step(optimizer, [[0.0] * 2] * 2, weights)
    assert_same(values(weights), [[-2, -2], [2, 2]])
    assert not {"sign", "variable_shape"} & optimizer.get_config().keys()


@needs_tensorflow
@pytest.mark.parametrize("name", ["SM3", "Adafactor", "RowwiseAdagrad"])
def test_under_xla_reductions_along_axes_leave_out_the_padding(name):
    def trained_with(jit_compile):
        optimizer, table = (
            support.make(name, MAIN, lr=0.1, lazy_update=True),
            support.variable(MAIN, MATRIX),
        )
        apply = support.tf.function(
            lambda *gradient: step(optimizer, [gradient], [table]), jit_compile=jit_compile
        )
        for rows in ([2, 0, 2], [1, 1, 1], [0, 1, 0]):
            apply(support.tf.constant(np.sin(MATRIX + sum(rows))), support.tf.constant(rows))
        return values([table])

    assert_close(trained_with(True), trained_with(False))


def moved(optimizer, weight, gradient):
    before = values([weight])[0]
    step(optimizer, [gradient.reshape(before.shape)], [weight])
    return np.ravel(values([weight])[0] - before)


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize("name", ["Muon", "ConditionalGradient"])
@pytest.mark.filterwarnings("ignore:This .* has trained none")
def test_real_layers_are_seen_as_their_matrices_and_vectors(host, name):
    layers, x = library(host).layers, library(host).Input((5, 5, 6))
    attention = layers.MultiHeadAttention(2, 4)
    grouped = getattr(layers, "GroupQueryAttention", None)
    parts = [
        attention,
        layers.DepthwiseConv2D(3, name="mixer"),
        layers.Conv2D(1, 2),
        layers.EinsumDense("abcd,def->abcef", (4, 4, 2, 3), name="odd"),
    ]
    flat = layers.Reshape((25, 6))(x)
    outputs = [attention(flat, flat), parts[1](x), parts[2](x), parts[3](x[:, :4, :4])]
    model = library(host).Model(
        x, outputs + ([grouped(4, 2, 1)(flat, flat)] if grouped else []), name="embedding_net"
    )
    real = {
        (6, 2, 4): (6, 8),
        (6, 1, 4): (6, 4),
        (2, 4, 6): (8, 6),
        (3, 3, 6, 1): (9, 6),
        (2, 2, 6, 1): (24, 1),
        (6, 2, 3): (6, 6),
    }
    arguments = {"ord": "nuclear", "lambda_": 1.0} if name == "ConditionalGradient" else {}
    model.compile(support.make(name, host, lr=0.5, input_axes={"odd": 0}, **arguments))
    for weight in model.weights:
        shape = real.get(tuple(weight.shape), (int(np.prod(weight.shape)),))
        gradient = np.random.RandomState(0).normal(size=shape).astype("float32")
        plain = support.variable(host, values([weight])[0].reshape(shape))
        alone = support.make(name, host, lr=0.5, jit_compile=False, **arguments)
        assert_close(
            [moved(model.optimizer, weight, gradient)],
            [moved(alone, plain, gradient)],
            1e-4,
        )


@pytest.mark.parametrize("name", ["SOAP", "Adafactor", "SM3"])
def test_rules_that_work_axis_by_axis_fit_an_attention_kernel(name):
    target = np.random.RandomState(1).normal(size=MATRIX.shape).astype("float32")
    optimizer, weight = (
        support.make(name, MAIN, lr=0.2),
        support.variable(MAIN, MATRIX, "query/kernel"),
    )
    for _ in range(40):
        step(optimizer, [values([weight])[0] - target], [weight])
    assert np.mean((values([weight])[0] - target) ** 2) < 0.3 * np.mean((MATRIX - target) ** 2)


@pytest.mark.parametrize("host", HOSTS)
def test_a_plain_name_gives_ours_only_where_it_would_have_raised(host):
    assert not type(tfa.create_optimizer("adadelta", 0.1, host=host)).__module__.startswith(
        "tfa_optreg"
    )
    assert (
        type(tfa.create_optimizer("adadelta", 0.1, host=host, lazy_update=True))
        is space(host).Adadelta
    )
    assert tfa.create_optimizer("momentum", 0.1, host=host, skip_nonfinite=True).get_config()[
        "momentum"
    ] == pytest.approx(0.9)
    with pytest.raises(TypeError, match="takes no argument 'lazy'"):
        tfa.create_optimizer("adadelta", 0.1, host=host, lazy=True)
    if host in NEW_HOSTS:  # The decay keeps the meaning that the name has there.
        made = tfa.create_optimizer("adamw", host=host, state_dtype="int8")
        assert (type(made), made.weight_decay) == (space(host).Adam, 0.004)
    else:
        assert type(tfa.create_optimizer("lion", host=host)) is space(host).Lion


@needs_tensorflow
def test_plain_sgd_touches_only_the_batch():
    tf, optimizer, table = (
        support.tf,
        space(MAIN).SGD(),
        support.variable(MAIN, np.ones((1000, 4), "float32")),
    )
    graph = (
        tf.function(lambda: step(optimizer, [(np.ones((2, 4), "float32"), [1, 1])], [table]))
        .get_concrete_function()
        .graph
    )
    assert not [op for op in graph.get_operations() for out in op.outputs if out.shape == [1000, 4]]


@pytest.mark.filterwarnings("ignore:This CPU seems")
def test_muon_in_bfloat16_takes_nearly_the_same_steps():
    gradients, results = np.random.default_rng(0).standard_normal((3, 8, 16), "float32"), []
    for dtype in (None, " BFloat16"):
        optimizer = support.make("Muon", MAIN, learning_rate=1, ns_dtype=dtype)
        weight = support.variable(MAIN, np.zeros((8, 16), "float32"))
        for gradient in gradients:
            step(optimizer, [gradient], [weight])
        results += values([weight])
    # The iteration magnifies rounding: in NumPy, rounding each operation to bfloat16 changes its
    # result by 3 to 10%.
    assert 1e-4 < np.linalg.norm(results[1] - results[0]) / np.linalg.norm(results[0]) < 0.15


@pytest.mark.parametrize(
    ("own", "moves"), [("set", [0.5, 0.5]), ("scaled", [0.25, 1]), ("schedule", [0, 1])]
)
def test_an_argument_that_a_rule_gives_one_variable_counts(own, moves):
    @dataclass(frozen=True)
    class Own(tfa.Rule):
        learning_rate: tfa.Rate = 1.0

        def for_variable(self, path, shape):
            rates = {
                "set": 0.5,
                "scaled": self.learning_rate / 4,
                "schedule": tfa.schedules.WarmUp(1.0, 1),
            }
            return (
                dataclasses.replace(self, learning_rate=rates[own]) if path.endswith("a") else self
            )

        def update(self, weight, gradient, state, step):
            return weight - self.learning_rate * gradient, {}

    optimizer, weights = (
        tfa.create_optimizer(Own, host=HOSTS[0]),
        support.variables(HOSTS[0], [0.0, 0.0]),
    )
    for rate in (1, 4):
        optimizer.learning_rate = rate
        support.step(optimizer, [-1.0, -1.0], weights)
    assert support.values(weights) == [sum(moves), 5]


@pytest.mark.parametrize(("limit", "bound"), [(min, 1e-3), (max, 1e-5)])
def test_a_cap_or_floor_on_one_variable_s_rate_raises_because_it_cannot_follow(limit, bound):
    @dataclass(frozen=True)
    class Bounded(tfa.Rule):
        learning_rate: tfa.Rate = 1e-3

        def for_variable(self, path, shape):
            return dataclasses.replace(self, learning_rate=limit(self.learning_rate, bound))

        def update(self, weight, gradient, state, step):
            return weight - self.learning_rate * gradient, {}

    with pytest.raises(ValueError, match="neither sets learning_rate nor scales it"):
        tfa.create_optimizer(Bounded, host=HOSTS[0]).build(support.variables(HOSTS[0], [0.0]))


@pytest.mark.parametrize(
    ("pct_start", "rates"),
    [
        (0.0, [0.9755284, 0.5000020, 4e-6]),
        (0.05, [0.9931807, 0.5412915, 4e-6]),
        (1.0, [0.04, 0.4366489, 1]),
    ],
)
def test_one_cycle_has_pytorch_s_numbers_at_the_edges(pct_start, rates):
    schedule = tfa.schedules.OneCycle(1, 10, pct_start)
    support.assert_close(support.values([schedule(step) for step in (0, 4, 9)]), rates)
