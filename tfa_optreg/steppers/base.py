"""`Stepper`: the object behind each of our optimizers. It holds the parts, and builds them."""

import abc
import warnings
import weakref
from collections.abc import Iterable, Sequence

from tfa_optreg import ops
from tfa_optreg.interfaces.host import Host, StepRequest
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import (
    Config,
    Op,
    Optimizer,
    Value,
    Variable,
    Varying,
    is_function,
    is_schedule,
    is_variable,
)
from tfa_optreg.rules.base import defines
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.selectors import Selector, VariablePath, asks_for_anatomy, flattened, is_pattern
from tfa_optreg.settings import doubts
from tfa_optreg.settings.live import LiveArguments
from tfa_optreg.settings.saved_selectors import Resolver
from tfa_optreg.settings.settings import RATE, Settings
from tfa_optreg.settings.treatments import treatment_of
from tfa_optreg.state.listing import Purpose, StateVariable
from tfa_optreg.state.store import Store
from tfa_optreg.step.engines.choice import CompiledCode
from tfa_optreg.step.options import CLIPPING
from tfa_optreg.step.slots import EMA
from tfa_optreg.steppers.node import Inner, Node
from tfa_optreg.steppers.surroundings import Surroundings

_TRAINABLE_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Stepper(Node):
    """Its subclasses are in `rule.py`, `wrapper.py` and `groups.py`.

    Attributes:
        has_stepped: Whether a step has run or been traced. After that, an argument can change
            only through its variable.
        is_inner: Whether another of our optimizers holds this one.
        has_news: Whether it has met variables or a model since `requests` last checked it.
        metric_totals: The variables in which steps are measured, while they are.
    """

    def __init__(
        self, settings: Settings, host: Host, name: str, inners: Sequence[Inner] = ()
    ) -> None:
        self.kind = type(settings.rule).__name__
        self.name = name
        self.host = host
        self.runtime = host.runtime
        self.inners = inners
        self.arguments = LiveArguments(settings, host, name)
        self.state = Store(host, name)
        self.surroundings = Surroundings(host)
        self.has_stepped = False
        self.is_inner = False
        self.has_news = False
        self.metric_totals: dict[str, Variable] = {}
        self.compiled_code: CompiledCode = {}
        self._optimizer: weakref.ref[Optimizer] | None = None  # Weak, because it holds us.
        self._warned: set[str] = set()
        for stepper in self.steppers()[1:]:
            stepper.is_inner = True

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

    def steppers(self) -> list["Stepper"]:
        """Those optimizers of the tree that are ours."""
        return [node for node in self.tree() if isinstance(node, Stepper)]

    def rule_defines(self, method: str) -> bool:
        return defines(self.settings.rule, method)

    def given_rate(self) -> Varying:
        return self.arguments.present(RATE) if RATE in self.settings.values() else None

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
        selectors = [*self.selectors(), *more_selectors]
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
            stepper._build_own_scalars()

    def _build_own_scalars(self) -> None:
        _ = self.iterations  # Asking for the count makes it, in a stock inner optimizer too.
        self.arguments.make_variables()

    def build(self, variables: Sequence[Variable]) -> None:
        given = list({self.runtime.key(variable): variable for variable in variables}.values())
        new = [variable for variable in given if not self.state.has(variable)]
        if new:
            self._meet(new, are_all_new=len(new) == len(given))
        self.state.unretire(given)
        self._build_own_scalars()
        for inner, its_variables in self.split_by_inner(given):
            with self.host.naming(inner.node.name):
                inner.node.build(its_variables)
        if new:
            self._make_slots(new)
            self.put_in_order(given)
            self._make_paths_unique()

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
        settings = self.settings
        for variable, path in zip(new, self.paths(new), strict=True):
            self.state.add(variable, path, treatment_of(variable, path, settings))
        self.state.make_shared(settings.rule, settings.options)

    def reread_model(self) -> None:
        """Treats each known variable as what it is in the present model."""
        model = self.surroundings.built_model()
        if model is None or self.state.is_empty():
            return
        selectors = self.selectors()
        if not self._needs_anatomy(selectors) and not any(map(is_pattern, flattened(selectors))):
            return
        variables = list(filter(self.state.has, filter(is_variable, self.host.weights_of(model))))
        misjudged = self._treat_anew(variables)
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
            stepper._treat_anew(stepper.state.variables())
        self._make_paths_unique()
        return True

    def _treat_anew(self, variables: Sequence[Variable]) -> list[str]:
        """Gives the paths of those that needed other slots."""
        remade = []
        for variable, path in zip(variables, self.paths(variables), strict=True):
            treatment = treatment_of(variable, path, self.settings)
            if self.state.has_slots_for(variable, treatment):
                self.state.set_treatment(variable, treatment)
            else:
                self.state.add(variable, path, treatment)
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
        if is_new_run and carries_on and self.runtime.peek(self.iterations) != 0:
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
        if not self.runtime.in_v1_graph():  # There, a change is no variable that a Saver knows.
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
