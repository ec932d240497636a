import collections
import dataclasses
import json
import os
import socket
import subprocess
import sys
import warnings

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    assert_close,
    assert_same,
    fit,
    library,
    make,
    small_model,
    space,
    values,
)
from tfa_optreg.step.options import FROM_KERAS2

tf = pytest.importorskip("tensorflow")

from tests.hosts import cluster_task  # noqa: E402


def wrapped(host, **arguments):
    return space(host).MovingAverage(
        space(host).Lookahead(make("NovoGrad", host, lr=0.05, **arguments), 3), 0.5
    )


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"clipnorm": 0.2},
        pytest.param({"clipvalue": 0.1, "skip_nonfinite": True}, marks=support.SLOW_ONCE),
        pytest.param(
            {"global_clipnorm": 0.3, "gradient_accumulation_steps": 3}, marks=support.SLOW_ONCE
        ),
    ],
)
@pytest.mark.slow
@pytest.mark.grid
def test_mirrored_fit_equals_one_device(host, arguments, mirrored):
    if host == "legacy":
        arguments = {
            name: value
            for name, value in arguments.items()
            if name != "gradient_accumulation_steps"
        }
    with mirrored.scope():
        model = small_model(host, wrapped(host, **arguments))
    single = small_model(host, wrapped(host, **arguments))
    fit(model, 2), fit(single, 2)
    assert_close(model.get_weights(), single.get_weights())
    with tfa.optimizers.averaged_weights(model), tfa.optimizers.averaged_weights(single):
        for copies in zip(
            *(mirrored.experimental_local_results(getattr(w, "_value", w)) for w in model.weights),
            strict=True,
        ):
            assert_close(values(copies), single.get_weights())


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.slow
@pytest.mark.once
@pytest.mark.usefixtures("by_xla")
def test_wrapped_stock_optimizers_and_loss_scaling_on_two_replicas(host, mirrored):
    def build():
        model = support.models.small(library(host), with_table=False)
        groups = [
            (support.stock(host).Adam(0.05), model.layers[1]),
            (make("ScheduleFreeSGD", host, lr=0.1), model.layers[2]),
        ]
        optimizer = space(host).Lookahead(space(host).MultiOptimizer(groups), 3)
        model.compile(library(host).mixed_precision.LossScaleOptimizer(optimizer), "mse")
        return model

    with mirrored.scope():
        model = build()
    single = build()
    fit(model, 2), fit(single, 2)
    assert_close(model.get_weights(), single.get_weights())


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.slow
@pytest.mark.once
@pytest.mark.usefixtures("by_xla")
def test_checkpoints_move_between_one_replica_and_two(host, mirrored, tmp_path):
    unbroken, path = small_model(host, wrapped(host)), None
    for strategy in (mirrored, tf.distribute.get_strategy(), mirrored):
        with strategy.scope():
            model = small_model(host, wrapped(host))
            checkpoint = tf.train.Checkpoint(weights=model.weights, optimizer=model.optimizer)
            checkpoint.restore(path)
        fit(model), fit(unbroken)
        path = checkpoint.save(str(tmp_path / "c"))
    assert_close(
        model.get_weights() + model.optimizer.get_weights(),
        unbroken.get_weights() + unbroken.optimizer.get_weights(),
    )


# Sharing the work on matrices


def deep_model(host, optimizer):
    """Its matrices are square, since otherwise SOAP's first bases would not be unique."""
    keras, random = library(host), np.random.RandomState(0)
    limit = keras.constraints.MaxNorm(1.0)
    layers = [keras.layers.Dense(32, "tanh", kernel_constraint=limit) for _ in range(3)]
    model = keras.Sequential([keras.Input((32,)), *layers])

    def orthogonal():
        return np.linalg.qr(random.normal(size=(32, 32)))[0]

    model.set_weights([start for _ in layers for start in (orthogonal(), np.zeros(32))])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.slow
@pytest.mark.grid
@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Muon", {"use_ema": True, "ema_overwrite_frequency": 3, "weight_decay": 0.1}),
        ("NorMuon", {"period": 2, "gradient_accumulation_steps": 2}),
        ("Auto", {"period": 1, "state_dtype": "int8"}),
        ("Shampoo", {"precondition_frequency": 3, "matrix_epsilon": 0.1}),
        ("SOAP", {"precondition_frequency": 3, "epsilon": 0.1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_replicas_that_share_the_work_stay_identical(host, name, arguments, mirrored):
    if host == "legacy":
        arguments = {key: value for key, value in arguments.items() if key not in FROM_KERAS2}
    x, y = np.random.RandomState(1).normal(size=(2, 512, 32)).astype("float32")
    y[150] = np.nan
    results = []
    for strategy in (tf.distribute.get_strategy(), mirrored):
        with strategy.scope():
            model = deep_model(host, make(name, host, lr=0.003, skip_nonfinite=True, **arguments))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*skipped")
            model.fit(x, y, 64, shuffle=False, verbose=0)
        results.append(model.get_weights())
    assert_close(results[1], results[0], 5e-3 if "state_dtype" in arguments else 2e-5)
    backend, optimizer = tfa.hosts.load(host).backend, model.optimizer
    state = optimizer.variables() if host == "legacy" else optimizer.variables
    copies = [backend.copies(each) for each in [*model.weights, *state]]
    assert_same(*[[each[replica].numpy() for each in copies] for replica in (0, -1)])


@support.slow_after_the_first(HOSTS)
def test_each_replica_orthogonalizes_its_own_matrices(host, mirrored):
    seen = collections.defaultdict(set)

    @dataclasses.dataclass(frozen=True)
    class Watched(tfa.rules.Muon):
        def orthogonal(self, x):
            seen[tfa.hosts.load(host).backend.replica_id()].add(tuple(x.shape))
            return super().orthogonal(x)

    def trained(strategy):
        random = np.random.RandomState(0)
        arrays = [random.normal(size=(4, width)).astype("float32") for width in range(4, 9)]
        with strategy.scope():
            weights = support.variables(host, arrays)
            optimizer = tfa.create_optimizer(Watched, 0.1, host=host, jit_compile=False)
        step = tf.function(lambda: strategy.run(lambda: support.step(optimizer, arrays, weights)))
        step(), step()
        return weights

    weights = trained(mirrored)
    assert seen == {0: {(4, 8), (4, 6), (4, 4)}, 1: {(4, 7), (4, 5), (4, 4)}}
    second_copies = [tfa.hosts.load(host).backend.copies(weight)[1] for weight in weights]
    assert_close(values(second_copies), values(trained(tf.distribute.get_strategy())))


_TWO_STRATEGIES = """
import keras, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import tfa_optreg as tfa
for optimizer_class in (tfa.optimizers.Adam, tfa.optimizers.Muon, tfa.optimizers.Adam):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        weights = [tf.Variable(tf.eye(4)) for _ in range(2)]
        optimizer = optimizer_class(0.1)
        optimizer.build(weights)
    def step():
        optimizer.apply_gradients([(tf.ones((4, 4)), weight) for weight in weights])
    for _ in range(2):
        tf.function(lambda: strategy.run(step))()
    print(optimizer.iterations.numpy(), end="")

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    float8_scale = keras.Variable(0.0)
    float8_scale.overwrite_with_gradient = True
    optimizer = tfa.optimizers.Adam()
    optimizer.build([float8_scale])
def step():
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    optimizer.apply([tf.cast(replica + 1, "float32")], [float8_scale])
tf.function(lambda: strategy.run(step))()
assert [copy.numpy() for copy in float8_scale.value.values] == [2, 2]
"""


@pytest.mark.slow
@pytest.mark.once
def test_shared_work_may_follow_a_run_under_another_strategy():
    assert support.run_python(_TWO_STRATEGIES).stdout == "222"


def test_a_constraint_may_read_a_matrix_that_has_just_moved(mirrored):
    host, arrays = HOSTS[0], [np.eye(4, dtype="float32")] * 2 + [np.ones(4, "float32")]
    backend = tfa.hosts.load(host).backend

    def tied(bias):
        return bias * 0 + tf.norm(backend.read(weights[0]))

    with mirrored.scope():
        weights = [tf.Variable(array) for array in arrays[:2]]
        weights.append(tf.Variable(arrays[2], constraint=tied))
        optimizer = make("Muon", host, lr=0.1)
    tf.function(lambda: mirrored.run(lambda: support.step(optimizer, arrays, weights)))()
    expected = np.full(4, np.linalg.norm(weights[0].numpy()))
    assert_close(values(backend.copies(weights[2])), [expected] * 2)


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_shard_state_does_nothing_on_one_device_and_raises_on_replicas(host, mirrored):
    def stepped(strategy, optimizer):
        with strategy.scope():
            weight = support.variable(host, [1.0])
            optimizer = optimizer()
        return optimizer, weight, lambda: strategy.run(support.step, (optimizer, [[1.0]], [weight]))

    def sharded():
        return space(host).Lookahead("sgd", learning_rate=0.25, shard_state=True)

    _, weight, step = stepped(tf.distribute.get_strategy(), sharded)
    step()
    assert values([weight]) == [0.75]
    optimizer, weight, step = stepped(mirrored, sharded)
    with pytest.raises(ValueError, match="needs KERAS_BACKEND=jax"):
        step()
    optimizer.shard_state = False
    step()
    assert values([weight]) == [0.5]
    texts = []
    optimizer.summary(texts.append)
    assert "State on each of 2 devices" in texts[0]
    with pytest.raises(TypeError, match="SGD has no shard_state"):
        space(host).Lookahead(support.stock(host).SGD(), shard_state=True)


@pytest.mark.parametrize("host", HOSTS)
def test_a_variable_with_one_copy_moves_once(host):
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0")
    with strategy.scope():
        optimizer, weight = space(host).SGDW(0, 1, 0.5), support.variable(host, [0.0])
    tf.function(lambda: strategy.run(lambda: support.step(optimizer, [[1.0]], [weight])))()
    assert values([weight, optimizer.iterations]) == [-2, 1]


def test_a_mirrored_v1_graph():
    with tf.Graph().as_default():
        strategy = tf.compat.v1.distribute.MirroredStrategy(
            ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
        )
        with strategy.scope():
            weight, count = tf.Variable([0.0]), tf.compat.v1.train.create_global_step()
            optimizer = space("v1").SGDW(0, 1, 0.5, clipvalue=3)
            train = strategy.group(
                strategy.run(lambda: optimizer.minimize(2 * weight, count, [weight]))
            )
        with tf.compat.v1.Session(
            config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})
        ) as session:
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(train), session.run(train)
            assert_same(session.run([*weight.values, *count.values]), [[-7.5], [-7.5], 2, 2])


@pytest.mark.cluster
@pytest.mark.parametrize(
    "jobs",
    [{"worker": 2}, {"chief": 1, "worker": 1, "ps": 1}, {"chief": 1, "worker": 1, "ps": 2}],
    ids=["workers", "server", "shards"],
)
def test_a_cluster_equals_one_device(jobs, tmp_path):
    assert [
        name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))
    ] == [], "TensorFlow's servers listen on every interface. Run this inside `unshare -n`."
    ports = iter(range(23000 + 10 * sum(jobs.values()), 24000))
    cluster = {
        job: [f"127.0.0.1:{next(ports)}" for _ in range(count)] for job, count in jobs.items()
    }
    tasks = {}
    try:
        for job, count in jobs.items():
            for index in range(count):
                environment = os.environ | {
                    "TF_CONFIG": json.dumps(
                        {"cluster": cluster, "task": {"type": job, "index": index}}
                    )
                }
                command = [sys.executable, "-m", "tests.hosts.cluster_task", str(tmp_path)]
                with open(tmp_path / f"{job}{index}.log", "w") as log:
                    tasks[f"{job}{index}"] = subprocess.Popen(
                        command, cwd=support.ROOT, env=environment, stderr=log
                    )
        cases = cluster_task.usable(
            cluster_task.SHARDED_CASES if jobs.get("ps") == 2 else cluster_task.CASES
        )
        expected = [cluster_task.train(tf.distribute.get_strategy(), case) for case in cases]
        expected += [] if "ps" in jobs else cluster_task.small_state(tf.distribute.get_strategy())
        reporting = ["chief0"] if "chief" in jobs else list(tasks)
        for name in reporting:
            assert tasks[name].wait(timeout=240) == 0, (tmp_path / f"{name}.log").read_text()[
                -3000:
            ]
    finally:
        for task in tasks.values():
            task.kill()
    results = [list(np.load(tmp_path / f"{name}.npz").values()) for name in reporting]
    assert_close(results[0], expected)
    assert_same(results[-1], results[0])


@support.slow_after_the_first(KERAS_HOSTS)
def test_fit_bn_counts_the_data_of_every_replica(host, mirrored):
    keras, data = library(host), np.random.RandomState(0).normal(3, 2, (64, 2)).astype("float32")
    with mirrored.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization()])
    tfa.optimizers.utils.fit_bn(model, data, data, 32, shuffle=False, verbose=0)
    assert_close(
        model.get_weights()[2:], [data.mean(0), data.reshape(4, 16, 2).var(1).mean(0)], 1e-4
    )


@support.needs_keras3
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_step_may_make_variables_as_it_is_traced(is_scaled, mirrored):
    with mirrored.scope():
        layer = support.keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)
        optimizer = space("keras3").SGD(1)
        optimizer = (
            support.keras.optimizers.LossScaleOptimizer(optimizer, 1) if is_scaled else optimizer
        )

    def step():
        with tf.GradientTape() as tape:
            loss = layer(tf.ones((1, 1)))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    run = tf.function(lambda: mirrored.run(step))
    run(), run()
    assert layer.get_weights()[0] == -4
