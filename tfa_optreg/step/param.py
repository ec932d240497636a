"""`Param`: one variable, with what the settings mean for it and the arrays that hold its state."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.parts.selectors import VariablePath
from tfa_optreg.protocols import (
    Config,
    Gradient,
    Value,
    Variable,
    Varying,
    is_number,
    is_step_function,
)
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import Rule, Slot, defines
from tfa_optreg.rules.traits import constants, is_built_in
from tfa_optreg.step import packing
from tfa_optreg.step.formula import DECAY_ARGUMENTS, MULTIPLIER_KEY, Formula, seed_number
from tfa_optreg.step.options import ACCUMULATED, EMA, TALLIES, Options, option_slots
from tfa_optreg.step.packing import Packing
from tfa_optreg.step.settings import (
    MULTIPLIER,
    RATE,
    Settings,
    as_rule_sees,
    options_with,
    overridden_at,
    rule_with,
)
from tfa_optreg.transforms.applied import applied_at, slots_of
from tfa_optreg.transforms.base import has_hook


class OwnArgument(NamedTuple):
    """One of the numbers, where an override or `Rule.for_variable` has changed it for a variable.

    With x for the optimizer's value, the variable's is

        nothing                            if `offset` is None
        offset * x / in_proportion_from    if that is not 0, as for an overridden rate
        offset + slope * x                 otherwise
    """

    name: str
    offset: Varying
    slope: float = 0.0
    in_proportion_from: float = 0.0


class StoredArray(NamedTuple):
    """What one variable of the state is made as. It holds a slot, or a part of packed ones.

    Attributes:
        has_rows: Whether it has a row for each of the weight's, which a lazy step takes with it.
    """

    shape: tuple[int, ...]
    dtype: str
    initial: float | Literal["weight"]
    has_rows: bool = True


def bytes_of(shape: Sequence[int], dtype: str) -> int:
    item_size = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
    return math.prod(shape) * item_size


class ReplicaView:
    """Gives one replica's copy of any variable. This one is for variables without copies."""

    def copy_of(self, variable: Variable) -> Variable:
        return variable

    def copies_of(self, variables: Mapping[str, Variable]) -> dict[str, Variable]:
        return {name: self.copy_of(variable) for name, variable in variables.items()}


ONLY_COPY = ReplicaView()


class Param(NamedTuple):
    """A variable and all that its optimizer keeps for it.

    `param_for` makes one, and `Store.add` gives it its slots. A step works on `on_replica` of it.

    Attributes:
        formula: All that shapes the code of its update.
        dtype: The type in which its arithmetic is done.
        options: The optimizer's, with the variable's overrides.
        overridden: Its overrides, apart from its multiplier and an exclusion from the decay.
        own_arguments: How its numbers differ from the optimizer's, with its multiplier first.
        is_float8_scale: Whether it is a float8 layer's scale, whose "gradient" is its next value.
        rule_arrays: What holds the slots of its rule and of its transforms, by name.
        option_arrays: What holds the slots that options add.
        shards_state: Whether those arrays are divided among the devices.
        phase: Equal for params of one period that have their turn in the same step.
        slots: The variables for `rule_arrays`, and the tallies: its own count, and any others.
        option_slots: The variables for `option_arrays`.
        gradient: None outside a step, or if it has none in this step.
        given_rows: A sparse gradient as it was given, before its repeated rows were summed.
        condition: If given, the gradient counts only where this holds.
        reads_weight: False where a task needs the gradient alone.
        leaves_matrix_work: Whether another replica does that. See `sharing.py`.
    """

    formula: Formula
    variable: Variable
    dtype: str
    path: str = ""
    options: Options = Options()
    overridden: Mapping[str, Value] = {}
    own_arguments: tuple[OwnArgument, ...] = ()
    is_float8_scale: bool = False

    rule_arrays: Mapping[str, StoredArray] = {}
    option_arrays: Mapping[str, StoredArray] = {}
    shards_state: bool = False
    phase: int = 0
    slots: Mapping[str, Variable] = {}
    option_slots: Mapping[str, Variable] = {}

    # Only in a step
    gradient: Gradient = None
    given_rows: Gradient = None
    condition: Array = None
    constraint: Callable[[Array], Array] | None = None
    reads_weight: bool = True
    leaves_matrix_work: bool = False

    def on_replica(self, view: ReplicaView, gradient: Gradient = None) -> Param:
        """The same with one replica's copies of its variables."""
        constraint = getattr(self.variable, "constraint", None)
        if view is ONLY_COPY:
            return self._replace(gradient=gradient, constraint=constraint)
        return self._replace(
            variable=view.copy_of(self.variable),
            slots=view.copies_of(self.slots),
            option_slots=view.copies_of(self.option_slots),
            gradient=gradient,
            constraint=constraint,
        )

    def with_gradient(self, gradient: Gradient) -> Param:
        return self._replace(gradient=gradient, given_rows=None)

    def with_formula(self, **changes: Value) -> Param:
        return self._replace(formula=dataclasses.replace(self.formula, **changes))

    def settled(self, is_turn: bool) -> Param:
        """The param at its turn, or between turns. Another replica's matrix never has one here."""
        return self._replace(formula=self.formula.by_turn[is_turn and not self.leaves_matrix_work])

    @property
    def is_lazy(self) -> bool:
        """Whether a sparse gradient updates only its own rows."""
        return self.options.lazy_update

    @property
    def multiplier(self) -> Varying:
        """The factor on its rate, or None if it has none."""
        return next((own.offset for own in self.own_arguments if own.name == MULTIPLIER_KEY), None)

    # Its state

    def tallies(self) -> dict[str, Variable]:
        return {name: self.slots[name] for name in TALLIES if name in self.slots}

    @property
    def state_bytes(self) -> int:
        arrays = [*self.rule_arrays.values(), *self.option_arrays.values()]
        return sum(bytes_of(array.shape, array.dtype) for array in arrays)

    def has_rows(self, name: str) -> bool:
        """Whether this one of `slots` has a row for each of the variable's."""
        return name in self.rule_arrays and self.rule_arrays[name].has_rows

    @property
    def ambiguous_slots(self) -> tuple[str, ...]:
        """The slots whose first axis may or may not stand for the variable's rows."""
        slots = [*self.formula.rule.slots(), *self.formula.transform_slots()]
        shape = ops.shape(self.variable)
        return tuple(slot.name for slot in slots if _is_ambiguous(slot, shape))

    @property
    def weight_copies(self) -> list[str]:
        """The slots that start as a copy of the weight."""
        arrays = [*self.rule_arrays.items(), *self.option_arrays.items()]
        return [name for name, array in arrays if array.initial == "weight"]

    @property
    def packings(self) -> tuple[Packing, ...]:
        """How its slots are packed, those of the options too."""
        if self.is_float8_scale:
            return ()
        return self.formula.packings + _packings_of_total(self.options, ops.shape(self.variable))

    @property
    def is_random(self) -> bool:
        """Whether it draws random numbers, and so needs a stream of them."""
        return self.has_random_state or (self.formula.rounds_at_random and not self.is_float8_scale)

    @property
    def has_random_state(self) -> bool:
        """Whether it draws them for more than rounding its weight."""
        has_seed = any(fields.seeds(type(maths)) for maths in self.formula.maths())
        return bool(self.packings) or (has_seed and not self.is_float8_scale)

    def has_arrays_of(self, other: Param) -> bool:
        """Whether state that was made for the other serves this one."""
        return (
            self.rule_arrays == other.rule_arrays
            and self.option_arrays == other.option_arrays
            and self.is_random == other.is_random
            and self.formula.takes_turns == other.formula.takes_turns
        )


def with_gradients(params: Iterable[Param]) -> list[Param]:
    return [param for param in params if param.gradient is not None]


def without_scales(params: Iterable[Param]) -> list[Param]:
    """The params that a rule updates. Float8 scales only take the values that they are given."""
    return [param for param in params if not param.is_float8_scale]


def working_dtype(x: Array) -> str:
    """The type in which to compute with a variable or a gradient."""
    return "float64" if ops.dtype(x) == "float64" else "float32"


def widest(dtypes: Iterable[str]) -> str:
    """The working type in which to compute what several variables have in common."""
    return "float64" if "float64" in dtypes else "float32"


# What the settings mean for one variable


def param_for(variable: Variable, path: VariablePath, settings: Settings) -> Param:
    """The variable under these settings. It has no slots yet."""
    overridden = overridden_at(path, settings.all_overrides())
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
    given_rule = rule_with(settings.rule, overridden)
    transforms = applied_at(path, shape, settings.options.transforms)
    rule_path, rule_shape = as_rule_sees(given_rule, path, shape, transforms)
    rule = rule_for(given_rule, rule_path, rule_shape)
    options = options_with(settings.options, overridden, rule)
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
    own_arguments = [] if multiplier is None else [OwnArgument(MULTIPLIER_KEY, multiplier)]
    own_arguments += _overridden_numbers(overridden, path, settings)
    own_arguments += _changed_by_rule(given_rule, rule_path, rule_shape)
    param = Param(
        formula,
        variable,
        working_dtype(variable),
        path=path,
        options=options,
        overridden=overridden,
        own_arguments=tuple(own_arguments),
        is_float8_scale=getattr(variable, "overwrite_with_gradient", False),
    )
    return _with_arrays(param)


def rule_for(rule: Rule, path: str, shape: tuple[int, ...]) -> Rule:
    own_rule = fields.unchecked_copy(rule, variable_shape=shape).for_variable(path, shape)
    # Again, because `dataclasses.replace` in `for_variable` would have lost it.
    return fields.unchecked_copy(own_rule, variable_shape=shape)


def suits_xla(settings: Settings) -> bool:
    """Whether XLA may take the step of any variable, for a caller that knows none of them yet."""
    overridden = [rule_with(settings.rule, own) for _, own in settings.options.overrides]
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


# Which arrays hold its state


def _with_arrays(param: Param) -> Param:
    formula, dtype = param.formula, param.dtype
    shape = ops.shape(param.variable)
    of_options = option_slots(param.options, shape)
    if param.is_float8_scale:
        # It follows no rule, and has no average. Its "gradients" still accumulate.
        kept = [slot for slot in of_options if slot.name != EMA]
        return param._replace(option_arrays=_arrays(kept, (), shape, dtype))

    of_rule = formula.rule.slots()
    of_transforms = formula.transform_slots()
    rule_arrays = _arrays(of_rule, formula.packings, formula.rule.variable_shape, dtype)
    rule_arrays |= _arrays(of_transforms, formula.packings, shape, dtype)
    for slot in [*of_rule, *of_transforms]:
        if slot.name in rule_arrays and not _has_rows(slot, shape):
            rule_arrays[slot.name] = rule_arrays[slot.name]._replace(has_rows=False)

    option_arrays = _arrays(of_options, _packings_of_total(param.options, shape), shape, dtype)
    return param._replace(rule_arrays=rule_arrays, option_arrays=option_arrays)


def _packings_of_total(options: Options, shape: tuple[int, ...]) -> tuple[Packing, ...]:
    """Those of the slot in which gradients accumulate."""
    if not options.accumulates:
        return ()
    return packing.for_running_sum(ACCUMULATED, shape, options.state_dtype)


def _arrays(
    slots: Sequence[Slot], packings: Sequence[Packing], shape: tuple[int, ...], dtype: str
) -> dict[str, StoredArray]:
    """The slots that are not packed, and then the arrays that hold the others."""
    arrays = {slot.name: StoredArray(slot.shape_for(shape), dtype, slot.initial) for slot in slots}
    for each in packings:
        if each.slot_names[0] not in arrays:  # It packs the slots of another list.
            continue
        for name in each.slot_names:
            del arrays[name]
        initial = packing.initial_numbers(each, slots)
        for name, spec in each.arrays(shape).items():
            arrays[name] = StoredArray(spec.shape, spec.dtype, initial[name])
    return arrays


def _has_rows(slot: Slot, shape: tuple[int, ...]) -> bool:
    """Whether a slot has a row for each row of a weight with this shape."""
    if slot.axes is not None:
        return bool(shape) and any(axis % len(shape) == 0 for axis in slot.axes)
    if slot.shape is None:
        return True
    return bool(slot.shape) and slot.shape[:1] == shape[:1]


def _is_ambiguous(slot: Slot, shape: tuple[int, ...]) -> bool:
    """Whether a slot's first axis may stand for another of the weight's that is as long."""
    if slot.shape is None or not _has_rows(slot, shape):
        return False
    is_column = slot.shape[1:] == (1,) * (len(shape) - 1)
    return shape[0] in shape[1:] and not is_column


# What a user's `Rule.for_variable` does to the arguments that may vary
#
# It runs once, when a variable is built, but a schedule or a callback changes those arguments at
# any step. So we also call it with three probe values, and fit a line through its answers. The
# slope is 0 for a value that it sets, and its factor for one that it scales.


# Far apart, so that a floor or a cap shows between them, and all valid as a rate or a momentum.
_LOW = 2.0**-40
_MIDDLE = 2.0**-10
_HIGH = 1 - 2.0**-14


def _changed_by_rule(rule: Rule, path: str, shape: tuple[int, ...]) -> tuple[OwnArgument, ...]:
    """The arguments that differ for this variable."""
    if type(rule).for_variable.__module__.startswith("tfa_optreg."):  # None of ours changes any.
        return ()
    values = {name: getattr(rule, name) for name in fields.varying(type(rule))}
    given = {name: value for name, value in values.items() if value is not None}

    def answer_to(arguments: Mapping[str, Varying]) -> Rule:
        shown = fields.unchecked_copy(rule, **arguments, variable_shape=shape)
        return shown.for_variable(path, shape)

    actual = answer_to(given)
    probed = {probe: answer_to(dict.fromkeys(given, probe)) for probe in (_LOW, _MIDDLE, _HIGH)}
    found = []
    for name, value in given.items():
        answers = {probe: getattr(answer, name) for probe, answer in probed.items()}
        if isinstance(value, float):
            answers[value] = getattr(actual, name)
        own = _explained(rule, name, getattr(actual, name), answers)
        is_unchanged = own.slope == 1 and own.offset == 0
        if not is_unchanged and own.offset is not None:
            found.append(own)
    return tuple(found)


def _explained(
    rule: Rule, name: str, actual: Varying, answers: Mapping[float, Varying]
) -> OwnArgument:
    """The line through the answers. Raises if there is none."""
    if not all(isinstance(answer, int | float) for answer in answers.values()):
        return OwnArgument(name, offset=actual)  # It has been given a schedule of its own, or None.
    slope = (answers[_HIGH] - answers[_LOW]) / (_HIGH - _LOW)
    offset = float(answers[_LOW] - slope * _LOW)
    if all(math.isclose(offset + slope * x, y, abs_tol=1e-15) for x, y in answers.items()):
        return OwnArgument(name, offset, slope)
    raise ValueError(
        f"{type(rule).__name__}.for_variable neither sets {name} nor scales it, so it could not "
        "follow the optimizer's. Pass the limit or the like to `knowing`, and use it in `update`."
    )
