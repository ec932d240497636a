"""Overrides: other values of an optimizer's arguments, for the variables of a selector."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tfa_optreg import fields
from tfa_optreg.checks import Annotation, Rate, clean
from tfa_optreg.protocols import Config, Value
from tfa_optreg.rules.base import Rule, WrapperRule
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.selectors import ROLE_SELECTORS, Selector, VariablePath, in_words, matches
from tfa_optreg.spelling import fold, suggestion
from tfa_optreg.step.options import FOR_ONE_VARIABLE, Options

# Only an override has this argument. `lr_multipliers` is shorthand for it.
MULTIPLIER = "lr_multiplier"


class Override(NamedTuple):
    selector: Selector
    arguments: Config


def arguments_at(path: VariablePath, overrides: Iterable[Override]) -> Config:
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


def checked(rule: Rule, selector: Selector, given: Mapping[str, Value]) -> Override:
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
        check_supports_lazy(own_rule)


def _may_choose_lazy_tables(rule: Rule, selector: Selector) -> bool:
    """If so, only the variables can tell, and `treatment_of` checks each."""
    is_another_role = selector in ROLE_SELECTORS and selector != "@embeddings"
    return traits_of(rule).has_lazy_tables and not is_another_role


def check_supports_lazy(rule: Rule) -> None:
    if not rule.supports_lazy:
        rule_name = type(rule).__name__
        raise ValueError(f"{rule_name} needs whole variables, so lazy_update must be False.")
