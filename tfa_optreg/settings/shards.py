"""Refuses to step a shard by maths that needs the whole variable.

A shard is some rows of a variable, and is stepped without the others. Nothing declares that a rule
can do without them, so a few steps are tried in NumPy: on a small variable, and on its first rows.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tfa_optreg import fields, ops
from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.rules.base import Rule, State, WrapperRule, defines
from tfa_optreg.rules.sgd import SGD
from tfa_optreg.rules.traits import is_built_in, was_in_addons
from tfa_optreg.selectors import VariablePath
from tfa_optreg.settings import overrides
from tfa_optreg.settings.settings import Settings
from tfa_optreg.settings.treatments import rule_for
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import Formula, Numbers, constant_numbers
from tfa_optreg.transforms import Transform
from tfa_optreg.transforms.applied import applied_at, as_applied_to

_ROWS_OF_SHARD = 4
_ROWS_OF_WHOLE = 16
_STEPS = 4

# A transform may pass over a shard for having few rows, and yet act on the whole variable.
_MANY_ROWS = 2**20


def check(settings: Settings, paths: Sequence[VariablePath], runtime: Runtime) -> None:
    """Raises if any of these shards would not move as its rows of the whole variable do."""
    for path in paths:
        with runtime.creating():  # A user's maths may call TensorFlow, which must not trace it.
            culprit = next(_needing_whole(settings, path), None)
        if culprit is not None:
            raise ValueError(
                f"{culprit} needs a whole variable, but {path} is one shard of a variable. Make "
                "that variable without a partitioner, or step it by elementwise maths such as "
                "Adam's, with global_clipnorm or clipvalue. A MultiOptimizer, overrides and a "
                "transform's `only` can set it apart."
            )


def _needing_whole(settings: Settings, path: VariablePath) -> Iterator[str]:
    """The names of all that does, of the options, the rule and the transforms."""
    overridden = overrides.arguments_at(path, settings.all_overrides())
    rule = overrides.rule_with(settings.rule, overridden)
    options = overrides.options_with(settings.options, overridden, rule)
    if getattr(rule, "cautious", False) and is_built_in(type(rule)):
        yield "cautious"
    if not was_in_addons(type(rule)):  # Addons took each shard for a variable.
        if options.clipnorm:
            yield "clipnorm"
        if defines(rule, "update") and _rule_needs_whole(rule, path):
            yield type(rule).__name__
    for transform in options.transforms:
        if _transform_needs_whole(transform, path):
            yield type(transform).__name__


def _rule_needs_whole(rule: Rule, path: VariablePath) -> bool:
    own = rule_for(rule, path, ops.shape(path.variable))
    # A rule with shared slots refuses lazy steps for the sake of those, which take in all shards.
    if not own.supports_lazy and not own.shared_slots():
        return True
    return _rows_interact(rule, [], path)


def _transform_needs_whole(transform: Transform, path: VariablePath) -> bool:
    shape = ops.shape(path.variable)
    as_whole = as_applied_to(transform, path, (_MANY_ROWS, *shape[1:]))
    own = as_applied_to(transform, path, shape) or as_whole
    if own is None:
        return False
    rule = SGD(momentum=0.5)  # With momentum, some moves go uphill.
    return not own.supports_lazy or _rows_interact(rule, [transform], path)


def _rows_interact(rule: Rule, transforms: Sequence[Transform], path: VariablePath) -> bool:
    try:
        of_shard = _after_steps(rule, transforms, path, _ROWS_OF_SHARD)
        of_whole = _after_steps(rule, transforms, path, _ROWS_OF_WHOLE)
    except Exception:  # A user's maths need not run in NumPy. Then `supports_lazy` is all we know.
        return False
    if of_shard.keys() != of_whole.keys():
        return True
    return not all(_begins_with(of_whole[name], of_shard[name]) for name in of_shard)


def _begins_with(whole: np.ndarray, shard: np.ndarray) -> bool:
    first_rows = whole[: len(shard)] if whole.ndim else whole
    if first_rows.shape != shard.shape:
        return False
    return np.allclose(first_rows, shard, rtol=1e-9, atol=0, equal_nan=True)


def _after_steps(
    rule: Rule, transforms: Sequence[Transform], path: VariablePath, rows: int
) -> dict[str, np.ndarray]:
    """The slots and, under "", the weight. Each row gets the same numbers however many follow."""
    shape = (rows, *ops.shape(path.variable)[1:])
    own_rule = rule_for(rule, path, shape)
    formula = Formula(own_rule, transforms=applied_at(path, shape, transforms))
    task = tasks.follow if isinstance(rule, WrapperRule) else tasks.update
    weight = _random_rows(shape, seed=0)
    state: State = {}
    for slot in [*own_rule.slots(), *formula.transform_slots()]:
        is_copy = slot.initial == "weight"
        state[slot.name] = weight if is_copy else np.full(slot.shape_for(shape), slot.initial, "d")
    shared = {slot.name: np.array(slot.initial, "d") for slot in own_rule.shared_slots()}
    for step in range(1, _STEPS + 1):
        gradient = _random_rows(shape, seed=step)
        if task is tasks.follow:  # The inner optimizer's step comes first.
            weight = weight - gradient
        inputs = tasks.Inputs(weight, gradient, shared | state, _numbers(own_rule, step))
        with np.errstate(all="ignore"):
            result = task(formula, inputs)
        weight = np.asarray(result.weight)
        state |= {name: np.asarray(result.slots[name]) for name in state if name in result.slots}
    return state | {"": weight}


def _random_rows(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Later rows are far larger, so that they pass any threshold on a norm or a maximum."""
    values = np.random.default_rng(seed).normal(size=shape)
    values[_ROWS_OF_SHARD:] *= 1000
    return values


def _numbers(rule: Rule, step: int) -> Numbers:
    """Each argument that may vary is made 0.5, since a schedule may hold it at 0 for a while."""
    varying = [name for name in fields.varying(type(rule)) if getattr(rule, name) is not None]
    numbers: Numbers = dict.fromkeys(["weight_decay", *varying], 0.5)
    numbers |= constant_numbers(rule) | {"step": step, "done": step - 1}
    arrays = {name: np.array(number, "d") for name, number in numbers.items()}
    return arrays | {"random_key": np.array(step, "int32")}
