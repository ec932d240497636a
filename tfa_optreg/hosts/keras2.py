"""The host for Keras 2's newer optimizers, in tf-keras or TensorFlow 2.15, and its facade."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import tensorflow as tf

from tfa_optreg import backends, private
from tfa_optreg.backends.tensorflow import variables
from tfa_optreg.backends.tensorflow.backend import BACKEND, gradients_of
from tfa_optreg.hosts import stock
from tfa_optreg.hosts.base import (
    ApiOptimizer,
    GradientPairs,
    KerasHost,
    Minimization,
    classes_in,
    decay_arguments,
)
from tfa_optreg.hosts.checkpoints import Checkpointed
from tfa_optreg.hosts.facade import request_for
from tfa_optreg.hosts.new_style import NewStyleFacade, NewStyleHost
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of
from tfa_optreg.private import unconverted
from tfa_optreg.protocols import Config, Gradient, Model, Op, Variable, Varying
from tfa_optreg.step import options
from tfa_optreg.step.node import StepRequest
from tfa_optreg.step.packing import as_identifier
from tfa_optreg.step.settings import RATE
from tfa_optreg.step.state import NewVariable, Purpose, StateVariable
from tfa_optreg.step.stepper import Stepper

_library = backends.keras2_library()
Base = _library.optimizers.Optimizer


class _NameEntry(str):
    """One of our names among Keras 2's custom objects.

    Loading swaps any string in a config for its entry there, so the entry is that same string.
    """

    _stand_in: Any

    @classmethod
    def of(cls, name: str, stand_in: type) -> "_NameEntry":
        entry = cls(name)
        entry._stand_in = stand_in
        return entry

    def from_config(self, config: Config) -> ApiOptimizer:
        return self._stand_in.from_config(config)


class Keras2LibraryHost(KerasHost):
    """What this host shares with the legacy one, since they belong to one library."""

    library = _library
    backend = BACKEND
    weights_keep_order = False

    def stock_namespace(self, config: Config) -> ModuleType:
        # Keras 2 marks the configs of its newer classes, and those of older files have no mark.
        is_legacy = config.get("is_legacy_optimizer", True)
        return self.library.optimizers.legacy if is_legacy else self.library.optimizers

    def weights_of(self, model: Model) -> list[Variable]:
        """A model lists its trainable weights first, so they are sorted by their layers."""
        indices: dict[int, int] = {}
        for index, layer in enumerate(self.layers(model)):
            if layer.built:
                indices |= {id(weight): index for weight in layer.weights}  # Inner layers win.
        return sorted(model.weights, key=lambda weight: indices.get(id(weight), 0))

    def rename(self, variable: tf.Variable, path: str) -> None:
        for copy in getattr(variable, "values", [variable]):
            copy._handle_name = f"{as_identifier(path)}:0"


class Keras2Host(Keras2LibraryHost, NewStyleHost):
    name = "keras2"
    description = "tf-keras or Keras 2"
    base = Base
    options = options.ON_EVERY_HOST + options.FROM_KERAS2
    also_accepts = ("legacy",)
    stock_needs = ("_var_key", "_index_dict")
    ema_copies_first = False
    opens_addons = False

    def stock_classes(self) -> dict[str, type]:
        return classes_in(_library.optimizers, Base)

    def name_table(self) -> dict[str, Any]:
        return _library.utils.get_custom_objects()

    def name_entries(self, plain: dict[str, type], prefixed: dict[str, type]) -> dict[str, Any]:
        # For a name that has a legacy class too, Keras 2 itself chooses between the two.
        legacy = _library.optimizers.legacy
        its_own = {name.lower() for name in classes_in(legacy, legacy.Optimizer)}
        free = [name for name in plain if name.lower() not in its_own]
        return {name: _NameEntry.of(name, plain[name]) for name in free}

    def apply(self, optimizer: ApiOptimizer, request: StepRequest) -> Op:
        pairs = zip(request.gradients, request.variables, strict=True)
        further = decay_arguments(request.only_decayed)
        return optimizer.apply_gradients(
            pairs, skip_gradients_aggregation=not request.aggregates, **further
        )

    def gradients(self, optimizer: ApiOptimizer, minimization: Minimization) -> GradientPairs:
        loss, variables, grad_loss, tape = minimization
        if grad_loss is None:
            return list(optimizer.compute_gradients(loss, variables, tape))
        unchanged = (Base.compute_gradients, Keras2Facade.compute_gradients)
        if type(optimizer).compute_gradients not in unchanged:
            raise TypeError(
                "grad_loss cannot be passed through this class's compute_gradients. Scale the loss."
            )
        return gradients_of(*minimization)

    def new_variable(self, wanted: NewVariable) -> Variable:
        path = f"{wanted.optimizer_name}/{wanted.name}"
        if wanted.owner is not None:
            path += f"/{path_of(wanted.owner)}"
        with tf.name_scope(""):
            return variables.new_variable(path, wanted)

    def build_stock(self, optimizer: ApiOptimizer, variables: list[Variable]) -> None:
        with tf.init_scope():
            optimizer.build(variables)

    def stock_state(
        self, optimizer: ApiOptimizer, variables: Sequence[Variable]
    ) -> list[StateVariable]:
        private.require(_library, optimizer, "_learning_rate")
        _, *slots = optimizer.variables
        indices = getattr(optimizer, "_index_dict", {})
        state = [StateVariable(Purpose.COUNT, "iterations", optimizer.iterations)]
        state += stock.slots_in_lists(optimizer, slots, variables, indices)
        if isinstance(optimizer._learning_rate, tf.Variable):
            state.append(StateVariable(Purpose.HYPER, RATE, optimizer._learning_rate))
        return state


HOST = Keras2Host()


class Keras2Facade(NewStyleFacade, Checkpointed, Base):  # type: ignore[misc, valid-type]
    _host = HOST

    def _start(self, stepper: Stepper, given: Config) -> None:
        self._refuse_v1_graph()
        Base.__init__(self, stepper.name, weight_decay=None, jit_compile=False)
        if getattr(self, "_run_with_dtensor", False):
            raise NotImplementedError(
                "tfa_optreg does not support DTensor. Use another tf.distribute strategy."
            )
        self._adopt(stepper)

    # Stepping

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        decay_var_list: Sequence[Variable] | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Variable:
        """Takes a step, and returns `iterations`.

        Args:
            grads_and_vars: Pairs of a gradient, or None, and its variable.
            name: The name scope of the step's ops.
            skip_gradients_aggregation: True if you have summed the gradients over replicas.
            decay_var_list: If not empty, just these are decayed in this step, even if excluded.
            experimental_aggregate_gradients: False is the older way to say that you have.
        """
        self._refuse_v1_graph()
        pairs = list(grads_and_vars)
        if not pairs:
            return self.iterations
        aggregates = experimental_aggregate_gradients and not skip_gradients_aggregation
        if aggregates and type(self).aggregate_gradients is not Base.aggregate_gradients:
            pairs = list(self.aggregate_gradients(pairs))  # A subclass's own way, as Horovod's.
            aggregates = False
        request = request_for(pairs, aggregates, decay_var_list)
        if not self._built and type(self).build is not Keras2Facade.build:
            with tf.init_scope():
                self.build(request.variables)  # A subclass's own, which may add variables.
        with tf.name_scope(name or self.name):
            self._internals.stepper.step(request)
        return self.iterations

    @unconverted
    def minimize(
        self,
        loss: Array,
        var_list: Any,
        tape: tf.GradientTape | None = None,
        grad_loss: Array = None,
        name: str | None = None,
        decay_var_list: Sequence[Variable] | None = None,
    ) -> Variable:
        """Computes the gradients and takes a step.

        Args:
            loss: A function without arguments, or a tensor that `tape` has recorded.
            var_list: The variables, or a function that gives them.
            tape: Needed if the loss is a tensor.
            grad_loss: The gradient with respect to the loss, if that is not 1.
            name: The name scope of the step's ops.
            decay_var_list: If not empty, just these are decayed in this step, even if excluded.
        """
        pairs = HOST.gradients(self, Minimization(loss, var_list, grad_loss, tape))
        # Only what was given is passed on, because a subclass's method may take neither.
        further: Config = {"name": name, "decay_var_list": decay_var_list}
        given = {key: value for key, value in further.items() if value}
        return self.apply_gradients(pairs, **given)

    def compute_gradients(
        self, loss: Array, var_list: Any, tape: tf.GradientTape | None = None
    ) -> GradientPairs:
        """Gradients paired with their variables. `minimize` and `fit` go through this.

        Args:
            loss: A function without arguments, or a tensor that `tape` has recorded.
            var_list: The variables, or a function that gives them.
            tape: Needed if the loss is a tensor.
        """
        return gradients_of(loss, var_list, None, tape)

    def build(self, var_list: Iterable[Variable]) -> None:
        """Makes the state now, rather than at the first step.

        Args:
            var_list: The variables to train.
        """
        self._internals.stepper.build(list(var_list))

    # What Keras's base class keeps as plain attributes, and here the stepper decides

    @property
    def iterations(self) -> Variable:
        """The number of updates so far."""
        if not self._is_started():
            return Base.iterations.fget(self)
        return self._internals.stepper.iterations

    @iterations.setter
    def iterations(self, variable: Variable) -> None:
        self._internals.stepper.count_in(variable)

    @property
    def _built(self) -> bool:
        return self._has_slots()

    @_built.setter
    def _built(self, _: bool) -> None:
        pass

    @property
    def _learning_rate(self) -> Varying:
        """Where TensorBoard looks for a schedule."""
        return self._internals.stepper.given_rate() if self._is_started() else None


HOST.facade = Keras2Facade
