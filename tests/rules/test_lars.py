"""LARS where a norm is 0. tests/oracles has its other steps."""

import numpy as np
import pytest

from tests import support
from tests.support import HOSTS, assert_close, make, values

GRADIENT = np.float32([[30, 0], [0, -40]])


@pytest.mark.parametrize("host", HOSTS)
def test_weights_at_zero_take_the_step_of_weights_with_a_norm_of_one(host):
    weights = support.variables(host, [0 * GRADIENT] * 2, ["dense/kernel", "dense/bias"])
    support.step(make("LARS", host, learning_rate=2.0), [GRADIENT, GRADIENT / 100], weights)
    assert_close(values(weights), [-2 * 0.001 * GRADIENT / 50] * 2, 1e-7)


@pytest.mark.parametrize(("decay", "lost"), [(0.1, 0.001), (1e-4, 1e-4)])
def test_without_a_gradient_the_decay_is_no_longer_than_a_step(decay, lost):
    """All layers before one that starts at zero have no gradient in the first step."""
    weights = support.variables(HOSTS[0], [GRADIENT])
    support.step(make("LARS", HOSTS[0], weight_decay=decay), [0 * GRADIENT], weights)
    assert_close(values(weights), [(1 - lost) * GRADIENT], 1e-6)
