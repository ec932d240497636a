"""What an optimizer's settings mean for one variable."""

from collections.abc import Iterator

from tfa_optreg import fields, ops
from tfa_optreg.protocols import Config, Variable, Varying, is_number, is_step_function
from tfa_optreg.rules.base import Rule, defines
from tfa_optreg.rules.traits import constants, is_built_in
from tfa_optreg.selectors import VariablePath
from tfa_optreg.settings import overrides, own_arguments, projections
from tfa_optreg.settings.overrides import MULTIPLIER
from tfa_optreg.settings.settings import RATE, Settings
from tfa_optreg.step.formula import DECAY_ARGUMENTS, Formula, seed_number
from tfa_optreg.step.operand import OwnArgument, Treatment
from tfa_optreg.step.storage import packing
from tfa_optreg.transforms.applied import applied_at, slots_of
from tfa_optreg.transforms.base import has_hook


def treatment_of(variable: Variable, path: VariablePath, settings: Settings) -> Treatment:
    overridden = overrides.arguments_at(path, settings.all_overrides())
    multiplier = overridden.pop(MULTIPLIER, None)
    if is_number(multiplier, 1):
        multiplier = None
    decays = not _turns_decay_off(overridden)
    if not decays:
        # The formula says so, and `decay_var_list` may overrule that.
        del overridden["weight_decay"]
    elif not path.has_former_defaults:
        overridden = _with_every_decay(overridden, settings.rule)

    shape = ops.shape(variable)
    given_rule = overrides.rule_with(settings.rule, overridden)
    transforms = applied_at(path, shape, settings.options.transforms)
    rule_path, rule_shape = projections.as_rule_sees(given_rule, path, shape, transforms)
    rule = rule_for(given_rule, rule_path, rule_shape)
    options = overrides.options_with(settings.options, overridden, rule)
    if overridden.get("lazy_update") and not rule.supports_lazy:
        raise ValueError(
            f"{type(rule).__name__} needs the whole of {path}, so its lazy_update must be False."
        )
    has_16_bits = ops.dtype(variable) in ("float16", "bfloat16")
    packings = packing.for_slots(rule.slots(), rule_shape, options.state_dtype)
    packings += packing.for_slots(slots_of(transforms), shape, options.state_dtype)
    formula = Formula(
        rule,
        decays=decays,
        decay_follows_rate=settings.decay_follows_rate,
        has_multiplier=multiplier is not None,
        clips_value=bool(options.clipvalue),
        clips_norm=bool(options.clipnorm),
        packings=packings,
        rounds_at_random=options.stochastic_rounding and has_16_bits,
        transforms=transforms,
    )
    by_overrides = _overridden_numbers(overridden, path, settings)
    by_rule = own_arguments.find(given_rule, rule_path, rule_shape)
    return Treatment(formula, options, overridden, multiplier, (*by_overrides, *by_rule))


def rule_for(rule: Rule, path: str, shape: tuple[int, ...]) -> Rule:
    own_rule = fields.unchecked_copy(rule, variable_shape=shape).for_variable(path, shape)
    # Again, because `dataclasses.replace` in `for_variable` would have lost it.
    return fields.unchecked_copy(own_rule, variable_shape=shape)


def suits_xla(settings: Settings) -> bool:
    """Whether XLA may take the step of any variable, for a caller that knows none of them yet."""
    overridden = [overrides.rule_with(settings.rule, own) for _, own in settings.options.overrides]
    rules_suit = all(map(_suits_every_variable, [settings.rule, *overridden]))
    transforms = settings.options.transforms
    return rules_suit and not any(has_hook(transform, "compiles") for transform in transforms)


def _suits_every_variable(rule: Rule) -> bool:
    """A user's `compiles` may need what only `for_variable` tells it."""
    return rule.compiles() if is_built_in(type(rule)) else not defines(rule, "compiles")


def _turns_decay_off(overridden: Config) -> bool:
    """A `weight_decay` of 0 means no decay at all, unless an override gives another kind."""
    given = [overridden[name] for name in DECAY_ARGUMENTS if name in overridden]
    are_all_off = all(value is None or is_number(value, 0) for value in given)
    return "weight_decay" in overridden and are_all_off


def _with_every_decay(overridden: Config, rule: Rule) -> Config:
    """A `weight_decay` is meant for all that it selects, even if Muon gives some Adam's step."""
    if "weight_decay" not in overridden:
        return overridden
    names = [name for name in DECAY_ARGUMENTS if name in fields.annotations(type(rule))]
    return dict.fromkeys(names, overridden["weight_decay"]) | overridden


def _reference_for(rate: Varying, path: VariablePath, settings: Settings) -> float:
    """0 for an overridden rate that does not follow the optimizer's."""
    base_rate = settings.values()[RATE]
    replaces_schedule = is_step_function(rate) and is_step_function(base_rate)
    was_trained_so = path.has_former_defaults and not isinstance(base_rate, float)
    return 0.0 if replaces_schedule or was_trained_so else settings.reference_rate


def _overridden_numbers(
    overridden: Config, path: VariablePath, settings: Settings
) -> Iterator[OwnArgument]:
    """The overridden arguments that are among the step's numbers. The rest shape its code."""
    rule_class = type(settings.rule)
    for name, value in overridden.items():
        if name == RATE:
            yield OwnArgument(name, value, in_proportion_from=_reference_for(value, path, settings))
        elif name in fields.varying(rule_class) or name == "weight_decay":
            yield OwnArgument(name, value)
        elif name in constants(rule_class) or name in ("clipvalue", "clipnorm"):
            # A 0 is in the formula and not among the numbers, so the optimizer's must be removed.
            yield OwnArgument(name, float(value) if value else None)
        elif name in fields.seeds(rule_class):
            yield OwnArgument("seed", float(seed_number(value)))
