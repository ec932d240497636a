"""The warning about a `fit` in which an optimizer had batches, but took no step."""

import warnings

from tfa_optreg.hosts import holders
from tfa_optreg.protocols import Model
from tfa_optreg.steppers.rule import RuleStepper


class StepWatch:
    """It is made when the `fit` begins."""

    def __init__(self, model: Model) -> None:
        steppers = holders.rule_steppers_of(model)
        watched = filter(_may_hold_back, steppers)
        self._at_start = {stepper: (_steps(stepper), _skips(stepper)) for stepper in watched}

    def warn_if_no_step(self) -> None:
        for stepper, (steps, skips) in self._at_start.items():
            if _steps(stepper) != steps:
                continue
            held = stepper.accumulated_batches()
            if held:
                cycle = stepper.settings.options.gradient_accumulation_steps
                warnings.warn(
                    f"This fit took no step: {stepper.kind} holds {held} of the {cycle} batches of "
                    "gradient_accumulation_steps. Pass tfa_optreg.callbacks.FinishAccumulation() "
                    f"to fit, or call finish_accumulation() on the {stepper.kind}.",
                    stacklevel=2,
                )
            elif _skips(stepper) > skips:
                warnings.warn(
                    f"This fit took no step: {stepper.kind} skipped every batch, because the "
                    "gradients held NaN or infinity.",
                    stacklevel=2,
                )


def _may_hold_back(stepper: RuleStepper) -> bool:
    options = stepper.settings.options
    return (options.accumulates or options.skip_nonfinite) and not stepper.runtime.in_v1_graph()


def _steps(stepper: RuleStepper) -> int:
    return int(stepper.runtime.numpy(stepper.iterations))


def _skips(stepper: RuleStepper) -> int:
    return int(stepper.runtime.numpy(stepper.get("skipped_steps")))
