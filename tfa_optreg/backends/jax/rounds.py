"""The devices of a mesh share the work on matrices, as `step/sharing.py` describes.

In a round, all devices send their parts of each param to its owner, and get parts of the result
back. So a device holds one whole matrix at a time, however the weights and the slots are divided.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from tfa_optreg import ops
from tfa_optreg.backends.jax import layouts
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.traits import is_built_in
from tfa_optreg.step import sharing
from tfa_optreg.step.formula import Formula, Numbers
from tfa_optreg.step.param import Param
from tfa_optreg.step.sharing import WEIGHT, Round
from tfa_optreg.step.step import Job, Step, read_inputs, run_plainly
from tfa_optreg.step.tasks import Inputs, perform, update

Arrays: TypeAlias = dict[str, Array]

_GRADIENT = "the gradient"

# In our rules the work does not change this slot, so every device computes it for itself.
_MOMENTUM = "m"


def update_in_rounds(
    step: Step, params: Sequence[Param], numbers: Numbers, is_taken: Array
) -> list[Param]:
    """Gives the params that it has left. `is_taken` says whether the step's results will count."""
    by_mesh: dict[Mesh, list[Param]] = {}
    for param in params:
        if sharding := layouts.sharding_of(param.variable):
            by_mesh.setdefault(sharding.mesh, []).append(param)
    updated = set()
    for mesh, on_mesh in by_mesh.items():
        for members in sharing.in_rounds(on_mesh, mesh.size):
            _update(step, members, numbers, mesh, is_taken)
            updated.update(map(id, members))
    return [param for param in params if id(param) not in updated]


def _update(step: Step, members: Round, numbers: Numbers, mesh: Mesh, is_taken: Array) -> None:
    backend = step.backend
    is_due = is_taken & sharing.is_any_due(backend, members)
    jobs = [step.job(update, param, numbers) for param in members]
    works = [_Work(job, param) for job, param in zip(jobs, members, strict=True)]
    for job, param in zip(jobs, members, strict=True):
        run_plainly(job, param.settled(False))

    resting = [jax.tree.map(backend.read, work.targets) for work in works]
    at_turn = functools.partial(_by_owners, works, mesh, members[0].dtype)
    results = ops.cond(is_due, at_turn, lambda: resting)
    jax.tree.map(backend.assign, [work.targets for work in works], results)


class _Work:
    """One param's whole update, as a function of those of its arrays that are divided.

    Attributes:
        divided: Those arrays, as they are before the step. Every device has the others.
        targets: The variables that the owner's result is for.
    """

    def __init__(self, job: Job, param: Param) -> None:
        self._formula: Formula = param.formula
        self._numbers = job.arrays
        weight, gradient, state, _ = read_inputs(job, param)
        self._arrays = {WEIGHT: weight, _GRADIENT: gradient, **state}
        self.targets = sharing.changed_by_update(param)
        lying_as = self.targets | {_GRADIENT: param.variable}
        self.divided = {name: self._arrays[name] for name in lying_as if _is_divided(lying_as[name])}
        if is_built_in(type(param.formula.rule)):
            self.targets.pop(_MOMENTUM, None)

    def __call__(self, whole: Arrays) -> Arrays:
        state = self._arrays | whole
        weight, gradient = state.pop(WEIGHT), state.pop(_GRADIENT)
        result = perform(update, self._formula, Inputs(weight, gradient, state, self._numbers))
        moved = weight if result.weight is None else result.weight
        after = {**state, **result.slots, WEIGHT: moved}
        return {name: after[name] for name in self.targets}


def _is_divided(variable: Variable) -> bool:
    sharding = layouts.sharding_of(variable)
    return sharding is not None and not sharding.is_fully_replicated


def _by_owners(works: Sequence[_Work], mesh: Mesh, dtype: str) -> list[Arrays]:
    """The result of each work, which only one device has computed."""
    devices, axes = mesh.size, mesh.axis_names
    given = _Parcels([work.divided for work in works], devices, dtype)
    wanted = _Parcels([work.targets for work in works], devices, dtype)

    def branch_for(work: _Work) -> Callable[[Array], Array]:
        return lambda parcel: wanted.packed(work(given.unpacked(parcel, work.divided)))

    def on_one_device(parts: Array) -> Array:
        parcel = jax.lax.all_to_all(parts, axes, 0, 1, tiled=True)[0] if parts.size else None
        branches = [*map(branch_for, works), lambda _: wanted.packed({})]
        result = jax.lax.switch(jax.lax.axis_index(axes), branches, parcel)
        return jax.lax.all_to_all(result[None], axes, 1, 0, tiled=True)

    idle = [{}] * (devices - len(works))
    sent = jnp.stack([given.packed(arrays) for arrays in [*(w.divided for w in works), *idle]])
    by_rows = PartitionSpec(None, axes)
    on_all = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=by_rows, out_specs=by_rows, check_vma=False
    )
    received = on_all(sent)
    return [wanted.unpacked(received[owner], work.targets) for owner, work in enumerate(works)]


class _Parcels:
    """A parcel holds several arrays as one matrix, with a row for each device's part of them.

    Args:
        contents: For each parcel, what has the shapes of its arrays. All get the largest's width.
    """

    def __init__(self, contents: Sequence[Arrays], devices: int, dtype: str) -> None:
        self._devices = devices
        self._dtype = dtype
        self._width = max(sum(map(self._width_of, arrays.values())) for arrays in contents)

    def packed(self, arrays: Mapping[str, Array]) -> Array:
        columns = [jnp.zeros((self._devices, 0), self._dtype)]
        for x in map(jnp.atleast_1d, arrays.values()):
            axis, shape = self._cut_of(x)
            parts = jnp.moveaxis(layouts.padded(x, shape), axis, 0).reshape(self._devices, -1)
            columns.append(parts.astype(self._dtype))
        return layouts.padded(jnp.concatenate(columns, 1), (self._devices, self._width))

    def unpacked(self, parcel: Array, like: Mapping[str, Array]) -> Arrays:
        arrays, start = {}, 0
        for name, example in like.items():
            axis, shape = self._cut_of(example)
            end = start + self._width_of(example)
            parts = parcel[:, start:end].reshape(shape[axis], *shape[:axis], *shape[axis + 1 :])
            x = layouts.cropped(jnp.moveaxis(parts, 0, axis), ops.shape(example) or (1,))
            arrays[name] = x.reshape(ops.shape(example)).astype(ops.dtype(example))
            start = end
        return arrays

    def _cut_of(self, x: Array) -> tuple[int, list[int]]:
        """The axis, and the padded shape. They are a sharded slot's, so its parts need not move."""
        shape = list(ops.shape(x) or (1,))
        axis = layouts.axis_to_divide(tuple(shape), [self._devices] * len(shape))
        shape[axis] = layouts.rounded_up(shape[axis], self._devices)
        return axis, shape

    def _width_of(self, x: Array) -> int:
        _, shape = self._cut_of(x)
        return math.prod(shape) // self._devices
