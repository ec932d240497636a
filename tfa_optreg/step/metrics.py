"""What a step measures about itself, when it is asked to: totals, and a log of each gradient."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.param import Param, ReplicaView, with_gradients, without_scales
from tfa_optreg.step.state import NewVariable
from tfa_optreg.step.tasks import Sums

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend
    from tfa_optreg.step.step import Step
    from tfa_optreg.step.stepper import Stepper

# All but "rate", which is the latest step's, are sums over steps.
TOTALS = ("steps", "gradient_norm", "clipped", "update_norm", "weight_norm", "rate")

# Outside a native loop, comparing whole variables would cost as much as the update itself.
_SAMPLE_SIZE = 2**14

# Scalars to add up, under the names of the sums of `tasks.measured_update`.
_Parts: TypeAlias = dict[str, list[Array]]


class _Snapshot(NamedTuple):
    """Enough of a weight to tell its size, and later how far it has moved.

    Attributes:
        sample: Every `stride`th element.
        rows: The rows that a lazy step moves, or None for any other step.
    """

    sample: Array
    stride: int
    rows: Array


@contextlib.contextmanager
def measured(step: Step, params: Sequence[Param], numbers: Numbers, so_far: Sums) -> Iterator[None]:
    """A scope around the params' update, which measures it if the step has totals.

    `so_far` has the sums of `tasks.measured_update` for the step's other params, if any.
    """
    if not step.metric_totals or not (params or so_far):
        yield
        return
    backend = step.backend
    before = [_snapshot(backend, param) for param in params]
    readings = [snapshot.sample for snapshot in before]
    readings += [snapshot.rows for snapshot in before if snapshot.rows is not None]
    with backend.after(readings):
        yield

    after = [_snapshot(backend, param) for param in params]
    parts = _gradient_parts(backend, params)
    parts["squared_move"] = list(map(functools.partial(_squared_move, backend), before, after))
    parts["squared_weight"] = [_squared_norm(backend, old.sample) * old.stride for old in before]
    for name, value in so_far.items():
        parts[name].append(ops.cast(value, "float32"))
    measures = {
        "steps": 1.0,
        **_gradient_measures(step, parts),
        "update_norm": ops.sqrt(_total(backend, parts["squared_move"])),
        "weight_norm": ops.sqrt(_total(backend, parts["squared_weight"])),
    }
    for name, value in measures.items():
        backend.increment(step.metric_totals[name], value)
    rate = step.effective_rate(numbers)
    backend.assign(step.metric_totals["rate"], backend.read(rate, "float32"))


def measure_gradients(step: Step, params: Sequence[Param]) -> None:
    """Measures gradients that inner optimizers will step by.

    Only finite ones count, because the inner optimizers may skip any others.
    """
    measures = _gradient_measures(step, _gradient_parts(step.backend, params))
    norm = measures["gradient_norm"]
    for name, value in (measures | {"steps": ops.ones_like(norm)}).items():
        step.backend.increment(step.metric_totals[name], ops.where(ops.isfinite(norm), value, 0.0))


def _gradient_parts(backend: Backend, params: Sequence[Param]) -> _Parts:
    parts: _Parts = {"squared_gradient": [], "clipped": [backend.read(0.0, "float32")]}
    for param in params:
        gradient = ops.cast(backend.values_of(param.gradient), "float32")
        squared_norm = backend.squared_norm(gradient)
        limits = param.options.clipvalue or None, param.options.clipnorm or None
        parts["squared_gradient"].append(squared_norm)
        parts["clipped"] += tasks.exceeded_limits(gradient, squared_norm, *limits)
    return parts


def _gradient_measures(step: Step, parts: _Parts) -> dict[str, Array]:
    """The gradients' joint norm, and 1 if the options clip any of them, or else 0."""
    norm = ops.sqrt(_total(step.backend, parts["squared_gradient"]))
    is_clipped = _total(step.backend, parts["clipped"]) > 0
    if step.options.global_clipnorm:
        is_clipped = is_clipped | (norm > step.options.global_clipnorm)
    return {"gradient_norm": norm, "clipped": ops.cast(is_clipped, "float32")}


def _total(backend: Backend, scalars: Sequence[Array]) -> Array:
    return ops.sum(backend.stack(scalars))


def _snapshot(backend: Backend, param: Param) -> _Snapshot:
    stride = _stride(ops.shape(param.variable))
    flat = ops.reshape(backend.read(param.variable), (-1,))
    sample = ops.cast(flat[::stride], "float32") + 0.0  # A copy: PyTorch updates in place.
    return _Snapshot(sample, stride, backend.moving_rows(param))


def _stride(shape: tuple[int, ...]) -> int:
    """One that shares no divisor with the number of columns, so that a sample covers them all."""
    columns = math.prod(shape[1:])
    least = math.ceil(math.prod(shape) / _SAMPLE_SIZE)
    return next(stride for stride in itertools.count(least) if math.gcd(stride, columns) == 1)


def _squared_move(backend: Backend, before: _Snapshot, after: _Snapshot) -> Array:
    if before.rows is not None:
        return _squared_norm(backend, after.rows - before.rows)
    return _squared_norm(backend, after.sample - before.sample) * before.stride


def _squared_norm(backend: Backend, x: Array) -> Array:
    return backend.squared_norm(ops.cast(x, "float32"))


# Each variable's gradient


class GradientLog(NamedTuple):
    """The latest batch's squared norms. Once one is not finite, it stays until it is cleared.

    Attributes:
        keys: Those of the weights.
        variable: A vector with a number for each, and then the count of the batches that it saw.
            None until the weights are known.
    """

    keys: Sequence[Hashable] = ()
    variable: Variable | None = None

    def made_for(self, stepper: Stepper) -> GradientLog:
        if self.variable is not None or stepper.state.is_empty():
            return self
        weights = [each for each in stepper.known_variables() if getattr(each, "trainable", True)]
        wanted = NewVariable(stepper.name, "gradient_log", 0.0, (len(weights) + 1,), "float32")
        with stepper.backend.creating(stepper.state.variables()[0]):
            variable = stepper.host.new_variable(wanted)
        return GradientLog(list(map(stepper.backend.key, weights)), variable)

    def on_replica(self, view: ReplicaView) -> GradientLog | None:
        return (
            None if self.variable is None else GradientLog(self.keys, view.copy_of(self.variable))
        )


def log_gradients(step: Step, log: GradientLog, params: Sequence[Param]) -> None:
    assert log.variable is not None
    backend = step.backend
    earlier = backend.read(log.variable)
    squares = {
        backend.key(param.variable): _squared_norm(backend, backend.values_of(param.gradient))
        for param in without_scales(with_gradients(params))
    }
    entries = [squares[key] if key in squares else earlier[i] for i, key in enumerate(log.keys)]
    latest = backend.stack([*entries, earlier[len(entries)] + 1])
    backend.assign(log.variable, ops.where(ops.isfinite(ops.sum(earlier)), latest, earlier))
