"""Which rules have a kernel of a framework's own. Each is tested against the rule, which stays the definition."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tfa_optreg import rules
from tfa_optreg.rules.pieces import is_zero
from tfa_optreg.step.tasks import Item


class Fused(NamedTuple):
    """The names of a rule's functions in `tensorflow_fused` and `torch_fused`.

    Attributes:
        applies: Whether the kernels compute the rule with these arguments.
        takes_rows: Whether TensorFlow's also takes a lazy step.
    """

    tensorflow: str | None
    torch: str | None = None
    takes_rows: bool = False
    applies: Callable[[Any], bool] = lambda _: True


_ADAM = Fused("adam", "adam", applies=lambda rule: not rule.cautious)
_SGD = Fused("sgd", takes_rows=True)

# Keyed by the exact class, because a subclass may have other maths.
TABLE: dict[type, Fused] = {
    rules.Adam: _ADAM,
    rules.AdamW: _ADAM,
    rules.LazyAdam: _ADAM,
    rules.SGD: _SGD,
    rules.SGDW: _SGD,
    rules.Adadelta: Fused("adadelta"),
    rules.Adamax: Fused("adamax"),
    rules.LAMB: Fused(None, "lamb", applies=lambda rule: not rule.cautious),
    # The kernel has no epsilon under its root, which matters unless the accumulator starts far above it.
    rules.Adagrad: Fused(
        "adagrad", takes_rows=True, applies=lambda rule: rule.epsilon <= 2e-6 * rule.initial_accumulator_value
    ),
    rules.ProximalAdagrad: Fused(
        "proximal_adagrad", takes_rows=True, applies=lambda rule: rule.initial_accumulator_value > 0
    ),
    rules.RMSprop: Fused("rmsprop", applies=lambda rule: not (rule.centered or is_zero(rule.momentum))),
    rules.NovoGrad: Fused("novograd", takes_rows=True, applies=lambda rule: rule.variant == "addons"),
}


def entry(item: Item, gradient_dtype: str) -> Fused | None:
    recipe = item.recipe
    found = TABLE.get(type(recipe.rule))
    is_plain = not recipe.stored and not recipe.rounds and gradient_dtype == item.dtype
    return found if found is not None and is_plain and found.applies(recipe.rule) else None
