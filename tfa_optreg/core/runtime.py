"""What the core needs from a framework, with the answers for one device and dense arrays as defaults."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from tfa_optreg import ops
from tfa_optreg.step.deciders import Deciders
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.options import Options

Pick: TypeAlias = Callable[[Any], Any]


def path_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


class Runtime:
    """How variables are identified, read, copied across replicas and stepped."""

    counter_dtype = "int32"
    alarms_when_compiled = True
    is_stateless = False  # Whether a step sees only the variables that the optimizer lists.
    has_sparse_steps = False

    def engine(
        self, options: Options | None = None, compiles: bool = False, kernels: Any = None
    ) -> Engine:
        raise NotImplementedError

    def key(self, variable: Any) -> Hashable:
        return id(variable)

    def is_graph(self) -> bool:
        """Whether this is a v1 graph."""
        return False

    def numpy(self, value: Any) -> np.ndarray:
        """A copy of a variable's or a tensor's value."""
        return np.array(value.numpy() if hasattr(value, "numpy") else value)

    def has_value(self, variable: Any) -> bool:
        return True

    def sampled(self, variable: Any) -> Any:
        """A variable as an array to take its fingerprint from."""
        return self.numpy(variable)

    def stacked(self, arrays: list[Any]) -> Any:
        return np.stack(arrays)

    def peek(self, variable: Any) -> float | None:
        """A scalar variable's value, or None where it cannot be read, as in a trace."""
        try:
            return float(self.numpy(variable))
        except TypeError:
            return None

    def store(self, variable: Any, value: Any) -> Any:
        """Assigns from outside a step."""
        return variable.assign(value)

    def fill(self, variable: Any, initial: Any) -> None:
        """Assigns a number to every element, or another variable's value."""
        value = (
            np.full(ops.shape(variable), initial)
            if isinstance(initial, int | float)
            else self.numpy(initial)
        )
        self.store(variable, value.astype(ops.dtype(variable)))

    def creating(self, beside: Any = None) -> contextlib.AbstractContextManager[Any]:
        """The scope in which to make state, next to the variable `beside` if that is given."""
        return contextlib.nullcontext()

    def filling(
        self, number: Any, shape: tuple[int, ...], dtype: str
    ) -> contextlib.AbstractContextManager[Any]:
        """The scope in which to make a variable that starts as this number."""
        return contextlib.nullcontext()

    def is_sparse(self, gradient: Any) -> bool:
        return False

    def standard(self, gradient: Any) -> Any:
        """A gradient in a form that the engine takes."""
        return gradient

    def wants_deciders(self) -> bool:
        """Whether a step that begins now should have `reading_ahead` around it."""
        return False

    def reading_ahead(self, deciders: Deciders) -> contextlib.AbstractContextManager[Any]:
        """A scope for one step, in which its engines know the deciders' values."""
        return contextlib.nullcontext()

    def counting(self, count: Any) -> contextlib.AbstractContextManager[Any]:
        """A scope around a stock optimizer's step, which is sure to add one to `count`."""
        return contextlib.nullcontext()

    def combined(self, gradients: list[Any], scale: float | None, aggregate: bool) -> list[Any]:
        """Gradients divided by the loss scale and summed over replicas."""
        return [self.engine().read(g, "float32") / scale for g in gradients] if scale else gradients

    def highest(self, values: list[Any]) -> list[Any]:
        """Each value's elementwise maximum over the replicas."""
        return values

    def copies(self, variable: Any) -> tuple[Any, ...]:
        """The variable on each replica of this process."""
        return (variable,)

    def on_copies(self, variables: Sequence[Any], action: Callable[[Pick], None]) -> Any:
        """Calls `action(pick)` for each copy of the variables that is the caller's to update.

        `pick` gives that copy of any variable. In a v1 graph the result is the op to run.
        """
        return action(lambda variable: variable)

    def after(self, result: Any) -> contextlib.AbstractContextManager[Any]:
        """A scope for work that must follow `result`."""
        return contextlib.nullcontext()


class Platform(Protocol):
    """The part of a host that the core sees."""

    ema_copies_first: bool  # See `KerasAverage`.
    saves_configs: bool
    weights_keep_order: (
        bool  # Whether a model's `weights` are in one order, whichever of its layers are frozen.
    )
    count_name: str

    @property
    def runtime(self) -> Runtime: ...

    def held_arguments(self, varying: Sequence[str]) -> list[str]:
        """Those of the arguments that this API hands out as variables."""

    def lists_rate(self) -> bool:
        """Whether the rate is among an optimizer's `variables`."""

    def naming(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """The scope in which an inner optimizer makes its state."""

    def new_variable(
        self,
        optimizer: str,
        name: str,
        initial: Any,
        shape: tuple[int, ...],
        dtype: str,
        owner: Any = None,
    ) -> Any:
        """A slot of the variable `owner`, or a shared one. `initial` is a number or a variable."""

    def new_argument(self, optimizer: str, name: str, value: float) -> Any:
        """The variable for one of `held_arguments`."""

    def new_change(self, optimizer: str, name: str) -> Any:
        """The variable of an `Adjustable`."""

    def layer_classes(self, model: Any) -> dict[Hashable, type]:
        """The class of the layer that holds each of a model's variables."""

    def weights_of(self, model: Any) -> list[Any]:
        """A model's variables, in an order that depends on its structure alone."""

    def automatic_names(self, model: Any) -> set[str]:
        """What a model's layers are called if no one names them, in lower case and without underscores."""

    def rename(self, variable: Any, path: str) -> None: ...
