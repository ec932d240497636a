"""The option `transforms`: its clean form, from what users give."""

from collections.abc import Mapping
from typing import Annotated, Literal, TypeAlias

from tfa_optreg import fields
from tfa_optreg.checks import Check, clean
from tfa_optreg.protocols import Value
from tfa_optreg.transforms import naming
from tfa_optreg.transforms.base import HOOKS, Transform, has_hook
from tfa_optreg.transforms.low_rank import LowRank

_DEFAULT_VARIABLES = Literal["all", "all outside the head", "matrices", "matrices outside the head"]


class _TransformList(Check):
    """None, one transform or several, as a tuple."""

    def clean(self, name: str, value: Value) -> tuple[Transform, ...]:
        if value is None:
            return ()
        parts = value if isinstance(value, list | tuple) else [value]
        transforms = tuple(map(_as_transform, parts))
        for transform in transforms:
            _check(transform)
        return transforms


Transforms: TypeAlias = Annotated[Value, _TransformList()]


def _as_transform(given: Value) -> Transform:
    if isinstance(given, str):
        given = {"name": given}
    if isinstance(given, Mapping) and "name" in given:
        arguments = {key: value for key, value in given.items() if key != "name"}
        return naming.class_named(str(given["name"]))(**arguments)
    if isinstance(given, type) and issubclass(given, Transform):
        return given()
    if not isinstance(given, Transform):
        raise TypeError(
            "transforms takes objects from tfa_optreg.transforms or of your own subclass of "
            f"Transform, their names, and dicts with the key 'name'. Received: {given!r}"
        )
    return given


def _check(transform: Transform) -> None:
    """Raises for the mistakes in a user's class that would otherwise go unnoticed."""
    class_name = type(transform).__name__
    if not isinstance(transform, LowRank) and not any(has_hook(transform, hook) for hook in HOOKS):
        raise TypeError(f"{class_name} must define one of {', '.join(HOOKS)}.")
    if clean("acts_on", transform.acts_on, _DEFAULT_VARIABLES) != transform.acts_on:
        raise ValueError(f"Write {class_name}.acts_on in lower case, without stray spaces.")
    arguments = fields.values(transform)
    if "name" in arguments:
        raise TypeError(f"{class_name} cannot have an argument 'name', which configs use.")
    if vars(transform).keys() - arguments.keys():
        raise TypeError(
            f"Declare the arguments of {class_name} as fields under @dataclass(frozen=True), so "
            "that they are saved."
        )
    for name in fields.varying(type(transform)):
        if not isinstance(arguments[name], float | None):
            raise TypeError(
                f"{class_name}'s {name} must be a number. Use context.step for one that varies."
            )
