"""Arguments that are valid, but that would be ignored or are probably not what the user meant."""

from __future__ import annotations

import re
import warnings
from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.parts.paths import path_of, stem_of
from tfa_optreg.parts.selectors import (
    HEAD,
    ROLE_SELECTORS,
    AnyOf,
    Selection,
    Selector,
    VariablePath,
    flattened,
    in_words,
    is_pattern,
    matches,
    model_name_in,
)
from tfa_optreg.protocols import Value, Varying, is_function, is_number, is_variable, takes_step
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import Rule, State, WrapperRule, defines
from tfa_optreg.rules.sgd import SGD
from tfa_optreg.rules.traits import is_built_in, traits_of, was_in_addons
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import DECAY_ARGUMENTS, Formula, Numbers, constant_numbers
from tfa_optreg.step.options import Options
from tfa_optreg.step.param import rule_for
from tfa_optreg.step.settings import (
    EXCLUSIONS,
    MULTIPLIER,
    Override,
    Settings,
    options_with,
    overridden_at,
    rule_with,
)
from tfa_optreg.transforms import CautiousDecay, Transform, applied
from tfa_optreg.transforms.applied import applied_at, as_applied_to

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend

# In a list of exclusions, a pattern with such a word stands for a role, which a model may lack.
_KIND_OF_VARIABLE = re.compile(r"bias|norm|gamma|beta|scale|embed|(?<![a-z])[bl]n(?![a-z])", re.I)

# Values


def warn_about(
    settings: Settings, name: str, host_saves_configs: bool, was_saved: bool = False
) -> None:
    """Warns of an argument's doubtful value. Raises for an idle one, unless a file has it."""
    value = settings.values()[name]
    messages = [_doubt(settings.rule, name, value, was_saved)]
    may_be_functions = [(name, value)] if name in settings.varying() else []
    if name == "lr_multipliers":
        may_be_functions = [(name, factor) for _, factor in value]
    if name == "overrides":
        for _, arguments in value:
            rule = rule_with(settings.rule, arguments)
            messages += [_doubt(rule, key, part, was_saved) for key, part in arguments.items()]
            may_be_functions += arguments.items()
    if host_saves_configs:
        messages += [_saving_problem(*pair) for pair in may_be_functions]
    for message in messages:
        if message:
            warnings.warn(message, stacklevel=2)


def _doubt(rule: Rule, name: str, value: Value, was_saved: bool) -> str | None:
    traits = traits_of(rule)
    is_off = value is None or is_number(value, 0)
    if name not in traits.options_without_effect or is_off:
        return traits.doubt(rule, name)
    message = f"{name} has no effect on {type(rule).__name__}, so leave it out. Received: {value!r}"
    if not was_saved:
        raise ValueError(message)
    return message


def _saving_problem(name: str, value: Varying) -> str | None:
    if not is_function(value):
        return None
    if not takes_step(value):
        return f"{name} is a callable, so a saved model will hold only its value at that time."
    try:
        value.get_config()
    except (AttributeError, NotImplementedError):
        return (
            f"{name} has no get_config, so a model with this optimizer cannot be saved. "
            "Use a schedule class."
        )
    return None


# Selectors


class Doubt(NamedTuple):
    """Something that has no effect.

    Attributes:
        refuses: The selector at fault, if the step would be wrong. None if it would be right.
    """

    message: str
    refuses: Selector | None = None


class Choice(NamedTuple):
    """A selector that must choose something. Any one entry of a list may choose nothing.

    Attributes:
        name: That of its argument.
        position: Its index there, if the argument has several choices.
        needs_matrix: Whether a vector that it chooses is left alone.
    """

    name: str
    selector: Selector
    position: int | None = None
    may_be_empty: bool = False
    needs_matrix: bool = False

    def parts_in_use(self, paths: Sequence[VariablePath]) -> set[tuple[str, str]]:
        """Each entry that chooses any of these variables, as `name` and the entry in words."""
        usable = [path for path in paths if path.anatomy.axes or not self.needs_matrix]
        parts = flattened([self.selector])
        in_use = [part for part in parts if any(matches([part], path) for path in usable)]
        return {(self.name, in_words(part)) for part in in_use}


def choices_in(settings: Settings) -> list[Choice]:
    rule_class = type(settings.rule)
    with_values = fields.by_selector(Options) + fields.by_selector(rule_class)
    by_argument = settings.selectors()
    by_argument[EXCLUSIONS] += by_argument.pop("var_list")
    del by_argument["transforms"]
    # Addons took any exclusions, in its rules and in its extension of other optimizers.
    is_from_addons = was_in_addons(rule_class) or not settings.decay_follows_rate
    found = []
    for name, selectors in by_argument.items():
        if name in with_values:
            found += [Choice(name, each, position) for position, each in enumerate(selectors)]
        elif selectors:
            patterns = map(str, filter(is_pattern, flattened(selectors)))
            single = [each for each in patterns if "," not in each]  # "bias, gamma" meant a list.
            names_a_kind = any(map(_KIND_OF_VARIABLE.search, single))
            may_be_empty = name.startswith("exclude") and (is_from_addons or names_a_kind)
            found.append(Choice(name, AnyOf(tuple(selectors)), None, may_be_empty))
    for transform in settings.options.transforms:
        if transform.only is not None:
            name = f"{type(transform).__name__}'s only"
            needs_matrix = applied.needs_matrix(transform)
            found.append(Choice(name, AnyOf(transform.only), needs_matrix=needs_matrix))
    return found


def empty_choices(
    choices: Sequence[Choice], in_use: Container[tuple[str, str]], paths: Sequence[VariablePath]
) -> Iterator[Doubt]:
    """A doubt for each entry that chooses nothing.

    Args:
        choices: One optimizer's.
        in_use: What `Choice.parts_in_use` gave, for it and for all optimizers around or beside it.
        paths: Those of all known variables.
    """
    knows_model = any(path.knows_model for path in paths)
    for choice in choices:
        parts = list(flattened([choice.selector])) or [Selection(())]
        idle = [part for part in parts if (choice.name, in_words(part)) not in in_use]
        is_excused = choice.may_be_empty or any(_may_be_empty(part, paths) for part in idle)
        is_refused = len(idle) == len(parts) and not is_excused
        for part in idle:
            may_come_later = isinstance(part, Selection) and not knows_model
            if is_refused or not may_come_later:
                message = _in_no_use(part, choice, paths)
                yield Doubt(message, choice.selector if is_refused else None)


def unmatched(
    name: str, selectors: Sequence[Selector], paths: Sequence[VariablePath]
) -> Iterator[str]:
    """A message for each entry that chooses none of a model's variables, even if it is a role."""
    for position, selector in enumerate(selectors):
        for part in flattened([selector]):
            if not any(matches([part], path) for path in paths):
                yield _in_no_use(part, Choice(name, selector, position), paths)


def _may_be_empty(selector: Selector, paths: Sequence[VariablePath]) -> bool:
    """A role may, and so may layers without weights, or variables that can join a later step."""
    if not isinstance(selector, Selection):
        return selector in ROLE_SELECTORS
    if not selector.holders:
        return False
    if not selector.variables() or not any(path.knows_model for path in paths):
        return True
    # A layer outside the model is a twin's, and so is a variable with a namesake in the model.
    stems = set(map(stem_of, paths))
    has_namesake = any(stem_of(path_of(each)) in stems for each in selector.variables())
    return all(map(is_variable, selector.holders)) and not has_namesake


def idle_arguments(settings: Settings, paths: Sequence[VariablePath]) -> Iterator[Doubt]:
    """A doubt for each entry that earlier ones leave nothing to, and for each idle transform."""
    earlier: list[Override] = []
    for name, listed in settings.overrides_by_argument().items():
        yield from _shadowed(name, listed, earlier, paths)
        earlier += listed
    for name in fields.by_selector(type(settings.rule)):
        listed = [Override(each, {name: value}) for each, value in getattr(settings.rule, name)]
        yield from _shadowed(name, listed, [], paths)
    yield from map(Doubt, _idle_transforms(settings, paths))


def _shadowed(
    name: str, listed: Sequence[Override], above: Sequence[Override], paths: Sequence[VariablePath]
) -> Iterator[Doubt]:
    """`above` are the entries of other arguments, which are meant to win over these."""
    for position, override in enumerate(listed):
        before = listed[:position]
        # The last factor of `layerwise_decay` is 1, and an override may replace it.
        is_full_rate = name == "lr_multipliers" and is_number(override.arguments[MULTIPLIER], 1)
        rivals = before if is_full_rate else [*above, *before]
        if not _is_shadowed(override, rivals, paths, may_repeat=name == EXCLUSIONS):
            continue
        subject = _subject(override.selector, position)
        problem = f"{subject} in {name} has no effect: earlier ones match all of its variables."
        if any(_is_misordered(each, override, paths) for each in before):
            yield Doubt(f"{problem} Put the narrower one first.", override.selector)
        else:
            yield Doubt(f"{problem} Those in overrides come first.")


def _is_shadowed(
    override: Override, earlier: Sequence[Override], paths: Sequence[VariablePath], may_repeat: bool
) -> bool:
    """With `may_repeat`, an earlier one that has the same effect is no reason to warn."""
    chosen = [path for path in paths if matches([override.selector], path)]
    for path in chosen:
        taken = overridden_at(path, earlier)
        for name, value in override.arguments.items():
            is_repeated = isinstance(taken.get(name), float) and taken[name] == value
            if name not in taken or (may_repeat and is_repeated):
                return False
    return bool(chosen and override.arguments)


def _is_misordered(first: Override, second: Override, paths: Sequence[VariablePath]) -> bool:
    """Whether the second is an exception to the first, and so was meant to win.

    That a pattern takes all of a layer, or anything all of a role, may be an accident of one model.
    """
    are_layers = isinstance(first.selector, Selection) and isinstance(second.selector, Selection)
    if not are_layers and not is_pattern(second.selector):
        return False
    broad = {id(path) for path in paths if matches([first.selector], path)}
    narrow = {id(path) for path in paths if matches([second.selector], path)}
    shared = first.arguments.keys() & second.arguments.keys()
    disagree = any(repr(first.arguments[name]) != repr(second.arguments[name]) for name in shared)
    return narrow < broad and disagree


def _idle_transforms(settings: Settings, paths: Sequence[VariablePath]) -> Iterator[str]:
    """A transform's default variables are a role, which a model may lack."""
    for transform in settings.options.transforms:
        name = type(transform).__name__
        own = [applied.as_applied_to(transform, path, ops.shape(path.variable)) for path in paths]
        if all(each is None for each in own):
            yield f"{name} acts on no variable. optimizer.summary() lists their roles and shapes."
        elif isinstance(transform, CautiousDecay) and not _has_decay(settings):
            yield f"{name} has no effect, because weight_decay is 0."


def _has_decay(settings: Settings) -> bool:
    places = [settings.values(), *(arguments for _, arguments in settings.options.overrides)]
    decays = [place.get(name) for place in places for name in DECAY_ARGUMENTS]
    return any(decay is not None and not is_number(decay, 0) for decay in decays)


def _in_no_use(part: Selector, choice: Choice, paths: Sequence[VariablePath]) -> str:
    subject = _subject(part, choice.position)
    matches_others = any(matches([part], path) for path in paths)
    if matches_others and choice.needs_matrix:
        return f"{subject} in {choice.name} matches no matrix."
    if matches_others:
        return f"{subject} in {choice.name} matches only variables of other groups."
    return f"{subject} in {choice.name} matches no variable.{_advice(part, paths)}"


def _subject(selector: Selector, position: int | None) -> str:
    if is_pattern(selector):
        return f"The pattern {selector!r}"
    if isinstance(selector, str):
        return f"The role {selector!r}"
    entry = "An entry" if position is None else f"Entry {position}"
    return f"{entry}, {in_words(selector)},"


def _advice(selector: Selector, paths: Sequence[VariablePath]) -> str:
    if selector == HEAD:
        return " If the model ends in a tied embedding, that is among '@embeddings'."
    if selector in ROLE_SELECTORS:
        return ""
    later = (
        " If its variables come later, give them to optimizer.build, or compile their model with "
        "this optimizer, before the first step."
    )
    if not is_pattern(selector):
        return later
    examples = list(map(str, paths[:5]))
    names = list(dict.fromkeys(model_name_in(each) for path in paths for each in path.nested))
    if names:
        return f" Paths look like: {examples}, and nested models are {names[:5]}.{later}"
    if not any(path.knows_model for path in paths):
        later += " A nested model's name is known only after such a compile."
    return f" Paths look like: {examples}.{later}"


# Shards
#
# A shard is some rows of a variable, and is stepped without the others. Nothing declares that a
# rule can do without them, so a few steps are tried in NumPy: on a small variable, and on its first
# rows.


_ROWS_OF_SHARD = 4
_ROWS_OF_WHOLE = 16
_STEPS = 4

# A transform may pass over a shard for having few rows, and yet act on the whole variable.
_MANY_ROWS = 2**20


def check_shards(settings: Settings, paths: Sequence[VariablePath], backend: Backend) -> None:
    """Raises if any of these shards would not move as its rows of the whole variable do."""
    for path in paths:
        with backend.creating():  # A user's maths may call TensorFlow, which must not trace it.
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
    overridden = overridden_at(path, settings.all_overrides())
    rule = rule_with(settings.rule, overridden)
    options = options_with(settings.options, overridden, rule)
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
