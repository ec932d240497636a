"""The alarms about skipped steps that a step cannot sound itself."""

import warnings
from typing import Any

import numpy as np

from tfa_optreg import hosts, ops
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.steppers import RuleStepper, rule_steppers
from tfa_optreg.hosts import holders
from tfa_optreg.step.engine import sound_alarm
from tfa_optreg.step.step import SKIPS_THAT_WARN, skip_alarms


class SkipWatch:
    """Warns of a compiled step's skips, and stops at their limit.

    It looks at the count only when an alarm could be due, because each look waits for the device.
    """

    def __init__(self, model: Any, nodes: list[RuleStepper]) -> None:
        self._model, self._nodes = model, nodes
        self._unwatched = 0
        self._patience = 1

    @classmethod
    def of(cls, model: Any) -> "SkipWatch | None":
        """None if the model's steps need no watching."""
        if not model.jit_compile:
            return None
        nodes = [node for node in _skipping(model) if not node.runtime.alarms_when_compiled]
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


def warn_of_spoiled_statistics(model: Any) -> None:
    """A forward pass writes batch norm's statistics before the optimizer can skip its batch."""
    nodes = [node for node in _skipping(model) if not node.runtime.is_graph()]
    if not any(node.runtime.numpy(node.get("skipped_steps")) for node in nodes):
        return
    read = nodes[0].runtime.numpy
    floats = [weight for weight in model.non_trainable_weights if "float" in ops.dtype(weight)]
    if spoiled := [path_of(weight) for weight in floats if not np.isfinite(read(weight)).all()]:
        warnings.warn(
            f"Steps were skipped, but their forward passes left NaN or infinity in {spoiled[:5]}, which spoils "
            "predictions. tfa_optreg.optimizers.utils.fit_bn recomputes batch norm's statistics from clean data.",
            stacklevel=2,
        )


def _skipping(model: Any) -> list[RuleStepper]:
    steppers = [
        optimizer._parts.stepper for optimizer in holders.ours(holders.optimizers_of(model))
    ]
    return [
        node
        for stepper in steppers
        for node in rule_steppers(stepper)
        if node.settings.options.skip_nonfinite
    ]
