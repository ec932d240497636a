"""Formats 2 to 4: the arrays, then each variable's fingerprint, then a manifest that names them.

They have one structure. The number keeps earlier releases from misreading what has been added.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.saving import inventory
from tfa_optreg.saving.configuration import Configuration
from tfa_optreg.saving.identity import Description
from tfa_optreg.saving.saved import ArgumentKey, ArrayKey, SavedArray, SavedState, damaged
from tfa_optreg.settings.settings import RATE
from tfa_optreg.state.fingerprint import FINGERPRINT_SIZE, fingerprint
from tfa_optreg.state.listing import Purpose, StateVariable
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Node
from tfa_optreg.steppers.rule import RuleStepper

FORMAT = 4
_READABLE_FORMATS = (2, 3, 4)

# As JSON gives it.
Manifest: TypeAlias = dict[str, Any]


def listed_state(
    root: Stepper, every_argument: bool = False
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
                (ArrayKey.of(place, listed, indices[root.runtime.key(listed.owner)]), listed)
            )
    return found


def write(
    root: Stepper, configuration: Configuration, every_argument: bool = False
) -> Iterator[Array]:
    """The format's arrays, as variables and tensors."""
    nodes = list(root.tree())
    state = listed_state(root, every_argument)
    for key, listed in state:
        yield _value_of(listed, nodes[key.place])
    yield _fingerprints(root)
    manifest = {
        "tfa_optreg_format": FORMAT,
        "kinds": inventory.kinds_of(root),
        "has_former_defaults": root.surroundings.has_former_defaults,
        "variables": _descriptions(root),
        "entries": [[*key, ops.shape(listed.variable)] for key, listed in state],
        "signatures": [[*key, found] for key, found in configuration.signatures().items()],
    }
    yield as_array(manifest)


def _value_of(listed: StateVariable, node: Node) -> Array:
    """A rate that is a callable has a variable only to keep its place, so its value is saved."""
    is_rate = listed.purpose is Purpose.RATE
    if is_rate and isinstance(node, RuleStepper) and not node.arguments.is_held(RATE):
        return node.next_rate()
    return listed.variable


def _fingerprints(root: Stepper) -> Array:
    runtime = root.runtime
    rows = [fingerprint(runtime.readable(each)) for each in root.state.variables()]
    return runtime.stacked(rows) if rows else np.zeros((0, FINGERPRINT_SIZE), "float32")


def _descriptions(root: Stepper) -> list[Description]:
    key = root.runtime.key
    trained = {key(record.variable) for record in root.state.trained()}
    variables = root.state.variables()
    pairs = zip(variables, inventory.describe(variables), strict=True)
    return [found._replace(is_idle=key(variable) not in trained) for variable, found in pairs]


def as_array(manifest: Manifest) -> np.ndarray:
    return np.frombuffer(json.dumps(manifest, separators=(",", ":")).encode(), "uint8")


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
        shapes = dict(entries_of(manifest))
        signatures = _signatures_of(manifest)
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
    )


def _signatures_of(manifest: Manifest) -> dict[ArgumentKey, list[str]] | None:
    if "signatures" not in manifest:
        return None
    listed = manifest["signatures"]
    return {(place, name): [began, given, now] for place, name, (began, given, now) in listed}


def entries_of(manifest: Manifest) -> list[tuple[ArrayKey, tuple[int, ...]]]:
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
