"""Fetches all that a step branches on at once. On a GPU, each read waits for all work before it."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Varying
from tfa_optreg.step.backends.base import Backend
from tfa_optreg.step.backends.branch_inputs import BranchInputs


def tensor_of(variable: Array) -> torch.Tensor:
    """The tensor behind a Keras variable. Anything else is given back."""
    if isinstance(variable, torch.Tensor):
        return variable
    return getattr(variable, "value", variable)


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that is spread over a mesh as a plain one."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def fetch(scalars: Sequence[torch.Tensor]) -> list[np.generic]:
    """The values of 32-bit and 64-bit scalars, each in its type. They travel together, as bits."""
    indices_by_dtype = collections.defaultdict(list)
    for index, scalar in enumerate(scalars):
        indices_by_dtype[ops.dtype(scalar)].append(index)
    vectors = []
    for indices in indices_by_dtype.values():
        vector = torch.stack([gathered(scalars[index]) for index in indices])
        vectors.append(vector.view(torch.int32))

    data = np.array(torch.cat(vectors).tolist(), "int32").tobytes()

    values: dict[int, np.generic] = {}
    for dtype, indices in indices_by_dtype.items():
        array = np.frombuffer(data, dtype, len(indices))
        values.update(zip(indices, array, strict=True))
        data = data[array.nbytes :]
    return [values[index] for index in range(len(scalars))]


class _Known(NamedTuple):
    tensor: torch.Tensor  # Kept alive, so that no other takes its id.
    writes: int
    value: np.generic


class Readout:
    """The values of one step's branch inputs, on the CPU.

    It forgets a variable's value when anyone assigns to the variable without telling it.
    """

    def __init__(self, inputs: BranchInputs, backend: Backend) -> None:
        self._inputs = inputs  # Keeps alive the objects whose ids are keys here.
        tensors = [tensor_of(variable) for variable in inputs.variables]
        scalars = [_highest(tensor) for tensor in tensors]
        for function, count in inputs.functions:
            result = backend.read(backend.result_of(function, count), inputs.dtype)
            scalars += [tensor_of(count), result.reshape(())]
        for gradient in inputs.gradients:
            values = backend.read(gradient)
            scalars.append((values - values).sum().float())  # 0 only if all values are finite.

        fetched = iter(fetch(scalars))

        self._variables: dict[int, _Known] = {}
        for tensor in tensors:
            self._variables[id(tensor)] = _Known(tensor, writes_to(tensor), next(fetched))
        self._results: dict[tuple[int, int], np.generic] = {}
        for function, _ in inputs.functions:
            iterations = int(next(fetched))
            self._results[id(function), iterations] = next(fetched)
        self._is_finite = {id(gradient): next(fetched) == 0 for gradient in inputs.gradients}

    def remember(self, variable: Array, value: Array) -> None:
        """Notes the value that a variable has just been given."""
        tensor = tensor_of(variable)
        typed = np.dtype(ops.dtype(tensor)).type(value)
        self._variables[id(tensor)] = _Known(tensor, writes_to(tensor), typed)

    def value(self, variable: Array) -> Array:
        """None unless it is known."""
        tensor = tensor_of(variable)
        known = self._variables.get(id(tensor))
        if known is None or known.writes != writes_to(tensor):
            return None
        return known.value

    def result(self, function: Varying, iterations: int) -> np.generic | None:
        return self._results.get((id(function), iterations))

    def are_finite(self, gradients: Sequence[Gradient]) -> np.bool_ | None:
        if any(id(gradient) not in self._is_finite for gradient in gradients):
            return None
        return np.bool_(all(self._is_finite[id(gradient)] for gradient in gradients))


def _highest(tensor: torch.Tensor) -> torch.Tensor:
    """A scalar of at least 32 bits."""
    scalar = tensor.max() if tensor.ndim else tensor
    return scalar.float() if scalar.element_size() < 4 else scalar


def writes_to(tensor: torch.Tensor) -> int:
    """Autograd's count of the writes to a tensor. One that was made in inference mode has none."""
    return 0 if tensor.is_inference() else int(tensor._version)
