"""What all ways of stepping share, and so cannot check in each other, against maths in NumPy."""

import numpy as np
import pytest

from tests.zoo import exhibits, specimens, ways
from tests.zoo.cases import KERAS, Case
from tests.zoo.outcomes import assert_moved_alike, outcome, steps_for

CLIPPING = [("clipvalue",), ("clipnorm",), ("global_clipnorm",), ("clipvalue", "clipnorm")]
CLIPPING += [("clipvalue", "global_clipnorm")]


def norm(arrays):
    return np.sqrt(sum(np.sum(np.square(array)) for array in arrays))


def clipped(gradients, clipvalue=None, clipnorm=None, global_clipnorm=None, **_):
    """Elements first, so that the norms are those of what is left."""
    if clipvalue:
        gradients = [np.clip(gradient, -clipvalue, clipvalue) for gradient in gradients]
    if clipnorm:
        gradients = [
            gradient * clipnorm / max(norm([gradient]), clipnorm) for gradient in gradients
        ]
    if global_clipnorm:
        scale = global_clipnorm / max(norm(gradients), global_clipnorm)
        gradients = [gradient * scale for gradient in gradients]
    return gradients


def wide_steps(sample, arguments):
    return [
        [g.astype("float64") for g in specimens.as_arrays(step)]
        for step in steps_for(sample, arguments)
    ]


def descent(sample, arguments):
    """The weights before and after each step of SGD."""
    path = [sample.start]
    for gradients in wide_steps(sample, arguments):
        moves = [
            arguments["learning_rate"] * gradient for gradient in clipped(gradients, **arguments)
        ]
        path.append([weight - move for weight, move in zip(path[-1], moves, strict=True)])
    return path


def adam(weight, gradients, learning_rate, beta_1, beta_2, epsilon):
    m = v = 0.0
    for step, gradient in enumerate(gradients, 1):
        m = beta_1 * m + (1 - beta_1) * gradient
        v = beta_2 * v + (1 - beta_2) * gradient**2
        rate = learning_rate * np.sqrt(1 - beta_2**step) / (1 - beta_1**step)
        weight = weight - rate * m / (np.sqrt(v) + epsilon)
    return weight


@pytest.mark.parametrize("options", CLIPPING, ids="+".join)
def test_clipping(options):
    case = Case("SGD", options, ("Dense", "Embedding"))
    found = outcome(case, ways.cheaply)
    expected = descent(found.sample, case.arguments([]))[-1]
    assert_moved_alike(found.sample, found.weights, expected)


@pytest.mark.slow
def test_adam_on_every_layer():
    names = [name for name in exhibits.layer_kinds(KERAS) if name != "constrained"]
    if (
        exhibits.BACKEND == "jax"
    ):  # There each backward pass has to be compiled, so a quarter of them must do.
        names = dict.fromkeys([*names[::4], *exhibits.foreign(KERAS)])
    case = Case("Adam", (), tuple(names))
    found = outcome(case, ways.cheaply)
    arguments = case.arguments([])
    histories = zip(*wide_steps(found.sample, arguments), strict=True)
    expected = [
        adam(start, history, **arguments)
        for start, history in zip(found.sample.start, histories, strict=True)
    ]
    assert_moved_alike(found.sample, found.weights, expected)


@pytest.mark.slow
def test_metrics_of_whole_and_of_sampled_variables():
    case = Case("SGD", (), ("sample", "Embedding"))
    found = outcome(case, ways.cheaply, is_measured=True)
    arguments = case.arguments([])
    gradient_norms = [norm(gradients) for gradients in wide_steps(found.sample, arguments)]
    weight_norms = [norm(weights) for weights in descent(found.sample, arguments)[:-1]]
    ratio = arguments["learning_rate"] * np.mean(gradient_norms) / np.mean(weight_norms)
    metrics = found.optimizer.read_metrics()
    assert metrics["gradient_norm"] == pytest.approx(np.mean(gradient_norms), rel=1e-4)
    assert metrics["update_ratio"] == pytest.approx(ratio, rel=0.02)
