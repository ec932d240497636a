"""The stepper that applies a rule to gradients."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence

from tfa_optreg.checks import NonNegative, clean
from tfa_optreg.interfaces.host import StepRequest
from tfa_optreg.ops import Array
from tfa_optreg.protocols import (
    Config,
    Gradient,
    Op,
    Value,
    Variable,
    Varying,
    is_function,
    is_step_function,
)
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.selectors import Selection, Selectors
from tfa_optreg.settings.live import AssignableFloat
from tfa_optreg.settings.settings import RATE
from tfa_optreg.state.record import Record
from tfa_optreg.step import averaging, order, tasks
from tfa_optreg.step.slots import ACCUMULATED_STEPS, RANDOM_STREAM, SKIPPED_STEPS, SKIPS_IN_A_ROW
from tfa_optreg.step.varying import RATE_SCALE, SCHEDULE_START, current, scaled_rate, since_start
from tfa_optreg.steppers import (
    configs,
    editing,
    fetching,
    outside_changes,
    replicas,
    requests,
    schedules,
)
from tfa_optreg.steppers.base import Stepper

_CALLS_BETWEEN_LOOKS = 32


class RuleStepper(Stepper):
    """The innermost stepper, which has the rate.

    Attributes:
        is_in_fit: If so, it is a callback that sets the rate, and that scales a schedule.
        count_at_load: The step count that the latest load has left.
        count_at_new_rate: That at which the user last set the rate of a run that had begun.
    """

    is_in_fit = False
    count_at_load: Array = None
    count_at_new_rate: Array = None
    _calls = 0
    _rate_at_look: float | None = None

    # Stepping

    def apply(self, request: StepRequest) -> Op:
        request = requests.checked(self, request)
        by_key = self._summed_over_replicas(request)
        records = self._taking_part(by_key, request.only_decayed)
        gradients = [by_key.get(self.runtime.key(record.variable)) for record in records]
        results = []
        with fetching.ahead(self, list(by_key.values())):
            self.look_at_schedule_if_due()
            for step in replicas.steps_for(self, records, gradients):
                results.append(order.take_step(step))
        self.has_stepped = True
        return self.runtime.joined(results)

    def finish_accumulation(self) -> None:
        if self.settings.options.accumulates and self.state.trained():
            for step in replicas.steps_for(self, self.state.trained()):
                order.finish_cycle(step)

    def _summed_over_replicas(self, request: StepRequest) -> dict[Hashable, Gradient]:
        """The gradients by their variables' keys. A float8 scale takes the highest, not the sum."""
        gradients: dict[Hashable, Gradient] = {}
        scales: dict[Hashable, Gradient] = {}
        for gradient, variable in zip(request.gradients, request.variables, strict=True):
            if self.state.record_of(variable).layout.is_float8_scale:
                scales[self.runtime.key(variable)] = gradient
            else:
                gradients[self.runtime.key(variable)] = gradient
        loss_scale = self.settings.options.loss_scale_factor
        summed = self.runtime.summed(list(gradients.values()), loss_scale, request.aggregates)
        highest = self.runtime.highest(list(scales.values()))
        return dict(zip([*gradients, *scales], [*summed, *highest], strict=True))

    def _taking_part(
        self, with_gradients: dict[Hashable, Gradient], only_decayed: Sequence[Variable] | None
    ) -> list[Record]:
        key = self.runtime.key
        keys = set(with_gradients)
        if self.settings.options.use_ema or self.settings.options.accumulates:
            # These also concern the variables that have no gradient in this call.
            keys.update(key(record.variable) for record in self.state.trained())
        records = self.state.records_with_keys(keys)
        if not only_decayed:
            return records
        decayed = set(map(key, only_decayed))
        return [record.with_formula(decays=key(record.variable) in decayed) for record in records]

    def look_at_schedule_if_due(self) -> None:
        """A loop of the user's has no beginning, at which an ended schedule could restart."""
        is_due = self._calls % _CALLS_BETWEEN_LOOKS == 0 and not self.is_in_fit
        follows_load = not self.has_stepped and self.count_at_load is not None
        self._calls += 1
        if not is_due or not self.settings.has_schedule():
            return
        # After a load it looks even from inside a trace, where the framework lets it.
        with self.runtime.creating() if follows_load else contextlib.nullcontext():
            if self.runtime.is_eager() and (follows_load or self._has_rate_stood_still()):
                self.warn_if_schedule_has_ended(schedules.position(self))

    def _has_rate_stood_still(self) -> bool:
        """Since the last look. The whole schedule is too slow to look at each time."""
        earlier_rate, self._rate_at_look = self._rate_at_look, float(self.next_rate())
        return self._rate_at_look in (earlier_rate, 0)

    def warn_if_schedule_has_ended(self, steps: int) -> None:
        if schedules.has_ended(self, steps):
            self.warn_once(
                "ended schedule",
                f"{self.kind} is past the end of its schedule, at a rate too low to learn with. "
                "Give the recipe or the schedule this run's steps: epochs times batches.",
            )

    def random_stream_for_rounding(self, variable: Variable) -> Variable | None:
        if not self.state.has(variable):
            return None
        record = self.state.record_of(variable)
        return (
            record.slots.get(RANDOM_STREAM) if record.treatment.formula.rounds_at_random else None
        )

    def skips_in_a_row(self) -> int:
        return self._count_of(SKIPS_IN_A_ROW)

    def accumulated_batches(self) -> int:
        return self._count_of(ACCUMULATED_STEPS)

    def _count_of(self, name: str) -> int:
        counter = self.state.shared().get(name)
        return 0 if counter is None else int(self.runtime.numpy(counter))

    # Arguments

    def get(self, name: str) -> Value:
        if name == "skipped_steps":
            return self.state.shared().get(SKIPPED_STEPS, 0)
        if name == RATE and RATE not in self.settings.values():
            return 1.0  # The rule has none, but Keras's callbacks log every optimizer's.
        value = editing.read(self, name)
        if name != RATE or not is_function(value) or not self.host.is_new_style:
            return value
        rate = self.next_rate()  # There, the attribute is a schedule's value, as in Keras.
        if self.is_in_fit and self.runtime.is_eager():  # Keras 2's callbacks assign to it.
            return AssignableFloat.of(float(rate), functools.partial(self.set, RATE))
        return rate

    def next_rate(self) -> Varying:
        self.arguments.make_variables()
        backend, steering = self.runtime.backend(), self.arguments.steering()
        steps = since_start(backend.scalar(self.iterations), steering.get(SCHEDULE_START), backend)
        rate = current(self.arguments.for_step().get(RATE, 1.0), steps, backend, "float32")
        return scaled_rate(rate, steering.get(RATE_SCALE), backend)

    def set(self, name: str, value: Value) -> Op:
        if name not in self.settings.values():
            raise AttributeError(f"{self.kind} has no {name.replace('_', ' ')} to set.")
        is_by_callback = name == RATE and self.is_in_fit and not is_function(value)
        if is_by_callback and is_step_function(self.given_rate()):
            return schedules.scale_to(self, clean(RATE, self.runtime.numpy(value), NonNegative))
        result = editing.change(self, name, value)
        if name == RATE and self.has_stepped and not self.is_in_fit and self.runtime.is_eager():
            self.count_at_new_rate = self.present_count()
        return result

    def is_at(self, count: Array) -> bool:
        """Whether it has taken no step since it had this count, which may be None."""
        read = self.runtime.numpy
        return count is not None and bool(read(count) == read(self.iterations))

    def config(self) -> Config:
        return configs.of_arguments(self)

    def exclude_from_decay(self, variables: Sequence[Variable], patterns: Value) -> None:
        if self.has_stepped:
            raise ValueError(
                "exclude_from_weight_decay() can only be called before the first step."
            )
        earlier = self.settings.values()["exclude_from_weight_decay"]
        self.set("exclude_from_weight_decay", earlier + clean("var_names", patterns, Selectors))
        if variables:
            undecayed = (*self.settings.undecayed, Selection(tuple(variables)))
            self.arguments.replace_fixed(dataclasses.replace(self.settings, undecayed=undecayed))
            editing.renew_treatments(self)

    def weight_decay_of(self, variable: Variable) -> Varying:
        treatment = self.state.record_of(variable).treatment
        if not treatment.formula.decays:
            return None
        rule = treatment.formula.rule
        name = traits_of(rule).decay_argument(rule)
        return treatment.overridden.get(name, self.arguments.present(name))

    # Averaged weights

    def has_averages(self) -> bool:
        return self.settings.options.use_ema or self.rule_defines("for_evaluation")

    def assign_averages(self, variables: Sequence[Variable]) -> Op:
        records = self.state.trained(variables)
        result = None
        with outside_changes.own_move(self):
            if self.rule_defines("for_evaluation"):
                result = replicas.run_task(self, tasks.to_evaluation, records)
            if self.settings.options.use_ema:
                steps = replicas.steps_for(self, replicas.without_scales(records))
                result = self.runtime.joined([averaging.assign_averages(step) for step in steps])
        return result

    def finalize(self, variables: Sequence[Variable]) -> None:
        if self.settings.options.use_ema or self.rule_defines("for_training"):
            self.assign_averages(variables)


def rule_steppers(root: Stepper) -> list[RuleStepper]:
    return [node for node in root.tree() if isinstance(node, RuleStepper)]
