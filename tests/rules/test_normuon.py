"""NorMuon's second moment belongs to each output neuron, whatever the kernel's layout."""

import numpy as np
import pytest

from tests.support import NEW_HOSTS, assert_close, library, make, step, values

MAIN = NEW_HOSTS[0]
STEPS = 3

both_lengths = pytest.mark.parametrize("rms", [None, 0.2])


def gradients(*shape):
    """Elements of very different sizes, so that neurons and matrices differ in their steps."""
    random = np.random.default_rng(0)
    sizes = np.exp(random.normal(size=(STEPS, *shape)))
    return (sizes * random.normal(size=sizes.shape)).astype("float32")


def trained(layer, input_shape, history, rule="NorMuon", **arguments):
    """The layer's first variable, from zero, and the optimizer."""
    keras = library(MAIN)
    model = keras.Sequential([keras.Input(input_shape), layer])
    # After two iterations the matrices' norms still differ.
    model.compile(make(rule, MAIN, learning_rate=1.0, ns_steps=2, **arguments), "mse")
    kernel = layer.weights[0]
    kernel.assign(np.zeros_like(history[0]))
    for gradient in history:
        step(model.optimizer, [gradient.copy()], [kernel])
    return values([kernel])[0], model.optimizer


def as_dense(history, rms, bounds=1, rule="NorMuon"):
    """Each part of the outputs, trained by the plain rule in a dense layer of its own."""
    arguments = {"consistent_rms": rms, "jit_compile": False}
    kernels = []
    for part in np.split(history, bounds, axis=-1):
        _, inputs, outputs = part.shape
        layer = library(MAIN).layers.Dense(outputs)
        kernels.append(trained(layer, (inputs,), part, rule, **arguments)[0])
    return np.hstack(kernels)


def test_the_first_step_is_equal_for_all_neurons_and_as_long_as_muons():
    history = gradients(4, 9)[:1]
    ours, muons = (as_dense(history, None, rule=rule) for rule in ("NorMuon", "Muon"))
    assert np.linalg.norm(muons, axis=0).std() > 0.1
    assert_close([np.linalg.norm(ours, axis=0)], [np.full(9, np.linalg.norm(muons) / 3)])


def test_a_neuron_without_gradients_stays_where_it_is():
    history = gradients(4, 9)
    history[..., 2] = 0
    kernel = as_dense(history, None)
    assert np.isfinite(kernel).all() and not kernel[:, 2].any()


@both_lengths
@pytest.mark.parametrize("groups", [1, 3])
def test_a_convolution(groups, rms):
    history = gradients(3, 2, 12)
    layer = library(MAIN).layers.Conv1D(12, 3, groups=groups)
    kernel, _ = trained(layer, (7, 2 * groups), history, consistent_rms=rms)
    expected = as_dense(history.reshape(STEPS, 6, 12), rms, groups)
    assert_close([kernel.reshape(6, 12)], [expected], 1e-4)


def test_a_transposed_convolution():
    history = gradients(3, 4, 10)
    layer = library(MAIN).layers.Conv1DTranspose(10, 3)
    kernel, _ = trained(layer, (7, 4), history.swapaxes(-1, -2))
    expected = as_dense(history.reshape(STEPS, 12, 10), None)
    assert_close([kernel.swapaxes(-1, -2).reshape(12, 10)], [expected], 1e-4)


@pytest.mark.parametrize(
    ("equation", "inputs", "outputs", "v_shape"),
    [("bd,dnh->bnh", (5,), (2, 4), (1, 2, 4)), ("bnh,nhd->bd", (2, 4), (5,), (1, 1, 5))],
)
def test_attention(equation, inputs, outputs, v_shape):
    history = gradients(*inputs, *outputs)
    layer = library(MAIN).layers.EinsumDense(equation, outputs)
    kernel, optimizer = trained(layer, inputs, history)
    expected = as_dense(history.reshape(STEPS, np.prod(inputs), -1), None)
    assert_close([kernel.reshape(expected.shape)], [expected], 1e-4)
    assert tuple(optimizer.get_slot(layer.weights[0], "v").shape) == v_shape


@both_lengths
def test_experts(rms):
    history = gradients(3, 6, 2)
    layer = library(MAIN).layers.EinsumDense("bei,ioe->beo", (2, 6))
    kernel, _ = trained(layer, (2, 3), history, consistent_rms=rms)
    expected = np.stack([as_dense(history[..., expert], rms) for expert in range(2)], -1)
    assert_close([kernel], [expected], 1e-4)


@both_lengths
@pytest.mark.parametrize(("split", "bounds"), [(3, 3), ([8, 2, 2], [8, 10])])
def test_a_fused_kernel(split, bounds, rms):
    history = gradients(5, 12)
    layer = library(MAIN).layers.Dense(12, name="qkv")
    kernel, _ = trained(layer, (5,), history, consistent_rms=rms, output_splits={"qkv": split})
    assert_close([kernel], [as_dense(history, rms, bounds)], 1e-4)
