"""The ways to take steps.

Each takes an optimizer, variables and each step's gradients.
"""

from tests import support
from tests.zoo import specimens
from tests.zoo.exhibits import BACKEND


def eagerly(optimizer, variables, steps):
    for gradients in steps:
        support.step(optimizer, gradients, variables)


def plainly(optimizer, variables, steps):
    """The rule as it is written, one operation at a time.

    The optimizer must have `jit_compile=False`.
    """
    assert not optimizer.get_config()["jit_compile"]
    with support.without("fused", "stacked"):
        eagerly(optimizer, variables, steps if optimizer.lazy_update else specimens.as_dense(steps))


def eagerly_or_traced(optimizer, variables, steps):
    """In a user's `tf.function` if the optimizer asks for native loops there."""
    if optimizer.jit_compile == "native":
        _traced(optimizer, variables, steps, jit_compile=False)
    else:
        eagerly(optimizer, variables, steps)


def by_rows(optimizer, variables, steps):
    """A sparse gradient that is not lazy, but whose other rows the rule would leave alone."""
    assert not optimizer.lazy_update
    with support.without("loops", "xla"):
        eagerly(optimizer, variables, steps)


def _traced(optimizer, variables, steps, jit_compile):
    """Gives the operations of the graph and of all the functions in it."""

    @support.tf.function(jit_compile=jit_compile, autograph=False)
    def apply(gradients):
        support.step(optimizer, gradients, variables)

    if hasattr(optimizer, "build"):  # Or TensorFlow traces twice.
        optimizer.build(variables)
    for gradients in steps:
        apply(gradients)
    return apply.get_concrete_function(steps[0])


def _is_compiled(function_def):
    return "_XlaMustCompile" in function_def.attr and function_def.attr["_XlaMustCompile"].b


def _assigns(function_def):
    return any(node.op == "AssignVariableOp" for node in function_def.node_def)


def by_our_kernels(optimizer, variables, steps):
    """As in a user's `tf.function`: a graph that calls XLA for a few variables at a time."""
    traced = _traced(optimizer, variables, steps, jit_compile=False)
    functions = traced.graph.as_graph_def().library.function
    assert any(_is_compiled(function) and _assigns(function) for function in functions)


def inside_xla(optimizer, variables, steps):
    traced = _traced(optimizer, variables, steps, jit_compile=True)
    assert _is_compiled(traced.function_def)


def under_jit(optimizer, variables, steps):
    """As in `fit` on JAX."""
    import jax

    optimizer.build(variables)
    traces = []

    @jax.jit
    def apply(state, gradients, weights):
        traces.append(state)
        return optimizer.stateless_apply(state, gradients, weights)

    weights = [variable.value for variable in variables]
    state = [variable.value for variable in optimizer.variables]
    for gradients in steps:
        weights, state = apply(state, gradients, weights)
    specimens.assign(variables, weights)
    specimens.assign(optimizer.variables, state)
    assert len(traces) < len(steps) or len(steps) == 1


def in_a_trace(optimizer, variables, steps):
    """As `fit` does on this backend."""
    if BACKEND == "tensorflow":
        _traced(optimizer, variables, steps, jit_compile=False)
    else:
        cheaply(optimizer, variables, steps)


# What a test takes when the way is not its subject. JAX would compile each operation for each shape
# by itself.
cheaply = under_jit if BACKEND == "jax" else eagerly
