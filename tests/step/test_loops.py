"""Native loops against the plain engine: on random rules, odd sizes and odd numbers."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.step.random_rules import RandomRule
from tests.support import HOSTS, assert_close, assert_same, make, state, step, values, variable
from tfa_optreg import ops

tf = pytest.importorskip("tensorflow")
pytestmark = support.needs_loops
MAIN = HOSTS[0]

# Around the lanes, a short row and a chunk.
ODD_SHAPES = [(), (1,), (15,), (16,), (1025,), (1, 17), (17, 1), (5, 13), (3, 1031), (2, 3, 17)]
SEVERAL_CHUNKS = [(2**15 + 1,), (1200, 67)]

TINY, HUGE = np.finfo("float32").tiny, np.finfo("float32").max
# Twice: for a loop's full lanes, and for the elements that are left.
EXTREMES = [np.nan, np.inf, -np.inf, HUGE, -HUGE, TINY, TINY / 4, -TINY / 4]
SPECIAL = np.float32([*EXTREMES, 0, -0.0, 1e-20, 1, -2.5, 0.5, 3.5, *EXTREMES])


def trained(optimizer, starts, steps):
    weights = [variable(MAIN, np.array(start), f"w{index}") for index, start in enumerate(starts)]
    for gradients in steps:
        step(optimizer, gradients, weights)
    return values(weights) + state(optimizer)


def both_ways(rule, starts, steps, is_expressible=True, **arguments):
    """The weights and the state by loops, and by the plain engine."""

    def created(**more):
        name = f"tfa_optreg>{rule}" if isinstance(rule, str) else rule
        return tfa.create_optimizer(name, host=MAIN, **arguments, **more)

    # Without XLA, what loops cannot express has the plain engine's very bits.
    with support.without("xla"), support.engines_used() as used:
        by_loops = trained(created(), starts, steps)
    assert used.for_updates == ({"loops"} if is_expressible else {"plain"})
    return by_loops, trained(created(jit_compile=False), starts, steps)


def normal(shapes, seed, dtype="float32"):
    random = np.random.default_rng(seed)
    return [np.array(random.normal(size=shape), dtype) for shape in shapes]


def rule_of(function):
    @dataclasses.dataclass(frozen=True)
    class Given(tfa.Rule):
        def update(self, weight, gradient, state, step):
            return function(weight, gradient), {}

    return Given


def seeds(quick, in_all):
    later = [pytest.param(seed, marks=support.SLOW_ONCE) for seed in range(quick, in_all)]
    return pytest.mark.parametrize("seed", [*range(quick), *later])


@seeds(3, 30)
def test_random_rules_on_odd_sizes(seed):
    shapes = ODD_SHAPES[seed % 2 :: 2] + SEVERAL_CHUNKS
    dtype, tolerance = ("float64", 1e-11) if seed % 3 == 2 else ("float32", 2e-5)
    starts, *steps = (normal(shapes, seed + each, dtype) for each in range(4))
    results = both_ways(RandomRule, starts, steps, recipe=str(seed))
    assert_close(*results, tolerance)


@seeds(2, 12)
def test_random_rules_on_repeated_rows(seed):
    random = np.random.default_rng(seed)
    shape = [(50, 13), (40,), (3000, 67)][seed % 3]
    steps = []
    for count in (1, 2 * shape[0], 9):
        rows = random.integers(0, shape[0], count).astype(["int32", "int64"][seed % 2])
        steps.append([(normal([(count, *shape[1:])], count)[0], rows)])
    results = both_ways(RandomRule, normal([shape], 0), steps, recipe=str(seed), lazy_update=True)
    assert_close(*results, 2e-5)


@pytest.mark.parametrize("name", ["LazyAdam", "NovoGrad", "RowwiseAdagrad", "SM3", "LAMB"])
def test_a_gradient_without_rows(name):
    some, none = ((np.ones((count, 3), "f"), np.arange(count)) for count in (2, 0))
    results = both_ways(name, normal([(5, 3)], 0), [[some], [none], [some]], lazy_update=True)
    assert_close(*results)


EXACT = {
    "arithmetic": lambda x, y: (x + y) * y - x / y,
    "product": lambda x, y: x * y,
    "roots": lambda x, y: ops.sqrt(x) + ops.zeros_like(y),
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "clip": lambda x, y: ops.clip(x, -1.0, 1.0) * 1,
    "sign": lambda x, y: ops.sign(x),
    "rounding": lambda x, y: ops.round(x) + ops.floor(y),
    "finite": lambda x, y: ops.where(ops.isfinite(x), y, 7.0),
    "comparing": lambda x, y: sum(
        2.0**index * ops.cast(flag, "float32")
        for index, flag in enumerate([x < y, x <= y, x > y, x >= y, ops.equal(x, y), x != y])
    ),
    "bfloat16": lambda x, y: ops.cast(ops.cast(x * 1.003, "bfloat16"), "float32"),
    "float16": lambda x, y: ops.cast(ops.cast(x * 1.003, "float16"), "float32"),
    "highest": lambda x, y: ops.zeros_like(y) + ops.max(x, 1, keepdims=True),
    "lowest": lambda x, y: ops.zeros_like(y) + ops.min(x, 0, keepdims=True),
    "total": lambda x, y: ops.zeros_like(y) + ops.sum(ops.clip(x, -4.0, 4.0), 1, keepdims=True),
}
CLOSE = {
    "exp": lambda x, y: ops.exp(x),
    "tanh": lambda x, y: ops.tanh(x),
    "log": lambda x, y: ops.log(x * 1),
    "remainder": lambda x, y: ops.clip(x, -9.0, 9.0) * 1 % -2.0 + ops.clip(y, -9.0, 9.0) // 2.0,
}


@pytest.mark.parametrize("name", EXACT | CLOSE)
def test_nan_infinity_and_subnormals_behave_as_in_the_plain_rule(name):
    weight, other = np.meshgrid(SPECIAL, SPECIAL, indexing="ij")
    function = (EXACT | CLOSE)[name]

    @dataclasses.dataclass(frozen=True)
    class OnSlot(tfa.Rule):  # The gradient would be capped.
        def slots(self):
            return [tfa.Slot("other")]

        def update(self, weight, gradient, state, step):
            return function(weight, state["other"]), {}

    results = []
    for jit_compile in (True, False):
        optimizer = tfa.create_optimizer(OnSlot, host=MAIN, jit_compile=jit_compile)
        moved = variable(MAIN, weight)
        optimizer.build([moved])
        optimizer.get_slot(moved, "other").assign(other)
        with support.engines_used() as used:
            step(optimizer, [np.zeros_like(weight)], [moved])
        assert used.at_all == {"loops" if jit_compile else "plain"}
        results.append(values([moved])[0])
    # Choosing between subnormals may give either or 0, as it does between TensorFlow's own ops.
    chooses = name in ("maximum", "minimum", "highest", "lowest")
    np.testing.assert_allclose(*results, rtol=1e-6 * (name in CLOSE), atol=TINY / 2 * chooses)


@pytest.mark.parametrize("name", ["Adam", "Lion", "NovoGrad", "Yogi"])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_special_gradients(name, state_dtype):
    gradient = np.resize(SPECIAL, (16, 64))
    finite = np.where(np.isfinite(gradient), gradient, 1)
    steps = [[finite], [finite[::-1]], [gradient]]
    results = both_ways(name, normal([(16, 64)], 0), steps, state_dtype=state_dtype)
    by_loops, plain = (result[0] for result in results)
    np.testing.assert_allclose(by_loops, plain, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("stochastic_rounding", [False, True])
@pytest.mark.filterwarnings("ignore:.*rounded away")
def test_narrow_weights_get_the_same_bits(dtype, stochastic_rounding):
    starts, *steps = (
        normal([(37, 65)], seed, tf.as_dtype(dtype).as_numpy_dtype) for seed in (0, 1)
    )
    arguments = {"stochastic_rounding": stochastic_rounding, "momentum": 0.9}
    assert_same(*both_ways("SGD", starts, steps * 3, **arguments))


@pytest.mark.parametrize("shape", [(16, 64), (9, 130), (3, 1031), (2, 2, 8, 40)])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_small_state_gets_the_same_bits(shape, state_dtype):
    starts, *steps = (normal([shape], seed) for seed in range(4))
    by_loops, plain = both_ways("Adam", starts, steps, state_dtype=state_dtype)
    assert_same(by_loops[1:], plain[1:])
    assert_close(by_loops[:1], plain[:1], 1e-6)


@pytest.mark.parametrize("shape", [(40, 64), (40, 1024), (40, 3, 256)])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_small_state_gets_the_same_bits_in_a_lazy_step(shape, state_dtype):
    rows = [[39, 3, 3, 0], [5, 39, 17, 3]]
    steps = [[(normal([(4, *shape[1:])], seed)[0], rows[seed % 2])] for seed in range(3)]
    by_loops, plain = both_ways("LazyAdam", normal([shape], 0), steps, state_dtype=state_dtype)
    assert_same(by_loops[1:], plain[1:])
    assert_close(by_loops[:1], plain[:1], 1e-6)


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    shapes = [(1500, 701), (2**20 + 3,), (5,)]
    starts, *steps = (normal(shapes, seed) for seed in range(3))
    # A thread that kept subnormals would move these.
    starts[1][:] = steps[0][1][:] = steps[1][1][:] = TINY / 4
    results = []
    for count in (1, 2, 7):
        monkeypatch.setattr(
            "tfa_optreg.backends.tensorflow.native.op.RegisteredOp.threads", lambda _, n=count: n
        )
        optimizer = make("LAMB", MAIN, transforms=[tfa.transforms.Centralize()])
        results.append(trained(optimizer, starts, steps))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_a_long_sum_does_not_drift():
    weight = variable(MAIN, np.zeros((2, 2**22), "float32"))
    rule = rule_of(lambda weight, gradient: weight + ops.mean(gradient, 1, keepdims=True))
    step(tfa.create_optimizer(rule, host=MAIN), [np.full(weight.shape, 0.1, "f")], [weight])
    assert values([weight])[0][:, 0] == pytest.approx(0.1, rel=1e-6)


BEYOND_LOOPS = {
    "product": lambda weight, gradient: weight - gradient @ weight,
    "transpose": lambda weight, gradient: weight - ops.transpose(gradient),
    "rows as columns": lambda weight, gradient: weight - ops.sum(gradient, 1),
    "reversed": lambda weight, gradient: weight - gradient[::-1],
    "one row": lambda weight, gradient: weight - gradient[0],
    "numpy": lambda weight, gradient: weight - gradient * np.arange(4, dtype="float32"),
    "tensorflow": lambda weight, gradient: weight - tf.nn.relu(gradient),
    "constant": lambda weight, gradient: weight - tf.constant(0.5) * gradient,
    "bfloat16 constant": lambda w, g: (
        w - ops.cast(ops.ones_like(ops.cast(g, "bfloat16")), "float32")
    ),
    "unknown type": lambda w, g: w - ops.cast(ops.cast(ops.abs(g) * 9, "uint32"), "float32"),
    "is_tensor": lambda w, g: w - (tf.nn.relu(g) if tf.is_tensor(g) else g),
    "isinstance": lambda w, g: w - (tf.nn.relu(g) if isinstance(g, tf.Tensor) else g),
    "hasattr": lambda w, g: w - (g if hasattr(g, "device") else -g),
    "cond": lambda w, g: ops.cond(ops.sum(g) > 0, lambda: w - g, lambda: w + g),
}


@pytest.mark.parametrize("name", BEYOND_LOOPS)
def test_what_no_loop_can_express_falls_back(name):
    starts, *steps = (normal([(4, 4)], seed) for seed in range(3))
    assert_same(*both_ways(rule_of(BEYOND_LOOPS[name]), starts, steps, is_expressible=False))


def test_an_empty_variable_takes_part_in_tasks_outside_a_step():
    optimizer = make("SGD", MAIN, lr=1.0, use_ema=True)
    weights = [variable(MAIN, np.zeros((0, 3), "f"), "empty"), variable(MAIN, [1.0])]
    for _ in range(2):
        step(optimizer, [np.zeros((0, 3), "f"), [1.0]], weights)
    optimizer.finalize_variable_values(weights)
    assert values(weights)[1] > -1


def test_a_gradient_of_flags_falls_back():
    steps = [[np.ones((4, 20), bool)]]
    assert_same(*both_ways("SGD", normal([(4, 20)], 0), steps, is_expressible=False))


def test_a_failed_attempt_leaves_no_effect_of_the_rule_s_behind():
    calls = tf.Variable(0)

    def counting(weight, gradient):
        calls.assign_add(1)
        return weight - tf.nn.relu(gradient)

    step(tfa.create_optimizer(rule_of(counting), host=MAIN), [[1.0]], [variable(MAIN, [1.0])])
    assert calls == 1


def test_a_rule_s_own_error_reaches_the_user():
    optimizer = tfa.create_optimizer(rule_of(lambda weight, gradient: {}["typo"]), host=MAIN)
    with pytest.raises(KeyError, match="typo"):
        step(optimizer, [[1.0]], [variable(MAIN, [1.0])])


def test_a_rule_that_reads_its_shape_gets_a_loop_for_each():
    rule = rule_of(lambda weight, gradient: weight - gradient / weight.shape[0])
    shapes = [(3, 4), (4, 3), (12,)]
    assert_close(*both_ways(rule, normal(shapes, 0), [normal(shapes, 1)]))


def test_one_loop_serves_all_shapes_and_all_numbers():
    from tfa_optreg.backends.tensorflow.native import loop_code

    def stepped(shapes, x):
        optimizer = make("LAMB", MAIN, lr=x, epsilon=x, weight_decay=x, clipnorm=x, cautious=True)
        trained(optimizer, normal(shapes, 0), [normal(shapes, 1)])

    stepped([(3,)], 0.1)
    with mock.patch.object(loop_code, "module_for", side_effect=loop_code.module_for) as compiled:
        stepped([(5,), (6, 7), (2, 3, 4000)], 0.2)
    assert not compiled.called


@pytest.mark.parametrize("clipping", [{}, {"clipvalue": 4.0}, {"clipnorm": 17.5}])
def test_metrics_inside_the_loop_are_those_from_outside(clipping):
    shapes = [(30, 10), (7,), (5, 3)]
    results = []
    for jit_compile in (True, False):
        optimizer = make("Adam", MAIN, weight_decay=0.1, jit_compile=jit_compile, **clipping)
        optimizer.track_metrics()
        steps = [normal(shapes, seed) for seed in range(1, 7)]
        for index, gradients in enumerate(steps):
            gradients[0] *= 1 + index % 2
            gradients[2] = (gradients[2], [0, 0, 1, 2, 2])
        trained(optimizer, normal(shapes, 0), steps)
        results.append(optimizer.read_metrics())
    assert results[0] == pytest.approx(results[1], rel=1e-5)


@support.slow_after_the_first(support.NEW_HOSTS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"ema_momentum": 0.7},
        {"ema_momentum": 0.0, "state_dtype": "bfloat16"},
        {"ema_momentum": 0.6, "ema_overwrite_frequency": 2, "weight_decay": 0.1},
        {"ema_momentum": 0.7, "gradient_accumulation_steps": 2},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*[Gg]radients")
def test_an_average_inside_the_loop_is_the_one_from_outside(host, arguments):
    shapes = [(30, 64), (7,), (5, 3), (9,)]
    results = []
    for jit_compile in (True, False):
        optimizer = make(
            "SGD", host, momentum=0.9, use_ema=True, jit_compile=jit_compile, **arguments
        )
        optimizer.track_metrics()
        constraints = [None, None, None, tf.nn.relu]
        weights = [
            variable(host, start, f"w{index}", constraint=constraint)
            for index, (start, constraint) in enumerate(
                zip(normal(shapes, 0), constraints, strict=True)
            )
        ]
        optimizer.build(weights)
        for number in range(1, 7):
            gradients = normal(shapes, number)
            gradients[1] = None if number in (1, 4) else gradients[1]
            gradients[2] = (gradients[2], [0, 0, 1, 2, 2])
            step(optimizer, gradients, weights)
        metrics = np.array([*optimizer.read_metrics().values()])
        results.append([*values(weights), *state(optimizer), metrics])
    assert_close(*results, 1e-5)


def test_the_update_the_metrics_and_the_average_are_one_op():
    from tfa_optreg.backends.tensorflow.native import availability

    optimizer = make("Adam", MAIN, use_ema=True)
    optimizer.track_metrics()
    op = availability.op()
    with mock.patch.object(op, "with_key", side_effect=op.with_key) as called:
        step(optimizer, [[1.0]], [variable(MAIN, [1.0])])
    assert called.call_count == 1
