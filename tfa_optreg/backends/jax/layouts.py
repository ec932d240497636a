"""How a slot lies on a mesh under `shard_state`. XLA derives the rest of the step from that."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.step.state import PaddedSlot, stored

Shape: TypeAlias = tuple[int, ...]

# A smaller slot that cannot be divided evenly stays whole.
_FEWEST_NUMBERS_TO_PAD = 1024


def sharding_of(variable: Variable) -> NamedSharding | None:
    """None unless it lies on several devices, of a mesh on which XLA places the work."""
    sharding = as_sharding(getattr(stored(variable), "_layout", None))
    if not isinstance(sharding, NamedSharding) or sharding.mesh.size == 1:
        return None
    return None if getattr(sharding.mesh, "explicit_axes", ()) else sharding


def as_sharding(layout: Any) -> Any:
    """From a layout of Keras's, or from a `Format` of JAX's."""
    if isinstance(layout, keras.distribution.TensorLayout):
        mesh = layout.device_mesh
        return NamedSharding(mesh.backend_mesh, PartitionSpec(*layout.axes))
    return getattr(layout, "sharding", layout)


def divided(
    shape: Shape, sharding: NamedSharding, fewest_to_pad: float = _FEWEST_NUMBERS_TO_PAD
) -> tuple[Shape, NamedSharding]:
    """Divides an array further, along each axis of the mesh on which `sharding` would repeat it.

    JAX stores only equal parts, so the shape that this gives may be padded.
    """
    sizes = sharding.mesh.shape
    names = mesh_axes_of(sharding, len(shape))

    def parts_of_axes() -> list[int]:
        return [math.prod(sizes[name] for name in of_axis) for of_axis in names]

    unused = [name for name in sizes if not any(name in of_axis for of_axis in names)]
    for name in unused if shape and all(shape) else ():
        parts = [earlier * sizes[name] for earlier in parts_of_axes()]
        growth = [_rounded_up(size, count) / size for size, count in zip(shape, parts, strict=True)]
        axis = growth.index(min(growth))  # The first, as rows keep the blocks of 8-bit slots whole.
        if growth[axis] == 1 or math.prod(shape) >= fewest_to_pad:
            names[axis] += (name,)
    padded_shape = tuple(map(_rounded_up, shape, parts_of_axes()))
    spec = PartitionSpec(*(of_axis or None for of_axis in names))
    return padded_shape, NamedSharding(sharding.mesh, spec)


def mesh_axes_of(sharding: NamedSharding, rank: int) -> list[tuple[str, ...]]:
    """For each axis of an array, the names of those axes of the mesh that divide it."""
    spec = [*sharding.spec, *[None] * rank][:rank]
    return [(each,) if isinstance(each, str) else tuple(each or ()) for each in spec]


def _rounded_up(size: int, parts: int) -> int:
    return size + -size % parts


def padded(x: Array, shape: Sequence[int]) -> Array:
    return jax.numpy.pad(x, _widths(x, shape))


def _widths(x: Array, shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)]


def cropped(x: Array, shape: Sequence[int]) -> Array:
    return x[tuple(map(slice, shape))]


class Padded(PaddedSlot):
    """It stands for a Keras variable of the slot's own shape."""

    stored: keras.Variable

    @property
    def value(self) -> Array:
        return cropped(self.stored.value, self.shape)

    def assign(self, value: Array) -> None:
        value = keras.ops.convert_to_tensor(value, self.dtype)
        if ops.shape(value) != self.shape:
            raise ValueError(f"{self.path} has shape {self.shape}. Received: {ops.shape(value)}")
        self.stored.assign(padded(value, self.stored.shape))

    def numpy(self) -> np.ndarray:
        return np.array(self.value)

    def __jax_array__(self) -> Array:
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value, dtype)


def assign_in_parts(variable: Variable, value: np.ndarray) -> None:
    """Keras would put all of it on one device, and have the processes compare their copies."""
    target = stored(variable)
    if target is not variable:
        value = np.pad(value, _widths(value, target.shape))
    parts = jax.make_array_from_callback(value.shape, sharding_of(target), value.__getitem__)
    target.assign(parts)


def on_present_mesh(targets: Any) -> Any:
    """Divides each of these nested `ShapeDtypeStruct`s that has no sharding, as far as it can."""
    whole = NamedSharding(
        keras.distribution.distribution().device_mesh.backend_mesh, PartitionSpec()
    )

    def placed(target: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        _, sharding = divided(target.shape, whole, fewest_to_pad=math.inf)
        return jax.ShapeDtypeStruct(
            target.shape, target.dtype, sharding=target.sharding or sharding
        )

    return jax.tree.map(placed, targets)


def can_place_work() -> bool:
    """Not inside a `shard_map` or a `pmap` of the user's, nor before JAX 0.6.1."""
    return hasattr(jax, "shard_map") and not jax.sharding.get_abstract_mesh().manual_axes


def keep_in_place(variables: Sequence[Variable]) -> None:
    """Ends a traced step. In a loop of the user's, XLA would otherwise choose where results lie."""
    on_host: list[keras.Variable] = list(map(stored, variables))
    for variable in on_host:
        sharding = sharding_of(variable)
        if sharding is not None:
            variable.assign(jax.lax.with_sharding_constraint(variable.value, sharding))
