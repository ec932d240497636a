"""The backend for PyTorch, where conditions are concrete and assignment is in place."""

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import keras
import numpy as np
import torch

from tfa_optreg import ops
from tfa_optreg.backends.base import (
    Backend,
    LossAndGradients,
    LossFunction,
    Returned,
    as_scalar,
    check_float64,
    not_from_variables,
)
from tfa_optreg.backends.torch.engines import TorchFusedEngine
from tfa_optreg.backends.torch.readout import (
    Readout,
    branches,
    fetch,
    gathered,
    is_eager,
    tensor_finder,
    tensor_of,
    writes_to,
)
from tfa_optreg.ops import Array
from tfa_optreg.parts.calls import Call, Operation, Spec, Tensor, Trace, leaves
from tfa_optreg.parts.layers import ApiLayer, Branch
from tfa_optreg.private import Function
from tfa_optreg.protocols import Gradient, Scope, Variable, Varying, is_variable
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.param import Param
from tfa_optreg.step.stacks import StackedEngine
from tfa_optreg.step.step import CompiledCode, Engine
from tfa_optreg.step.stepper import Stepper
from tfa_optreg.step.tasks import Inputs, Result, Task

_MAY_MULTIPLY = re.compile(
    r"matmul|mm$|mv$|einsum|dot|inner|linear|conv|solve|attention|rnn|lstm|gru"
)

# Larger matrices are faster one by one, because each then stays in the CPU's cache.
_MOST_WEIGHTS_TO_STACK = 2**14

# That of the step in progress. Inner optimizers find it here, since a public call lies in between.
_readout: contextvars.ContextVar[Readout | None] = contextvars.ContextVar("readout", default=None)


def untraced(function: Function) -> Function:
    """A step branches on its counts, so `torch.compile` should break its graph once, around it."""
    return torch.compiler.disable(torch.no_grad()(function))


class TorchBackend(Backend):
    """With a readout, `scalar` gives NumPy's numbers, so that branching waits for no device."""

    name = "torch"

    def engines(self, jit_compile: bool | str, compiled_code: CompiledCode) -> list[Engine]:
        # In a stateless scope, assignments must go through Keras, which a fused kernel's do not.
        fused: list[Engine] = [TorchFusedEngine()] if self.is_eager() else []
        return [*fused, StackedEngine(torch.vmap, _suits_stack)]

    def has_other_devices(self, variable: Variable) -> bool:
        distributed = torch.distributed
        has_group = distributed.is_available() and distributed.is_initialized()
        return has_group and distributed.get_world_size() > 1

    # Reading

    def _convert(self, value: Array, dtype: str | None = None) -> Array:
        return keras.ops.convert_to_tensor(value, dtype)

    def read(self, value: Array, dtype: str | None = None) -> Array:
        value = tensor_of(value)
        if isinstance(value, torch.Tensor):
            # A scalar is copied, because a count is often read before a step and compared after.
            value = value.detach() if value.ndim else value.detach().clone()
            return value if dtype is None else value.to(getattr(torch, dtype))
        has_known_type = dtype is not None or hasattr(value, "dtype")
        if _is_number(value) and has_known_type:
            return _filled(keras.ops.zeros(()), value, dtype or ops.dtype(value))
        return super().read(value, dtype)

    def _with_checked_gradient(self, param: Param) -> Param:
        gradient = param.gradient
        is_ready = isinstance(gradient, torch.Tensor) and not gradient.requires_grad
        if is_ready and gradient.shape == param.variable.shape:
            return param
        return super()._with_checked_gradient(param)

    def squared_norm(self, x: Array) -> Array:
        if type(x) is not torch.Tensor:  # One on a mesh is of a subclass.
            return super().squared_norm(x)
        flat = x.reshape(-1)
        return torch.dot(flat, flat)  # One op, which does not write the squares out.

    def read_to_keep(self, variable: Variable) -> Array:
        return self.read(variable).clone()

    def as_arrays(self, numbers: Numbers, dtype: str) -> Numbers:
        on_device = keras.ops.zeros(())
        return {
            name: _filled(on_device, value, dtype) if _is_number(value) else self.read(value, dtype)
            for name, value in numbers.items()
        }

    def scalar(self, value: Array, dtype: str | None = None) -> Array:
        readout = self._readout
        if readout is None:
            return self.read(value, dtype)
        known = readout.value(value)
        if known is not None and dtype is None:
            return known
        if known is None:
            known = value if _is_number(value) else _fetch_one(self.read(value, dtype))
        return np.asarray(known, dtype)[()]

    def scalars(self, values: Sequence[Array]) -> Array:
        if self._readout is None:
            return self.stack(values)
        return np.array([self.scalar(value) for value in values])

    def is_any_set(self, flags: Variable) -> Array:
        highest = self._known_value(flags)
        return super().is_any_set(flags) if highest is None else highest > 0

    def result_of(self, function: Varying, iterations: Array) -> Array:
        known = None if self._readout is None else self._readout.result(function, int(iterations))
        return super().result_of(function, iterations) if known is None else known

    def known_total(self, task: Task, gradients: Sequence[Gradient]) -> Array:
        return None if self._readout is None else self._readout.total(task, gradients)

    def _known_value(self, variable: Variable) -> Array:
        return None if self._readout is None else self._readout.value(variable)

    # Assigning

    def assign(self, variable: Variable, value: Array) -> None:
        if not self.is_eager():
            variable.assign(self.read(value))
        elif _is_number(value):
            tensor_of(variable).detach().fill_(_as_python(value))
        else:
            tensor_of(variable).detach().copy_(value)
        if self._readout is not None and _is_number(value):
            self._readout.remember(variable, value)

    def increment(self, counter: Variable, amount: Array = 1) -> None:
        if not _is_number(amount):
            super().increment(counter, amount)
            return
        known = self._known_value(counter)
        if known is None:
            super().increment(counter, _as_python(amount))
        else:
            self.assign(counter, known + amount)

    def copy_if(self, condition: Array, variable: Variable, slot: Variable) -> None:
        if condition:
            self.assign(slot, self.read(variable, ops.dtype(slot)))

    def in_own_memory(self, result: Result, inputs: Inputs) -> Result:
        """A result may be another variable's own memory, as when weights and averages swap."""
        given = [inputs.weight, *inputs.state.values()]
        addresses = {value.data_ptr() for value in given if isinstance(value, torch.Tensor)}

        def copied_if_input(value: Array) -> Array:
            is_input = isinstance(value, torch.Tensor) and value.data_ptr() in addresses
            return value.clone() if is_input else value

        slots = {name: copied_if_input(value) for name, value in result.slots.items()}
        return result._replace(weight=copied_if_input(result.weight), slots=slots)

    def add_to(self, total: Variable, gradient: Gradient) -> None:
        if not self.is_eager():
            super().add_to(total, gradient)
        else:
            tensor_of(total).add_(gradient)

    def mark_rows(self, rows: Variable, gradient: Gradient) -> None:
        if not self.is_eager():
            super().mark_rows(rows, gradient)
        else:
            tensor_of(rows).detach().fill_(1)

    # Around tasks

    @contextlib.contextmanager
    def own_precision(self, params: Sequence[Param]) -> Iterator[None]:
        """`torch.autocast` would take a rule's matrix products in 16 bits."""
        tensor = tensor_finder()
        devices = {tensor(param.variable).device for param in params}
        device_types = {device.type for device in devices}
        with contextlib.ExitStack() as scopes:
            for device_type in filter(torch.amp.is_autocast_available, device_types):
                scopes.enter_context(torch.autocast(device_type, enabled=False))
            yield

    def prepared(self, task: Task, params: Sequence[Param]) -> Sequence[Param]:
        """Puts tensors in place of Keras's variables, which are slow to hand them out each time."""
        if not self.is_eager():
            return params
        tensor = tensor_finder()

        def with_tensors(param: Param) -> Param:
            slots = {name: tensor(slot) for name, slot in param.slots.items()}
            return param._replace(variable=tensor(param.variable), slots=slots)

        return list(map(with_tensors, params))

    # Outside a step

    def is_eager(self) -> bool:
        return is_eager()

    def writes_to(self, variable: Variable) -> int | None:
        tensor = tensor_of(variable)
        return None if tensor.is_inference() else writes_to(tensor)

    def numpy(self, value: Array) -> np.ndarray:
        value = tensor_of(value)
        if isinstance(value, torch.Tensor):
            value = gathered(value.detach()).cpu()
            if ops.dtype(value) == "bfloat16":  # NumPy has no such type.
                value = value.float()
        return super().numpy(value)

    def is_sparse(self, gradient: Gradient) -> bool:
        return isinstance(gradient, torch.Tensor) and gradient.layout is not torch.strided

    def gradient_for_step(self, gradient: Gradient) -> Gradient:
        return gradient.to_dense() if self.is_sparse(gradient) else gradient

    @untraced
    def call_untraced(self, function: Callable[[], Returned]) -> Returned:
        return function()

    def rewinding_randomness(self) -> Scope:
        # Keras's dropout draws from PyTorch's own generator, unless the layer has a seed.
        device = keras.ops.zeros(()).device
        accelerators = [] if device.type == "cpu" else [device]
        return torch.random.fork_rng(accelerators, device_type=device.type)

    # Fetching ahead what a step branches on

    @property
    def _readout(self) -> Readout | None:
        return _readout.get()

    @contextlib.contextmanager
    def stepping(self, root: Stepper, gradients: Sequence[Gradient]) -> Iterator[None]:
        is_fetched = self._readout is not None  # By an outer optimizer.
        if is_fetched or not branches(root):
            yield
            return
        token = _readout.set(Readout(root, gradients))
        try:
            yield
        finally:
            _readout.reset(token)

    @contextlib.contextmanager
    def counting(self, count: Variable) -> Iterator[None]:
        readout = self._readout
        before = None if readout is None else readout.value(count)
        yield
        if readout is not None and before is not None:
            readout.remember(count, before + 1)

    # Tracing and differentiating a model

    def trace(
        self, library: ModuleType, branch: Branch, call: Call, specs: Sequence[Spec]
    ) -> Trace:
        """The call runs on a batch of zeros, and each function that it calls is noted."""
        tensors = [library.ops.zeros(spec.shape, spec.dtype) for spec in specs]
        weights: dict[Any, ApiLayer] = branch.variables
        variables = {key: Tensor(id(weight.value)) for key, weight in weights.items()}
        recorder = _Recorder()
        with torch.no_grad(), torch.random.fork_rng([]), library.StatelessScope(), recorder:
            outputs = call.run(branch.layer, tensors)
        inputs = recorder.described(tensors)
        return Trace(inputs, variables, recorder.operations, recorder.described(outputs))

    def check_can_differentiate(self, variables: Sequence[Variable]) -> None:
        check_float64(keras, variables)

    def with_gradients(
        self,
        loss: LossFunction,
        variables: Sequence[Variable],
        run_eagerly: bool,
        must_depend: bool = False,
    ) -> LossAndGradients:
        """Nothing is compiled, because `torch.compile` cannot differentiate twice."""
        sources = [tensor_of(variable) for variable in variables]

        @torch.enable_grad()
        def evaluate(*arguments: Array) -> tuple[Array, list[Array]]:
            value = as_scalar(tensor_of(loss(*arguments)))
            gradients: Sequence[Array] = [None] * len(sources)
            if value.requires_grad:
                gradients = torch.autograd.grad(value, sources, allow_unused=True)
            if must_depend and all(gradient is None for gradient in gradients):
                raise not_from_variables()
            return value, list(map(_dense, gradients, sources))

        return evaluate


def _suits_stack(weight: torch.Tensor) -> bool:
    is_on_one_device = type(weight) is torch.Tensor  # One on a mesh is of a subclass.
    return is_on_one_device and weight.numel() <= _MOST_WEIGHTS_TO_STACK


def _is_number(value: object) -> bool:
    """Whether this is a scalar of Python or NumPy, and so on no device."""
    if isinstance(value, np.ndarray):
        return value.ndim == 0
    return isinstance(value, int | float | np.generic)


def _as_python(number: Array) -> float:
    return np.asarray(number).item()


def _filled(on_device: torch.Tensor, number: Array, dtype: str) -> torch.Tensor:
    """Filling a tensor on a device does not wait for it, as sending a number there would."""
    return on_device.new_full((), _as_python(number), dtype=getattr(torch, dtype))


def _fetch_one(tensor: torch.Tensor) -> np.generic:
    if tensor.dtype is torch.bool:
        return np.bool_(bool(tensor))
    return fetch([tensor.reshape(())])[0]


def _dense(gradient: torch.Tensor | None, source: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(source) if gradient is None else gradient.to_dense()


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._kept: list[torch.Tensor] = []  # Otherwise a later tensor could get the same id.

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        written = args[0] if function is torch.Tensor.__setitem__ else result
        inputs = self.described([args, kwargs])
        multiplies = bool(_MAY_MULTIPLY.search(getattr(function, "__name__", "")))
        self.operations.append(Operation(inputs, self.described(written), multiplies))
        return result

    def described(self, nested: Any) -> list[Tensor]:
        # A function may be given one of Keras's variables, and take its tensor out unseen.
        values = [leaf.value if is_variable(leaf) else leaf for leaf in leaves(nested)]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._kept += tensors
        return [Tensor.of(id(tensor), tensor.dtype) for tensor in tensors]


BACKEND = TorchBackend()
