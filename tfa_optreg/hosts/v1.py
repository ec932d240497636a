"""The host for `tf.compat.v1.train`."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.signatures import COMMON_OPTIONS
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.hosts.checkpoints import CheckpointedByName
from tfa_optreg.hosts.facade import Facade, Parts
from tfa_optreg.hosts.host import Host, unconverted
from tfa_optreg.hosts.tensorflow_runtime import (
    TensorFlowRuntime,
    is_reference,
    new_change,
    new_variable,
)

_train = tf.compat.v1.train
Base = _train.Optimizer


class V1(Host):
    name, description, base, runtime = "v1", "tf.compat.v1.train", Base, TensorFlowRuntime()
    options = COMMON_OPTIONS
    count_name = "iterations"

    def stock(self) -> dict[str, type]:
        names = {name: name for name in ("Adadelta", "Adagrad", "Adam", "Ftrl", "RMSProp")} | {
            "SGD": "GradientDescent"
        }
        return {name: getattr(_train, f"{start}Optimizer") for name, start in names.items()}

    def momentum_class(self) -> type:
        return _train.MomentumOptimizer

    def new_variable(
        self,
        optimizer: str,
        name: str,
        initial: Any,
        shape: tuple[int, ...],
        dtype: str,
        owner: Any = None,
    ) -> Any:
        full_name = (
            f"{optimizer}/{name}" if owner is None else f"{path_of(owner)}/{optimizer}/{name}"
        )
        with tf.compat.v1.name_scope(None) if hosts.in_v1_graph() else tf.name_scope(""):
            return new_variable(full_name, initial, shape, dtype, is_shared=owner is None)

    def new_change(self, optimizer: str, name: str) -> Any:
        return new_change() if hosts.in_v1_graph() else super().new_change(optimizer, name)

    def rename(self, variable: Any, path: str) -> None:
        """A graph makes names unique itself."""


def _graph() -> Any:
    with tf.init_scope():
        return tf.compat.v1.get_default_graph() if hosts.in_v1_graph() else None


@dataclasses.dataclass
class _Graphs:
    """An optimizer has parts of its own in each graph."""

    parts: dict[Any, Parts]
    mirrors: dict[int, Any] = dataclasses.field(default_factory=dict)


HOST = V1()


class Optimizer(Facade, CheckpointedByName, Base):  # type: ignore[misc, valid-type]
    _host = HOST

    def _start(self, name: str, given: dict[str, Any], make_stepper: Callable[[], Stepper]) -> None:
        Base.__init__(self, use_locking=True, name=name)
        self._graphs = _Graphs({_graph(): Parts.of(make_stepper())})

    def _is_started(self) -> bool:
        return "_graphs" in vars(self)

    @property
    def _parts(self) -> Parts:  # type: ignore[override]
        parts = self._graphs.parts
        if _graph() not in parts:
            latest = list(parts.values())[-1].stepper
            settings = latest.settings.replaced(
                **{n: latest.arguments.present(n) for n in latest.settings.varying()}
            )
            parts[_graph()] = Parts.of(type(latest)(settings, HOST, latest.name))
        return parts[_graph()]

    @property
    def iterations(self) -> Any:
        """The number of this optimizer's own steps, or None before it has state."""
        return self._parts.stepper.state.count

    def get_slot(self, var: Any, name: str) -> Any:
        """A variable's slot, or None."""
        try:
            return self._slot_of(var, name)
        except KeyError:
            return None

    def get_slot_names(self) -> list[str]:
        return sorted(self._names_of_slots())

    def variables(self) -> list[Any]:
        """All state in the present graph."""
        return self._listed()

    def _create_all_weights(self, variables: list[Any]) -> None:
        if variables:
            with HOST.runtime.creating(beside=variables[0]):
                self._parts.stepper.make_head()
        self._parts.loader.build(variables)
        self._restore_in_graph()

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
            self._create_all_weights([variable for _, variable in pairs])
            result = self._apply_through_mirrors(pairs, not skip_gradients_aggregation)
            if global_step is not None:
                with HOST.runtime.after(result):
                    result = self._count(global_step)
            if tf.executing_eagerly():
                return None
            result = tf.group(result, name=scope)
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.TRAIN_OP, result)
        return result

    def _count(self, global_step: Any) -> Any:
        if is_reference(global_step):
            return global_step.assign_add(1)
        return HOST.runtime.on_copies(
            [global_step], lambda pick: pick(global_step).assign_add(1, read_value=False)
        )

    def _apply_through_mirrors(self, pairs: list[tuple[Any, Any]], aggregate: bool) -> Any:
        """A function cannot write to a reference variable, so the step works on a copy of each."""
        references = [variable for _, variable in pairs if is_reference(variable)]
        if not references:
            return self._apply(pairs, aggregate)
        mirrors = self._graphs.mirrors
        for variable in references:
            if id(variable) not in mirrors:
                with HOST.runtime.creating(beside=variable):
                    mirror = tf.compat.v1.Variable(
                        variable.initial_value, False, collections=[], use_resource=True
                    )
                mirrors[id(variable)] = variable._tfa_optreg_mirror = mirror
        # A true copy, because a reference variable overwrites a buffer that others still read.
        with tf.control_dependencies(
            [mirrors[id(v)].assign(tf.raw_ops.DeepCopy(x=v)) for v in references]
        ):
            result = self._apply(pairs, aggregate)
        with tf.control_dependencies([result]):
            return tf.group(
                [variable.assign(mirrors[id(variable)].read_value()) for variable in references]
            )


HOST.facade = Optimizer
