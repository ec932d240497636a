"""How variables are identified, copied across replicas and stepped, apart from TensorFlow."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

from tfa_optreg.step.engine import Engine
from tfa_optreg.step.options import Options

Pick: TypeAlias = Callable[[Any], Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph from rewriting a function and all that it calls, which would only cost time."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def path_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


class Runtime:
    """For Keras 3 on JAX or PyTorch, which spread work over devices without the optimizer's help."""

    def __init__(self, convert: Callable[..., Any]) -> None:
        self._convert = convert

    def engine(self, options: Options) -> Engine:
        return Engine(self._convert)

    def key(self, variable: Any) -> Hashable:
        return id(variable)

    def creating(self, beside: Any = None) -> contextlib.AbstractContextManager[Any]:
        """The scope in which to make state, next to the variable `beside` if that is given."""
        return contextlib.nullcontext()

    def combined(self, gradients: list[Any], scale: float | None, aggregate: bool) -> list[Any]:
        """Gradients divided by the loss scale and summed over replicas."""
        return [self._convert(g, "float32") / scale for g in gradients] if scale else gradients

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
