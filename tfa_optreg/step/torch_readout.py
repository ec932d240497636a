"""Fetches all that a step branches on in one read, because on a GPU each read waits for all work before it."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.step.deciders import Deciders
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.values import result_of


def tensor_of(variable: Any) -> Any:
    """The tensor behind a Keras variable."""
    return variable if isinstance(variable, torch.Tensor) else getattr(variable, "value", variable)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that is spread over a mesh as a plain one."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def fetch(scalars: Sequence[torch.Tensor]) -> list[np.generic]:
    """The values of 32-bit and 64-bit scalars, each in its own type. They travel together as bits."""
    places = collections.defaultdict(list)
    for place, scalar in enumerate(scalars):
        places[ops.dtype(scalar)].append(place)
    vectors = [torch.stack([whole(scalars[place]) for place in group]) for group in places.values()]
    words = torch.cat([vector.view(torch.int32) for vector in vectors]).tolist()
    data = np.array(words, "int32").tobytes()
    values: dict[int, np.generic] = {}
    for dtype, group in places.items():
        array = np.frombuffer(data, dtype, len(group))
        values.update(zip(group, array, strict=True))
        data = data[array.nbytes :]
    return [values[place] for place in range(len(scalars))]


class Readout:
    """The deciders' values on the host. It lives for one step, and forgets a variable that someone else assigns."""

    def __init__(self, deciders: Deciders, engine: Engine) -> None:
        self._deciders = deciders  # Keeps alive the objects whose ids are keys here.
        self._variables: dict[int, tuple[Any, int, np.generic]] = {}
        results = [result_of(function, count, engine) for function, count in deciders.functions]
        counts = [count for _, count in deciders.functions]
        tensors = [tensor_of(variable) for variable in deciders.variables]
        scalars = [_highest(tensor) for tensor in tensors]
        scalars += [engine.read(result, deciders.dtype).reshape(()) for result in results]
        scalars += [tensor_of(count) for count in counts]
        scalars += [
            (gradient - gradient).sum().float() for gradient in map(engine.read, deciders.gradients)
        ]
        values = iter(fetch(scalars))
        for tensor in tensors:
            self.remember(tensor, next(values))
        results = [next(values) for _ in results]
        keys = [(id(function), int(next(values))) for function, _ in deciders.functions]
        self._results = dict(zip(keys, results, strict=True))
        self._is_finite = {id(gradient): next(values) == 0 for gradient in deciders.gradients}

    def remember(self, variable: Any, value: Any) -> None:
        tensor = tensor_of(variable)
        self._variables[id(tensor)] = (
            tensor,
            _writes(tensor),
            np.dtype(ops.dtype(tensor)).type(value),
        )

    def value(self, variable: Any) -> Array:
        """None unless it is known."""
        tensor = tensor_of(variable)
        if id(tensor) not in self._variables:
            return None
        _, writes, value = self._variables[id(tensor)]
        return value if writes == _writes(tensor) else None

    def result(self, function: Any, iterations: int) -> np.generic | None:
        return self._results.get((id(function), iterations))

    def are_finite(self, gradients: Sequence[Any]) -> np.bool_ | None:
        flags = [self._is_finite.get(id(gradient)) for gradient in gradients]
        return None if any(flag is None for flag in flags) else np.bool_(all(flags))


def _highest(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.max() if tensor.ndim else tensor
    return tensor.float() if tensor.element_size() < 4 else tensor


def _writes(tensor: torch.Tensor) -> int:
    """Autograd's count of the writes to a tensor. One made in inference mode has none."""
    return 0 if tensor.is_inference() else int(tensor._version)
