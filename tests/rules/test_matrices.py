"""Each matrix inside a kernel takes the step that it would take in a dense layer of its own."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import NEW_HOSTS, assert_close, library, make, step, values

MAIN = NEW_HOSTS[0]
RULES = {"Muon": {"learning_rate": 1.0}, "ConditionalGradient": {"ord": "nuclear", "lambda_": 1.0}}
every_rule = pytest.mark.parametrize("rule", RULES)


def normal(*shape):
    """Its last axis varies in scale, so that a matrix differs from its parts side by side."""
    scales = np.geomspace(1, 0.05, shape[-1])
    return (np.random.default_rng(0).normal(size=shape) * scales).astype("float32")


def moved(rule, layer, input_shape, gradient, host=MAIN, **arguments):
    keras = library(host)
    model = keras.Sequential([keras.Input(input_shape), layer])
    model.compile(make(rule, host, **RULES[rule], **arguments), "mse")
    kernel = layer.weights[0]
    kernel.assign(np.zeros_like(gradient))
    step(model.optimizer, [gradient], [kernel])
    return values([kernel])[0]


def as_dense(rule, matrix):
    inputs, outputs = matrix.shape
    layer = library(MAIN).layers.Dense(outputs)
    return moved(rule, layer, (inputs,), np.array(matrix), jit_compile=False)


def by_parts(rule, matrix, bounds):
    return np.hstack([as_dense(rule, part) for part in np.split(matrix, bounds, axis=1)])


@every_rule
@pytest.mark.parametrize("host", NEW_HOSTS)
def test_experts(rule, host):
    gradient = normal(3, 6, 5)
    layer = library(host).layers.EinsumDense("bei,ioe->beo", (5, 6))
    expected = np.stack([as_dense(rule, gradient[..., expert]) for expert in range(5)], -1)
    assert_close([moved(rule, layer, (5, 3), gradient, host)], [expected], 1e-4)


@every_rule
def test_groups_of_a_convolution(rule):
    gradient = normal(3, 2, 12)
    result = moved(rule, library(MAIN).layers.Conv1D(12, 3, groups=3), (7, 6), gradient)
    assert_close([result.reshape(6, 12)], [by_parts(rule, gradient.reshape(6, 12), 3)], 1e-4)


@every_rule
def test_a_transposed_convolution(rule):
    gradient = normal(3, 4, 10)
    layer = library(MAIN).layers.Conv1DTranspose(10, 3)
    result = moved(rule, layer, (7, 4), gradient.transpose(0, 2, 1).copy()).transpose(0, 2, 1)
    assert_close([result.reshape(12, 10)], [as_dense(rule, gradient.reshape(12, 10))], 1e-4)


@every_rule
@pytest.mark.parametrize(("split", "bounds"), [(3, 3), ([8, 2, 2], [8, 10])])
def test_a_fused_kernel_is_split(rule, split, bounds):
    gradient = normal(5, 12)
    layer = library(MAIN).layers.Dense(12, name="qkv")
    with support.by_xla(rule == "Muon"):  # The nuclear norm refuses XLA.
        result = moved(rule, layer, (5,), gradient, output_splits={"qkv": split})
    assert_close([result], [by_parts(rule, gradient, bounds)], 1e-4)


def test_a_kernel_is_split_into_its_heads():
    gradient = normal(5, 3, 2, 4)
    layer = library(MAIN).layers.EinsumDense("bd,dknh->bknh", (3, 2, 4))
    result = moved("Muon", layer, (5,), gradient, output_splits={"@matrices": " Heads"})
    assert_close([result.reshape(5, 24)], [by_parts("Muon", gradient.reshape(5, 24), 6)], 1e-4)


@pytest.mark.parametrize(
    ("split", "message"),
    [(5, "cannot cut"), ([4, 4], "cannot cut"), ("heads", "their number"), ("qkv", "a number")],
)
def test_a_split_that_does_not_fit_raises(split, message):
    with pytest.raises(ValueError, match=message):
        layer = library(MAIN).layers.Dense(12)
        moved("Muon", layer, (5,), normal(5, 12), output_splits={"kernel": split})


def test_a_users_rule_reads_the_anatomy_and_gets_each_matrix():
    @dataclass(frozen=True)
    class UnitSteps(tfa.OnMatrices):
        learning_rate: tfa.Rate = 1.0

        def for_variable(self, path, shape):
            factor = 2.0 if path.anatomy.is_in_head else 1.0
            return super().for_variable(path, shape).knowing(factor=factor)

        def update(self, weight, gradient, state, step):
            def unit(matrix):
                return matrix / tfa.ops.norm(matrix, (-2, -1), keepdims=True)

            return weight - self.factor * self.on_each_matrix(unit, gradient), {}

    keras = library(MAIN)
    experts = [keras.layers.EinsumDense("bei,eio->beo", (2, 3)) for _ in range(2)]
    model = keras.Sequential([keras.Input((2, 3)), *experts])
    model.compile(tfa.create_optimizer(UnitSteps, host=MAIN), "mse")
    before = values(model.weights)
    step(model.optimizer, [normal(2, 3, 3)] * 2, model.weights)
    moves = np.subtract(support.values(model.weights), before)
    assert_close([np.linalg.norm(moves, axis=(2, 3))], [[[1, 1], [2, 2]]])


def test_a_convolution_has_no_heads():
    layer = library(MAIN).layers.Conv1D(12, 1)
    with pytest.raises(ValueError, match="no axis for its heads"):
        moved("Muon", layer, (3, 5), normal(1, 5, 12), output_splits={"kernel": "heads"})


def test_a_subclass_that_drops_what_its_base_has_found_raises():
    @dataclass(frozen=True)
    class Forgetful(tfa.rules.Muon):
        def for_variable(self, path, shape):
            return replace(super().for_variable(path, shape), ns_steps=3)

    optimizer = tfa.create_optimizer(Forgetful, host=MAIN)
    with pytest.raises(ValueError, match="replace would drop"):
        step(optimizer, [normal(2, 3)], [support.variable(MAIN, normal(2, 3))])


@support.needs_keras3
def test_only_the_lora_factor_that_has_a_fused_kernels_outputs_is_split():
    keras = library("keras3")
    fused, heads = (
        keras.layers.Dense(12, name="qkv"),
        keras.layers.EinsumDense("bd,dnh->bnh", (2, 4)),
    )
    model = keras.Sequential([keras.Input((8,)), fused, heads])
    fused.enable_lora(6)
    heads.enable_lora(2)
    model.compile(
        make("Muon", "keras3", learning_rate=1.0, output_splits=[("qkv", 3), (heads, "heads")])
    )
    factors = [fused.lora_kernel_a, fused.lora_kernel_b, heads.lora_kernel_b]
    gradients = [normal(*factor.shape) for factor in factors]
    before = values(factors)
    step(model.optimizer, gradients, factors)
    moves = [new - old for new, old in zip(values(factors), before, strict=True)]
    expected = [by_parts("Muon", *pair) for pair in zip(gradients, (1, 3, 1), strict=True)]
    assert_close(moves, expected, 1e-4)
