import gc
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    assert_close,
    fit,
    make,
    small_model,
    step,
    values,
    variable,
)

tf = pytest.importorskip("tensorflow")
MAIN = HOSTS[0]


@pytest.fixture
def spy():
    """A rule that notes, each time Python runs it, whether that is eagerly."""

    @dataclass(frozen=True)
    class Spy(tfa.Rule):
        learning_rate: float = 0.1
        calls = []  # noqa: RUF012

        def update(self, weight, gradient, state, step):
            self.calls.append(tf.executing_eagerly())
            return weight - self.learning_rate * gradient, {}

    return Spy


def compiled_calls(optimizer, weights):
    graph = (
        tf.function(
            lambda: step(
                optimizer, [np.ones(weight.shape, "float32") for weight in weights], weights
            )
        )
        .get_concrete_function()
        .graph
    )
    return sum(
        "_XlaMustCompile" in op.node_def.attr and op.get_attr("_XlaMustCompile")
        for op in graph.get_operations()
    )


@pytest.mark.parametrize("host", HOSTS)
def test_dense_updates_are_compiled_unless_turned_off(host):
    weights = support.variables(host, [np.ones(3, "float32")] * 2)
    assert compiled_calls(make("Yogi", host), weights) == 1
    assert compiled_calls(make("Yogi", host, jit_compile=False), weights) == 0


def test_nothing_is_compiled_where_xla_cannot_run(monkeypatch):
    monkeypatch.setattr("tfa_optreg.backends.tensorflow.xla.xla_works", lambda _: False)
    assert compiled_calls(make("Yogi", MAIN), [variable(MAIN, [1, 2, 3])]) == 0


@support.slow_after_the_first(KERAS_HOSTS)
def test_run_eagerly_runs_the_rule_eagerly(host, spy):
    fit(small_model(host, tfa.create_optimizer(spy, host=host), run_eagerly=True))
    assert len(spy.calls) == 4 * 5 and all(spy.calls)


def test_run_functions_eagerly_runs_the_rule_eagerly(spy):
    tf.config.run_functions_eagerly(True)
    try:
        step(tfa.create_optimizer(spy, host=MAIN), [[1.0]], [variable(MAIN, [1.0])])
    finally:
        tf.config.run_functions_eagerly(False)
    assert spy.calls == [True]


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.slow
@pytest.mark.usefixtures("by_xla")
def test_fit_gives_the_same_with_and_without_xla(host):
    results = []
    for inner, outer in ((False, False), (True, False), (True, True)):
        model = small_model(
            host, make("NovoGrad", host, learning_rate=0.05, jit_compile=inner), jit_compile=outer
        )
        fit(model, 2)
        results.append(model.get_weights())
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.usefixtures("by_xla")
def test_the_number_of_rows_causes_no_new_trace(spy, lazy, traced):
    optimizer = tfa.create_optimizer(spy, host=MAIN, lazy_update=lazy)
    weights = support.variables(MAIN, [np.ones((9, 2), "float32"), 1.0])

    def apply(rows):
        step(optimizer, [(tf.ones([tf.size(rows), 2]), rows), 1.0], weights)

    apply = (
        tf.function(apply, input_signature=[tf.TensorSpec([None], "int32")]) if traced else apply
    )
    apply(tf.constant([0, 0, 0]))
    traces = spy.calls.count(False)
    for rows in ([1, 2, 3], [4, 4, 5], [8], list(range(9)) * 40):
        optimizer.learning_rate = 1 / len(rows)
        apply(tf.constant(rows))
    assert spy.calls.count(False) == traces
    assert values(weights)[1] == pytest.approx(1 - 0.1 - 2 / 3 - 1 - 1 / 360)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.usefixtures("by_xla")
def test_a_deleted_optimizer_is_freed(host):
    optimizer, weight = make("Adam", host), variable(host, np.ones(17, "float32"))
    step(optimizer, [np.ones(17, "float32")], [weight])
    slot = optimizer.get_slot(weight, "m")
    references = [weakref.ref(thing) for thing in (optimizer, slot, weight)]
    del optimizer, slot, weight
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.slow
@pytest.mark.usefixtures("by_xla")
def test_more_variables_of_one_shape_than_a_kernel_takes():
    results = []
    for jit_compile in (True, False):
        weights = [variable(MAIN, [index, 1.0]) for index in range(29)]
        optimizer = make("Prodigy", MAIN, d0=0.1, jit_compile=jit_compile)
        for first in (20, 0, 0):
            step(optimizer, [[np.sin(index), 1.0] for index in range(first, 29)], weights[first:])
        results.append(values(weights))
    assert_close(*results)


@pytest.mark.parametrize(
    "name", ["Yogi", "RectifiedAdam", pytest.param("Muon", marks=support.SLOW_ONCE)]
)
@pytest.mark.usefixtures("by_xla")
def test_a_sweep_over_numbers_compiles_nothing_new_and_a_live_optimizer_keeps_its_kernels(name):
    from tfa_optreg.backends.tensorflow import xla

    def stepped(x):
        more = {"total_steps": round(100 * x), "min_lr": x / 9} if name == "RectifiedAdam" else {}
        optimizer = make(name, MAIN, lr=x, epsilon=x, clipnorm=x, lr_multipliers={"w": x}, **more)
        step(optimizer, [np.ones((2, 2), "float32")], [weight])
        return optimizer

    weight = variable(MAIN, np.ones((2, 2), "float32"))
    optimizer, misses = stepped(0.1), xla.compiled.cache_info().misses
    stepped(0.2)
    assert xla.compiled.cache_info().misses == misses
    xla.compiled.cache_clear()
    step(optimizer, [np.ones((2, 2), "float32")], [weight])
    assert xla.compiled.cache_info().misses == 0


def test_a_rule_that_is_slow_inside_xla_says_so():
    optimizer, weight = make("SOAP", MAIN), variable(MAIN, np.ones((2, 2), "float32"))
    traced = tf.function(
        lambda: step(optimizer, [np.ones((2, 2), "float32")], [weight]), jit_compile=True
    )
    with pytest.warns(UserWarning, match="SOAP is very slow.*jit_compile=False"):
        traced.get_concrete_function()


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_products_are_compiled_only_where_the_cpu_has_no_instructions_for_them(
    has_instructions, monkeypatch
):
    monkeypatch.setattr(
        "tfa_optreg.backends.tensorflow.xla._cpu_has_bfloat16", lambda: has_instructions
    )
    weights = [variable(MAIN, np.ones((3, 2), "float32"))]
    assert compiled_calls(make("Muon", MAIN, ns_dtype="bfloat16"), weights) == (
        not has_instructions
    )


def test_bfloat16_products_warn_where_neither_xla_nor_the_cpu_helps(monkeypatch):
    monkeypatch.setattr("tfa_optreg.backends.tensorflow.xla._cpu_has_bfloat16", lambda: False)
    weights = [variable(MAIN, np.ones((3, 2), "float32"))]
    with pytest.warns(UserWarning, match="Leave out ns_dtype"):
        compiled_calls(make("Muon", MAIN, ns_dtype="bfloat16", jit_compile=False), weights)


@pytest.mark.parametrize("engine", ["xla", pytest.param("loops", marks=support.needs_loops)])
def test_a_new_optimizer_runs_a_user_s_code_as_it_is_by_then(engine):
    @dataclass(frozen=True)
    class Scaled(tfa.Rule):
        def update(self, weight, gradient, state, step):
            return weight - gain * gradient, {}

    class Scaling(tfa.Transform):
        def on_gradient(self, gradient, context):
            return gain * gradient, {}

    for gain in (2.0, 3.0):
        by_rule = tfa.create_optimizer(Scaled, host=MAIN)
        for optimizer in (by_rule, make("SGD", MAIN, lr=1.0, transforms=Scaling)):
            weight = variable(MAIN, [0.0])
            with support.by_xla(engine == "xla"), support.engines_used() as used:
                step(optimizer, [[1.0]], [weight])
            assert used.for_updates == {engine}
            assert values([weight])[0] == -gain


def test_inside_xla_a_large_update_is_a_branch_of_its_own_and_the_same():
    def has_branch(shape):
        start = np.random.default_rng(0).normal(size=shape).astype("float32")
        optimizer, weight = make("Lion", MAIN, lr=0.1), support.variable(MAIN, start)
        optimizer.build([weight])
        function = tf.function(lambda: support.step(optimizer, [start], [weight]), jit_compile=True)
        function()
        support.assert_close(support.values([weight]), [start - 0.1 * np.sign(start)])
        operations = function.get_concrete_function().graph.get_operations()
        return any("While" in operation.type for operation in operations)

    assert has_branch((512, 512))
    assert not has_branch((512, 511))
