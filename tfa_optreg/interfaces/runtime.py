"""`Runtime`: what a framework does with variables and replicas, outside a step."""

import abc
import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Op, Variable
from tfa_optreg.step.backends.base import Backend, Scope
from tfa_optreg.step.backends.branch_inputs import BranchInputs
from tfa_optreg.step.engines.choice import Compilers

Returned = TypeVar("Returned")
Sampler = Callable[[], np.ndarray]


class ReplicaView:
    """Gives one replica's copy of any variable. This one is for variables without copies."""

    def copy_of(self, variable: Variable) -> Variable:
        return variable

    def copies_of(self, variables: Mapping[str, Variable]) -> dict[str, Variable]:
        return {name: self.copy_of(variable) for name, variable in variables.items()}


class Runtime(abc.ABC):
    """The methods here serve one device and dense gradients. A framework overrides what differs.

    Attributes:
        counter_dtype: The type of the counters that a step reads.
        alarms_when_compiled: Whether a compiled step can warn and raise.
        needs_listed_state: Whether a step sees only what `optimizer.variables` lists, as on JAX.
        has_lazy_steps: Whether a sparse gradient can update its own rows alone.
    """

    counter_dtype = "int32"
    alarms_when_compiled = True
    needs_listed_state = False
    has_lazy_steps = False

    @abc.abstractmethod
    def backend(self, has_skip_limit: bool = False) -> Backend:
        """One for the present scope. With `has_skip_limit`, the step may have to raise."""

    def in_v1_graph(self) -> bool:
        return False

    def is_eager(self) -> bool:
        """Whether the caller may read and assign whole variables: it is no trace or replica."""
        return True

    def compilers(self, loops_in_any_function: bool) -> Compilers:
        """What the machine, the program's settings and the present graph let us compile with."""
        return Compilers()

    def compiling_in_words(self, variables: Sequence[Variable], wish: bool | str) -> str | None:
        """How `fit` would compile these variables' step, or None where that is Keras's affair."""
        return None

    # Variables

    def key(self, variable: Variable) -> Hashable:
        """Equal for all the objects that stand for one variable, such as its replicas' copies."""
        return id(variable)

    def is_shard(self, variable: Variable) -> bool:
        """Whether it is only some rows of a variable, whose other rows are stepped apart."""
        return False

    def numpy(self, value: Array) -> np.ndarray:
        """A copy of a variable's or a tensor's value."""
        return np.array(value.numpy() if hasattr(value, "numpy") else value)

    def peek(self, variable: Variable) -> float | None:
        """A scalar variable's value, or None where it cannot be read, as in a trace."""
        try:
            return float(self.numpy(variable))
        except TypeError:
            return None

    def writes_to(self, variable: Variable) -> int | None:
        """How often it has been written, where the framework counts that."""
        return None

    def has_value(self, variable: Variable) -> bool:
        """False for a variable that the present trace has made, and not yet initialized."""
        return True

    def readable(self, variable: Variable) -> Array:
        """A variable's value, in a form from which a few elements are cheap to take."""
        return self.numpy(variable)

    def sampler(
        self, variables: Sequence[Variable], sample: Callable[[Array], Array]
    ) -> Sampler | None:
        """A function that gives a row for each variable: the `sample` of its present value.

        None where that would be no quicker than reading one variable after another.
        """
        return None

    def stacked(self, arrays: list[Array]) -> Array:
        """Arrays of the kind that `readable` gives, along a new first axis."""
        return np.stack(arrays)

    def assign(self, variable: Variable, value: Array) -> Op:
        """Assigns from outside a step."""
        return variable.assign(value)

    def fill(self, variable: Variable, initial: float | Variable) -> None:
        """Assigns a number to every element, or another variable's value."""
        if isinstance(initial, int | float):
            value = np.full(ops.shape(variable), initial)
        else:
            value = self.numpy(initial)
        self.assign(variable, value.astype(ops.dtype(variable)))

    def creating(self, beside: Variable | None = None) -> Scope:
        """The scope in which to make state, on the devices of `beside` if that is given."""
        return contextlib.nullcontext()

    def filling(self, initial: float | Variable, shape: tuple[int, ...], dtype: str) -> Scope:
        """The further scope in which to make one variable with this initial value."""
        return contextlib.nullcontext()

    # Gradients

    def is_sparse(self, gradient: Gradient) -> bool:
        return False

    def for_backend(self, gradient: Gradient) -> Gradient:
        """A gradient in a form that the backend takes."""
        return gradient

    def summed(
        self, gradients: list[Gradient], loss_scale: float | None, over_replicas: bool
    ) -> list[Gradient]:
        """The gradients, divided by the loss scale and, if asked, summed over replicas."""
        if not loss_scale:
            return gradients
        return [self.backend().read(gradient, "float32") / loss_scale for gradient in gradients]

    def highest(self, values: list[Array]) -> list[Array]:
        """Each value's elementwise maximum over the replicas."""
        return values

    # Replicas

    def copies(self, variable: Variable) -> tuple[Variable, ...]:
        """The variable on each replica of this process."""
        return (variable,)

    def replica_id(self) -> int | None:
        """That of the caller, where each replica runs the step's Python code for itself."""
        return None

    def replicas_share_variables(self) -> bool:
        """Whether another replica or worker may be reading the caller's variables."""
        return False

    def replica_views(self, variables: Sequence[Variable]) -> list[ReplicaView]:
        """One view for each copy of the variables that is the caller's to update."""
        return [ReplicaView()]

    # The order of work in a v1 graph

    def joined(self, results: Sequence[Op]) -> Op:
        """One op that runs all of these."""
        return None

    def after(self, result: Op) -> Scope:
        """A scope for work that must follow `result`."""
        return contextlib.nullcontext()

    # Around a model's passes

    def call_untraced(self, function: Callable[[], Returned]) -> Returned:
        """Calls it where `torch.compile` does not look."""
        return function()

    def rewinding_randomness(self) -> Scope:
        """A scope after which a generator that is in no variable draws the same numbers again."""
        return contextlib.nullcontext()

    # Fetching ahead what a step branches on

    def wants_branch_inputs(self) -> bool:
        """Whether a step that begins now should run inside `fetching_ahead`."""
        return False

    def fetching_ahead(self, inputs: BranchInputs) -> Scope:
        """A scope for one step, in which its backends know the values of these inputs."""
        return contextlib.nullcontext()

    def counting(self, count: Variable) -> Scope:
        """A scope around a stock optimizer's step, which is sure to add one to `count`."""
        return contextlib.nullcontext()
