"""`Settings`: an optimizer's arguments as they were given."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from tfa_optreg.checks import Annotation, Rate, clean
from tfa_optreg.parts import anatomy
from tfa_optreg.parts.selectors import (
    ROLE_SELECTORS,
    Selector,
    VariablePath,
    first_match,
    in_words,
    matches,
)
from tfa_optreg.protocols import Config, Value, is_number, is_step_function
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import Rule, WrapperRule, defines
from tfa_optreg.rules.groups import MultiOptimizer
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step.options import FOR_ONE_VARIABLE, Options
from tfa_optreg.text import fold, suggestion
from tfa_optreg.transforms import Transform
from tfa_optreg.transforms.applied import Applied, projecting
from tfa_optreg.transforms.low_rank import LowRank, projected_shape

RATE = "learning_rate"
EXCLUSIONS = "exclude_from_weight_decay"


@dataclasses.dataclass(frozen=True)
class Settings:
    """A rule and the options. A rule's own field takes the place of an option of the same name.

    Attributes:
        undecayed: Selections of the variables given to the method `exclude_from_weight_decay`.
            They are apart from the argument of that name, which also stops LAMB's adaptation.
        decay_follows_rate: False under Addons' decay extension.
        reference_rate: The optimizer's rate at which overridden rates are as they were given. At
            any other they are in proportion. 0 if they do not follow the optimizer's rate.
        chosen: Auto's choices for each variable, which yield to all other overrides. They are
            state, so no config holds them.
    """

    rule: Rule
    options: Options
    undecayed: tuple[Selector, ...] = ()
    decay_follows_rate: bool = True
    reference_rate: float = 0.0
    chosen: tuple[Override, ...] = ()

    @classmethod
    def of(cls, rule_class: type[Rule], arguments: Mapping[str, Value]) -> Settings:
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
            _check_supports_lazy(self.rule)
        if any(isinstance(transform, LowRank) for transform in self.options.transforms):
            _check_can_be_projected(self.rule)
        if self.options.decay and RATE not in fields.annotations(type(self.rule)):
            raise ValueError(
                f"{rule_name} has no learning rate to decay. Received: decay={self.options.decay}"
            )
        for slot in self.rule.shared_slots():
            if slot.shape or slot.axes or slot.initial == "weight":
                raise ValueError(f"A shared slot is one number, but {rule_name} has {slot}.")

    def values(self) -> Config:
        return fields.values(self.options) | fields.values(self.rule)

    def replaced(self, **changes: Value) -> Settings:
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

    def with_selectors(self, change: Callable[[Selector], Selector]) -> Settings:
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
        names = dict.fromkeys(fields.selecting(Options) + fields.selecting(type(self.rule)))
        values = self.values()
        return [name for name in names if isinstance(values[name], tuple)]  # One may be a flag.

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
        given = [each for listed in self.overrides_by_argument().values() for each in listed]
        return [*given, *self.chosen]

    def overrides_rate(self, by_number: bool = False) -> bool:
        rates = [arguments[RATE] for _, arguments in self.options.overrides if RATE in arguments]
        return any(isinstance(rate, float) or not by_number for rate in rates)

    def every_value(self) -> list[Value]:
        """Those of all arguments, and those inside the overrides."""
        overridden = [value for each in self.all_overrides() for value in each.arguments.values()]
        return [*self.values().values(), *overridden]


def _checked_options(arguments: Config, rule: Rule) -> Options:
    options = Options(**arguments)
    checked = tuple(_checked_override(rule, *pair) for pair in options.overrides)
    return fields.unchecked_copy(options, overrides=checked)


def _selector_in(part: Selector | tuple[Selector, Value]) -> Selector:
    """An argument that chooses variables lists either selectors, or pairs that begin with one."""
    return part[0] if isinstance(part, tuple) else part


# Overrides: other values of the arguments, for the variables of a selector


# Only an override has this argument. `lr_multipliers` is shorthand for it.
MULTIPLIER = "lr_multiplier"


class Override(NamedTuple):
    selector: Selector
    arguments: Config


def overridden_at(path: VariablePath, overrides: Iterable[Override]) -> Config:
    """One variable's overridden arguments. For each, the first override that has it counts."""
    found: Config = {}
    for selector, arguments in overrides:
        if matches([selector], path):
            found = arguments | found
    return found


def rule_with(rule: Rule, overridden: Mapping[str, Value]) -> Rule:
    """The rule with those of these arguments that are its fields. Raises if they do not fit."""
    names = fields.annotations(type(rule))
    changes = {name: overridden[name] for name in names if name in overridden}
    return dataclasses.replace(rule, **changes) if changes else rule


def options_with(options: Options, overridden: Mapping[str, Value], rule: Rule) -> Options:
    """Not checked together, because a variable's own `clipnorm` may follow `global_clipnorm`."""
    names = [name for name in FOR_ONE_VARIABLE if name not in fields.annotations(type(rule))]
    changes = {name: overridden[name] for name in names if name in overridden}
    return fields.unchecked_copy(options, **changes) if changes else options


# Checking what users give


def overridable(rule_class: type[Rule]) -> dict[str, Annotation]:
    """The arguments that may differ between variables, with their annotations."""
    not_overridable = fields.selecting(rule_class) + traits_of(rule_class).shared_arguments
    own = fields.annotations(rule_class)
    found = {name: own[name] for name in own if name not in not_overridable}
    if issubclass(rule_class, WrapperRule):
        return found  # Its inner optimizer has the options.
    options = {name: fields.annotations(Options)[name] for name in FOR_ONE_VARIABLE}
    return options | found | {MULTIPLIER: Rate}


def _checked_override(rule: Rule, selector: Selector, given: Mapping[str, Value]) -> Override:
    """The override in its clean form. Raises if the rule cannot take it."""
    try:
        arguments = dict(_checked_argument(rule, name, value) for name, value in given.items())
        if len(arguments) < len(given):
            raise TypeError(f"An argument is given under two names. Received: {list(given)}")
        _check_together(rule, selector, arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In overrides, for {in_words(selector)}: {error}") from None
    return Override(selector, arguments)


def _checked_argument(rule: Rule, given_name: str, value: Value) -> tuple[str, Value]:
    annotations = overridable(type(rule))
    name = str(given_name).strip()
    present_names = dict(traits_of(rule).former_argument_names, lr="learning_rate")
    by_folded = {fold(known): known for known in annotations}
    if name not in annotations:
        name = present_names.get(name) or by_folded.get(fold(name), name)
    if name not in annotations:
        raise TypeError(f"{_why_not(rule, name)} These can be: {', '.join(annotations)}.")
    return name, clean(name, value, annotations[name])


def _why_not(rule: Rule, name: str) -> str:
    hint = suggestion(name, overridable(type(rule)))
    if name == "transforms":
        return "transforms cannot be overridden. Choose a transform's variables with its `only`."
    if name in fields.selecting(type(rule)) + fields.selecting(Options):
        return f"{name} chooses variables itself, so it cannot be overridden.{hint}"
    if name in fields.annotations(type(rule)) or name in fields.annotations(Options):
        return f"{name} concerns all variables together, so it cannot be overridden."
    return f"{type(rule).__name__} has no argument {name!r} to be overridden.{hint}"


def _check_together(rule: Rule, selector: Selector, arguments: Config) -> None:
    own_rule = rule_with(rule, arguments)
    if own_rule.shared_slots() != rule.shared_slots():
        raise ValueError(f"{list(arguments)} would change the slots that all variables share.")
    if arguments.get("lazy_update") and not _may_choose_lazy_tables(rule, selector):
        _check_supports_lazy(own_rule)


def _may_choose_lazy_tables(rule: Rule, selector: Selector) -> bool:
    """If so, only the variables can tell, and `param_for` checks each."""
    is_another_role = selector in ROLE_SELECTORS and selector != "@embeddings"
    return traits_of(rule).has_lazy_tables and not is_another_role


def _check_supports_lazy(rule: Rule) -> None:
    if not rule.supports_lazy:
        rule_name = type(rule).__name__
        raise ValueError(f"{rule_name} needs whole variables, so lazy_update must be False.")


# What a rule is told about a variable that LowRank projects, and which rules can be so


def _check_can_be_projected(rule: Rule) -> None:
    """Raises unless the rule only moves the weight that it is given, whatever basis that is in."""
    remembers_weight = any(defines(rule, method) for method in ("measure", "for_evaluation"))
    if remembers_weight or not traits_of(rule).can_be_projected:
        raise _cannot_be_projected(rule)
    for name in traits_of(rule).unprojectable_arguments:
        value = getattr(rule, name)
        if not is_number(value, 0):
            raise ValueError(
                f"Under LowRank, {type(rule).__name__}'s {name} would act only within the basis. "
                f"Set it to 0, or use a rule such as Adam. Received: {name}={value!r}"
            )


def as_rule_sees(
    rule: Rule, path: VariablePath, shape: tuple[int, ...], transforms: Sequence[Applied]
) -> tuple[VariablePath, tuple[int, ...]]:
    """The path and the shape for `Rule.for_variable`."""
    applied = projecting(transforms)
    if applied is None:
        return path, shape
    _check_can_be_projected(rule)  # Again, as overrides may have changed its arguments.
    for name in fields.by_selector(type(rule)):
        if first_match(getattr(rule, name), path) is not None:
            raise ValueError(f"{name} and LowRank both choose {path}. Leave it out of one of them.")
    shape = projected_shape(cast(LowRank, applied.transform))
    axes = anatomy.of_kernel(2) if len(shape) == 2 else anatomy.OF_EXPERTS
    path = copy.copy(path)
    path.anatomy = dataclasses.replace(path.anatomy, axes=axes)
    own_rule = fields.unchecked_copy(rule, variable_shape=shape).for_variable(path, shape)
    if any(slot.initial == "weight" for slot in own_rule.slots()):
        raise _cannot_be_projected(rule)
    return path, shape


def _cannot_be_projected(rule: Rule) -> ValueError:
    return ValueError(
        f"LowRank cannot serve {type(rule).__name__}, whose step depends on the weight's own "
        "elements or earlier values. Use a rule such as Adam, Lion or Adafactor."
    )
