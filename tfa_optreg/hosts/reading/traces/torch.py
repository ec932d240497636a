"""On PyTorch a call runs on a batch of zeros, and each function that it calls is noted."""

import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from tfa_optreg.hosts.reading.calls import Call, Spec, leaves
from tfa_optreg.hosts.reading.traces.base import Operation, Tensor, Trace
from tfa_optreg.hosts.reading.tree import ApiLayer, Branch
from tfa_optreg.protocols import is_variable

_MAY_MULTIPLY = re.compile(
    r"matmul|mm$|mv$|einsum|dot|inner|linear|conv|solve|attention|rnn|lstm|gru"
)


def trace(library: ModuleType, branch: Branch, call: Call, specs: Sequence[Spec]) -> Trace:
    tensors = [library.ops.zeros(spec.shape, spec.dtype) for spec in specs]
    weights: dict[Any, ApiLayer] = branch.variables
    variables = {key: Tensor(id(weight.value)) for key, weight in weights.items()}
    recorder = _Recorder()
    with torch.no_grad(), torch.random.fork_rng([]), library.StatelessScope(), recorder:
        outputs = call.run(branch.layer, tensors)
    inputs = recorder.described(tensors)
    return Trace(inputs, variables, recorder.operations, recorder.described(outputs))


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._kept: list[torch.Tensor] = []  # Otherwise a later tensor could get the same id.

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        written = args[0] if function is torch.Tensor.__setitem__ else result
        inputs = self.described([args, kwargs])
        multiplies = bool(_MAY_MULTIPLY.search(getattr(function, "__name__", "")))
        self.operations.append(Operation(inputs, self.described(written), multiplies))
        return result

    def described(self, nested: Any) -> list[Tensor]:
        # A function may be given one of Keras's variables, and take its tensor out unseen.
        values = [leaf.value if is_variable(leaf) else leaf for leaf in leaves(nested)]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._kept += tensors
        return [Tensor.of(id(tensor), tensor.dtype) for tensor in tensors]
