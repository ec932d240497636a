"""Auto's step, against the same maths in NumPy. Saved runs depend on each of its numbers."""

from typing import NamedTuple

import numpy as np
import pytest

from tests import support
from tests.rules.test_muon import assert_near, each_way, orthogonal
from tests.support import HOSTS, make, values
from tests.zoo import ways

SHAPES = {"a/kernel": (6, 4), "b/kernel": (3, 8), "head/kernel": (9, 2), "head/bias": (2,)}
SHAPES["embedding/embeddings"] = (5, 3)
_random = np.random.default_rng(0)
START = [_random.normal(size=shape).astype("float32") for shape in SHAPES.values()]
START[4] *= 0.04
START[2] *= 2  # So large that the head's steps are in proportion to it.
DIRECTIONS = [_random.normal(size=shape) for shape in SHAPES.values()]
# Clipped at first, and then so small that the steps fade. The head grows all along.
SIZES = [3, 0.5, 1, *[0.002] * 317]
GRADIENTS = [
    [(size * (d + 0.6 * _random.normal(size=d.shape))).astype("float32") for d in DIRECTIONS]
    for size in SIZES
]
PERIOD, BETA_1, BETA_2, DECAY, INPUT_SIZE = 3, 0.6, 0.9, 0.1, 0.5
ARGUMENTS = {
    "learning_rate": 0.004,
    "rate_factor": 4,
    "relative_rate": 0.5,
    "beta_1": BETA_1,
    "beta_2": BETA_2,
    "epsilon": 1e-4,
    "weight_decay": DECAY,
    "overrides": {"a/": {"period": PERIOD, "input_size": INPUT_SIZE}, "head/": {"is_head": True}},
}


class Run(NamedTuple):
    steps: int | None
    epochs: int | None
    weights_per_target: float
    holding_back: float = 0
    targets: float = 32

    @property
    def gradients(self):
        return GRADIENTS[: self.steps + 10] if self.steps else GRADIENTS

    def rate_at(self, t):
        end = self.steps or 0
        if t > end:
            share = 0.3 * min((t - end) / 20, 1)
        else:
            share = min(t / min(0.05 * end, 20), 1) * min((end - t + 1) / (0.6 * end), 1)
        return 0.008 * share / (1 + (t - 1) / 250) ** 0.3 / self.held_at(t) ** self.holding_back

    @property
    def epoch(self):
        return self.steps / self.epochs if self.epochs else 300

    @property
    def crowding(self):
        return min(self.weights_per_target / self.epoch, 10)

    def held_at(self, t):
        length = max(self.steps or 0, t)
        wanted = 1 + self.crowding**0.5 * (length / self.epoch) ** 2 / 3 / self.targets
        return min(wanted, max(length / 25, 1), 40) if self.holding_back else 1

    def plain_decay_at(self, t):
        return self.held_at(t) ** (self.holding_back / 1.5)

    def noise_at(self, t):
        repeats, crowding = max(t / self.epoch - 1, 0), self.crowding
        unheld = 0.27 * crowding / self.epoch**0.5 * repeats / (repeats + 6 / crowding)
        return unheld / self.held_at(t) ** 2


USUAL = Run(210, 7, 40, holding_back=0.5, targets=16)
OTHER_RUNS = {
    "caps of the decay": Run(90, 30, 1000),
    "no end": Run(None, None, 2000),
    "held back as it goes": Run(None, None, 2000, holding_back=1, targets=0.5),
    "few steps": Run(90, 30, 1000, holding_back=1),
    "the most that is held back": Run(2000, 200, 1000, holding_back=0.25),
}


def clipped_with_fades(index, run):
    squares = []
    for t, gradients in enumerate(run.gradients, 1):
        g = gradients[index] / max(np.linalg.norm(gradients[index]), 1)
        squares.append(np.sum(g**2, dtype="float64"))
        recent = np.average(squares, weights=0.98 ** np.arange(t)[::-1])
        yield t, g, min(8 * recent / np.mean(squares), 1) ** 0.5


def rms(w):
    return np.sqrt(np.mean(w**2))


def by_muon(index, run):
    w, m, trend, momentum = START[index].astype("float64"), 0, 0, 1 - 1 / PERIOD
    for t, g, fade in clipped_with_fades(index, run):
        m = momentum * m + (1 - momentum) * g
        if t % PERIOD != 1:
            continue
        for_repeats = min(2.8 * run.noise_at(t), 0.25) / max(
            rms(w) * INPUT_SIZE * len(w) ** 0.5, 1.4
        )
        d = fade / INPUT_SIZE * orthogonal(momentum * m + (1 - momentum) * g)
        d += DECAY * (run.plain_decay_at(t) + for_repeats / 0.04) * w
        trend += min(3 * PERIOD / t, 1) * (d - trend)
        share = 0.9 * t / (t + 300)
        w = w - run.rate_at(t) * min(t, PERIOD) ** 0.75 * (share * trend + (1 - share) * d)
    return w


def by_adam(index, run, first_size, is_head=False):
    w, m, v, growth = START[index].astype("float64"), 0, 0, 0
    for t, g, fade in clipped_with_fades(index, run):
        if is_head:
            cosine = np.sum(g * m) / np.linalg.norm(g) / np.linalg.norm(m) if t > 1 else 0
            growth = np.clip(growth + 0.05 * (cosine - 0.6), 0, 12)
            fade *= max(np.exp(growth), rms(w) / first_size / 4)
        m = BETA_1 * m + (1 - BETA_1) * g
        v = BETA_2 * v + (1 - BETA_2) * g**2
        ahead = BETA_1 * m / (1 - BETA_1 ** (t + 1)) + (1 - BETA_1) * g / (1 - BETA_1**t)
        u = ahead / (np.sqrt(v / (1 - BETA_2**t)) + 1e-4)
        for_repeats = min(run.noise_at(t), 1) / max(rms(w), first_size)
        plain = 0 if is_head else run.plain_decay_at(t)
        w = w - run.rate_at(t) * (fade * u + DECAY * (plain + for_repeats / 0.04) * w)
    return w


def assert_follows_numpy(way, host, run=USUAL, **arguments):
    weights = support.variables(host, [array.copy() for array in START], SHAPES)
    optimizer = make("Auto", host, **ARGUMENTS | run._asdict() | arguments)
    way(optimizer, weights, [list(map(support.tensor, step)) for step in run.gradients])
    head = [by_adam(2, run, 1 / 3, is_head=True), by_adam(3, run, 1, is_head=True)]
    expected = [by_muon(0, run), by_adam(1, run, 3**-0.5), *head, by_adam(4, run, 0.05)]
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


@pytest.mark.parametrize("run", OTHER_RUNS.values(), ids=OTHER_RUNS)
@pytest.mark.once
def test_other_runs(run):
    assert_follows_numpy(ways.cheaply, HOSTS[0], run)


@pytest.mark.parametrize(("way", "arguments"), list(each_way()))
def test_a_gradient_whose_squares_underflow_moves_no_further_than_another(way, arguments):
    """A dead layer's momentum sinks through this range."""
    gradient = np.full((64, 64), 1e-19, "float32")
    gradient[0, 0] = 2e-19
    weights = support.variables(HOSTS[0], [np.zeros((64, 64), "float32")], ["a/kernel"])
    optimizer = make("Auto", HOSTS[0], period=1, beta_1=0.0, **arguments)
    way(optimizer, weights, [[support.tensor(gradient)]])
    assert np.abs(values(weights)[0]).max() < 0.003
