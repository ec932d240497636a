"""The lists of `get_weights`, which programs zero, average or send as JSON before loading."""

import json
import zlib
from collections.abc import Sequence

import numpy as np

from tfa_optreg.ops import Array
from tfa_optreg.saving import manifest as manifests
from tfa_optreg.saving.manifest import Manifest
from tfa_optreg.saving.saved import SavedArray, check_numeric
from tfa_optreg.state.fingerprint import FINGERPRINT_SIZE
from tfa_optreg.step.storage import packing

_CHECKSUMS = "packed_checksums"


def with_checksums(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The list with a checksum of each packed array, because arithmetic on those gives nonsense."""
    manifest = _manifest_in(arrays)
    if manifest is None:
        return arrays
    checksums = [_checksum(array) for array in _packed_arrays(manifest, arrays)]
    if not checksums:
        return arrays
    return [*arrays[:-1], manifests.as_array(manifest | {_CHECKSUMS: checksums})]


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
            arrays = [*_with_empty_shapes(manifest, arrays[:-1]), manifests.as_array(manifest)]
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
    shapes = [shape for _, shape in manifests.entries_of(manifest)] + [(0, FINGERPRINT_SIZE)]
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
        manifests.entries_of(manifest)  # Arithmetic may have garbled them, and left valid JSON.
        return manifest if manifest["tfa_optreg_format"] else None
    except (ValueError, KeyError, TypeError):
        return None


def _packed_arrays(manifest: Manifest, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    names = [key.name for key, _ in manifests.entries_of(manifest)]
    return [array for name, array in zip(names, arrays, strict=False) if packing.is_packed(name)]


def _checksum(array: np.ndarray) -> str:
    """Always ten digits, so that the mean of several manifests is a manifest still."""
    return f"{zlib.crc32(array.astype('float32').tobytes()):010d}"
