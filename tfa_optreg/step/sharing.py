"""Shares out the costly work on whole matrices: Muon's iteration, and Shampoo's decompositions.

Every device updates such a variable as if it were not its turn. Where it is, one device alone does
the whole update, and sends the result to the others. Each backend does that sending in its own way.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step import turns
from tfa_optreg.step.options import WAIT
from tfa_optreg.step.param import Param, without_scales

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend

# Params that are worked on at the same time: the first by the first device, and so on.
Round: TypeAlias = Sequence[Param]

WEIGHT = "the weight"  # No slot has this name.


def in_rounds(params: Iterable[Param], devices: int) -> list[Round]:
    """The params whose work is worth sharing. For one alone, the other devices would only wait.

    Those of a round have their turn together, and are as near in size as they can be.
    """
    together = collections.defaultdict(list)
    for param in sorted(without_scales(params), key=_size, reverse=True):
        rule = param.formula.rule
        if traits_of(rule).has_matrix_work(rule) and _size(param):
            together[param.dtype, param.formula.period, param.phase].append(param)
    rounds = []
    for alike in together.values():
        rounds += [alike[start : start + devices] for start in range(0, len(alike), devices)]
    return [members for members in rounds if len(members) > 1]


def _size(param: Param) -> int:
    return math.prod(ops.shape(param.variable))


def is_any_due(backend: Backend, members: Round) -> Array:
    """Whether the coming update of any of them has the work. It may be a plain True."""
    return functools.reduce(operator.or_, [_is_due(backend, param) for param in members])


def _is_due(backend: Backend, param: Param) -> Array:
    formula = param.formula
    if formula.takes_turns:
        return turns.is_due(backend.read(param.slots[WAIT]))
    state = {name: backend.read(param.slots[name]) for name in formula.branching_slots}
    return traits_of(formula.rule).is_matrix_work_due(formula.rule, state)


def changed_by_update(param: Param) -> dict[str, Variable]:
    """Without its tallies, which every device advances."""
    return {WEIGHT: param.variable} | {name: param.slots[name] for name in param.rule_arrays}
