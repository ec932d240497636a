"""`Stepper`: the object behind each of our optimizers. It has the settings and the state.

`Stepper.step` is where every host hands over its gradients. `RuleStepper.apply` sums them over the
replicas, and takes a `Step` on each.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tfa_optreg import ops
from tfa_optreg.checks import NonNegative, clean
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of
from tfa_optreg.parts.selectors import (
    Selection,
    Selector,
    Selectors,
    VariablePath,
    asks_for_anatomy,
    flattened,
    is_pattern,
)
from tfa_optreg.protocols import (
    Config,
    Gradient,
    Op,
    Optimizer,
    Value,
    Variable,
    Varying,
    is_function,
    is_schedule,
    is_step_function,
    is_variable,
)
from tfa_optreg.rules.base import defines
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step import (
    doubts,
    editing,
    fits,
    outside_changes,
    requests,
    schedules,
    skipping,
    tasks,
)
from tfa_optreg.step.arguments import (
    RATE_SCALE,
    SCHEDULE_START,
    AssignableFloat,
    LiveArguments,
    current,
    scaled_rate,
    since_start,
)
from tfa_optreg.step.metrics import GradientLog
from tfa_optreg.step.node import Inner, Node, StepRequest
from tfa_optreg.step.options import (
    ACCUMULATED_STEPS,
    CLIPPING,
    EMA,
    RANDOM_STREAM,
    SKIPPED_STEPS,
)
from tfa_optreg.step.param import Param, param_for, without_scales
from tfa_optreg.step.saved_selectors import Resolver
from tfa_optreg.step.settings import RATE, Settings
from tfa_optreg.step.state import Purpose, StateVariable, Store
from tfa_optreg.step.step import (
    CompiledCode,
    Step,
    assign_ema,
    finish_cycle,
    run_between_steps,
    take_step,
)
from tfa_optreg.step.surroundings import Surroundings
from tfa_optreg.step.tasks import Task

if TYPE_CHECKING:
    from tfa_optreg.hosts.base import Host

_TRAINABLE_DTYPES = ("float16", "bfloat16", "float32", "float64")


class WaitingLoad(Protocol):
    """Saved state whose variables are not all known yet."""

    def after_build(self, newcomers: Sequence[Variable]) -> None:
        """Gives the stepper what it can take by now. `newcomers` had no state before this build."""


class Recipe(Protocol):
    """What has chosen an optimizer's arguments. Until the first step, it may choose again."""

    def before_first_step(self, variables: Sequence[Variable]) -> Stepper:
        """Gives the optimizer's stepper, which is a new one if it has chosen again."""

    def save(self, section: Any) -> None:
        """Adds to the optimizer's part of a `.keras` or `.weights.h5` file."""

    def before_load(self, section: Any, arrays: Sequence[Any]) -> None:
        """`arrays` are the state that the section holds."""


class Planner(Protocol):
    """What makes Auto's choices, and keeps them in `Settings.chosen`."""

    def review(self, variables: Sequence[Variable]) -> None:
        """Chooses for these variables, unless the run has begun."""

    def after_build(self) -> None: ...

    def before_first_step(self, variables: Sequence[Variable]) -> None: ...

    def has_chosen(self, rate: Value) -> bool:
        """False for a rate that the user has given or set."""

    def record(self) -> Config:
        """The choices, as a manifest holds them."""

    def resume(self, record: Config) -> None: ...

    def findings(self) -> list[str]:
        """Sentences for `summary`."""


class Stepper(Node):
    """Its subclasses are `RuleStepper`, those in `wrappers.py` and `groups.py`, and SAM's.

    Attributes:
        has_stepped: Whether a step has run or been traced. After that, an argument can change
            only through its variable.
        is_inner: Whether another of our optimizers holds this one.
        has_news: Whether it has met variables or a model since `requests` last checked it.
        metric_totals: The variables in which steps are measured, while they are.
        gradient_log: Where steps note the size of each gradient, while they do.
    """

    is_ours = True

    def __init__(
        self, settings: Settings, host: Host, name: str, inners: Sequence[Inner] = ()
    ) -> None:
        self.kind = type(settings.rule).__name__
        self.name = name
        self.host = host
        self.backend = host.backend
        self.inners = inners
        self.arguments = LiveArguments(settings, host, name)
        self.state = Store(host, name)
        self.surroundings = Surroundings(host)
        self.has_stepped = False
        self.is_inner = False
        self.has_news = False
        self.metric_totals: dict[str, Variable] = {}
        self.gradient_log: GradientLog | None = None
        self.compiled_code: CompiledCode = {}
        self.waiting_load: WaitingLoad | None = None
        self.recipe: Recipe | None = None
        self.planner: Planner | None = None
        self._optimizer: weakref.ref[Optimizer] | None = None  # Weak, because it holds us.
        self._warned: set[str] = set()
        for stepper in self.steppers()[1:]:
            stepper.is_inner = True

    def step(self, request: StepRequest) -> Op:
        """Takes one step. Every host's `apply` or `apply_gradients` ends here."""
        stepper = self
        if self.recipe is not None and not self.has_stepped:
            stepper = self.recipe.before_first_step(request.variables)
        is_unwatched = not self.state.is_empty() and not fits.is_in_progress()
        if self.planner is not None and not self.has_stepped and is_unwatched:
            self.planner.before_first_step(request.variables)
        stepper.build(request.variables)
        if fits.is_in_progress():  # Its loop looks at the weights, and less often.
            return stepper.apply(request)
        with outside_changes.stepping(stepper):
            return stepper.apply(request)

    # What each kind does in its own way

    @abc.abstractmethod
    def apply(self, request: StepRequest) -> Op:
        """Takes one step, on variables that are built."""

    @abc.abstractmethod
    def get(self, name: str) -> Value:
        """What the optimizer's attribute of this name reads as."""

    @abc.abstractmethod
    def set(self, name: str, value: Value) -> Op:
        """What setting that attribute does."""

    @abc.abstractmethod
    def config(self) -> Config:
        """The present arguments, and what their selectors need in order to survive a reload."""

    @abc.abstractmethod
    def exclude_from_decay(self, variables: Sequence[Variable], patterns: Value) -> None:
        """Keras's method `exclude_from_weight_decay`."""

    @abc.abstractmethod
    def _with_sharding(self, new: Sequence[Param]) -> list[Param]:
        """Params that are about to get their slots, each told whether to divide them."""

    def extra_attributes(self) -> frozenset[str]:
        """Names that `get` serves, though the optimizer's class has no property for them."""
        return frozenset()

    def passed_on_arguments(self) -> frozenset[str]:
        """Names that `get` and `set` pass on to an inner optimizer."""
        return frozenset()

    def split_by_inner(self, variables: Sequence[Variable]) -> list[tuple[Inner, list[Variable]]]:
        """Each inner optimizer that trains any of these variables, with those that it trains."""
        return [(inner, list(variables)) for inner in self.inners if variables]

    def selectors(self) -> list[Selector]:
        return [selector for found in self.settings.selectors().values() for selector in found]

    def _resolve_selectors(self, resolver: Resolver) -> None:
        self.arguments.replace_fixed(self.settings.with_selectors(resolver.resolve))

    # Its parts

    @property
    def settings(self) -> Settings:
        return self.arguments.settings

    @property
    def iterations(self) -> Variable:
        return self.state.count()

    def count_in(self, variable: Variable) -> None:
        """Counts steps in the caller's variable, as Estimators ask."""
        # A new-style host makes the count at once, so there its existence does not show any use.
        is_count_in_use = self.state.count_if_made() is not None and not self.host.is_new_style
        if is_count_in_use or not self.state.is_empty():
            raise RuntimeError(
                "iterations cannot be replaced once it is in use. Use iterations.assign."
            )
        self.state.use_count(variable)

    def belong_to(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    def optimizer(self) -> Optimizer | None:
        """The object that users hold, whose class may be a subclass of their own."""
        return None if self._optimizer is None else self._optimizer()

    def steppers(self) -> list[Stepper]:
        """Those optimizers of the tree that are ours."""
        return [node for node in self.tree() if isinstance(node, Stepper)]

    def kinds(self) -> list[str]:
        """That of each optimizer of the tree. Saved state fits only a tree of the same kinds."""
        return [node.kind for node in self.tree()]

    def rule_defines(self, method: str) -> bool:
        return defines(self.settings.rule, method)

    def given_rate(self) -> Varying:
        return self.arguments.present(RATE) if RATE in self.settings.values() else None

    def batches_in_a_step(self) -> int:
        return self.settings.options.gradient_accumulation_steps or 1

    def rate_decay(self) -> float:
        return self.settings.options.decay

    def rate_schedule_arguments(self) -> Config:
        values = self.settings.values()
        names = (*traits_of(self.settings.rule).rate_schedule_arguments, "decay")
        return {name: values[name] for name in names if values[name]}

    def clipping_limits(self) -> Config:
        return {name: getattr(self.settings.options, name) for name in CLIPPING}

    def choices(self) -> list[doubts.Choice]:
        """Its selectors, in the units that must each choose something."""
        return doubts.choices_in(self.settings)

    def further_doubts(self, paths: Sequence[VariablePath]) -> Iterable[doubts.Doubt]:
        """What else than an empty choice keeps its arguments from acting on these variables."""
        return doubts.idle_arguments(self.settings, paths)

    def known_variables(self, more: Iterable[Variable] = ()) -> list[Variable]:
        met = [*self.state.unretired_variables(), *more]
        return self.surroundings.known_variables(met, self.selectors())

    def paths(
        self, variables: Sequence[Variable], more_selectors: Iterable[Selector] = ()
    ) -> list[VariablePath]:
        """The variables' paths, ready for the rule and for its selectors."""
        chosen = [selector for selector, _ in self.settings.chosen]
        selectors = [*self.selectors(), *chosen, *more_selectors]
        return self.surroundings.paths(variables, selectors, self._needs_anatomy(selectors))

    def _needs_anatomy(self, selectors: Iterable[Selector]) -> bool:
        has_role_or_class = any(map(asks_for_anatomy, flattened(selectors)))
        has_transforms = bool(self.settings.options.transforms)
        return has_role_or_class or has_transforms or self.rule_defines("for_variable")

    def rename(self, name: str) -> None:
        """Also in the paths of its variables."""
        for listed in self.state_variables():
            self.host.rename(listed.variable, path_of(listed.variable).replace(self.name, name, 1))
        self.name = name
        self.arguments.optimizer_name = name
        self.state.rename(name)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    # Building

    def build_scalars(self) -> None:
        """Makes the tree's counts and arguments: the state that needs no variable to be known."""
        for stepper in self.steppers():
            stepper.build_own_scalars()

    def build_own_scalars(self) -> None:
        _ = self.iterations  # Asking for the count makes it, in a stock inner optimizer too.
        self.arguments.make_variables()

    def build(self, variables: Sequence[Variable]) -> None:
        """Makes the state of any new variable, and applies any load that has waited for it."""
        was_empty = self.state.is_empty()
        new = self.make_state(variables)
        if was_empty:
            outside_changes.watch(self)
        if self.waiting_load is not None and not self.state.is_empty():
            with self.backend.creating():
                self.waiting_load.after_build(new)

    def make_state(self, variables: Sequence[Variable]) -> list[Variable]:
        """As `build`, but any load waits on. Gives those of the variables that had no state."""
        given = list({self.backend.key(variable): variable for variable in variables}.values())
        new = [variable for variable in given if not self.state.has(variable)]
        if new:
            self._meet(new, are_all_new=len(new) == len(given))
        self.state.unretire(given)
        self.build_own_scalars()
        for inner, its_variables in self.split_by_inner(given):
            with self.host.naming(inner.node.name):
                inner.node.build(its_variables)
        if new:
            self._make_slots(new)
            self.put_in_order(given)
            self._make_paths_unique()
        return new

    def _meet(self, new: Sequence[Variable], are_all_new: bool) -> None:
        """What must be done about new variables before anything is made for them."""
        for variable in new:
            _check_trainable(variable)
        saved = self.surroundings.saved_paths()
        if saved.paths or saved.predates_paths:
            resolver = self.surroundings.take_resolver(self.known_variables(new))
            self._resolve_selectors(resolver)
            if resolver.has_checked_selectors():
                self.surroundings.accepted = list(flattened(self.selectors()))
        seems_reused = are_all_new and self.has_stepped and not self.is_inner
        if seems_reused:
            self._check_reuse()
        self.has_news = True

    def _make_slots(self, new: Sequence[Variable]) -> None:
        self.reread_model()  # The new variables may be those of a new head.
        planner = self.planner if self.state.is_empty() else None
        if planner is not None:
            planner.review(new)
        settings = self.settings
        pairs = zip(new, self.paths(new), strict=True)
        params = [param_for(variable, path, settings) for variable, path in pairs]
        for param in self._with_sharding(params):
            self.state.add(param)
        self.state.make_shared(settings.rule, settings.options)
        if planner is not None:
            planner.after_build()

    def reread_model(self) -> None:
        """Treats each known variable as what it is in the present model."""
        model = self.surroundings.built_model()
        if model is None or self.state.is_empty():
            return
        selectors = self.selectors()
        if not self._needs_anatomy(selectors) and not any(map(is_pattern, flattened(selectors))):
            return
        variables = list(filter(self.state.has, filter(is_variable, self.host.weights_of(model))))
        misjudged = self.renew_params_of(variables)
        self.has_news = True
        if misjudged:
            self._make_paths_unique()
            warnings.warn(
                f"This {self.kind} was built before it knew this model, and had the wrong slots "
                f"for {misjudged[:5]}. Their state starts afresh.",
                stacklevel=2,
            )

    def follow_defaults(self, are_former: bool) -> bool:
        """Gives the tree the defaults that a saved run had, and says whether that is a change.

        After the first step it is too late, because a traced step would not follow.
        """
        if self.has_stepped or self.surroundings.has_former_defaults == are_former:
            return False
        for stepper in self.steppers():
            stepper.surroundings.has_former_defaults = are_former
            stepper.renew_params_of(stepper.state.variables())
        self._make_paths_unique()
        return True

    def renew_params_of(self, variables: Sequence[Variable]) -> list[str]:
        """Applies the present settings anew. Gives the paths of those that needed other slots."""
        remade = []
        for variable, path in zip(variables, self.paths(variables), strict=True):
            param = param_for(variable, path, self.settings)
            if self.state.has_slots_for(param):
                self.state.renew(param)
            else:
                self.state.add(param)
                remade.append(str(path))
        return remade

    def put_in_order(self, variables: Sequence[Variable]) -> None:
        """Keras 3 hands over gradients in the order of the latest build, if that had them all."""
        if len(variables) == len(self.state.unretired_variables()):
            self.state.put_first(variables)

    def _check_reuse(self) -> None:
        """Raises if a model that has come after the first step would inherit another's run."""
        model = self.surroundings.model()
        weights = [] if model is None else self.host.weights_so_far(model)
        is_new_run = self.surroundings.has_late_model and not any(map(self.state.has, weights))
        carries_on = any(map(_carries_run_on, self.tree()))
        if is_new_run and carries_on and self.backend.peek(self.iterations) != 0:
            raise ValueError(
                f"This {self.kind} has trained another model, whose schedule or step size would "
                "carry on in this one. Make a new optimizer, or call reset_state(). If the models "
                "are to share one run, compile them all before the first step."
            )
        self.warn_once(
            "reuse",
            f"This {self.kind} has trained none of these variables, so it seems to be reused for "
            "another model. Its count and rate carry on. Make a new optimizer for each model.",
        )

    def _make_paths_unique(self) -> None:
        """Keras's state trees, and `.h5` files around a LossScaleOptimizer, hold state by path."""
        seen: set[str] = set()
        for index, (_, listed) in enumerate(self.tree_state()):
            path = path_of(listed.variable)
            if path in seen and listed.purpose is not Purpose.HYPER:
                self.host.rename(listed.variable, f"{path}_{index}")
            seen.add(path_of(listed.variable))

    # Listing its state

    def state_variables(self) -> list[StateVariable]:
        count = self.state.count_if_made()
        found = [] if count is None else [StateVariable(Purpose.COUNT, "iterations", count)]
        found += self._held_arguments()
        found += self.state.listed_slots()
        if not self.backend.in_v1_graph():  # There, a change is no variable that a Saver knows.
            for name, change in self.arguments.change_variables().items():
                found.append(StateVariable(Purpose.CHANGE, name, change))
        optimizer = self.optimizer()
        added = [] if optimizer is None else self.host.subclass_variables(optimizer)
        for index, variable in enumerate(added):
            found.append(StateVariable(Purpose.ADDED, str(index), variable))
        return found

    def _held_arguments(self) -> list[StateVariable]:
        found = []
        for name, variable in self.arguments.held_variables().items():
            if self.host.rate_is_state and not is_schedule(self.settings.values()[name]):
                found.append(StateVariable(Purpose.RATE, name, variable))
            elif self.arguments.is_held(name):
                found.append(StateVariable(Purpose.HYPER, name, variable))
        return found

    def ema_averages(self) -> list[StateVariable]:
        return [listed for listed in self.state.listed_slots() if listed.name == EMA]

    def reset(self, state_variables: Sequence[StateVariable]) -> None:
        for listed in state_variables:
            if listed.purpose in (Purpose.COUNT, Purpose.SLOT, Purpose.TALLY):
                self.state.reset(listed.variable)


def _carries_run_on(node: Node) -> bool:
    """Whether its earlier steps bear on how it steps a new variable."""
    if node.inners:
        return False
    has_shared_slots = isinstance(node, Stepper) and bool(node.settings.rule.shared_slots())
    has_schedule = is_function(node.given_rate()) or bool(node.rate_schedule_arguments())
    return has_shared_slots or has_schedule


def _check_trainable(variable: Variable) -> None:
    if ops.dtype(variable) not in _TRAINABLE_DTYPES:
        raise TypeError(
            "Only floating-point variables can be trained, "
            f"but {path_of(variable)} is {ops.dtype(variable)}."
        )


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
        params = self._taking_part(by_key, request.only_decayed)
        gradients = [by_key.get(self.backend.key(param.variable)) for param in params]
        results = []
        if self.gradient_log is not None:
            self.gradient_log = self.gradient_log.made_for(self)
        with self.backend.stepping(self, list(by_key.values())):
            self.look_at_schedule_if_due()
            for step in steps_for(self, params, gradients):
                # A caller that sums the gradients itself may be in a branch, where sending fails.
                share = self.backend.own_share if request.aggregates else contextlib.nullcontext
                with share(step) as own_step:
                    results.append(take_step(own_step))
        self.has_stepped = True
        return self.backend.joined(results)

    def finish_accumulation(self) -> None:
        if self.settings.options.accumulates and self.state.trained():
            for step in steps_for(self, self.state.trained()):
                finish_cycle(step)

    def _summed_over_replicas(self, request: StepRequest) -> dict[Hashable, Gradient]:
        """The gradients by their variables' keys. A float8 scale takes the highest, not the sum."""
        gradients: dict[Hashable, Gradient] = {}
        scales: dict[Hashable, Gradient] = {}
        for gradient, variable in zip(request.gradients, request.variables, strict=True):
            if self.state.param_of(variable).is_float8_scale:
                scales[self.backend.key(variable)] = gradient
            else:
                gradients[self.backend.key(variable)] = gradient
        loss_scale = self.settings.options.loss_scale_factor
        summed = self.backend.summed(list(gradients.values()), loss_scale, request.aggregates)
        highest = self.backend.highest(list(scales.values()))
        return dict(zip([*gradients, *scales], [*summed, *highest], strict=True))

    def _taking_part(
        self, gradient_by_key: dict[Hashable, Gradient], only_decayed: Sequence[Variable] | None
    ) -> list[Param]:
        key = self.backend.key
        keys = set(gradient_by_key)
        if self.settings.options.use_ema or self.settings.options.accumulates:
            # These also concern the variables that have no gradient in this call.
            keys.update(key(param.variable) for param in self.state.trained())
        params = self.state.params_with_keys(keys)
        if not only_decayed:
            return params
        decayed = set(map(key, only_decayed))
        return [param.with_formula(decays=key(param.variable) in decayed) for param in params]

    def look_at_schedule_if_due(self) -> None:
        """A loop of the user's has no beginning, at which an ended schedule could restart."""
        is_due = self._calls % _CALLS_BETWEEN_LOOKS == 0 and not self.is_in_fit
        follows_load = not self.has_stepped and self.count_at_load is not None
        self._calls += 1
        if not is_due or not self.settings.has_schedule():
            return
        # After a load it looks even from inside a trace, where the framework lets it.
        with self.backend.creating() if follows_load else contextlib.nullcontext():
            if self.backend.is_eager() and (follows_load or self._has_rate_stood_still()):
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
        param = self.state.param_of(variable)
        return param.slots.get(RANDOM_STREAM) if param.formula.rounds_at_random else None

    def shards_state_of(self, variable: Variable) -> bool:
        return self.state.param_of(variable).shards_state

    def _with_sharding(self, new: Sequence[Param]) -> list[Param]:
        state_bytes = sum(param.state_bytes for param in [*self.state.params(), *new])
        if not self.settings.options.shards(state_bytes):
            return list(new)
        return [
            each._replace(shards_state=self.backend.can_shard_state(each.variable)) for each in new
        ]

    def accumulated_batches(self) -> int:
        return self.count_of(ACCUMULATED_STEPS)

    def count_of(self, name: str) -> int:
        """The value of one of the options' counters, or 0 if there is no such."""
        counter = self.state.shared().get(name)
        return 0 if counter is None else int(self.backend.numpy(counter))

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
        if self.is_in_fit and self.backend.is_eager():  # Keras 2's callbacks assign to it.
            return AssignableFloat.of(float(rate), functools.partial(self.set, RATE))
        return rate

    def next_rate(self) -> Varying:
        self.arguments.make_variables()
        backend, steering = self.backend, self.arguments.steering()
        steps = since_start(backend.scalar(self.iterations), steering.get(SCHEDULE_START), backend)
        rate = current(self.arguments.for_step().get(RATE, 1.0), steps, backend, "float32")
        return scaled_rate(rate, steering.get(RATE_SCALE), backend)

    def set(self, name: str, value: Value) -> Op:
        if name not in self.settings.values():
            raise AttributeError(f"{self.kind} has no {name.replace('_', ' ')} to set.")
        is_by_callback = name == RATE and self.is_in_fit and not is_function(value)
        if is_by_callback and is_step_function(self.given_rate()):
            return schedules.scale_to(self, clean(RATE, self.backend.numpy(value), NonNegative))
        result = editing.change(self, name, value)
        if name == RATE and self.has_stepped and not self.is_in_fit and self.backend.is_eager():
            self.count_at_new_rate = self.present_count()
        return result

    def scale_rate(self, factor: float) -> None:
        if is_step_function(self.given_rate()):
            earlier = self.backend.peek(self.arguments.steering()[RATE_SCALE]) or 1.0
            self.arguments.steer(RATE_SCALE, factor * earlier)
        else:
            self.set(RATE, factor * float(self.backend.numpy(self.next_rate())))

    def is_at(self, count: Array) -> bool:
        """Whether it has taken no step since it had this count, which may be None."""
        read = self.backend.numpy
        return count is not None and bool(read(count) == read(self.iterations))

    def config(self) -> Config:
        return editing.config_of_arguments(self)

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
            self.renew_params_of(self.state.variables())

    def weight_decay_of(self, variable: Variable) -> Varying:
        param = self.state.param_of(variable)
        if not param.formula.decays:
            return None
        rule = param.formula.rule
        name = traits_of(rule).decay_argument(rule)
        return param.overridden.get(name, self.arguments.present(name))

    # Averaged weights

    def has_averages(self) -> bool:
        return self.settings.options.use_ema or self.rule_defines("for_evaluation")

    def assign_averages(self, variables: Sequence[Variable]) -> Op:
        params = self.state.trained(variables)
        result = None
        with outside_changes.own_move(self):
            if self.rule_defines("for_evaluation"):
                result = run_task(self, tasks.to_evaluation, params)
            if self.settings.options.use_ema:
                steps = steps_for(self, without_scales(params))
                result = self.backend.joined([assign_ema(step) for step in steps])
        return result

    def finalize(self, variables: Sequence[Variable]) -> None:
        if self.settings.options.use_ema or self.rule_defines("for_training"):
            self.assign_averages(variables)


def rule_steppers(root: Stepper) -> list[RuleStepper]:
    return [node for node in root.tree() if isinstance(node, RuleStepper)]


# One step for each replica


def steps_for(
    stepper: Stepper, params: Sequence[Param], gradients: Sequence[Gradient] | None = None
) -> list[Step]:
    """One step for each copy of the params' variables that is the caller's to update.

    Inside `strategy.run` that is the caller's own replica, and outside it is every replica.
    """
    backend = stepper.backend
    options = stepper.settings.options
    arguments = stepper.arguments.for_step()
    count = stepper.iterations
    pairs = list(zip(params, gradients or [None] * len(params), strict=True))
    engines = backend.engines(joint_jit_compile(stepper), stepper.compiled_code)
    log = stepper.gradient_log
    times_early = 1.0
    if options.skip_spikes:
        times_early = skipping.times_early(stepper.surroundings.model(), bool(stepper.planner))
    steps = []
    for view in backend.replica_views([param.variable for param in params]):
        step = Step(
            backend=backend,
            engines=engines,
            rule=stepper.settings.rule,
            options=options,
            arguments=arguments,
            params=[param.on_replica(view, gradient) for param, gradient in pairs],
            count=view.copy_of(count),
            shared=view.copies_of(stepper.state.shared()),
            steering=stepper.arguments.steering(),
            ema_copies_first=stepper.host.ema_copies_first,
            metric_totals=view.copies_of(stepper.metric_totals),
            gradient_log=log and log.on_replica(view),
            times_early=times_early,
        )
        steps.append(step)
    return steps


def joint_jit_compile(root: Stepper) -> bool | str:
    """False if any optimizer in the tree has that, or else "native" if any has that."""
    wishes = [stepper.settings.options.jit_compile for stepper in root.steppers()]
    if not all(wishes) or getattr(root.surroundings.model(), "run_eagerly", False):
        return False
    return "native" if "native" in wishes else True


def run_task(stepper: Stepper, task: Task, params: Sequence[Param]) -> Op:
    """Performs a task outside training, on every replica."""
    steps = steps_for(stepper, without_scales(params))
    return stepper.backend.joined([run_between_steps(step, task) for step in steps])
