"""What differs on JAX: callbacks in a compiled step, and weights that lie in several processes."""

import concurrent.futures

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import keras, small_model

pytestmark = pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_watches_skips_from_outside_its_step(steps_per_execution, monkeypatch):
    """A callback in the step would cost it JAX's fast dispatch and its cache of compiled code."""
    import jax

    monkeypatch.setattr(jax.debug, "callback", None)
    optimizer = tfa.optimizers.Adam(skip_nonfinite=True, max_consecutive_skips=14)
    model = small_model("keras3", optimizer, steps_per_execution=steps_per_execution)
    with (
        pytest.warns(UserWarning, match="10 steps in a row"),
        pytest.raises(RuntimeError, match="14 steps in a row"),
    ):
        model.fit(support.X, support.Y * np.nan, 2, 2, verbose=0)
    assert support.as_numpy(optimizer.skipped_steps) == 14
    model.compile(optimizer, "mse")
    with pytest.raises(RuntimeError, match="14 steps in a row"):
        model.train_on_batch(support.X[:2], support.Y[:2] * np.nan)


@pytest.mark.parametrize("limit", [None, 2])
def test_a_loop_of_one_s_own_has_a_callback_only_for_a_limit(limit):
    import jax

    optimizer, weight = (
        tfa.optimizers.Adam(skip_nonfinite=True, max_consecutive_skips=limit),
        keras.Variable([1.0]),
    )
    optimizer.build([weight])
    state = [variable.value for variable in optimizer.variables]
    program = jax.make_jaxpr(optimizer.stateless_apply)(state, [weight.value], [weight.value])
    assert ("callback" in str(program)) == bool(limit)


def test_one_s_own_jit_of_a_model_s_train_step_has_the_limit():
    import jax

    model = small_model("keras3", tfa.optimizers.Adam(skip_nonfinite=True, max_consecutive_skips=2))
    model.train_on_batch(support.X, support.Y)
    parts = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in part] for part in parts)
    assert "callback" in str(jax.make_jaxpr(model.train_step)(state, (support.X, support.Y)))


@pytest.mark.parametrize("is_on_mesh", [True, False])
def test_a_variable_may_have_a_format_of_jax_s_own_for_its_layout(is_on_mesh):
    import jax

    layouts = pytest.importorskip("jax.experimental.layout")
    if not hasattr(layouts, "Format"):
        pytest.skip("this JAX has no Format")
    devices = np.array(jax.devices()[:1])
    sharding = jax.sharding.SingleDeviceSharding(devices[0])
    if is_on_mesh:
        mesh = jax.sharding.Mesh(devices, ("x",))
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x", None))
    layout = layouts.Format(layouts.Layout((0, 1)), sharding)
    weight = keras.Variable(keras.initializers.Ones(), (8, 4), layout=layout)
    support.step(tfa.optimizers.Adafactor(0.1), [np.ones((8, 4), "float32")], [weight])
    support.assert_close(support.values([weight]), [np.full((8, 4), 0.9)])


WORKER = """
import jax, sys
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize("127.0.0.1:23600", 2, {process})
import keras, numpy as np, tfa_optreg as tfa
layouts = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 2), ["batch", "model"]))
layouts[".*kernel"] = (None, "model")
parallel = keras.distribution.ModelParallel(
    layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False
)
keras.distribution.set_distribution(parallel)
keras.utils.set_random_seed(0)
x = np.random.RandomState(0).normal(size=(16, 8)).astype("float32")
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
model.compile(tfa.optimizers.MovingAverage(tfa.optimizers.Adam(0.05), 0.9), "mse")
assert not model.weights[0].value.is_fully_addressable
callbacks = [tfa.callbacks.AveragedEvaluation()]
logs = model.fit(
    x, x, 8, 3, shuffle=False, validation_data=(x, x), callbacks=callbacks, verbose=0
).history
loss = model.evaluate(x, x, verbose=0)
assert loss < logs["val_loss"][-1] < logs["val_loss"][0]
assert len(
    tfa.find_learning_rate(model, x, x, steps=8, batch_size=8, shuffle=False, verbose=0).losses
) == 8
assert model.evaluate(x, x, verbose=0) == loss and not model.weights[0].value.is_fully_addressable
"""


@pytest.mark.cluster
def test_averages_and_the_range_test_work_on_weights_that_two_processes_share():
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        programs = [WORKER.format(process=process) for process in range(2)]
        list(threads.map(lambda program: support.run_python(program, timeout=180), programs))
