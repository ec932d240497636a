"""Selectors, by which an argument chooses variables: patterns, or the layers and variables."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, TypeAlias

from tfa_optreg.checks import Annotation, AxisOrAxes, Check, Rate, clean
from tfa_optreg.protocols import Layer, Value, Variable


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Variables that were given as themselves, or as the layers and models that hold them."""

    holders: tuple[Layer | Variable, ...]

    def variables(self) -> list[Variable]:
        """Read anew each time, because a layer may not be built yet."""
        found: list[Variable] = []
        for holder in self.holders:
            found += getattr(holder, "weights", [holder])
        return found


# A string is a pattern: a regular expression that is searched in a variable's path.
Selector: TypeAlias = str | Selection


class VariablePath(str):
    """A variable's path, with what else a selector or a rule may ask about the variable.

    Attributes:
        selections: Those that the variable is in.
        layer: The class of its layer, if that is known.
    """

    selections: frozenset[Selection] = frozenset()
    layer: type | None = None


def matches(selectors: Iterable[Selector], path: str) -> bool:
    """Whether any of the selectors chooses the variable with this path."""
    for selector in selectors:
        if isinstance(selector, str):
            if re.search(selector, path):
                return True
        elif selector in getattr(path, "selections", ()):
            return True
    return False


def as_selector(name: str, value: Value) -> Selector:
    """A pattern, a layer, a model, a variable or a list of the last three, in its clean form."""
    if isinstance(value, Selection):
        return value
    holders = tuple(value) if isinstance(value, list | tuple) else (value,)
    if all(map(_holds_weights, holders)):
        return Selection(holders)
    return _as_pattern(name, value)


def _holds_weights(value: object) -> bool:
    return hasattr(value, "assign") or hasattr(type(value), "weights")


def _as_pattern(name: str, given: object) -> str:
    if isinstance(given, re.Pattern):
        ignores_case = given.flags & re.IGNORECASE
        return f"(?i:{given.pattern})" if ignores_case else str(given.pattern)
    if not isinstance(given, str):
        raise TypeError(
            f"{name} takes regular expressions as strings, layers, models and variables. "
            f"Received: {given!r}"
        )
    pattern = given.strip()
    if not pattern:
        raise ValueError(
            f"{name} has an empty pattern, which would match every variable. Use '.*' for that."
        )
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{name} has an invalid regular expression, {given!r}: {error}") from None
    return re.sub(r":0\$?$", "$", pattern)  # Keras 2's variable names end in ":0"; paths do not.


class Selecting(Check):
    """The check of an argument that chooses variables."""


class _SelectorList(Selecting):
    """None, one selector or several, as a tuple."""

    def clean(self, name: str, value: Value) -> tuple[Selector, ...]:
        if value is None:
            return ()
        is_one = isinstance(value, str | Mapping) or _holds_weights(value)
        parts = value if isinstance(value, Iterable) and not is_one else [value]
        return tuple(as_selector(name, part) for part in parts)


@dataclasses.dataclass(frozen=True)
class _SelectorDict(Selecting):
    """A dict from selectors to values, as a tuple of pairs.

    Configs hold the pairs too, because a file need not keep the order of a dict's keys.
    """

    value_type: Annotation
    value_noun: str

    def clean(self, name: str, value: Value) -> tuple[tuple[Selector, Value], ...]:
        if value is None:
            return ()
        pairs = list(value.items()) if isinstance(value, Mapping) else value
        if not isinstance(pairs, list | tuple) or not all(map(_is_pair, pairs)):
            raise TypeError(
                f"{name} must be a dict from pattern to {self.value_noun}. "
                f"Received: {name}={value!r}"
            )
        return tuple(self._clean_pair(name, key, part) for key, part in pairs)

    def _clean_pair(self, name: str, key: Value, value: Value) -> tuple[Selector, Value]:
        return as_selector(name, key), clean(f"{name}[{key!r}]", value, self.value_type)


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


Selectors: TypeAlias = Annotated[Value, _SelectorList()]
FactorBySelector: TypeAlias = Annotated[Value, _SelectorDict(Rate, "factor")]
AxesBySelector: TypeAlias = Annotated[Value, _SelectorDict(Annotated[Value, AxisOrAxes()], "axes")]
