"""The engine that has XLA compile a task for a few variables of one shape, to update them in place.

Variables are arguments of the compiled code, and the numbers arrive in one vector. So layers share
that code, as do optimizers without a user's maths, and another rate or epsilon compiles nothing.
"""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import cast

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step.backends.tensorflow import TensorFlowBackend, device_of
from tfa_optreg.step.backends.tensorflow_rows import is_sparse
from tfa_optreg.step.engines.base import Engine, Job, is_shareable
from tfa_optreg.step.formula import Formula, Numbers
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.perform import perform
from tfa_optreg.step.tasks import Inputs, Sums, Task

# Small variables of one shape share a call, which spares calls but takes longer to compile.
# A large one goes alone, because XLA may hold temporary copies for all that share a call.
MOST_VARIABLES_IN_A_CALL = 12
MOST_WEIGHTS_IN_A_CALL = 2**18


class XlaEngine(Engine):
    """Dense gradients only.

    Args:
        backend: The step's.
        is_allowed: False if the user has turned compiling off.
        compiled_code: Where the optimizer keeps what has been compiled for it.
    """

    def __init__(
        self,
        backend: TensorFlowBackend,
        is_allowed: bool,
        compiled_code: MutableMapping[Hashable, object],
    ) -> None:
        self._backend = backend
        self._is_allowed = is_allowed
        self._compiled_code = compiled_code

    def accepts(self, job: Job, operand: Operand) -> bool:
        if is_sparse(operand.gradient):
            return False
        if self._has_bfloat16_products_on_cpu(operand) and _cpu_has_bfloat16():
            return False  # XLA multiplies in float32, where plain operations use the instructions.
        if self._can_compile(operand):
            return True
        self._warn_if_slow_uncompiled(operand)
        return False

    def _can_compile(self, operand: Operand) -> bool:
        if not self._is_allowed or _refusing_xla(operand.formula):
            return False
        return self._backend.devices.xla_works(device_of(operand.variable))

    def _has_bfloat16_products_on_cpu(self, operand: Operand) -> bool:
        rule = operand.formula.rule
        if self._backend.inside_xla or not traits_of(rule).multiplies_in_bfloat16(rule):
            return False
        return "CPU" in device_of(operand.variable)

    def _warn_if_slow_uncompiled(self, operand: Operand) -> None:
        refusing = _refusing_xla(operand.formula)
        if self._backend.inside_xla and refusing:
            warnings.warn(
                f"{refusing[0]} is very slow to compile or to run inside XLA. "
                "Compile the model, or the tf.function, with jit_compile=False.",
                stacklevel=2,
            )
        if self._has_bfloat16_products_on_cpu(operand):
            warnings.warn(
                "This CPU seems to have no bfloat16 instructions, and without XLA such matrix "
                "products can take 1,000 times as long as float32 ones. Leave out ns_dtype.",
                stacklevel=2,
            )

    def run(self, job: Job, operands: Sequence[Operand]) -> list[Sums]:
        alike = collections.defaultdict(list)
        for operand in operands:
            alike[Signature.of(job, operand)].append(operand)
        numbers = tf.stack(list(job.arrays.values()))
        sums = []
        for signature, group in alike.items():
            size = signature.variables_in_a_call()
            with self._backend.beside(group[0]):
                for start in range(0, len(group), size):
                    sums.append(self._call(signature, group[start : start + size], numbers))
        return sums

    def _call(self, signature: "Signature", operands: list[Operand], numbers: tf.Tensor) -> Sums:
        key = (signature, len(operands))
        if key not in self._compiled_code:
            make = compiled if is_shareable(signature.formula) else _compile
            self._compiled_code[key] = make(signature, len(operands))
        function = cast(Callable[..., Sums], self._compiled_code[key])
        gradients = [operand.gradient for operand in operands if operand.gradient is not None]
        variables: list[tf.Variable] = []
        for operand in operands:
            if operand.reads_weight:
                variables.append(operand.variable)
            variables += operand.slots.values()
        return function(numbers, *gradients, *(variable.handle for variable in variables))


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that fixes the compiled code for one operand. It keeps no variable alive."""

    task: Task
    formula: Formula
    number_names: tuple[str, ...]
    dtype: str
    device: str
    weight: tf.TensorSpec | None
    gradient: tf.TensorSpec | None
    slots: tuple[tuple[str, tf.TensorSpec], ...]

    @classmethod
    def of(cls, job: Job, operand: Operand) -> "Signature":
        return cls(
            task=job.task,
            formula=operand.formula.for_cache,
            number_names=tuple(job.numbers),
            dtype=job.dtype,
            device=device_of(operand.variable),
            weight=_spec(operand.variable) if operand.reads_weight else None,
            gradient=None if operand.gradient is None else _spec(operand.gradient),
            slots=tuple((name, _spec(slot)) for name, slot in operand.slots.items()),
        )

    def variables_in_a_call(self) -> int:
        weights = math.prod(ops.shape(self.weight or self.gradient))
        that_fit = MOST_WEIGHTS_IN_A_CALL // max(weights, 1)
        return max(1, min(that_fit, MOST_VARIABLES_IN_A_CALL))


def _compile(signature: Signature, count: int) -> Callable[..., Sums]:
    """The task for `count` operands, which gives their joint sums.

    It takes the numbers as one vector, then all gradients, then each operand's variables' handles.
    """
    gradient_specs = [signature.gradient] * count if signature.gradient else []
    handles_of_one = len(signature.slots) + (1 if signature.weight else 0)
    handle_specs = [tf.TensorSpec((), tf.resource)] * (count * handles_of_one)
    numbers_spec = tf.TensorSpec([len(signature.number_names)], signature.dtype)

    def update(vector: tf.Tensor, *inputs: tf.Tensor) -> Sums:
        numbers = dict(zip(signature.number_names, tf.unstack(vector), strict=True))
        gradients = inputs[: len(gradient_specs)] or [None] * count
        handles = iter(inputs[len(gradient_specs) :])
        parts = [_trace_one(signature, gradient, handles, numbers) for gradient in gradients]
        return {name: tf.add_n([part[name] for part in parts]) for name in parts[0]}

    function = tf.function(update, jit_compile=True, autograph=False)
    return function.get_concrete_function(numbers_spec, *gradient_specs, *handle_specs)


compiled = functools.lru_cache(maxsize=1024)(_compile)


def _trace_one(
    signature: Signature, gradient: Array, handles: Iterator[tf.Tensor], numbers: Numbers
) -> Sums:
    """Takes one operand's handles from `handles`."""
    weight_handle = next(handles) if signature.weight else None
    slot_handles = {name: next(handles) for name, _ in signature.slots}
    state = {name: _read(slot_handles[name], spec) for name, spec in signature.slots}
    weight = _read(weight_handle, signature.weight) if signature.weight else None
    inputs = Inputs(weight, gradient, state, numbers)
    result = perform(signature.task, signature.formula, inputs)
    if result.weight is not None:
        tf.raw_ops.AssignVariableOp(resource=weight_handle, value=result.weight)
    for name, value in result.slots.items():
        tf.raw_ops.AssignVariableOp(resource=slot_handles[name], value=value)
    return result.sums


def _refusing_xla(formula: Formula) -> list[str]:
    return [type(maths).__name__ for maths in formula.maths() if not maths.compiles()]


def _spec(x: Array) -> tf.TensorSpec:
    return tf.TensorSpec(ops.shape(x), x.dtype)


def _read(handle: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype)
    value.set_shape(spec.shape)
    return value


@functools.cache
def _cpu_has_bfloat16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "bf16" in description.read_text()
