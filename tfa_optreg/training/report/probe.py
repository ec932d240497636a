"""Looks at a run's data, and sends it through the model again, to see what no gradient shows.

A NaN anywhere in a forward pass makes every gradient NaN, so only a new pass can find its layer.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.hosts import hooks
from tfa_optreg.hosts.base import KerasHost
from tfa_optreg.parts.calls import leaves
from tfa_optreg.parts.layers import ApiLayer
from tfa_optreg.parts.losses import is_regression
from tfa_optreg.protocols import Model, Value
from tfa_optreg.training import forward, outliers

_ROWS_IN_A_BATCH = 128
_MOST_BATCHES = 2000
_MOST_PASSES = 200
_BATCHES_FOR_A_SIZE = 4


class BadData(NamedTuple):
    """`row` is None unless the data is arrays. `layer` gets it first, if that is known."""

    part: str
    row: int | None
    layer: str | None


class Call(NamedTuple):
    """One call of a layer, with its arrays of floats."""

    layer: ApiLayer
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


class Probe:
    """It leaves the model as it is. Data that cannot be read twice shows nothing.

    Attributes:
        weights: Those with which to look for a NaN, by their keys.
        trained: The layers that are trained.
    """

    def __init__(self, host: KerasHost, model: Model, inputs: Value, targets: Value) -> None:
        self.model = model
        self.weights: dict[Hashable, np.ndarray] = {}
        self.trained: list[ApiLayer] = []
        self._host = host
        self._data = inputs, targets

    def bad_data(self) -> BadData | None:
        """The first NaN or infinity."""
        is_arrays = hooks.rows_of(self._host.library, self._data[0]) is not None
        for index, batch in enumerate(self._batches(_MOST_BATCHES)):
            for part, arrays in zip(("inputs", "targets"), batch, strict=True):
                bad = [~np.isfinite(np.atleast_1d(array)) for array in self._floats(arrays)]
                rows = [int(np.nonzero(flags)[0][0]) for flags in bad if flags.any()]
                if not rows:
                    continue
                row = index * _ROWS_IN_A_BATCH + min(rows) if is_arrays else None
                call = None
                if part == "inputs":
                    with self._weights_of(self.weights):
                        call = self._first_call(arrays, lambda call: not are_finite(call.inputs))
                return BadData(part, row, None if call is None else call.layer.name)
        return None

    def wild_rows(self) -> dict[str, np.ndarray]:
        """Their indices, for each part of the data that has any."""
        inputs, targets = self._data
        parts = {"inputs": inputs, "targets": targets if is_regression(self.model) else None}
        rows = {part: np.flatnonzero(outliers.wild_rows(data)) for part, data in parts.items()}
        return {part: indices for part, indices in rows.items() if indices.size}

    def first_bad_call(self) -> Call | None:
        """The first to end that gives NaN or infinity."""
        with self._weights_of(self.weights):
            for inputs, _ in self._batches(_MOST_PASSES):
                found = self._first_call(inputs, lambda call: not are_finite(call.outputs))
                if found is not None:
                    return found
        return None

    def first_dead_layer(self) -> str | None:
        """One that gives only zeros, and is not to blame on its inputs."""

        def is_dead(call: Call) -> bool:
            is_silent = bool(call.outputs) and not any(map(np.any, call.outputs))
            return is_silent and any(map(np.any, call.inputs))

        dead = self._first_call_on_a_batch(self.weights, is_dead)
        return None if dead is None else dead.layer.name

    def inputs_outside(self, least: float, most: float) -> tuple[str, float] | None:
        """The first trained kernel's layer that gets data of such a size, and that size."""

        def gets_such(call: Call) -> bool:
            if not (call.layer in self.trained and _has_kernel(call.layer) and call.inputs):
                return False
            size = _size_of(call.inputs[:1])
            varies = bool(np.any(call.inputs[0] != call.inputs[0][:1]))
            return varies and (size < least or size > most)

        # With these weights, nothing but the data is left to reach a layer.
        key = self._host.backend.key
        zeros = {key(each): np.zeros(ops.shape(each)) for each in self.model.trainable_variables}
        found = self._first_call_on_a_batch(zeros, gets_such)
        return None if found is None else (found.layer.name, _size_of(found.inputs[:1]))

    def size_of_targets(self) -> float | None:
        if not is_regression(self.model):
            return None
        batches = self._batches(_BATCHES_FOR_A_SIZE)
        return _size_of([array for _, targets in batches for array in self._floats(targets, "fiu")])

    def _batches(self, most: int) -> Iterator[tuple[Value, Value]]:
        batches = hooks.batches_of(self._host.library, *self._data, _ROWS_IN_A_BATCH)
        return itertools.islice(batches, most)

    def _floats(self, nested: Value, kinds: str = "f") -> list[np.ndarray]:
        """Text, ragged and sparse tensors are left out."""
        found = []
        for leaf in filter(lambda leaf: hasattr(leaf, "shape"), leaves(nested)):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                array = self._host.backend.numpy(leaf)
                if array.dtype.kind in kinds or "float" in ops.dtype(array):
                    found.append(array.astype("float64"))
        return found

    def _first_call_on_a_batch(
        self, weights: Mapping[Hashable, np.ndarray], is_wanted: Callable[[Call], bool]
    ) -> Call | None:
        for inputs, _ in self._batches(1):
            with self._weights_of(weights):
                return self._first_call(inputs, is_wanted)
        return None

    def _first_call(self, inputs: Value, is_wanted: Callable[[Call], bool]) -> Call | None:
        wanted: list[Call] = []

        def watched(
            layer: ApiLayer, call: Callable[..., Value], /, *args: Any, **kwargs: Any
        ) -> Value:
            outputs = call(*args, **kwargs)
            if not wanted:
                seen = Call(layer, self._floats([args, kwargs]), self._floats(outputs))
                wanted.extend([seen] if is_wanted(seen) else [])
            return outputs

        with contextlib.ExitStack() as scopes:
            for layer in self._host.layers(self.model):
                scopes.enter_context(_replacing_call(layer, watched))
            # A model with a train_step of its own may not take these inputs, or have no `call`.
            with contextlib.suppress(Exception):
                hooks.call_on_data(self._host.library, self.model, inputs)
        return wanted[0] if wanted else None

    @contextlib.contextmanager
    def _weights_of(self, weights: Mapping[Hashable, np.ndarray]) -> Iterator[None]:
        host, backend = self._host, self._host.backend
        host.sync(self.model)
        changing = [each for each in host.weights_so_far(self.model) if each.trainable]
        changing += forward.written(host, self.model) + forward.seeds(host, self.model)
        present = [backend.numpy(variable) for variable in changing]
        try:
            for variable in changing:
                if backend.key(variable) in weights:
                    backend.set_value(variable, weights[backend.key(variable)])
            with backend.rewinding_randomness():
                yield
        finally:
            for variable, value in zip(changing, present, strict=True):
                backend.set_value(variable, value)


@contextlib.contextmanager
def _replacing_call(layer: ApiLayer, around: Callable[..., Value]) -> Iterator[None]:
    """For this object alone. Its `__dict__` keeps the change from Keras's tracking."""
    attributes: dict[str, Any] = layer.__dict__
    own = {"call": attributes["call"]} if "call" in attributes else {}
    replacement = functools.partial(around, layer, layer.call)
    attributes["call"] = functools.update_wrapper(replacement, layer.call)
    try:
        yield
    finally:
        del attributes["call"]
        attributes.update(own)


def are_finite(arrays: list[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def _has_kernel(layer: ApiLayer) -> bool:
    return any("kernel" in weight.name for weight in layer.weights)


def _size_of(arrays: list[np.ndarray]) -> float:
    """The root mean square, without zeros and the largest hundredth, which may be wild."""
    values = np.abs(np.concatenate([[], *(array.ravel() for array in arrays)]))
    counted = np.sort(values[np.isfinite(values) & (values > 0)])
    kept = counted[: math.ceil(0.99 * counted.size)]
    return float(np.sqrt(np.mean(kept**2))) if kept.size else math.nan
