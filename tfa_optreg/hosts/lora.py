"""Keeps LoRA's factors alive through a file.

Keras saves a kernel with the factors merged in, and loads both as zeros, where their gradients stay
zero for ever. So our optimizers save the factors beside their own state, and after a load take
them out of the kernel again.
"""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.hosts.base import FileSection, KerasHost
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of
from tfa_optreg.protocols import Model, Variable
from tfa_optreg.step.state import fingerprint

_16_BIT_TYPES = ("float16", "bfloat16")
_16_BIT_ROUNDING = 2**-7


@dataclass(frozen=True)
class _Adapter:
    """One layer's LoRA.

    Attributes:
        weight_name: "kernel" or "embeddings".
    """

    host: KerasHost
    layer: Any
    weight_name: str

    @property
    def factors(self) -> list[Variable]:
        return [getattr(self.layer, f"lora_{self.weight_name}_{letter}") for letter in "ab"]

    @property
    def base(self) -> Variable:
        """The frozen variable that the factors' product is added to."""
        return next(weight for weight in self.layer.weights if weight.name == self.weight_name)

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.layer, "quantization_mode", None)) or "int" in ops.dtype(self.base)

    @property
    def is_merged_coarsely(self) -> bool:
        """Whether Keras rounds the sum to 16 bits, so that no subtraction gives the base back."""
        return ops.dtype(self.base) in _16_BIT_TYPES or self.layer.compute_dtype in _16_BIT_TYPES

    def read(self, value: Array) -> np.ndarray:
        array = self.host.backend.numpy(value)
        return array if array.dtype == "float64" else array.astype("float32")

    def is_dead(self) -> bool:
        return not any(self.read(factor).any() for factor in self.factors)

    def fingerprint(self) -> np.ndarray:
        """Of the sum, which is what a load leaves in the base."""
        return fingerprint(self.read(getattr(self.layer, self.weight_name)))


class _Keys(NamedTuple):
    """Where one adapter's arrays are in a file."""

    fingerprint: str
    first: str
    second: str
    base: str

    @classmethod
    def at(cls, index: int) -> "_Keys":
        return cls(*(f"lora_{index}_{part}" for part in cls._fields))


def _adapters(host: KerasHost, model: Model | None) -> list[_Adapter]:
    if model is None or not model.built or not any(map(_is_factor, model.weights)):
        return []
    adapters = []
    for layer in host.layers(model):
        if getattr(layer, "lora_enabled", False):
            names = [name for name in ("kernel", "embeddings") if hasattr(layer, f"lora_{name}_a")]
            adapters += [_Adapter(host, layer, name) for name in names]
    return adapters


def _is_factor(weight: Variable) -> bool:
    is_of_keras3 = hasattr(weight, "path")  # Keras 2 has no LoRA.
    return is_of_keras3 and weight.name.startswith("lora_")


def save(host: KerasHost, model: Model | None, section: FileSection) -> None:
    """Writes the factors of a model's layers into an optimizer's part of a file."""
    adapters = [adapter for adapter in _adapters(host, model) if not adapter.is_quantized]
    for index, adapter in enumerate(adapters):
        keys = _Keys.at(index)
        first, second = adapter.factors
        section[keys.fingerprint] = adapter.fingerprint()
        section[keys.first] = adapter.read(first)
        section[keys.second] = adapter.read(second)
        if adapter.is_merged_coarsely:
            section[keys.base] = host.backend.numpy(adapter.base)


def restore(host: KerasHost, model: Model | None, section: FileSection) -> None:
    """Gives the layers that have just been loaded their factors back."""
    in_file = set(section.keys())
    all_keys = map(_Keys.at, itertools.count())
    saved = list(itertools.takewhile(lambda keys: keys.first in in_file, all_keys))
    if not saved:
        return
    unquantized = [adapter for adapter in _adapters(host, model) if not adapter.is_quantized]
    just_loaded = [adapter for adapter in unquantized if adapter.is_dead()]
    for adapter, keys in _paired(just_loaded, saved, section):
        saved_base = np.asarray(section[keys.base]) if keys.base in in_file else None
        _unmerge(
            adapter, np.asarray(section[keys.first]), np.asarray(section[keys.second]), saved_base
        )


def _paired(
    adapters: Sequence[_Adapter], saved: Sequence[_Keys], section: FileSection
) -> list[tuple[_Adapter, _Keys]]:
    """Pairs by the merged kernels' values, the closest first. Only equal ones go by their order."""
    saved_shapes = [
        [np.shape(section[keys.first]), np.shape(section[keys.second])] for keys in saved
    ]
    saved_prints = [np.asarray(section[keys.fingerprint]) for keys in saved]
    candidates = []
    for present_index, adapter in enumerate(adapters):
        shapes = [ops.shape(factor) for factor in adapter.factors]
        own = adapter.fingerprint()
        tolerance = _16_BIT_ROUNDING * np.linalg.norm(own)
        for saved_index in range(len(saved)):
            distance = np.linalg.norm(own - saved_prints[saved_index])
            if saved_shapes[saved_index] == shapes and distance <= tolerance:
                candidates.append((distance, present_index, saved_index))
    pairs: dict[int, int] = {}
    for _, present_index, saved_index in sorted(candidates):
        if present_index not in pairs and saved_index not in pairs.values():
            pairs[present_index] = saved_index
    return [(adapters[ours], saved[theirs]) for ours, theirs in pairs.items()]


def _unmerge(
    adapter: _Adapter, first: np.ndarray, second: np.ndarray, saved_base: np.ndarray | None
) -> None:
    layer = adapter.layer
    merged = adapter.read(adapter.base)
    scale = getattr(layer, "lora_alpha", layer.lora_rank) / layer.lora_rank
    product = scale * (first @ second)
    base = merged - product
    if saved_base is not None:
        exact = saved_base.astype(base.dtype)
        tolerance = _16_BIT_ROUNDING * (np.abs(merged) + np.abs(product).max())
        if np.all(np.abs(exact - base) <= tolerance):  # Not so if `lora_alpha` is another now.
            base = exact
    adapter.base.assign(base)
    for factor, value in zip(adapter.factors, (first, second), strict=True):
        factor.assign(value)


def revive(host: KerasHost, model: Model) -> None:
    """Draws the first factor anew where both are zero. The second stays, so no output changes."""
    redrawn = []
    for index, adapter in enumerate(_adapters(host, model)):
        first, second = adapter.factors
        if second.trainable and adapter.is_dead():
            # Keras's default, but with a seed, so that all workers draw the same.
            initializer = host.library.initializers.HeUniform(seed=index)
            first.assign(initializer(first.shape, ops.dtype(first)))
            redrawn.append(path_of(first))
    if redrawn:
        warnings.warn(
            f"Both LoRA factors of {len(redrawn)} layers are zero, as Keras leaves them after a "
            "load, and could never learn. The first factor is drawn anew, which changes no output: "
            f"{redrawn[:5]}. To resume the factors themselves, save and load a model that is "
            "compiled with a tfa_optreg optimizer, and not quantized.",
            stacklevel=2,
        )
