"""The engine that calls PyTorch's fused kernels.

The rule stays the definition. Each kernel is tested against it, on real layers and every option.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from tfa_optreg import ops, rules
from tfa_optreg.protocols import Value
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import Rule
from tfa_optreg.rules.pieces import ratio_or_one
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import LARGEST_GRADIENT, BoundRule, Formula
from tfa_optreg.step.options import OWN_COUNT
from tfa_optreg.step.param import Param
from tfa_optreg.step.step import Engine, Job
from tfa_optreg.step.tasks import Sums

# Which rules have a fused kernel


class FusedKernel(NamedTuple):
    """The kernel for one rule.

    Attributes:
        name: Its name among the `KERNELS`.
        arguments: Those of the rule's arguments that it knows. Any other must have its default.
    """

    name: str
    arguments: tuple[str, ...]


_BETAS = ("beta_1", "beta_2", "epsilon")
_ADAM = FusedKernel("adam", (*_BETAS, "amsgrad"))

# Keyed by the exact class, because a subclass may have other maths.
TABLE: dict[type, FusedKernel] = {
    rules.Adam: _ADAM,
    rules.AdamW: _ADAM,
    rules.LazyAdam: _ADAM,
    rules.LAMB: FusedKernel("lamb", (*_BETAS, "exclude_from_layer_adaptation")),
}

# The fused engine sees to these around any kernel.
_KNOWN_ARGUMENTS = ("learning_rate", "weight_decay", "exclude_from_weight_decay")
_KNOWN_IN_A_FORMULA = (
    "rule",
    "decays",
    "decay_follows_rate",
    "has_multiplier",
    "clips_value",
    "clips_norm",
)


def kernel_for(job: Job, param: Param) -> FusedKernel | None:
    """The kernel for an update, if it knows all that it asks for.

    Whatever it does not know must have its default, so a new option falls back by itself.
    """
    rule = param.formula.rule
    kernel = TABLE.get(type(rule))
    if kernel is None or job.task is not tasks.update:
        return None
    is_in_one_type = ops.dtype(param.variable) == ops.dtype(param.gradient) == param.dtype
    if not is_in_one_type or not _has_defaults(param.formula, apart_from=_KNOWN_IN_A_FORMULA):
        return None
    if not _has_defaults(rule, apart_from=_KNOWN_ARGUMENTS + kernel.arguments):
        return None
    return kernel


def _has_defaults(holder: Formula | Rule, apart_from: tuple[str, ...]) -> bool:
    read, defaults = _reader_and_defaults(type(holder), apart_from)
    return bool(read(holder) == defaults)


@fields.cached
def _reader_and_defaults(cls: Any, apart_from: tuple[str, ...]) -> tuple[Callable[..., Any], Value]:
    """One call reads all the other fields, because a step asks this for each variable."""
    others = [field for field in dataclasses.fields(cls) if field.name not in apart_from]
    read = operator.attrgetter(*(field.name for field in others))
    return read, read(cls)  # A dataclass has its defaults as attributes.


# Fused kernels. The function for each takes a rule that holds Python's floats, and variables that
# are at the same step.


class Tensors(NamedTuple):
    """Several variables' tensors, each list in the same order."""

    weights: Sequence[torch.Tensor]
    gradients: Sequence[torch.Tensor]
    slots: Mapping[str, Sequence[torch.Tensor]]


class TorchFusedEngine(Engine):
    """Takes the updates of the rules in `TABLE`."""

    def accepts(self, job: Job, param: Param) -> bool:
        if kernel_for(job, param) is None:
            return False
        # A kernel pairs elements by their place in memory, and an orthogonal initializer often
        # lays a weight out by columns.
        tensors: list[torch.Tensor] = [param.variable, *param.slots.values()]
        return all(map(torch.Tensor.is_contiguous, tensors))

    def run(self, job: Job, params: Sequence[Param]) -> list[Sums]:
        alike = collections.defaultdict(list)
        for param in params:
            step = int(job.backend.scalar(param.slots[OWN_COUNT])) + 1
            adapts = getattr(param.formula.rule, "adapts", True)
            alike[step, param.formula.decays, adapts].append(param)
        for (step, *_), group in alike.items():
            _update(job, step, group)
        counts: list[torch.Tensor] = [param.slots[OWN_COUNT] for param in params]
        # A Python number would be made a tensor anew for each count.
        torch._foreach_add_(counts, [torch.ones_like(counts[0])] * len(counts))
        return []


def _update(job: Job, step: int, params: Sequence[Param]) -> None:
    formula = params[0].formula
    # The scale of `global_clipnorm` is left on the device, because reading it would wait.
    floats = {name: float(value) for name, value in job.numbers.items() if name != "gradient_scale"}
    rule = formula.bind(floats)
    kernel_name = TABLE[type(rule)].name
    tensors = _tensors_of(job, params)
    if formula.decays and kernel_name != "lamb":  # LAMB's decay is part of its direction.
        uses_option = formula.uses_decay_option
        fraction = formula.option_decay_fraction(rule, floats) if uses_option else rule.weight_decay
        if fraction:
            torch._foreach_mul_(tensors.weights, 1 - float(fraction))
    KERNELS[kernel_name](rule, step, tensors)
    for param in params:  # A kernel does not tell autograd that it has written to a weight.
        torch.autograd.graph.increment_version(cast(torch.Tensor, param.variable))


def _tensors_of(job: Job, params: Sequence[Param]) -> Tensors:
    formula = params[0].formula
    gradients = [param.gradient for param in params]
    if formula.clips(job.numbers):
        gradients = [formula.prepared_gradient(gradient, job.arrays) for gradient in gradients]
    variables: list[torch.Tensor] = [param.variable for param in params]
    names = [name for name in params[0].slots if name != OWN_COUNT]
    return Tensors(
        weights=[variable.data for variable in variables],
        gradients=[gradient.contiguous() for gradient in gradients],
        slots={name: [param.slots[name] for param in params] for name in names},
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


KERNELS: dict[str, Callable[[BoundRule, int, Tensors], None]] = {"adam": adam, "lamb": lamb}
