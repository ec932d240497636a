"""A variable's formula: its rule, and all else that shapes the code of its update."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, TypeAlias

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import Rule, Slot, at_step
from tfa_optreg.rules.traits import constants, traits_of
from tfa_optreg.step.packing import Packing
from tfa_optreg.transforms.applied import Applied, projecting, slots_of
from tfa_optreg.transforms.base import Transform, has_hook

# The scalars of one step, by name. A formula holds none of them, so that its compiled code serves
# every step, and every optimizer with an equal formula.
#
#   each argument's name   its present value, for those that may vary and for a rule's constants
#   "shared/" and a name   a shared slot's value
#   "clipvalue", "clipnorm", "seed"   those options
#   "step"            the number of the optimizer's step, from 1, since its schedule last began
#   "done"            how many steps the variable has counted so far. During an update that is one
#                     less than its step, and for a wrapper's rule it includes the inner step.
#                     `perform` puts the variable's own count here, if it has one.
#   "gradient_scale"  what `global_clipnorm` multiplies by, from `step.py`
#   "lr_multiplier"   the variable's multiplier, from `Step.job`
#   "random_key"      from `perform`. None for a variable that has no random stream.
#   "_is_turn"        from `perform`, for a rule with a period or a formula that settles it
#   "_batches"        from there too: how many this step is for, which is 0 between turns
#
# `Step.numbers` gives all but the last five. A task that needs no counts gets 0 for them.
Numbers: TypeAlias = dict[str, Array]

# A rule of any class, which holds one step's numbers as its arguments.
BoundRule: TypeAlias = Any

# Squares of larger gradients, summed, would overflow, and infinite state ends in NaN.
LARGEST_GRADIENT = {"float32": 1e14, "float64": 1e140}

# The arguments of a rule that `exclude_from_weight_decay` sets to 0.
DECAY_ARGUMENTS = ("weight_decay", "adam_weight_decay")


MULTIPLIER_KEY = "lr_multiplier"

_GIVEN_LATER = "given with each step"


def constant_numbers(rule: Rule) -> Numbers:
    """The rule's constants, as numbers. A zero stays in the rule, which may then spare work."""
    values = {name: getattr(rule, name) for name in constants(type(rule))}
    return {name: float(value) for name, value in values.items() if value}


def seed_number(seed: int) -> int:
    """A seed travels as a float32, which holds 24 bits."""
    return int(seed % (2**24 - 3))


def with_decay_times(rule: BoundRule, factor: Array) -> BoundRule:
    """The rule with its own decay scaled, by a number or for each element of the weight."""
    names = [name for name in DECAY_ARGUMENTS if name in fields.annotations(type(rule))]
    decays = {name: getattr(rule, name) for name in names}
    scaled = {name: decay * factor for name, decay in decays.items() if decay is not None}
    return fields.unchecked_copy(rule, **scaled)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """Equal formulas share their compiled code.

    Attributes:
        rule: What `Rule.for_variable` gave. Under LowRank, it was shown the projected shape.
        decays: False for a variable that is excluded from weight decay.
        decay_follows_rate: Whether the option `weight_decay` is multiplied by the rate.
        has_multiplier: Whether the numbers hold a "lr_multiplier" for it.
        clips_value: Whether they hold a "clipvalue".
        clips_norm: Whether they hold a "clipnorm".
        packings: How its slots are stored in fewer bits, if they are.
        rounds_at_random: Whether its weight has 16 bits, and is rounded at random.
        transforms: Those that act on it.
        is_turn: Whether to do the rule's costly work. None leaves that to the wait and the rule.
    """

    rule: Rule
    decays: bool = True
    decay_follows_rate: bool = True
    has_multiplier: bool = False
    clips_value: bool = False
    clips_norm: bool = False
    packings: tuple[Packing, ...] = ()
    rounds_at_random: bool = False
    transforms: tuple[Applied, ...] = ()
    is_turn: bool | None = None

    def bind(self, numbers: Numbers) -> BoundRule:
        """The rule, holding this step's numbers."""
        cls = type(self.rule)
        wanted = fields.varying(cls) + constants(cls) + ("_is_turn", "_batches")
        arguments = {name: numbers[name] for name in wanted if name in numbers}
        for name in fields.seeds(cls):
            arguments[name] = numbers.get("random_key")
        if self.has_multiplier and self.multiplier_scales_rate:
            arguments["learning_rate"] = arguments["learning_rate"] * numbers[MULTIPLIER_KEY]
        if not self.decays:
            for name in DECAY_ARGUMENTS:
                if name in arguments:
                    arguments[name] = ops.zeros_like(arguments[name])
        return at_step(self._rule_without_numbers, numbers["step"], arguments)

    @property
    def multiplier_scales_rate(self) -> bool:
        """If not, a multiplier scales the whole move."""
        has_rate = "learning_rate" in fields.annotations(type(self.rule))
        return has_rate and traits_of(self.rule).rate_is_step_size

    @property
    def uses_decay_option(self) -> bool:
        """Whether the option `weight_decay` acts, as it does for a rule without its own."""
        return self.decays and "weight_decay" not in fields.annotations(type(self.rule))

    def option_decay_fraction(self, rule: BoundRule, numbers: Numbers) -> Array:
        """The fraction of the weight that the option `weight_decay` takes away."""
        rate = getattr(rule, "learning_rate", 1.0) if self.decay_follows_rate else 1.0
        return rate * numbers["weight_decay"]

    def has_option_decay(self, numbers: Numbers) -> bool:
        """Whether the option `weight_decay` acts in this step."""
        return self.uses_decay_option and "weight_decay" in numbers

    def clips(self, numbers: Numbers) -> bool:
        """Whether any of the three options for clipping acts."""
        return self.clips_value or self.clips_norm or "gradient_scale" in numbers

    def prepared_gradient(self, gradient: Array, numbers: Numbers) -> Array:
        """The gradient as the rule gets it: clipped, and capped where its square may overflow."""
        if self.clips_value:
            gradient = ops.clip(gradient, -numbers["clipvalue"], numbers["clipvalue"])
        if "gradient_scale" in numbers:
            gradient = gradient * numbers["gradient_scale"]
        elif self._may_overflow:
            gradient = _capped(gradient)
        if self.clips_norm:
            limit = numbers["clipnorm"]
            gradient = gradient * (limit / ops.maximum(ops.norm(gradient), limit))
        return gradient

    @property
    def _may_overflow(self) -> bool:
        has_other_squares = self.clips_norm or self.packings or self.transforms
        return bool(has_other_squares) or not traits_of(self.rule).survives_overflow

    @functools.cached_property
    def period(self) -> int:
        """The number of steps from one of the variable's turns to the next."""
        return traits_of(self.rule).period(self.rule)

    @property
    def takes_turns(self) -> bool:
        """Whether the variable rests in some steps, and so has a wait."""
        return self.period > 1

    @functools.cached_property
    def by_turn(self) -> dict[bool, "Formula"]:
        """The formula for each value of `is_turn`."""
        return {value: dataclasses.replace(self, is_turn=value) for value in (False, True)}

    # The rule and the transforms together

    def has_hook(self, hook: str) -> bool:
        return any(has_hook(applied.transform, hook) for applied in self.transforms)

    @property
    def needs_move_apart(self) -> bool:
        """Whether a transform must have the rule's move without its decay."""
        is_projected = projecting(self.transforms) is not None
        return is_projected or self.has_hook("on_move") or self.has_hook("on_decay")

    def transform_slots(self) -> list[Slot]:
        return slots_of(self.transforms)

    @functools.cached_property
    def branching_slots(self) -> list[str]:
        of_transforms = [name for applied in self.transforms for name in applied.branching_slots()]
        return [*traits_of(self.rule).branching_slots, *of_transforms]

    def maths(self) -> list[Rule | Transform]:
        return [self.rule, *(applied.transform for applied in self.transforms)]

    # As a key for compiled code

    @functools.cached_property
    def for_cache(self) -> "Formula":
        """An equal formula that keeps no schedule or layer alive."""
        return dataclasses.replace(self, rule=self._rule_without_numbers)

    @functools.cached_property
    def _rule_without_numbers(self) -> Rule:
        cls = type(self.rule)
        unneeded = dict.fromkeys(fields.varying(cls) + fields.selecting(cls) + fields.seeds(cls))
        nonzero = [name for name in constants(cls) if getattr(self.rule, name)]
        return fields.unchecked_copy(self.rule, **unneeded | dict.fromkeys(nonzero, _GIVEN_LATER))

    @functools.cached_property
    def _identity(self) -> Hashable:
        # By `vars`, because a dataclass would not compare what `Rule.knowing` has added.
        rule = (type(self.rule), *vars(self._rule_without_numbers).items())
        others = [field.name for field in dataclasses.fields(self) if field.name != "rule"]
        return rule, *(getattr(self, name) for name in others)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def _capped(gradient: Array) -> Array:
    largest = LARGEST_GRADIENT[ops.dtype(gradient)]
    # inf - inf is NaN, so an infinite gradient stays non-finite after clipping.
    return ops.clip(gradient, -largest, largest) + (gradient - gradient)
