"""A gradient that is not finite either shows in the weight, or leaves state that still trains."""

import itertools

import numpy as np
import pytest

from tests import support
from tests.support import HOSTS, RULES, make
from tfa_optreg.transforms import AdaptiveClip, Cautious, Centralize, KeepNorm, LowRank

MAIN = HOSTS[0]
CASES = {name: (name, {}) for name in RULES} | {
    "SOAP": ("SOAP", {"precondition_frequency": 1, "precondition_1d": True}),
    "Shampoo": ("Shampoo", {"precondition_frequency": 1}),
    "NorMuon": ("NorMuon", {"consistent_rms": 0.2}),
    "nuclear": ("ConditionalGradient", {"ord": "nuclear"}),
    "LowRank": ("Adam", {"transforms": LowRank(1, period=1, only=".")}),
    "KeepNorm": ("Adam", {"transforms": KeepNorm(only=".")}),
    "AdaptiveClip": ("Adam", {"transforms": AdaptiveClip(0.1, only=".")}),
    "Cautious": ("Adam", {"transforms": [Cautious(), Centralize()]}),
    "cautious": ("Adam", {"cautious": True}),
}
QUICK = ("SOAP", "Adafactor", "Ftrl", "NorMuon", "Lion", "LowRank", "ADOPT", "nuclear")


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[] if case in QUICK else pytest.mark.slow) for case in CASES],
)
@pytest.mark.grid
def test_no_state_is_spoiled_in_silence(case):
    assert_nothing_is_spoiled_in_silence(case)


@pytest.mark.parametrize("case", ["Cautious", "cautious"])
@pytest.mark.usefixtures("by_xla")
def test_nor_is_any_by_a_mask_in_xla(case):
    assert_nothing_is_spoiled_in_silence(case)


def assert_nothing_is_spoiled_in_silence(case):
    name, arguments = CASES[case]
    for bad, spoiled_step in itertools.product([np.nan, np.inf], [0, 1]):
        random = np.random.RandomState(0)
        shapes = [(3, 3), (3,)]
        start = [random.normal(size=shape).astype("float32") for shape in shapes]
        weights = support.variables(MAIN, start, ["dense/kernel", "dense/bias"])
        optimizer = make(name, MAIN, **arguments)
        for step in range(spoiled_step + 1):
            gradients = [random.normal(size=shape).astype("float32") for shape in shapes]
            for gradient in gradients if step == spoiled_step else ():
                gradient.flat[1] = bad
            support.step(optimizer, gradients, weights)
        has_nan = any(np.isnan(value).any() for value in support.state(optimizer))
        are_shown = [not np.isfinite(value).all() for value in support.values(weights)]
        assert all(are_shown) or not has_nan, (bad, spoiled_step)
