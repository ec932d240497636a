"""The host for Keras 2's `optimizers.legacy`, and its facade.

Estimators, v1 graphs and Addons' checkpoints need this API.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfa_optreg import backends, private
from tfa_optreg.backends.tensorflow import variables
from tfa_optreg.hosts.base import (
    ApiOptimizer,
    GradientPairs,
    Minimization,
    classes_in,
    decay_arguments,
)
from tfa_optreg.hosts.checkpoints import CheckpointedBySlotName
from tfa_optreg.hosts.facade import Facade, Internals, request_for
from tfa_optreg.hosts.keras2 import Keras2LibraryHost
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of
from tfa_optreg.private import unconverted
from tfa_optreg.protocols import Config, Gradient, Op, Value, Variable
from tfa_optreg.step import options
from tfa_optreg.step.node import StepRequest
from tfa_optreg.step.state import NewVariable, Purpose, StateVariable
from tfa_optreg.step.stepper import Stepper

_library = Keras2LibraryHost.library
Base = _library.optimizers.legacy.Optimizer

# The base class's arguments for functions that change the gradients.
_GRADIENT_HOOKS = ("gradient_aggregator", "gradient_transformers")


class LegacyHost(Keras2LibraryHost):
    name = "legacy"
    description = "the legacy API of tf-keras or Keras 2"
    base = Base
    options = options.ON_EVERY_HOST + _GRADIENT_HOOKS
    package = "tfa_optreg.legacy"  # keras2's classes are in the same table of serialized names.
    count_name = "iter"
    stock_needs = ("_slots", "_hyper", "_create_hypers")

    def stock_classes(self) -> dict[str, type]:
        return classes_in(_library.optimizers.legacy, Base)

    def apply(self, optimizer: ApiOptimizer, request: StepRequest) -> Op:
        pairs = zip(request.gradients, request.variables, strict=True)
        further = decay_arguments(request.only_decayed)
        return optimizer.apply_gradients(
            pairs, experimental_aggregate_gradients=request.aggregates, **further
        )

    def gradients(self, optimizer: ApiOptimizer, minimization: Minimization) -> GradientPairs:
        loss, variables, grad_loss, tape = minimization
        pairs = optimizer._compute_gradients(
            loss, var_list=variables, grad_loss=grad_loss, tape=tape
        )
        return list(pairs)

    def subclass_variables(self, optimizer: ApiOptimizer) -> list[Variable]:
        return list(optimizer._weights)

    # Variables

    def new_variable(self, wanted: NewVariable) -> Variable:
        path = wanted.name if wanted.owner is None else f"{path_of(wanted.owner)}/{wanted.name}"
        variable = variables.new_variable(path, wanted)
        # So that Keras's own session initializes it.
        private.find(_library, "backend.track_variable")(variable)
        return variable

    @contextlib.contextmanager
    def naming(self, optimizer_name: str) -> Iterator[None]:
        with tf.init_scope(), tf.name_scope(optimizer_name):
            yield

    def held_arguments(self, varying: Sequence[str]) -> list[str]:
        return sorted(varying)

    def new_held_argument(self, optimizer_name: str, name: str, value: float) -> Variable:
        as_in_addons = re.sub(r"^beta(\d)", r"beta_\1", name)
        wanted = NewVariable(optimizer_name, as_in_addons, value, (), "float32")
        with self.backend.creating():
            return self.new_variable(wanted)

    def new_change(self, optimizer_name: str, argument: str) -> Variable:
        if backends.in_v1_graph():
            return variables.GraphChange()
        return super().new_change(optimizer_name, argument)

    # Stock optimizers

    def build_stock(self, optimizer: ApiOptimizer, variables: list[Variable]) -> None:
        private.require(_library, optimizer, "_create_all_weights")
        with tf.init_scope():
            optimizer._create_all_weights(variables)

    def stock_state(
        self, optimizer: ApiOptimizer, variables: Sequence[Variable]
    ) -> list[StateVariable]:
        state = [StateVariable(Purpose.COUNT, "iterations", optimizer.iterations)]
        state += _stock_slots(optimizer, variables)
        optimizer._create_hypers()
        for name, value in optimizer._hyper.items():
            if isinstance(value, tf.Variable):
                state.append(StateVariable(Purpose.HYPER, name, value))
        return state


def _stock_slots(optimizer: ApiOptimizer, variables: Sequence[Variable]) -> list[StateVariable]:
    key_of = private.find(_library, "optimizers.legacy.optimizer_v2._var_key")
    owned = {}
    for variable in variables:
        for name, slot in optimizer._slots.get(key_of(variable), {}).items():
            owned[id(slot)] = StateVariable(Purpose.SLOT, name, slot, variable)
    slots = [weight for weight in optimizer.weights if weight is not optimizer.iterations]
    return [owned.get(id(slot)) or _shared_slot(slot) for slot in slots]


def _shared_slot(slot: Variable) -> StateVariable:
    name = path_of(slot).rpartition("/")[2]
    # Nadam's variable has another name in a checkpoint than in its path.
    return StateVariable(Purpose.SLOT, name.replace("m_cache", "momentum_cache"), slot)


HOST = LegacyHost()


class LegacyFacade(Facade, CheckpointedBySlotName, Base):  # type: ignore[misc, valid-type]
    _host = HOST
    _HAS_AGGREGATE_GRAD = True

    # Our step clips, so the base class's `_transform_gradients` must not.
    _clipvalue = None
    _clipnorm = None
    _global_clipnorm = None

    def _start(self, stepper: Stepper, given: Config) -> None:
        self._hooks = {name: given[name] for name in _GRADIENT_HOOKS if given.get(name) is not None}
        Base.__init__(self, stepper.name, *(given.get(name) for name in _GRADIENT_HOOKS))
        private.require(_library, self, *private.LEGACY_ATTRIBUTES)
        private.require(_library, Base, *private.LEGACY_METHODS)
        has_own_aggregator = "gradient_aggregator" in self._hooks
        self._default_aggregator = None if has_own_aggregator else self.gradient_aggregator
        self._internals = Internals.of(stepper)

    def _arguments_outside_config(self) -> Config:
        return dict(self._hooks)

    # Stepping

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
        decay_var_list: Sequence[Variable] | None = None,
    ) -> Op:
        """Takes a step. Returns `iterations` in eager code, and in a graph the op to run.

        Args:
            grads_and_vars: Pairs of a gradient, or None, and its variable.
            name: The name scope of the step's ops.
            experimental_aggregate_gradients: False if you have summed the gradients over replicas.
            decay_var_list: If not empty, just these are decayed in this step, even if excluded.
        """
        pairs = list(grads_and_vars)
        if not pairs:
            return tf.no_op()
        with tf.name_scope(self._name):
            self._create_all_weights([variable for _, variable in pairs])
            pairs, aggregates = self._through_hooks(pairs, experimental_aggregate_gradients)
            with tf.name_scope(name or self._name):
                result = self._internals.stepper.step(
                    request_for(pairs, aggregates, decay_var_list)
                )
        if tf.executing_eagerly():
            return self.iterations
        # LossScaleOptimizer needs every replica to return one and the same op.
        merge_call = private.find(tf, "__internal__.distribute.interim.maybe_merge_call")
        return merge_call(_one_op, tf.distribute.get_strategy(), result)

    def _through_hooks(self, pairs: GradientPairs, aggregates: bool) -> tuple[GradientPairs, bool]:
        """The pairs as the API's hooks leave them, and whether they have still to be summed."""
        if aggregates:
            pairs = list(self._transform_unaggregated_gradients(pairs))
        if not self._has_hooks_around_sum():
            return pairs, aggregates
        if aggregates:
            pairs = self._aggregate_gradients(pairs)
        return list(self._transform_gradients(pairs)), False

    def _has_hooks_around_sum(self) -> bool:
        if self.gradient_aggregator is not self._default_aggregator or self.gradient_transformers:
            return True
        methods = ("_aggregate_gradients", "_transform_gradients")
        return any(getattr(type(self), name) is not getattr(Base, name) for name in methods)

    @unconverted
    def minimize(
        self,
        loss: Array,
        var_list: Any,
        grad_loss: Array = None,
        name: str | None = None,
        tape: tf.GradientTape | None = None,
        decay_var_list: Sequence[Variable] | None = None,
    ) -> Op:
        """Computes the gradients and takes a step.

        Args:
            loss: A function without arguments, or a tensor that `tape` has recorded.
            var_list: The variables, or a function that gives them.
            grad_loss: The gradient with respect to the loss, if that is not 1.
            name: The name scope of the step's ops.
            tape: Needed if the loss is a tensor.
            decay_var_list: If not empty, just these are decayed in this step, even if excluded.
        """
        pairs = HOST.gradients(self, Minimization(loss, var_list, grad_loss, tape))
        return self.apply_gradients(pairs, name=name, **decay_arguments(decay_var_list))

    def _create_all_weights(self, var_list: Iterable[Variable]) -> None:
        with tf.init_scope():
            self._refuse_other_graph()
            self._create_hypers()
        with self._distribution_strategy_scope():
            self._internals.stepper.build(list(var_list))
        self._restore_in_graph()

    def _refuse_other_graph(self) -> None:
        own_graph = getattr(self.iterations, "_graph_key", None)
        present_graph = getattr(tf.compat.v1.get_default_graph(), "_graph_key", None)
        if own_graph != present_graph and backends.in_v1_graph():
            raise RuntimeError(
                f"This {type(self).__name__} has its state in another graph. Make one for each."
            )

    # Arguments

    def __getattribute__(self, name: str) -> Value:
        # The base class would look among its hyperparameters first, and slowly.
        return object.__getattribute__(self, name)

    def _get_hyper(self, name: str, dtype: tf.DType | None = None) -> Value:
        """Programs written for Addons read arguments through this."""
        value = super()._get_hyper(name) if name in self._hyper else getattr(self, name)
        return value if dtype is None or callable(value) else tf.cast(value, dtype)

    def _set_hyper(self, name: str, value: Value) -> None:
        """They set them through this, and so do subclasses with arguments of their own."""
        if hasattr(type(self), name):
            setattr(self, name, value)
        else:
            Base._set_hyper(self, name, value)

    # State

    @property
    def iterations(self) -> Variable:
        """The number of updates so far."""
        with self._distribution_strategy_scope():
            return self._internals.stepper.iterations

    @iterations.setter
    def iterations(self, variable: Variable) -> None:
        self._internals.stepper.count_in(variable)

    @property
    def weights(self) -> list[Variable]:
        """The state, in its saved order."""
        return self._state_variables()

    def variables(self) -> list[Variable]:
        """The state, in its saved order."""
        return self.weights

    def get_slot(self, var: Variable, slot_name: str) -> Array:
        """A slot's variable or, if `state_dtype` has packed it, its values.

        Args:
            var: The variable that the slot belongs to.
            slot_name: One of `get_slot_names()`.

        Raises:
            KeyError: If the variable has no such slot.
        """
        return self._slot_for_asker(var, slot_name)

    def get_slot_names(self) -> list[str]:
        """The names of the slots that have been made so far."""
        return self._slot_names_for_asker()


def _one_op(strategy: tf.distribute.Strategy, result: Op) -> Op:
    if not backends.in_v1_graph():
        return tf.no_op()
    return tf.group(strategy.experimental_local_results(result))


HOST.facade = LegacyFacade
