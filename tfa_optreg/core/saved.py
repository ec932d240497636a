"""Saved state, and formats 2 and 3: the arrays, each variable's fingerprint, and a manifest that describes them.

Format 3 has format 2's structure. Its number keeps earlier releases from misreading its 8-bit momenta.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfa_optreg import ops
from tfa_optreg.core import identity
from tfa_optreg.core.identity import Name
from tfa_optreg.core.node import Entry, Role
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.step.values import current

Reader: TypeAlias = Callable[[], np.ndarray]

FORMAT = 3
_FORMATS_WITH_MANIFEST = (2, 3)

_FAMILIES = {Role.RATE: "argument", Role.HYPER: "argument", Role.TALLY: "slot"}


class Key(NamedTuple):
    place: int  # Which optimizer of the tree.
    family: str
    name: str
    owner: int | None = None  # Which saved variable.

    @classmethod
    def of(cls, place: int, entry: Entry, owner: int | None = None) -> "Key":
        return cls(place, _FAMILIES.get(entry.role, entry.role.value), entry.name, owner)


class Value(NamedTuple):
    """An array that is read only when it is needed, so that a load holds one at a time."""

    shape: tuple[int, ...]
    read: Reader

    @classmethod
    def of(cls, array: Any) -> "Value":
        return cls(tuple(np.shape(array)), lambda: np.asarray(array))


@dataclasses.dataclass
class Saved:
    """State from any route and format.

    Attributes:
        kinds: Each optimizer of the tree, or None if the format does not say.
        names: The saved variables, which keys refer to by their place here.
        prints: Their fingerprints, if the format has them.
        located: Gives the variables whose identity the route itself knows.
        late: For a format that says too little. Gives the full state once the variables are known.
        arrays: The list that this came from.
    """

    values: dict[Key, Value]
    kinds: list[str] | None = None
    names: list[Name] = dataclasses.field(default_factory=list)
    prints: np.ndarray | None = None
    located: Callable[[Stepper], dict[int, Any]] = lambda _: {}
    late: Callable[[Stepper], "Saved"] | None = None
    arrays: Sequence[Value] = ()

    def of_owner(self, owner: int | None) -> list[tuple[Key, Value]]:
        return self._by_owner.get(owner, [])

    @functools.cached_property
    def _by_owner(self) -> dict[int | None, list[tuple[Key, Value]]]:
        found: dict[int | None, list[tuple[Key, Value]]] = {}
        for key, value in self.values.items():
            found.setdefault(key.owner, []).append((key, value))
        return found

    @classmethod
    def foreign(cls) -> "Saved":
        return cls({}, kinds=["another optimizer, or for other variables"])


def damaged(problem: str) -> RuntimeError:
    """Not a ValueError, which Keras's `.h5` loaders swallow."""
    return RuntimeError(
        f"The optimizer's saved state is damaged or does not fit: {problem}. Nothing of it was loaded. "
        "To take the weights alone, load with compile=False, or load them before compiling."
    )


def described(variables: Sequence[Any]) -> list[Name]:
    return identity.names(list(map(path_of, variables)), list(map(ops.shape, variables)))


def listed_entries(root: Stepper, every_argument: bool = False) -> list[tuple[Key, Entry]]:
    """The state that a list holds. A legacy optimizer's arguments, but for the rate, are optional."""
    places = {key: place for place, key in enumerate(root.state.items)}
    listed = []
    for place, entry in root.all_entries():
        owner = None if entry.owner is None else places.get(root.runtime.key(entry.owner), -1)
        is_optional = entry.role is Role.HYPER and entry.name != "learning_rate"
        if owner != -1 and (every_argument or not is_optional):
            listed.append((Key.of(place, entry, owner), entry))
    return listed


def snapshot(root: Stepper, every_argument: bool = False) -> Iterator[Any]:
    """The format's arrays, as variables and tensors."""
    runtime, nodes, engine = root.runtime, list(root.tree()), root.runtime.engine()
    variables = [item.variable for item in root.state.items.values()]
    listed = []
    for key, entry in listed_entries(root, every_argument):
        listed.append([*key, ops.shape(entry.variable)])
        node = nodes[key.place]
        if (
            entry.role is Role.RATE
            and isinstance(node, Stepper)
            and not node.arguments.is_held(entry.name)
        ):
            yield current(
                node.arguments.for_step()[entry.name],
                engine.read(node.iterations),
                engine,
                "float32",
            )
        else:
            yield entry.variable
    prints = [identity.fingerprint(runtime.sampled(variable)) for variable in variables]
    yield runtime.stacked(prints) if prints else np.zeros((0, identity.SAMPLES), "float32")
    trained = {runtime.key(item.variable) for item in root.trained()}
    names = [
        name._replace(is_idle=key not in trained)
        for name, key in zip(described(variables), root.state.items, strict=True)
    ]
    manifest = {
        "tfa_optreg_format": FORMAT,
        "kinds": [node.kind for node in nodes],
        "variables": names,
    }
    yield as_array(manifest | {"entries": listed})


def as_array(manifest: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(json.dumps(manifest, separators=(",", ":")).encode(), "uint8")


def has_manifest(arrays: Sequence[Value]) -> bool:
    return (
        bool(arrays)
        and len(arrays[-1].shape) == 1
        and arrays[-1].read().dtype == "uint8"
        and bool(arrays[-1].read().any())
    )


def parse(arrays: Sequence[Value]) -> Saved:
    """Raises if the arrays are not what their manifest says."""
    try:
        manifest = json.loads(arrays[-1].read().tobytes())
        version, kinds = manifest["tfa_optreg_format"], manifest["kinds"]
        names = [
            Name(stem, rank, tuple(shape), idle)
            for stem, rank, shape, idle in manifest["variables"]
        ]
        shapes = {Key(*entry[:4]): tuple(entry[4]) for entry in manifest["entries"]}
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(f"its manifest cannot be read ({error!r})") from None
    if version not in _FORMATS_WITH_MANIFEST:
        raise damaged(f"it is in format {version}, which needs a later tfa_optreg")
    expected = [*shapes.values(), (len(names), identity.SAMPLES)]
    if len(arrays) != len(expected) + 1:
        raise damaged(f"it has {len(arrays)} arrays, where {len(expected) + 1} were saved")
    for array, shape in zip(arrays, expected, strict=False):
        if array.shape != shape:
            raise damaged(f"it has shape {array.shape} where {shape} was saved")
    return Saved(
        dict(zip(shapes, arrays, strict=False)), kinds, names, arrays[-2].read(), arrays=arrays
    )


def in_memory(arrays: Sequence[Value]) -> list[Value]:
    """Arrays that stay as they are now, whatever happens to their file or their list."""
    return [
        Value(array.shape, functools.partial(np.asarray, np.array(array.read())))
        for array in arrays
    ]
