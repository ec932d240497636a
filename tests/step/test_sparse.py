import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import support
from tests.support import (
    HOSTS,
    NEW_HOSTS,
    assert_close,
    assert_same,
    densified,
    make,
    state,
    step,
    values,
    variable,
)

tf = pytest.importorskip("tensorflow")
MAIN = HOSTS[0]
TABLE = np.arange(1, 11, dtype="float32").reshape(5, 2)


@st.composite
def histories(draw):
    shape = draw(st.sampled_from([(1,), (5,), (2, 3), (9, 2), (4, 2, 3)]))
    steps = draw(
        st.lists(
            st.none() | st.lists(st.integers(0, shape[0] - 1), max_size=12), min_size=1, max_size=4
        )
    )
    random, dtype = (
        np.random.RandomState(draw(st.integers(0, 99))),
        draw(st.sampled_from(["int32", "int64"])),
    )

    def normal(size):
        return random.normal(size=size).astype("float32")

    return normal(shape), [
        normal(shape) if r is None else (normal((len(r), *shape[1:])), np.array(r, dtype))
        for r in steps
    ]


@given(
    histories(),
    st.sampled_from(["NovoGrad", "Adam"]),
    st.sampled_from(HOSTS),
    st.sampled_from(["clipnorm", "clipvalue", "global_clipnorm"]),
)
def test_sparse_equals_dense(history, name, host, clipping):
    initial, gradients = history
    results = []
    for given_ in (
        gradients,
        [densified(g, initial.shape) if isinstance(g, tuple) else g for g in gradients],
    ):
        optimizer = make(
            name,
            host,
            learning_rate=0.1,
            amsgrad=True,
            weight_decay=0.1,
            lazy_update=False,
            **{clipping: 1},
        )
        weight = variable(host, initial)
        for gradient in given_:
            step(optimizer, [gradient], [weight])
        results.append(values([weight]) + state(optimizer))
    assert_close(*results)


@given(histories(), st.sampled_from(HOSTS))
def test_lazy_novograd_follows_its_formula(history, host):
    expected, gradients = history[0].copy(), history[1]
    optimizer, weight = (
        make("NovoGrad", host, learning_rate=0.1, beta_2=0.5, amsgrad=True, weight_decay=0.1),
        variable(host, history[0]),
    )
    m, v, vhat = np.zeros_like(expected), 0.0, 0.0
    for gradient in gradients:
        step(optimizer, [gradient], [weight])
        rows = np.unique(gradient[1]) if isinstance(gradient, tuple) else slice(None)
        g = (densified(gradient, expected.shape) if isinstance(gradient, tuple) else gradient)[rows]
        v = 0.5 * v + 0.5 * np.sum(g**2) if v else np.sum(g**2)
        vhat = max(vhat, v)
        m[rows] = 0.9 * m[rows] - 0.1 * (g / (np.sqrt(vhat) + 1e-7) + 0.1 * expected[rows])
        expected[rows] += m[rows]
    assert_close(values([weight]), [expected])


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_a_row_outside_raises_before_anything_changes(host, lazy, traced):
    optimizer, weights = (
        make("NovoGrad", host, lazy_update=lazy),
        support.variables(host, [TABLE, TABLE]),
    )

    def apply(rows):
        step(optimizer, [TABLE, (TABLE[:2], rows)], weights)

    apply = tf.function(apply) if traced else apply
    apply(tf.constant([0, 1]))
    before = values(weights) + state(optimizer)
    for row in (5, -1):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"row outside \[0, 5\)"):
            apply(tf.constant([0, row]))
    assert_same(values(weights) + state(optimizer), before)


@pytest.mark.parametrize("lazy", [False, True])
def test_under_xla_a_row_outside_is_dropped(lazy):
    optimizer, weight = make("LAMB", MAIN, lazy_update=lazy), variable(MAIN, TABLE)
    compiled = tf.function(
        lambda rows: step(optimizer, [(TABLE, rows)], [weight]), jit_compile=True
    )
    compiled(tf.constant([7, 1, -1, 1, 5]))
    if lazy:
        compiled(tf.constant([7, 8, -1, -2, 5]))
    expected = variable(MAIN, TABLE)
    step(make("LAMB", MAIN, lazy_update=lazy), [(TABLE[[1, 3]], [1, 1])], [expected])
    assert_close(values([weight]), values([expected]))


@pytest.mark.parametrize(
    "name", [name for name, rule in support.RULES.items() if rule.supports_lazy]
)
def test_no_rows_change_no_weight(name):
    more = {"ord": "nuclear"} if name == "ConditionalGradient" else {}
    optimizer, weight = make(name, MAIN, lazy_update=True, **more), variable(MAIN, TABLE)
    step(optimizer, [(TABLE[:0], np.zeros(0, "int32"))], [weight])
    assert_same(values([weight]), [TABLE])
    assert all(np.isfinite(value).all() for value in state(optimizer))


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_accumulation_moves_the_rows_seen_in_its_cycle(host, lazy):
    arguments = {
        "learning_rate": 0.1,
        "weight_decay": 0.1,
        "lazy_update": lazy,
        "global_clipnorm": 1,
    }
    optimizer, weights = (
        make("Adam", host, gradient_accumulation_steps=2, **arguments),
        support.variables(host, [TABLE] * 3),
    )
    once, expected = make("Adam", host, **arguments), support.variables(host, [TABLE] * 3)
    for first, second in (([0, 0], [2, 0]), ([4, 3], [3, 3])):
        step(optimizer, [(TABLE[:2], first), TABLE, None], weights)
        step(optimizer, [(TABLE[2:4], second), None, None], weights)
        step(once, [(TABLE[:4] / 2, first + second), TABLE / 2, None], expected)
        assert_close(values(weights), values(expected))
    assert (values(weights)[0][1] == TABLE[1]).all() == lazy


@support.needs_keras3
def test_loss_scale_factor_with_a_sparse_gradient():
    weights = support.variables("keras3", [TABLE, TABLE])
    for weight, scale in zip(weights, (None, 128), strict=True):
        optimizer = make("SGDW", "keras3", learning_rate=0.1, loss_scale_factor=scale)
        step(optimizer, [(TABLE[:2] * (scale or 1), [3, 3])], [weight])
    assert_close(*([value] for value in values(weights)))


@support.needs_keras3
@pytest.mark.slow
@pytest.mark.once
def test_a_lazy_step_in_keras_3_never_copies_the_table():
    program = """
        import keras, numpy as np, tensorflow as tf, tfa_optreg
        layers = [keras.layers.Embedding(2**17, 64), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,)), *layers])
        model.compile("LazyAdam", "mse")
        for _ in range(2):
            tf.config.experimental.reset_memory_stats("CPU:0")
            model.fit(np.arange(200).reshape(100, 2), np.ones(100), verbose=0)
        print(*map(tf.config.experimental.get_memory_info("CPU:0").get, ("current", "peak")))
    """
    # TensorFlow's usual allocator keeps no statistics.
    current, peak = map(
        int, support.run_python(program, TF_CPU_ALLOCATOR_USE_BFC="true").stdout.split()
    )
    assert current > 2**25 and peak - current < 2**24


@pytest.mark.parametrize("accumulation", [None, 2])
def test_under_xla_norms_and_means_cover_only_the_real_rows(accumulation):
    def trained(jit_compile):
        arguments = {"lazy_update": True, "cautious": True, "weight_decay": 1}
        optimizer = make(
            "LAMB", MAIN, lr=0.1, gradient_accumulation_steps=accumulation, **arguments
        )
        weight = variable(MAIN, TABLE)
        apply = tf.function(
            lambda *gradient: step(optimizer, [gradient], [weight]), jit_compile=jit_compile
        )
        for index, rows in enumerate(
            [[3, 1, 3, 3, 1], [1, 1, 1, 1, 1], [4, 0, 3, 0, 0], [3, 3, 1, 1, 1]]
        ):
            apply(tf.constant(np.sin(TABLE * (1 + index))), tf.constant(rows))
        return values([weight])

    assert_close(trained(False), trained(True))


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
def test_muons_tables_can_be_lazy(name, host):
    arguments = {"learning_rate": 0.1, "adam_weight_decay": 0.1}
    lazy = make(name, host, overrides={"@embeddings": {"lazy_update": True}}, **arguments)
    table = variable(host, TABLE, "words/embeddings")
    dense = make(name, host, **arguments)
    rows = variable(host, TABLE[[1, 3]], "words/embeddings")
    for gradient in (TABLE[:2], -TABLE[2:4]):
        step(lazy, [(gradient, [1, 3])], [table])
        step(dense, [gradient], [rows])
    (result,) = values([table])
    assert_close([result[[1, 3]]], values([rows]))
    assert_same([result[::2]], [TABLE[::2]])


def test_muons_matrices_cannot_be_lazy():
    optimizer = make("Muon", MAIN, overrides={"kernel": {"lazy_update": True}})
    kernel = variable(MAIN, TABLE, "dense/kernel")
    with pytest.raises(ValueError, match="needs the whole of dense/kernel"):
        step(optimizer, [TABLE], [kernel])
    assert_same(values([kernel]), [TABLE])
