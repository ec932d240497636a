"""The ways to take steps.

Each takes an optimizer, variables and each step's gradients, and says whether it ran.
"""

import contextlib
from importlib import import_module
from unittest import mock

from tests import support
from tests.zoo import specimens
from tests.zoo.exhibits import BACKEND
from tfa_optreg.step import tasks
from tfa_optreg.step.engines import torch_table


def _watched(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@contextlib.contextmanager
def _watched_fused_functions():
    module = import_module("tfa_optreg.step.engines.torch_fused")
    watched = {name: mock.Mock(side_effect=kernel) for name, kernel in module.KERNELS.items()}
    with mock.patch.dict(module.KERNELS, watched):
        yield watched.values()


def _unfused():
    return mock.patch.dict(torch_table.TABLE, clear=True)


def _unstacked():
    if BACKEND != "torch":
        return contextlib.nullcontext()
    return mock.patch("tfa_optreg.step.engines.torch_stacked.MOST_WEIGHTS_IN_A_VARIABLE", -1)


def eagerly(optimizer, variables, steps):
    for gradients in steps:
        support.step(optimizer, gradients, variables)
    return True


def plainly(optimizer, variables, steps):
    """The rule as it is written, one operation at a time.

    The optimizer must have `jit_compile=False`.
    """
    assert not optimizer.get_config()["jit_compile"]
    with _unfused(), _unstacked():
        return eagerly(
            optimizer, variables, steps if optimizer.lazy_update else specimens.as_dense(steps)
        )


def by_fused_kernels(optimizer, variables, steps):
    with _watched_fused_functions() as functions:
        eagerly(optimizer, variables, steps)
    return any(function.called for function in functions)


def by_loops(optimizer, variables, steps):
    """Gives whether native loops took every update."""
    from tfa_optreg.step.engines import loops, plain, rows

    with (
        _watched(loops.LoopsEngine, "run") as run_as_loop,
        _watched(plain.PlainEngine, "run") as run_plainly,
        _watched(rows.RowsEngine, "run") as run_on_rows,
    ):
        if optimizer.jit_compile == "native":
            _traced(optimizer, variables, steps, jit_compile=False)
        else:
            eagerly(optimizer, variables, steps)
    otherwise = [call.args[1].task for call in run_plainly.mock_calls + run_on_rows.mock_calls]
    return run_as_loop.called and tasks.update not in otherwise


def as_stacks(optimizer, variables, steps):
    with _watched(import_module("torch"), "vmap") as vmap:
        eagerly(optimizer, variables, steps)
    return vmap.called


def by_rows(optimizer, variables, steps):
    """A sparse gradient that is not lazy, but whose other rows the rule would leave alone."""
    from tfa_optreg.step.engines.rows import RowsEngine

    without_loops = mock.patch("tfa_optreg.hosts.loops.op", lambda: None)
    with without_loops, _watched(RowsEngine, "run") as run_on_rows:
        eagerly(optimizer, variables, steps)
    return run_on_rows.called and not optimizer.lazy_update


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
    return any(_is_compiled(function) and _assigns(function) for function in functions)


def inside_xla(optimizer, variables, steps):
    traced = _traced(optimizer, variables, steps, jit_compile=True)
    return _is_compiled(traced.function_def)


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
    return len(traces) < len(steps)


# What a test takes when the way is not its subject. JAX would compile each operation for each shape
# by itself.
cheaply = under_jit if BACKEND == "jax" else eagerly
