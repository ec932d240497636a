"""The lists of `get_weights`, which programs zero, average and send as JSON before they give them back."""

import contextlib
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfa_optreg.core import identity, saved
from tfa_optreg.core.saved import Value

_CHECKSUM = "packed_checksum"


def sealed(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The list with a checksum of its packed slots, if it has any. Arithmetic on those gives nonsense."""
    manifest = _manifest(arrays)
    if manifest is None or not (packed := _packed(manifest, arrays)):
        return arrays
    return [*arrays[:-1], saved.as_array(manifest | {_CHECKSUM: _checksum(packed)})]


def as_values(weights: Sequence[Any]) -> list[Value]:
    """The arrays, with the manifest as bytes again. A list whose manifest is lost loads by position."""
    arrays = list(map(np.asarray, weights))
    manifest = _manifest(arrays)
    if manifest is None or arrays[-1].dtype == "uint8":
        return list(map(Value.of, arrays))
    if _CHECKSUM in manifest and manifest[_CHECKSUM] != _checksum(_packed(manifest, arrays)):
        raise computed_with_packed_slots()
    # Nested lists do not keep the shape of an array without elements.
    shapes = [*(entry[4] for entry in manifest["entries"]), (0, identity.SAMPLES)]
    arrays[:-1] = [
        np.zeros(shapes[index]) if index < len(shapes) and 0 in shapes[index] and not array.size else array
        for index, array in enumerate(arrays[:-1])
    ]
    return list(map(Value.of, [*arrays[:-1], saved.as_array(manifest)]))


def computed_with_packed_slots() -> RuntimeError:
    return RuntimeError(
        "Under state_dtype, get_weights() holds slots as packed bits, which cannot be averaged or scaled. "
        "Nothing was loaded. Load each list into an optimizer without state_dtype, and compute with its get_weights()."
    )


def is_packed(name: str) -> bool:
    return "@" in name or "+" in name


def _manifest(arrays: Sequence[np.ndarray]) -> dict[str, Any] | None:
    """The manifest that the last array spells, whatever its type has become."""
    if not arrays or arrays[-1].ndim != 1 or not np.isfinite(arrays[-1]).all():
        return None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        manifest: dict[str, Any] = json.loads(np.rint(arrays[-1]).astype("uint8").tobytes())
        if manifest["tfa_optreg_format"] and all(len(entry) == 5 for entry in manifest["entries"]):
            return manifest
    return None


def _packed(manifest: dict[str, Any], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [array for entry, array in zip(manifest["entries"], arrays, strict=False) if is_packed(entry[2])]


def _checksum(arrays: list[np.ndarray]) -> str:
    """Ten digits, so that the mean of several manifests is a manifest still."""
    total = 0
    for array in arrays:
        total = zlib.crc32(array.astype("float32").tobytes(), total)
    return f"{total:010d}"
