"""Updates small variables of one shape together, as one stack.

Muon's iteration is some fifty operations, and on a small matrix starting each takes longer than
computing it. A framework's `vmap` derives the update of a stack from that of one variable.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from tfa_optreg import ops
from tfa_optreg.ops import Array, libraries
from tfa_optreg.rules.base import State
from tfa_optreg.rules.traits import is_built_in, traits_of
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.param import Param
from tfa_optreg.step.step import Engine, Job, read_inputs, run_plainly, store_result
from tfa_optreg.step.tasks import Inputs, Result, Sums, Task, perform, update

_Update: TypeAlias = Callable[[Array, Array, State], tuple[Array, State]]

# Turns a function of arrays into one of their stacks, as `jax.vmap` does.
Vmap: TypeAlias = Callable[[_Update], _Update]

MOST_VARIABLES_IN_A_STACK = 32


def can_stack(task: Task, formula: Formula) -> bool:
    """Whether `vmap` can follow the task, and the rule gains by it."""
    rule = formula.rule
    if task is not update or not traits_of(rule).is_faster_stacked(rule):
        return False
    # A user's code may branch on a value, and `vmap` would take both sides of an open turn.
    is_all_ours = is_built_in(type(rule)) and not formula.transforms
    is_turn_settled = not formula.takes_turns or formula.is_turn is not None
    is_unpacked = not formula.packings and not formula.rounds_at_random
    return is_all_ours and is_turn_settled and is_unpacked


def update_together(vmap: Vmap, formula: Formula, each: Sequence[Inputs]) -> list[Result]:
    """As `perform` of `update` on each of these, which must share their numbers."""
    first = each[0]

    def update_one(weight: Array, gradient: Array, state: State) -> tuple[Array, State]:
        result = perform(update, formula, Inputs(weight, gradient, state, first.numbers))
        return weight if result.weight is None else result.weight, dict(result.slots)

    weights = _stacked([inputs.weight for inputs in each])
    gradients = _stacked([inputs.gradient for inputs in each])
    state = {name: _stacked([inputs.state[name] for inputs in each]) for name in first.state}
    weights, slots = vmap(update_one)(weights, gradients, state)
    return [
        Result(weights[index], {name: stack[index] for name, stack in slots.items()})
        for index in range(len(each))
    ]


def _stacked(arrays: list[Array]) -> Array:
    return libraries.call("stack", arrays)


class StackedEngine(Engine):
    """Takes the updates of the rules with the trait `is_faster_stacked`.

    Args:
        vmap: The framework's.
        suits: Whether a weight is small, and on one device.
    """

    def __init__(self, vmap: Vmap, suits: Callable[[Array], bool]) -> None:
        self._vmap = vmap
        self._suits = suits

    def accepts(self, job: Job, param: Param) -> bool:
        return can_stack(job.task, param.formula) and self._suits(job.backend.read(param.variable))

    def run(self, job: Job, params: Sequence[Param]) -> list[Sums]:
        alike = collections.defaultdict(list)
        for param in params:
            alike[_kind_of(param)].append(param)
        for group in alike.values():
            for start in range(0, len(group), MOST_VARIABLES_IN_A_STACK):
                self._update(job, group[start : start + MOST_VARIABLES_IN_A_STACK])
        return []

    def _update(self, job: Job, params: Sequence[Param]) -> None:
        if len(params) == 1:
            run_plainly(job, params[0])
            return
        each = [read_inputs(job, param) for param in params]
        results = update_together(self._vmap, params[0].formula, each)
        # The stacks are copies, so no write can change a value that is still to be written.
        for param, result in zip(params, results, strict=True):
            store_result(job, param, result)


def _kind_of(param: Param) -> Hashable:
    """The formula has the shape."""
    dtypes = ops.dtype(param.variable), ops.dtype(param.gradient)
    device = libraries.device_arguments(param.gradient).get("device")
    return param.formula, dtypes, device, tuple(param.slots)
