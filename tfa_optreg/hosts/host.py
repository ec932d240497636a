"""What differs between the APIs, as one typed object for each."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from tfa_optreg.core.node import Entry
from tfa_optreg.core.runtime import Runtime
from tfa_optreg.hosts import private

IN_STATELESS_SCOPE = "backend.common.stateless_scope.in_stateless_scope"
LOAD_STATE = "saving.saving_lib._load_state"

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph from rewriting a function and all that it calls, which would only cost time."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def classes_in(namespace: Any, base: type) -> dict[str, type]:
    members = vars(namespace).items()
    return {
        name: cls
        for name, cls in members
        if isinstance(cls, type) and issubclass(cls, base) and cls is not base
    }


class Host:
    """One API. The methods without a docstring are those of `core.runtime.Platform`.

    Attributes:
        base: The API's own optimizer class.
        facade: Our subclass of it, which delegates to the core.
        options: The keyword arguments that every rule takes here.
        also_accepts: Other hosts, whose optimizers work wherever this one's do.
    """

    name: str
    description: str
    base: type
    facade: type
    options: tuple[str, ...]
    runtime: Runtime
    also_accepts: tuple[str, ...] = ()
    ema_copies_first = True
    saves_configs = False
    weights_keep_order = True
    count_name = "iteration"

    def stock(self) -> dict[str, type]:
        """The API's own optimizers."""
        raise NotImplementedError

    def sync(self, model: Any) -> None:
        """Brings a model's variables up to date, where `fit` holds their values elsewhere."""

    def layer_classes(self, model: Any) -> dict[Hashable, type]:
        return {}

    def weights_of(self, model: Any) -> list[Any]:
        return list(model.weights)

    def automatic_names(self, model: Any) -> set[str]:
        return set()

    def momentum_class(self) -> type:
        return self.stock()["SGD"]

    def held_arguments(self, varying: Sequence[str]) -> list[str]:
        return []

    def lists_rate(self) -> bool:
        return False

    def naming(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def new_variable(
        self,
        optimizer: str,
        name: str,
        initial: Any,
        shape: tuple[int, ...],
        dtype: str,
        owner: Any = None,
    ) -> Any:
        raise NotImplementedError

    def new_argument(self, optimizer: str, name: str, value: float) -> Any:
        raise NotImplementedError

    def new_change(self, optimizer: str, name: str) -> Any:
        with self.runtime.creating():
            return self.new_variable(
                optimizer, f"changed_{name.replace('learning_rate', 'rate')}", 0.0, (), "float32"
            )

    def rename(self, variable: Any, path: str) -> None:
        raise NotImplementedError


class KerasHost(Host):
    """An API with models, configs and stock optimizers that our wrappers can drive.

    Attributes:
        library: `keras` or `tf_keras`.
        package: The first part of our classes' serialized names.
        opens_addons: Whether Addons' saved models become this host's classes.
        stock_needs: The private attributes by which `stock_entries` reads a stock optimizer.
    """

    library: Any
    package = "tfa_optreg"
    h5_module = "saving.legacy.hdf5_format"
    opens_addons = saves_configs = True
    stock_needs: tuple[str, ...] = ()

    def held_arguments(self, varying: Sequence[str]) -> list[str]:
        return [name for name in varying if name == "learning_rate"]

    def lists_rate(self) -> bool:
        return True

    def new_argument(self, optimizer: str, name: str, value: float) -> Any:
        dtype = "float64" if self.library.backend.floatx() == "float64" else "float32"
        with self.runtime.creating():
            return self.new_variable(optimizer, name, value, (), dtype)

    def tracked_variables(self, optimizer: Any) -> list[Any]:
        """Those that the API's base class keeps for an optimizer, whatever its subclass lists."""
        return list(self.base.variables.fget(optimizer))  # type: ignore[attr-defined]

    def stock_namespace(self, config: dict[str, Any]) -> Any:
        """Where to find the class of a stock optimizer with this config."""
        return self.library.optimizers

    def names(self) -> dict[str, Any] | None:
        """Where `compile` looks names up, if this host publishes any."""

    def name_entries(self, aliases: dict[str, type], insisting: dict[str, type]) -> dict[str, Any]:
        """What to put into `names`, given the plain names and those with our prefix."""
        return aliases | insisting

    def build_stock(self, optimizer: Any, variables: list[Any]) -> None:
        raise NotImplementedError

    def stock_entries(self, optimizer: Any, variables: Sequence[Any]) -> list[Entry]:
        """The state of a stock optimizer that was built on these variables."""
        raise NotImplementedError

    def apply(
        self,
        optimizer: Any,
        gradients: list[Any],
        variables: list[Any],
        aggregate: bool,
        **more: Any,
    ) -> Any:
        """A step of any optimizer of this API."""
        raise NotImplementedError

    def gradients(
        self, optimizer: Any, loss: Any, variables: Any, grad_loss: Any, tape: Any
    ) -> list[tuple[Any, Any]]:
        """The pairs for `minimize`, through the API's hook, in which Horovod averages them."""
        raise NotImplementedError

    def layer_classes(self, model: Any) -> dict[Hashable, type]:
        # Inner layers come later, and so have the last word.
        layers = [layer for layer in self.layers(model) if layer.built]
        return {
            self.runtime.key(v): type(layer)
            for layer in layers
            for v in layer.weights
            if hasattr(v, "assign")
        }

    def steps_per_execution(self, model: Any) -> int:
        steps = getattr(model, "steps_per_execution", None)
        return 1 if steps is None else int(self.runtime.numpy(steps))

    @contextlib.contextmanager
    def one_step_at_a_time(self, model: Any) -> Iterator[None]:
        steps = self.steps_per_execution(model)
        if steps > 1:
            model.steps_per_execution = 1
        try:
            yield
        finally:
            if steps > 1:
                model.steps_per_execution = steps

    def automatic_names(self, model: Any) -> set[str]:
        return {type(layer).__name__.replace("_", "").lower() for layer in self.layers(model)}

    def layers(self, model: Any) -> list[Any]:
        """All layers of a model, nested ones too."""
        private.require(self.library, model, "_flatten_layers")
        return list(model._flatten_layers())
