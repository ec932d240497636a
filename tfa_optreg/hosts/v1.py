"""The host for `tf.compat.v1.train`, and its facade."""

import dataclasses
from collections.abc import Iterable

import tensorflow as tf

from tfa_optreg import backends
from tfa_optreg.backends.tensorflow import variables
from tfa_optreg.backends.tensorflow.backend import BACKEND
from tfa_optreg.backends.tensorflow.variables import is_reference
from tfa_optreg.hosts.base import Host
from tfa_optreg.hosts.checkpoints import CheckpointedBySlotName
from tfa_optreg.hosts.facade import Facade, Internals, request_for
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of
from tfa_optreg.private import unconverted
from tfa_optreg.protocols import Config, Gradient, Op, Variable
from tfa_optreg.step import options
from tfa_optreg.step.node import StepRequest
from tfa_optreg.step.state import NewVariable
from tfa_optreg.step.stepper import RuleStepper, Stepper

_train = tf.compat.v1.train
Base = _train.Optimizer


class V1Host(Host):
    name = "v1"
    description = "tf.compat.v1.train"
    base = Base
    backend = BACKEND
    options = options.ON_EVERY_HOST
    count_name = "iterations"

    def stock_classes(self) -> dict[str, type]:
        return {
            "Adadelta": _train.AdadeltaOptimizer,
            "Adagrad": _train.AdagradOptimizer,
            "Adam": _train.AdamOptimizer,
            "Ftrl": _train.FtrlOptimizer,
            "RMSProp": _train.RMSPropOptimizer,
            "SGD": _train.GradientDescentOptimizer,
        }

    def momentum_class(self) -> type:
        return _train.MomentumOptimizer

    def new_variable(self, wanted: NewVariable) -> Variable:
        path = f"{wanted.optimizer_name}/{wanted.name}"
        if wanted.owner is not None:
            path = f"{path_of(wanted.owner)}/{path}"
        top_scope = tf.compat.v1.name_scope(None) if backends.in_v1_graph() else tf.name_scope("")
        with top_scope:
            return variables.new_variable(path, wanted)

    def new_change(self, optimizer_name: str, argument: str) -> Variable:
        if backends.in_v1_graph():
            return variables.GraphChange()
        return super().new_change(optimizer_name, argument)

    def rename(self, variable: Variable, path: str) -> None:
        """A graph makes names unique itself."""
        return None


HOST = V1Host()


def _present_graph() -> tf.Graph | None:
    with tf.init_scope():
        return tf.compat.v1.get_default_graph() if backends.in_v1_graph() else None


@dataclasses.dataclass
class _PerGraph:
    """A v1 optimizer may be used in several graphs, and has state of its own in each.

    Attributes:
        internals: By the graph, or by None for eager code.
        stand_ins: A resource variable for each reference variable, by the id of that.
    """

    internals: dict[tf.Graph | None, Internals]
    stand_ins: dict[int, tf.Variable] = dataclasses.field(default_factory=dict)


class V1Facade(Facade, CheckpointedBySlotName, Base):  # type: ignore[misc, valid-type]
    _host = HOST

    def _start(self, stepper: Stepper, given: Config) -> None:
        Base.__init__(self, use_locking=True, name=stepper.name)
        self._per_graph = _PerGraph({_present_graph(): Internals.of(stepper)})

    def _is_started(self) -> bool:
        return "_per_graph" in vars(self)

    @property
    def _internals(self) -> Internals:  # type: ignore[override]
        by_graph = self._per_graph.internals
        graph = _present_graph()
        if graph not in by_graph:
            latest = list(by_graph.values())[-1]
            by_graph[graph] = Internals.of(_without_state(latest.stepper))
        return by_graph[graph]

    # Stepping

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
    ) -> Op:
        """Takes a step. In a graph, it returns the op that does.

        Args:
            grads_and_vars: Pairs of a gradient, or None, and its variable.
            global_step: A variable to add one to, after the step.
            name: That of the op.
            skip_gradients_aggregation: True if you have summed the gradients over replicas.
        """
        pairs = list(grads_and_vars)
        # In this API a variable without a gradient gets no slots and no warning.
        with_gradients = [(gradient, each) for gradient, each in pairs if gradient is not None]
        request = request_for(with_gradients or pairs, not skip_gradients_aggregation)
        with tf.compat.v1.name_scope(name, self._name) as scope:
            self._create_all_weights(request.variables)
            result = self._take_step_through_stand_ins(request)
            if global_step is not None:
                with HOST.backend.following(result):
                    result = _add_one(global_step)
            if tf.executing_eagerly():
                return None
            result = tf.group(result, name=scope)
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.TRAIN_OP, result)
        return result

    def _take_step_through_stand_ins(self, request: StepRequest) -> Op:
        """The step runs in a function, which cannot write to a reference variable."""
        references: list[tf.Variable] = list(filter(is_reference, request.variables))
        if not references:
            return self._internals.stepper.step(request)
        pairs = [(reference, self._stand_in_for(reference)) for reference in references]
        # A true copy, because a reference variable overwrites a buffer that others still read.
        copied_in = [stand_in.assign(tf.raw_ops.DeepCopy(x=each)) for each, stand_in in pairs]
        with tf.control_dependencies(copied_in):
            result = self._internals.stepper.step(request)
        with tf.control_dependencies([result]):
            return tf.group([each.assign(stand_in.read_value()) for each, stand_in in pairs])

    def _stand_in_for(self, reference: tf.Variable) -> tf.Variable:
        stand_ins = self._per_graph.stand_ins
        if id(reference) not in stand_ins:
            with HOST.backend.creating(beside=reference):
                stand_ins[id(reference)] = tf.compat.v1.Variable(
                    reference.initial_value, trainable=False, collections=[], use_resource=True
                )
        variables.step_in_place_of(reference, stand_ins[id(reference)])
        return stand_ins[id(reference)]

    def _create_all_weights(self, var_list: Iterable[Variable]) -> None:
        variables = list(var_list)
        if variables:
            with HOST.backend.creating(beside=variables[0]):
                self._internals.stepper.build_scalars()
        self._internals.stepper.build(variables)
        self._restore_in_graph()

    # State

    @property
    def iterations(self) -> Variable | None:
        """The number of this optimizer's own steps, or None before it has state."""
        return self._internals.stepper.state.count_if_made()

    def variables(self) -> list[Variable]:
        """All state in the present graph."""
        return self._state_variables()

    def get_slot(self, var: Variable, name: str) -> Array:
        """A slot's variable or, if `state_dtype` has packed it, its values. None if there is none.

        Args:
            var: The variable that the slot belongs to.
            name: One of `get_slot_names()`.
        """
        try:
            return self._slot_for_asker(var, name)
        except KeyError:
            return None

    def get_slot_names(self) -> list[str]:
        """The names of the slots that have been made so far, in alphabetical order."""
        return sorted(self._slot_names_for_asker())


def _without_state(stepper: Stepper) -> Stepper:
    """A new stepper with the arguments as they are now."""
    present = {name: stepper.arguments.present(name) for name in stepper.settings.varying()}
    return RuleStepper(stepper.settings.replaced(**present), HOST, stepper.name)


def _add_one(global_step: tf.Variable) -> Op:
    if is_reference(global_step):
        return global_step.assign_add(1)
    views = HOST.backend.replica_views([global_step])
    copies: list[tf.Variable] = [view.copy_of(global_step) for view in views]
    return HOST.backend.joined([copy.assign_add(1, read_value=False) for copy in copies])


HOST.facade = V1Facade
