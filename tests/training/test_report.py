"""The callback TrainingReport."""

import io
import math
import pickle
import re

import numpy as np
import pytest

from tests import support
from tests.support import HOSTS, KERAS_HOSTS, NEW_HOSTS, assert_close, library, space, stock
from tests.training.troubles import X, Y, batch_norm, callbacks, dense, fit, net, with_rows
from tfa_optreg.hosts.facade import stepper_of
from tfa_optreg.training.report.record import MOST_SAMPLES, Record, Sample

MAIN = HOSTS[0]
pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


def report_of(model, *others, host=MAIN, **arguments):
    report = callbacks(host).TrainingReport()
    fit(model, report, *others, **arguments)
    return report


def record_of(report):
    return report._record


def function(name, maths):
    return lambda layers: layers.Lambda(maths, name=name)


def stop_gradient(x):
    return (
        support.tf.stop_gradient(x) if support.ON_TENSORFLOW else support.keras.ops.stop_gradient(x)
    )


@support.slow_after_the_first(KERAS_HOSTS)
def test_its_figures_are_those_of_plain_descent(host):
    """On one batch, SGD's step is the gradient times the rate."""
    model, twin = net(host, space(host).SGD(0.05)), net(host, stock(host).SGD(0.05))
    report = report_of(model, host=host, x=X[:16], y=Y[:16], epochs=4)
    record = record_of(report)
    assert record.layers == ["first", "second", "head"]
    assert [sample.position for sample in record.samples] == [0, 1, 2, 3]

    def norms(arrays):
        return np.hypot(*np.reshape([np.linalg.norm(array) for array in arrays], (3, 2)).T)

    for sample, stretch in zip(record.samples, record.stretches, strict=True):
        before = twin.get_weights()
        loss = fit(twin, x=X[:16], y=Y[:16], epochs=1)["loss"]
        moves = norms([new - old for new, old in zip(twin.get_weights(), before, strict=True)])
        actual = [sample.gradients, sample.moves, stretch.rate, stretch.loss]
        assert_close(actual, [moves / 0.05, moves / norms(before), 0.05, loss], 1e-4)
    assert_close(model.get_weights(), twin.get_weights())


def deep(activation, **arguments):
    return [dense(f"d{depth}", activation, **arguments) for depth in range(10)]


def wide_normal():
    return {"class_name": "RandomNormal", "config": {"stddev": 1.5, "seed": None}}


def constant(value):
    return {"class_name": "Constant", "config": {"value": value}}


def recurrent(layers):
    return layers.SimpleRNN(4, None, recurrent_initializer=constant(0.5), name="recurrent")


ROOT = function("root", lambda x: (x * x) ** 0.5)
FAULTS = {
    "no gradient": (
        {"hidden": [dense("first"), function("stop", stop_gradient), dense("second")]},
        ["No gradient reaches layer 'first'. "],
    ),
    "dead layer": (
        {"hidden": [dense("first"), dense("dead", bias_initializer=constant(-99)), dense("third")]},
        ["No gradient reaches layers 'first' .* Layer 'dead' gives 0 for every example"],
    ),
    "exploding in time": (
        {"hidden": [lambda layers: layers.RepeatVector(20), recurrent]},
        ["explode with depth.* to 'recurrent'"],
    ),
    "wild targets": ({"y": with_rows(Y, 99999, 70, 90)}, ["targets hold wild .* 2 .* row 70 "]),
    "vanishing": ({"hidden": deep("sigmoid"), "name": "SGD"}, ["vanish with depth.* 'd0'"]),
    "exploding": (
        {"hidden": deep("relu", kernel_initializer=wide_normal())},
        ["explode with depth.* to 'd0'"],
    ),
    "high rate": ({"rate": 0.5}, ["rate is far too high.* layer '", "any more|^$"]),
    "low rate": ({"rate": 1e-6}, ["rate is far too low.* layer '"]),
    "large inputs": ({"x": 1000 * X}, ["inputs are far from unit scale: layer 'first'"]),
    "small inputs": (
        {"x": X / 1000},
        ["inputs are far from unit scale: layer 'first'", "any more|^$"],
    ),
    "large targets": ({"y": 1e4 * Y}, ["targets are far from unit scale: layer 'head'"]),
    "NaN input": (
        {"x": with_rows(X, np.nan, 500)},
        ["batch 32 of epoch 1, before layer 'first': the inputs .* row 500 "],
    ),
    "NaN target": ({"y": with_rows(Y, np.nan, 0)}, ["batch 1 of epoch 1, after .* the targets"]),
    "NaN forward": (
        {
            "hidden": [
                dense("first"),
                function("root", lambda x: (20 - x) ** 0.5),
                dense("second"),
            ],
            "x": with_rows(X, 90.0, 400),
        },
        ["batch 26 of epoch 1, in the forward pass, in layer 'root'"],
    ),
    "NaN backward": (
        {
            "hidden": [dense("first", None, use_bias=False), ROOT, dense("second")],
            "x": with_rows(X, 0.0, 400),
        },
        ["batch 26 of epoch 1, in the backward pass, in layer 'first' or between it and 'second'"],
    ),
    "overflow": (
        {"name": "SGD", "rate": 10.0},
        ["epoch 1, after the loss had exploded.* layer '", "rate is far too high"],
    ),
    "overflow before a NaN input": (
        {"name": "SGD", "rate": 10.0, "x": with_rows(X, np.nan, 500)},
        ["after the loss had exploded", "also comes in with the data.* row 500 ", "far too high"],
    ),
    "rescaled inputs": (
        {"hidden": [lambda layers: layers.Rescaling(1e-3), dense("first")], "x": 1000 * X},
        [],
    ),
    "bias before batch norm": ({"hidden": [dense("first", None), batch_norm]}, []),
}


def findings_with(host, hidden=(), name="Adam", rate=0.003, **data):
    model = net(host, support.make(name, host, learning_rate=rate), *hidden)
    return report_of(model, host=host, **data).findings


def assert_found(findings, patterns):
    assert len(findings) <= len(patterns), findings
    for index, pattern in enumerate(patterns):
        assert re.search(pattern, [*findings, ""][index]), findings


@pytest.mark.slow
@pytest.mark.grid
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_and_no_other(fault):
    arguments, patterns = FAULTS[fault]
    assert_found(findings_with(MAIN, **arguments), patterns)


@support.slow_after_the_first(KERAS_HOSTS)
def test_the_layer_of_a_nan_on_each_host(host):
    arguments, patterns = FAULTS["NaN forward"]
    assert_found(findings_with(host, **arguments), patterns)


@pytest.mark.slow
def test_a_second_input_is_traced_to_its_own_layer():
    keras = library(MAIN)
    inputs = [keras.Input((6,)), keras.Input((1,))]
    branches = [dense(name)(keras.layers)(each) for name, each in zip("ab", inputs, strict=True)]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(branches)))
    model.compile(space(MAIN).Adam(), "mse")
    findings = report_of(model, x=[X, with_rows(5e4 + 1e4 * Y, np.nan, 500)]).findings
    assert_found(findings, ["unit scale: layer 'b'", "before layer 'b': the inputs .* row 500 "])


@pytest.mark.slow
def test_auto_copes_with_raw_data_so_its_run_has_no_finding():
    assert report_of(net(MAIN, "auto"), x=100 * X, y=1e4 * Y, epochs=6).findings == []


@pytest.mark.slow
def test_with_keras_own_optimizer_it_goes_by_the_steps():
    arguments, patterns = FAULTS["no gradient"]
    frozen = dense("frozen", trainable=False)
    model = net(MAIN, space(MAIN).Lookahead(stock(MAIN).Adam(0.01)), frozen, *arguments["hidden"])
    with pytest.warns(UserWarning, match="not its gradients"):
        assert_found(report_of(model).findings, patterns)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(Rescue went back|skipped)")
def test_the_plot_marks_skips_and_rescues_and_draws_names_as_text():
    pytest.importorskip("matplotlib").use("agg")
    model = net(MAIN, space(MAIN).SGD(10.0, skip_spikes=True), dense("first"), is_built=False)
    rescue = callbacks(MAIN).Rescue()
    report = report_of(model, rescue, x=with_rows(X, np.nan, 600), epochs=4)
    record_of(report).layers[0] = r"a$\bad{$b"
    figure = report.plot()
    figure.savefig(io.BytesIO())
    losses, gradients = figure.axes[:2]
    marks = {each.get_label(): each for each in [*losses.lines, *losses.collections]}
    assert {117, 157} <= set(marks["skips"].get_xdata())
    assert len(marks["rescue"].get_segments()) == len(rescue.rescues) > 0
    assert [label.get_text() for label in gradients.get_yticklabels()] == [r"a$\bad{$b", "head"]


@pytest.mark.slow
def test_findings_are_there_after_an_error_and_leave_the_model_alone():
    model, report = net(MAIN, space(MAIN).Adam()), callbacks(MAIN).TrainingReport()
    with pytest.raises(RuntimeError, match="Nothing is recorded"):
        _ = report.findings
    with pytest.raises(RuntimeError, match="0 tries"):
        fit(model, report, callbacks(MAIN).Rescue(tries=0), y=with_rows(Y, np.nan, 500))
    before = model.get_weights()
    assert_found(report.findings, ["batch 32 of epoch 1, after layer 'head'"])
    support.assert_same(model.get_weights(), before)
    assert stepper_of(model.optimizer).gradient_log is None


@pytest.mark.slow
@support.needs_tensorflow
@support.slow_after_the_first(NEW_HOSTS)
def test_tensorboard_gets_the_figures_from_replicas(host, mirrored, tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with mirrored.scope():
        model = net(host, space(host).Adam(0.01, gradient_accumulation_steps=2))
    report = report_of(model, library(host).callbacks.TensorBoard(tmp_path), host=host)
    events = reading.EventAccumulator(str(tmp_path / "layers"), {"tensors": 0}).Reload()
    written = [support.tf.make_ndarray(e.tensor_proto) for e in events.Tensors("layer_step/head")]
    assert_close(written, [sample.moves[-1] for sample in record_of(report).samples])
    assert min(written) > 0
    assert "layer_gradient/first" in events.Tags()["tensors"]


def test_the_record_of_a_long_run_is_bounded():
    record, next_sample, layers = Record(), 0, np.ones(3)
    sizes = []
    for position in range(0, 4_000_000, 40):
        record.add_loss(position, 1 / (1 + position) if position != 120_000 else 7.0)
        if position >= next_sample:
            record.end_stretch(has_skipped=False, rate=0.1)
            record.add_sample(Sample(position, layers, layers, layers, layers))
            next_sample = position + record.gap_after(position)
            sizes.append(len(pickle.dumps(record)))
    assert max(sizes) < 1.2 * max(sizes[: 3 * MOST_SAMPLES])
    assert record.samples[0].position == 0
    assert max(stretch.highest for stretch in record.stretches) == 7
    assert math.isclose(record.samples[-1].position, 4e6, rel_tol=0.02)
