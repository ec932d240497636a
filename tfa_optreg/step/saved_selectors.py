"""Makes the selectors in a config mean the same variables after a reload.

A config with selectors also lists the paths of all known variables, and holds a selection as
indices into that list. Once the variables are known again, each is paired with its earlier path.
A function of a variable is saved as what it chose. Roles and layer classes are saved by name.
"""

import dataclasses
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from tfa_optreg.parts.paths import (
    Lookalikes,
    Pairs,
    lookalikes,
    numbered_parts,
    pair_in_order,
    path_of,
    split_number,
    stem_of,
)
from tfa_optreg.parts.selectors import (
    ROLE_SELECTORS,
    AnyOf,
    LayerClass,
    Predicate,
    Selection,
    Selector,
    VariablePath,
    flattened,
    for_patterns,
    is_pattern,
    matches,
)
from tfa_optreg.protocols import Config, Value, Variable
from tfa_optreg.rules import fields
from tfa_optreg.transforms.base import Transform, name_of

# The keys of a config that are not arguments.
PATHS = "variable_paths"
IN_MODEL_ORDER = "paths_in_model_order"
NESTED = "nested_paths"
ARE_CHECKED = "selectors_checked"
UNDECAYED = "undecayed_variables"
REFERENCE_RATE = "reference_rate"
CONFIG_KEYS = (PATHS, IN_MODEL_ORDER, NESTED, ARE_CHECKED, UNDECAYED, REFERENCE_RATE)

# What `origin_of` adds to a constructor's arguments.
WAS_SAVED = "was_saved"
_IS_FORMAT_1 = "is_format_1"

# Every release's `get_config` has written all of these, which no person would.
_IN_EVERY_SAVED_CONFIG = frozenset(
    ["name", "lr_multipliers", "lazy_update", "clipvalue", "clipnorm", "decay", "skip_nonfinite"]
)


def origin_of(keywords: Collection[str]) -> Config:
    """What a constructor's keywords tell of where they come from, before defaults are added."""
    was_saved = _IN_EVERY_SAVED_CONFIG.issubset(keywords)
    is_format_1 = was_saved and "state_dtype" not in keywords
    rounds_to_nearest = is_format_1 and "stochastic_rounding" not in keywords
    unsaid = {"stochastic_rounding": False} if rounds_to_nearest else {}
    return {WAS_SAVED: was_saved, _IS_FORMAT_1: is_format_1} | unsaid


class SavedPaths(NamedTuple):
    """The list of paths in a config.

    Attributes:
        in_model_order: Whether their order is a model's. None if the config does not say.
        nested: `VariablePath.nested` for each, or empty. Formats 1 to 3 have none, so their
            patterns go on choosing by the paths alone.
        are_checked: Whether the selectors have been trained with, and so are not refused.
            A config with paths says so only if they have not.
        predates_paths: True for a config of format 1, and for groups in Addons' form.
    """

    paths: tuple[str, ...] = ()
    in_model_order: bool | None = None
    nested: tuple[tuple[str, ...], ...] = ()
    are_checked: bool = False
    predates_paths: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Value]) -> "SavedPaths":
        paths = tuple(map(str, config.get(PATHS, ())))
        if not paths:
            specs = config.get("optimizer_specs") or ()
            lists_weights = any("weights" in spec and "selectors" not in spec for spec in specs)
            is_old = lists_weights or config.get(_IS_FORMAT_1, False)
            return cls(are_checked=is_old, predates_paths=is_old)
        nested = tuple(tuple(map(str, each)) for each in config.get(NESTED, ()))
        if nested and len(nested) != len(paths):
            raise ValueError(f"{NESTED} must have one entry for each of {PATHS}.")
        return cls(paths, config.get(IN_MODEL_ORDER), nested, bool(config.get(ARE_CHECKED, True)))

    def as_config(self) -> Config:
        if not self.paths:
            return {}
        config: Config = {PATHS: list(self.paths)}
        if self.in_model_order is not None:
            config[IN_MODEL_ORDER] = self.in_model_order
        if any(self.nested):
            config[NESTED] = list(map(list, self.nested))
        if not self.are_checked:
            config[ARE_CHECKED] = False
        return config

    def for_patterns(self) -> list[VariablePath]:
        nested = self.nested or [()] * len(self.paths)
        return list(map(for_patterns, self.paths, nested))

    def chosen_by(self, selectors: Sequence[Selector]) -> list[str]:
        """Those of the paths that a config's patterns and selections choose."""
        selectors = list(flattened(selectors))
        patterns = list(filter(is_pattern, selectors))
        indices: set[int] = set()
        for selector in selectors:
            if isinstance(selector, SavedSelection):
                indices.update(selector.indices)
        listed = enumerate(self.for_patterns())
        return [str(path) for index, path in listed if index in indices or matches(patterns, path)]


@dataclasses.dataclass(frozen=True, eq=False)
class SavedSelection(Selection):
    """A selection from a config, until the variables are known."""

    indices: tuple[int, ...] = ()


def to_config(value: Value, known: Sequence[VariablePath]) -> Value:
    """An argument with lists for its tuples, and with its selectors in a form that JSON holds."""
    if isinstance(value, Transform):
        arguments = {name: to_config(part, known) for name, part in fields.values(value).items()}
        return {"name": name_of(type(value)), **arguments}
    if isinstance(value, AnyOf):
        value = value.parts
    if isinstance(value, tuple):
        return [to_config(part, known) for part in value]
    if isinstance(value, SavedSelection):
        return {"variables": list(value.indices)}
    if isinstance(value, LayerClass) and _is_told_by_its_name(value, known):
        return {"layer_class": value.name}
    if isinstance(value, Predicate) and not known:
        return value  # A saved model has variables, so this config stays in its process.
    if isinstance(value, Selection | LayerClass | Predicate):
        return {"variables": _indices(value, known)}
    return value


def _is_told_by_its_name(selector: LayerClass, known: Sequence[VariablePath]) -> bool:
    """False if the model also has another class of that name."""
    in_model = [path for path in known if path.knows_model]
    return _indices(selector, in_model) == _indices(LayerClass(selector.name), in_model)


def _indices(selector: Selector, known: Sequence[VariablePath]) -> list[int]:
    return [index for index, path in enumerate(known) if matches([selector], path)]


def from_config(value: Value) -> Value:
    """A value of a config, with the selectors that `to_config` has written as dicts."""
    if isinstance(value, dict) and set(value) == {"variables"}:
        return SavedSelection(holders=(), indices=tuple(map(int, value["variables"])))
    if isinstance(value, dict) and set(value) == {"layer_class"}:
        names = value["layer_class"]
        if isinstance(names, list):
            return [from_config({"layer_class": name}) for name in names]
        return LayerClass(str(names).strip())
    if isinstance(value, dict) and "only" in value:  # A transform.
        return value | {"only": from_config(value["only"])}
    if type(value) is list:
        return [from_config(part) for part in value]
    return value


def pattern_for(path: str) -> str:
    """A pattern for exactly one path, as Addons' specs of groups list them."""
    return f"^{re.escape(path.removesuffix(':0'))}$"


class Resolver:
    """Gives the selectors of a config their meaning among the present variables.

    Args:
        saved: The config's paths.
        variables: The present ones. Those of a model come in the order of its structure.
        automatic_names: See `Host.automatic_names`. None if no model is known.
        nested: `VariablePath.nested` for each variable, or empty.
    """

    def __init__(
        self,
        saved: SavedPaths,
        variables: Sequence[Variable],
        automatic_names: Collection[str] | None,
        nested: tuple[tuple[str, ...], ...] = (),
    ) -> None:
        self._saved = saved
        self._variables = variables
        self._paths = SavedPaths(tuple(map(path_of, variables)), nested=nested).for_patterns()
        self._automatic_names = automatic_names
        self._by_structure = self._pair(by_numbers=False)
        knows_model = automatic_names is not None
        trusts_structure = knows_model and saved.in_model_order
        self._pairs = self._by_structure if trusts_structure else self._pair(by_numbers=True)
        self._is_in_doubt = knows_model and saved.in_model_order is None

    def has_checked_selectors(self) -> bool:
        """Whether they have been trained with, and on these variables."""
        are_all_known = self._saved.predates_paths or len(self._pairs) == len(self._paths)
        return self._saved.are_checked and are_all_known

    def resolve(self, selector: Selector) -> Selector:
        """A pattern that still matches what it matched stays as it is."""
        if isinstance(selector, AnyOf):
            return AnyOf(tuple(map(self.resolve, selector.parts)))
        if not isinstance(selector, SavedSelection | str) or selector in ROLE_SELECTORS:
            return selector
        chosen = self._chosen(selector, self._pairs)
        if self._is_in_doubt and chosen != self._chosen(selector, self._by_structure):
            self._warn_of_doubt(chosen)
        if isinstance(selector, str):
            present = _matching(selector, self._paths)
            if chosen == present:
                return selector
            if chosen == _matching(selector, list(map(str, self._paths))):
                _warn_of_narrower_meaning(selector)
        return self._with_absent(Selection(tuple(self._variables[i] for i in chosen)), selector)

    def variables_at(self, saved_paths: Collection[str]) -> list[Variable]:
        """The present variables that had these paths, and share them with no other."""
        all_saved = self._saved.paths
        wanted = {path for path in saved_paths if all_saved.count(path) == 1}
        pairs = self._pairs.items()
        return [self._variables[index] for index, saved in pairs if all_saved[saved] in wanted]

    def _chosen(self, selector: SavedSelection | str, pairs: Pairs) -> list[int]:
        """The present variables that the selector chose, if the pairs are right."""
        if isinstance(selector, SavedSelection):
            return sorted(index for index, saved in pairs.items() if saved in selector.indices)
        if self._saved.predates_paths:
            return _matching(selector, list(map(str, self._paths)))
        saved_paths = self._saved.for_patterns()
        earlier_paths = list(self._paths)
        for index, saved in pairs.items():
            earlier_paths[index] = saved_paths[saved]
        return _matching(selector, earlier_paths)

    def _with_absent(self, found: Selection, selector: SavedSelection | str) -> Selector:
        """A chosen variable that is not here may join a later step, and is known by its path."""
        paired = {self._saved.paths[index] for index in self._pairs.values()}
        taken = paired.union(self._paths)
        absent = [path for path in self._saved.chosen_by([selector]) if path not in taken]
        return AnyOf((found, *map(pattern_for, absent))) if absent else found

    def _warn_of_doubt(self, chosen: list[int]) -> None:
        paths = [str(self._paths[index]) for index in chosen[:5]]
        warnings.warn(
            "The optimizer's config chooses among layers with automatic names, whose order has "
            f"changed. It is taken to mean {paths}. Check optimizer.summary().",
            stacklevel=2,
        )

    def _pair(self, by_numbers: bool) -> Pairs:
        """Pairs paths that look alike, in the order of the lists or of the numbers in them."""
        comparisons = [
            # A reload keeps the outer layers' names and makes the inner ones anew.
            _Comparison(self._without_automatic_numbers, order=numbered_parts),
            # A model's own name is in its variables' paths only if they were made during its call.
            _Comparison(stem_of, order=lambda path: numbered_parts(path)[::-1]),
            _Comparison(look=str, order=numbered_parts),
        ]
        pairs: Pairs = {}
        for comparison in comparisons:
            saved = comparison.lookalikes(self._saved.paths, set(pairs.values()), by_numbers)
            present = comparison.lookalikes(self._paths, pairs, by_numbers)
            pairs |= pair_in_order(saved, present)
        return pairs

    def _without_automatic_numbers(self, path: str) -> Hashable:
        parts = []
        for part in path.split("/"):
            name, _ = split_number(part)
            parts.append(name if self._may_be_automatic(name) else part)
        return tuple(parts)

    def _may_be_automatic(self, name: str) -> bool:
        known = self._automatic_names
        return known is None or name.replace("_", "").lower() in known


def _matching(pattern: str, paths: Sequence[str]) -> list[int]:
    return [index for index, path in enumerate(paths) if matches([pattern], path)]


def _warn_of_narrower_meaning(pattern: str) -> None:
    warnings.warn(
        f"When the optimizer's config was saved, {pattern!r} did not choose the nested model of "
        "that name, and it keeps that meaning. A new optimizer's pattern chooses the model.",
        stacklevel=2,
    )


class _Comparison(NamedTuple):
    """A way to compare paths: what must be equal, and how their numbers order equal ones."""

    look: Callable[[str], Hashable]
    order: Callable[[str], list[tuple[str, int]]]

    def lookalikes(
        self, paths: Sequence[str], paired: Collection[int], by_numbers: bool
    ) -> Lookalikes:
        indices = [index for index in range(len(paths)) if index not in paired]
        if by_numbers:
            indices.sort(key=lambda index: self.order(paths[index]))
        return lookalikes((index, self.look(paths[index])) for index in indices)
