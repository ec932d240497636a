"""The runtime on PyTorch."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch

from tfa_optreg import ops
from tfa_optreg.core.runtime import Pick, Runtime
from tfa_optreg.hosts import private
from tfa_optreg.hosts.host import IN_STATELESS_SCOPE, Function
from tfa_optreg.step.deciders import Deciders
from tfa_optreg.step.options import Options
from tfa_optreg.step.torch_engine import TorchEngine
from tfa_optreg.step.torch_readout import Readout, tensor_of, whole

_readout: contextvars.ContextVar[Readout | None] = contextvars.ContextVar("readout", default=None)


def untraced(function: Function) -> Function:
    """A step branches on its counts, so `torch.compile` does better to break its graph once, around all of it."""
    return torch.compiler.disable(torch.no_grad()(function))


class TorchRuntime(Runtime):
    def engine(
        self, options: Options | None = None, compiles: bool = False, kernels: Any = None
    ) -> TorchEngine:
        is_stateless = private.find(keras, IN_STATELESS_SCOPE)()
        return TorchEngine(keras.ops.convert_to_tensor, is_stateless, _readout.get())

    def numpy(self, value: Any) -> np.ndarray:
        value = tensor_of(value)
        if isinstance(value, torch.Tensor):
            value = whole(value.detach()).cpu()
            value = value.float() if ops.dtype(value) == "bfloat16" else value
        return super().numpy(value)

    def is_sparse(self, gradient: Any) -> bool:
        return isinstance(gradient, torch.Tensor) and gradient.layout is not torch.strided

    def standard(self, gradient: Any) -> Any:
        return gradient.to_dense() if self.is_sparse(gradient) else gradient

    def wants_deciders(self) -> bool:
        return _readout.get() is None

    @contextlib.contextmanager
    def reading_ahead(self, deciders: Deciders) -> Iterator[None]:
        token = _readout.set(Readout(deciders, self.engine()))
        try:
            yield
        finally:
            _readout.reset(token)

    @contextlib.contextmanager
    def counting(self, count: Any) -> Iterator[None]:
        readout = _readout.get()
        before = readout.value(count) if readout else None
        yield
        if readout is not None and before is not None:
            readout.remember(count, before + 1)

    def on_copies(self, variables: Sequence[Any], action: Callable[[Pick], None]) -> Any:
        """Runs the action outside `torch.autocast`, which would take a rule's matrix products in 16 bits."""
        with contextlib.ExitStack() as scopes:
            for device_type in {tensor_of(variable).device.type for variable in variables}:
                if torch.amp.is_autocast_available(device_type):
                    scopes.enter_context(torch.autocast(device_type, enabled=False))
            return super().on_copies(variables, action)
