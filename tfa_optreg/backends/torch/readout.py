"""Fetches all that a step branches on at once. On a GPU, each read waits for all work before it."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import torch

from tfa_optreg import ops, private
from tfa_optreg.backends.torch import engines
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Variable, Varying, is_function
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step import tasks
from tfa_optreg.step.arguments import SCHEDULE_START, Adjustable, since_start
from tfa_optreg.step.options import ACCUMULATED_ROWS, OWN_COUNT, WAIT
from tfa_optreg.step.param import widest
from tfa_optreg.step.stepper import Stepper
from tfa_optreg.step.tasks import Task


def is_eager() -> bool:
    return not private.find(keras, private.IN_STATELESS_SCOPE)()


def tensor_of(variable: Array) -> torch.Tensor:
    """The tensor behind a Keras variable, in the present scope. Anything else is given back."""
    if isinstance(variable, torch.Tensor):
        return variable
    return getattr(variable, "value", variable)


def tensor_finder() -> Callable[[Array], torch.Tensor]:
    """`tensor_of` for many variables. Keras would look through its scopes again for each."""
    return _own_tensor if is_eager() else tensor_of


def _own_tensor(variable: Array) -> torch.Tensor:
    tensor = getattr(variable, "_value", None)
    return tensor_of(variable) if tensor is None else tensor


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that is spread over a mesh as a plain one."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def fetch(scalars: Sequence[torch.Tensor]) -> list[np.generic]:
    """The values of 32-bit and 64-bit scalars, each in its type. They travel together, as bits."""
    indices_by_dtype = collections.defaultdict(list)
    for index, scalar in enumerate(scalars):
        indices_by_dtype[ops.dtype(scalar)].append(index)
    vectors = []
    for indices in indices_by_dtype.values():
        vector = torch.stack([gathered(scalars[index]) for index in indices])
        vectors.append(vector.view(torch.int32))

    data = np.array(torch.cat(vectors).tolist(), "int32").tobytes()

    values: dict[int, np.generic] = {}
    for dtype, indices in indices_by_dtype.items():
        array = np.frombuffer(data, dtype, len(indices))
        values.update(zip(indices, array, strict=True))
        data = data[array.nbytes :]
    return [values[index] for index in range(len(scalars))]


class _Known(NamedTuple):
    tensor: torch.Tensor  # Kept alive, so that no other takes its id.
    writes: int
    value: np.generic


class Readout:
    """What one step of a tree of optimizers may branch on, on the CPU.

    It forgets a variable's value when anyone assigns to the variable without telling it.
    """

    def __init__(self, root: Stepper, gradients: Sequence[Gradient]) -> None:
        backend = root.backend
        steppers = root.steppers()
        variables, functions = _variables_and_functions(root)
        options = [stepper.settings.options for stepper in steppers]
        if not any(each.skips for each in options):
            gradients = []
        judges_size = any(each.skip_spikes for each in options)
        self._task = tasks.squared_norm if judges_size else tasks.zero_if_finite
        dtype = widest(stepper.state.widest_dtype() for stepper in steppers)
        self._kept = functions, list(gradients)  # Their ids are keys here.

        tensors = list(map(tensor_finder(), variables))
        scalars = [_highest(tensor) for tensor in tensors]
        for function, count in functions:
            result = backend.read(backend.result_of(function, count), dtype)
            scalars += [tensor_of(count), result.reshape(())]
        for gradient in gradients:
            values = backend.read(gradient, dtype)
            scalars.append(backend.squared_norm(values) if judges_size else (values - values).sum())

        fetched = iter(fetch(scalars))

        self._variables: dict[int, _Known] = {}
        for tensor in tensors:
            self._variables[id(tensor)] = _Known(tensor, writes_to(tensor), next(fetched))
        self._results: dict[tuple[int, int], np.generic] = {}
        for function, _ in functions:
            iterations = int(next(fetched))
            self._results[id(function), iterations] = next(fetched)
        self._totals = {id(gradient): next(fetched) for gradient in gradients}

    def remember(self, variable: Array, value: Array) -> None:
        """Notes the value that a variable has just been given."""
        tensor = tensor_of(variable)
        typed = np.dtype(ops.dtype(tensor)).type(value)
        self._variables[id(tensor)] = _Known(tensor, writes_to(tensor), typed)

    def value(self, variable: Array) -> Array:
        """None unless it is known."""
        tensor = tensor_of(variable)
        known = self._variables.get(id(tensor))
        if known is None or known.writes != writes_to(tensor):
            return None
        return known.value

    def result(self, function: Varying, iterations: int) -> np.generic | None:
        return self._results.get((id(function), iterations))

    def total(self, task: Task, gradients: Sequence[Gradient]) -> np.generic | None:
        if task is not self._task or not self._totals.keys() >= set(map(id, gradients)):
            return None
        parts = [self._totals[id(gradient)] for gradient in gradients]
        return np.sum(parts, dtype="float64")


def _highest(tensor: torch.Tensor) -> torch.Tensor:
    """A scalar of at least 32 bits. Of a vector of flags, only the highest is wanted."""
    scalar = tensor.max() if tensor.ndim else tensor
    return scalar.float() if scalar.element_size() < 4 else scalar


def writes_to(tensor: torch.Tensor) -> int:
    """Autograd's count of the writes to a tensor. One that was made in inference mode has none."""
    return 0 if tensor.is_inference() else int(tensor._version)


# What a step branches on


def branches(root: Stepper) -> bool:
    """A step that does not branch need never wait for its device."""
    rule, options = root.settings.rule, root.settings.options
    if type(rule) in engines.TABLE:  # Its kernel takes Python's numbers.
        return True
    if root.inners or options.skips or options.accumulates:
        return True
    if any(traits_of(maths).branching_slots for maths in (rule, *options.transforms)):
        return True
    return any(WAIT in param.slots or param.weight_copies for param in root.state.params())


def _variables_and_functions(
    root: Stepper,
) -> tuple[list[Variable], list[tuple[Varying, Variable]]]:
    """The counts, flags and arguments, and each schedule or callable with the count it follows."""
    variables = [node.iterations for node in root.tree()]
    functions = []
    for stepper in root.steppers():
        variables += _state_to_branch_on(stepper)
        steering = stepper.arguments.steering()
        variables += steering.values()
        for value in _varying_values(stepper):
            if is_function(value):
                functions.append((value, _scheduled_steps(stepper, steering.get(SCHEDULE_START))))
            else:
                variables.append(value)
    return variables, functions


def _scheduled_steps(stepper: Stepper, start: Variable | None) -> Variable:
    backend = stepper.backend
    return since_start(backend.read(stepper.iterations), start, backend)


def _state_to_branch_on(stepper: Stepper) -> list[Variable]:
    variables = list(stepper.state.shared().values())
    for param in stepper.state.params():
        for name in (OWN_COUNT, WAIT, *param.formula.branching_slots):
            if name in param.slots:
                variables.append(param.slots[name])
        if ACCUMULATED_ROWS in param.option_slots:
            variables.append(param.option_slots[ACCUMULATED_ROWS])
    return variables


def _varying_values(stepper: Stepper) -> list[Varying]:
    """Each variable, schedule and callable among the arguments, once."""
    values: list[Varying] = []
    for value in stepper.arguments.for_step().values():
        values += [value.given, value.change] if isinstance(value, Adjustable) else [value]
    for param in stepper.state.params():
        values += [own.offset for own in param.own_arguments]
    wanted = [value for value in values if value is not None and not isinstance(value, float)]
    return list({id(value): value for value in wanted}.values())
