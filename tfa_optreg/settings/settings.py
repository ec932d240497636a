"""`Settings`: an optimizer's arguments as they were given."""

import dataclasses
from collections.abc import Callable, Mapping

from tfa_optreg import fields
from tfa_optreg.protocols import Config, Value, is_step_function
from tfa_optreg.rules.base import Rule, WrapperRule
from tfa_optreg.rules.groups import MultiOptimizer
from tfa_optreg.selectors import Selector
from tfa_optreg.settings import overrides, projections
from tfa_optreg.settings.overrides import MULTIPLIER, Override
from tfa_optreg.step.options import Options
from tfa_optreg.transforms import LowRank, Transform

RATE = "learning_rate"
EXCLUSIONS = "exclude_from_weight_decay"


@dataclasses.dataclass(frozen=True)
class Settings:
    """A rule and the options. A rule's own field takes the place of an option of the same name.

    Attributes:
        undecayed: Selections of the variables given to the method `exclude_from_weight_decay`.
        decay_follows_rate: False under Addons' decay extension.
        reference_rate: The optimizer's rate at which overridden rates are as they were given. At
            any other they are in proportion. 0 if they do not follow the optimizer's rate.
    """

    rule: Rule
    options: Options
    undecayed: tuple[Selector, ...] = ()
    decay_follows_rate: bool = True
    reference_rate: float = 0.0

    @classmethod
    def of(cls, rule_class: type[Rule], arguments: Mapping[str, Value]) -> "Settings":
        """Takes what it knows of these arguments, and raises if any of that is not valid."""
        own_names = fields.annotations(rule_class)
        rule = rule_class(**{name: arguments[name] for name in own_names})
        option_names = [name for name in fields.annotations(Options) if name not in own_names]
        options = {name: arguments[name] for name in option_names if name in arguments}
        if EXCLUSIONS in own_names:
            # A rule declares this only for its place in the signature. The option does the work.
            options[EXCLUSIONS] = fields.values(rule)[EXCLUSIONS]
        settings = cls(rule, _checked_options(options, rule))
        settings._check_rule_against_options()
        return settings

    def _check_rule_against_options(self) -> None:
        rule_name = type(self.rule).__name__
        if self.options.lazy_update:
            overrides.check_supports_lazy(self.rule)
        if any(isinstance(transform, LowRank) for transform in self.options.transforms):
            projections.check_rule(self.rule)
        if self.options.decay and RATE not in fields.annotations(type(self.rule)):
            raise ValueError(
                f"{rule_name} has no learning rate to decay. Received: decay={self.options.decay}"
            )
        for slot in self.rule.shared_slots():
            if slot.shape or slot.axes or slot.initial == "weight":
                raise ValueError(f"A shared slot is one number, but {rule_name} has {slot}.")

    def values(self) -> Config:
        return fields.values(self.options) | fields.values(self.rule)

    def replaced(self, **changes: Value) -> "Settings":
        """The same with other values for some arguments, which are checked."""
        fresh = self.of(type(self.rule), self.values() | changes)
        return dataclasses.replace(self, rule=fresh.rule, options=fresh.options)

    def varying(self) -> list[str]:
        """The arguments that may change from step to step."""
        rule_class = type(self.rule)
        own = [name for name in fields.varying(rule_class) if getattr(self.rule, name) is not None]
        if isinstance(self.rule, WrapperRule | MultiOptimizer):
            return own  # Their inner optimizers have the options.
        own_names = fields.annotations(rule_class)
        return own + [name for name in fields.varying(Options) if name not in own_names]

    def has_schedule(self) -> bool:
        """Whether the rate follows a schedule, or the rule's own over `total_steps`."""
        rate = getattr(self.rule, RATE, None)
        return is_step_function(rate) or bool(getattr(self.rule, "total_steps", 0))

    # Selectors

    def selectors(self) -> dict[str, list[Selector]]:
        """Every selector, by the name of its argument."""
        values = self.values()
        found = {name: list(map(_selector_in, values[name])) for name in self._selecting()}
        only = [selector for each in self.options.transforms for selector in each.only or ()]
        return found | {"var_list": list(self.undecayed), "transforms": only}

    def with_selectors(self, change: Callable[[Selector], Selector]) -> "Settings":
        """The same, with `change` applied to every selector."""

        def changed(part: Selector | tuple[Selector, Value]) -> Selector | tuple[Selector, Value]:
            return (change(part[0]), part[1]) if isinstance(part, tuple) else change(part)

        def with_changed_only(transform: Transform) -> Transform:
            only = transform.only and tuple(map(change, transform.only))
            return fields.unchecked_copy(transform, only=only)

        values = self.values()
        changes: Config = {name: tuple(map(changed, values[name])) for name in self._selecting()}
        if self.options.transforms:  # Otherwise the name may be that of a rule's own argument.
            changes["transforms"] = tuple(map(with_changed_only, self.options.transforms))
        undecayed = tuple(map(change, self.undecayed))
        return dataclasses.replace(self.replaced(**changes), undecayed=undecayed)

    def _selecting(self) -> list[str]:
        return list(dict.fromkeys(fields.selecting(Options) + fields.selecting(type(self.rule))))

    # Overrides

    def overrides_by_argument(self) -> dict[str, list[Override]]:
        """`overrides`, and after them those for which other arguments are shorthand."""
        factors = self.options.lr_multipliers
        undecayed = self.options.exclude_from_weight_decay + self.undecayed
        return {
            "overrides": list(self.options.overrides),
            "lr_multipliers": [Override(each, {MULTIPLIER: factor}) for each, factor in factors],
            EXCLUSIONS: [Override(each, {"weight_decay": 0.0}) for each in undecayed],
        }

    def all_overrides(self) -> list[Override]:
        return [each for listed in self.overrides_by_argument().values() for each in listed]

    def overrides_rate(self, by_number: bool = False) -> bool:
        rates = [arguments[RATE] for _, arguments in self.options.overrides if RATE in arguments]
        return any(isinstance(rate, float) or not by_number for rate in rates)

    def every_value(self) -> list[Value]:
        """Those of all arguments, and those inside the overrides."""
        overridden = [value for each in self.all_overrides() for value in each.arguments.values()]
        return [*self.values().values(), *overridden]


def _checked_options(arguments: Config, rule: Rule) -> Options:
    options = Options(**arguments)
    checked = tuple(overrides.checked(rule, *pair) for pair in options.overrides)
    return fields.unchecked_copy(options, overrides=checked)


def _selector_in(part: Selector | tuple[Selector, Value]) -> Selector:
    """An argument that chooses variables lists either selectors, or pairs that begin with one."""
    return part[0] if isinstance(part, tuple) else part
