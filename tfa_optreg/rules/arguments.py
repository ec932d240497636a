"""The kinds of argument that a rule can declare, and the checks that each kind implies."""

import dataclasses
import functools
import math
import numbers
import re
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin, get_type_hints

from typing_extensions import Self

Answer = TypeVar("Answer")


class Check:
    """Turns a value as typed into its clean form, or raises."""

    def clean(self, name: str, value: Any) -> Any:
        raise NotImplementedError


def _plain(value: Any) -> Any:
    """A NumPy scalar or constant tensor as a Python number; anything else as it is."""
    if hasattr(value, "__array__") and hasattr(value, "numpy") and not hasattr(value, "assign"):
        value = value.numpy()
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


@dataclasses.dataclass(frozen=True)
class Number(Check):
    """A finite number in a range. One that `varies` may also be a schedule, a callable or a variable."""

    low: float = -math.inf
    high: float = math.inf
    ends: str = "[]"
    whole: bool = False
    varies: bool = False
    shapes_code: bool = False  # Whether compiled code depends on the value, as on a number of repetitions.

    def __str__(self) -> str:
        text = "a whole number" if self.whole else "a number"
        if self.low == -math.inf and self.high < math.inf:
            text += f" <= {self.high:g}"
        elif self.high < math.inf:
            text += f" in {self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"
        elif self.low > -math.inf:
            text += f" {'>=' if self.ends[0] == '[' else '>'} {self.low:g}"
        return text + (", a schedule or a callable" if self.varies else "")

    def clean(self, name: str, value: Any) -> Any:
        value = _plain(value)
        if self.varies and not isinstance(value, type) and (callable(value) or getattr(value, "shape", None) == ()):
            return value
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be {self}. Received: {name}={value!r}")
        number = float(value)
        excluded = [end for end, bracket in zip((self.low, self.high), self.ends, strict=True) if bracket in "()"]
        in_range = math.isfinite(number) and self.low <= number <= self.high and number not in excluded
        if not in_range or (self.whole and not number.is_integer()):
            raise ValueError(f"{name} must be {self}. Received: {name}={value!r}")
        return int(number) if self.whole else number


class _Epsilon(Check):
    def clean(self, name: str, value: Any) -> float:
        # Keras 2 and Addons read None and 0 as Keras's own epsilon; a true 0 would divide 0 by 0.
        return float(Number(0).clean(name, 0 if value is None else value) or 1e-7)


@dataclasses.dataclass(frozen=True, eq=False)
class Chosen:
    """Variables given as themselves, or as the layers and models that hold them, in place of a pattern."""

    holders: tuple[Any, ...]

    def variables(self) -> list[Any]:
        """Read anew each time, because a layer may not be built yet."""
        return [variable for holder in self.holders for variable in getattr(holder, "weights", [holder])]


class Path(str):
    """A variable's path, which knows the selections that the variable is in, and the class of its layer."""

    chosen_by: frozenset[Chosen] = frozenset()
    layer: type | None = None


class _Axes(Check):
    def clean(self, name: str, value: Any) -> tuple[int, ...]:
        return tuple(clean(name, axis, int) for axis in (value if isinstance(value, list | tuple) else [value]))


@dataclasses.dataclass(frozen=True)
class Dtype(Check):
    """One of some types, by its name or as a library's own object."""

    choices: tuple[str, ...]

    def clean(self, name: str, value: Any) -> str:
        text = str(getattr(value, "name", getattr(value, "__name__", value))).strip().lower().removeprefix("torch.")
        if text not in self.choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, self.choices))}. Received: {name}={value!r}")
        return text


class _Patterns(Check):
    def clean(self, name: str, value: Any) -> tuple[str | Chosen, ...]:
        if value is None:
            return ()
        several = isinstance(value, Iterable) and not isinstance(value, str | Mapping) and not _holds_weights(value)
        return tuple(selector(name, part) for part in (value if several else [value]))


@dataclasses.dataclass(frozen=True)
class _BySelector(Check):
    """A dict from patterns, layers or variables to values of one kind."""

    kind: Any
    noun: str

    def clean(self, name: str, value: Any) -> tuple[tuple[str | Chosen, Any], ...]:
        # Configs hold pairs, as a file need not keep the order of a dict's keys.
        pairs = list(value.items()) if isinstance(value, Mapping) else [] if value is None else value
        if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
            raise TypeError(f"{name} must be a dict from pattern to {self.noun}. Received: {name}={value!r}")
        return tuple((selector(name, key), clean(f"{name}[{key!r}]", part, self.kind)) for key, part in pairs)


def _holds_weights(value: Any) -> bool:
    return hasattr(value, "assign") or hasattr(type(value), "weights")


def selector(name: str, value: Any) -> str | Chosen:
    """A pattern in its clean form, or a layer, a model, a variable or a list of them as a `Chosen`."""
    if isinstance(value, Chosen):
        return value
    holders = tuple(value) if isinstance(value, list | tuple) else (value,)
    return Chosen(holders) if all(map(_holds_weights, holders)) else _pattern(name, value)


def _pattern(name: str, pattern: Any) -> str:
    if isinstance(pattern, re.Pattern):
        return f"(?i:{pattern.pattern})" if pattern.flags & re.IGNORECASE else str(pattern.pattern)
    if not isinstance(pattern, str):
        raise TypeError(
            f"{name} takes regular expressions as strings, layers, models and variables. Received: {pattern!r}"
        )
    if not pattern.strip():
        raise ValueError(f"{name} has an empty pattern, which would match every variable. Use '.*' for that.")
    try:
        re.compile(pattern.strip())
    except re.error as error:
        raise ValueError(f"{name} has an invalid regular expression, {pattern!r}: {error}") from None
    return re.sub(r":0\$?$", "$", pattern.strip())  # Keras 2's variable names end in ":0"; paths do not.


def matches(selectors: Iterable[str | Chosen], path: str) -> bool:
    return any(re.search(s, path) if isinstance(s, str) else s in getattr(path, "chosen_by", ()) for s in selectors)


# These three may vary during training, and reach `Rule.update` as scalar arrays.
Rate: TypeAlias = Annotated[Any, Number(0, varies=True)]
Fraction: TypeAlias = Annotated[Any, Number(0, 1, "[)", varies=True)]
Share: TypeAlias = Annotated[Any, Number(0, 1, varies=True)]

NonNegative: TypeAlias = Annotated[float, Number(0)]
Positive: TypeAlias = Annotated[float, Number(0, ends="(]")]
Epsilon: TypeAlias = Annotated[float, _Epsilon()]
Count: TypeAlias = Annotated[int, Number(0, whole=True)]
Period: TypeAlias = Annotated[int, Number(1, whole=True)]
Patterns: TypeAlias = Annotated[Any, _Patterns()]
Factors: TypeAlias = Annotated[Any, _BySelector(Rate, "factor")]
AxesByPattern: TypeAlias = Annotated[Any, _BySelector(Annotated[Any, _Axes()], "axes")]
Repeats: TypeAlias = Annotated[int, Number(1, whole=True, shapes_code=True)]

# Reaches `Rule.update` as a key for the random functions of `ops`, which differs for each step and variable.
Seed: TypeAlias = Annotated[Any, Number(whole=True, shapes_code=True)]


def clean(name: str, value: Any, kind: Any) -> Any:
    """`value` in the clean form of the annotation `kind`."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return parts[1].clean(name, value) if isinstance(parts[1], Check) else clean(name, value, parts[0])
    if origin in (Union, types.UnionType) and len(parts) == 2 and types.NoneType in parts:
        return None if value is None else clean(name, value, next(p for p in parts if p is not types.NoneType))
    if origin is Literal:
        for choice in parts:
            if str(value).strip().lower() == str(choice).lower():
                return choice
        raise ValueError(f"{name} must be one of {', '.join(map(repr, parts))}. Received: {name}={value!r}")
    if origin is tuple:
        kinds = parts[:1] * len(value) if Ellipsis in parts and isinstance(value, list | tuple) else parts
        if not isinstance(value, list | tuple) or len(value) != len(kinds):
            raise TypeError(f"{name} must be a {kind}. Received: {name}={value!r}")
        return tuple(clean(name, item, item_kind) for item, item_kind in zip(value, kinds, strict=True))
    if kind is bool:
        if _plain(value) not in (0, 1):
            raise TypeError(f"{name} must be True or False. Received: {name}={value!r}")
        return bool(value)
    if kind in (int, float):
        return Number(whole=kind is int).clean(name, value)
    value = tuple(value) if isinstance(value, list) else value
    if not isinstance(value, Hashable):  # Compiled steps are looked up by their rule's arguments.
        raise TypeError(f"{name} must be hashable, such as a number, string or tuple. Received: {name}={value!r}")
    return value


def cached(function: Callable[..., Answer]) -> Callable[..., Answer]:
    """`functools.cache`, in a form whose type admits dataclasses' classes."""
    return functools.cache(function)


@cached
def kinds(cls: type) -> dict[str, Any]:
    """Each argument's annotation. A rate or a decay declared as a plain float may still vary."""
    hints = get_type_hints(cls, include_extras=True)
    names = [field.name for field in dataclasses.fields(cls) if field.init]
    return {n: Rate if n in ("learning_rate", "weight_decay") and hints[n] is float else hints[n] for n in names}


def _checks(kind: Any) -> list[Any]:
    return [kind] if isinstance(kind, Check) else [check for part in get_args(kind) for check in _checks(part)]


@cached
def varying(cls: type) -> tuple[str, ...]:
    """The arguments that may change from step to step."""
    return tuple(n for n, kind in kinds(cls).items() if any(getattr(c, "varies", False) for c in _checks(kind)))


@cached
def constants(cls: type) -> tuple[str, ...]:
    """The fixed numbers that one of our own rules can take as arrays, so that other values need no new code."""
    if not cls.__module__.startswith(f"{__package__}."):
        return ()
    return tuple(
        name
        for name, kind in kinds(cls).items()
        for check in _checks(kind)
        if isinstance(check, _Epsilon) or (isinstance(check, Number) and not (check.varies or check.shapes_code))
    )


@cached
def seeds(cls: type) -> tuple[str, ...]:
    return tuple(name for name, kind in kinds(cls).items() if kind is Seed)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A frozen dataclass that checks and cleans its fields by their annotations."""

    def __post_init__(self) -> None:
        for name, kind in kinds(type(self)).items():
            object.__setattr__(self, name, clean(name, getattr(self, name), kind))

    def _with(self, **values: Any) -> Self:
        """A copy with other values, unchecked."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **values)
        return copy


@cached
def selecting(cls: type) -> tuple[str, ...]:
    """The arguments that choose variables."""
    return tuple(name for name, kind in kinds(cls).items() if kind in (Patterns, Factors, AxesByPattern))
