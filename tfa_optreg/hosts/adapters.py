"""Keeps LoRA's factors alive through a file.

Keras saves a kernel with the factors merged in, and loads both as zeros, where their gradients stay zero for ever.
So our optimizers save the factors beside their own state, and after a load take them out of the kernel again.
"""

import itertools
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.core import identity
from tfa_optreg.core.runtime import path_of
from tfa_optreg.hosts.host import KerasHost

_HALF_TYPES = ("float16", "bfloat16")
_HALF_ROUNDING = 2**-7


@dataclass(frozen=True)
class _Adapter:
    """A layer's LoRA. `name` is "kernel" or "embeddings"."""

    host: KerasHost
    layer: Any
    name: str

    @property
    def factors(self) -> list[Any]:
        return [getattr(self.layer, f"lora_{self.name}_{letter}") for letter in "ab"]

    @property
    def base(self) -> Any:
        """The frozen variable that the factors' product is added to."""
        return next(weight for weight in self.layer.weights if weight.name == self.name)

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.layer, "quantization_mode", None)) or "int" in self.base.dtype

    @property
    def is_merged_coarsely(self) -> bool:
        """Whether Keras rounds the sum to 16 bits, after which no subtraction gives the base back."""
        return self.base.dtype in _HALF_TYPES or self.layer.compute_dtype in _HALF_TYPES

    def read(self, value: Any) -> np.ndarray:
        array = self.host.runtime.numpy(value)
        return array if array.dtype == "float64" else array.astype("float32")

    def is_dead(self) -> bool:
        return not any(self.read(factor).any() for factor in self.factors)

    def fingerprint(self) -> np.ndarray:
        """Of the sum, which is what a load leaves in the base."""
        return identity.fingerprint(self.read(getattr(self.layer, self.name)))


class _Record(NamedTuple):
    """The keys of one adapter's arrays in a file."""

    fingerprint: str
    first: str
    second: str
    base: str

    @classmethod
    def at(cls, index: int) -> "_Record":
        return cls(*(f"lora_{index}_{part}" for part in cls._fields))


def _adapters(host: KerasHost, model: Any) -> list[_Adapter]:
    if (
        model is None
        or not model.built
        or not any(weight.name.startswith("lora_") for weight in _weights(model))
    ):
        return []
    layers = [layer for layer in host.layers(model) if getattr(layer, "lora_enabled", False)]
    names = ("kernel", "embeddings")
    return [
        _Adapter(host, layer, name)
        for layer in layers
        for name in names
        if hasattr(layer, f"lora_{name}_a")
    ]


def _weights(model: Any) -> list[Any]:
    return [
        weight for weight in model.weights if hasattr(weight, "path")
    ]  # Only Keras 3 has LoRA, and paths.


def save(host: KerasHost, model: Any, store: Any) -> None:
    """Writes the factors of a model's layers into an optimizer's part of a file."""
    adapters = [adapter for adapter in _adapters(host, model) if not adapter.is_quantized]
    for index, adapter in enumerate(adapters):
        record = _Record.at(index)
        store[record.fingerprint] = adapter.fingerprint()
        store[record.first], store[record.second] = map(adapter.read, adapter.factors)
        if adapter.is_merged_coarsely:
            store[record.base] = host.runtime.numpy(adapter.base)


def restore(host: KerasHost, model: Any, store: Any) -> None:
    """Gives the layers that have just been loaded their factors back."""
    keys = set(store.keys())
    records = list(
        itertools.takewhile(lambda record: record.first in keys, map(_Record.at, itertools.count()))
    )
    adapters = _adapters(host, model) if records else []
    loaded = [adapter for adapter in adapters if not adapter.is_quantized and adapter.is_dead()]
    for adapter, record in _matches(loaded, records, store):
        base = np.asarray(store[record.base]) if record.base in keys else None
        _unmerge(adapter, [np.asarray(store[key]) for key in (record.first, record.second)], base)


def _matches(
    adapters: list[_Adapter], records: list[_Record], store: Any
) -> list[tuple[_Adapter, _Record]]:
    """Pairs by the values of the merged kernels, the closest first. Only equal kernels go by their order."""
    shapes = [(np.shape(store[record.first]), np.shape(store[record.second])) for record in records]
    prints = [np.asarray(store[record.fingerprint]) for record in records]
    candidates = []
    for present, adapter in enumerate(adapters):
        own_shapes, own_print = tuple(map(ops.shape, adapter.factors)), adapter.fingerprint()
        for saved in range(len(records)):
            distance = np.linalg.norm(own_print - prints[saved])
            if shapes[saved] == own_shapes and distance <= _HALF_ROUNDING * np.linalg.norm(
                own_print
            ):
                candidates.append((distance, present, saved))
    pairs: dict[int, int] = {}
    for _, present, saved in sorted(candidates):
        if present not in pairs and saved not in pairs.values():
            pairs[present] = saved
    return [(adapters[present], records[saved]) for present, saved in pairs.items()]


def _unmerge(adapter: _Adapter, factors: list[np.ndarray], saved_base: np.ndarray | None) -> None:
    layer, merged = adapter.layer, adapter.read(adapter.base)
    scale = getattr(layer, "lora_alpha", layer.lora_rank) / layer.lora_rank
    product = scale * (factors[0] @ factors[1])
    base = merged - product
    if saved_base is not None:
        rounding = _HALF_ROUNDING * (np.abs(merged) + np.abs(product).max())
        # It does not fit a layer that has another lora_alpha now.
        if np.all(np.abs(saved_base.astype(base.dtype) - base) <= rounding):
            base = saved_base.astype(base.dtype)
    for variable, value in zip([adapter.base, *adapter.factors], [base, *factors], strict=True):
        variable.assign(value)


def revive(host: KerasHost, model: Any) -> None:
    """Draws the first factor anew wherever both are zero. The second stays zero, so no output changes."""
    redrawn = []
    for index, adapter in enumerate(_adapters(host, model)):
        first, second = adapter.factors
        if second.trainable and adapter.is_dead():
            # Keras's default, with a seed, so that all workers draw the same.
            first.assign(host.library.initializers.HeUniform(seed=index)(first.shape, first.dtype))
            redrawn.append(path_of(first))
    if redrawn:
        warnings.warn(
            f"Both LoRA factors of {len(redrawn)} layers are zero, as Keras leaves them after a load, and could never "
            f"learn. The first factor is drawn anew, which changes no output: {redrawn[:5]}. To resume the factors "
            "themselves, save and load a model that is compiled with a tfa_optreg optimizer, and not quantized.",
            stacklevel=2,
        )
