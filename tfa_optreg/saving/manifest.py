"""What a file holds of an optimizer, and how that is written and read.

Formats 2 to 4 are a list: the arrays, then each variable's fingerprint, then a manifest that names
them. They have one structure. The number keeps earlier releases from misreading what was added.
"""

import dataclasses
import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Config, Variable
from tfa_optreg.saving.identity import Description, describe_variables
from tfa_optreg.step import packing
from tfa_optreg.step.settings import RATE
from tfa_optreg.step.state import FINGERPRINT_SIZE, Purpose, StateVariable, fingerprint

if TYPE_CHECKING:
    from tfa_optreg.step.node import Node
    from tfa_optreg.step.stepper import Stepper

FORMAT = 4
_READABLE_FORMATS = (2, 3, 4)

# The manifest's key for the checksums that `get_weights` adds.
_CHECKSUMS = "packed_checksums"

# Hosts differ in these purposes, so a key has a coarser word for them, which all agree on.
_FAMILIES = {Purpose.RATE: "argument", Purpose.HYPER: "argument", Purpose.TALLY: "slot"}

# As JSON gives it.
Manifest: TypeAlias = dict[str, Any]

# An optimizer's place in its tree, and the name of one of its arguments.
ArgumentKey: TypeAlias = tuple[int, str]

# The present variables that a file itself identifies, by their indices among the saved ones.
Links: TypeAlias = Mapping[int, Variable]


class ArrayKey(NamedTuple):
    """Names one array of a tree's state.

    Attributes:
        place: Which optimizer of the tree. See `Node.tree`.
        family: "count", "argument", "change", "slot" or "added".
        owner_index: That of the saved variable that it belongs to, or None if it is common to all.
    """

    place: int
    family: str
    name: str
    owner_index: int | None = None

    @classmethod
    def of(cls, place: int, listed: StateVariable, owner: int | None = None) -> "ArrayKey":
        return cls(place, _FAMILIES.get(listed.purpose, listed.purpose.value), listed.name, owner)

    def owned_by(self, owner: int | None) -> "ArrayKey":
        return self._replace(owner_index=owner)


class SavedArray(NamedTuple):
    """An array that is read only when it is needed, so that a load holds one at a time."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: Array) -> "SavedArray":
        return cls(tuple(np.shape(array)), lambda: np.asarray(array))

    def in_memory(self) -> "SavedArray":
        """A copy that stays as it is now, whatever happens to the file or the list."""
        return SavedArray.of(np.array(self.read()))


@dataclasses.dataclass(frozen=True)
class SavedState:
    """The arrays and whose they are, whatever the route and the format.

    Attributes:
        kinds: That of each optimizer of the tree, or None if the format does not say. It is
            empty if only their not being ours is known.
        variables: Those that had state. Keys refer to them by their index here.
        fingerprints: One row for each of those, if the format has them.
        awaits_variables: Whether those that are not found are taken not to exist yet, rather than
            to have been frozen.
        signatures: Of its arguments, if the format has them. See `configuration.py`.
        has_former_defaults: See `Surroundings`. None if the format does not say.
        plans: Each Auto's choices, by its place in the tree.
        raw_arrays: The list that it was read from, if it was one.
        links: Gives the variables that the route itself identifies, of those that exist by now.
        is_checkpoint: Whether it is from a `tf.train.Checkpoint`, whose links are certain.
        read_rest: For a format that says too little to be read without the variables. Then this
            has only the counts and arguments, and that gives all once the optimizer is built, or
            raises if the file is damaged.
    """

    arrays: Mapping[ArrayKey, SavedArray]
    kinds: Sequence[str] | None = None
    variables: Sequence[Description] = ()
    fingerprints: np.ndarray | None = None
    awaits_variables: bool = False
    signatures: Mapping[ArgumentKey, Sequence[str]] | None = None
    has_former_defaults: bool | None = None
    plans: Mapping[int, Config] = dataclasses.field(default_factory=dict)
    raw_arrays: Sequence[SavedArray] = ()
    links: Callable[[], Links] = dict
    is_checkpoint: bool = False
    read_rest: "Callable[[], SavedState] | None" = None

    def completed(self) -> "SavedState":
        return self if self.read_rest is None else self.read_rest()

    def arrays_of(self, owner: int | None) -> Mapping[ArrayKey, SavedArray]:
        return self._by_owner.get(owner, {})

    @functools.cached_property
    def _by_owner(self) -> dict[int | None, dict[ArrayKey, SavedArray]]:
        found: dict[int | None, dict[ArrayKey, SavedArray]] = {}
        for key, array in self.arrays.items():
            found.setdefault(key.owner_index, {})[key] = array
        return found

    def is_foreign_to(self, kinds: Sequence[str]) -> bool:
        """Whether it was saved by another optimizer than a tree of these kinds."""
        return self.kinds is not None and list(self.kinds) != list(kinds)


# For a file that is not ours, and that does not say whose it is.
FOREIGN = SavedState({}, kinds=[])


# Writing


def write(
    root: "Stepper", signatures: Mapping[ArgumentKey, list[str]], every_argument: bool = False
) -> Iterator[Array]:
    """The format's arrays, as variables and tensors."""
    nodes = list(root.tree())
    state = listed_state(root, every_argument)
    for key, listed in state:
        yield _value_of(listed, nodes[key.place], root)
    yield _fingerprints(root)
    manifest = {
        "tfa_optreg_format": FORMAT,
        "kinds": root.kinds(),
        "has_former_defaults": root.surroundings.has_former_defaults,
        "variables": _descriptions(root),
        "entries": [[*key, ops.shape(listed.variable)] for key, listed in state],
        "signatures": [[*key, found] for key, found in signatures.items()],
    }
    plans = plans_of(root)
    yield as_array(manifest | {"plans": plans} if plans else manifest)


def plans_of(root: "Stepper") -> list[tuple[int, Config]]:
    """Each Auto's choices, with its place in the tree."""
    planners = [(place, getattr(node, "planner", None)) for place, node in enumerate(root.tree())]
    return [(place, planner.record()) for place, planner in planners if planner is not None]


def listed_state(
    root: "Stepper", every_argument: bool = False
) -> list[tuple[ArrayKey, StateVariable]]:
    """The state that a list holds, in its order.

    Of the arguments that a host keeps outside `variables`, it has only the rate, unless asked.
    """
    indices = root.state.indices()
    found = []
    for place, listed in root.tree_state():
        if listed.purpose is Purpose.HYPER and listed.name != RATE and not every_argument:
            continue
        if listed.owner is None:
            found.append((ArrayKey.of(place, listed), listed))
        elif root.state.has(listed.owner):  # An inner optimizer may also have trained others.
            found.append(
                (ArrayKey.of(place, listed, indices[root.backend.key(listed.owner)]), listed)
            )
    return found


def _value_of(listed: StateVariable, node: "Node", root: "Stepper") -> Array:
    """A rate that is a callable has a variable only to keep its place, so its value is saved."""
    if listed.purpose is Purpose.RATE:
        for stepper in root.steppers():
            if stepper is node and not stepper.arguments.is_held(RATE):
                return stepper.next_rate()
    return listed.variable


def _fingerprints(root: "Stepper") -> Array:
    backend = root.backend
    rows = [fingerprint(backend.readable(each)) for each in root.state.variables()]
    return backend.stack_readable(rows) if rows else np.zeros((0, FINGERPRINT_SIZE), "float32")


def _descriptions(root: "Stepper") -> list[Description]:
    key = root.backend.key
    trained = {key(param.variable) for param in root.state.trained()}
    variables = root.state.variables()
    pairs = zip(variables, describe_variables(variables), strict=True)
    return [found._replace(is_idle=key(variable) not in trained) for variable, found in pairs]


def as_array(manifest: Manifest) -> np.ndarray:
    return np.frombuffer(json.dumps(manifest, separators=(",", ":")).encode(), "uint8")


# Reading


def ends_list(arrays: Sequence[SavedArray]) -> bool:
    """Whether the last of these arrays is a manifest, and has not been zeroed."""
    if not arrays or len(arrays[-1].shape) != 1:
        return False
    last = arrays[-1].read()
    return last.dtype == "uint8" and bool(last.any())


def read(arrays: Sequence[SavedArray]) -> SavedState:
    """Every route reads a list with a manifest here. Raises if it is not what that says."""
    try:
        manifest = json.loads(arrays[-1].read().tobytes())
        _check_format(manifest["tfa_optreg_format"])
        kinds = manifest["kinds"]
        variables = [
            Description(stem, name_order, tuple(shape), is_idle)
            for stem, name_order, shape, is_idle in manifest["variables"]
        ]
        shapes = dict(_entries_of(manifest))
        signatures = _signatures_of(manifest)
        plans = dict(manifest.get("plans", ()))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(f"its manifest cannot be read ({error!r})") from None
    _check_shapes(arrays, [*shapes.values(), (len(variables), FINGERPRINT_SIZE), arrays[-1].shape])
    *state, fingerprints, _ = arrays
    return SavedState(
        dict(zip(shapes, state, strict=True)),
        kinds,
        variables,
        fingerprints.read(),
        signatures=signatures,
        has_former_defaults=manifest.get("has_former_defaults", True),
        plans=plans,
        raw_arrays=arrays,
    )


def _signatures_of(manifest: Manifest) -> dict[ArgumentKey, list[str]] | None:
    if "signatures" not in manifest:
        return None
    listed = manifest["signatures"]
    return {(place, name): [began, given, now] for place, name, (began, given, now) in listed}


def _entries_of(manifest: Manifest) -> list[tuple[ArrayKey, tuple[int, ...]]]:
    """Each array's key and shape. Raises KeyError, TypeError or ValueError if they are garbled."""
    return [
        (ArrayKey(place, family, name, owner_index), tuple(shape))
        for place, family, name, owner_index, shape in manifest["entries"]
    ]


def _check_format(number: int) -> None:
    if number not in _READABLE_FORMATS:
        raise damaged(f"it is in format {number}, which needs a later tfa_optreg")


def _check_shapes(arrays: Sequence[SavedArray], expected: Sequence[tuple[int, ...]]) -> None:
    if len(arrays) != len(expected):
        raise damaged(f"it has {len(arrays)} arrays, where {len(expected)} were saved")
    for array, shape in zip(arrays, expected, strict=True):
        if array.shape != shape:
            raise damaged(f"it has shape {array.shape} where {shape} was saved")


def check_numeric(array: Array) -> None:
    """For before a load assigns anything. It reads no values."""
    if np.dtype(array.dtype).kind in "OSUc":
        raise damaged(f"it has an array of {array.dtype}, where real numbers belong")


def damaged(problem: str) -> RuntimeError:
    """Not a ValueError, which Keras's `.h5` loaders swallow."""
    return RuntimeError(
        f"The optimizer's saved state is damaged or does not fit: {problem}. "
        "Nothing of it was loaded. "
        "To take the weights alone, load with compile=False, or load them before compiling."
    )


# The lists of `get_weights`, which programs zero, average or send as JSON before loading


def with_checksums(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The list with a checksum of each packed array, because arithmetic on those gives nonsense."""
    manifest = _manifest_in(arrays)
    if manifest is None:
        return arrays
    checksums = [_checksum(array) for array in _packed_arrays(manifest, arrays)]
    if not checksums:
        return arrays
    return [*arrays[:-1], as_array(manifest | {_CHECKSUMS: checksums})]


def mended(weights: Sequence[Array]) -> list[SavedArray]:
    """A list that a program gives back, as it was saved. Raises if its packed arrays have changed.

    One whose manifest is lost stays as it is, and will load by position.
    """
    arrays = [np.asarray(weight) for weight in weights]
    for array in arrays:
        check_numeric(array)
    manifest = _manifest_in(arrays)
    if manifest is not None:
        _check_packed_arrays(manifest, arrays)
        if arrays[-1].dtype != "uint8":
            arrays = [*_with_empty_shapes(manifest, arrays[:-1]), as_array(manifest)]
    return [SavedArray.of(array) for array in arrays]


def computed_with_packed_slots() -> RuntimeError:
    return RuntimeError(
        "Under state_dtype, get_weights() holds slots as packed bits, which cannot be averaged or "
        "scaled. Nothing was loaded. Load each list into an optimizer without state_dtype, and "
        "compute with its get_weights()."
    )


def _check_packed_arrays(manifest: Manifest, arrays: Sequence[np.ndarray]) -> None:
    checksums = manifest.get(_CHECKSUMS, ())
    for array, checksum in zip(_packed_arrays(manifest, arrays), checksums, strict=False):
        if array.any() and _checksum(array) != checksum:  # Zeros always read as zeros.
            raise computed_with_packed_slots()


def _with_empty_shapes(manifest: Manifest, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Nested lists, as in JSON, do not keep the shape of an array without elements."""
    shapes = [shape for _, shape in _entries_of(manifest)] + [(0, FINGERPRINT_SIZE)]
    restored = list(arrays)
    for index, (array, shape) in enumerate(zip(arrays, shapes, strict=False)):
        if 0 in shape and not array.size:
            restored[index] = np.zeros(shape)
    return restored


def _manifest_in(arrays: Sequence[np.ndarray]) -> Manifest | None:
    """The manifest that the last array spells, whatever its type has become."""
    if not arrays or arrays[-1].ndim != 1 or not np.isfinite(arrays[-1]).all():
        return None
    try:
        manifest: Manifest = json.loads(np.rint(arrays[-1]).astype("uint8").tobytes())
        _entries_of(manifest)  # Arithmetic may have garbled them, and left valid JSON.
        return manifest if manifest["tfa_optreg_format"] else None
    except (ValueError, KeyError, TypeError):
        return None


def _packed_arrays(manifest: Manifest, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    names = [key.name for key, _ in _entries_of(manifest)]
    return [array for name, array in zip(names, arrays, strict=False) if packing.is_packed(name)]


def _checksum(array: np.ndarray) -> str:
    """Always ten digits, so that the mean of several manifests is a manifest still."""
    return f"{zlib.crc32(array.astype('float32').tobytes()):010d}"
