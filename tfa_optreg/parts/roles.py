"""A variable's role and axes, from the layer that holds it and from what a call does with it."""

import re
from collections.abc import Hashable, Set
from types import ModuleType

from tfa_optreg import ops
from tfa_optreg.parts import anatomy
from tfa_optreg.parts.anatomy import Anatomy, Axes
from tfa_optreg.parts.calls import Trace
from tfa_optreg.parts.layers import ApiLayer
from tfa_optreg.parts.paths import path_of_whole
from tfa_optreg.protocols import Variable

_WITH_KERNELS = r"Dense|EinsumDense|(Depthwise|Separable)?Conv\dD(Transpose)?"

# The weights of Keras's classes whose names or shapes would suggest another role.
_OF_NO_ROLE = {
    "PReLU": ("alpha",),
    "Attention": ("scale", "concat_score_weight"),
    "AdditiveAttention": ("scale",),
}


def read_variable(library: ModuleType, layer: ApiLayer, variable: Variable) -> Anatomy:
    """A kernel's axes come from its layer's arguments, and all else from its class and names."""
    name = _name_in(layer, variable)
    shape = ops.shape(variable)
    kind = _stock_kind(library, layer)
    if name in _OF_NO_ROLE.get(kind, ()):
        return Anatomy("other")
    if re.fullmatch(_WITH_KERNELS, kind):
        if name in ("kernel", "depthwise_kernel", "pointwise_kernel"):
            axes = _kernel_axes(layer, kind, name, len(shape))
            return Anatomy("other" if axes is None else "matrix", axes)
        if name == "lora_kernel_a":  # It has the kernel's shape, with the rank for its last axis.
            return Anatomy("adapter", _kernel_axes(layer, kind, name, len(shape)))
        if name.endswith(("_scale", "_zero", "_amax_history")):  # Those of a quantized layer.
            return Anatomy("other")
    guess = _guess(layer, kind, name, shape)
    if anatomy.is_in_doubt(name, guess) and _is_lone_query(layer, name):
        return anatomy.as_learned_input(guess)
    return guess


def _is_lone_query(layer: ApiLayer, name: str) -> bool:
    """Learned queries meet the data in a product too. But a projection has one for keys by it."""
    if not re.fullmatch(r"(\w+_)?query", name) or name.startswith(("w_", "to_")):
        return False
    names = [_name_in(layer, weight) for weight in layer.weights]
    return name.replace("query", "key") not in names


def is_in_doubt(layer: ApiLayer, variable: Variable, record: Anatomy) -> bool:
    """Whether only its use can tell if it is a matrix."""
    return anatomy.is_in_doubt(_name_in(layer, variable).lower(), record)


def never_multiplied(trace: Trace, kernels: Set[Hashable]) -> set[Hashable]:
    """The keys of the variables that a call uses, but not as the matrix of a product.

    They are added or joined to the data, looked up, or passed through one of the known `kernels`.
    """
    activations = {tensor.label for tensor in trace.inputs}
    made_from = {tensor.label: {key} for key, tensor in trace.variables.items()}
    used: set[Hashable] = set()
    multiplied: set[Hashable] = set()
    for operation in trace.operations:
        taken = [tensor.label for tensor in operation.inputs]
        given = [tensor.label for tensor in operation.outputs]
        keys: set[Hashable] = set().union(*(made_from.get(label, ()) for label in taken))
        meets_data = not activations.isdisjoint(taken)
        is_product = operation.multiplies and bool(keys)
        if is_product and (meets_data or keys.isdisjoint(kernels)):
            multiplied |= keys
        if is_product or meets_data:
            used |= keys
            activations.update(given)
        elif keys:
            made_from |= dict.fromkeys(given, keys)
    for tensor in trace.outputs:
        used.update(made_from.get(tensor.label, ()))
    return used - multiplied


def _guess(layer: ApiLayer, kind: str, name: str, shape: tuple[int, ...]) -> Anatomy:
    """By the class's name or, where that says nothing special, by the name of a user's layer."""
    by_class = anatomy.from_names(name, kind or type(layer).__name__, shape)
    says_nothing = by_class == anatomy.from_names(name, "", shape)
    if kind or not says_nothing:
        return by_class
    by_name = anatomy.from_names(name, layer.name, shape)
    is_stacked = len(shape) == 3 and getattr(layer, "num_experts", None) == shape[0]
    if by_name.role == "matrix" and is_stacked:
        return Anatomy("matrix", anatomy.OF_EXPERTS)
    return by_name


def _name_in(layer: ApiLayer, variable: Variable) -> str:
    """The variable's own name or, if it was given none, that of the attribute that holds it."""
    name = path_of_whole(variable).rpartition("/")[2]
    if not re.fullmatch(r"[Vv]ariable(_\d+)?", name):
        return name
    return next((attribute for attribute, held in vars(layer).items() if held is variable), name)


def _stock_kind(library: ModuleType, layer: ApiLayer) -> str:
    """The name of the nearest of Keras's particular classes that the layer has, or ""."""
    for cls in type(layer).__mro__:
        is_stock = getattr(library.layers, cls.__name__, None) is cls
        if is_stock and cls.__name__ not in ("Layer", "Wrapper", "AbstractRNNCell"):
            return cls.__name__
    return ""


def _kernel_axes(layer: ApiLayer, kind: str, name: str, rank: int) -> Axes | None:
    if kind == "EinsumDense":
        return _axes_in(layer.equation)
    if kind.startswith("Depthwise") or name == "depthwise_kernel":
        return anatomy.of_depthwise_kernel(rank)
    if kind.endswith("Transpose"):
        return anatomy.of_transposed_kernel(rank)
    groups = getattr(layer, "groups", 1) if name == "kernel" else 1
    if groups > 1 and groups == layer.filters:
        groups = 1  # This is a depthwise convolution, and its filters are one matrix too.
    return anatomy.of_kernel(rank)._replace(groups=groups)


def _axes_in(equation: str) -> Axes | None:
    """None if the kernel only scales, as in "ab,b->ab"."""
    given, kernel, result = re.split(",|->", equation.replace(" ", ""))
    inputs = tuple(axis for axis, letter in enumerate(kernel) if letter not in result)
    outputs = tuple(axis for axis, letter in enumerate(kernel) if letter not in given)
    batch = tuple(axis for axis in range(len(kernel)) if axis not in inputs + outputs)
    return Axes(inputs, outputs, batch) if inputs and len(kernel) > 1 else None
