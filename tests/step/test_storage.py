"""`state_dtype` and `stochastic_rounding`."""

from dataclasses import dataclass

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    RULES,
    assert_close,
    assert_same,
    make,
    needs_tensorflow,
    state,
    step,
    values,
    variable,
)
from tfa_optreg.step import packing

MAIN = HOSTS[0]
SHAPE = (16, 128)
FORMS = ["bfloat16", "int8"]
every_form = pytest.mark.parametrize("form", FORMS)


def normal(seed, shape=SHAPE):
    return np.random.RandomState(seed).normal(size=shape).astype("float32")


def train(optimizer, weight, seeds):
    for seed in seeds:
        step(
            optimizer,
            [normal(seed, tuple(weight.shape)) + values([weight])[0].astype("float32")],
            [weight],
        )
    return values([weight])


def round_trip(form, kind, value, key):
    plan = packing.for_slots([tfa.Slot("x", kind=kind)], value.shape, form)
    return packing.unpack(plan, packing.pack(plan, {"x": value}, np.int32(key)))["x"]


@every_form
@pytest.mark.parametrize("kind", [None, "square", "momentum"])
@pytest.mark.once
def test_rounding_is_near_and_right_on_average(form, kind):
    value = normal(0) ** (2 if kind == "square" else 1)
    draws = np.array([round_trip(form, kind, value, key) for key in range(200)])
    kept = np.abs(value) > (1e-3 if kind == "momentum" else 0)
    assert np.abs(draws / value - 1)[:, kept].max() <= (2**-7 if form == "bfloat16" else 0.5)
    assert np.abs(draws.mean(0) / value - 1)[kept].max() < (1e-3 if form == "bfloat16" else 0.05)
    assert abs(np.mean(draws.mean(0)[kept] / value[kept]) - 1) < 1e-3


@every_form
@pytest.mark.parametrize("kind", [None, "square"])
@pytest.mark.parametrize("outlier", [1e30, np.inf, np.nan, 1e-30, 0.0])
@pytest.mark.filterwarnings("ignore:invalid value encountered in divide")
@pytest.mark.once
def test_an_outlier_leaves_the_rest_of_its_block_and_nothing_becomes_zero(form, kind, outlier):
    value = 1e-6 * np.exp(normal(0))
    value[:, 0] = outlier
    ratios = (round_trip(form, kind, value, 1) / value)[:, 1:]
    assert 0.25 <= ratios.min() <= ratios.max() <= 4


@pytest.mark.parametrize(("form", "most"), [("bfloat16", 4.02), ("int8", 2.2)])
@pytest.mark.parametrize("shape", [(32, 64), (40, 67), (3, 3, 16, 20), (9, 1000)])
@pytest.mark.once
def test_adam_s_bytes_for_each_weight(form, most, shape):
    optimizer, weight = make("Adam", MAIN, state_dtype=form), variable(MAIN, normal(0, shape))
    train(optimizer, weight, [1])
    assert sum(value.nbytes for value in state(optimizer)) / np.prod(shape) <= most + 0.005


@every_form
@pytest.mark.parametrize(
    ("name", "host"),
    [
        pytest.param(name, host, marks=[pytest.mark.slow] * (name != "Adam"))
        for name in RULES
        for host in (HOSTS if name == "Adam" else [MAIN])
    ],
)
@pytest.mark.grid
def test_a_rule_follows_its_float32_self_and_resumes_exactly(name, host, form):
    arguments = {"max_precondition_dim": 16} if name in ("SOAP", "Shampoo") else {}
    if name == "Shampoo":
        arguments["precondition_frequency"] = 3
    optimizer, weight = make(name, host, state_dtype=form, **arguments), variable(host, normal(0))
    copy = variable(host, train(optimizer, weight, range(1, 5))[0])
    resumed = type(optimizer).from_config(optimizer.get_config())
    resumed.set_weights(optimizer.get_weights())
    (result,) = train(optimizer, weight, range(5, 8))
    assert_same(train(resumed, copy, range(5, 8)), [result])
    (exact,) = train(make(name, host, **arguments), variable(host, normal(0)), range(1, 8))
    assert np.linalg.norm(result - exact) <= (0.05 if form == "bfloat16" else 0.2) * np.linalg.norm(
        exact - normal(0)
    )


@every_form
def test_a_slow_mean_decays(form):
    optimizer, weight = make("Adam", MAIN, state_dtype=form), variable(MAIN, normal(0))
    for index in range(101):
        step(optimizer, [normal(1) * (index == 0)], [weight])
    assert np.mean(values([optimizer.get_slot(weight, "v")])[0] / normal(1) ** 2) == pytest.approx(
        1e-3 * 0.999**100, 0.015
    )


@pytest.mark.parametrize(
    ("saved", "loaded"), [(None, "int8"), ("int8", "bfloat16"), ("bfloat16", None)]
)
def test_state_loads_into_another_dtype(saved, loaded, recwarn):
    source, target, weight = (
        make("Yogi", MAIN, state_dtype=saved),
        make("Yogi", MAIN, state_dtype=loaded),
        variable(MAIN, normal(0)),
    )
    train(source, weight, range(1, 4))
    target.build([weight])
    target.set_weights(source.get_weights())
    for name in ("m", "v"):
        np.testing.assert_allclose(
            *values([each.get_slot(weight, name) for each in (target, source)]), 0.13, 1e-4
        )
    assert not [warning for warning in recwarn if "Loading" in str(warning.message)]


@needs_tensorflow
@every_form
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_lazy_step_leaves_the_other_rows_bit_for_bit(form, jit_compile):
    optimizer, table = make("LazyAdam", MAIN, state_dtype=form), variable(MAIN, normal(0))
    train(optimizer, table, [1])
    before = [value for value in state(optimizer) + values([table]) if value.ndim]
    support.tf.function(
        lambda: step(optimizer, [(normal(2)[:3], [1, 0, 1])], [table]), jit_compile=jit_compile
    )()
    after = [value for value in state(optimizer) + values([table]) if value.ndim]
    assert [value[2:].tobytes() for value in after] == [value[2:].tobytes() for value in before]
    assert all((new[:2] != old[:2]).any() for new, old in zip(after, before, strict=True))


@needs_tensorflow
@pytest.mark.usefixtures("by_xla")
@pytest.mark.slow
def test_replicas_stay_identical(mirrored):
    with mirrored.scope():
        optimizer = make("Adam", MAIN, state_dtype="int8", stochastic_rounding=True)
        weight = variable(MAIN, normal(0).astype("bfloat16"))
    run = support.tf.function(lambda: mirrored.run(lambda: step(optimizer, [normal(1)], [weight])))
    run(), run()
    for each in (weight, *optimizer.variables):
        assert_same(
            *(
                [copy]
                for copy in values(
                    mirrored.experimental_local_results(getattr(each, "_value", each))
                )
            )
        )


@every_form
def test_a_user_s_rule_sees_float32_and_can_keep_a_slot_whole(form):
    @dataclass(frozen=True)
    class Own(tfa.Rule):
        def slots(self):
            return [
                tfa.Slot("unused"),
                tfa.Slot("sum", initial=1.0),
                tfa.Slot("exact", precision="float32"),
            ]

        def update(self, weight, gradient, state, step):
            assert {tfa.ops.dtype(value) for value in state.values()} == {"float32"}
            return weight, {"sum": state["sum"] + gradient, "exact": gradient}

    optimizer, weight = (
        tfa.create_optimizer(Own, host=MAIN, state_dtype=form),
        variable(MAIN, normal(0)),
    )
    step(optimizer, [normal(1)], [weight])
    total, exact = values([optimizer.get_slot(weight, name) for name in ("sum", "exact")])
    np.testing.assert_allclose(total, 1 + normal(1), 0.26)
    assert_same([exact], [normal(1)])


@pytest.mark.parametrize(
    ("dtype", "start", "rate"), [("bfloat16", 1, 1e-4), ("float16", 1, 1e-4), ("float16", 0, 1e-8)]
)
def test_small_steps_add_up_unless_stochastic_rounding_is_turned_off(dtype, start, rate):
    def mean_move(**arguments):
        weight = variable(MAIN, np.full(SHAPE, start, "float32").astype(dtype))
        optimizer = make("SGD", MAIN, lr=rate, **arguments)
        for _ in range(50):
            step(optimizer, [np.ones(SHAPE, "float32")], [weight])
        return start - values([weight])[0].astype("float64").mean()

    assert_close([mean_move() / (50 * rate)], [1], 0.04)
    assert mean_move(stochastic_rounding=False) == 0


@support.needs_tensorflow
def test_rounding_adds_no_variable_that_a_v1_saver_would_miss():
    tf = support.tf
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight = tf.Variable(tf.ones(SHAPE, "bfloat16"))
        train = make("SGD", "v1", lr=1e-4).apply_gradients([(tf.ones_like(weight), weight)])
        assert len(tf.compat.v1.global_variables()) == 2  # The other is the count.
        session.run(tf.compat.v1.global_variables_initializer())
        for _ in range(50):
            session.run(train)
        assert_close([(1 - session.run(weight).astype("float64").mean()) / 5e-3], [1], 0.04)


def test_a_preconditioner_keeps_its_precision_where_it_has_the_weight_s_shape():
    optimizer, (weight,) = (
        make("SOAP", MAIN, state_dtype="int8"),
        support.variables(MAIN, [np.ones((32, 32), "f")]),
    )
    optimizer.build([weight])
    shaped = [value.dtype.name for value in state(optimizer) if value.shape == (32, 32)]
    # Two covariances, two bases and the momentum that they rotate. Only the mean square is packed.
    assert sorted(shaped) == ["float32"] * 5 + ["uint8"]


@pytest.mark.parametrize("ratio", [1e5, 1e10, 1e18])
@pytest.mark.once
def test_a_momentum_keeps_its_small_values_beside_a_large_one_which_stays_fine(ratio):
    value = normal(0) / np.float32(ratio)
    value[:, :2] = [1.3, -0.07]
    draws = np.array([round_trip("int8", "momentum", value, key) for key in range(100)]) / value
    is_usual = np.abs(normal(0)) > 0.1
    assert 0.5 <= draws[:, is_usual].min() <= draws[:, is_usual].max() <= 2
    assert draws[:, is_usual].mean() == pytest.approx(1, abs=2e-3)
    assert np.abs(draws[:, :, :2] - 1).max() <= 1 / 8


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "Adam")) for name in RULES]
)
@pytest.mark.grid
def test_small_gradients_beside_large_ones_move_their_weights_as_with_float32_state(name):
    gradient = 1e-3 * (1 + np.abs(normal(1, (16, 64))))
    gradient[:, 0] = 100

    def moved(**arguments):
        optimizer, weight = (
            make(name, MAIN, **arguments),
            variable(MAIN, np.zeros((16, 64), "float32")),
        )
        for _ in range(12):
            step(optimizer, [gradient], [weight])
        return np.abs(values([weight])[0][:, 1:]).mean()

    assert moved(state_dtype="int8") == pytest.approx(moved(), rel=0.15)


@pytest.mark.parametrize("writer", ["lookahead", "groups", "ema", "constraint"])
def test_every_write_of_a_bfloat16_weight_is_rounded_at_random(writer):
    def moved(dtype):
        ema = (
            {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 3}
            if writer == "ema"
            else {}
        )
        optimizer = make("SGD", MAIN, lr=1e-4, stochastic_rounding=True, **ema)
        if writer == "groups":
            optimizer = support.space(MAIN).MultiOptimizer([(optimizer, ".*")])
        if writer in ("lookahead", "groups"):
            optimizer = support.space(MAIN).Lookahead(optimizer, 3)
        weight = variable(MAIN, np.ones((128, 128), "float32").astype(dtype))
        if writer == "constraint":
            setattr(weight, "constraint" if MAIN == "keras3" else "_constraint", Growing())
        for _ in range(9):
            step(optimizer, [-np.ones((128, 128), "float32")], [weight])
        return values([weight])[0].astype("float64").mean() - 1

    assert moved("bfloat16") == pytest.approx(moved("float32"), rel=0.12)


class Growing(support.keras.constraints.Constraint):
    def __call__(self, weight):
        return weight * 1.0003


@every_form
@pytest.mark.parametrize("is_sparse", [False, True][: 1 + support.ON_TENSORFLOW])
def test_the_accumulator_has_16_bits_and_loses_no_small_gradient(form, is_sparse):
    optimizer = make(
        "SGD", MAIN, lr=8, state_dtype=form, gradient_accumulation_steps=8, lazy_update=is_sparse
    )
    weight = variable(MAIN, np.zeros(SHAPE, "float32"))
    for size in [1, *[1e-3] * 7] * 2:
        gradient = np.full(SHAPE, size, "float32")
        step(
            optimizer, [(gradient[1:], np.arange(1, SHAPE[0])) if is_sparse else gradient], [weight]
        )
    (result,) = values([weight])
    assert result[1:].mean() == pytest.approx(-2.014, abs=1e-3) and result[0].any() != is_sparse
    assert sum(value.nbytes for value in state(optimizer)) / np.prod(SHAPE) < 2.1


@pytest.mark.parametrize(("saved", "loaded"), [(None, "int8"), ("bfloat16", None)])
def test_a_half_filled_accumulator_loads_into_another_dtype(saved, loaded):
    source, target = (
        make("SGD", MAIN, lr=2, gradient_accumulation_steps=2, state_dtype=form)
        for form in (saved, loaded)
    )
    weight = variable(MAIN, normal(0))
    step(source, [normal(1)], [weight])
    target.set_weights(source.get_weights())
    step(target, [normal(2)], [weight])
    assert_close(values([weight]), [normal(0) - normal(1) - normal(2)], 0.05)


@needs_tensorflow
@every_form
@pytest.mark.parametrize("host", ["legacy", "v1"])
@pytest.mark.slow
@pytest.mark.grid
def test_small_state_trains_and_is_saved_in_a_v1_graph(form, host, tmp_path):
    tf = support.tf
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weights = [tf.Variable(normal(0)), tf.Variable([1.0])]
        optimizer = make("Adam", host, state_dtype=form)
        update = optimizer.apply_gradients([(weight * 1, weight) for weight in weights])
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(update)
        checkpoint = tf.train.Checkpoint(weights=weights, optimizer=optimizer)
        path = checkpoint.save(f"{tmp_path}/c")
        session.run(update)
        checkpoint.restore(path).assert_consumed().run_restore_ops(session)
        np.testing.assert_allclose(
            session.run(optimizer.get_slot(weights[0], "m")), 0.1 * normal(0), 0.13, 1e-3
        )


@needs_tensorflow
@pytest.mark.parametrize(
    ("name", "form", "host"),
    [
        pytest.param(name, form, host, marks=[pytest.mark.slow] * (host != "legacy"))
        for name, form in [("NovoGrad", "int8"), ("Adam", "bfloat16")]
        for host in HOSTS
    ],
)
@pytest.mark.grid
def test_a_step_with_packed_or_scalar_slots_exports(name, form, host, tmp_path):
    tf = support.tf
    module = tf.Module()
    module.weight, module.optimizer = tf.Variable(normal(0)), make(name, host, state_dtype=form)

    @tf.function(input_signature=[tf.TensorSpec(SHAPE)], autograph=False)
    def update(gradient):
        step(module.optimizer, [gradient], [module.weight])
        return module.weight + 0

    module.update = update
    update(normal(1))
    tf.saved_model.save(
        module, str(tmp_path), signatures={"update": update.get_concrete_function()}
    )
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close([loaded.update(normal(2))], [update(normal(2))])
    assert module.optimizer.get_slot_names() == ["m", "v"]
