"""What the package knows about its own rules beyond their maths.

These facts are kept off `Rule`, whose members are public, and whose subclasses choose their names.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from tfa_optreg.ops import Array
from tfa_optreg.rules import fields

Class = TypeVar("Class", bound=type)
NamePairs = tuple[tuple[str, str], ...]

_IN_ADDONS = (
    "AdaBelief",
    "AdamW",
    "COCOB",
    "ConditionalGradient",
    "LAMB",
    "LazyAdam",
    "NovoGrad",
    "ProximalAdagrad",
    "RectifiedAdam",
    "SGDW",
    "Yogi",
)


@dataclasses.dataclass(frozen=True)
class Traits:
    """Facts about a rule's class.

    Attributes:
        has_keras_signature: It takes its arguments in the order of Keras's class of the same name.
        rate_is_step_size: If not, `lr_multipliers` scales the move rather than `learning_rate`.
        survives_overflow: An infinite square leads to no NaN, so its gradients need no cap.
        rate_schedule_arguments: Those by which it warms up or decays its own rate. 0 turns one off.
        branching_slots: The scalar slots that `update` branches on with `ops.cond`.
        shared_arguments: Those that concern all variables together, and so cannot be overridden.
        options_without_effect: Those that it refuses, because they would change nothing.
        attribute_aliases: Pairs of a further attribute and the argument that it stands for.
        former_argument_names: Pairs of an old name, which still works, and the present one.
        legacy_slot_names: Pairs of a slot's name in tf-keras's legacy class, and its name here.
        doubt: Given the rule and an argument's name, a warning if the value is likely a mistake.
        multiplies_in_bfloat16: Given a variable's rule, whether it has such matrix products.
        is_faster_stacked: Given a variable's rule, whether its update is many small operations,
            which should run once for all variables of one shape.
        has_matrix_work: Given a variable's rule, whether it has costly work on whole matrices,
            which it leaves out where `_is_turn` is False. Devices share such variables out.
        is_matrix_work_due: Given that rule and its branching slots, whether its coming update has
            that work. A rule with a period is not asked.
        slots_before_matrix_work: Those that do not depend on that work, and so need not be sent.
        period: Given a variable's rule, how many steps pass from one of its turns to the next.
            If that is above 1, each step sets the rule's `_is_turn` and `_batches`.
        decay_argument: Given a variable's rule, the name of the argument that decays it.
        own_decay_fraction: Given a variable's rule during a step, the fraction of the weight that
            its own decay takes, if that does nothing else. It spares transforms a second update.
        move_depends_on_weight: So the option `weight_decay`, which acts first, changes its move.
        can_be_projected: False if it computes the weight anew, so that LowRank cannot serve it.
        unprojectable_arguments: Those that LowRank would confine to its basis, so they must be 0.
        part_in_use: Given a variable's rule, the name of another algorithm that it follows.
        has_lazy_tables: Although the class refuses `lazy_update`, its rule for a table supports it.
        option_defaults: Pairs of an option and the default that it has for this rule.
        counts_skipped_steps: Whether its `optimizer_step` does, so as to keep up with `fit`.
    """

    has_keras_signature: bool = False
    rate_is_step_size: bool = True
    survives_overflow: bool = False
    rate_schedule_arguments: tuple[str, ...] = ()
    branching_slots: tuple[str, ...] = ()
    shared_arguments: tuple[str, ...] = ()
    options_without_effect: tuple[str, ...] = ()
    attribute_aliases: NamePairs = ()
    former_argument_names: NamePairs = ()
    legacy_slot_names: NamePairs = ()
    doubt: Callable[[Any, str], str | None] = lambda rule, name: None
    multiplies_in_bfloat16: Callable[[Any], bool] = lambda rule: False
    is_faster_stacked: Callable[[Any], bool] = lambda rule: False
    has_matrix_work: Callable[[Any], bool] = lambda rule: False
    is_matrix_work_due: Callable[[Any, dict[str, Array]], Array] = lambda rule, state: True
    slots_before_matrix_work: tuple[str, ...] = ()
    period: Callable[[Any], int] = lambda rule: 1
    decay_argument: Callable[[Any], str] = lambda rule: "weight_decay"
    own_decay_fraction: Callable[[Any], Array] | None = None
    move_depends_on_weight: bool = False
    can_be_projected: bool = True
    unprojectable_arguments: tuple[str, ...] = ()
    part_in_use: Callable[[Any], str | None] = lambda rule: None
    has_lazy_tables: bool = False
    option_defaults: tuple[tuple[str, Any], ...] = ()
    counts_skipped_steps: bool = False


_declared: dict[type, dict[str, Any]] = {}


def traits(**facts: Any) -> Callable[[Class], Class]:
    """A class decorator that declares fields of `Traits`. Subclasses inherit them."""

    def declare(cls: Class) -> Class:
        Traits(**facts)  # Refuses a mistyped name now, and not at the first step.
        _declared[cls] = facts
        return cls

    return declare


def traits_of(rule: object) -> Traits:
    """The traits of a rule, or of a rule's class."""
    return _inherited_traits(rule if isinstance(rule, type) else type(rule))


@fields.cached
def _inherited_traits(cls: type) -> Traits:
    facts: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        facts |= _declared.get(base, {})
    return Traits(**facts)


@fields.cached
def constants(cls: type) -> tuple[str, ...]:
    """The fixed numbers that a rule can take as arrays, so that other values need no new code.

    Only our own rules can. A user's may use such a number in an `if`.
    """
    return fields.fixed_numbers(cls) if is_built_in(cls) else ()


def is_built_in(cls: type) -> bool:
    """False for a user's rule, even if it is a subclass of one of ours."""
    return cls.__module__.startswith(f"{__package__}.")


def was_in_addons(cls: type) -> bool:
    """Such a rule refuses no program that ran with Addons' class."""
    return is_built_in(cls) and cls.__name__ in _IN_ADDONS
