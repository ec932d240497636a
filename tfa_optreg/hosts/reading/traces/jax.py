"""On JAX a call is traced on shapes alone."""

import itertools
import re
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from tfa_optreg.hosts.reading.calls import Call, Spec, leaves
from tfa_optreg.hosts.reading.traces.base import Operation, Tensor, Trace
from tfa_optreg.hosts.reading.tree import Branch
from tfa_optreg.ops import Array

_MAY_MULTIPLY = re.compile(r"dot_|conv_|solve|callback|pallas")


def trace(library: ModuleType, branch: Branch, call: Call, specs: Sequence[Spec]) -> Trace:
    jax = import_module("jax")
    # During `fit` no variable holds a value, so those that are no weights need a stand-in too.
    weights = list(branch.variables.values())
    weight_ids = set(map(id, weights))
    others = [each for each in branch.layer.variables if id(each) not in weight_ids]
    variables = weights + others

    def forward(tensors: list[Array], values: list[Array]) -> list[Array]:
        with library.StatelessScope(list(zip(variables, values, strict=True))):
            return call.run(branch.layer, tensors)

    def abstract(like: Any) -> Array:
        return jax.ShapeDtypeStruct(tuple(like.shape), like.dtype)

    traced = jax.make_jaxpr(forward)(list(map(abstract, specs)), list(map(abstract, variables)))
    program = traced.jaxpr
    operations = [
        Operation(_described(equation.invars), _described(equation.outvars), _multiplies(equation))
        for equation in program.eqns
    ]
    arguments = _described(program.invars)
    entering = dict(zip(branch.variables, arguments[len(specs) :], strict=False))
    return Trace(arguments[: len(specs)], entering, operations, _described(program.outvars))


def _multiplies(equation: Any) -> bool:
    """A jitted function or a loop has its own equations in a parameter."""
    if _MAY_MULTIPLY.search(equation.primitive.name):
        return True
    inner = [getattr(part, "eqns", ()) for part in leaves(equation.params)]
    return any(map(_multiplies, itertools.chain(*inner)))


def _described(values: Sequence[Any]) -> list[Tensor]:
    return [Tensor.of(id(value), getattr(value.aval, "dtype", "")) for value in values]
