"""What a step measures about itself, when asked. Each measure is added to a running total."""

import math
from collections.abc import Sequence
from typing import Any

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.options import Options
from tfa_optreg.step.tasks import Item

TOTALS = ("steps", "gradient_norm", "clipped", "update_norm", "weight_norm", "rate")

# Comparing whole variables would cost as much as the update itself.
_SAMPLE = 2**14


def _stride(item: Item) -> int:
    """Shares no divisor with the number of columns, so that a sample covers all of them."""
    shape = ops.shape(item.variable)
    stride = math.ceil(math.prod(shape) / _SAMPLE)
    return next(step for step in range(stride, 2**62) if math.gcd(step, math.prod(shape[1:])) == 1)


def gradient_measures(
    engine: Engine, items: Sequence[Item], options: Options
) -> tuple[Array, Array]:
    """The gradients' joint norm, and 1 if the options clip any of them."""
    gradients = [ops.cast(engine.values(item.gradient), "float32") for item in items]
    squares = engine.stack(list(map(engine.squared_norm, gradients)))
    norm, excess = ops.sqrt(ops.sum(squares)), [engine.read(0.0, "float32")]
    if options.global_clipnorm:
        excess.append(norm - options.global_clipnorm)
    if options.clipnorm:
        excess.append(ops.sqrt(ops.max(squares)) - options.clipnorm)
    if options.clipvalue:
        excess += [ops.max(ops.abs(gradient)) - options.clipvalue for gradient in gradients]
    return norm, ops.cast(ops.max(engine.stack(excess)) > 0, "float32")


def add_gradients(
    engine: Engine, totals: dict[str, Any], items: Sequence[Item], options: Options
) -> None:
    """Measures gradients that other optimizers will step by. Only finite ones count, as others may be skipped."""
    norm, clipped = gradient_measures(engine, items, options)
    is_finite = ops.isfinite(norm)
    for name, value in {
        "steps": ops.ones_like(norm),
        "gradient_norm": norm,
        "clipped": clipped,
    }.items():
        engine.increment(totals[name], ops.where(is_finite, value, 0.0))


class Meter:
    """Made before a step's update, and finished after it."""

    def __init__(self, engine: Engine, totals: dict[str, Any], items: Sequence[Item]) -> None:
        self._engine, self._totals, self._items = engine, totals, items
        self._strides = list(map(_stride, items))
        self._weights = self._samples()
        self._rows = list(map(engine.moving_rows, items))
        self.readings = [x for x in self._weights + self._rows if x is not None]

    def _samples(self) -> list[Array]:
        return [
            self._engine.sample(item.variable, stride)
            for item, stride in zip(self._items, self._strides, strict=True)
        ]

    def _squared_norm(self, x: Array, stride: int = 1) -> Array:
        return self._engine.squared_norm(ops.cast(x, "float32")) * stride

    def finish(self, options: Options, rate: Array) -> None:
        engine = self._engine
        norm, clipped = gradient_measures(engine, self._items, options)
        moves = [
            self._squared_norm(after - before, stride)
            if rows is None
            else self._squared_norm(engine.moving_rows(item) - rows)
            for item, before, after, rows, stride in zip(
                self._items, self._weights, self._samples(), self._rows, self._strides, strict=True
            )
        ]
        sizes = list(map(self._squared_norm, self._weights, self._strides))
        measured = {
            "steps": 1.0,
            "gradient_norm": norm,
            "clipped": clipped,
            "update_norm": ops.sqrt(ops.sum(engine.stack(moves))),
            "weight_norm": ops.sqrt(ops.sum(engine.stack(sizes))),
        }
        for name, value in measured.items():
            engine.increment(self._totals[name], value)
        engine.assign(self._totals["rate"], engine.read(rate, "float32"))
