"""Auto's step, against the manual's formulas in NumPy."""

import numpy as np
import pytest

from tests import support
from tests.rules.test_muon import assert_near, each_way, orthogonal
from tests.support import HOSTS, make, values
from tests.zoo import ways

SHAPES = {"a/kernel": (6, 4), "b/kernel": (3, 8), "head/kernel": (9, 2), "head/bias": (2,)}
_random = np.random.default_rng(0)
START = [_random.normal(size=shape).astype("float32") for shape in SHAPES.values()]
START[2] *= 2  # So large that the head's steps are in proportion to it.
DIRECTIONS = [_random.normal(size=shape) for shape in SHAPES.values()]
# Clipped at first, and then so small that the steps fade. The head grows all along.
SIZES = [3, 0.5, 1, *[0.002] * 97]
GRADIENTS = [
    [(size * (d + 0.6 * _random.normal(size=d.shape))).astype("float32") for d in DIRECTIONS]
    for size in SIZES
]
END, EPOCH, PERIOD, BETA_1, BETA_2, DECAY, CROWDING = 90, 30, 3, 0.6, 0.9, 0.1, 20
ARGUMENTS = {
    "learning_rate": 0.004,
    "rate_factor": 2,
    "steps": END,
    "epochs": END // EPOCH,
    "beta_1": BETA_1,
    "beta_2": BETA_2,
    "epsilon": 1e-4,
    "weight_decay": DECAY,
    "weights_per_target": CROWDING,
    "overrides": {"a/": {"period": PERIOD}, "head/": {"is_head": True}},
}


def rate_at(t):
    if t > END:
        share = 0.3 * (t - END) / 20
    else:
        share = min(t / (0.05 * END), 1) * min((END - t + 1) / (0.6 * END), 1)
    return 0.008 * share / (1 + (t - 1) / 250) ** 0.3


def noise_at(t):
    repeats = max(t / EPOCH - 1, 0)
    return 0.27 * CROWDING / EPOCH**1.5 * repeats / (repeats + 0.6)


def clipped_with_fades(index):
    squares = []
    for t, gradients in enumerate(GRADIENTS, 1):
        g = gradients[index] / max(np.linalg.norm(gradients[index]), 1)
        squares.append(np.sum(g**2, dtype="float64"))
        recent = np.average(squares, weights=0.98 ** np.arange(t)[::-1])
        yield t, g, min(2 * recent / np.mean(squares), 1) ** 0.5


def size_of(w):
    return np.sqrt(np.mean(w**2) * (len(w) if w.ndim == 2 else 1))


def by_muon(index):
    w, m, trend, momentum = START[index].astype("float64"), 0, 0, 1 - 1 / PERIOD
    for t, g, fade in clipped_with_fades(index):
        m = momentum * m + (1 - momentum) * g
        if t % PERIOD != 1:
            continue
        for_repeats = min(2.8 * noise_at(t), 0.25) / max(size_of(w), 1.4)
        d = fade * orthogonal(momentum * m + (1 - momentum) * g)
        d += DECAY * (1 + for_repeats / 0.04) * w
        trend += min(3 * PERIOD / t, 1) * (d - trend)
        share = 0.9 * t / (t + 300)
        w = w - rate_at(t) * min(t, PERIOD) ** 0.75 * (share * trend + (1 - share) * d)
    return w


def by_adam(index, is_head):
    w, m, v, growth = START[index].astype("float64"), 0, 0, 0
    first_size = len(w) ** -0.5 if w.ndim == 2 else 1
    for t, g, fade in clipped_with_fades(index):
        if is_head:
            cosine = np.sum(g * m) / np.linalg.norm(g) / np.linalg.norm(m) if t > 1 else 0
            growth = max(growth + 0.05 * (cosine - 0.6), 0)
            fade *= max(np.exp(growth), size_of(w) / 4)
        m = BETA_1 * m + (1 - BETA_1) * g
        v = BETA_2 * v + (1 - BETA_2) * g**2
        ahead = BETA_1 * m / (1 - BETA_1 ** (t + 1)) + (1 - BETA_1) * g / (1 - BETA_1**t)
        u = ahead / (np.sqrt(v / (1 - BETA_2**t)) + 1e-4)
        for_repeats = noise_at(t) / first_size / max(size_of(w), 1)
        w = w - rate_at(t) * (fade * u + DECAY * ((not is_head) + for_repeats / 0.04) * w)
    return w


def assert_follows_numpy(way, host, **arguments):
    weights = support.variables(host, [array.copy() for array in START], SHAPES)
    optimizer = make("Auto", host, **ARGUMENTS | arguments)
    way(optimizer, weights, [list(map(support.tensor, step)) for step in GRADIENTS])
    expected = [by_muon(0), by_adam(1, False), by_adam(2, True), by_adam(3, True)]
    for start, actual, wanted in zip(START, values(weights), expected, strict=True):
        assert_near(actual - start, wanted - start)


@pytest.mark.parametrize(("way", "arguments"), list(each_way()))
def test_it_follows_its_formulas(way, arguments):
    assert_follows_numpy(way, HOSTS[0], **arguments)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.slow
@pytest.mark.once
def test_each_host_follows_them_without_compiling(host):
    assert_follows_numpy(ways.cheaply, host, jit_compile=False)
