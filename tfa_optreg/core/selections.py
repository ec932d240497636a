"""Makes patterns, layers and groups in a config mean the same variables after a reload.

A config that chooses variables also lists the paths of all known ones, and saves a selection as places in that list.
"""

import dataclasses
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tfa_optreg.core import identity
from tfa_optreg.core.runtime import path_of
from tfa_optreg.rules.arguments import Chosen, matches

PATHS = "variable_paths"
IN_MODEL_ORDER = "paths_in_model_order"
UNDECAYED = "undecayed_variables"
CONFIG_KEYS = (PATHS, IN_MODEL_ORDER, UNDECAYED)


class Listing(NamedTuple):
    """The paths in a config, and whether their order is that of a model's structure. Format 2 does not say."""

    paths: tuple[str, ...] = ()
    in_model_order: bool | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Listing":
        return cls(tuple(map(str, config.get(PATHS, ()))), config.get(IN_MODEL_ORDER))

    def config(self) -> dict[str, Any]:
        order = {} if self.in_model_order is None else {IN_MODEL_ORDER: self.in_model_order}
        return {PATHS: list(self.paths), **order} if self.paths else {}


@dataclasses.dataclass(frozen=True, eq=False)
class Unresolved(Chosen):
    """A selection from a config, until the variables are known."""

    places: tuple[int, ...] = ()


def exactly(path: str) -> str:
    """A pattern for one path, as Addons' specs of groups list them."""
    return f"^{re.escape(path.removesuffix(':0'))}$"


def saved(selector: Any, known: Sequence[Any], key: Callable[[Any], Hashable]) -> Any:
    if isinstance(selector, Unresolved):
        return {"variables": list(selector.places)}
    if isinstance(selector, Chosen):
        keys = set(map(key, selector.variables()))
        return {
            "variables": [place for place, variable in enumerate(known) if key(variable) in keys]
        }
    return selector


def loaded(value: Any) -> Any:
    """A value from a config, with an `Unresolved` for each selection in it."""
    if isinstance(value, dict) and set(value) == {"variables"}:
        return Unresolved((), tuple(map(int, value["variables"])))
    return [loaded(part) for part in value] if type(value) is list else value


def chosen_paths(selectors: Sequence[Any], paths: Sequence[str]) -> list[str]:
    """Those of a config's paths that its selectors choose."""
    places = {
        place
        for selector in selectors
        if isinstance(selector, Unresolved)
        for place in selector.places
    }
    patterns = [selector for selector in selectors if isinstance(selector, str)]
    return [path for place, path in enumerate(paths) if place in places or matches(patterns, path)]


def resolver(
    listing: Listing, variables: Sequence[Any], automatic: Collection[str] | None
) -> Callable[[Any], Any]:
    """A function that gives a selector from a config its meaning among the present variables.

    Args:
        listing: The config's paths.
        variables: The present ones; those of a model in the order of its structure.
        automatic: The automatic names of the model's layers, or None without a model.
    """
    paths, present = listing.paths, list(map(path_of, variables))
    by_place = _pairs(paths, present, automatic, by_place=True)
    by_number = _pairs(paths, present, automatic, by_place=False)
    knows_model = automatic is not None
    pairs = by_place if knows_model and listing.in_model_order else by_number
    is_in_doubt = knows_model and listing.in_model_order is None

    def chosen(selector: Any, pairs: identity.Pairs) -> list[int]:
        if isinstance(selector, Unresolved):
            return sorted(index for index, place in pairs.items() if place in selector.places)
        earlier = [
            paths[pairs[index]] if index in pairs else path for index, path in enumerate(present)
        ]
        return [index for index, path in enumerate(earlier) if re.search(selector, path)]

    def chosen_as_written(pattern: str) -> list[int]:
        return [index for index, path in enumerate(present) if re.search(pattern, path)]

    def resolve(selector: Any) -> Any:
        if not isinstance(selector, Unresolved | str):
            return selector
        indices = chosen(selector, pairs)
        if is_in_doubt and indices != chosen(selector, by_place):
            warnings.warn(
                "The optimizer's config chooses among layers with automatic names, whose order has changed. "
                f"It is taken to mean {[present[index] for index in indices[:5]]}. Check optimizer.summary().",
                stacklevel=2,
            )
        if isinstance(selector, str) and indices == chosen_as_written(selector):
            return selector
        if isinstance(selector, Unresolved) and selector.places and not indices:
            lost = chosen_paths([selector], paths)
            warnings.warn(
                f"The optimizer's config chooses {lost[:5]}, which cannot be found here.",
                stacklevel=2,
            )
        return Chosen(tuple(variables[index] for index in indices))

    return resolve


def _pairs(
    saved: Sequence[str], present: Sequence[str], automatic: Collection[str] | None, by_place: bool
) -> identity.Pairs:
    """Pairs paths that look alike, by their places or else by the numbers in their names."""

    def without_automatic_numbers(path: str) -> Hashable:
        parts = [(part, identity.numbered(part)[0]) for part in path.split("/")]
        return tuple(
            stem if automatic is None or stem.replace("_", "").lower() in automatic else part
            for part, stem in parts
        )

    def end_without_numbers(path: str) -> Hashable:
        # A model's own name is in its variables' paths only if they were made during its call.
        return tuple(identity.numbered(part)[0] for part in path.split("/")[-2:])

    def whole(path: str) -> Hashable:
        return path

    def groups(
        paths: Sequence[str], taken: Collection[int], likeness: Callable[[str], Hashable]
    ) -> Any:
        indices = [index for index in range(len(paths)) if index not in taken]
        if not by_place:
            # A reload keeps the outer layers' names, and makes the inner ones anew. So the outer ones count first.
            from_the_end = -1 if likeness is end_without_numbers else 1
            indices.sort(
                key=lambda index: list(
                    map(identity.numbered, paths[index].split("/")[::from_the_end])
                )
            )
        return identity.grouped((index, likeness(paths[index])) for index in indices)

    pairs: identity.Pairs = {}
    for likeness in (without_automatic_numbers, end_without_numbers, whole):
        pairs |= identity.pair_groups(
            groups(saved, set(pairs.values()), likeness), groups(present, pairs, likeness)
        )
    return pairs
