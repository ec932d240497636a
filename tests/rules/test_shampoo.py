"""Shampoo where its covariances are singular, and the steps at which it changes its ways."""

import numpy as np
import pytest

from tests import support
from tests.support import HOSTS, assert_close, make, step, values

MAIN = HOSTS[0]
EARLY = {"precondition_frequency": 2}


def moves(history, **arguments):
    """Each step, at a rate of 1."""
    optimizer = make("Shampoo", MAIN, learning_rate=1.0, **arguments)
    zeros = np.zeros(history[0].shape, "float32")
    weight = support.variable(MAIN, zeros.copy())
    found = []
    for gradient in history:
        step(optimizer, [gradient.astype("float32")], [weight])
        found.append(-values([weight])[0])
        weight.assign(zeros)
    return np.array(found)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def lengths(steps):
    return np.linalg.norm(steps.reshape(len(steps), -1), axis=1)


def rank_one(seed):
    return np.outer(normal(96, seed=seed), normal(40, seed=seed + 100))


SINGULAR = {
    "always the same": [rank_one(0)] * 6,
    "always new": [rank_one(seed) for seed in range(6)],
    "dead units": normal(6, 96, 40) * (np.arange(96) < 3)[:, None] * (np.arange(40) < 2),
    "zero at first": [0 * rank_one(0)] * 4 + [rank_one(0), rank_one(1)],
    "constant": np.ones((6, 3, 3, 8, 16)),
}


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("name", SINGULAR)
@pytest.mark.grid
def test_singular_covariances_give_descending_steps_of_adams_length(name, size):
    history = size * np.array(SINGULAR[name])
    ours = moves(history, beta_1=0.0, **EARLY)
    adams = moves(history, beta_1=0.0, max_precondition_dim=0)
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(lengths(ours), lengths(adams), rtol=1e-4)
    for move, gradient in zip(ours, history, strict=True):
        assert np.vdot(move, gradient) > 0 or not gradient.any()


def test_scattered_rows_of_zeros_do_not_break_the_eigenvectors():
    """PyTorch's eigh fails on about half of such covariances as they are."""
    for seed in range(8):
        gradient = np.ones((128, 16)) * (normal(128, 1, seed=seed) > 0.5)
        (move,) = moves([gradient], start_preconditioning_step=1)
        assert_close([move], [gradient], 0.01)


def test_rounding_errors_do_not_turn_a_step_of_rank_one():
    gradient = rank_one(0)
    last = moves([gradient] * 4, **EARLY)[-1]
    assert np.vdot(last, gradient) > 0.999 * np.linalg.norm(last) * np.linalg.norm(gradient)


def test_the_first_root_makes_a_gradient_orthogonal():
    (move,) = moves(normal(1, 5, 8), start_preconditioning_step=1)
    singular_values = np.linalg.svd(move, compute_uv=False)
    assert_close([singular_values], [np.full(5, 8**0.5)], 1e-3)


def test_roots_are_first_made_at_the_start_and_then_once_a_period():
    optimizer = make("Shampoo", MAIN, start_preconditioning_step=5, precondition_frequency=3)
    weight = support.variable(MAIN, np.zeros((4, 3), "float32"))
    last, refreshes = np.zeros((4, 4)), []
    for count, gradient in enumerate(normal(12, 4, 3).astype("float32"), 1):
        step(optimizer, [gradient], [weight])
        (root,) = values([optimizer.get_slot(weight, "root_0")])
        if (root != last).any():
            refreshes.append(count)
        last = root.copy()
    assert refreshes == [5, 8, 11]


def test_a_long_axis_gets_no_state_of_its_own():
    optimizer = make("Shampoo", MAIN)
    table = np.zeros((5000, 4), "float32")
    optimizer.build([support.variable(MAIN, table)])
    assert sum(value.size for value in support.state(optimizer)) < 2.01 * table.size


def test_a_preconditioned_momentum_is_not_packed():
    history = [rank_one(0)] * 4
    exact, packed = (moves(history, state_dtype=form, **EARLY)[-1] for form in ("float32", "int8"))
    assert np.linalg.norm(packed - exact) < 0.05 * np.linalg.norm(exact)
