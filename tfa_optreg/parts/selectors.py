"""Selectors, by which an argument chooses variables, and what each of them chooses."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, TypeAlias, cast

from tfa_optreg import ops
from tfa_optreg.checks import Annotation, AxisOrAxes, Check, Rate, clean
from tfa_optreg.parts import anatomy
from tfa_optreg.parts.anatomy import Anatomy
from tfa_optreg.parts.paths import path_of, path_of_whole
from tfa_optreg.protocols import Layer, Value, Variable
from tfa_optreg.text import suggestion

HEAD = "@head"
_ROLES = {
    "@matrices": "matrix",
    "@embeddings": "embedding",
    "@norms": "norm",
    "@biases": "bias",
    "@adapters": "adapter",
}
ROLE_SELECTORS = (*_ROLES, HEAD)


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


@dataclasses.dataclass(frozen=True)
class LayerClass:
    """The variables inside the layers of a class.

    Attributes:
        cls: None if only its name is known, as in a config.
    """

    name: str
    cls: type | None = None

    def is_among(self, classes: Iterable[type]) -> bool:
        bases = [base for cls in classes for base in cls.__mro__]
        if self.cls is not None:
            return self.cls in bases
        return any(base.__name__.lower() == self.name.lower() for base in bases)


@dataclasses.dataclass(frozen=True)
class Predicate:
    """The variables for which a function is true."""

    function: Callable[[Variable], object]


@dataclasses.dataclass(frozen=True)
class AnyOf:
    """A list of selectors in the place of one."""

    parts: tuple["Selector", ...]


# A string is one of `ROLE_SELECTORS`, or else a pattern: a regular expression that is searched in
# a variable's path, and that may name a model around the variable.
Selector: TypeAlias = str | Selection | LayerClass | Predicate | AnyOf


class VariablePath(str):
    """A variable's path, with what else a selector or a rule may ask about the variable.

    Attributes:
        anatomy: What it is.
        selections: Those that it is in.
        knows_model: Whether the optimizer that asks knows its model.
        nested: Its path from each named model that it is nested in, the outermost first, such as
            "backbone/dense/kernel".
        has_former_defaults: See `Surroundings`.
    """

    variable: Variable
    anatomy: Anatomy
    selections: frozenset[Selection] = frozenset()
    knows_model: bool = False
    nested: tuple[str, ...] = ()
    has_former_defaults: bool = False


def without_model(variable: Variable) -> VariablePath:
    """The path of a variable of which nothing is known but its names and its shape."""
    path = VariablePath(path_of(variable))
    path.variable = variable
    path.anatomy = anatomy.from_path(path_of_whole(variable), ops.shape(variable))
    return path


def for_patterns(path: str, nested: Iterable[str]) -> VariablePath:
    """A path without a variable, which only patterns can be matched against."""
    found = VariablePath(path)
    found.nested = tuple(nested)
    return found


def is_chosen(selectors: Iterable[Selector], variable: Variable) -> bool:
    """`matches`, for a caller that has no optimizer of ours to ask for the variable's path."""
    path = without_model(variable)
    selections = [each for each in flattened(selectors) if isinstance(each, Selection)]
    path.selections = frozenset(
        each for each in selections if id(variable) in map(id, each.variables())
    )
    return matches(selectors, path)


def anatomy_at(path: str, shape: tuple[int, ...]) -> Anatomy:
    """`path.anatomy`, or a guess for a plain string, as a rule's own test may give."""
    return path.anatomy if isinstance(path, VariablePath) else anatomy.from_path(path, shape)


# What they choose


def matches(selectors: Iterable[Selector], path: str) -> bool:
    """Whether any of the selectors chooses the variable with this path."""
    return any(_chooses(selector, path) for selector in flattened(selectors))


def first_match(pairs: Iterable[tuple[Selector, Value]], path: str) -> Value:
    """The value beside the first selector that chooses the variable, or None."""
    return next((value for selector, value in pairs if matches([selector], path)), None)


def _chooses(selector: Selector, path: str) -> bool:
    if is_pattern(selector):
        return _is_found(str(selector), path)
    if not isinstance(path, VariablePath):
        return False
    if isinstance(selector, Selection):
        return selector in path.selections
    if isinstance(selector, Predicate):
        return bool(selector.function(path.variable))
    if isinstance(selector, LayerClass):
        if not path.knows_model:
            raise ValueError(
                f"Only a model can tell which variables are in a {selector.name}, and this "
                "optimizer knows none. Compile the model with it before it is built, or give the "
                "layers themselves."
            )
        return selector.is_among(path.anatomy.layers)
    if selector == HEAD:
        return path.anatomy.is_in_head
    return path.anatomy.role == _ROLES[str(selector)]


def _is_found(pattern: str, path: str) -> bool:
    nested = path.nested if isinstance(path, VariablePath) else ()
    if "(?!" in pattern or "(?<!" in pattern:
        # What it rules out is missing from some of the paths, so only one of them may count.
        spelled_out = [each for each in nested if model_name_in(each) in pattern]
        return bool(re.search(pattern, spelled_out[0] if spelled_out else path))
    return bool(re.search(pattern, path)) or any(_names_model(pattern, each) for each in nested)


def _names_model(pattern: str, nested_path: str) -> bool:
    """The match must cover the name up to its number, or "dense" would choose "densenet121"."""
    name = model_name_in(nested_path).rstrip("_0123456789")
    flags = re.compile(pattern).flags
    without_flags = re.sub(r"^(\(\?[a-zA-Z]+\))+", "", pattern)  # A group cannot hold those.
    past_the_name = f"(?:{without_flags})(?<=.{{{len(name)}}})"
    return bool(re.match(past_the_name, nested_path, flags))


def model_name_in(nested_path: str) -> str:
    return nested_path.partition("/")[0]


def flattened(selectors: Iterable[Selector]) -> Iterator[Selector]:
    """The selectors, with the parts of each `AnyOf` in its place."""
    for selector in selectors:
        if isinstance(selector, AnyOf):
            yield from flattened(selector.parts)
        else:
            yield selector


def is_pattern(selector: Selector) -> bool:
    return isinstance(selector, str) and selector not in ROLE_SELECTORS


def asks_for_anatomy(selector: Selector) -> bool:
    return isinstance(selector, LayerClass) or selector in ROLE_SELECTORS


def in_words(selector: Selector) -> str:
    """As a message or a summary names it."""
    if isinstance(selector, str):
        return repr(selector)
    if isinstance(selector, AnyOf):
        return f"[{', '.join(map(in_words, selector.parts))}]"
    if isinstance(selector, LayerClass):
        return f"the class {selector.name}"
    if isinstance(selector, Predicate):
        return f"the function {getattr(selector.function, '__name__', selector.function)}"
    names = [path_of(cast(Variable, holder)) for holder in selector.holders]  # A layer has one too.
    more = f" and {len(names) - 2} more" if len(names) > 2 else ""
    return f"<{', '.join(names[:2])}{more}>"


# From what users give


def as_selector(name: str, value: Value) -> Selector:
    """Anything that may choose variables for the argument `name`, in its clean form."""
    if isinstance(value, Selection | LayerClass | Predicate | AnyOf):
        return value
    holders = tuple(value) if isinstance(value, list | tuple) else (value,)
    if all(map(_holds_weights, holders)):
        return Selection(holders)
    if isinstance(value, list | tuple):
        return AnyOf(tuple(as_selector(name, part) for part in value))
    if isinstance(value, type):
        return _as_layer_class(name, value)
    if callable(value):
        return Predicate(value)
    if isinstance(value, str) and re.fullmatch(r"\s*@\s*\w+\s*", value):
        return _as_role(name, value)
    return _as_pattern(name, value)


def _holds_weights(value: object) -> bool:
    if isinstance(value, type):
        return False
    return hasattr(value, "assign") or hasattr(type(value), "weights")


def _as_layer_class(name: str, cls: type) -> LayerClass:
    if not hasattr(cls, "weights"):
        raise TypeError(f"A class in {name} must be that of a layer. Received: {cls!r}")
    return LayerClass(cls.__name__, cls)


def _as_role(name: str, given: str) -> str:
    role = "".join(given.lower().split())
    if role in ROLE_SELECTORS:
        return role
    hint = suggestion(role, ROLE_SELECTORS)
    raise ValueError(
        f"{name} has an unknown role, {given!r}.{hint} The roles are {', '.join(ROLE_SELECTORS)}. "
        "In a pattern, write [@] for that character."
    )


def _as_pattern(name: str, given: object) -> str:
    if isinstance(given, re.Pattern):
        ignores_case = given.flags & re.IGNORECASE
        return f"(?i:{given.pattern})" if ignores_case else str(given.pattern)
    if not isinstance(given, str):
        raise TypeError(
            f"{name} takes regular expressions as strings, roles such as '@norms', layers, models, "
            f"variables, layer classes and functions of a variable. Received: {given!r}"
        )
    pattern = given.strip()
    if not pattern:
        raise ValueError(
            f"{name} has an empty pattern, which would match every variable. Use '.*' for that."
        )
    if any(role in pattern for role in ROLE_SELECTORS):
        raise ValueError(f"{name} has a role inside the pattern {given!r}. Give a list of them.")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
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
class SelectorDict(Selecting):
    """A dict from selectors to values, as a tuple of pairs.

    Configs hold the pairs too, because a file need not keep the order of a dict's keys.
    """

    value_type: Annotation
    value_noun: str

    def clean(self, name: str, value: Value) -> tuple[tuple[Selector, Value], ...]:
        if value is None:
            return ()
        pairs = list(value.items()) if isinstance(value, Mapping) else value
        if not isinstance(pairs, list | tuple) or not all(map(is_pair, pairs)):
            raise TypeError(
                f"{name} must be a dict from selector to {self.value_noun}, or a list of such "
                f"pairs. Received: {name}={value!r}"
            )
        return tuple(self._clean_pair(name, key, part) for key, part in pairs)

    def _clean_pair(self, name: str, key: Value, value: Value) -> tuple[Selector, Value]:
        return as_selector(name, key), clean(f"{name}[{key!r}]", value, self.value_type)


def is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


class _Arguments(Check):
    """A dict of arguments. `Settings` knows which there are, and checks their values."""

    def clean(self, name: str, value: Value) -> dict[str, Value]:
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict of arguments. Received: {value!r}")
        return dict(value)


Selectors: TypeAlias = Annotated[Value, _SelectorList()]
FactorBySelector: TypeAlias = Annotated[Value, SelectorDict(Rate, "factor")]
AxesBySelector: TypeAlias = Annotated[Value, SelectorDict(Annotated[Value, AxisOrAxes()], "axes")]
ArgumentsBySelector: TypeAlias = Annotated[
    Value, SelectorDict(Annotated[Value, _Arguments()], "arguments")
]
