"""What a step measures about itself, when it is asked to. Each measure adds to a running total."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.step import shared_slots
from tfa_optreg.step.backends.base import Backend
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.step import Step, entry_point

# All but "rate", which is the latest step's, are sums over steps.
TOTALS = ("steps", "gradient_norm", "clipped", "update_norm", "weight_norm", "rate")

# Comparing whole variables would cost as much as the update itself.
_SAMPLE_SIZE = 2**14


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
def measured(step: Step, operands: Sequence[Operand], numbers: Numbers) -> Iterator[None]:
    """A scope around the operands' update, which measures it if the step has totals."""
    if not step.metric_totals or not operands:
        yield
        return
    backend = step.backend
    before = [_snapshot(backend, operand) for operand in operands]
    readings = [snapshot.sample for snapshot in before]
    readings += [snapshot.rows for snapshot in before if snapshot.rows is not None]
    with backend.after(readings):
        yield

    after = [_snapshot(backend, operand) for operand in operands]
    moves = [_squared_move(backend, old, new) for old, new in zip(before, after, strict=True)]
    sizes = [_squared_norm(backend, old.sample) * old.stride for old in before]
    gradient_norm, is_clipped = _gradient_measures(step, operands)
    measures = {
        "steps": 1.0,
        "gradient_norm": gradient_norm,
        "clipped": is_clipped,
        "update_norm": ops.sqrt(ops.sum(backend.stack(moves))),
        "weight_norm": ops.sqrt(ops.sum(backend.stack(sizes))),
    }
    for name, value in measures.items():
        backend.increment(step.metric_totals[name], value)
    rate = shared_slots.effective_rate(step, numbers)
    backend.assign(step.metric_totals["rate"], backend.read(rate, "float32"))


@entry_point
def measure_gradients(step: Step, operands: Sequence[Operand]) -> None:
    """Measures gradients that inner optimizers will step by.

    Only finite ones count, because the inner optimizers may skip any others.
    """
    norm, is_clipped = _gradient_measures(step, operands)
    is_finite = ops.isfinite(norm)
    measures = {"steps": ops.ones_like(norm), "gradient_norm": norm, "clipped": is_clipped}
    for name, value in measures.items():
        step.backend.increment(step.metric_totals[name], ops.where(is_finite, value, 0.0))


def _gradient_measures(step: Step, operands: Sequence[Operand]) -> tuple[Array, Array]:
    """The gradients' joint norm, and 1 if the options clip any of them, or else 0."""
    backend, options = step.backend, step.options
    gradients = [ops.cast(backend.values_of(operand.gradient), "float32") for operand in operands]
    squared_norms = [backend.squared_norm(gradient) for gradient in gradients]
    norm = ops.sqrt(ops.sum(backend.stack(squared_norms)))
    excesses = [backend.read(0.0, "float32")]
    if options.global_clipnorm:
        excesses.append(norm - options.global_clipnorm)
    for operand, gradient, squared_norm in zip(operands, gradients, squared_norms, strict=True):
        if operand.options.clipnorm:
            excesses.append(ops.sqrt(squared_norm) - operand.options.clipnorm)
        if operand.options.clipvalue:
            excesses.append(ops.max(ops.abs(gradient)) - operand.options.clipvalue)
    is_clipped = ops.max(backend.stack(excesses)) > 0
    return norm, ops.cast(is_clipped, "float32")


def _snapshot(backend: Backend, operand: Operand) -> _Snapshot:
    stride = _stride(ops.shape(operand.variable))
    flat = ops.reshape(backend.read(operand.variable), (-1,))
    sample = ops.cast(flat[::stride], "float32") + 0.0  # A copy: PyTorch updates in place.
    return _Snapshot(sample, stride, backend.moving_rows(operand))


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
