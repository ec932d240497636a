"""The engine that has XLA compile a task for a few variables of one shape, to update them in place.

Variables are arguments of the compiled code, and the numbers arrive in one vector. So layers share
that code, as do optimizers without a user's maths, and another rate or epsilon compiles nothing.
"""

import collections
import concurrent.futures
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import tensorflow as tf

from tfa_optreg import ops, private
from tfa_optreg.backends.tensorflow.sparse import is_sparse
from tfa_optreg.backends.tensorflow.variables import device_of, inside_xla
from tfa_optreg.ops import Array
from tfa_optreg.protocols import is_variable
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step import stacks, tasks
from tfa_optreg.step.formula import Formula, Numbers
from tfa_optreg.step.param import Param
from tfa_optreg.step.step import CompiledCode, Engine, Job, is_shareable
from tfa_optreg.step.tasks import Inputs, Result, Sums, Task, perform

_Result = TypeVar("_Result")

# Small variables of one shape share a call, which spares calls but takes longer to compile.
# A large one goes alone, because XLA may hold temporary copies for all that share a call.
MOST_VARIABLES_IN_A_CALL = 12
MOST_WEIGHTS_IN_A_CALL = 2**18

# Inside a step that XLA compiles as a whole, a smaller update is not worth the longer compiling.
FEWEST_WEIGHTS_TO_KEEP_APART = 2**18


class XlaEngine(Engine):
    """Dense gradients only.

    Args:
        is_allowed: False if the user has turned compiling off.
        compiled_code: Where the optimizer keeps what has been compiled for it.
    """

    def __init__(
        self,
        is_allowed: bool,
        compiled_code: CompiledCode,
    ) -> None:
        self._is_allowed = is_allowed
        self._compiled_code = compiled_code

    def accepts(self, job: Job, param: Param) -> bool:
        if is_sparse(param.gradient):
            return False
        if not all(map(is_variable, param.slots.values())):
            return False  # In a v1 graph, a random stream may be a constant.
        if self._has_bfloat16_products_on_cpu(param) and _cpu_has_bfloat16():
            return False  # XLA multiplies in float32, where plain operations use the instructions.
        if self._can_compile(param):
            return True
        self._warn_if_slow_uncompiled(param)
        return False

    def _can_compile(self, param: Param) -> bool:
        if not self._is_allowed or _refusing_xla(param.formula):
            return False
        return xla_works(device_of(param.variable))

    def _has_bfloat16_products_on_cpu(self, param: Param) -> bool:
        rule = param.formula.rule
        if inside_xla() or not traits_of(rule).multiplies_in_bfloat16(rule):
            return False
        return "CPU" in device_of(param.variable)

    def _warn_if_slow_uncompiled(self, param: Param) -> None:
        refusing = _refusing_xla(param.formula)
        if inside_xla() and refusing:
            warnings.warn(
                f"{refusing[0]} is very slow to compile or to run inside XLA. "
                "Compile the model, or the tf.function, with jit_compile=False.",
                stacklevel=2,
            )
        if self._has_bfloat16_products_on_cpu(param):
            warnings.warn(
                "This CPU seems to have no bfloat16 instructions, and without XLA such matrix "
                "products can take 1,000 times as long as float32 ones. Leave out ns_dtype.",
                stacklevel=2,
            )

    def run(self, job: Job, params: Sequence[Param]) -> list[Sums]:
        alike = collections.defaultdict(list)
        for param in params:
            alike[Signature.of(job, param)].append(param)
        numbers = tf.stack(list(job.arrays.values()))
        sums = []
        for signature, group in alike.items():
            size = signature.variables_in_a_call()
            with job.backend.beside(group[0]):
                for start in range(0, len(group), size):
                    together = group[start : start + size]
                    call = functools.partial(self._call, signature, together, numbers)
                    if signature.is_faster_apart():  # That is an update, which has no sums.
                        _call_apart(job, call)
                    else:
                        sums.append(call())
        return sums

    def _call(self, signature: "Signature", params: list[Param], numbers: tf.Tensor) -> Sums:
        key = (signature, len(params))
        if key not in self._compiled_code:
            make = compiled if is_shareable(signature.formula) else _compile
            self._compiled_code[key] = make(signature, len(params))
        function = cast(Callable[..., Sums], self._compiled_code[key])
        gradients = [param.gradient for param in params if param.gradient is not None]
        variables: list[tf.Variable] = []
        for param in params:
            if param.reads_weight:
                variables.append(param.variable)
            variables += param.slots.values()
        return function(numbers, *gradients, *(variable.handle for variable in variables))


def _call_apart(job: Job, call: Callable[[], object]) -> None:
    is_always_true = job.arrays["done"] >= 0  # XLA would see through a constant.
    job.backend.when(is_always_true, call)


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that fixes the compiled code for one param. It keeps no variable alive."""

    task: Task
    formula: Formula
    number_names: tuple[str, ...]
    dtype: str
    device: str
    weight: tf.TensorSpec | None
    gradient: tf.TensorSpec | None
    slots: tuple[tuple[str, tf.TensorSpec], ...]

    @classmethod
    def of(cls, job: Job, param: Param) -> "Signature":
        return cls(
            task=job.task,
            formula=param.formula.for_cache,
            number_names=tuple(job.numbers),
            dtype=job.dtype,
            device=device_of(param.variable),
            weight=_spec(param.variable) if param.reads_weight else None,
            gradient=None if param.gradient is None else _spec(param.gradient),
            slots=tuple((name, _spec(slot)) for name, slot in param.slots.items()),
        )

    def variables_in_a_call(self) -> int:
        weights = math.prod(ops.shape(self.weight or self.gradient))
        that_fit = MOST_WEIGHTS_IN_A_CALL // max(weights, 1)
        return max(1, min(that_fit, MOST_VARIABLES_IN_A_CALL))

    def is_faster_apart(self) -> bool:
        """Whether the task should be a branch of its own, in the XLA code that is around it.

        On a CPU, XLA otherwise takes one pass over all variables before the next. So they leave the
        cache in between, and all of their temporary arrays exist at once.
        """
        if self.task is not tasks.update or not inside_xla() or "CPU" not in self.device:
            return False
        return math.prod(ops.shape(self.weight)) >= FEWEST_WEIGHTS_TO_KEEP_APART


def _compile(signature: Signature, count: int) -> Callable[..., Sums]:
    """The task for `count` params, which gives their joint sums.

    It takes the numbers as one vector, then all gradients, then each param's variables' handles.
    """
    gradient_specs = [signature.gradient] * count if signature.gradient else []
    handles_of_one = len(signature.slots) + (1 if signature.weight else 0)
    handle_specs = [tf.TensorSpec((), tf.resource)] * (count * handles_of_one)
    numbers_spec = tf.TensorSpec([len(signature.number_names)], signature.dtype)

    def update(vector: tf.Tensor, *inputs: tf.Tensor) -> Sums:
        numbers = dict(zip(signature.number_names, tf.unstack(vector), strict=True))
        gradients = inputs[: len(gradient_specs)] or [None] * count
        handles = iter(inputs[len(gradient_specs) :])
        variables = [_Handles.take(signature, handles) for _ in gradients]
        pairs = zip(variables, gradients, strict=True)
        results = _perform_each(signature, [own.read(gradient, numbers) for own, gradient in pairs])
        for own, result in zip(variables, results, strict=True):
            own.assign(result)
        parts = [result.sums for result in results]
        return {name: tf.add_n([part[name] for part in parts]) for name in parts[0]}

    function = tf.function(update, jit_compile=True, autograph=False)
    return function.get_concrete_function(numbers_spec, *gradient_specs, *handle_specs)


compiled = functools.lru_cache(maxsize=1024)(_compile)


def _perform_each(signature: Signature, each: Sequence[Inputs]) -> list[Result]:
    task, formula = signature.task, signature.formula
    if len(each) > 1 and stacks.can_stack(task, formula):
        return stacks.update_together(_vmap, formula, each)
    return [perform(task, formula, inputs) for inputs in each]


def _vmap(function: Callable[..., _Result]) -> Callable[..., _Result]:
    of_tuple = private.unconverted(lambda arguments: function(*arguments))
    return lambda *stacked: tf.vectorized_map(of_tuple, stacked, fallback_to_while_loop=False)


class _Handles(NamedTuple):
    """One param's variables, inside the compiled code."""

    signature: Signature
    weight: tf.Tensor | None
    slots: dict[str, tf.Tensor]

    @classmethod
    def take(cls, signature: Signature, handles: Iterator[tf.Tensor]) -> "_Handles":
        weight = next(handles) if signature.weight else None
        return cls(signature, weight, {name: next(handles) for name, _ in signature.slots})

    def read(self, gradient: Array, numbers: Numbers) -> Inputs:
        state = {name: _read(self.slots[name], spec) for name, spec in self.signature.slots}
        weight = _read(self.weight, self.signature.weight) if self.signature.weight else None
        return Inputs(weight, gradient, state, numbers)

    def assign(self, result: Result) -> None:
        if result.weight is not None:
            tf.raw_ops.AssignVariableOp(resource=self.weight, value=result.weight)
        for name, value in result.slots.items():
            tf.raw_ops.AssignVariableOp(resource=self.slots[name], value=value)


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


# What the devices can do


def xla_works(device: str) -> bool:
    device_type = tf.DeviceSpec.from_string(device).device_type
    if device_type is None:  # A v1 graph places such a variable itself, on a GPU if there is one.
        device_type = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return problem(device_type) is None


@functools.cache
def problem(device_type: str) -> str | None:
    """Why steps are not compiled for this type of device, or None. A failed trial warns."""
    if any(device.device_type == device_type for device in _pluggable_devices()):
        return "it is a pluggable device"
    try:
        _trial(device_type)
    except (tf.errors.OpError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1][:300]
        message = f"XLA does not work on this {device_type}, so steps are not compiled: {reason}"
        warnings.warn(message, stacklevel=2)
        return reason
    return None


def _pluggable_devices() -> list[tf.config.PhysicalDevice]:
    """Those of tensorflow-metal, DirectML and the like, which call themselves GPUs."""
    context = private.optional(tf, "python.eager.context.context")
    found = [] if context is None else list(getattr(context(), "_pluggable_devices", None) or ())
    has_native_gpus = tf.test.is_built_with_cuda() or tf.test.is_built_with_rocm()
    if not has_native_gpus:
        found += tf.config.list_physical_devices("GPU")
    return found


def _trial(device_type: str) -> None:
    """Compiles and runs a small function, and raises what that raises."""
    local_types = [device.device_type for device in tf.config.list_physical_devices()]
    if device_type not in local_types:  # Only a remote worker has one, so it cannot be tried here.
        return

    def roots_and_powers(x: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(x) ** x  # On a GPU these need libdevice, which is often missing.

    def compute() -> None:
        with tf.device(f"{device_type}:0"):
            compiled = tf.function(roots_and_powers, jit_compile=True, autograph=False)
            compiled(tf.ones(4)).numpy()

    eagerly(compute)


def eagerly(work: Callable[[], _Result]) -> _Result:
    """Does the work in another thread, which is outside the caller's trace, graph and strategy."""

    def in_eager_mode() -> _Result:
        with private.find(tf, "python.eager.context.eager_mode")():
            return work()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(in_eager_mode).result()


def may_need_determinism() -> bool:
    """Whether the program has asked for it, or may have. XLA does not promise it."""
    try:
        return bool(private.find(tf, "python.framework.config.is_op_determinism_enabled")())
    except private.MissingName as missing:
        warnings.warn(f"Steps are not compiled. {missing}", stacklevel=2)
        return True
