"""The host for Keras 2's `optimizers.legacy`: Estimators, v1 graphs and Addons' checkpoints."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.hosts import keras2
from tfa_optreg.hosts.named_slots import NamedSlots, mark_restored
from tfa_optreg.hosts.positional import check_fit
from tfa_optreg.hosts.runtime import path_of, unconverted
from tfa_optreg.hosts.settings import COMMON_OPTIONS
from tfa_optreg.hosts.tensorflow_runtime import gradients_of

library = keras2.library
Base = library.optimizers.legacy.Optimizer
PACKAGE = "tfa_optreg.legacy"  # keras2's classes are in the same table.

head = keras2.head
rename = keras2.rename


def stock() -> dict[str, type]:
    return hosts.classes_in(library.optimizers.legacy, Base)


def build(optimizer: Any, variables: list[Any]) -> None:
    with tf.init_scope(), tf.name_scope(optimizer._name):
        optimizer._create_all_weights(variables)


def apply(optimizer: Any, gradients: list[Any], variables: list[Any], aggregate: bool, **more: Any) -> Any:
    pairs = zip(gradients, variables, strict=True)
    return optimizer.apply_gradients(pairs, experimental_aggregate_gradients=aggregate, **more)


def state(optimizer: Any) -> list[Any]:
    return [optimizer.iterations, *(weight for weight in optimizer.weights if weight is not optimizer.iterations)]


def _hyper_name(argument: str) -> str:
    """Checkpoints spell `beta1` as `beta_1`."""
    return re.sub(r"^beta(\d)", r"beta_\1", argument)


def _one_op(strategy: Any, result: Any) -> Any:
    return tf.group(strategy.experimental_local_results(result)) if hosts.in_v1_graph() else tf.no_op()


class Host(NamedSlots, Base):  # type: ignore[misc, valid-type]
    _host = "legacy"
    _option_names = (*COMMON_OPTIONS, "gradient_aggregator", "gradient_transformers")
    _HAS_AGGREGATE_GRAD = True

    _hyper: dict[str, Any]

    def _start(self, given: dict[str, Any]) -> None:
        Base.__init__(self, given["name"], given.get("gradient_aggregator"), given.get("gradient_transformers"))
        self._has_own_aggregator = given.get("gradient_aggregator") is not None

    iterations = Base.iterations

    def __setattr__(self, name: str, value: Any) -> None:
        # The base class would store a hyperparameter unchecked.
        is_ours = isinstance(getattr(type(self), name, None), property)
        (object.__setattr__ if is_ours else Base.__setattr__)(self, name, value)

    def _hold_values(self) -> None:
        values = self._ledger.settings.values()
        numbers = {_hyper_name(n): values[n] for n in self._ledger.settings.varying() if isinstance(values[n], float)}
        self._hyper = {name: self._hyper.get(name, value) for name, value in numbers.items()}
        self._hypers_created = False

    def _held(self, name: str) -> Any:
        if _hyper_name(name) not in self._hyper:
            return None
        with tf.init_scope():
            return self._get_hyper(_hyper_name(name))

    def _assign_held(self, name: str, value: float) -> None:
        self._set_hyper(_hyper_name(name), value)

    def _saved_argument(self, name: str) -> Any:
        # Without making variables, which would tie the optimizer to the present graph.
        return self._hyper.get(_hyper_name(name), self._ledger.settings.values()[name])

    def _variable_name(self, name: str, owner: Any) -> str:
        return name if owner is None else f"{path_of(owner)}/{name}"

    def _new_variable(self, name: str, initial: Any, shape: tuple[int, ...], dtype: str, owner: Any = None) -> Any:
        variable = super()._new_variable(name, initial, shape, dtype, owner)
        keras2.backend.track_variable(variable)  # So that Keras's own session initializes it.
        return variable

    def _create_all_weights(self, var_list: Iterable[Any]) -> None:
        with tf.init_scope():
            graph = tf.compat.v1.get_default_graph()
            if self.iterations._graph_key != graph._graph_key and hosts.in_v1_graph():
                raise RuntimeError(f"This {type(self).__name__} has its state in another graph. Make one for each.")
            self._create_hypers()
            self._finish_restoring()
        self._build(var_list)

    def _build_for_restore(self, variable: Any) -> None:
        with tf.name_scope(self._name):
            self._create_all_weights([variable])

    def _finish_restoring(self) -> None:
        """Takes up what Addons' checkpoints keep in other places than ours."""
        self._handle_deferred_dependencies("iter", self.iterations)  # A wrapper holds its inner optimizer's.
        for name in map(_hyper_name, self._ledger.settings.values()):
            for position in self._deferred_dependencies.pop(name, ()):  # Constants here, which stay as given.
                mark_restored(position, self.iterations)

    def get_slot(self, var: Any, slot_name: str) -> Any:
        """A variable's slot. Raises KeyError if there is none."""
        return self._slot_unless_hidden(var, slot_name)

    @property
    def weights(self) -> list[Any]:
        """The state, in its saved order."""
        return self._head() + self._tail() if self._ledger.items else list(self._weights)

    def variables(self) -> list[Any]:
        """The state, in its saved order."""
        return self.weights

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Loads the state that `get_weights` gave."""
        weights = self._in_our_order(weights)
        check_fit(self, self.weights, weights)
        Base.set_weights(self, weights)

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
        decay_var_list: Any = None,
    ) -> Any:
        """Takes a step. `decay_var_list`, if given, lists the only variables to decay in it."""
        pairs, aggregate = list(grads_and_vars), experimental_aggregate_gradients
        if not pairs:
            return tf.no_op()
        with tf.name_scope(self._name):
            self._create_all_weights([variable for _, variable in pairs])
            if self._has_own_aggregator or self.gradient_transformers:
                pairs, aggregate = self._aggregate_gradients(pairs) if aggregate else pairs, False
                for transform in self.gradient_transformers:
                    pairs = transform(pairs)
            with tf.name_scope(name or self._name):
                result = self._apply(pairs, aggregate, decay_var_list)
        if tf.executing_eagerly():
            return self.iterations
        # LossScaleOptimizer needs every replica to return one and the same op.
        return tf.__internal__.distribute.interim.maybe_merge_call(_one_op, tf.distribute.get_strategy(), result)

    @unconverted
    def minimize(
        self,
        loss: Any,
        var_list: Any,
        grad_loss: Any = None,
        name: str | None = None,
        tape: Any = None,
        decay_var_list: Any = None,
    ) -> Any:
        """Takes a step down `loss`: a function, or a tensor that `tape` recorded."""
        return self.apply_gradients(gradients_of(loss, var_list, grad_loss, tape), name, decay_var_list=decay_var_list)
