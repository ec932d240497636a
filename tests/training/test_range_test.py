"""What the range test sets aside, so that only its own rate counts."""

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, X, Y, assert_close, library, small_model, space

MAIN = HOSTS[0]
ours, stock, schedules = space(MAIN), support.stock(MAIN), library(MAIN).optimizers.schedules


def losses(optimizer, batch_size=8):
    model = small_model(MAIN, optimizer, run_eagerly=True)
    arguments = {"min_rate": 0.01, "max_rate": 0.1, "steps": 3, "shuffle": False, "verbose": 0}
    return tfa.find_learning_rate(model, X, Y, batch_size=batch_size, **arguments).losses


def groups(first, second):
    return ours.MultiOptimizer([(ours.SGD(first), "head")], default=stock.SGD(second))


PAIRS = {
    "warm-up": lambda: (ours.ScheduleFreeAdamW(warmup_steps=100), ours.ScheduleFreeAdamW()),
    "total_steps": lambda: (
        ours.Lookahead(ours.RectifiedAdam(total_steps=100)),
        ours.Lookahead(ours.RectifiedAdam()),
    ),
    "decay": lambda: (ours.SGD(decay=5), ours.SGD()),
    "multiplier": lambda: tuple(
        ours.SGD(lr_multipliers={"head": f}) for f in (tfa.schedules.WarmUp(2, 9), 2)
    ),
    "groups": lambda: (
        groups(tfa.schedules.WarmUp(0.2, 9), schedules.CosineDecay(0.1, 9)),
        groups(0.2, 0.1),
    ),
}


@pytest.mark.parametrize("case", PAIRS)
def test_other_schedules_are_set_aside(case):
    scheduled, plain = PAIRS[case]()
    assert_close([losses(scheduled)], [losses(plain)])


def test_it_counts_updates_and_not_batches():
    accumulated = losses(ours.Lookahead(ours.Adam(gradient_accumulation_steps=2)), batch_size=4)
    assert len(np.unique(accumulated)) == 3
    assert_close([accumulated], [losses(ours.Lookahead(ours.Adam()))])
