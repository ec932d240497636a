"""The host for Keras 2's optimizers: tf-keras, or TensorFlow 2.15's own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.core.node import Entry, Role
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.signatures import COMMON_OPTIONS, KERAS_OPTIONS
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.hosts import private
from tfa_optreg.hosts.checkpoints import Checkpointed
from tfa_optreg.hosts.facade import StoredFacade
from tfa_optreg.hosts.host import KerasHost, classes_in, unconverted
from tfa_optreg.hosts.stock import listed_slots
from tfa_optreg.hosts.tensorflow_runtime import TensorFlowRuntime, gradients_of, new_variable
from tfa_optreg.step.storage import identifier

_library = hosts.keras2_library()
Base = _library.optimizers.Optimizer


class _Alias(str):
    """A name in the custom objects. Loading swaps any string for its entry there, so the entry is that string."""

    stand_in: Any

    @classmethod
    def of(cls, name: str, stand_in: type) -> "_Alias":
        alias = cls(name)
        alias.stand_in = stand_in
        return alias

    def from_config(self, config: dict[str, Any]) -> Any:
        return self.stand_in.from_config(config)


class Keras2Library(KerasHost):
    """What keras2 and legacy share."""

    library, runtime = _library, TensorFlowRuntime()
    weights_keep_order = False

    def stock_namespace(self, config: dict[str, Any]) -> Any:
        # Keras 2 marks the configs of its newer classes.
        return (
            _library.optimizers.legacy
            if config.get("is_legacy_optimizer", True)
            else _library.optimizers
        )

    def weights_of(self, model: Any) -> list[Any]:
        # A layer lists its trainable weights first. Inner layers come later here, and so have the last word.
        layers = [layer for layer in self.layers(model) if layer.built]
        places = {
            id(weight): place for place, layer in enumerate(layers) for weight in layer.weights
        }
        return sorted(model.weights, key=lambda weight: places.get(id(weight), 0))

    def rename(self, variable: Any, path: str) -> None:
        for copy in getattr(variable, "values", [variable]):
            copy._handle_name = f"{identifier(path)}:0"


class Keras2(Keras2Library):
    name, description, base = "keras2", "tf-keras or Keras 2", Base
    options = COMMON_OPTIONS + KERAS_OPTIONS
    also_accepts = ("legacy",)
    stock_needs = ("_var_key", "_index_dict")
    ema_copies_first = opens_addons = False

    def stock(self) -> dict[str, type]:
        return classes_in(_library.optimizers, Base)

    def names(self) -> dict[str, Any]:
        return _library.utils.get_custom_objects()

    def name_entries(self, aliases: dict[str, type], insisting: dict[str, type]) -> dict[str, Any]:
        # Keras 2 lower-cases its own names, and chooses between two classes for each of these.
        legacy = _library.optimizers.legacy
        twins = {name.lower() for name in classes_in(legacy, legacy.Optimizer)}
        return {
            name: _Alias.of(name, cls) for name, cls in aliases.items() if name.lower() not in twins
        }

    def new_variable(
        self,
        optimizer: str,
        name: str,
        initial: Any,
        shape: tuple[int, ...],
        dtype: str,
        owner: Any = None,
    ) -> Any:
        full_name = f"{optimizer}/{name}" + ("" if owner is None else f"/{path_of(owner)}")
        with tf.name_scope(""):
            return new_variable(full_name, initial, shape, dtype, is_shared=owner is None)

    def build_stock(self, optimizer: Any, variables: list[Any]) -> None:
        with tf.init_scope():
            optimizer.build(variables)

    def stock_entries(self, optimizer: Any, variables: Sequence[Any]) -> list[Entry]:
        private.require(_library, optimizer, "_learning_rate")
        slots = listed_slots(
            optimizer,
            list(optimizer.variables)[1:],
            variables,
            getattr(optimizer, "_index_dict", {}),
        )
        rate = optimizer._learning_rate
        hyper = [Entry(Role.HYPER, "learning_rate", rate)] if isinstance(rate, tf.Variable) else []
        return [Entry(Role.COUNT, "iterations", optimizer.iterations), *slots, *hyper]

    def apply(
        self,
        optimizer: Any,
        gradients: list[Any],
        variables: list[Any],
        aggregate: bool,
        **more: Any,
    ) -> Any:
        pairs = zip(gradients, variables, strict=True)
        return optimizer.apply_gradients(pairs, skip_gradients_aggregation=not aggregate, **more)

    def gradients(
        self, optimizer: Any, loss: Any, variables: Any, grad_loss: Any, tape: Any
    ) -> list[tuple[Any, Any]]:
        if grad_loss is None:
            return list(optimizer.compute_gradients(loss, variables, tape))
        if type(optimizer).compute_gradients not in (
            Base.compute_gradients,
            Optimizer.compute_gradients,
        ):
            raise TypeError(
                "grad_loss cannot be passed through this class's compute_gradients. Scale the loss."
            )
        return gradients_of(loss, variables, grad_loss, tape)


HOST = Keras2()


class Optimizer(StoredFacade, Checkpointed, Base):  # type: ignore[misc, valid-type]
    _host = HOST

    def _start(self, name: str, given: dict[str, Any], make_stepper: Callable[[], Stepper]) -> None:
        self._refuse_v1_graph()
        Base.__init__(self, name, weight_decay=None, jit_compile=False)
        if getattr(self, "_run_with_dtensor", False):
            raise NotImplementedError(
                "tfa_optreg does not support DTensor. Use another tf.distribute strategy."
            )
        self._adopt(make_stepper())

    @property
    def iterations(self) -> Any:
        """The number of updates so far."""
        return self._parts.stepper.iterations if self._is_started() else Base.iterations.fget(self)

    @iterations.setter
    def iterations(self, variable: Any) -> None:
        self._parts.stepper.count_in(variable)

    @property
    def _built(self) -> bool:
        return self._is_started() and bool(self._parts.stepper.state.items)

    _built = _built.setter(lambda self, _: None)  # type: ignore[attr-defined]

    @property
    def _learning_rate(self) -> Any:
        """Where TensorBoard looks for a schedule."""
        return self._parts.stepper.given_rate() if self._is_started() else None

    def build(self, var_list: Iterable[Any]) -> None:
        """Makes the state for these variables."""
        self._parts.loader.build(list(var_list))

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        decay_var_list: Any = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes a step. `decay_var_list`, if given, lists the only variables to decay in it."""
        self._refuse_v1_graph()
        pairs, aggregate = (
            list(grads_and_vars),
            experimental_aggregate_gradients and not skip_gradients_aggregation,
        )
        if not pairs:
            return self.iterations
        if aggregate and type(self).aggregate_gradients is not Base.aggregate_gradients:
            pairs, aggregate = list(self.aggregate_gradients(pairs)), False
        if not self._built and type(self).build is not Optimizer.build:
            with tf.init_scope():
                self.build([variable for _, variable in pairs])
        with tf.name_scope(name or self.name):
            self._apply(pairs, aggregate, decay_var_list)
        return self.iterations

    @unconverted
    def minimize(
        self,
        loss: Any,
        var_list: Any,
        tape: Any = None,
        grad_loss: Any = None,
        name: str | None = None,
        decay_var_list: Any = None,
    ) -> Any:
        """Takes a step down `loss`: a function, or a tensor that `tape` recorded."""
        pairs = HOST.gradients(self, loss, var_list, grad_loss, tape)
        more = {"name": name, "decay_var_list": decay_var_list}
        return self.apply_gradients(pairs, **{key: value for key, value in more.items() if value})

    def compute_gradients(
        self, loss: Any, var_list: Any, tape: Any = None
    ) -> list[tuple[Any, Any]]:
        """Gradients paired with variables. `minimize` and `fit` go through this."""
        return gradients_of(loss, var_list, None, tape)


HOST.facade = Optimizer
