"""Warns of skipped steps, and stops at their limit, for a compiled step that can do neither itself."""

from typing import Any

from tfa_optreg import hosts
from tfa_optreg.core.steppers import RuleStepper, rule_steppers
from tfa_optreg.hosts import holders
from tfa_optreg.step.engine import sound_alarm
from tfa_optreg.step.step import SKIPS_THAT_WARN, skip_alarms


class SkipWatch:
    """Looks at the count only when an alarm could be due, because each look waits for the device."""

    def __init__(self, model: Any, nodes: list[RuleStepper]) -> None:
        self._model, self._nodes = model, nodes
        self._unwatched = 0
        self._patience = 1

    @classmethod
    def of(cls, model: Any) -> "SkipWatch | None":
        """None if the model's steps need no watching."""
        if not model.jit_compile:
            return None
        steppers = [optimizer._parts.stepper for optimizer in holders.ours(holders.optimizers_of(model))]
        nodes = [node for stepper in steppers for node in rule_steppers(stepper) if _is_mute(node)]
        return cls(model, nodes) if nodes else None

    def count(self, steps: int) -> None:
        self._unwatched += steps
        if self._unwatched >= self._patience:
            self._look()

    def _look(self) -> None:
        hosts.of_model(self._model).sync(self._model)
        distances = []
        for node in self._nodes:
            options, run = node.settings.options, node.skips_in_a_row()
            for has_happened, message, is_error in skip_alarms(options, run, self._unwatched):
                if has_happened:
                    sound_alarm(message, is_error)
            marks = (SKIPS_THAT_WARN, options.max_consecutive_skips or 0)
            # A good step may end this run, and a new one begin.
            distances += [mark - run if run < mark else mark for mark in marks if mark]
        self._unwatched, self._patience = 0, min(distances)


def _is_mute(node: RuleStepper) -> bool:
    return node.settings.options.skip_nonfinite and not node.runtime.alarms_when_compiled
