"""What a stepper knows of the model around it, and so of what its selectors choose from."""

import weakref
from collections.abc import Hashable, Iterable, Sequence

from tfa_optreg.anatomy import Anatomy, outside_model
from tfa_optreg.interfaces.host import Host
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Config, Model, Variable, is_variable
from tfa_optreg.selectors import Selection, Selector, VariablePath, flattened, without_model
from tfa_optreg.settings.saved_selectors import Resolver, SavedPaths


class Surroundings:
    """The model, if it is known, and the paths that a config has brought.

    Attributes:
        model_refused_xla: Whether `jit_compile` is off only because the model was compiled so.
    """

    def __init__(self, host: Host) -> None:
        self._saved_paths = SavedPaths()
        self.model_refused_xla = False
        self._host = host
        self._runtime = host.runtime
        self._model: weakref.ref[Model] | None = None  # Weak, because the model holds us.
        self._earlier_models: list[weakref.ref[Model]] = []

    def attach(self, model: Model) -> None:
        met = [] if self._model is None else [*self._earlier_models, self._model]
        self._earlier_models = [each for each in met if each() is not None and each() is not model]
        self._model = weakref.ref(model)

    def model(self) -> Model | None:
        return None if self._model is None else self._model()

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
        by_key = {self._runtime.key(variable): variable for variable in filter(is_variable, found)}
        return list(by_key.values())

    def paths(
        self, variables: Sequence[Variable], selectors: Iterable[Selector], reads_model: bool
    ) -> list[VariablePath]:
        """The variables' paths, ready to be matched against these selectors.

        Without `reads_model`, their anatomy is only what their names suggest.
        """
        members = {
            selection: set(map(self._runtime.key, selection.variables()))
            for selection in _selections_in(selectors)
        }
        model = self.model()
        in_model = self._anatomies() if reads_model else {}
        paths = []
        for variable in variables:
            key = self._runtime.key(variable)
            path = without_model(variable)
            path.knows_model = model is not None
            if key in in_model:
                path.anatomy = in_model[key]
            elif path.knows_model:
                path.anatomy = outside_model(path.anatomy)
            path.selections = frozenset(each for each, keys in members.items() if key in keys)
            paths.append(path)
        return paths

    def _anatomies(self) -> dict[Hashable, Anatomy]:
        """One optimizer may serve several models. For what they share, the latest counts."""
        found: dict[Hashable, Anatomy] = {}
        for model in [*(reference() for reference in self._earlier_models), self.model()]:
            if model is not None:
                found |= self._host.anatomy_of(model)
        return found

    # Selectors in configs

    def note_config(self, config: Config) -> None:
        """Keeps the paths that its selectors refer to, until those are resolved."""
        self._saved_paths = SavedPaths.from_config(config)

    def saved_paths(self) -> SavedPaths:
        """Empty unless a config's selectors are still to be resolved."""
        return self._saved_paths

    def paths_for_config(self, known: Sequence[Variable]) -> SavedPaths:
        """The list that a new config's selections refer to."""
        if self._saved_paths.paths:
            return self._saved_paths
        paths = tuple(map(path_of, known))
        in_model_order = self.built_model() is not None
        if in_model_order and self._host.weights_keep_order:
            return SavedPaths(paths)  # On such a host, a silent config is read as in model order.
        return SavedPaths(paths, in_model_order)

    def take_resolver(self, known: Sequence[Variable]) -> Resolver:
        """Gives up the saved paths, for what gives the config's selectors their meaning."""
        saved, self._saved_paths = self._saved_paths, SavedPaths()
        if saved.in_model_order is None and self._host.weights_keep_order:
            saved = SavedPaths(saved.paths, in_model_order=True)
        model = self.built_model()
        automatic_names = None if model is None else self._host.automatic_names(model)
        return Resolver(saved, known, automatic_names)


def _selections_in(selectors: Iterable[Selector]) -> list[Selection]:
    return [selector for selector in flattened(selectors) if isinstance(selector, Selection)]
