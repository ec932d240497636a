"""What a stepper knows of the model around it, and so of what its selectors choose from."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

from tfa_optreg.parts.anatomy import Anatomy, as_formerly_taken, outside_model
from tfa_optreg.parts.paths import path_of
from tfa_optreg.parts.selectors import (
    Selection,
    Selector,
    VariablePath,
    flattened,
    is_pattern,
    without_model,
)
from tfa_optreg.protocols import Config, Model, Variable, is_variable
from tfa_optreg.step.saved_selectors import Resolver, SavedPaths

if TYPE_CHECKING:
    from tfa_optreg.hosts.base import Host
    from tfa_optreg.step.stepper import Stepper


class Surroundings:
    """The model, if it is known, and the paths that a config has brought.

    Attributes:
        model_refused_xla: Whether `jit_compile` is off only because the model was compiled so.
        accepted: The selectors that are past refusal, because they have been trained with.
        has_late_model: Whether the latest model was not yet known at the first step.
        has_former_defaults: Whether it resumes a run in which AdaptiveClip acted on the head, LARS
            had a ratio of 1 at a norm of 0, adaptive SAM scaled biases, and learned tokens counted
            as matrices.
    """

    def __init__(self, host: Host) -> None:
        self._saved_paths = SavedPaths()
        self.model_refused_xla = False
        self.accepted: list[Selector] = []
        self.has_late_model = False
        self._first_models: weakref.WeakSet[Model] | None = None
        self.has_former_defaults = False
        self._host = host
        self._backend = host.backend
        self._model: weakref.ref[Model] | None = None  # Weak, because the model holds us.
        self._earlier_models: list[weakref.ref[Model]] = []

    def attach(self, model: Model) -> None:
        met = [] if self._model is None else [*self._earlier_models, self._model]
        self._earlier_models = [each for each in met if each() is not None and each() is not model]
        self._model = weakref.ref(model)
        self.has_late_model = self._first_models is not None and model not in self._first_models

    def note_step(self) -> None:
        if self._first_models is None:
            self._first_models = weakref.WeakSet(self.models())

    def model(self) -> Model | None:
        return None if self._model is None else self._model()

    def models(self) -> list[Model]:
        """All that the optimizer serves, with the latest last."""
        found = [*(reference() for reference in self._earlier_models), self.model()]
        return [model for model in found if model is not None]

    def built_model(self) -> Model | None:
        model = self.model()
        return model if model is not None and model.built else None

    def known_variables(
        self, met: Iterable[Variable], selectors: Iterable[Selector]
    ) -> list[Variable]:
        """The model's variables, frozen ones too, then any others that were met or selected."""
        model = self.built_model()
        found = [] if model is None else self._host.weights_of(model)
        found += met
        for selection in _selections_in(selectors):
            found += selection.variables()
        by_key = {self._backend.key(variable): variable for variable in filter(is_variable, found)}
        return list(by_key.values())

    def paths(
        self, variables: Sequence[Variable], selectors: Sequence[Selector], reads_model: bool
    ) -> list[VariablePath]:
        """The variables' paths, ready to be matched against these selectors.

        Without `reads_model`, their anatomy is only what their names suggest.
        """
        members = {
            selection: set(map(self._backend.key, selection.variables()))
            for selection in _selections_in(selectors)
        }
        model = self.model()
        in_model = self._anatomies() if reads_model else {}
        nested = self._nested_paths() if any(map(is_pattern, flattened(selectors))) else {}
        paths = []
        for variable in variables:
            key = self._backend.key(variable)
            path = without_model(variable)
            path.knows_model = model is not None
            path.nested = nested.get(key, ())
            if key in in_model:
                path.anatomy = in_model[key]
            elif path.knows_model:
                path.anatomy = outside_model(path.anatomy)
            path.has_former_defaults = self.has_former_defaults
            if self.has_former_defaults:
                path.anatomy = as_formerly_taken(path.anatomy)
            path.selections = frozenset(each for each, keys in members.items() if key in keys)
            paths.append(path)
        return paths

    def _anatomies(self) -> dict[Hashable, Anatomy]:
        """One optimizer may serve several models. For what they share, the latest counts."""
        found: dict[Hashable, Anatomy] = {}
        for model in self.models():
            found |= self._host.anatomy_of(model)
        return found

    def _nested_paths(self) -> dict[Hashable, tuple[str, ...]]:
        found: dict[Hashable, tuple[str, ...]] = {}
        for model in self.models():
            for key, paths in self._host.nested_paths(model).items():
                found[key] = tuple(dict.fromkeys([*found.get(key, ()), *paths]))
        return found

    def _nested_paths_of(self, variables: Sequence[Variable]) -> tuple[tuple[str, ...], ...]:
        by_key = self._nested_paths()
        return tuple(by_key.get(self._backend.key(variable), ()) for variable in variables)

    # Selectors in configs

    def note_config(self, config: Config) -> None:
        """Keeps the paths that its selectors refer to, until those are resolved."""
        self._saved_paths = SavedPaths.from_config(config)

    def saved_paths(self) -> SavedPaths:
        """Empty unless a config's selectors are still to be resolved."""
        return self._saved_paths

    def paths_for_config(self, known: Sequence[Variable]) -> SavedPaths:
        """The list that a new config's selections refer to."""
        return self._saved_paths if self._saved_paths.paths else self.paths_of(known)

    def paths_of(self, known: Sequence[Variable]) -> SavedPaths:
        in_model_order: bool | None = self.built_model() is not None
        if in_model_order and self._host.weights_keep_order:
            in_model_order = None  # On such a host, a silent config is read as in model order.
        paths = tuple(map(path_of, known))
        nested = self._nested_paths_of(known) if known else ()
        return SavedPaths(paths, in_model_order, nested, are_checked=bool(self.accepted))

    def take_resolver(self, known: Sequence[Variable]) -> Resolver:
        """Gives up the saved paths, for what gives the config's selectors their meaning."""
        saved, self._saved_paths = self._saved_paths, SavedPaths()
        return self.resolver(saved, known)

    def resolver(self, saved: SavedPaths, known: Sequence[Variable]) -> Resolver:
        if saved.in_model_order is None and self._host.weights_keep_order:
            saved = saved._replace(in_model_order=True)
        model = self.built_model()
        automatic_names = None if model is None else self._host.automatic_names(model)
        return Resolver(saved, known, automatic_names, self._nested_paths_of(known))


def _selections_in(selectors: Iterable[Selector]) -> list[Selection]:
    return [selector for selector in flattened(selectors) if isinstance(selector, Selection)]


# What a tree of steppers is told when a model takes it


def attach_model(root: Stepper, model: Model, may_have_changed: bool = False) -> None:
    """`may_have_changed` is for `compile`, before which a known model may get other layers."""
    for stepper in root.steppers():
        is_another = stepper.surroundings.model() is not model
        stepper.surroundings.attach(model)
        if is_another or may_have_changed:
            stepper.reread_model()


def retire_frozen(root: Stepper, model: Model) -> None:
    """Retires the variables that the model does not train, until they next get a gradient."""
    for stepper in root.steppers():
        if model.built and not stepper.state.is_empty():
            stepper.state.retire_all_but(model.trainable_variables)


def follow_jit_compile(root: Stepper, model_refuses_xla: bool) -> None:
    """A model's `jit_compile=False` turns ours off too, until it is compiled without that.

    An optimizer that asks for native loops keeps them.
    """
    for stepper in root.steppers():
        is_on = stepper.settings.options.jit_compile
        if is_on == "native":
            continue
        turns_off = model_refuses_xla and is_on
        turns_on_again = not (model_refuses_xla or is_on) and stepper.surroundings.model_refused_xla
        if turns_off or turns_on_again:
            stepper.arguments.replace_fixed(stepper.settings.replaced(jit_compile=turns_on_again))
            stepper.surroundings.model_refused_xla = turns_off
