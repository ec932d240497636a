"""The types that an argument can be declared with, and the check that each type implies."""

import dataclasses
import math
import numbers
import sys
import types
from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

from tfa_optreg.protocols import Value, Varying

# A type as it stands after the colon of a field.
Annotation: TypeAlias = Any


class Check:
    """Turns a value as it was typed into its clean form, or raises. It goes into `Annotated`."""

    def clean(self, name: str, value: Value) -> Value:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class InRange(Check):
    """A finite number between two bounds.

    Attributes:
        ends: A square bracket includes its bound, and a round one excludes it.
        varies: Whether a schedule, a callable or a variable may stand for the number.
        shapes_code: Whether compiled code depends on the value, as on a number of repetitions.
    """

    low: float = -math.inf
    high: float = math.inf
    ends: str = "[]"
    whole: bool = False
    varies: bool = False
    shapes_code: bool = False

    def clean(self, name: str, value: Value) -> Value:
        value = _as_python_number(value)
        is_layer = hasattr(value, "trainable_weights")  # It is callable, but no schedule.
        if self.varies and _can_vary(value) and not is_layer:
            return value
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be {self}. Received: {name}={value!r}")
        is_too_large = isinstance(value, int) and abs(value) > sys.float_info.max
        number = math.inf if is_too_large else float(value)
        if not self._allows(number):
            raise ValueError(f"{name} must be {self}. Received: {name}={value!r}")
        return int(number) if self.whole else number

    def _allows(self, number: float) -> bool:
        if not math.isfinite(number) or (self.whole and not number.is_integer()):
            return False
        is_high_enough = number >= self.low if self.ends[0] == "[" else number > self.low
        is_low_enough = number <= self.high if self.ends[1] == "]" else number < self.high
        return is_high_enough and is_low_enough

    def __str__(self) -> str:
        noun = "a whole number" if self.whole else "a number"
        alternatives = ", a schedule or a callable" if self.varies else ""
        return f"{noun}{self._bounds_in_words()}{alternatives}"

    def _bounds_in_words(self) -> str:
        has_low = self.low > -math.inf
        has_high = self.high < math.inf
        if has_low and has_high:
            return f" in {self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"
        if has_high:
            return f" <= {self.high:g}"
        if has_low:
            return f" >= {self.low:g}" if self.ends[0] == "[" else f" > {self.low:g}"
        return ""


def _as_python_number(value: Value) -> Value:
    """A NumPy scalar or a constant tensor as a Python number, and anything else as it is."""
    is_tensor = hasattr(value, "__array__") and hasattr(value, "numpy")
    if is_tensor and not hasattr(value, "assign"):
        value = value.numpy()
    is_scalar_array = getattr(value, "ndim", None) == 0 and hasattr(value, "item")
    return value.item() if is_scalar_array else value


def _can_vary(value: Value) -> bool:
    if isinstance(value, type):
        return False
    return callable(value) or getattr(value, "shape", None) == ()


class SmallPositive(Check):
    """An epsilon. Keras 2 and Addons read None and 0 as 1e-7; a true 0 would divide 0 by 0."""

    def clean(self, name: str, value: Value) -> float:
        number = InRange(0).clean(name, 0 if value is None else value)
        return float(number or 1e-7)


@dataclasses.dataclass(frozen=True)
class Dtype(Check):
    """One of some types, given by its name or as a library's own object."""

    choices: tuple[str, ...]

    def clean(self, name: str, value: Value) -> str:
        spelled = getattr(value, "name", getattr(value, "__name__", value))
        text = str(spelled).strip().lower().removeprefix("torch.")
        if text not in self.choices:
            raise _not_among(self.choices, name, value)
        return text


@dataclasses.dataclass(frozen=True)
class FlagOr(Check):
    """True, False or one word."""

    word: str

    def clean(self, name: str, value: Value) -> Value:
        if isinstance(value, str) and value.strip().lower() == self.word:
            return self.word
        if _as_python_number(value) not in (0, 1):
            raise TypeError(
                f'{name} must be True, False or "{self.word}". Received: {name}={value!r}'
            )
        return bool(value)


class AxisOrAxes(Check):
    """One axis or several, as a tuple."""

    def clean(self, name: str, value: Value) -> tuple[int, ...]:
        axes = value if isinstance(value, list | tuple) else [value]
        return tuple(clean(name, axis, int) for axis in axes)


# These three may vary during training, and reach `Rule.update` as scalar arrays.
Rate: TypeAlias = Annotated[Varying, InRange(0, varies=True)]
Fraction: TypeAlias = Annotated[Varying, InRange(0, 1, "[)", varies=True)]
Share: TypeAlias = Annotated[Varying, InRange(0, 1, varies=True)]

NonNegative: TypeAlias = Annotated[float, InRange(0)]
Positive: TypeAlias = Annotated[float, InRange(0, ends="(]")]
Epsilon: TypeAlias = Annotated[float, SmallPositive()]
Count: TypeAlias = Annotated[int, InRange(0, whole=True)]
Period: TypeAlias = Annotated[int, InRange(1, whole=True)]
Repeats: TypeAlias = Annotated[int, InRange(1, whole=True, shapes_code=True)]

# Reaches `Rule.update` as a key for the random functions of `ops`, which differs for each step
# and each variable.
Seed: TypeAlias = Annotated[Value, InRange(whole=True, shapes_code=True)]


def is_list_like(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def plain(value: Value) -> Value:
    """The value with dicts and lists in place of other libraries' containers, such as Hydra's."""
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map(plain, value))
    if is_list_like(value) and not isinstance(value, tuple):  # A named tuple keeps its class.
        return list(map(plain, value))
    return value


def clean(name: str, value: Value, annotation: Annotation) -> Value:
    """The argument `name` in the clean form that its annotation asks for. Raises if it has none."""
    origin = get_origin(annotation)
    parts = get_args(annotation)
    if origin is Annotated:
        plain_type, check, *_ = parts
        if isinstance(check, Check):
            return check.clean(name, value)
        return clean(name, value, plain_type)
    if origin in (Union, types.UnionType) and len(parts) == 2 and types.NoneType in parts:
        (other_type,) = (part for part in parts if part is not types.NoneType)
        return None if value is None else clean(name, value, other_type)
    if origin is Literal:
        return _clean_choice(name, value, parts)
    if origin is tuple:
        return _clean_tuple(name, value, annotation)
    if annotation is bool:
        return _clean_flag(name, value)
    if annotation in (int, float):
        return InRange(whole=annotation is int).clean(name, value)
    return _clean_hashable(name, value)


def _clean_choice(name: str, value: Value, choices: tuple[Value, ...]) -> Value:
    for choice in choices:
        if str(value).strip().lower() == str(choice).lower():
            return choice
    raise _not_among(choices, name, value)


def _not_among(choices: tuple[Value, ...], name: str, value: Value) -> ValueError:
    listed = ", ".join(map(repr, choices))
    return ValueError(f"{name} must be one of {listed}. Received: {name}={value!r}")


def _clean_tuple(name: str, value: Value, annotation: Annotation) -> tuple[Value, ...]:
    element_types = get_args(annotation)
    is_sequence = isinstance(value, list | tuple)
    if is_sequence and Ellipsis in element_types:
        element_types = element_types[:1] * len(value)
    if not is_sequence or len(value) != len(element_types):
        raise TypeError(f"{name} must be a {annotation}. Received: {name}={value!r}")
    pairs = zip(value, element_types, strict=True)
    return tuple(clean(name, element, element_type) for element, element_type in pairs)


def _clean_flag(name: str, value: Value) -> bool:
    if _as_python_number(value) not in (0, 1):
        raise TypeError(f"{name} must be True or False. Received: {name}={value!r}")
    return bool(value)


def _clean_hashable(name: str, value: Value) -> Hashable:
    """Compiled steps are looked up by their rule's arguments, so each must be hashable."""
    if isinstance(value, list):
        value = tuple(value)
    if not isinstance(value, Hashable):
        raise TypeError(
            f"{name} must be hashable, such as a number, string or tuple. "
            f"Received: {name}={value!r}"
        )
    return value
