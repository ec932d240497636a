"""Tracing a layer's `call`: the arguments to try, and the form of the result."""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.ops.libraries import Shape
from tfa_optreg.parts.layers import ApiLayer
from tfa_optreg.protocols import Config, Value, is_variable

# For sizes that the model leaves open. Positions may be few, but an image must survive its strides.
_BATCH_SIZE = 2
_OTHER_SIZES = (8, 128)


class Spec(NamedTuple):
    """Stands for a tensor among the arguments."""

    shape: Shape
    dtype: str

    def filled(self, size: int) -> "Spec":
        sizes = [_BATCH_SIZE, *[size] * len(self.shape)]
        shape = tuple(known or other for known, other in zip(self.shape, sizes, strict=False))
        return Spec(shape, self.dtype)


class Call(NamedTuple):
    """Arguments in which each tensor is symbolic, or a `Spec`."""

    args: Sequence[Value]
    kwargs: Config

    def tensors(self) -> list[Value]:
        return [leaf for leaf in leaves(list(self)) if _is_symbolic(leaf)]

    def in_training(self) -> "Call":
        """Some models use their head only then."""
        return Call(self.args, {**self.kwargs, "training": True})

    def specs_to_try(self) -> list[list[Spec]]:
        specs = [Spec(ops.shape(tensor), ops.dtype(tensor)) for tensor in self.tensors()]
        leaves_sizes_open = any(None in spec.shape[1:] for spec in specs)
        sizes = _OTHER_SIZES if leaves_sizes_open else _OTHER_SIZES[:1]
        return [[spec.filled(size) for spec in specs] for size in sizes]

    def run(self, layer: ApiLayer, tensors: Sequence[Array]) -> list[Array]:
        """The layer's outputs, with these tensors in place of the symbolic ones."""
        args, kwargs = _with_tensors(list(self), iter(tensors))
        return [leaf for leaf in leaves(layer(*args, **kwargs)) if hasattr(leaf, "dtype")]


def as_when_built(layer: ApiLayer) -> list[Call]:
    """Calls like the one that built a layer, the likeliest first. Keras 3 keeps only its shapes."""
    saved_spec = layer.save_spec() if hasattr(layer, "save_spec") else None
    if saved_spec is not None:
        return [Call(*saved_spec)]
    config = layer.get_build_config() or {}
    shapes = config.get("shapes_dict", {})
    calls = []
    # Most layers take floats, and some only ids. A few depend on the batch size of their build.
    for keeps_batch_size, dtype in ((False, "float32"), (False, "int32"), (True, "float32")):
        specs = _specs_for([config.get("input_shape"), shapes], dtype, keeps_batch_size)
        first, by_name = specs
        if first is not None:
            calls.append(Call([first], {}))
        elif by_name:
            kwargs = {name.removesuffix("_shape"): spec for name, spec in by_name.items()}
            calls.append(Call([], kwargs))
    return calls


def _specs_for(shapes: Any, dtype: str, keeps_batch_size: bool) -> Any:
    if shapes is None:
        return None
    if isinstance(shapes, dict):
        return {name: _specs_for(part, dtype, keeps_batch_size) for name, part in shapes.items()}
    is_one_shape = all(isinstance(size, int | None) for size in shapes)
    if not is_one_shape:
        return [_specs_for(part, dtype, keeps_batch_size) for part in shapes]
    if keeps_batch_size or not shapes:
        return Spec(tuple(shapes), dtype)
    return Spec((None, *shapes[1:]), dtype)


@contextlib.contextmanager
def keeping_tensors(layers: Sequence[ApiLayer]) -> Iterator[None]:
    """Afterwards the layers hold the tensors of their last real call, which a step may yet read."""
    values = [value for layer in layers for value in vars(layer).values()]
    # Keras 2 keeps a call's losses in these.
    per_thread = [value for value in values if isinstance(value, threading.local)]
    snapshots = [(vars(holder), dict(vars(holder))) for holder in [*layers, *per_thread]]
    lists = [(value, list(value)) for value in values if isinstance(value, list)]
    try:
        yield
    finally:
        for listed, contents in lists:
            if any(map(_is_tensor, [*listed, *contents])):
                listed[:] = contents
        for attributes, before in snapshots:
            for name, old in before.items():
                new = attributes.get(name)
                if new is not old and any(map(_is_tensor, leaves([old, new]))):
                    attributes[name] = old


def _is_tensor(value: object) -> bool:
    return hasattr(value, "shape") and not is_variable(value)


def leaves(value: Any) -> Iterator[Any]:
    """What is inside nested lists, tuples and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple) and not isinstance(value, Spec):
        for part in value:
            yield from leaves(part)
    else:
        yield value


def _is_symbolic(value: object) -> bool:
    return type(value).__name__ in ("Spec", "TensorSpec", "KerasTensor")


def _with_tensors(value: Any, tensors: Iterator[Array]) -> Any:
    if _is_symbolic(value):
        return next(tensors)
    if isinstance(value, dict):
        return {name: _with_tensors(part, tensors) for name, part in value.items()}
    if isinstance(value, list):
        return [_with_tensors(part, tensors) for part in value]
    if isinstance(value, tuple):
        return tuple(_with_tensors(part, tensors) for part in value)
    return value


# What a backend finds when it traces a call


class Tensor(NamedTuple):
    """A value inside a trace.

    Attributes:
        is_discrete: Whether it holds integers or truth values.
    """

    label: Hashable
    is_discrete: bool = False

    @classmethod
    def of(cls, label: Hashable, dtype: object) -> "Tensor":
        return cls(label, is_discrete="int" in str(dtype) or "bool" in str(dtype))


class Operation(NamedTuple):
    """One step of a trace.

    Attributes:
        multiplies: Whether it is, or may hold, a product of matrices or a convolution.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    multiplies: bool


class Trace(NamedTuple):
    """The operations are in the order in which they ran.

    Attributes:
        variables: The tensor that each variable enters as, by the variable's key.
    """

    inputs: Sequence[Tensor]
    variables: Mapping[Hashable, Tensor]
    operations: Sequence[Operation]
    outputs: Sequence[Tensor]
