"""What every optimizer must do. A rule is tested here as soon as it is registered."""

import json

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    NEW_HOSTS,
    RULES,
    assert_close,
    assert_same,
    needs_tensorflow,
    state,
    step,
    values,
)
from tfa_optreg.hosts.facade import stepper_of
from tfa_optreg.rules import fields

WRAPPERS = {
    "Lookahead": {"sync_period": 2},
    "MovingAverage": {"average_decay": 0.5},
    "SWA": {"start_averaging": 1, "average_period": 2},
    "MultiOptimizer": {},
}
NAMES = [*RULES, *WRAPPERS]
LAZY = [name for name, rule in RULES.items() if rule.supports_lazy]
MAIN = HOSTS[0]

# A square table, so that SOAP's first eigenvectors are unique.
SHAPE = (4, 4)
PATHS = ["table/kernel", "table/bias"]

# Where the usual rate of 0.05 does not suit a rule.
RATES = {
    "ConditionalGradient": 0.98,
    "Prodigy": 1.0,
    "LARS": 5.0,
    "RectifiedAdam": 0.2,
    "AdagradDA": 1.0,
    "ProximalAdagrad": 0.5,
    **dict.fromkeys(["Adagrad", "RowwiseAdagrad", "Ftrl", "SM3"], 0.5),
    "Adadelta": 20.0,
}


# One rule of each structure: fused, with scalar slots, with shared ones, with slots by row, and a
# wrapper.
QUICK = ("Adam", "NovoGrad", "Prodigy", "RowwiseAdagrad", "Lookahead")

pytestmark = pytest.mark.filterwarnings("ignore:This AdamW takes")


def grid(hosts=HOSTS, names=NAMES, compiles=False):
    """Every name on every host, or a few on the other hosts if the test compiles.

    The quick run has a few names on the main host, and one on the others. The tests that compile
    cost the most, so they share one sample, in which each name comes once.
    """
    cases = pytest.mark.parametrize(
        ("name", "host"),
        [
            pytest.param(
                name,
                host,
                marks=[pytest.mark.slow] * (name not in (QUICK if host == MAIN else ["NovoGrad"])),
            )
            for name in names
            for host in hosts
            if host != "v1" or name in RULES
            if not compiles or host == MAIN or name in QUICK
        ],
    )
    sampled = pytest.mark.grid(shared="compiling" if compiles else None)
    return lambda test: sampled(cases(test))


def make(name, host, **arguments):
    if name in WRAPPERS:
        inner = make("Adam", host, **arguments)
        if name == "MultiOptimizer":
            specs = [{"optimizer": inner, "weights": PATHS}]
            return support.space(host).MultiOptimizer(optimizer_specs=specs)
        return getattr(support.space(host), name)(inner, **WRAPPERS[name])
    if "learning_rate" in fields.annotations(RULES[name]):
        arguments.setdefault("learning_rate", RATES.get(name, 0.05))
    if name == "Shampoo":  # Most tests end before its default would begin to precondition.
        arguments.setdefault("precondition_frequency", 2)
    if name == "AdagradDA":  # No decay could reach it, so it refuses one.
        arguments.pop("weight_decay", None)
    return support.make(name, host, **arguments)


def start(host, dtype="float32"):
    random = np.random.RandomState(0)
    return support.variables(
        host, [random.normal(size=shape).astype(dtype) for shape in (SHAPE, SHAPE[1:])], PATHS
    )


def gradients(index, dtype="float32"):
    random = np.random.RandomState(100 + index)
    return [random.normal(size=shape).astype(dtype) for shape in (SHAPE, SHAPE[1:])]


def rows(index):
    """A sparse gradient with every row, one of them twice, at first; later ones leave rows out."""
    indices = np.array([[2, 0, 3, 2, 1], [3, 0, 3], [0], [0, 3]][index % 4])
    return np.random.RandomState(index).normal(size=(len(indices), SHAPE[1])).astype(
        "float32"
    ), indices


def train(optimizer, weights, steps, source=gradients):
    for index in steps:
        step(optimizer, source(index), weights)
    return values(weights)


@grid([MAIN])
def test_converges(name, host):
    more = {"ConditionalGradient": {"lambda_": 5.0}, "Prodigy": {"d0": 1e-3}}
    more["Auto"] = {"learning_rate": 0.1, "steps": 150}  # Without a model, it chooses no rates.
    optimizer, weights, targets = make(name, MAIN, **more.get(name, {})), start(MAIN), gradients(0)

    def errors(_=None):
        return [weight - target for weight, target in zip(values(weights), targets, strict=True)]

    before = sum(np.sum(error**2) for error in errors())
    train(optimizer, weights, range(150), errors)
    assert sum(np.sum(error**2) for error in errors()) < 0.05 * before


@grid(HOSTS[1:])
def test_hosts_agree(name, host):
    arguments = {
        "weight_decay": 0.01,
        "exclude_from_weight_decay": "bias",
        "lr_multipliers": {"bias": 0.5},
        "clipnorm": 2,
    }
    expected = train(make(name, MAIN, **arguments), start(MAIN), range(5))
    assert_close(train(make(name, host, **arguments), start(host), range(5)), expected)


@needs_tensorflow
@grid()
def test_sparse_equals_dense(name, host):
    arguments = {"lazy_update": False, "weight_decay": 0.01, "global_clipnorm": 2.0}

    def run(form):
        return train(
            make(name, host, **arguments),
            start(host),
            range(4),
            lambda i: [form(rows(i)), gradients(i)[1]],
        )

    assert_close(run(lambda sparse: sparse), run(lambda sparse: support.densified(sparse, SHAPE)))


@needs_tensorflow
@grid(names=LAZY)
def test_lazy_treats_its_rows_as_the_variable_and_leaves_the_others(name, host):
    optimizer, (table, _) = make(name, host, lazy_update=True, weight_decay=0.1), start(host)
    alone, small = (
        make(name, host, weight_decay=0.1),
        support.variable(host, values([table])[0][[3, 0]]),
    )
    first = values([table])[0]
    for index in range(3):
        gradient = gradients(index)[0][:2]
        step(optimizer, [(gradient, [3, 0])], [table])
        step(alone, [gradient], [small])
    assert_close([values([table])[0][[3, 0]]], values([small]))
    assert_same([values([table])[0][1:3]], [first[1:3]])

    step(optimizer, gradients(0)[:1], [table])
    before = [value for value in state(optimizer) + values([table]) if value.shape == SHAPE]
    step(optimizer, [rows(1)], [table])
    after = [value for value in state(optimizer) + values([table]) if value.shape == SHAPE]
    assert_same([value[1:3] for value in after], [value[1:3] for value in before])


@grid(KERAS_HOSTS)
def test_resumes_exactly_from_config_and_state(name, host):
    arguments = {
        "weight_decay": 0.01,
        "exclude_from_weight_decay": "bias",
        "lr_multipliers": {"bias": 0.5},
        "clipnorm": 2,
    }
    optimizer, weights = make(name, host, **arguments), start(host)
    copies = support.variables(host, train(optimizer, weights, range(3)), PATHS)
    saved = json.dumps(support.library(host).optimizers.serialize(optimizer))
    loaded = support.library(host).optimizers.deserialize(json.loads(saved))
    assert type(loaded) is type(optimizer)
    if host == "legacy":
        loaded._create_all_weights(copies)
    loaded.set_weights(optimizer.get_weights())
    assert_same(train(loaded, copies, range(3, 6)), train(optimizer, weights, range(3, 6)))


@needs_tensorflow
@grid()
def test_resumes_exactly_from_a_checkpoint(name, host, tmp_path):
    optimizer, weights = make(name, host), start(host)
    train(optimizer, weights, range(3))
    path = support.tf.train.Checkpoint(weights=weights, optimizer=optimizer).save(
        str(tmp_path / "c")
    )
    loaded, copies = make(name, host), start(host)
    status = support.tf.train.Checkpoint(weights=copies, optimizer=loaded).restore(path)
    assert_same(train(loaded, copies, range(3, 6)), train(optimizer, weights, range(3, 6)))
    status.assert_consumed()


@grid(names=RULES)
def test_bad_arguments_are_refused(name, host):
    for argument in fields.annotations(RULES[name]):
        for bad in (
            float("nan"),
            1 if argument in ("learning_rate_power", "beta_2_decay") else -1,
            object(),
        ):
            with pytest.raises((TypeError, ValueError), match=argument):
                make(name, host, **{argument: bad})
    with pytest.raises(TypeError, match="Did you mean 'clipnorm'"):
        make(name, host, clip_norm=1)
    if name not in LAZY:
        with pytest.raises(ValueError, match="lazy_update"):
            make(name, host, lazy_update=True)


@grid([MAIN])
def test_zero_tiny_and_huge_gradients_give_no_nan(name, host):
    assert_no_nan_comes(name)


@needs_tensorflow
@grid([MAIN], compiles=True)
@pytest.mark.slow
@pytest.mark.usefixtures("by_xla")
def test_nor_do_they_in_xla(name, host):
    assert_no_nan_comes(name)


def assert_no_nan_comes(name):
    for sizes in ([0, 0, 1, 0], [1e-30, 1e-42, 1e-20], [1e30, 1, 1e25, 0]):
        optimizer, weights = make(name, MAIN), start(MAIN)
        for index, size in enumerate(sizes * 3):
            step(optimizer, [np.float32(size) * gradient for gradient in gradients(index)], weights)
        assert not any(np.isnan(value).any() for value in values(weights) + state(optimizer)), sizes


@grid([MAIN])
@pytest.mark.parametrize(
    "dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow), "float64"]
)
@pytest.mark.filterwarnings("ignore:The pattern .*table/bias.* in group 0 matches no")
def test_other_precisions(name, host, dtype):
    if dtype == "float64" and support.keras.backend.backend() == "jax":
        pytest.skip("JAX has no float64 unless the whole process is switched to it")
    optimizer, reference = make(name, host), make(name, host)
    (weight,), (wide,) = (
        support.variables(host, [gradients(9)[0].astype(dtype).astype(d)], PATHS)
        for d in (dtype, "float32")
    )
    for index in range(2):
        gradient = (300 * gradients(index)[0]).astype(dtype)  # Its squares overflow float16.
        step(optimizer, [gradient], [weight])
        step(reference, [gradient.astype("float32")], [wide])
    assert {value.dtype.name for value in state(optimizer) if value.ndim} <= {max(dtype, "float32")}
    assert_close(
        [values([weight])[0].astype("float32")],
        values([wide]),
        {"float16": 4e-3, "bfloat16": 3e-2, "float64": 1e-4}[dtype],
    )


@grid(NEW_HOSTS)
@pytest.mark.filterwarnings("ignore:learning_rate has no get_config")
def test_accumulation_is_one_step_on_the_mean(name, host):
    rate = (
        {"learning_rate": lambda step: RATES.get(name, 0.05) * 0.9**step} if name != "COCOB" else {}
    )
    accumulated = train(
        make(name, host, gradient_accumulation_steps=2, clipnorm=2, **rate), start(host), range(7)
    )

    def mean(index):
        return [
            (a + b) / 2 for a, b in zip(gradients(2 * index), gradients(2 * index + 1), strict=True)
        ]

    assert_close(
        accumulated, train(make(name, host, clipnorm=2, **rate), start(host), range(3), mean)
    )


@grid()
def test_a_nonfinite_step_is_skipped_whole(name, host):
    optimizer, weights = make(name, host, skip_nonfinite=True), start(host)
    for index, bad in enumerate([np.nan, np.inf, -np.inf]):
        step(optimizer, [gradients(7)[0], np.array([1, bad, 1, 1], "float32")], weights)
        step(optimizer, gradients(index), weights)
    unbroken, expected = make(name, host), start(host)
    for index in range(3):
        if name == "Auto":  # Its schedule counts the skipped batches, to end with `fit`.
            stepper_of(unbroken).build(expected)
            unbroken.skipped_steps.assign(index + 1)
        step(unbroken, gradients(index), expected)
    assert_same(values(weights), values(expected))
    assert values([optimizer.skipped_steps, optimizer.iterations]) == [3, 3]


@grid([MAIN], RULES)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_scalars_empty_variables_and_late_gradients(name, host):
    optimizer = make(name, MAIN, weight_decay=0.01)
    scalar, empty, late = support.variables(
        MAIN, [1.0, np.zeros((0, 3), "float32"), gradients(0)[1]]
    )
    for index in range(6):
        step(
            optimizer,
            [0.5 + index, np.zeros((0, 3), "float32"), None if index < 3 else gradients(index)[1]],
            [scalar, empty, late],
        )
        if index == 2:
            assert_same(values([late]), gradients(0)[1:])
    assert values([scalar])[0] < 1
    assert np.isfinite(values([late])[0]).all() and (values([late])[0] != gradients(0)[1]).all()


@grid([MAIN], RULES)
def test_a_multiplier_of_zero_freezes_and_exclusion_spares(name, host):
    frozen = values(start(MAIN))[1:]
    arguments = {"weight_decay": 0.1, "exclude_from_weight_decay": "bias"}
    assert_close(
        train(make(name, MAIN, lr_multipliers={"bias": 0}, **arguments), start(MAIN), range(3))[1:],
        frozen,
    )
    decayed, spared = train(make(name, MAIN, **arguments), start(MAIN), range(3))
    plain = train(make(name, MAIN, **arguments | {"weight_decay": 0.0}), start(MAIN), range(3))
    assert_close([spared], plain[1:])
    assert name == "AdagradDA" or (decayed != plain[0]).any()


@needs_tensorflow
@grid(compiles=True)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(SOAP|Shampoo) is very slow")
def test_inside_xla_with_sparse_gradients(name, host):
    tf = support.tf
    optimizer, weights = make(name, host), start(host)

    @tf.function(jit_compile=True)
    def compiled(given):
        optimizer.apply_gradients(
            zip([tf.IndexedSlices(*given[0]), given[1]], weights, strict=True)
        )

    for index in (0, 4, 8):
        compiled([tuple(map(tf.constant, rows(index))), tf.constant(gradients(index)[1])])
    assert_close(
        values(weights),
        train(make(name, host), start(host), (0, 4, 8), lambda i: [rows(i), gradients(i)[1]]),
        1e-4,
    )


@needs_tensorflow
@grid(compiles=True)
@pytest.mark.usefixtures("by_xla")
@pytest.mark.slow
def test_two_replicas_equal_one(name, host, mirrored):
    tf, arguments = support.tf, {"global_clipnorm": 2.0, "weight_decay": 0.01}
    with mirrored.scope():
        optimizer, weights = make(name, host, **arguments), start(host)

    def replica_step(table, indices, bias):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply_gradients(
            zip(
                [
                    tf.IndexedSlices(table[replica], indices[replica], tf.constant(SHAPE)),
                    bias[replica],
                ],
                weights,
                strict=True,
            )
        )

    def shares(index):
        return (
            gradients(index)[0].reshape(2, 2, 4),
            np.array([[0, 1], [2, 3]] if index == 0 else [[3, 0], [3, 3]]),
            gradients(index + 9)[0][:2],
        )

    def whole(index):
        table, indices, bias = shares(index)
        return [(table.reshape(SHAPE), indices.ravel()), bias.sum(axis=0)]

    run = tf.function(lambda *given: mirrored.run(replica_step, given))
    for index in range(4):
        run(*shares(index))
    copies = [
        values(mirrored.experimental_local_results(w.value if host == "keras3" else w))
        for w in weights
    ]
    assert_same(*zip(*copies, strict=True))
    assert_close(
        values(weights), train(make(name, host, **arguments), start(host), range(4), whole)
    )


@pytest.mark.parametrize("name", tfa.list_optimizers())
@pytest.mark.parametrize("host", NEW_HOSTS)
def test_compile_takes_every_name(name, host):
    model = support.library(host).Sequential()
    model.compile(name)
    stock = {
        cls.lower(): value
        for cls, value in vars(support.stock(host)).items()
        if isinstance(value, type)
    }
    expected = {"Momentum": stock["sgd"], "Ranger": support.space(host).Lookahead}.get(name)
    assert isinstance(
        model.optimizer, expected or stock.get(name.lower()) or getattr(support.space(host), name)
    )

    # SciKeras keeps only the class.
    configs = [
        optimizer.get_config() | {"name": ""}
        for optimizer in (model.optimizer, type(model.optimizer)())
    ]
    for config in configs:
        config.get("optimizer", {}).pop("shared_object_id", None)
    assert configs[0] == configs[1]
