"""What the package uses of the frameworks' objects, so that mypy checks that use."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from tfa_optreg.ops.libraries import Array

# The value of an argument. Its type is that argument's own, and `checks` has checked it.
Value: TypeAlias = Any

# A value that may change during training: a number, a schedule, a callable or a variable.
Varying: TypeAlias = Any

# Arguments by their names, as a constructor takes them or as a saved model holds them.
Config: TypeAlias = dict[str, Value]

# An array, or a framework's sparse form of one.
Gradient: TypeAlias = Any

# What a session must run for some work to happen in a v1 graph. Elsewhere it means nothing.
Op: TypeAlias = Any


class Variable(Protocol):
    """A weight or a piece of an optimizer's state, of Keras 3 or of TensorFlow."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def trainable(self) -> bool: ...

    def assign(self, value: Array, /) -> Op: ...


class Layer(Protocol):
    """A layer of either Keras."""

    built: bool

    @property
    def trainable(self) -> bool: ...

    @property
    def weights(self) -> list[Variable]: ...


class Metric(Protocol):
    @property
    def variables(self) -> list[Variable]: ...


class Optimizer(Protocol):
    """Any optimizer as its users see it: one of ours, or a stock one."""

    learning_rate: Varying

    @property
    def iterations(self) -> Variable: ...

    def get_config(self) -> Config: ...

    @classmethod
    def from_config(cls, config: Config) -> "Optimizer": ...

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Value = None
    ) -> None: ...


class Model(Layer, Protocol):
    """A model of either Keras."""

    optimizer: Optimizer
    stop_training: bool
    steps_per_execution: int
    train_function: Callable[..., object] | None

    @property
    def jit_compile(self) -> bool | None: ...

    @property
    def variables(self) -> list[Variable]: ...

    @property
    def trainable_variables(self) -> list[Variable]: ...

    @property
    def non_trainable_weights(self) -> list[Variable]: ...

    @property
    def non_trainable_variables(self) -> list[Variable]: ...

    @property
    def metrics(self) -> list[Metric]: ...

    def get_weights(self) -> list[Array]: ...

    def set_weights(self, weights: list[Array], /) -> None: ...

    def train_step(self, *args: Any, **kwargs: Any) -> object: ...

    def make_train_function(self, force: bool = False) -> object: ...

    def reset_metrics(self) -> None: ...

    def fit(self, *args: Any, **kwargs: Any) -> object: ...

    def evaluate(self, *args: Any, **kwargs: Any) -> object: ...


def is_variable(value: object) -> bool:
    """False for the plain tensors that Keras 2 lists among weights, and for assignable floats."""
    return hasattr(value, "assign") and not isinstance(value, float)


def is_number(value: object, number: float) -> bool:
    """Whether a clean argument is this number, and not a schedule or a variable."""
    return isinstance(value, float) and value == number


def is_function(value: object) -> bool:
    """Whether this is a schedule or any other callable."""
    return callable(value) and not is_variable(value)  # Variables are callable in Keras's NNX mode.


def is_schedule(value: object) -> bool:
    return is_function(value) and hasattr(value, "get_config")


def takes_step(function: Varying) -> bool:
    """True for a schedule, and False for a callable without arguments."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def is_step_function(value: object) -> bool:
    """Whether this is a schedule, or a plain function that stands for one."""
    return is_function(value) and takes_step(value)


def metric_variables(model: Model) -> list[Variable]:
    """Computing the model's loss may update some of these."""
    return [variable for metric in model.metrics for variable in metric.variables]


Scope = contextlib.AbstractContextManager[object]
