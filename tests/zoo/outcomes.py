"""Runs a case, and compares where two runs ended."""

from typing import NamedTuple

import numpy as np

from tests import support
from tests.zoo import specimens

_ROUNDING = 3e-7  # What float32 may lose of a weight over a few steps.


class Outcome(NamedTuple):
    sample: specimens.Specimen
    weights: list
    optimizer: object
    engines: set  # The names of those that took the updates.


def steps_for(sample, arguments):
    """Three updates, or two cycles and a half, and one more step if there is one to skip."""
    skips = "skip_nonfinite" in arguments or "skip_spikes" in arguments
    count = 5 if "gradient_accumulation_steps" in arguments else 3
    return specimens.gradient_steps(sample, count + skips, spoiled=1 if skips else None)


def outcome(case, way, is_measured=False, **more):
    sample = specimens.gathered(support.library(case.host), case.exhibits)
    arguments = case.arguments(sample.layer)
    optimizer = support.make(case.rule, case.host, **arguments | more)
    if is_measured:
        optimizer.track_metrics()
    with support.engines_used() as used:
        way(optimizer, sample.variables, steps_for(sample, arguments))
    return Outcome(sample, copies(sample.variables), optimizer, used.for_updates)


def copies(variables):
    return [np.array(value) for value in support.values(variables)]


def _norm(x):
    return np.linalg.norm(np.asarray(x, "float64").ravel())


def assert_moved_alike(sample, actual, expected, shares=1e-4):
    """Each variable ends within a share of the distance that it should have moved."""
    shares = np.broadcast_to(shares, len(expected))
    distances = [_norm(end - start) for end, start in zip(expected, sample.start, strict=True)]
    assert max(distances) > 1e-4, "Nothing moved."
    wrong = {}
    for index, variable in enumerate(sample.variables):
        error = _norm(actual[index] - expected[index])
        allowed = shares[index] * distances[index] + _ROUNDING * _norm(sample.start[index])
        if not error <= allowed:
            path = getattr(variable, "path", variable.name)
            wrong[f"{index}: {path}"] = f"{error:.2g} off, after moving {distances[index]:.2g}"
    assert not wrong


def assert_same_state(actual, expected):
    """Slots that show in the weights only later must be right too.

    An average and a cycle's sum are examples.
    """
    for index, (one, other) in enumerate(
        zip(support.state(actual), support.state(expected), strict=True)
    ):
        assert _norm(one - other) <= 1e-4 * _norm(other) + 1e-6, index
