"""The variables as the one float64 vector that SciPy moves."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from tfa_optreg import ops
from tfa_optreg.hosts.gradients.choice import differentiator_for
from tfa_optreg.ops import Array
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Variable, is_variable
from tfa_optreg.step.operand import widest

# One float64 for each element of each variable.
Vector: TypeAlias = np.ndarray


class Weights:
    """The variables to be moved.

    Attributes:
        differentiator: Gives gradients by these variables.
        dtypes: The names of their types.
    """

    def __init__(self, variables: Variable | Iterable[Variable], run_eagerly: bool) -> None:
        self.variables = _clean_variables(variables)
        self.differentiator = differentiator_for(self.variables, run_eagerly)
        self.dtypes = {ops.dtype(variable) for variable in self.variables}
        self._sizes = [math.prod(ops.shape(variable)) for variable in self.variables]

    @property
    def widest_dtype(self) -> str:
        return widest(self.dtypes)

    def joined(self, arrays: Sequence[Array]) -> Vector:
        """One array for each variable, such as its gradient, as a vector."""
        parts = [self.differentiator.runtime.numpy(array).ravel() for array in arrays]
        return np.concatenate(parts, dtype=np.float64)

    def read(self) -> Vector:
        return self.joined(self.variables)

    def write(self, vector: Vector) -> None:
        parts = np.split(vector, np.cumsum(self._sizes)[:-1])
        for variable, part in zip(self.variables, parts, strict=True):
            variable.assign(part.reshape(ops.shape(variable)).astype(ops.dtype(variable)))

    def lower_bounds(self) -> Vector | None:
        """Zero where a variable has the constraint `NonNeg`. None if no variable has it."""
        bounds = [0.0 if _is_non_negative(variable) else -np.inf for variable in self.variables]
        return np.repeat(bounds, self._sizes) if 0.0 in bounds else None


def _clean_variables(variables: Variable | Iterable[Variable]) -> list[Variable]:
    """Each variable once, since the copies of a repeated one would move apart."""
    given: Array = variables
    is_collection = isinstance(given, Iterable) and not is_variable(given)
    listed = list(given) if is_collection else [given]
    if not listed:
        raise ValueError("There are no variables to train. Is the model built, and not frozen?")
    for variable in listed:
        _check_variable(variable)
    return list({id(variable): variable for variable in listed}.values())


def _check_variable(variable: Variable) -> None:
    if not is_variable(variable):
        raise TypeError(
            f"variables must be a list of Keras or TensorFlow variables. Received: {variable!r}"
        )
    path = path_of(variable)
    if not variable.trainable:
        raise ValueError(
            f"The variable {path} is not trainable. Pass only those that are, "
            "such as model.trainable_variables."
        )
    if ops.dtype(variable) not in ("float32", "float64"):
        raise ValueError(
            f"L-BFGS needs float32 or float64 variables. Received: {path} in {ops.dtype(variable)}"
        )
    constraint = getattr(variable, "constraint", None)
    if constraint is not None and not _is_non_negative(variable):
        raise ValueError(
            f"L-BFGS can keep no constraint but NonNeg, and {path} has {constraint!r}. "
            "Replace it with a penalty, or freeze the variable."
        )


def _is_non_negative(variable: Variable) -> bool:
    cls = type(getattr(variable, "constraint", None))
    return cls.__name__ == "NonNeg" and cls.__module__.startswith(("keras.", "tf_keras."))
