from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Period, Share
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State, WrapperRule
from tfa_optreg.rules.traits import traits


@traits(shared_arguments=("sync_period",))
@dataclass(frozen=True)
class Lookahead(WrapperRule):
    """Lets another optimizer run ahead, then steps part of the way to where it got.

        every sync_period steps:  slow = slow + slow_step_size * (w - slow);  w = slow

    Zhang et al., 2019, https://arxiv.org/abs/1907.08610

    Args:
        optimizer: The inner optimizer, which trains the weights, or its name.
        sync_period: The number of the inner optimizer's steps in each run ahead.
        slow_step_size: The share of the way that the slow weights go.
    """

    sync_period: Period = 6
    slow_step_size: Share = 0.5

    # The default of `optimizer`, so that `Lookahead()` is the optimizer that "Ranger" names.
    default_inner = "RectifiedAdam"

    def slots(self) -> list[Slot]:
        return [Slot("slow", initial="weight")]

    def is_due(self, step: Array) -> Array:
        return ops.equal(step % self.sync_period, 0)

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        slow = state["slow"] + self.slow_step_size * (weight - state["slow"])
        return slow, {"slow": slow}
