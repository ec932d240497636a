import json
import pickle
import signal

import numpy as np
import pytest

from tests import support
from tests.support import (
    KERAS_HOSTS,
    NEW_HOSTS,
    assert_same,
    fit,
    library,
    make,
    needs_tensorflow,
    small_model,
    space,
)

ROUTES = {
    "keras3": [".keras", ".h5", ".weights.h5", ".pickle", ".checkpoint"],
    "keras2": [".keras", ".h5", ".weights.h5", ".pickle", ".checkpoint"],
    "legacy": [".h5", ".checkpoint"],
}


def novograd(host):
    """Every argument off its default. Saving after 4 batches falls inside an accumulation cycle."""
    more = (
        {}
        if host == "legacy"
        else {
            "gradient_accumulation_steps": 3,
            "use_ema": True,
            "ema_momentum": 0.5,
            "ema_overwrite_frequency": 2,
        }
    )
    return space(host).NovoGrad(
        library(host).optimizers.schedules.ExponentialDecay(0.1, 2, 0.8),
        0.8,
        0.7,
        1e-3,
        space(host).TriangularCyclicalLearningRate(0.01, 0.1, 3),
        True,
        True,
        "mine",
        variant="paper",
        lazy_update=False,
        exclude_from_weight_decay="bias",
        lr_multipliers={"head/kernel": 2, "head": 0.5},
        clipvalue=0.5,
        global_clipnorm=0.6,
        decay=0.1,
        skip_nonfinite=True,
        jit_compile=False,
        **more,
    )


def wrapped(host, model):
    ours, stock = space(host), support.stock(host)
    groups = [
        (ours.Lookahead("novograd", 3), model.layers[0]),
        (stock.Adam(0.05), model.layers[2]),
        (stock.Adam(0.01), model.layers[3]),
    ]
    return ours.SWA(ours.Lookahead(ours.MultiOptimizer(groups), 5), 1, 2)


OPTIMIZERS = {"novograd": lambda host, _: novograd(host), "wrapped": wrapped}


def new_model(host, kind):
    return small_model(host, lambda model: OPTIMIZERS[kind](host, model))


def save(model, path):
    if path.endswith(".weights.h5"):
        model.save_weights(path)
    elif path.endswith(".pickle"):
        with open(path, "wb") as file:
            pickle.dump(model, file)
    elif path.endswith(".checkpoint"):
        support.tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(path)
    else:
        model.save(path)


def load(host, kind, path):
    if path.endswith(".pickle"):
        with open(path, "rb") as file:
            return pickle.load(file)
    if not path.endswith((".weights.h5", ".checkpoint")):
        return library(host).models.load_model(path)
    model = new_model(host, kind)
    if path.endswith(".weights.h5"):
        model.load_weights(path)
    else:
        support.tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(path)
    return model


def outcome(model):
    fit(model, 2)
    # Sorted, because a stock legacy optimizer lists its slots in the order in which a checkpoint
    # restored them.
    return sorted(
        np.asarray(value).tobytes().hex()
        for value in model.get_weights() + model.optimizer.get_weights()[:-1]
    )


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([(KERAS_HOSTS[0], "novograd")], id="main"),
        pytest.param(
            [(host, kind) for host in KERAS_HOSTS for kind in OPTIMIZERS],
            marks=pytest.mark.once,
            id="all",
        ),
    ],
)
@pytest.mark.slow
def test_every_route_resumes_exactly_in_a_fresh_process(cases, tmp_path):
    expected = {}
    for host, kind in cases:
        model = new_model(host, kind)
        fit(model)
        routes = [
            route for route in ROUTES[host] if support.ON_TENSORFLOW or route != ".checkpoint"
        ]
        for route in routes:
            save(model, f"{tmp_path}/{host}-{kind}-{route}")
        expected |= dict.fromkeys((f"{host}-{kind}-{route}" for route in routes), outcome(model))
    done = support.run_python(f"""
        import json
        from tests.hosts.test_saving import load, outcome
        names = {list(expected)}
        print(json.dumps({{
            name: outcome(load(*name.split("-")[:2], "{tmp_path}/" + name))
            for name in names
        }}))
    """)
    resumed = json.loads(done.stdout.splitlines()[-1])
    assert [name for name in expected if resumed[name] != expected[name]] == []


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.slow
def test_a_model_saved_before_its_first_step_or_straight_after_loading(host, tmp_path):
    model = small_model(host, "MADGRAD")
    model.save(tmp_path / "fresh.keras")
    loaded = library(host).models.load_model(tmp_path / "fresh.keras")
    fit(loaded)
    for name in ("first.h5", "second.h5", "third.keras"):
        loaded.save(str(tmp_path / name))
        loaded = library(host).models.load_model(str(tmp_path / name))
    fit(loaded), fit(model, 2)
    assert_same(loaded.get_weights(), model.get_weights())


@support.slow_after_the_first(KERAS_HOSTS)
def test_a_rate_set_after_loading_holds(host, tmp_path):
    model = small_model(host, make("NovoGrad", host))
    fit(model)
    model.save(str(tmp_path / "m.h5"))
    loaded = library(host).models.load_model(str(tmp_path / "m.h5"))
    loaded.optimizer.learning_rate = 0.25
    fit(loaded)
    assert support.values([loaded.optimizer.learning_rate, loaded.optimizer.iterations]) == [
        0.25,
        8,
    ]


@needs_tensorflow
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.slow
@pytest.mark.once
def test_a_saved_model_with_a_legacy_optimizer_loads(kind, tmp_path):
    model = new_model("legacy", kind)
    fit(model)
    model.save(str(tmp_path))
    loaded = library("legacy").models.load_model(str(tmp_path))
    assert_same(loaded.get_weights(), model.get_weights())
    assert type(loaded.optimizer) is type(model.optimizer)
    assert np.isfinite(fit(loaded).history["loss"]).all()
    assert support.tf.saved_model.load(str(tmp_path)).signatures


@needs_tensorflow
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_checkpoint_around_a_legacy_loss_scale_holds_each_slot_once(state_dtype, tmp_path):
    def parts():
        scaler = library("legacy").mixed_precision.LossScaleOptimizer(
            make("Adam", "legacy", state_dtype=state_dtype)
        )
        return {
            "optimizer": scaler,
            "weight": support.variable("legacy", np.ones((32, 64), "float32")),
        }

    def stepped(optimizer, weight):
        support.step(optimizer, [np.sin(weight.numpy() * np.arange(64, dtype="float32"))], [weight])
        return weight.numpy()

    first, second = parts(), parts()
    stepped(**first)
    path = support.tf.train.Checkpoint(**first).write(str(tmp_path / "c"))
    assert [shape for _, shape in support.tf.train.list_variables(path)].count([32, 64]) == 3
    status = support.tf.train.Checkpoint(**second).read(path)
    assert_same([stepped(**second)], [stepped(**first)])
    status.assert_consumed()


def train_with_backup(host, folder, kill):
    keras, batches = library(host), []

    def count(*_, **__):
        batches.append(1)
        if kill and len(batches) == 6:
            signal.raise_signal(signal.SIGKILL)

    model = small_model(
        host, space(host).Lookahead(make("ScheduleFreeAdamW", host, learning_rate=0.05), 3)
    )
    fit(
        model,
        3,
        callbacks=[
            keras.callbacks.BackupAndRestore(folder),
            keras.callbacks.LambdaCallback(on_batch_end=count),
        ],
    )
    return model.get_weights(), len(batches)


@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.slow
@pytest.mark.once
def test_a_killed_job_ends_as_an_unbroken_one(host, tmp_path):
    program = (
        "from tests.hosts.test_saving import train_with_backup as t; "
        f"t({host!r}, '{tmp_path}/killed', True)"
    )
    assert support.run_python(program, check=False).returncode == -signal.SIGKILL
    resumed, batches = train_with_backup(host, f"{tmp_path}/killed", False)
    assert batches == 8
    assert_same(resumed, train_with_backup(host, f"{tmp_path}/unbroken", False)[0])


@pytest.mark.skipif("keras3" not in KERAS_HOSTS, reason="needs Keras 3")
def test_keras_s_own_wrapper_around_ours_pickles():
    wrapper = library("keras3").optimizers.LossScaleOptimizer(space("keras3").Adam(0.25))
    assert support.values([pickle.loads(pickle.dumps(wrapper)).inner_optimizer.learning_rate]) == [
        0.25
    ]
