"""PyTorch's own kernels. Each function updates variables that are at the same step, with a rule that holds floats."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tfa_optreg.rules.pieces import ratio_or_one

Tensors = Sequence[torch.Tensor]


def _adam(
    rule: Any,
    step: int,
    weights: Tensors,
    gradients: Tensors,
    slots: Mapping[str, Tensors],
    **numbers: Any,
) -> None:
    count = torch.full((), float(step), device=weights[0].device)
    torch._fused_adamw_(
        weights,
        gradients,
        slots["m"],
        slots["v"],
        slots.get("vhat", []),
        [count] * len(weights),
        beta1=rule.beta_1,
        beta2=rule.beta_2,
        weight_decay=0.0,
        amsgrad="vhat" in slots,
        maximize=False,
        **numbers,
    )


def adam(
    rule: Any, step: int, weights: Tensors, gradients: Tensors, slots: Mapping[str, Tensors]
) -> None:
    # PyTorch adds epsilon after correcting for bias, and Keras before.
    epsilon = rule.epsilon / (1 - rule.beta_2**step) ** 0.5
    _adam(rule, step, weights, gradients, slots, lr=rule.learning_rate, eps=epsilon)


def lamb(
    rule: Any, step: int, weights: Tensors, gradients: Tensors, slots: Mapping[str, Tensors]
) -> None:
    """Adam's kernel at a rate of -1 adds its direction to the decay. One variable at a time, to stay in the cache."""
    for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
        capped = gradient.clamp(-1e14, 1e14).add_(
            gradient, alpha=0
        )  # An infinity becomes NaN, as in the rule.
        u, own = (
            weight * float(rule.weight_decay),
            {name: [tensors[index]] for name, tensors in slots.items()},
        )
        _adam(rule, step, [u], [capped], own, lr=-1.0, eps=rule.epsilon)
        trust = (
            ratio_or_one(torch.linalg.vector_norm(weight), torch.linalg.vector_norm(u))
            if rule.adapts
            else None
        )
        weight.sub_(u if trust is None else u.mul_(trust), alpha=rule.learning_rate)
