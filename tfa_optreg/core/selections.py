"""Makes patterns, layers and groups in a config mean the same variables after a reload.

A config that chooses variables also lists the paths of all known ones, and saves a selection as places in that list.
"""

import dataclasses
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tfa_optreg.core import identity
from tfa_optreg.core.runtime import path_of
from tfa_optreg.rules.arguments import Chosen

PATHS = "variable_paths"
UNDECAYED = "undecayed_variables"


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
        return {"variables": [place for place, variable in enumerate(known) if key(variable) in keys]}
    return selector


def loaded(value: Any) -> Any:
    """A value from a config, with an `Unresolved` for each selection in it."""
    if isinstance(value, dict) and set(value) == {"variables"}:
        return Unresolved((), tuple(map(int, value["variables"])))
    return [loaded(part) for part in value] if type(value) is list else value


def resolver(paths: Sequence[str], variables: Sequence[Any]) -> Callable[[Any], Any]:
    """A function that gives a selector from a config its meaning among the present variables."""
    present = list(map(path_of, variables))
    pairs = identity.pair_by_name(*(dict(enumerate(identity.names(side))) for side in (paths, present)))
    taken = set(pairs.values())
    for index, path in enumerate(present):
        if index not in pairs and paths.count(path) == present.count(path) == 1 and paths.index(path) not in taken:
            pairs[index] = paths.index(path)

    def resolve(selector: Any) -> Any:
        if isinstance(selector, Unresolved):
            indices = [index for index, place in pairs.items() if place in selector.places]
            if selector.places and not indices:
                lost = [path for place, path in enumerate(paths) if place in selector.places]
                warnings.warn(f"The optimizer's config chooses {lost[:5]}, which cannot be found here.", stacklevel=2)
        elif isinstance(selector, str):
            earlier = [paths[pairs[index]] if index in pairs else path for index, path in enumerate(present)]
            indices, now = (
                [i for i, path in enumerate(side) if re.search(selector, path)] for side in (earlier, present)
            )
            if indices == now:
                return selector
        else:
            return selector
        return Chosen(tuple(variables[index] for index in indices))

    return resolve
