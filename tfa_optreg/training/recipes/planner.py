"""Gives an `Auto` its plan: the choices of `version_2.py`, and the course of each `fit`.

Until its first step it chooses anew whenever the model or the run has changed. From then on the
choices are part of its saved state.
"""

import contextlib
import dataclasses
import json
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from tfa_optreg import hosts
from tfa_optreg.parts.layers import tree_of
from tfa_optreg.parts.selectors import Selection, Selector
from tfa_optreg.protocols import Config, Model, Value, Variable
from tfa_optreg.rules.auto import DEFAULT_RATE, Auto, Course, restraint
from tfa_optreg.step import fits, saved_selectors
from tfa_optreg.step.options import SKIPPED_STEPS
from tfa_optreg.step.settings import RATE, Override, overridden_at
from tfa_optreg.step.state import fingerprint
from tfa_optreg.step.stepper import RuleStepper
from tfa_optreg.training.recipes import version_2
from tfa_optreg.training.recipes.choices import Part
from tfa_optreg.training.recipes.survey import survey
from tfa_optreg.training.recipes.trained import WHAT_TO_PASS, InDoubt
from tfa_optreg.training.recipes.version_2 import Facts, Plan

_ADAMS_RATE = 0.001
_LIKELY_EPOCHS = 20  # With EarlyStopping, users ask for far more epochs than they expect.

_steppers: weakref.WeakSet[RuleStepper] = weakref.WeakSet()


class Outlook(NamedTuple):
    """What a `fit` has still to do.

    Attributes:
        epoch_batches: The batches of an epoch, or None if that is not known.
        may_stop: Whether a callback may end it early.
        has_scheduler: Whether a callback has a schedule of its own for the rate.
    """

    epochs: int
    epoch_batches: int | None
    may_stop: bool
    has_scheduler: bool


class Planner:
    """Belongs to one stepper, which calls it through `Stepper.planner`.

    Attributes:
        has_rival: Whether another optimizer seems to train against its own, as in a GAN.
    """

    def __init__(self, stepper: RuleStepper) -> None:
        self._stepper: RuleStepper = weakref.proxy(stepper)  # Weak, because it holds us.
        self._backend = stepper.backend
        self.has_rival = False
        self._facts = Facts()
        self._findings: list[str] = []
        self._own_rate = DEFAULT_RATE  # Any other is the user's.
        self._surveyed: tuple[Hashable, list[Part]] | None = None
        self._waiting_record: Config | None = None
        self._has_loaded_plan = False
        self._waiting_course: Course | None = None
        _steppers.add(stepper)

    @property
    def _rule(self) -> Auto:
        return cast(Auto, self._stepper.settings.rule)

    @property
    def _batches_in_a_step(self) -> int:
        return self._stepper.batches_in_a_step()

    def count(self) -> int:
        """The steps that the course has come, with those that were skipped."""
        skipped_steps = self._stepper.count_of(SKIPPED_STEPS) // self._batches_in_a_step
        return int(self._backend.numpy(self._stepper.iterations)) + skipped_steps

    # Choosing

    def expect(self, seen: Facts, outlook: Outlook | None = None) -> None:
        """Notes the run that is about to begin, as its data shows it. `review` acts on it."""
        batch_size = seen.batch_size and seen.batch_size * self._batches_in_a_step
        facts = seen._replace(batch_size=batch_size)
        if outlook is not None and outlook.epoch_batches:
            epochs = self._rule.epochs or outlook.epochs
            likely_epochs = min(epochs, _LIKELY_EPOCHS) if outlook.may_stop else epochs
            epoch_steps = outlook.epoch_batches / self._batches_in_a_step
            facts = facts._replace(steps=int(likely_epochs * epoch_steps))
        self._facts = facts

    def review(self, variables: Sequence[Variable]) -> None:
        """Chooses for these variables, unless the run has begun."""
        if not variables or self._stepper.has_stepped or self._backend.in_v1_graph():
            return
        with self._outside_step():
            if self._waiting_record is not None:
                self._resume(self._waiting_record, variables)
            # A load brings its count only after the state has been made.
            is_resumed = self._has_loaded_plan and (self._stepper.state.is_empty() or self.count())
            if not is_resumed:
                self._choose(variables)

    def before_first_step(self, variables: Sequence[Variable]) -> None:
        """For a loop of the user's own, in which weights may have been loaded since the build."""
        is_stateless = self._backend.has_stateless_steps and not self._backend.is_eager()
        if not is_stateless and len(self._backend.replica_views(variables)) == 1:
            self.review(variables)
            return
        if self._surveyed is None or self._has_loaded_plan:
            return
        looks, parts = self._surveyed
        with self._outside_step():
            is_stale = self._looks_of([part.variable for part in parts]) != looks
        if is_stale and self._rule.pretrained is None:
            raise ValueError(
                "The model's weights have changed since Auto was built, and inside this step it "
                f"cannot choose again. Build it after loading the weights. {WHAT_TO_PASS}"
            )

    def _outside_step(self) -> contextlib.AbstractContextManager[object]:
        if not self._backend.has_stateless_steps or self._backend.is_eager():
            return self._backend.creating()
        # In an empty scope, a variable has its own value, and not the one that is being traced.
        scopes = contextlib.ExitStack()
        scopes.enter_context(self._backend.creating())
        scopes.enter_context(hosts.keras("keras3").library.StatelessScope())
        return scopes

    def _choose(self, variables: Sequence[Variable]) -> None:
        model = self._stepper.surroundings.model()
        if model is None:
            return
        rule = self._rule
        is_adversarial = self.has_rival if rule.adversarial is None else rule.adversarial
        steps = rule.steps or self._facts.steps
        run = self._facts._replace(steps=steps, is_adversarial=is_adversarial)
        try:
            plan = version_2.choose(self._parts(_models_with(variables, model)), run, rule)
        except InDoubt as doubt:
            finding = f"{doubt.finding}, so all take Adam's step at its usual rate."
            self._stepper.warn_once("in doubt", f"{finding} {WHAT_TO_PASS}")
            plan = Plan(_ADAMS_RATE, {}, [finding])
        self._adopt(plan.rate, self._as_overrides(plan), plan.findings)

    def _parts(self, models: Sequence[Model]) -> list[Part]:
        """A survey reads every weight, so it is kept for as long as they look the same."""
        host = hosts.of_model(models[0])
        weights = [weight for model in models for weight in host.weights_of(model)]
        looks = self._looks_of(weights)
        if self._surveyed is None or self._surveyed[0] != looks:
            rule = self._rule
            parts = [
                p for model in models for p in survey(model, rule.pretrained, rule.exclude_layers)
            ]
            self._surveyed = self._looks_of([part.variable for part in parts]), parts
        return self._surveyed[1]

    def _looks_of(self, variables: Sequence[Variable]) -> Hashable:
        """They change with a load, with freezing, and with the arguments of a survey."""
        backend = self._backend
        looks = []
        for variable in variables:
            sample = fingerprint(backend.readable(variable)) if variable.trainable else 0.0
            looks.append((backend.key(variable), backend.numpy(sample).tobytes()))
        return self._rule.pretrained, self._rule.exclude_layers, frozenset(looks)

    def _as_overrides(self, plan: Plan) -> list[Override]:
        """One for all variables that are treated alike."""
        users_overrides = self._stepper.settings.options.overrides
        paths = self._stepper.paths([part.variable for part in plan.arguments])
        groups: dict[tuple[tuple[str, Hashable], ...], list[Variable]] = {}
        for (part, arguments), path in zip(plan.arguments.items(), paths, strict=True):
            if RATE in overridden_at(path, users_overrides):  # That rate is meant as it stands.
                arguments = arguments | {"relative_rate": 1.0, "holding_back": 0.0}
            groups.setdefault(tuple(arguments.items()), []).append(part.variable)
        return [Override(Selection(tuple(group)), dict(pairs)) for pairs, group in groups.items()]

    def _adopt(self, rate: float, chosen: Sequence[Override], findings: list[str]) -> None:
        stepper = self._stepper
        if self.has_chosen(self._rule.learning_rate) and rate != self._own_rate:
            settings = stepper.settings.replaced(**{RATE: rate})
            if settings.reference_rate:  # The user's overridden rates keep their values.
                settings = dataclasses.replace(settings, reference_rate=rate)
            stepper.arguments.reconfigure(settings, RATE)
        self._own_rate, self._findings = rate, findings
        stepper.arguments.replace_fixed(dataclasses.replace(stepper.settings, chosen=tuple(chosen)))
        stepper.renew_params_of(stepper.state.variables())

    def has_chosen(self, rate: Value) -> bool:
        return isinstance(rate, float) and math.isclose(rate, self._own_rate, rel_tol=1e-6)

    # The course of a run

    def steer(self, outlook: Outlook) -> None:
        """Lets the rate fall to the end of this `fit`, unless that resumes the present course."""
        count, present = self.count(), self._course()
        epoch_steps = (outlook.epoch_batches or 0) / self._batches_in_a_step or present.epoch_steps
        end = count + round(outlook.epochs * epoch_steps)
        if self._rule.steps and self._rule.epochs:  # Keras's epoch may be any number of batches.
            epoch_steps = self._rule.steps / self._rule.epochs
        given_end = self._rule.steps or round((self._rule.epochs or 0) * epoch_steps)
        is_resume = count < present.end and abs(end - present.end) < epoch_steps
        length = max(end, given_end)
        if outlook.may_stop:
            length = min(length, round(_LIKELY_EPOCHS * epoch_steps))
        if abs(length - present.length) < epoch_steps:  # A backup may be from within an epoch.
            length = round(present.length)
        if outlook.has_scheduler or self._stepper.settings.has_schedule():
            course = Course.without_fall(epoch_steps, length)
        elif outlook.may_stop:  # It would come long before any end, while the rate is high.
            course = Course.without_end(epoch_steps, length)
        elif count < given_end:
            course = Course.between(0, given_end, epoch_steps)
        elif outlook.epoch_batches is None:
            course = Course.without_end(epoch_steps)
        else:
            course = present if is_resume else Course.between(count, end, epoch_steps)
        self._set_course(course)

    def note_epoch(self, steps: int) -> None:
        """For data of unknown length."""
        self._set_course(self._course()._replace(epoch_steps=steps))

    def epoch_batches(self) -> int | None:
        """As far as they have been counted."""
        return round(self._course().epoch_steps * self._batches_in_a_step) or None

    def after_build(self) -> None:
        course, self._waiting_course = self._waiting_course, None
        if course is None and self._stepper.settings.has_schedule():
            present = self._course()
            course = Course.without_fall(present.epoch_steps, present.length)
        if course is not None:
            self._set_course(course)

    def _course(self) -> Course:
        shared = self._stepper.state.shared()
        if not shared:
            return self._waiting_course or self._rule.first_course()
        with self._backend.creating():
            return Course(*(float(self._backend.numpy(shared[name])) for name in Course._fields))

    def _set_course(self, course: Course) -> None:
        shared = self._stepper.state.shared()
        if not shared:
            self._waiting_course = course
            return
        with self._backend.creating():
            for name, value in course._asdict().items():
                self._backend.set_value(shared[name], float(value))

    # Saving

    def record(self) -> Config:
        """The choices, as a manifest holds them."""
        if self._waiting_record is not None:
            return self._waiting_record
        stepper = self._stepper
        known = stepper.known_variables()
        chosen = saved_selectors.to_config(stepper.settings.chosen, stepper.paths(known))
        paths = stepper.surroundings.paths_of(known).as_config()
        return {"rate": self._own_rate, "chosen": chosen, "findings": self._findings, **paths}

    def resume(self, record: Config) -> None:
        """Takes up saved choices, before the state that was made for them is loaded."""
        known = self._stepper.known_variables()
        if self._stepper.has_stepped and not self._drop_traced_step_for(record):
            return
        self._waiting_record = record
        if known:
            self._resume(record, known)

    def _drop_traced_step_for(self, record: Config) -> bool:
        """Whether these are other choices, and the next step can be traced anew for them."""
        own = json.loads(json.dumps(self.record()))
        if (record["rate"], record["chosen"]) == (own["rate"], own["chosen"]):
            return False
        model = self._stepper.surroundings.model()
        if model is None or model.train_function is None or fits.is_in_progress():
            self._stepper.warn_once(
                "other choices",
                "The saved run had other choices than this Auto, which keeps its own because it "
                "has stepped. To resume exactly, load before the first step.",
            )
            return False
        model.train_function = None
        return True

    def _resume(self, record: Config, variables: Sequence[Variable]) -> None:
        surroundings = self._stepper.surroundings
        saved_paths = saved_selectors.SavedPaths.from_config(record)
        resolver = surroundings.resolver(saved_paths, self._stepper.known_variables(variables))
        pairs: list[tuple[Selector, Config]] = saved_selectors.from_config(record["chosen"])
        chosen = [Override(resolver.resolve(selector), own) for selector, own in pairs]
        self._waiting_record, self._has_loaded_plan = None, True
        self._adopt(record["rate"], chosen, record["findings"])

    # In words

    def findings(self) -> list[str]:
        found = self._findings or [_WITHOUT_A_MODEL]
        course = self._course()
        if not course.ever_falls:
            ending = "Your own schedule steers the rate."
        elif course.end and self.count() <= course.end:
            start = course.end - course.falling_steps
            ending = f"The rate falls to 0 between steps {start:,.0f} and {course.end:,.0f}."
        else:
            ending = "No end is known, so the rate stays low enough to stop at any step."
        found = [*found, ending]
        if course.epoch_steps:
            found.append(
                f"The data repeats every {course.epoch_steps:,.0f} steps. The sooner it does, the "
                "more is added to the decay below."
            )
        if (divisor := self._largest_divisor(course)) >= 1.5:
            found.append(
                "So many passes could teach it the data by heart. In place of the added decay, "
                f"the rates below are divided by up to {divisor:.2g}."
            )
        return found

    def _largest_divisor(self, course: Course) -> float:
        chosen = [each.arguments for each in self._stepper.settings.chosen]
        held = [own for own in chosen if own.get("holding_back")]
        if not held:
            return 1.0
        most = max(held, key=lambda own: own["holding_back"])
        sizes = most["targets"], most["weights_per_target"]
        return float(restraint(*sizes, course._asdict(), self.count()) ** most["holding_back"])


_WITHOUT_A_MODEL = "No model is known, so all takes Adam's step. Use tfa.recipe(model) to give one."


def unstarted() -> list[RuleStepper]:
    """The steppers of all Autos that have taken no step."""
    return [stepper for stepper in _steppers if not stepper.has_stepped]


def _models_with(variables: Sequence[Variable], model: Model) -> list[Model]:
    """The model itself, or those inside it that a `train_step` of its own trains, as in a GAN."""
    host = hosts.of_model(model)
    if host.is_stock(type(model).train_step):
        return [model]
    keys = set(map(host.backend.key, variables))
    children = tree_of(host, model).children
    inner = [child for child in children if child.is_model and keys & child.variables.keys()]
    have_all = keys <= {key for child in inner for key in child.variables}
    return [child.layer for child in inner] if have_all else [model]
