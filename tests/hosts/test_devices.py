"""Devices that are not here, simulated on CPUs."""

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    fit,
    library,
    make,
    needs_tensorflow,
    small_model,
    space,
)

keras, MAIN = support.keras, HOSTS[0]
on_jax = pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
on_torch = pytest.mark.skipif(
    keras.backend.backend() != "torch", reason="needs the PyTorch backend"
)


@needs_tensorflow
@pytest.mark.usefixtures("by_xla")
def test_no_state_is_left_on_the_host_of_a_gpu():
    tf = support.tf

    def like_a_gpu(create, **arguments):
        with tf.device("CPU:0" if arguments["dtype"] in ("int32", tf.int32) else "CPU:1"):
            return create(**arguments)

    with tf.device("CPU:1"), tf.variable_creator_scope(like_a_gpu):
        optimizer = make(
            "Adam", MAIN, gradient_accumulation_steps=2, skip_nonfinite=True, state_dtype="int8"
        )
        weight = support.variable(MAIN, np.ones((16, 64), "float32"))
        step = tf.function(
            lambda: support.step(optimizer, [np.ones((16, 64), "float32")], [weight]),
            jit_compile=True,
        )
        step(), step()
    assert support.values([weight])[0] == pytest.approx(0.999)


def host_side_ops(graph):
    """The types of certain ops on whole slots.

    They are those that, beside a GPU, would have an operand on the host.
    """
    from tensorflow.python.framework import kernels

    def fits(kernel, op):
        return all(
            op.get_attr(c.name).as_datatype_enum in c.allowed_values.list.type
            for c in kernel.constraint
        )

    found = set()
    for op in graph.get_operations():
        reduced = op.inputs[:1] if op.type in ("Min", "Max", "Sum") else ()
        large = [
            out
            for out in (*op.outputs, *reduced)
            if (out.shape.rank or 0) > 1 and (out.shape.num_elements() or 512) >= 512
        ]
        if large and op.type not in ("Const", "Placeholder"):
            registered = kernels.get_registered_kernels_for_op(op.type).kernel
            on_gpu = [k for k in registered if k.device_type in ("GPU", "DEFAULT")]
            outputs = {argument.name for argument in op.op_def.output_arg}
            if not any(
                fits(kernel, op) and not outputs & set(kernel.host_memory_arg) for kernel in on_gpu
            ):
                found.add((op.type, large[0].dtype.name))
    return found


@needs_tensorflow
@pytest.mark.skipif(
    support.ON_TENSORFLOW and not support.tf.test.is_built_with_cuda(),
    reason="needs CUDA's kernels",
)
@pytest.mark.parametrize("form", ["bfloat16", "int8"])
def test_uncompiled_small_state_stays_on_a_gpu_with_the_same_results(form, monkeypatch):
    def trained(is_on_cpu):
        monkeypatch.setattr(
            "tfa_optreg.backends.tensorflow.backend._is_on_cpu", lambda _: is_on_cpu
        )
        start, gradient = np.random.RandomState(0).normal(size=(2, 16, 64)).astype("float32")
        optimizer = make(
            "Adam", MAIN, state_dtype=form, stochastic_rounding=True, jit_compile=False
        )
        weight = support.variable(MAIN, start.astype("bfloat16"))
        step = support.tf.function(
            lambda: support.step(optimizer, [gradient**9], [weight]), autograph=False
        )
        step(), step()
        return support.values([weight]) + support.state(optimizer), host_side_ops(
            step.get_concrete_function().graph
        )

    (expected, as_on_cpu), (results, as_on_gpu) = trained(True), trained(False)
    assert as_on_cpu and not as_on_gpu
    support.assert_same(results, expected)


@needs_tensorflow
@pytest.mark.usefixtures("without_loops")
def test_the_test_for_finite_gradients_asks_the_variable_s_device(monkeypatch):
    monkeypatch.setattr(
        "tfa_optreg.backends.tensorflow.xla.xla_works", lambda device: "CPU:1" not in device
    )
    with support.tf.device("CPU:1"):
        optimizer, weight = (
            make("Signum", MAIN, lr=1, skip_nonfinite=True),
            support.variable(MAIN, [0.0]),
        )
    with support.engines_used() as used:
        support.tf.function(lambda: support.step(optimizer, [[1.0]], [weight]))()
    assert used.at_all == {"plain"} and support.values([weight])[0] == -1


@needs_tensorflow
@support.needs_keras3
@pytest.mark.parametrize(
    ("name", "arguments", "is_compiled"),
    [
        ("Adam", {}, True),
        ("ConditionalGradient", {}, True),
        ("ConditionalGradient", {"overrides": {"kernel": {"ord": "nuclear"}}}, False),
        ("Adam", {"transforms": tfa.transforms.LowRank(2)}, False),
        ("SOAP", {}, False),
        ("Shampoo", {}, False),
    ],
)
def test_beside_a_gpu_no_decomposition_is_put_into_xla_unasked(
    name, arguments, is_compiled, monkeypatch
):
    optimizer = space(MAIN).Lookahead(make(name, MAIN, **arguments))
    model = small_model(MAIN)
    gpu = support.tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(support.tf.config, "list_physical_devices", lambda *_: [gpu])
    model.compile(optimizer, "mse")
    assert model.jit_compile is is_compiled
    model.compile(optimizer, "mse", jit_compile=True)
    assert model.jit_compile


@needs_tensorflow
def test_soap_s_split_has_no_pair_of_casts_that_xla_may_remove(monkeypatch):
    monkeypatch.setattr(tfa.ops.products, "rounds_operands", lambda *_: True)
    product = support.tf.function(lambda x: tfa.ops.tensordot(x, x, [1], [0]), jit_compile=True)
    program = product.experimental_get_compiler_ir(support.tf.ones((4, 4)))("hlo")
    assert "bf16" not in program and program.count(" dot(") == 3


@pytest.mark.skipif(support.ON_TENSORFLOW, reason="needs JAX or PyTorch")
def test_a_backend_s_own_sparse_gradient_is_taken_and_a_lazy_step_is_refused():
    dense = np.float32([[1, 1], [0, 0], [2, 2]])
    if keras.backend.backend() == "jax":
        gradient = pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(dense, n_dense=1)
    else:
        gradient = support.tensor(dense).to_sparse(1)
    inner = make("SGD", MAIN, lr=1, skip_nonfinite=True, lazy_update=True)
    optimizer = space(MAIN).MultiOptimizer([(inner, ".*")], global_clipnorm=10)
    weight = support.variable(MAIN, 0 * dense)
    with pytest.raises(ValueError, match="lazy_update needs the TensorFlow backend"):
        support.step(optimizer, [gradient], [weight])
    inner.lazy_update = False
    support.step(optimizer, [gradient], [weight])
    support.assert_close(support.values([weight]), [-dense])


@needs_tensorflow
@pytest.mark.usefixtures("without_loops")
@pytest.mark.parametrize("reason", ["trial", "pluggable", "determinism"])
def test_xla_is_left_alone_where_it_would_fail(reason, monkeypatch, recwarn):
    from tfa_optreg.backends.tensorflow import xla

    def fail(_):
        raise support.tf.errors.InternalError(None, None, "libdevice not found")

    if reason == "determinism":
        monkeypatch.setattr(xla, "may_need_determinism", lambda: True)
    elif reason == "trial":
        monkeypatch.setattr(xla, "_trial", fail)
    else:
        monkeypatch.setattr(xla, "_pluggable_devices", support.tf.config.list_physical_devices)
    xla.problem.cache_clear()
    try:
        optimizer, weights = (
            make("Signum", MAIN, lr=1),
            support.variables(MAIN, [[0.0], [0.0, 0.0]]),
        )
        with support.engines_used() as used:
            support.step(optimizer, [[1.0], [1.0, 1.0]], weights)
    finally:
        xla.problem.cache_clear()
    assert used.at_all == {"plain"} and support.values(weights)[0] == -1
    assert sum("libdevice" in str(warning.message) for warning in recwarn) == (reason == "trial")


@needs_tensorflow
@pytest.mark.usefixtures("without_loops")
@pytest.mark.parametrize("host", KERAS_HOSTS[:2])
def test_only_an_explicit_jit_compile_false_turns_xla_off_and_a_reload_keeps_that(host, tmp_path):
    for arguments, engine in (({}, "xla"), ({"jit_compile": False}, "plain")):
        model, path = (
            small_model(host, "Signum", **arguments),
            str(tmp_path / ("m.h5" if host == "legacy" else "m.keras")),
        )
        model.save(path)
        for each in (model, library(host).models.load_model(path)):
            with support.engines_used() as used:
                support.step(each.optimizer, [[1.0]], each.weights[-1:])
            assert used.at_all == {engine}


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("cores", [1, 2])
def test_a_lazy_step_traces_to_rows_on_a_tpu(cores):
    support.run_python(f"""
        import tensorflow as tf, tfa_optreg as tfa
        from tensorflow.python.distribute.tpu_strategy import TPUExtended
        from tensorflow.python.tpu.tpu_system_metadata import TPUSystemMetadata
        from tensorflow.python.client.session import _DeviceAttributes

        class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
            def get_tpu_system_metadata(self):
                names = [
                    f"/job:localhost/replica:0/task:0/device:TPU:{{i}}" for i in range({cores})
                ]
                return TPUSystemMetadata(
                    {cores}, 1, {cores}, None, [_DeviceAttributes(n, "TPU", 0, 0) for n in names]
                )

        tf.config.set_soft_device_placement(True)
        strategy = tf.distribute.TPUStrategy(Resolver(tf.train.ClusterSpec({{}})))
        strategy._enable_packed_variable_in_eager_mode = False
        with strategy.scope():
            table, optimizer = tf.Variable(tf.ones((1000, 4))), tfa.optimizers.LazyAdam()
            optimizer.build([table])

        def step():
            optimizer.apply_gradients(
                [(tf.IndexedSlices(tf.ones((3, 4)), tf.constant([1, 2, 1]), [1000, 4]), table)]
            )

        def run():
            strategy.run(step)

        graph = tf.function(run).get_concrete_function().graph
        assert sum(op.type == "ResourceScatterUpdate" for op in graph.get_operations()) == 3
        assert not [
            op for op in graph.get_operations() for out in op.outputs if out.shape == [1000, 4]
        ]
    """)


@needs_tensorflow
def test_dtensor_is_refused():
    with pytest.raises(TypeError, match="DTensor"):
        space("keras2").Adam(mesh=None)


def test_soap_s_products_survive_a_device_that_rounds_their_operands(monkeypatch):
    x, y = (np.random.RandomState(seed).normal(size=(16, 16)).astype("float32") for seed in (0, 1))
    if keras.backend.backend() == "jax":
        import jax

        assert "HIGHEST" in str(
            jax.make_jaxpr(lambda x, y: tfa.ops.tensordot(x, y, [1], [0]))(x, y)
        )
        return
    backend = tfa.ops.libraries.library_of(support.tensor(x))
    exact = backend.tensordot

    def rounding(x, y, axes):
        return exact(
            *(tfa.ops.cast(tfa.ops.cast(value, "bfloat16"), "float32") for value in (x, y)), axes
        )

    monkeypatch.setattr(backend, "tensordot", rounding)
    errors = []
    for known in (False, True):
        monkeypatch.setattr(tfa.ops.products, "rounds_operands", lambda *_, known=known: known)
        product = tfa.ops.tensordot(support.tensor(x), support.tensor(y), [1], [0])
        errors.append(np.abs(support.as_numpy(product) - x @ y).max())
    assert errors[1] < errors[0] / 100


@on_jax
def test_large_slots_are_sharded_like_their_variables_on_jax():
    program = """
        import keras, numpy as np, tfa_optreg as tfa
        layouts = keras.distribution.LayoutMap(
            keras.distribution.DeviceMesh((1, 4), ["batch", "model"])
        )
        layouts[".*dense.*kernel"] = ("model", None)
        parallel = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
        keras.distribution.set_distribution(parallel)
        for inner in (tfa.optimizers.NovoGrad(), tfa.optimizers.Adam(state_dtype="int8")):
            model = keras.Sequential([keras.Input((4096,)), keras.layers.Dense(4096)])
            model.compile(tfa.optimizers.Lookahead(inner, 2), "mse")
            assert np.isfinite(
                model.fit(np.ones((8, 4096)), np.ones((8, 4096)), 4, verbose=0).history["loss"]
            ).all()
            matrices = [
                variable.value for variable in model.optimizer.variables if len(variable.shape) == 2
            ]
            assert len(matrices) > 1 and {
                value.addressable_shards[0].data.shape[0] for value in matrices
            } == {1024}
    """
    support.run_python(program, XLA_FLAGS="--xla_force_host_platform_device_count=4")


@on_jax
def test_nnx_mode():
    pytest.importorskip("flax")
    program = """
        import keras, numpy as np, tfa_optreg as tfa
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(tfa.optimizers.Lookahead(tfa.optimizers.Adam(0.125)), "mse")
        losses = model.fit(
            np.ones((8, 2)), 9 * np.ones((8, 1)), epochs=3, verbose=0
        ).history["loss"]
        assert (
            losses[-1] < losses[0]
            and model.optimizer.optimizer.get_config()["learning_rate"] == 0.125
        )
    """
    support.run_python(program, KERAS_NNX_ENABLED="true")


@on_torch
def test_pytorch_runs_no_update_that_it_would_throw_away():
    import torch

    optimizer = space("keras3").ConditionalGradient(
        0.5, ord="nuclear", skip_nonfinite=True, gradient_accumulation_steps=2
    )
    weight = support.variable("keras3", np.eye(3, dtype="float32"))
    with torch.profiler.profile() as profile:
        for value in (np.nan, 1.0):
            support.step(optimizer, [np.full((3, 3), value, "float32")], [weight])
    assert not [event for event in profile.key_averages() if "svd" in event.key]


@on_torch
def test_torch_compile_breaks_its_graph_once():
    import torch

    model = small_model("keras3", "Ranger")
    fit(model)

    def step(x):
        model.optimizer.apply(
            [x * weight.value.detach() for weight in model.weights], model.weights
        )
        return x + 1

    assert torch._dynamo.explain(step)(torch.ones(())).graph_break_count <= 1
