"""Where arrays lie on a mesh. `shard_state` says no more, and XLA divides the update by that."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tfa_optreg import ops
from tfa_optreg.backends.jax.padding import StoredVariable, padded
from tfa_optreg.ops.libraries import is_traced_by_jax
from tfa_optreg.protocols import Variable
from tfa_optreg.step.state import stored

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
    shape: Shape, sharding: NamedSharding, fewest_to_pad: int = _FEWEST_NUMBERS_TO_PAD
) -> tuple[Shape, NamedSharding]:
    """Divides an array further, along each axis of the mesh on which `sharding` would repeat it.

    JAX stores only equal parts, so the shape that this gives may be padded.
    """
    if not shape or 0 in shape:
        return shape, sharding
    sizes = sharding.mesh.shape
    names = mesh_axes_of(sharding, len(shape))
    parts = [math.prod(sizes[name] for name in of_axis) for of_axis in names]
    unused = [name for name in sizes if not any(name in of_axis for of_axis in names)]
    for name in unused:
        finer = [count * sizes[name] for count in parts]
        growth = [_rounded_up(size, count) / size for size, count in zip(shape, finer, strict=True)]
        axis = growth.index(min(growth))  # The first, as rows keep the blocks of 8-bit slots whole.
        if growth[axis] == 1 or math.prod(shape) >= fewest_to_pad:
            names[axis] += (name,)
            parts[axis] = finer[axis]
    padded_shape = tuple(map(_rounded_up, shape, parts))
    spec = PartitionSpec(*(of_axis or None for of_axis in names))
    return padded_shape, NamedSharding(sharding.mesh, spec)


def mesh_axes_of(sharding: NamedSharding, rank: int) -> list[tuple[str, ...]]:
    """For each axis of an array, the names of those axes of the mesh that divide it."""
    spec = [*sharding.spec, *[None] * rank][:rank]
    return [(each,) if isinstance(each, str) else tuple(each or ()) for each in spec]


def _rounded_up(size: int, parts: int) -> int:
    return size + -size % parts


def keeps_type_in_parts(variable: Variable) -> bool:
    """With `explicit_x64`, JAX rounds float64 to float32 whenever it divides an array anew."""
    dtype = ops.dtype(variable)
    return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)


def assign_in_parts(variable: Variable, value: np.ndarray) -> None:
    """Keras would put all of it on one device, and have the processes compare their copies."""
    target = stored(variable)
    if isinstance(target, StoredVariable):
        value = padded(value, target.shape)
    parts = jax.make_array_from_callback(value.shape, sharding_of(target), value.__getitem__)
    target.assign(parts)


def on_present_mesh(targets: Any) -> Any:
    """Divides each of these nested `ShapeDtypeStruct`s that has no sharding.

    One that would need padding is loaded as NumPy's, or each device would hold all of it.
    """
    mesh = keras.distribution.distribution().device_mesh.backend_mesh
    whole = NamedSharding(mesh, PartitionSpec())

    def placed(target: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct | np.ndarray:
        if target.sharding is not None:
            return target
        shape, sharding = divided(target.shape, whole)
        if shape != target.shape:
            return np.empty(target.shape, target.dtype)
        return jax.ShapeDtypeStruct(shape, target.dtype, sharding=sharding)

    return jax.tree.map(placed, targets)


def keep_in_place(variables: Iterable[Variable]) -> None:
    """For a traced step. In a loop of the user's, XLA would otherwise choose where results lie."""
    as_stored: list[keras.Variable] = list(map(stored, variables))
    for variable in as_stored:
        sharding = placement_in_step(variable)
        if sharding is not None:
            variable.assign(jax.lax.with_sharding_constraint(variable.value, sharding))


def placement_in_step(variable: keras.Variable) -> NamedSharding | None:
    """`sharding_of`, if the step is being traced and may say which device does what.

    A loop of the user's may have put the value elsewhere, or be a `shard_map` or a `pmap`.
    """
    sharding = sharding_of(variable)
    if sharding is None or not hasattr(jax, "shard_map") or not is_traced_by_jax(variable.value):
        return None
    mesh = jax.typeof(variable.value).sharding.mesh
    return sharding if mesh.shape == sharding.mesh.shape and not mesh.manual_axes else None
