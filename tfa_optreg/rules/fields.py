"""Dataclasses whose fields are checked arguments, and what their annotations tell about those."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, get_args, get_type_hints

from tfa_optreg.checks import Annotation, Check, InRange, Rate, Seed, SmallPositive, clean
from tfa_optreg.parts.selectors import Selecting, SelectorDict
from tfa_optreg.protocols import Value

Answer = TypeVar("Answer")


def cached(function: Callable[..., Answer]) -> Callable[..., Answer]:
    """`functools.cache`, in a form that mypy lets take a dataclass as an argument."""
    return functools.cache(function)


@dataclasses.dataclass(frozen=True)
class Checked:
    """A frozen dataclass that checks and cleans its fields by their annotations."""

    def __post_init__(self) -> None:
        for name, annotation in annotations(type(self)).items():
            object.__setattr__(self, name, clean(name, getattr(self, name), annotation))


Instance = TypeVar("Instance", bound=Checked)


def unchecked_copy(original: Instance, /, **attributes: Value) -> Instance:
    """A copy with other or further attributes, which may be arrays."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **attributes)
    return copy


def with_facts(original: Instance, facts: Mapping[str, Hashable]) -> Instance:
    """A copy with further attributes. Raises unless they are hashable."""
    cleaned = {name: clean(name, fact, Hashable) for name, fact in facts.items()}
    return unchecked_copy(original, **cleaned)


def values(instance: Checked) -> dict[str, Value]:
    return {name: getattr(instance, name) for name in annotations(type(instance))}


@cached
def annotations(cls: Any) -> dict[str, Annotation]:
    """Each argument's annotation. A rate or a decay that is declared as `float` may still vary."""
    hints = get_type_hints(cls, include_extras=True)
    found = {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}
    for name in ("learning_rate", "weight_decay"):
        if found.get(name) is float:
            found[name] = Rate
    return found


@cached
def varying(cls: type) -> tuple[str, ...]:
    """The arguments that may change from step to step."""
    return _having(cls, lambda check: getattr(check, "varies", False))


@cached
def fixed_numbers(cls: type) -> tuple[str, ...]:
    """The numbers that stay as they are given, and that do not shape the code."""
    return _having(cls, _is_fixed_number)


@cached
def selecting(cls: type) -> tuple[str, ...]:
    """The arguments that choose variables."""
    return tuple(
        name
        for name, annotation in annotations(cls).items()
        if any(isinstance(part, Selecting) for part in get_args(annotation))
    )


@cached
def by_selector(cls: type) -> tuple[str, ...]:
    """Those among them that give a value for each selector."""
    return _having(cls, lambda check: isinstance(check, SelectorDict))


@cached
def seeds(cls: type) -> tuple[str, ...]:
    """The arguments that seed random numbers."""
    return tuple(name for name, annotation in annotations(cls).items() if annotation is Seed)


def _is_fixed_number(check: Check) -> bool:
    if isinstance(check, InRange):
        return not check.varies and not check.shapes_code
    return isinstance(check, SmallPositive)


def _having(cls: type, is_wanted: Callable[[Check], bool]) -> tuple[str, ...]:
    """The arguments that have a wanted check."""
    found = annotations(cls).items()
    return tuple(name for name, annotation in found if any(map(is_wanted, _checks_in(annotation))))


def _checks_in(annotation: Annotation) -> list[Check]:
    if isinstance(annotation, Check):
        return [annotation]
    return [check for part in get_args(annotation) for check in _checks_in(part)]
