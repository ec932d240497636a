"""`KerasHost`: what the three hosts that belong to a Keras have in common."""

import abc
import collections
import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

from tfa_optreg.anatomy import Anatomy
from tfa_optreg.hosts import private
from tfa_optreg.hosts.reading.model import read_anatomy
from tfa_optreg.hosts.reading.tree import Branch, tree_of
from tfa_optreg.interfaces.host import Host
from tfa_optreg.ops import Array
from tfa_optreg.paths import path_of, split_number
from tfa_optreg.protocols import Config, Gradient, Layer, Model, Variable
from tfa_optreg.spelling import fold
from tfa_optreg.state.listing import StateVariable

# An optimizer of one API, with the methods and private attributes that only that API has.
ApiOptimizer: TypeAlias = Any

GradientPairs: TypeAlias = list[tuple[Gradient, Variable]]


class FileSection(Protocol):
    """One object's part of a `.keras` or `.weights.h5` file."""

    def keys(self) -> Iterable[str]: ...

    def __getitem__(self, key: str, /) -> Array: ...

    def __setitem__(self, key: str, value: Array, /) -> None: ...


class Minimization(NamedTuple):
    """The arguments of `minimize` from which the gradients come.

    Attributes:
        loss: A function, or a tensor that the tape has recorded.
        variables: A list, or a function that gives one.
    """

    loss: Array
    variables: Any
    grad_loss: Array
    tape: Any


def classes_in(namespace: ModuleType, base: type) -> dict[str, type]:
    """The subclasses of `base` in a module, by their names there."""
    classes = {name: cls for name, cls in vars(namespace).items() if isinstance(cls, type)}
    return {name: cls for name, cls in classes.items() if issubclass(cls, base) and cls is not base}


def decay_arguments(only_decayed: Sequence[Variable] | None) -> Config:
    """Given only when it is used, because stock optimizers and users' subclasses lack it."""
    return {"decay_var_list": only_decayed} if only_decayed else {}


class KerasHost(Host):
    """An API with models, configs, and stock optimizers that our wrappers can hold.

    Attributes:
        library: `keras` or `tf_keras`.
        package: The first part of our classes' serialized names.
        h5_module: The library's private module for `.h5` files.
        opens_addons: Whether Addons' saved models become this host's classes.
        stock_needs: The private attributes by which `stock_state` reads a stock optimizer.
    """

    library: ModuleType
    package = "tfa_optreg"
    h5_module = "saving.legacy.hdf5_format"
    opens_addons = True
    saves_configs = True
    stock_needs: tuple[str, ...] = ()

    def is_stock(self, class_or_function: Callable[..., object]) -> bool:
        """Whether the library itself defines this, and not a user."""
        return class_or_function.__module__.startswith(f"{self.library.__name__}.")

    # Names

    def name_table(self) -> dict[str, Any] | None:
        """Where `compile` looks names up, if this host publishes any."""
        return None

    def name_entries(self, plain: dict[str, type], prefixed: dict[str, type]) -> dict[str, Any]:
        """What to put into that table, given the plain names and those with our prefix."""
        return plain | prefixed

    # Any optimizer of this API

    @abc.abstractmethod
    def gradients(self, optimizer: ApiOptimizer, minimization: Minimization) -> GradientPairs:
        """The pairs for `minimize`, through the API's hook, in which Horovod averages them."""

    def saved_name(self, section: FileSection) -> str | None:
        """The name of the optimizer that wrote this part of a file, if the file has it."""
        return None

    # Stock optimizers

    def stock_namespace(self, config: Config) -> ModuleType:
        """Where to find the class of a stock optimizer with this config."""
        return self.library.optimizers

    @abc.abstractmethod
    def build_stock(self, optimizer: ApiOptimizer, variables: list[Variable]) -> None:
        """Makes a stock optimizer's state, unless it has that."""

    @abc.abstractmethod
    def stock_state(
        self, optimizer: ApiOptimizer, variables: Sequence[Variable]
    ) -> list[StateVariable]:
        """The state of a stock optimizer that was built on these variables."""

    # Models

    def layers(self, model: Any) -> list[Layer]:
        """All layers of a model, each before those inside it."""
        private.require(self.library, model, "_flatten_layers")
        return list(model._flatten_layers())

    def weights_so_far(self, model: Model) -> list[Variable]:
        return list(tree_of(self, model).variables.values())

    def anatomy_of(self, model: Model) -> dict[Hashable, Anatomy]:
        return read_anatomy(self, model)

    def nested_paths(self, model: Model) -> dict[Hashable, list[str]]:
        found: dict[Hashable, list[str]] = collections.defaultdict(list)
        for _, *holders in tree_of(self, model).descent():
            own = holders[-1].own if holders else {}
            for key, variable in own.items():
                found[key] += _paths_from_holders(holders, path_of(variable))
        return found

    def automatic_names(self, model: Model) -> set[str]:
        return {type(layer).__name__.replace("_", "").lower() for layer in self.layers(model)}

    def steps_per_execution(self, model: Model) -> int:
        steps = getattr(model, "steps_per_execution", None)
        return 1 if steps is None else int(self.runtime.numpy(steps))

    @contextlib.contextmanager
    def one_step_at_a_time(self, model: Model) -> Iterator[None]:
        """A scope in which `fit` calls its callbacks after every batch."""
        steps = self.steps_per_execution(model)
        if steps > 1:
            model.steps_per_execution = 1
        try:
            yield
        finally:
            if steps > 1:
                model.steps_per_execution = steps


def _paths_from_holders(holders: Sequence[Branch], path: str) -> list[str]:
    """A variable's path from each named model around it, and from each named layer that it omits.

    A path has only the layers that were being built or called when the variable was made.
    """
    *outer, innermost = holders
    parts = path.split("/")
    _, has_own_layer, after_own_layer = path.rpartition(f"{innermost.layer.name}/")
    rest = after_own_layer if has_own_layer else parts[-1]
    found = []
    for holder in reversed(holders):
        name = holder.layer.name
        is_new_to_path = holder.is_model or name not in parts
        if is_new_to_path and holder in outer and _has_automatic_name(holder):
            continue
        rest = f"{name}/{rest}"
        if is_new_to_path and not _has_automatic_name(holder):
            found.append(rest)
    return found[::-1]


def _has_automatic_name(branch: Branch) -> bool:
    """A name that comes from a user's own class, such as "encoder", is the user's word."""
    stem, _ = split_number(branch.layer.name)
    is_that_of_class = fold(stem) == fold(type(branch.layer).__name__)
    return stem == "model" or (branch.is_stock and is_that_of_class)
