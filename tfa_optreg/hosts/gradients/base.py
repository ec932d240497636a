"""`Differentiator`: what each framework must supply for a loss's gradients."""

import abc
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TypeAlias

import numpy as np

from tfa_optreg import ops
from tfa_optreg.arrays.libraries import library_of
from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable

# It reads the variables itself. Its arguments are tensors, or lists and dicts of them.
LossFunction: TypeAlias = Callable[..., Array]

# It takes the same arguments, and gives the loss and a dense gradient for each variable.
LossAndGradients: TypeAlias = Callable[..., tuple[Array, Sequence[Array]]]


class Differentiator(abc.ABC):
    """Differentiates functions by one list of variables."""

    runtime: Runtime

    def __init__(self, variables: Sequence[Variable], run_eagerly: bool) -> None:
        self.variables = list(variables)
        self.run_eagerly = run_eagerly

    @abc.abstractmethod
    def check(self) -> None:
        """Raises if the framework's present settings would give wrong or no gradients."""

    @abc.abstractmethod
    def with_gradients(self, loss: LossFunction, must_depend: bool = False) -> LossAndGradients:
        """Each call uses the variables' present values. An unused variable's gradient is zero.

        With `must_depend`, a call raises if all are unused.
        """


def not_from_variables() -> ValueError:
    return ValueError(
        "The loss has no gradient by any of the variables. Compute it from them inside the "
        "function, with the framework's own operations."
    )


def as_scalar(loss: Array) -> Array:
    """What a loss function has returned, as a tensor without axes. Raises if it is no such loss."""
    if library_of([loss]) is np or "float" not in ops.dtype(loss):
        raise TypeError(
            f"The loss must be a float tensor, computed from the variables. Received: {loss!r}"
        )
    is_rank_known = getattr(loss.shape, "rank", 0) is not None
    if is_rank_known and any(size not in (1, None) for size in ops.shape(loss)):
        raise ValueError(
            "The loss must be one number, such as a mean or a sum. "
            f"Received a loss of shape {ops.shape(loss)}"
        )
    return ops.reshape(loss, ())


def check_float64(keras: ModuleType, variables: Sequence[Variable]) -> None:
    """On JAX and PyTorch, Keras may round float64 to float32 without a word."""
    wide = [variable for variable in variables if ops.dtype(variable) == "float64"]
    if not wide or ops.dtype(keras.ops.add(wide[0], wide[0])) == "float64":
        return
    if hasattr(keras.config, "set_x64_mode"):
        remedy = 'Call keras.config.set_x64_mode("explicit_x64") before making them.'
    else:
        remedy = (
            'On JAX, call jax.config.update("jax_enable_x64", True) before making them. '
            "If that is not enough, install Keras 3.16 or later."
        )
    raise ValueError(f"The variables are float64, but Keras would compute in float32. {remedy}")
