"""`Backend`: what a step needs from a framework."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

from tfa_optreg import ops
from tfa_optreg.arrays import libraries
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Op, Variable, Varying, takes_step
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.storage import codec
from tfa_optreg.step.tasks import Inputs, Result, Task

Scope = contextlib.AbstractContextManager[object]


def sound_alarm(message: str, is_error: bool) -> None:
    if is_error:
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def is_any(flags: Array) -> Array:
    return ops.sum(ops.cast(flags, "float32")) > 0


def wrong_shape(operand: Operand, gradient_shape: object) -> ValueError:
    return ValueError(
        f"{operand.path} has shape {operand.variable.shape}, but its gradient has {gradient_shape}."
    )


def _may_come_from_indexing(error: Exception) -> bool:
    is_tensorflow_error = "InvalidArgument" in type(error).__name__
    return is_tensorflow_error or isinstance(error, TypeError | ValueError | IndexError)


class Backend:
    """The methods here serve eager code with dense gradients. A framework overrides what differs.

    Args:
        convert: Makes an array of a variable or a number, and takes a type as a second argument.
    """

    name: str

    def __init__(self, convert: Callable[..., Array]) -> None:
        self._convert = convert

    # Reading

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

    def known_finite(self, gradients: Sequence[Gradient]) -> Array:
        """Whether all these gradients are finite, or None if that was not fetched ahead."""
        return None

    # Assigning

    def assign(self, variable: Variable, value: Array) -> None:
        variable.assign(value)

    def increment(self, counter: Variable, amount: Array = 1) -> None:
        self.assign(counter, self.read(counter) + amount)

    def copy_if(self, condition: Array, variable: Variable, slot: Variable) -> None:
        weight = self.read(variable, ops.dtype(slot))
        self.assign(slot, ops.where(condition, weight, self.read(slot)))

    def write_result(self, operand: Operand, result: Result, inputs: Inputs) -> None:
        """Assigns what a task has made of these inputs."""
        for name, value in result.slots.items():
            self.assign(operand.slots[name], value)
        if result.weight is not None:
            self.assign(operand.variable, result.weight)

    # Control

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

    def once_written(self, operand: Operand) -> list[Array]:
        """Values for `after`, which are ready once all writes so far to the operand are done."""
        return []

    # Devices

    def own_precision(self, operands: Sequence[Operand]) -> Scope:
        """A scope in which no setting of the caller's lowers the precision of arithmetic."""
        return contextlib.nullcontext()

    def beside(self, operand: Operand) -> Scope:
        """A scope that puts work on the operand's device."""
        return contextlib.nullcontext()

    def bits_dtype(self, operand: Operand) -> str:
        """The integer type in which the operand's device works on bits."""
        return "int32"

    # Gradients

    @contextlib.contextmanager
    def checked(self, operands: Sequence[Operand]) -> Iterator[list[Operand]]:
        """A scope in which the gradients are known to fit their variables.

        It gives the operands with their gradients as arrays or, if sparse, with each row once.
        """
        yield [self._with_checked_gradient(operand) for operand in operands]

    def _with_checked_gradient(self, operand: Operand) -> Operand:
        if operand.gradient is None:
            return operand
        gradient = self.read(operand.gradient)
        if ops.shape(gradient) != ops.shape(operand.variable):
            raise wrong_shape(operand, gradient.shape)
        return operand.with_gradient(gradient)

    def prepared(self, task: Task, operand: Operand) -> Operand:
        """The operand in the form in which engines take it for this task."""
        return operand

    def runs_on_rows(self, task: Task, operand: Operand) -> bool:
        """Whether the task will see only the rows of a sparse gradient."""
        return False

    def moving_rows(self, operand: Operand) -> Array:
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
        self, operand: Operand, total: Variable, rows: Variable, batches: Array
    ) -> Gradient:
        """The mean of a cycle's gradients, of which the operand's is the last."""
        return self._unpacked_total(operand, self.read(total)) / batches

    def _unpacked_total(self, operand: Operand, total: Array) -> Array:
        if ops.dtype(total) != "int16":
            return total
        return ops.cast(codec.unpack_bfloat16(total, self.bits_dtype(operand)), operand.dtype)

    def clear_accumulated(self, total: Variable, rows: Variable, mean: Gradient) -> None:
        for variable in (total, rows):
            self.assign(variable, ops.zeros_like(self.read(variable)))
