"""The devices of a mesh share the work on matrices, as `step/sharing.py` describes.

In a round, all devices send their parts of each param to its owner, and get parts of the result
back. So a device holds one whole matrix at a time, however the weights and the slots are divided.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tfa_optreg import ops
from tfa_optreg.backends.jax import layouts
from tfa_optreg.backends.jax.padding import cropped, padded
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.traits import is_built_in, traits_of
from tfa_optreg.step import sharing
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.param import Param
from tfa_optreg.step.sharing import WEIGHT, Round
from tfa_optreg.step.step import Job, Step, read_inputs, run_plainly
from tfa_optreg.step.tasks import Inputs, perform, update

Arrays: TypeAlias = dict[str, Array]

_GRADIENT = "the gradient"


def update_in_rounds(
    step: Step, params: Sequence[Param], numbers: Numbers, is_taken: Array
) -> list[Param]:
    """Gives the params that it has left. `is_taken` says whether the step's results will count."""
    by_mesh: dict[Mesh, list[Param]] = {}
    for param in params:
        if sharding := layouts.placement_in_step(param.variable):
            by_mesh.setdefault(sharding.mesh, []).append(param)
    updated: set[int] = set()
    for mesh, on_mesh in by_mesh.items():
        for members in sharing.in_rounds(on_mesh, mesh.size):
            _update(step, members, numbers, mesh, is_taken)
            updated.update(map(id, members))
    return [param for param in params if id(param) not in updated]


def _update(step: Step, members: Round, numbers: Numbers, mesh: Mesh, is_taken: Array) -> None:
    backend = step.backend
    is_due = is_taken & sharing.is_any_due(backend, members)
    jobs = [step.job(update, param, numbers) for param in members]
    works = [_Work(job, param, mesh) for job, param in zip(jobs, members, strict=True)]
    for job, param in zip(jobs, members, strict=True):
        run_plainly(job, param.settled(False))

    resting = [{name: backend.read(each) for name, each in w.targets.items()} for w in works]
    at_turn = functools.partial(_by_owners, works, mesh)
    results = ops.cond(is_due, at_turn, lambda: resting)
    for work, result in zip(works, results, strict=True):
        for name, variable in work.targets.items():
            backend.assign(variable, result[name])
        layouts.keep_in_place(work.targets.values())


class _Work:
    """One param's whole update, as a function of those of its arrays that are divided.

    Attributes:
        divided: Those arrays, as they are before the step. Every device has the others.
        targets: The variables that the owner's result is for.
        inbound: How the first travel to the owner.
        outbound: How the result travels back.
    """

    def __init__(self, job: Job, param: Param, mesh: Mesh) -> None:
        self._formula = param.formula
        self._numbers = job.arrays
        weight, gradient, state, _ = read_inputs(job, param)
        self._arrays = {WEIGHT: weight, _GRADIENT: gradient, **state}
        variables = sharing.changed_by_update(param)
        lying_like = variables | {_GRADIENT: param.variable}
        cuts = {name: _Cut(self._arrays[name], like, mesh) for name, like in lying_like.items()}

        self.divided = {name: self._arrays[name] for name in cuts if cuts[name].is_divided}
        self.inbound = _Parcel({name: cuts[name] for name in self.divided}, mesh.size, job.dtype)

        rule = param.formula.rule
        known_to_all = traits_of(rule).slots_before_matrix_work if is_built_in(type(rule)) else ()
        self.targets = {name: each for name, each in variables.items() if name not in known_to_all}
        self.outbound = _Parcel({name: cuts[name] for name in self.targets}, mesh.size, job.dtype)

    def on_owner(self, parcel: Array, width: int) -> Array:
        state = self._arrays | self.inbound.unpacked(parcel)
        weight, gradient = state.pop(WEIGHT), state.pop(_GRADIENT)
        result = perform(update, self._formula, Inputs(weight, gradient, state, self._numbers))
        moved = weight if result.weight is None else result.weight
        return self.outbound.packed({**state, **result.slots, WEIGHT: moved}, width)


def _by_owners(works: Sequence[_Work], mesh: Mesh) -> list[Arrays]:
    """The result of each work, which only one device has computed."""
    axes = mesh.axis_names
    inbound_width = max(1, *(work.inbound.width for work in works))  # Never an empty message.
    outbound_width = max(work.outbound.width for work in works)
    branches = [functools.partial(work.on_owner, width=outbound_width) for work in works]

    def idle(parcel: Array) -> Array:
        return jnp.zeros((mesh.size, outbound_width), parcel.dtype)

    def on_one_device(own_rows: Array) -> Array:
        parcel = jax.lax.all_to_all(own_rows, axes, split_axis=0, concat_axis=1, tiled=True)[0]
        result = jax.lax.switch(jax.lax.axis_index(axes), [*branches, idle], parcel)
        return jax.lax.all_to_all(result[None], axes, split_axis=1, concat_axis=0, tiled=True)

    parcels = jnp.stack([work.inbound.packed(work.divided, inbound_width) for work in works])
    for_each_device = padded(parcels, (mesh.size, *parcels.shape[1:]))
    by_rows = PartitionSpec(None, axes)
    on_all_devices = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=by_rows, out_specs=by_rows, check_vma=False
    )
    results = on_all_devices(for_each_device)
    return [work.outbound.unpacked(results[owner]) for owner, work in enumerate(works)]


# Arrays of any shape and sharding, in one form for sending


class _Cut:
    """Turns an array into a matrix with a row for each device, which holds that row already.

    Args:
        example: Has the array's shape and type.
        like: A variable that lies on the mesh as the array does.
    """

    def __init__(self, example: Array, like: Variable, mesh: Mesh) -> None:
        self._example = example
        self._shape = example.shape or (1,)
        sharding = layouts.sharding_of(like) or NamedSharding(mesh, PartitionSpec())
        self.is_divided = not sharding.is_fully_replicated
        self._padded_shape, sharding = layouts.divided(self._shape, sharding, fewest_to_pad=0)
        self.width = math.prod(self._padded_shape) // mesh.size

        # Each axis is split into those of the mesh that divide it, and a device's part of it.
        labels: list[str | int] = []
        self._split_shape = []
        for axis, names in enumerate(layouts.mesh_axes_of(sharding, len(self._shape))):
            counts = [mesh.shape[name] for name in names]
            labels += [*names, axis]
            self._split_shape += [*counts, self._padded_shape[axis] // math.prod(counts)]
        self._order = list(map(labels.index, [*mesh.axis_names, *range(len(self._shape))]))

    def to_rows(self, x: Array) -> Array:
        split = padded(x.reshape(self._shape), self._padded_shape).reshape(self._split_shape)
        return split.transpose(self._order).reshape(-1, self.width)

    def from_rows(self, rows: Array) -> Array:
        by_device = rows.reshape([self._split_shape[axis] for axis in self._order])
        x = by_device.transpose(np.argsort(self._order)).reshape(self._padded_shape)
        whole = cropped(x, self._shape).reshape(self._example.shape)
        return whole.astype(self._example.dtype)


class _Parcel(NamedTuple):
    """The rows of several arrays, side by side. `dtype` holds the values of packed slots too."""

    cuts: Mapping[str, _Cut]
    devices: int
    dtype: str

    @property
    def width(self) -> int:
        return sum(cut.width for cut in self.cuts.values())

    def packed(self, arrays: Arrays, width: int) -> Array:
        parts = [cut.to_rows(arrays[name]).astype(self.dtype) for name, cut in self.cuts.items()]
        padding = jnp.zeros((self.devices, width - self.width), self.dtype)
        return jnp.concatenate([*parts, padding], axis=1)

    def unpacked(self, rows: Array) -> Arrays:
        arrays, start = {}, 0
        for name, cut in self.cuts.items():
            arrays[name] = cut.from_rows(rows[:, start : start + cut.width])
            start += cut.width
        return arrays
