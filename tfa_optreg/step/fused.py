"""Which rules have a kernel of a framework's own. Each is tested against the rule, which stays the definition."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from tfa_optreg import rules
from tfa_optreg.rules.arguments import cached
from tfa_optreg.rules.base import Rule
from tfa_optreg.rules.pieces import is_zero
from tfa_optreg.step.tasks import Item, Recipe


class Fused(NamedTuple):
    """The names of a rule's functions in `tensorflow_fused` and `torch_fused`.

    Attributes:
        arguments: Those of the rule's arguments that the kernels know. Any other must have its default.
        applies: Whether the kernels compute the rule with these values of them.
        takes_rows: Whether TensorFlow's also takes a lazy step.
    """

    arguments: str
    tensorflow: str | None
    torch: str | None = None
    takes_rows: bool = False
    applies: Callable[[Any], bool] = lambda _: True


_ADAM = Fused("beta_1 beta_2 epsilon amsgrad", "adam", "adam")
_SGD = Fused("momentum nesterov", "sgd", takes_rows=True)

# Keyed by the exact class, because a subclass may have other maths.
TABLE: dict[type, Fused] = {
    rules.Adam: _ADAM,
    rules.AdamW: _ADAM,
    rules.LazyAdam: _ADAM,
    rules.SGD: _SGD,
    rules.SGDW: _SGD,
    rules.Adadelta: Fused("rho epsilon", "adadelta"),
    rules.Adamax: Fused("beta_1 beta_2 epsilon", "adamax"),
    rules.LAMB: Fused("beta_1 beta_2 epsilon exclude_from_layer_adaptation", None, "lamb"),
    rules.Adagrad: Fused(
        "initial_accumulator_value epsilon",
        "adagrad",
        takes_rows=True,
        # The kernel has no epsilon under its root, which matters unless the accumulator starts far above it.
        applies=lambda rule: rule.epsilon <= 2e-6 * rule.initial_accumulator_value,
    ),
    rules.ProximalAdagrad: Fused(
        "initial_accumulator_value l1_regularization_strength l2_regularization_strength",
        "proximal_adagrad",
        takes_rows=True,
        applies=lambda rule: rule.initial_accumulator_value > 0,
    ),
    rules.RMSprop: Fused(
        "rho momentum epsilon", "rmsprop", applies=lambda rule: not is_zero(rule.momentum)
    ),
    rules.NovoGrad: Fused(
        "beta_1 beta_2 epsilon grad_averaging amsgrad", "novograd", takes_rows=True
    ),
}

# The engines see to these around any kernel.
_COMMON_ARGUMENTS = ("learning_rate", "weight_decay", "exclude_from_weight_decay")
_KNOWN_IN_A_RECIPE = (
    "rule",
    "decays",
    "decay_follows_rate",
    "is_scaled",
    "clips_value",
    "clips_norm",
)


def entry(item: Item, gradient_dtype: str) -> Fused | None:
    """The kernels for an item's update, if they know all that it asks for. So a new option falls back by itself."""
    recipe, rule = item.recipe, item.recipe.rule
    found = TABLE.get(type(rule))
    if found is None or gradient_dtype != item.dtype:
        return None
    if not _has_defaults(recipe, _KNOWN_IN_A_RECIPE):
        return None
    if not _has_defaults(rule, (*_COMMON_ARGUMENTS, *found.arguments.split())):
        return None
    return found if found.applies(rule) else None


def _has_defaults(holder: Recipe | Rule, apart_from: tuple[str, ...]) -> bool:
    return all(
        getattr(holder, name) == default
        for name, default in _defaults(type(holder), apart_from).items()
    )


@cached
def _defaults(cls: Any, apart_from: tuple[str, ...]) -> dict[str, Any]:
    return {
        field.name: field.default
        for field in dataclasses.fields(cls)
        if field.name not in apart_from
    }
