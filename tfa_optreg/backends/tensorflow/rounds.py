"""Mirrored replicas share the work on matrices, as `step/sharing.py` describes.

Replicas cannot meet inside a branch, and a step may be skipped. So they meet after every step,
and each sends its matrix's new weight and slots. If no matrix had its work, each sends one zero.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.backends import in_v1_graph
from tfa_optreg.backends.base import Backend
from tfa_optreg.backends.tensorflow.variables import (
    gathered_from_replicas,
    inside_xla,
    is_making_variables,
)
from tfa_optreg.ops import Array
from tfa_optreg.step import sharing
from tfa_optreg.step.options import EMA
from tfa_optreg.step.param import Param, with_gradients
from tfa_optreg.step.sharing import Round
from tfa_optreg.step.step import Step

_MIRRORING = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)


@contextlib.contextmanager
def own_share(step: Step) -> Iterator[Step]:
    """Gives the step for this replica to take, and afterwards fetches the others' results."""
    rounds = _rounds_of(step)
    if not rounds:
        yield step
        return
    backend = step.backend
    replica = int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
    of_others = {
        id(param) for members in rounds for owner, param in enumerate(members) if owner != replica
    }
    params = [param._replace(leaves_matrix_work=id(param) in of_others) for param in step.params]
    were_due = [sharing.is_any_due(backend, members) for members in rounds]
    count_before = backend.read(step.count)

    yield dataclasses.replace(step, params=params)

    has_stepped = backend.read(step.count) > count_before
    written: list[Array] = []
    for members, was_due in zip(rounds, were_due, strict=True):
        with backend.after(written):  # So that only one round's arrays exist twice.
            _exchange(backend, members, replica, has_stepped & was_due)
        written = [value for param in members for value in backend.once_written(param)]


def _rounds_of(step: Step) -> list[Round]:
    strategy = tf.distribute.get_strategy()
    if not isinstance(strategy, _MIRRORING) or _reads_other_moves(step):
        return []
    rounds = sharing.in_rounds(with_gradients(step.params), strategy.num_replicas_in_sync)
    can_meet = rounds and not (in_v1_graph() or inside_xla() or is_making_variables())
    return rounds if can_meet else []


def _reads_other_moves(step: Step) -> bool:
    """Metrics need every new weight before the step ends, and so may a user's constraint."""
    constraints = [param.constraint for param in step.params if param.constraint is not None]
    packages = {type(constraint).__module__.partition(".")[0] for constraint in constraints}
    return bool(step.metric_totals or packages - {"keras", "tf_keras"})


def _exchange(backend: Backend, members: Round, replica: int, has_moved: Array) -> None:
    dtype = members[0].dtype  # It holds the values of packed slots too.
    own = _results_of(members[replica]) if replica < len(members) else []
    variables = [variable for param in members for variable in _results_of(param)]
    sizes = [math.prod(ops.shape(variable)) for variable in variables]

    def nothing() -> tf.Tensor:
        return tf.zeros([1], dtype)

    def own_values() -> tf.Tensor:
        return _joined([backend.read(variable, dtype) for variable in own]) if own else nothing()

    def assign_all() -> None:
        parts = tf.split(gathered[: sum(sizes)], sizes)
        for variable, part in zip(variables, parts, strict=True):
            backend.assign(variable, tf.cast(tf.reshape(part, variable.shape), variable.dtype))

    sent = tf.cond(has_moved, own_values, nothing)
    gathered = gathered_from_replicas(tf.distribute.get_replica_context(), sent)
    backend.when(has_moved, assign_all)


def _results_of(param: Param) -> list[tf.Variable]:
    average = [param.option_slots[EMA]] if EMA in param.option_slots else []
    return [*sharing.changed_by_update(param).values(), *average]


def _joined(arrays: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(array, [-1]) for array in arrays], 0)
