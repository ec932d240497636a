"""The engine that has PyTorch update small variables of one shape as a stack, by `torch.vmap`.

Muon's iteration is some fifty operations, and on a small matrix calling each takes longer than
computing it. XLA has no such cost for each operation, so TensorFlow and JAX need no stack.
"""

import collections
from collections.abc import Hashable, Sequence

import torch

from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.rules.traits import is_built_in, traits_of
from tfa_optreg.step.engines.base import Engine, Job
from tfa_optreg.step.engines.plain import run_one
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.perform import perform
from tfa_optreg.step.tasks import Inputs, Sums, update

# Larger matrices are faster one by one, because each then stays in the CPU's cache.
MOST_WEIGHTS_IN_A_VARIABLE = 2**14
MOST_VARIABLES_IN_A_STACK = 32


class TorchStackedEngine(Engine):
    """Takes the updates of the rules with the trait `is_faster_stacked`."""

    def accepts(self, job: Job, operand: Operand) -> bool:
        formula = operand.formula
        rule = formula.rule
        if job.task is not update or not traits_of(rule).is_faster_stacked(rule):
            return False
        # A user's code may branch on a value, which `vmap` cannot follow.
        is_all_ours = is_built_in(type(rule)) and not formula.transforms
        is_unpacked = not formula.packings and not formula.rounds_at_random
        weight = job.backend.read(operand.variable)
        is_on_one_device = type(weight) is torch.Tensor  # One on a mesh is of a subclass.
        is_small = weight.numel() <= MOST_WEIGHTS_IN_A_VARIABLE
        return is_all_ours and is_unpacked and is_on_one_device and is_small

    def run(self, job: Job, operands: Sequence[Operand]) -> list[Sums]:
        alike = collections.defaultdict(list)
        for operand in operands:
            alike[_kind_of(job, operand)].append(operand)
        for group in alike.values():
            for start in range(0, len(group), MOST_VARIABLES_IN_A_STACK):
                _update_as_stack(job, group[start : start + MOST_VARIABLES_IN_A_STACK])
        return []


def _kind_of(job: Job, operand: Operand) -> Hashable:
    weight = job.backend.read(operand.variable)
    return operand.formula, weight.shape, weight.dtype, weight.device, tuple(operand.slots)


def _update_as_stack(job: Job, operands: Sequence[Operand]) -> None:
    backend = job.backend
    first = operands[0]
    if len(operands) == 1:
        run_one(job, first)
        return

    def update_one(weight: Array, gradient: Array, state: State) -> tuple[Array, State]:
        inputs = Inputs(weight, gradient, state, job.arrays)
        result = perform(job.task, first.formula, inputs, backend.bits_dtype(first))
        return result.weight, dict(result.slots)

    def stacked(values: Sequence[Array]) -> torch.Tensor:
        return torch.stack([backend.read(value) for value in values])

    weights = stacked([operand.variable for operand in operands])
    gradients = stacked([operand.gradient for operand in operands])
    state = {name: stacked([operand.slots[name] for operand in operands]) for name in first.slots}
    new_weights, changed_slots = torch.vmap(update_one)(weights, gradients, state)
    # The stacks are copies, so no write can change a value that is still to be written.
    for index, operand in enumerate(operands):
        backend.assign(operand.variable, new_weights[index])
        for name, values in changed_slots.items():
            backend.assign(operand.slots[name], values[index])
