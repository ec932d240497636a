"""`Host`: one of the four optimizer APIs that our classes are made for."""

import abc
import contextlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tfa_optreg.anatomy import Anatomy
from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.protocols import Gradient, Model, Op, Optimizer, Variable
from tfa_optreg.step.backends.base import Scope


class NewVariable(NamedTuple):
    """What a host needs in order to make a variable of an optimizer's state.

    Attributes:
        initial: A number for every element, or the variable whose value it copies.
        owner: The weight that it belongs to, or None if it is common to all.
    """

    optimizer_name: str
    name: str
    initial: float | Variable
    shape: tuple[int, ...]
    dtype: str
    owner: Variable | None = None


class StepRequest(NamedTuple):
    """What an optimizer is asked to step by.

    Attributes:
        aggregates: Whether the gradients have still to be summed over replicas.
        only_decayed: If not empty, just these are decayed in this step, as in Addons.
    """

    gradients: Sequence[Gradient]
    variables: Sequence[Variable]
    aggregates: bool = True
    only_decayed: Sequence[Variable] | None = None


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
    runtime: Runtime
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
        with self.runtime.creating():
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
