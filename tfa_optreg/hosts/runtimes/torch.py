"""The runtime on PyTorch."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import keras
import numpy as np
import torch

from tfa_optreg import ops
from tfa_optreg.hosts import private
from tfa_optreg.hosts.autograph import Function
from tfa_optreg.interfaces.runtime import Returned, Runtime
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Variable
from tfa_optreg.step.backends.base import Scope
from tfa_optreg.step.backends.branch_inputs import BranchInputs
from tfa_optreg.step.backends.torch import TorchBackend
from tfa_optreg.step.backends.torch_readout import Readout, gathered, tensor_of, writes_to

# That of the step in progress. Inner optimizers find it here, since a public call lies in between.
_readout: contextvars.ContextVar[Readout | None] = contextvars.ContextVar("readout", default=None)


def untraced(function: Function) -> Function:
    """A step branches on its counts, so `torch.compile` should break its graph once, around it."""
    return torch.compiler.disable(torch.no_grad()(function))


class TorchRuntime(Runtime):
    def backend(self, has_skip_limit: bool = False) -> TorchBackend:
        in_stateless_scope = private.find(keras, private.IN_STATELESS_SCOPE)()
        return TorchBackend(keras.ops.convert_to_tensor, in_stateless_scope, _readout.get())

    def is_eager(self) -> bool:
        return not private.find(keras, private.IN_STATELESS_SCOPE)()

    def writes_to(self, variable: Variable) -> int | None:
        tensor = tensor_of(variable)
        return None if tensor.is_inference() else writes_to(tensor)

    def numpy(self, value: Array) -> np.ndarray:
        value = tensor_of(value)
        if isinstance(value, torch.Tensor):
            value = gathered(value.detach()).cpu()
            if ops.dtype(value) == "bfloat16":  # NumPy has no such type.
                value = value.float()
        return super().numpy(value)

    def is_sparse(self, gradient: Gradient) -> bool:
        return isinstance(gradient, torch.Tensor) and gradient.layout is not torch.strided

    def for_backend(self, gradient: Gradient) -> Gradient:
        return gradient.to_dense() if self.is_sparse(gradient) else gradient

    @untraced
    def call_untraced(self, function: Callable[[], Returned]) -> Returned:
        return function()

    def rewinding_randomness(self) -> Scope:
        # Keras's dropout draws from PyTorch's own generator, unless the layer has a seed.
        device = keras.ops.zeros(()).device
        accelerators = [] if device.type == "cpu" else [device]
        return torch.random.fork_rng(accelerators, device_type=device.type)

    def wants_branch_inputs(self) -> bool:
        return _readout.get() is None  # Otherwise an outer optimizer has fetched them.

    @contextlib.contextmanager
    def fetching_ahead(self, inputs: BranchInputs) -> Iterator[None]:
        token = _readout.set(Readout(inputs, self.backend()))
        try:
            yield
        finally:
            _readout.reset(token)

    @contextlib.contextmanager
    def counting(self, count: Variable) -> Iterator[None]:
        readout = _readout.get()
        before = None if readout is None else readout.value(count)
        yield
        if readout is not None and before is not None:
            readout.remember(count, before + 1)
