"""The alarms about skipped steps that a step cannot sound itself."""

import warnings

import numpy as np

from tfa_optreg import hosts, ops
from tfa_optreg.hosts import holders
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Model
from tfa_optreg.step import skipping
from tfa_optreg.step.backends.base import sound_alarm
from tfa_optreg.steppers.rule import RuleStepper


class SkipWatch:
    """Warns of a compiled step's skips, and stops at their limit.

    It looks at the count only when an alarm could be due, because each look waits for the device.
    """

    def __init__(self, model: Model, steppers: list[RuleStepper]) -> None:
        self._model = model
        self._steppers = steppers
        self._steps_since_look = 0
        self._steps_until_look = 1

    @classmethod
    def of(cls, model: Model) -> "SkipWatch | None":
        """None if the model's steps need no watching."""
        if not model.jit_compile:
            return None
        silent = [each for each in _skipping(model) if not each.runtime.alarms_when_compiled]
        return cls(model, silent) if silent else None

    def count(self, steps: int) -> None:
        """Notes that the model has taken this many more steps."""
        self._steps_since_look += steps
        if self._steps_since_look >= self._steps_until_look:
            self._look()

    def _look(self) -> None:
        hosts.of_model(self._model).sync(self._model)
        distances = []
        for stepper in self._steppers:
            options = stepper.settings.options
            in_a_row = stepper.skips_in_a_row()
            for alarm in skipping.alarms(options, in_a_row, self._steps_since_look):
                if alarm.is_due:
                    sound_alarm(alarm.message, alarm.is_error)
            distances.append(_steps_to_reach(skipping.SKIPS_THAT_WARN, in_a_row))
            if options.max_consecutive_skips:
                distances.append(_steps_to_reach(options.max_consecutive_skips, in_a_row))
        self._steps_since_look = 0
        self._steps_until_look = min(distances)


def _steps_to_reach(mark: int, in_a_row: int) -> int:
    """The fewest steps after which the skips in a row can newly reach a mark."""
    return mark - in_a_row if in_a_row < mark else mark  # Past it, they must begin again from 0.


def warn_of_spoiled_statistics(model: Model) -> None:
    """A forward pass writes batch norm's statistics before the optimizer can skip its batch."""
    steppers = [stepper for stepper in _skipping(model) if not stepper.runtime.in_v1_graph()]
    if not any(stepper.runtime.numpy(stepper.get("skipped_steps")) for stepper in steppers):
        return
    runtime = steppers[0].runtime
    floats = [weight for weight in model.non_trainable_weights if "float" in ops.dtype(weight)]
    spoiled = [path_of(weight) for weight in floats if not np.isfinite(runtime.numpy(weight)).all()]
    if spoiled:
        warnings.warn(
            f"Steps were skipped, but their forward passes left NaN or infinity in {spoiled[:5]}, "
            "which spoils predictions. tfa_optreg.optimizers.utils.fit_bn recomputes batch norm's "
            "statistics from clean data.",
            stacklevel=2,
        )


def _skipping(model: Model) -> list[RuleStepper]:
    steppers = holders.rule_steppers_of(model)
    return [stepper for stepper in steppers if stepper.settings.options.skip_nonfinite]
