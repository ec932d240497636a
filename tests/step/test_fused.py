"""Each of PyTorch's kernels against the rule that it stands in for."""

import numpy as np
import pytest

from tests import support
from tests.support import (
    HOSTS,
    assert_close,
    library,
    make,
    state,
    step,
    values,
)
from tests.zoo import test_ways

if support.keras.backend.backend() != "torch":
    pytest.skip("needs PyTorch", allow_module_level=True)

from tfa_optreg.backends.torch import engines

MAIN = HOSTS[0]
CHANGED = {
    "Adam": {"beta_1": 0.7, "beta_2": 0.8, "epsilon": 0.1, "amsgrad": True},
}
OPTIONS = {
    "plain": {},
    "decay": {"weight_decay": 0.1, "exclude_from_weight_decay": "b$", "lr_multipliers": {"a$": 2}},
    "clipped": {"clipvalue": 1, "global_clipnorm": 2},
    "extreme": {},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", [rule.__name__ for rule in engines.TABLE])
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_kernel_is_its_rule(name, option, monkeypatch):
    used, find = [], engines.kernel_for

    def trained_by(entry):
        monkeypatch.setattr(engines, "kernel_for", entry)
        rate = library(MAIN).optimizers.schedules.PolynomialDecay(0.1, 5, 0.0)
        changed = CHANGED.get(name, {}) if option != "plain" else {}
        optimizer, random = (
            make(name, MAIN, lr=rate, **changed, **OPTIONS[option]),
            np.random.RandomState(0),
        )
        weights = support.variables(MAIN, random.normal(size=(3, 4, 3)).astype("float32"))
        for index, size in enumerate(
            [1e-30, 0, 1e30, 1, 1e25, 0, 1] if option == "extreme" else [1, 3, 0.1, 1, 2, 1, 1]
        ):
            gradients = list((size * random.normal(size=(3, 4, 3))).astype("float32"))
            gradients[1] = gradients[1] if index > 1 else None
            step(optimizer, gradients, weights)
        return values(weights), state(optimizer)

    (weights, slots), (expected, their_slots) = (
        trained_by(lambda *given: used.append(find(*given)) or used[-1]),
        trained_by(lambda *_: None),
    )
    assert any(used) and not any(np.isnan(value).any() for value in weights + slots)
    assert_close(weights, expected)
    if (
        option != "extreme"
    ):  # There, one side holds an infinity where the other holds the largest float.
        assert_close(slots, their_slots)


def test_the_zoo_knows_every_fused_rule():
    assert [rule.__name__ for rule in engines.TABLE] == test_ways.FUSED_RULES
