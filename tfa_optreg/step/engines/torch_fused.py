"""The engine that calls PyTorch's fused kernels, and one function for each of those.

Such a function takes a rule that holds Python's floats, and variables that are at the same step.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import torch

from tfa_optreg import ops
from tfa_optreg.rules.pieces import ratio_or_one
from tfa_optreg.step.backends.torch import TorchBackend
from tfa_optreg.step.engines import torch_table
from tfa_optreg.step.engines.base import Engine, Job
from tfa_optreg.step.formula import LARGEST_GRADIENT, BoundRule
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.slots import OWN_COUNT
from tfa_optreg.step.tasks import Sums


class Tensors(NamedTuple):
    """Several variables' tensors, each list in the same order."""

    weights: Sequence[torch.Tensor]
    gradients: Sequence[torch.Tensor]
    slots: Mapping[str, Sequence[torch.Tensor]]


class TorchFusedEngine(Engine):
    """Takes the updates of the rules in `torch_table.py`."""

    def __init__(self, backend: TorchBackend) -> None:
        self._backend = backend

    def accepts(self, job: Job, operand: Operand) -> bool:
        if torch_table.kernel_for(job, operand) is None or self._backend.in_stateless_scope:
            return False
        # A kernel pairs elements by their place in memory, and an orthogonal initializer often
        # lays a weight out by columns.
        tensors: list[torch.Tensor] = [operand.variable, *operand.slots.values()]
        return all(tensor.is_contiguous() for tensor in tensors)

    def run(self, job: Job, operands: Sequence[Operand]) -> list[Sums]:
        alike = collections.defaultdict(list)
        for operand in operands:
            step = int(self._backend.scalar(operand.slots[OWN_COUNT])) + 1
            adapts = getattr(operand.formula.rule, "adapts", True)
            alike[step, operand.formula.decays, adapts].append(operand)
        for (step, *_), group in alike.items():
            _update(job, step, group)
        torch._foreach_add_([operand.slots[OWN_COUNT] for operand in operands], 1)
        return []


def _update(job: Job, step: int, operands: Sequence[Operand]) -> None:
    formula = operands[0].formula
    # The scale of `global_clipnorm` is left on the device, because reading it would wait.
    floats = {name: float(value) for name, value in job.numbers.items() if name != "gradient_scale"}
    rule = formula.bind(floats)
    kernel_name = torch_table.TABLE[type(rule)].name
    tensors = _tensors_of(job, operands)
    if formula.decays and kernel_name != "lamb":  # LAMB's decay is part of its direction.
        uses_option = formula.uses_decay_option
        fraction = formula.option_decay_fraction(rule, floats) if uses_option else rule.weight_decay
        if fraction:
            torch._foreach_mul_(tensors.weights, 1 - float(fraction))
    KERNELS[kernel_name](rule, step, tensors)
    for operand in operands:  # A kernel does not tell autograd that it has written to a weight.
        torch.autograd.graph.increment_version(cast(torch.Tensor, operand.variable))


def _tensors_of(job: Job, operands: Sequence[Operand]) -> Tensors:
    formula = operands[0].formula
    gradients = [operand.gradient for operand in operands]
    if formula.clips(job.numbers):
        gradients = [formula.prepared_gradient(gradient, job.arrays) for gradient in gradients]
    variables: list[torch.Tensor] = [operand.variable for operand in operands]
    names = [name for name in operands[0].slots if name != OWN_COUNT]
    return Tensors(
        weights=[variable.data for variable in variables],
        gradients=[gradient.contiguous() for gradient in gradients],
        slots={name: [operand.slots[name] for operand in operands] for name in names},
    )


def adam(rule: BoundRule, step: int, tensors: Tensors) -> None:
    # PyTorch adds epsilon after correcting for bias, and Keras before.
    epsilon = rule.epsilon / (1 - rule.beta_2**step) ** 0.5
    _call_adam(rule, step, tensors, rule.learning_rate, epsilon)


def lamb(rule: BoundRule, step: int, tensors: Tensors) -> None:
    """Adam's kernel, at a rate of -1, adds its direction to the decay, which gives LAMB's.

    It takes one variable at a time, so that each stays in the CPU's cache.
    """
    for index, weight in enumerate(tensors.weights):
        gradient = tensors.gradients[index]
        largest = LARGEST_GRADIENT[ops.dtype(gradient)]
        # 0 * inf is NaN, so an infinite gradient stays non-finite after the cap, as in the rule.
        capped = gradient.clamp(-largest, largest).add_(gradient, alpha=0)
        direction = weight * float(rule.weight_decay)
        slots = {name: [all_slots[index]] for name, all_slots in tensors.slots.items()}
        _call_adam(rule, step, Tensors([direction], [capped], slots), -1.0, rule.epsilon)
        if rule.adapts:
            norms = [torch.linalg.vector_norm(x) for x in (weight, direction)]
            direction.mul_(ratio_or_one(*norms))
        weight.sub_(direction, alpha=rule.learning_rate)


def _call_adam(rule: BoundRule, step: int, tensors: Tensors, rate: float, epsilon: float) -> None:
    # CUDA reads the count as a float32, whatever its type is.
    count = torch.full((), float(step), dtype=torch.float32, device=tensors.weights[0].device)
    torch._fused_adamw_(
        tensors.weights,
        tensors.gradients,
        tensors.slots["m"],
        tensors.slots["v"],
        tensors.slots.get("vhat", []),
        [count] * len(tensors.weights),
        lr=rate,
        beta1=rule.beta_1,
        beta2=rule.beta_2,
        eps=epsilon,
        weight_decay=0.0,
        amsgrad="vhat" in tensors.slots,
        maximize=False,
    )


# By their names in `torch_table.py`.
KERNELS: dict[str, Callable[[BoundRule, int, Tensors], None]] = {"adam": adam, "lamb": lamb}
