"""What differs on JAX: callbacks in a compiled step, and weights that lie in several processes."""

import concurrent.futures
import re
import shutil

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


def in_two_processes(program, **values):
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        programs = [program.format(process=process, **values) for process in range(2)]
        return list(threads.map(lambda each: support.run_python(each, timeout=180), programs))


@pytest.mark.cluster
def test_averages_and_the_range_test_work_on_weights_that_two_processes_share():
    in_two_processes(WORKER)


TRAINER = """
import keras, numpy as np, tfa_optreg as tfa
def trained(share, loaded=None):
    keras.utils.set_random_seed(0)
    x = np.random.RandomState(0).normal(size=(16, 33)).astype("float32")[share]
    layers = [keras.layers.Dense(33, name=name) for name in "abc"]
    model = keras.Sequential([keras.Input((33,)), *layers], name="model")
    optimizer = tfa.optimizers.Lookahead(tfa.optimizers.Muon(0.02), 3, shard_state=True)
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer), "mse")
    if loaded:
        model.load_weights(loaded)
    model.fit(x, x, len(x) // 4, shuffle=False, verbose=0)
    return model
"""
RESUMER = """
keras.distribution.initialize("127.0.0.1:23610", 2, {process})
keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
model = trained(slice({process}, None, 2), "{folder}/alone.weights.h5")
assert not all(variable.value.is_fully_replicated for variable in model.optimizer.variables)
model.save_weights("{folder}/{process}.weights.h5")
saver = keras.callbacks.OrbaxCheckpoint("{folder}/orbax", save_on_background=False)
saver.set_model(model)
saver.on_epoch_end(0)
saver.on_train_end()
saved = model.optimizer.inner_optimizer.get_weights()
model.optimizer.inner_optimizer.reset_state()
model.load_weights("{folder}/orbax")
np.testing.assert_equal(model.optimizer.inner_optimizer.get_weights(), saved)
"""


@pytest.mark.cluster
def test_a_file_goes_from_one_device_to_two_processes_and_back(tmp_path):
    program = {}
    exec(TRAINER, program)
    trained, whole = program["trained"], slice(None)
    trained(whole).save_weights(tmp_path / "alone.weights.h5")
    in_two_processes(TRAINER + RESUMER, folder=tmp_path)
    trained(whole, tmp_path / "alone.weights.h5").save_weights(tmp_path / "twice.weights.h5")
    expected = trained(whole, tmp_path / "twice.weights.h5").get_weights()
    support.assert_close(trained(whole, tmp_path / "1.weights.h5").get_weights(), expected, 1e-4)
    support.assert_close(trained(whole, tmp_path / "orbax").get_weights(), expected, 1e-4)


@pytest.mark.cluster
def test_the_example_resumes_in_any_number_of_processes(tmp_path):
    def run(folder, *arguments):
        output = support.run_python(
            "examples/many_processes.py", tmp_path / folder, *arguments, timeout=180
        )
        return output.stdout, list(map(float, re.findall(r"Epoch \d: loss (.*)", output.stdout)))

    _, unbroken = run("unbroken", "--processes=1")
    summary, begun = run("stopped", "--stop_after=2")
    assert "on batches of 384" in summary and "State on each of 2 devices: 32." in summary
    shutil.copytree(tmp_path / "stopped", tmp_path / "moved")
    _, resumed = run("stopped")
    _, alone = run("moved", "--processes=1")
    assert unbroken[-1] < unbroken[0] / 2
    support.assert_close([begun + resumed, alone], [unbroken, unbroken[2:]], 1e-3)
