"""The lists of `get_weights`, which programs zero, average and send as JSON before they give them back."""

import contextlib
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfa_optreg.core import identity, saved
from tfa_optreg.core.saved import Value
from tfa_optreg.step import storage

_CHECKSUMS = "packed_checksums"


def sealed(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The list with a checksum of each packed slot. Arithmetic on those gives nonsense."""
    manifest = _manifest(arrays)
    if manifest is None or not (packed := _packed(manifest, arrays)):
        return arrays
    return [*arrays[:-1], saved.as_array(manifest | {_CHECKSUMS: list(map(_checksum, packed))})]


def as_values(weights: Sequence[Any]) -> list[Value]:
    """The arrays, with the manifest as bytes again. A list whose manifest is lost loads by position."""
    arrays = list(map(np.asarray, weights))
    manifest = _manifest(arrays)
    if manifest is None:
        return list(map(Value.of, arrays))
    for array, checksum in zip(
        _packed(manifest, arrays), manifest.get(_CHECKSUMS, ()), strict=False
    ):
        if array.any() and _checksum(array) != checksum:
            raise computed_with_packed_slots()
    if arrays[-1].dtype == "uint8":
        return list(map(Value.of, arrays))
    # Nested lists do not keep the shape of an array without elements.
    shapes = [*(entry[4] for entry in manifest["entries"]), (0, identity.SAMPLES)]
    arrays[:-1] = [
        np.zeros(shapes[index])
        if index < len(shapes) and 0 in shapes[index] and not array.size
        else array
        for index, array in enumerate(arrays[:-1])
    ]
    return list(map(Value.of, [*arrays[:-1], saved.as_array(manifest)]))


def computed_with_packed_slots() -> RuntimeError:
    return RuntimeError(
        "Under state_dtype, get_weights() holds slots as packed bits, which cannot be averaged or scaled. "
        "Nothing was loaded. Load each list into an optimizer without state_dtype, and compute with its get_weights()."
    )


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
    names = [entry[2] for entry in manifest["entries"]]
    return [array for name, array in zip(names, arrays, strict=False) if storage.is_packed(name)]


def _checksum(array: np.ndarray) -> str:
    """Ten digits, so that the mean of several manifests is a manifest still."""
    return f"{zlib.crc32(array.astype('float32').tobytes()):010d}"
