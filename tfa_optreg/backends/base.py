"""`Backend`: how a framework reads, assigns, branches, distributes and differentiates."""

import abc
import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType
from typing import TypeAlias, TypeVar

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array, libraries
from tfa_optreg.ops.libraries import library_of
from tfa_optreg.parts.calls import Call, Spec, Trace
from tfa_optreg.parts.layers import Branch
from tfa_optreg.protocols import Gradient, Op, Scope, Variable, Varying, takes_step
from tfa_optreg.step import packing
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.param import ONLY_COPY, Param, ReplicaView
from tfa_optreg.step.step import CompiledCode, Engine, Step
from tfa_optreg.step.stepper import Stepper
from tfa_optreg.step.tasks import Inputs, Result, Task

# It takes the same arguments, and gives the loss and a dense gradient for each variable.
LossAndGradients: TypeAlias = Callable[..., tuple[Array, Sequence[Array]]]


# It reads the variables itself. Its arguments are tensors, or lists and dicts of them.
LossFunction: TypeAlias = Callable[..., Array]


Sampler = Callable[[], np.ndarray]


Returned = TypeVar("Returned")


def sound_alarm(message: str, is_error: bool) -> None:
    if is_error:
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def wrong_shape(param: Param, gradient_shape: object) -> ValueError:
    return ValueError(
        f"{param.path} has shape {param.variable.shape}, but its gradient has {gradient_shape}."
    )


def _may_come_from_indexing(error: Exception) -> bool:
    is_tensorflow_error = "InvalidArgument" in type(error).__name__
    return is_tensorflow_error or isinstance(error, TypeError | ValueError | IndexError)


class Backend(abc.ABC):
    """The methods here serve eager code on one device, with dense gradients.

    Each framework has one subclass, which overrides what differs, and one instance of it.

    Attributes:
        counter_dtype: The type of the counters that a step reads.
        alarms_when_compiled: Whether a compiled step can warn and raise.
        has_stateless_steps: Whether a step sees only what `optimizer.variables` lists, as on JAX.
        has_lazy_steps: Whether a sparse gradient can update its own rows alone.
        when_skips_work: If not, `when` computes its action in any case, and drops the results.
    """

    name: str
    counter_dtype = "int32"
    alarms_when_compiled = True
    has_stateless_steps = False
    has_lazy_steps = False
    when_skips_work = True

    # Engines

    def engines(self, jit_compile: bool | str, compiled_code: CompiledCode) -> list[Engine]:
        """Those that may be faster than the plain one here and now, the most preferred first."""
        return []

    def compiling_in_words(self, variables: Sequence[Variable], wish: bool | str) -> str | None:
        """How `fit` would compile these variables' step, or None where that is Keras's affair."""
        return None

    # Inside a step: reading

    @abc.abstractmethod
    def _convert(self, value: Array, dtype: str | None = None) -> Array:
        """The framework's own way to make an array of a variable or a number."""

    def read(self, value: Array, dtype: str | None = None) -> Array:
        """A variable's value, or a number, as an array."""
        if isinstance(value, int | float) or dtype is None:
            return self._convert(value, dtype)
        return ops.cast(self._convert(value), dtype)

    def read_to_keep(self, variable: Variable) -> Array:
        """A variable's value, as an array that later assignments leave alone."""
        return self.read(variable)

    def as_arrays(self, numbers: Numbers, dtype: str) -> Numbers:
        return {name: self.read(value, dtype) for name, value in numbers.items()}

    def stack(self, scalars: Sequence[Array]) -> Array:
        return libraries.call("stack", [self.read(scalar) for scalar in scalars])

    def squared_norm(self, x: Array) -> Array:
        return ops.sum(ops.square(x))

    # Reading what the step may branch on. A backend may have fetched it ahead.

    def scalar(self, value: Array, dtype: str | None = None) -> Array:
        return self.read(value, dtype)

    def scalars(self, values: Sequence[Array]) -> Array:
        """Several of `scalar`, as a vector."""
        return self.stack(values)

    def is_any_set(self, flags: Variable) -> Array:
        return ops.sum(self.read(flags)) > 0

    def result_of(self, function: Varying, iterations: Array) -> Array:
        """What a schedule or a callable gives after this many steps."""
        if not takes_step(function):
            return function()
        iterations = self.read(iterations)
        try:
            return function(ops.cast(iterations, "float32"))  # Schedules for Addons need a float.
        except Exception as error:
            if not _may_come_from_indexing(error):
                raise
        return function(iterations)  # A few that were written for Keras use the step as an index.

    def known_total(self, task: Task, gradients: Sequence[Gradient]) -> Array:
        """The sum of a task by which a step judges its gradients, if that was fetched ahead."""
        return None

    # Inside a step: assigning

    def assign(self, variable: Variable, value: Array) -> None:
        variable.assign(value)

    def increment(self, counter: Variable, amount: Array = 1) -> None:
        self.assign(counter, self.read(counter) + amount)

    def copy_if(self, condition: Array, variable: Variable, slot: Variable) -> None:
        weight = self.read(variable, ops.dtype(slot))
        self.assign(slot, ops.where(condition, weight, self.read(slot)))

    def in_own_memory(self, result: Result, inputs: Inputs) -> Result:
        """A task's result in a form that assigning one of its arrays cannot change."""
        return result

    # Inside a step: control

    def when(self, condition: Array, action: Callable[[], object]) -> None:
        """Lets `action` change variables only if `condition` holds."""
        if condition:
            action()

    def alarm(self, condition: Array, message: str, is_error: bool) -> None:
        """Warns or raises from inside a step, if `condition` holds."""
        if condition:
            sound_alarm(message, is_error)

    def in_order(self, work: Callable[[], object]) -> Callable[[], Op]:
        """A function that does the work with its reads and writes in the order of its code."""
        return work

    def after(self, values: Sequence[Array]) -> Scope:
        """A scope for work that must not begin before these values have been computed."""
        return contextlib.nullcontext()

    def once_written(self, param: Param) -> list[Array]:
        """Values for `after`, which are ready once all writes so far to the param are done."""
        return []

    # Inside a step: devices

    def own_precision(self, params: Sequence[Param]) -> Scope:
        """A scope in which no setting of the caller's lowers the precision of arithmetic."""
        return contextlib.nullcontext()

    def beside(self, param: Param) -> Scope:
        """A scope that puts work on the param's device."""
        return contextlib.nullcontext()

    def bits_dtype(self, param: Param) -> str:
        """The integer type in which the param's device works on bits."""
        return "int32"

    # Inside a step: gradients

    @contextlib.contextmanager
    def checked(self, params: Sequence[Param]) -> Iterator[list[Param]]:
        """A scope in which the gradients are known to fit their variables.

        It gives the params with their gradients as arrays or, if sparse, with each row once.
        """
        yield [self._with_checked_gradient(param) for param in params]

    def _with_checked_gradient(self, param: Param) -> Param:
        if param.gradient is None:
            return param
        gradient = self.read(param.gradient)
        if ops.shape(gradient) != ops.shape(param.variable):
            raise wrong_shape(param, gradient.shape)
        return param.with_gradient(gradient)

    def prepared(self, task: Task, params: Sequence[Param]) -> Sequence[Param]:
        """The params in the form in which engines take them for this task."""
        return params

    def runs_on_rows(self, task: Task, param: Param) -> bool:
        """Whether the task will see only the rows of a sparse gradient."""
        return False

    def moving_rows(self, param: Param) -> Array:
        """The weight's rows that an update on rows will move, or None for any other update."""
        return None

    def values_of(self, gradient: Gradient) -> Array:
        """The numbers in a gradient, whether it is dense or sparse."""
        return gradient

    def scaled(self, gradient: Gradient, factor: Array) -> Gradient:
        return gradient * ops.cast(factor, ops.dtype(gradient))

    # Accumulation. `rows` is the variable that marks the rows that have had a gradient.

    def add_to(self, total: Variable, gradient: Gradient) -> None:
        """Adds a gradient to a total that is not packed."""
        self.assign(total, self.read(total) + ops.cast(gradient, ops.dtype(total)))

    def mark_rows(self, rows: Variable, gradient: Gradient) -> None:
        self.assign(rows, ops.zeros_like(self.read(rows)) + 1)

    def accumulated_mean(
        self, param: Param, total: Variable, rows: Variable, batches: Array
    ) -> Gradient:
        """The mean of a cycle's gradients, of which the param's is the last."""
        return self._unpacked_total(param, self.read(total)) / batches

    def _unpacked_total(self, param: Param, total: Array) -> Array:
        if ops.dtype(total) != "int16":
            return total
        return ops.cast(packing.unpack_bfloat16(total, self.bits_dtype(param)), param.dtype)

    def clear_accumulated(self, total: Variable, rows: Variable, mean: Gradient) -> None:
        for variable in (total, rows):
            self.assign(variable, ops.zeros_like(self.read(variable)))

    # Where the caller is

    def in_v1_graph(self) -> bool:
        return False

    def is_eager(self) -> bool:
        """Whether the caller may read and assign whole variables: it is no trace or replica."""
        return True

    def present_graph(self) -> object:
        """The graph that is being traced, if any. Its tensors are out of reach of any other."""
        return None

    def ask_for_second_trace(self) -> None:
        """Has the function that is being traced for the first time traced once more."""
        raise NotImplementedError

    # Variables, outside a step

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

    def stack_readable(self, arrays: list[Array]) -> Array:
        """Arrays of the kind that `readable` gives, along a new first axis."""
        return np.stack(arrays)

    def set_value(self, variable: Variable, value: Array) -> Op:
        """As `assign`, but for any variable that users hold, and for NumPy's values too."""
        return variable.assign(value)

    def fill(self, variable: Variable, initial: float | Variable) -> None:
        """Assigns a number to every element, or another variable's value."""
        if isinstance(initial, int | float):
            value = np.full(ops.shape(variable), initial)
        else:
            value = self.numpy(initial)
        self.set_value(variable, value.astype(ops.dtype(variable)))

    def creating(self, beside: Variable | None = None) -> Scope:
        """The scope in which to make state, on the devices of `beside` if that is given."""
        return contextlib.nullcontext()

    def filling(self, initial: float | Variable, shape: tuple[int, ...], dtype: str) -> Scope:
        """The further scope in which to make one variable with this initial value."""
        return contextlib.nullcontext()

    # Gradients, before a step

    def is_sparse(self, gradient: Gradient) -> bool:
        return False

    def gradient_for_step(self, gradient: Gradient) -> Gradient:
        """A gradient in a form that a step takes."""
        return gradient

    def summed(
        self, gradients: list[Gradient], loss_scale: float | None, over_replicas: bool
    ) -> list[Gradient]:
        """The gradients, divided by the loss scale and, if asked, summed over replicas."""
        if not loss_scale:
            return gradients
        return [self.read(gradient, "float32") / loss_scale for gradient in gradients]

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
        return [ONLY_COPY]

    # Several devices

    def device_count(self, variable: Variable) -> int:
        """How many devices, of all processes, hold the variable or a part of it."""
        return 1

    def has_other_devices(self, variable: Variable) -> bool:
        """Whether several devices train it, in whatever way. It is asked in a step."""
        return self.device_count(variable) > 1

    def can_shard_state(self, variable: Variable) -> bool:
        """Whether its slots can be divided among several devices."""
        return False

    def shape_on_device(self, variable: Variable) -> tuple[int, ...]:
        return ops.shape(variable)

    # The two ways to share the work on matrices. See `step/sharing.py`.

    def own_share(self, step: Step) -> contextlib.AbstractContextManager[Step]:
        """A scope around one replica's step. It gives the step without the others' work."""
        return contextlib.nullcontext(step)

    def update_in_rounds(
        self, step: Step, params: Sequence[Param], numbers: Numbers
    ) -> Sequence[Param]:
        """Updates the params that devices share within one traced step, and gives the others."""
        return params

    # The order of work in a v1 graph

    def joined(self, results: Sequence[Op]) -> Op:
        """One op that runs all of these."""
        return None

    def following(self, result: Op) -> Scope:
        """A scope for work that must follow `result`."""
        return contextlib.nullcontext()

    # Around a model's passes

    def call_untraced(self, function: Callable[[], Returned]) -> Returned:
        """Calls it where `torch.compile` does not look."""
        return function()

    def rewinding_randomness(self) -> Scope:
        """A scope after which a generator that is in no variable draws the same numbers again."""
        return contextlib.nullcontext()

    # Around a step

    def stepping(self, root: Stepper, gradients: Sequence[Gradient]) -> Scope:
        """A scope for the step of this optimizer and of all inside it."""
        return contextlib.nullcontext()

    def counting(self, count: Variable) -> Scope:
        """A scope around a stock optimizer's step, which is sure to add one to `count`."""
        return contextlib.nullcontext()

    # Tracing a model, for its anatomy, and differentiating it, for L-BFGS

    @abc.abstractmethod
    def trace(
        self, library: ModuleType, branch: Branch, call: Call, specs: Sequence[Spec]
    ) -> Trace:
        """Lists the operations of a layer's `call`, and changes no variable."""

    @abc.abstractmethod
    def with_gradients(
        self,
        loss: LossFunction,
        variables: Sequence[Variable],
        run_eagerly: bool,
        must_depend: bool = False,
    ) -> LossAndGradients:
        """Each call uses the variables' present values. An unused variable's gradient is zero.

        With `must_depend`, a call raises if all are unused.
        """

    @abc.abstractmethod
    def check_can_differentiate(self, variables: Sequence[Variable]) -> None:
        """Raises if the framework's present settings would give wrong or no gradients."""


# For `with_gradients`


def not_from_variables() -> ValueError:
    return ValueError(
        "The loss has no gradient by any of the variables. Compute it from them inside the "
        "function, with the framework's own operations."
    )


def as_scalar(loss: Array) -> Array:
    """What a loss function has returned, as a tensor without axes. Raises if it is no such loss."""
    if library_of([loss]) is np or "float" not in ops.dtype(loss):
        raise TypeError(
            f"The loss must be a float tensor, computed from the variables. Received: {loss!r}"
        )
    is_rank_known = getattr(loss.shape, "rank", 0) is not None
    if is_rank_known and any(size not in (1, None) for size in ops.shape(loss)):
        raise ValueError(
            "The loss must be one number, such as a mean or a sum. "
            f"Received a loss of shape {ops.shape(loss)}"
        )
    return ops.reshape(loss, ())


def check_float64(keras: ModuleType, variables: Sequence[Variable]) -> None:
    """On JAX and PyTorch, Keras may round float64 to float32 without a word."""
    wide = [variable for variable in variables if ops.dtype(variable) == "float64"]
    if not wide or ops.dtype(keras.ops.add(wide[0], wide[0])) == "float64":
        return
    if hasattr(keras.config, "set_x64_mode"):
        remedy = 'Call keras.config.set_x64_mode("explicit_x64") before making them.'
    else:
        remedy = (
            'On JAX, call jax.config.update("jax_enable_x64", True) before making them. '
            "If that is not enough, install Keras 3.16 or later."
        )
    raise ValueError(f"The variables are float64, but Keras would compute in float32. {remedy}")
