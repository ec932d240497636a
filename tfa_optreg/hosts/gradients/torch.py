"""On PyTorch nothing is compiled, because `torch.compile` cannot differentiate twice."""

from collections.abc import Sequence

import keras
import torch

from tfa_optreg.hosts.gradients.base import (
    Differentiator,
    LossAndGradients,
    LossFunction,
    as_scalar,
    check_float64,
    not_from_variables,
)
from tfa_optreg.hosts.runtimes.torch import TorchRuntime
from tfa_optreg.ops import Array
from tfa_optreg.step.backends.torch_readout import tensor_of


class TorchDifferentiator(Differentiator):
    runtime = TorchRuntime()

    def check(self) -> None:
        check_float64(keras, self.variables)

    def with_gradients(self, loss: LossFunction, must_depend: bool = False) -> LossAndGradients:
        sources = [tensor_of(variable) for variable in self.variables]

        @torch.enable_grad()
        def evaluate(*arguments: Array) -> tuple[Array, list[Array]]:
            value = as_scalar(tensor_of(loss(*arguments)))
            gradients: Sequence[Array] = [None] * len(sources)
            if value.requires_grad:
                gradients = torch.autograd.grad(value, sources, allow_unused=True)
            if must_depend and all(gradient is None for gradient in gradients):
                raise not_from_variables()
            return value, list(map(_dense, gradients, sources))

        return evaluate


def _dense(gradient: torch.Tensor | None, source: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(source) if gradient is None else gradient.to_dense()


DIFFERENTIATOR = TorchDifferentiator
