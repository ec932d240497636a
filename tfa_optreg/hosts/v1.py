"""The host for `tf.compat.v1.train`."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.hosts.configured import Ledger
from tfa_optreg.hosts.named_slots import NamedSlots
from tfa_optreg.hosts.runtime import path_of, unconverted
from tfa_optreg.hosts.tensorflow_runtime import is_reference

_train = tf.compat.v1.train
Base = _train.Optimizer


def stock() -> dict[str, type]:
    return {
        "Adadelta": _train.AdadeltaOptimizer,
        "Adagrad": _train.AdagradOptimizer,
        "Adam": _train.AdamOptimizer,
        "Ftrl": _train.FtrlOptimizer,
        "RMSProp": _train.RMSPropOptimizer,
        "SGD": _train.GradientDescentOptimizer,
    }


MOMENTUM = _train.MomentumOptimizer


def _graph() -> Any:
    with tf.init_scope():
        return tf.compat.v1.get_default_graph() if hosts.in_v1_graph() else None


@dataclasses.dataclass
class _InGraph:
    """An optimizer's state in one graph."""

    ledger: Ledger
    iterations: Any = None
    mirrors: dict[str, Any] = dataclasses.field(default_factory=dict)


class Host(NamedSlots, Base):  # type: ignore[misc, valid-type]
    _host = "v1"

    def _start(self, given: dict[str, Any]) -> None:
        Base.__init__(self, use_locking=True, name=given["name"])
        self._graphs: dict[Any, _InGraph] = {}

    def _in_graph(self) -> _InGraph:
        if _graph() not in self._graphs:
            self._graphs[_graph()] = _InGraph(Ledger(list(self._graphs.values())[-1].ledger.settings))
        return self._graphs[_graph()]

    @property
    def _ledger(self) -> Ledger:
        return self._in_graph().ledger

    @_ledger.setter
    def _ledger(self, ledger: Ledger) -> None:
        self._graphs[_graph()] = _InGraph(ledger)

    def _has_ledger(self) -> bool:
        return bool(vars(self).get("_graphs"))

    @property
    def iterations(self) -> Any:
        """The number of this optimizer's own steps, or None before it has state."""
        return self._in_graph().iterations

    def _variable_name(self, name: str, owner: Any) -> str:
        return f"{self._name}/{name}" if owner is None else f"{path_of(owner)}/{self._name}/{name}"

    def _new_variable(self, name: str, initial: Any, shape: tuple[int, ...], dtype: str, owner: Any = None) -> Any:
        with tf.compat.v1.name_scope(None) if hosts.in_v1_graph() else tf.name_scope(""):
            return super()._new_variable(name, initial, shape, dtype, owner)

    def _track(self, name: str, variable: Any) -> None:
        self._non_slot_dict[name, _graph()] = variable
        self._handle_deferred_dependencies(name=name, trackable=variable)

    def _mark_built(self) -> None:
        if self.iterations is None:
            with self._runtime.creating(beside=self._items_of(None)[0].variable):
                self._in_graph().iterations = self._new_variable("iterations", 0, (), "int64")

    def get_slot(self, var: Any, name: str) -> Any:
        """A variable's slot, or None."""
        try:
            return self._slot_unless_hidden(var, name)
        except KeyError:
            return None

    def get_slot_names(self) -> list[str]:
        return sorted(super().get_slot_names())

    def variables(self) -> list[Any]:
        """All state in the present graph."""
        return self._head() + self._tail() if self._ledger.items else []

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: Any = None,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
    ) -> Any:
        """Takes a step and adds one to `global_step`; in a graph, returns the op that does."""
        pairs = list(grads_and_vars)
        pairs = [pair for pair in pairs if pair[0] is not None] or pairs
        with tf.compat.v1.name_scope(name, self._name) as scope:
            self._build(variable for _, variable in pairs)
            result = self._apply_through_mirrors(pairs, not skip_gradients_aggregation)
            if global_step is not None:
                with self._runtime.after(result):
                    result = self._count(global_step)
            if tf.executing_eagerly():
                return None
            result = tf.group(result, name=scope)
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.TRAIN_OP, result)
        return result

    def _count(self, global_step: Any) -> Any:
        if is_reference(global_step):
            return global_step.assign_add(1)
        return self._runtime.on_copies([global_step], lambda pick: pick(global_step).assign_add(1, read_value=False))

    def _apply_through_mirrors(self, pairs: list[tuple[Any, Any]], aggregate: bool) -> Any:
        """A function cannot write to a reference variable, so the step works on a copy of each."""
        references = [variable for _, variable in pairs if is_reference(variable)]
        if not references:
            return self._apply(pairs, aggregate)
        mirrors, items = self._in_graph().mirrors, self._ledger.items
        for variable in references:
            if variable.name not in mirrors:
                with self._runtime.creating(beside=variable):
                    mirror = tf.compat.v1.Variable(variable.initial_value, False, collections=[], use_resource=True)
                mirrors[variable.name] = mirror
                items[variable.name] = dataclasses.replace(items[variable.name], variable=mirror)
        # A true copy, because a reference variable overwrites a buffer that others still read.
        with tf.control_dependencies([mirrors[v.name].assign(tf.raw_ops.DeepCopy(x=v)) for v in references]):
            result = self._apply(pairs, aggregate)
        with tf.control_dependencies([result]):
            return tf.group([variable.assign(mirrors[variable.name].read_value()) for variable in references])
