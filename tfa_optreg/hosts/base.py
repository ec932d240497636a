"""`Host`: one of the four optimizer APIs that our classes are made for. Three belong to a Keras."""

import abc
import collections
import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

from tfa_optreg import private
from tfa_optreg.backends.base import Backend
from tfa_optreg.ops import Array
from tfa_optreg.parts.anatomy import Anatomy
from tfa_optreg.parts.layers import Branch, Network, tree_of
from tfa_optreg.parts.paths import path_of, split_number
from tfa_optreg.parts.reading import read_anatomy
from tfa_optreg.protocols import Config, Gradient, Layer, Model, Op, Optimizer, Scope, Variable
from tfa_optreg.step.node import StepRequest
from tfa_optreg.step.state import NewVariable, StateVariable
from tfa_optreg.text import fold


class Host(abc.ABC):
    """All that differs between the APIs. The defaults are those of an API without models.

    Attributes:
        name: "keras3", "keras2", "legacy" or "v1".
        base: The API's own optimizer class.
        facade: Our subclass of it, from which all our classes for this API inherit.
        options: The keyword arguments that every rule takes here.
        also_accepts: Other hosts, whose optimizers work wherever this one's do.
        count_name: What the step count's variable is called.
        is_new_style: True for keras3 and keras2. Their base class makes the count at once, has a
            weight decay of its own, and takes a variable's path to be unique.
        rate_is_state: Whether the rate is among an optimizer's `variables`, whatever it is.
        saves_configs: Whether a saved model holds its optimizer's config.
        weights_keep_order: Whether a model's `weights` keep their order when layers are frozen.
        ema_copies_first: See `KerasAverage`.
    """

    name: str
    description: str
    backend: Backend
    base: type
    facade: type
    options: tuple[str, ...]
    also_accepts: tuple[str, ...] = ()
    count_name = "iteration"
    is_new_style = False
    rate_is_state = False
    saves_configs = False
    weights_keep_order = True
    ema_copies_first = True

    # Optimizers

    @abc.abstractmethod
    def stock_classes(self) -> dict[str, type]:
        """The API's own optimizers."""

    def momentum_class(self) -> type:
        """Its own class for SGD with momentum."""
        return self.stock_classes()["SGD"]

    def apply(self, optimizer: Optimizer, request: StepRequest) -> Op:
        """Steps an inner optimizer of this API by its public method, which may be overridden."""
        raise NotImplementedError

    def subclass_variables(self, optimizer: Optimizer) -> list[Variable]:
        """Those that a user's subclass has added to one of our optimizers."""
        return []

    # Variables

    @abc.abstractmethod
    def new_variable(self, wanted: NewVariable) -> Variable:
        """One that is not trainable, named as this API's own optimizers name theirs."""

    @abc.abstractmethod
    def rename(self, variable: Variable, path: str) -> None:
        """Gives a variable of the state another path."""

    def naming(self, optimizer_name: str) -> Scope:
        """The scope in which an inner optimizer makes its state."""
        return contextlib.nullcontext()

    def held_arguments(self, varying: Sequence[str]) -> list[str]:
        """Those of the arguments that this API's users expect to be variables."""
        return []

    def new_held_argument(self, optimizer_name: str, name: str, value: float) -> Variable:
        raise NotImplementedError

    def new_change(self, optimizer_name: str, argument: str) -> Variable:
        """The variable of an `Adjustable` argument."""
        name = f"changed_{argument.replace('learning_rate', 'rate')}"
        with self.backend.creating():
            return self.new_variable(NewVariable(optimizer_name, name, 0.0, (), "float32"))

    # Models

    def sync(self, model: Model | None) -> None:
        """Brings a model's variables up to date, where `fit` holds their values elsewhere."""
        return None

    def weights_of(self, model: Model) -> list[Variable]:
        """A model's variables, in an order that depends on its structure alone."""
        return list(model.weights)

    def weights_so_far(self, model: Model) -> list[Variable]:
        """A model's variables, even if only some of its layers are built."""
        return []

    def anatomy_of(self, model: Model) -> dict[Hashable, Anatomy]:
        """What each of a model's variables is, by the variable's key."""
        return {}

    def nested_paths(self, model: Model) -> dict[Hashable, list[str]]:
        """`VariablePath.nested` for a model's variables, by their keys."""
        return {}

    def automatic_names(self, model: Model) -> set[str]:
        """What a model's layers are called if no one names them, in lower case and without "_"."""
        return set()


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

    def inner_layers(self, layer: Any) -> list[Layer]:
        """Those directly inside it."""
        private.require(self.library, layer, "_flatten_layers")
        return list(layer._flatten_layers(include_self=False, recursive=False))

    def network_of(self, layer: Any) -> Network | None:
        """The Functional model that a layer is or, as a Sequential of Keras 3, has inside."""
        functional = getattr(layer, "_functional", None) or layer
        by_depth = getattr(functional, "_nodes_by_depth", None)
        if not by_depth:
            return None
        nodes = [node for _, alike in sorted(by_depth.items(), reverse=True) for node in alike]
        calls = [node for node in nodes if not node.is_input]
        return Network(functional.inputs, calls, functional.outputs)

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
        return 1 if steps is None else int(self.backend.numpy(steps))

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
