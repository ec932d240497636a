"""Which steps get native loops, and that no graph that may leave the process has one."""

import contextlib
import functools
import sys
from unittest import mock

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, KERAS_HOSTS, X, Y, fit, make, small_model, step, values, variable
from tfa_optreg import private

tf = pytest.importorskip("tensorflow")
pytestmark = support.needs_loops
MAIN = HOSTS[0]
OP_NAME = "TfaOptregLoops"


@pytest.fixture
def calls():
    """Has one item for each op of ours that is run eagerly or put into a graph."""
    from tfa_optreg.backends.tensorflow.native import availability

    op = availability.op()
    with mock.patch.object(op, "with_key", side_effect=op.with_key) as watched:
        yield watched.mock_calls


def summary_of(optimizer):
    lines = []
    optimizer.summary(lines.append)
    return lines[0]


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_has_loops_and_the_plain_result(host, steps_per_execution, calls):
    results = []
    for jit_compile in (False, True):
        optimizer = make("NovoGrad", host, skip_nonfinite=True, jit_compile=jit_compile)
        model = small_model(host, optimizer, steps_per_execution=steps_per_execution)
        fit(model)
        assert bool(calls) == jit_compile
        assert ("Compiling: native loops" in summary_of(optimizer)) == jit_compile
        results.append(model.get_weights())
    support.assert_close(*results)


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_train_on_batch_has_loops(host, calls):
    small_model(host, make("Adam", host)).train_on_batch(X, Y)
    assert calls


@support.slow_after_the_first(KERAS_HOSTS)
def test_replicas_have_loops(host, mirrored, calls):
    with mirrored.scope():
        model = small_model(host, make("Adam", host))
    fit(model)
    assert len(calls) >= 2
    alone = small_model(host, make("Adam", host, jit_compile=False))
    fit(alone)
    support.assert_close(model.get_weights(), alone.get_weights())


@pytest.mark.parametrize("host", HOSTS)
def test_eager_calls_have_loops(host, calls):
    step(make("Adam", host), [[1.0]], [variable(host, [1.0])])
    assert len(calls) == 1


def traced_step(optimizer, name="take_step", **arguments):
    weight = variable(MAIN, [1.0, 2.0])

    def take_step():
        step(optimizer, [[1.0, 1.0]], [weight])

    take_step.__name__ = name
    function = tf.function(take_step, **arguments)
    function()
    assert values([weight])[0] == pytest.approx([0.5, 1.5])
    return function.get_concrete_function().graph.as_graph_def()


def has_loop(graph):
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return any(node.op == OP_NAME for node in nodes)


@pytest.mark.parametrize("name", ["take_step", "train_function"])
def test_a_user_s_function_has_loops_only_if_asked(name):
    assert not has_loop(traced_step(make("SGD", MAIN, lr=0.5), name))
    assert has_loop(traced_step(make("SGD", MAIN, lr=0.5, jit_compile=" Native "), name))


def test_xla_around_the_step_gets_no_loop():
    assert not has_loop(
        traced_step(make("SGD", MAIN, lr=0.5, jit_compile="native"), jit_compile=True)
    )


@pytest.mark.parametrize(("shape", "rows"), [((2, 3), [0, 1, 2]), ((2, 2), [[0], [1]])])
def test_a_sparse_gradient_of_a_wrong_shape_that_only_the_step_sees(shape, rows):
    weight = variable(MAIN, np.zeros((3, 2), "float32"))
    optimizer = make("Adagrad", MAIN, jit_compile="native")

    @tf.function(input_signature=[tf.TensorSpec([None, None]), tf.TensorSpec(None, "int32")])
    def take_step(given, rows):
        optimizer.apply_gradients([(tf.IndexedSlices(given, rows), weight)])

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?i)shape"):
        take_step(tf.ones(shape), tf.constant(rows))
    assert not values([weight])[0].any()


@pytest.mark.parametrize("wish", [True, "native"])
def test_the_summary_says_what_a_user_s_function_needs(wish):
    optimizer = make("SGD", MAIN, jit_compile=wish)
    optimizer.build([variable(MAIN, [1.0])])
    assert ('needs jit_compile="native"' in summary_of(optimizer)) == (wish is True)


def test_a_wrapper_follows_its_inner_optimizer():
    inner = make("SGD", MAIN, lr=0.5, jit_compile="native")
    graph = traced_step(support.space(MAIN).MovingAverage(inner))
    assert str(graph).count(f'op: "{OP_NAME}"') == 2


def test_the_graph_holds_a_key_and_no_address_or_code():
    graph = traced_step(make("SGD", MAIN, lr=0.5, jit_compile="native"))
    (node,) = (node for node in graph.node if node.op == OP_NAME)
    assert {name for name in node.attr if name[0] != "_"} == {"key", "N", "T", "dtype"}


def test_the_option_is_checked_and_saved():
    with pytest.raises(TypeError, match='True, False or "native"'):
        make("SGD", MAIN, jit_compile="fast")
    optimizer = make("SGD", MAIN, jit_compile="native")
    assert type(optimizer).from_config(optimizer.get_config()).jit_compile == "native"
    from_text = tfa.create_optimizer({"name": "NovoGrad", "jit_compile": "Native"}, host=MAIN)
    assert from_text.jit_compile == "native"


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_saved_file_keeps_the_option(suffix, tmp_path):
    model = small_model(MAIN, make("Adam", MAIN, jit_compile="native"))
    model.train_on_batch(X, Y)
    path = str(tmp_path / f"model.{suffix}")
    model.save(path)
    library = support.library(MAIN)
    loaded = library.models.load_model(path, custom_objects={"mse": library.losses.get("mse")})
    assert loaded.optimizer.jit_compile == "native"


@pytest.mark.parametrize("wish", [True, "native"])
def test_a_model_s_jit_compile_false_yields_only_to_native(wish, calls):
    small_model(MAIN, make("Adam", MAIN, jit_compile=wish), jit_compile=False).train_on_batch(X, Y)
    assert bool(calls) == (wish == "native")


def test_a_user_s_function_that_fit_traces_has_no_loops(calls):
    model = small_model(MAIN, make("Adam", MAIN))
    model.optimizer.build(model.trainable_variables)
    model.train_step = tf.function(model.train_step)
    model.train_on_batch(X, Y)
    assert not calls


def test_a_v1_graph_has_no_loops():
    with tf.Graph().as_default() as graph, tf.device("/job:localhost/replica:0/device:CPU:0"):
        weight = tf.compat.v1.get_variable("w", initializer=[1.0], use_resource=True)
        make("Adam", "v1", jit_compile="native").apply_gradients([(tf.ones(1), weight)])
    assert not has_loop(graph.as_graph_def())


@pytest.mark.parametrize(
    "device", ["/job:ps/replica:0/task:0/device:CPU:0", "/job:localhost/replica:0/device:GPU:0"]
)
def test_other_devices_have_no_loops(device, calls, monkeypatch):
    monkeypatch.setattr("tfa_optreg.backends.tensorflow.native.engine.device_of", lambda _: device)
    step(make("Adam", MAIN), [[1.0]], [variable(MAIN, [1.0])])
    assert not calls


@pytest.mark.slow
@pytest.mark.parametrize("wish", [True, "native"])
def test_a_saved_model_trains_on_in_a_process_without_the_package(wish, tmp_path, calls):
    module = tf.Module()
    module.weight = tf.Variable([1.0, 2.0])
    module.optimizer = make("SGD", "legacy", lr=0.5, jit_compile=wish)

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def train(gradient):
        module.optimizer.apply_gradients([(gradient, module.weight)])
        return module.weight + 0

    module.train = train
    module.optimizer.apply_gradients([(tf.ones(2), module.weight)])
    train(tf.ones(2))
    assert calls
    tf.saved_model.save(module, str(tmp_path))
    assert OP_NAME.encode() not in (tmp_path / "saved_model.pb").read_bytes()
    support.run_python(f"""
        import tensorflow as tf
        loaded = tf.saved_model.load({str(tmp_path)!r})
        assert loaded.train(tf.ones(2)).numpy().tolist() == [-0.5, 0.5]
    """)


@support.slow_after_the_first(KERAS_HOSTS)
def test_a_model_that_fit_has_trained_exports_only_stock_ops(host, tmp_path, calls):
    model = small_model(host, make("Adam", host))
    fit(model)
    assert calls
    tf.saved_model.save(model, str(tmp_path))
    assert OP_NAME.encode() not in (tmp_path / "saved_model.pb").read_bytes()


@pytest.mark.slow
def test_tflite_trains_with_a_function_that_has_had_loops(tmp_path, calls):
    module = tf.Module()
    module.weight = tf.Variable([1.0, 2.0])
    module.optimizer = make("SGD", "legacy", lr=0.5, jit_compile="native")

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def train(gradient):
        module.optimizer.apply_gradients([(gradient, module.weight)])
        return {"weight": module.weight + 0}

    train(tf.ones(2))
    assert calls
    tf.saved_model.save(module, str(tmp_path), signatures={"train": train})
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    run = tf.lite.Interpreter(model_content=converted).get_signature_runner("train")
    assert run(gradient=np.ones(2, "float32"))["weight"].tolist() == [0.0, 1.0]


# Where loops cannot be had


@contextlib.contextmanager
def as_new_process():
    from tfa_optreg.backends.tensorflow.native import availability

    availability.op()
    with mock.patch.multiple(
        availability,
        _op_or_problem=functools.cache(availability._op_or_problem.__wrapped__),
        _tested_op=functools.cache(availability._tested_op.__wrapped__),
    ):
        yield


def assert_xla_steps_because(reason):
    optimizer, weight = make("SGD", MAIN, lr=0.5), variable(MAIN, [1.0])
    with support.engines_used() as used:
        step(optimizer, [[1.0]], [weight])
    assert used.for_updates == {"xla"} and values([weight])[0] == 0.5
    line = next(line for line in summary_of(optimizer).splitlines() if "Compiling" in line)
    assert line.startswith("Compiling: XLA.") and reason in line


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (mock.patch.dict(sys.modules, llvmlite=None), "llvmlite is missing"),
        (mock.patch("llvmlite.__version__", "0.41.1"), "0.41.1 is older"),
        (
            mock.patch("tfa_optreg.backends.tensorflow.native.availability.sys", platform="darwin"),
            "Linux",
        ),
    ],
)
def test_without_loops_xla_steps_in_silence(change, reason):
    with as_new_process(), change:
        assert_xla_steps_because(reason)


def test_a_second_copy_of_the_package_does_not_register_the_op_again():
    with as_new_process(), pytest.warns(UserWarning, match="another copy"):
        assert_xla_steps_because("another copy")


@pytest.mark.parametrize("name", private.NEEDED["Running a step as a native loop"])
def test_without_a_private_name_xla_steps(name, monkeypatch):
    find = private.optional
    with as_new_process(), pytest.warns(UserWarning, match=name):
        monkeypatch.setattr(private, "optional", lambda lib, n: None if n == name else find(lib, n))
        assert_xla_steps_because("self-test failed")


def test_ctrl_c_while_the_op_is_registered_does_not_lose_it():
    from tfa_optreg.backends.tensorflow import xla
    from tfa_optreg.backends.tensorflow.native import availability

    def interrupted(work):
        eagerly(work)  # Its thread goes on, and only the one that waits is stopped.
        raise KeyboardInterrupt

    eagerly, op = xla.eagerly, availability.op()
    only_once = mock.patch(
        "tfa_optreg.backends.tensorflow.native.op.RegisteredOp", side_effect=[op]
    )
    with as_new_process(), only_once:
        with mock.patch.object(xla, "eagerly", interrupted), pytest.raises(KeyboardInterrupt):
            availability.op()
        assert availability.op() is op


def test_the_self_test_notices_wrong_numbers():
    from tfa_optreg.backends.tensorflow.native import availability

    def with_another_gradient(batch, handles, tensors):
        return availability.op()(batch, handles, [tensors[0], tensors[1] * 1.001])

    with pytest.raises(RuntimeError, match="wrong numbers"):
        availability._self_test(with_another_gradient)


@pytest.mark.slow
def test_llvmlite_is_imported_at_the_first_step():
    support.run_python("""
        import sys, tensorflow as tf, tfa_optreg as tfa
        optimizer, weight = tfa.optimizers.v1.Adam(), tf.Variable([1.0])
        assert "llvmlite" not in sys.modules
        optimizer.apply_gradients([(tf.ones(1), weight)])
        assert "llvmlite.binding" in sys.modules
    """)


def test_loops_are_deterministic_so_that_setting_keeps_them(calls, monkeypatch):
    monkeypatch.setattr("tfa_optreg.backends.tensorflow.xla.may_need_determinism", lambda: True)
    step(tfa.create_optimizer("Novograd", host=MAIN), [np.ones(1, "f")], [variable(MAIN, [1.0])])
    assert calls
