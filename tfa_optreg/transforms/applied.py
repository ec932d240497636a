"""From the option `transforms` to `Applied`, a transform as one variable gets it."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Annotated, Literal, TypeAlias

from tfa_optreg.checks import Check, clean
from tfa_optreg.parts.selectors import VariablePath, matches
from tfa_optreg.protocols import Value
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import Slot
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.transforms.adaptive_clip import AdaptiveClip
from tfa_optreg.transforms.base import HOOKS, Transform, has_hook
from tfa_optreg.transforms.keep_norm import KeepNorm
from tfa_optreg.transforms.low_rank import LowRank


@dataclasses.dataclass(frozen=True, eq=False)
class Applied:
    """Equal ones share their compiled code.

    Attributes:
        transform: What `Transform.for_variable` gave.
        prefix: Sets its slots apart among the variable's. It is part of the saved format.
    """

    transform: Transform
    prefix: str

    @property
    def name(self) -> str:
        return type(self.transform).__name__

    def slots(self) -> list[Slot]:
        """Under the names by which they are stored."""
        own = self.transform.slots()
        return [dataclasses.replace(slot, name=self.prefix + slot.name) for slot in own]

    def branching_slots(self) -> list[str]:
        return [self.prefix + name for name in traits_of(self.transform).branching_slots]

    @functools.cached_property
    def _identity(self) -> Hashable:
        # By `vars`, because a dataclass would not compare what `Transform.knowing` has added.
        return self.prefix, type(self.transform), *vars(self.transform).items()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Applied) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def applied_at(
    path: VariablePath, shape: tuple[int, ...], transforms: Iterable[Transform]
) -> tuple[Applied, ...]:
    """Those of an optimizer's transforms that act on one variable."""
    found: list[Applied] = []
    counts: collections.Counter[str] = collections.Counter()
    for transform in transforms:
        own = as_applied_to(transform, path, shape)
        is_second_projection = isinstance(own, LowRank) and projecting(found) is not None
        if own is None or is_second_projection:
            continue
        name = type(own).__name__
        found.append(Applied(own, _slot_prefix(name, earlier_namesakes=counts[name])))
        counts[name] += 1
    return tuple(found)


def _slot_prefix(name: str, earlier_namesakes: int) -> str:
    """As "Noise_" for a variable's first Noise, and "Noise1_" for its second."""
    return f"{name}{earlier_namesakes}_" if earlier_namesakes else f"{name}_"


def slots_of(transforms: Sequence[Applied]) -> list[Slot]:
    return [slot for applied in transforms for slot in applied.slots()]


def projecting(transforms: Sequence[Applied]) -> Applied | None:
    """The LowRank among a variable's transforms."""
    return next((each for each in transforms if isinstance(each.transform, LowRank)), None)


def kept_norms(transforms: Sequence[Applied]) -> list[str]:
    """The slots that would pull a weight back to its earlier norm, if it were given new values."""
    keeping = [each for each in transforms if isinstance(each.transform, KeepNorm)]
    return [slot.name for slot in slots_of(keeping)]


def as_applied_to(
    transform: Transform, path: VariablePath, shape: tuple[int, ...]
) -> Transform | None:
    """None if the transform does not act on this variable."""
    if not _chooses(transform, path):
        return None
    facts = {"variable_shape": shape, "axes": path.anatomy.axes}
    own = fields.unchecked_copy(transform, **facts).for_variable(path, shape)
    if own is None:
        return None
    # `dataclasses.replace` in `for_variable` would have lost the facts.
    attributes = facts | vars(own)
    attributes["only"] = None  # A cache of compiled code must keep no layer alive.
    return fields.unchecked_copy(own, **attributes)


def needs_matrix(transform: Transform) -> bool:
    return transform.acts_on.startswith("matrices")


def _chooses(transform: Transform, path: VariablePath) -> bool:
    # A selector for a layer's kernel usually chooses its bias too.
    if needs_matrix(transform) and path.anatomy.axes is None:
        return False
    if transform.only is not None:
        return matches(transform.only, path)
    if needs_matrix(transform) and path.anatomy.role != "matrix":
        return False
    return not _spares_as_head(transform, path)


def _spares_as_head(transform: Transform, path: VariablePath) -> bool:
    """Raises for a matrix that may or may not be in the head."""
    if not transform.acts_on.endswith("outside the head"):
        return False
    if path.has_former_defaults and isinstance(transform, AdaptiveClip):
        return False
    if path.knows_model:
        return path.anatomy.is_in_head
    if path.anatomy.role == "matrix" and not path.has_former_defaults:
        raise ValueError(
            f"{type(transform).__name__} leaves out a model's head, and without a model this "
            f"optimizer cannot tell whether {path} is in it. Call model.compile(optimizer) before "
            'it is built, or choose the variables with `only`: some layers, or ".*" for all.'
        )
    return False


# The option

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
    """The reader of configs has by now made those that were given as names or dicts."""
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
