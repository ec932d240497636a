"""The host for Keras 2's `optimizers.legacy`: Estimators, v1 graphs and Addons' checkpoints."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.core.node import Entry, Role
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.signatures import COMMON_OPTIONS
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.hosts import private
from tfa_optreg.hosts.checkpoints import CheckpointedByName
from tfa_optreg.hosts.facade import Facade, Parts
from tfa_optreg.hosts.host import classes_in, unconverted
from tfa_optreg.hosts.keras2 import Keras2Library
from tfa_optreg.hosts.tensorflow_runtime import new_change, new_variable

Base = Keras2Library.library.optimizers.legacy.Optimizer

_BASE_METHODS = (
    "_get_hyper",
    "_set_hyper",
    "_create_hypers",
    "_distribution_strategy_scope",
    "_compute_gradients",
    "_aggregate_gradients",
    "_transform_gradients",
    "_transform_unaggregated_gradients",
)


class Legacy(Keras2Library):
    name, description, base = "legacy", "the legacy API of tf-keras or Keras 2", Base
    options = (*COMMON_OPTIONS, "gradient_aggregator", "gradient_transformers")
    package = "tfa_optreg.legacy"  # keras2's classes are in the same table.
    count_name = "iter"
    stock_needs = ("_slots", "_hyper", "_create_hypers")

    def stock(self) -> dict[str, type]:
        return classes_in(self.library.optimizers.legacy, Base)

    def held_arguments(self, varying: Sequence[str]) -> list[str]:
        return sorted(varying)

    def lists_rate(self) -> bool:
        return False

    def naming(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return _outside_functions(name)

    def new_variable(
        self,
        optimizer: str,
        name: str,
        initial: Any,
        shape: tuple[int, ...],
        dtype: str,
        owner: Any = None,
    ) -> Any:
        full_name = name if owner is None else f"{path_of(owner)}/{name}"
        variable = new_variable(full_name, initial, shape, dtype, is_shared=owner is None)
        private.find(self.library, "backend.track_variable")(
            variable
        )  # So that Keras's own session initializes it.
        return variable

    def new_argument(self, optimizer: str, name: str, value: float) -> Any:
        with self.runtime.creating():
            return self.new_variable(
                optimizer, re.sub(r"^beta(\d)", r"beta_\1", name), value, (), "float32"
            )

    def new_change(self, optimizer: str, name: str) -> Any:
        return new_change() if hosts.in_v1_graph() else super().new_change(optimizer, name)

    def build_stock(self, optimizer: Any, variables: list[Any]) -> None:
        private.require(self.library, optimizer, "_create_all_weights")
        with tf.init_scope():
            optimizer._create_all_weights(variables)

    def stock_entries(self, optimizer: Any, variables: Sequence[Any]) -> list[Entry]:
        key = private.find(self.library, "optimizers.legacy.optimizer_v2._var_key")
        known = {
            id(slot): (name, variable)
            for variable in variables
            for name, slot in optimizer._slots.get(key(variable), {}).items()
        }
        slots = [weight for weight in optimizer.weights if weight is not optimizer.iterations]
        entries = [Entry(Role.COUNT, "iterations", optimizer.iterations)]
        for slot in slots:
            name, owner = known.get(
                id(slot),
                (path_of(slot).rpartition("/")[2].replace("m_cache", "momentum_cache"), None),
            )
            entries.append(Entry(Role.SLOT, name, slot, owner))
        optimizer._create_hypers()
        hypers = [
            (name, value)
            for name, value in optimizer._hyper.items()
            if isinstance(value, tf.Variable)
        ]
        return entries + [Entry(Role.HYPER, name, value) for name, value in hypers]

    def apply(
        self,
        optimizer: Any,
        gradients: list[Any],
        variables: list[Any],
        aggregate: bool,
        **more: Any,
    ) -> Any:
        pairs = zip(gradients, variables, strict=True)
        return optimizer.apply_gradients(pairs, experimental_aggregate_gradients=aggregate, **more)

    def gradients(
        self, optimizer: Any, loss: Any, variables: Any, grad_loss: Any, tape: Any
    ) -> list[tuple[Any, Any]]:
        return list(
            optimizer._compute_gradients(loss, var_list=variables, grad_loss=grad_loss, tape=tape)
        )


@contextlib.contextmanager
def _outside_functions(name: str) -> Any:
    with tf.init_scope(), tf.name_scope(name):
        yield


def _one_op(strategy: Any, result: Any) -> Any:
    return (
        tf.group(strategy.experimental_local_results(result)) if hosts.in_v1_graph() else tf.no_op()
    )


HOST = Legacy()


class Optimizer(Facade, CheckpointedByName, Base):  # type: ignore[misc, valid-type]
    _host = HOST
    _HAS_AGGREGATE_GRAD = True

    def _start(self, name: str, given: dict[str, Any], make_stepper: Callable[[], Stepper]) -> None:
        self._hooks = {key: given[key] for key in HOST.options[-2:] if given.get(key) is not None}
        Base.__init__(
            self, name, given.get("gradient_aggregator"), given.get("gradient_transformers")
        )
        private.require(HOST.library, self, "_name", "_weights", "_hyper")
        private.require(HOST.library, Base, *_BASE_METHODS)
        self._default_aggregator = (
            None if "gradient_aggregator" in self._hooks else self.gradient_aggregator
        )
        stepper, added = make_stepper(), self._weights
        stepper.added = lambda: list(added)
        self._parts = Parts.of(stepper)

    def _uncopied(self) -> dict[str, Any]:
        return dict(self._hooks)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(
            self, name
        )  # The base class would look among hyperparameters, and slowly.

    @property
    def iterations(self) -> Any:
        """The number of updates so far."""
        with self._distribution_strategy_scope():
            return self._parts.stepper.iterations

    @iterations.setter
    def iterations(self, variable: Any) -> None:
        self._parts.stepper.count_in(variable)

    def _get_hyper(self, name: str, dtype: Any = None) -> Any:
        """Programs written for Addons read and set arguments through these two."""
        value = super()._get_hyper(name) if name in self._hyper else getattr(self, name)
        return value if dtype is None or callable(value) else tf.cast(value, dtype)

    def _set_hyper(self, name: str, value: Any) -> None:
        (setattr if hasattr(type(self), name) else Base._set_hyper)(self, name, value)

    def _create_all_weights(self, var_list: Iterable[Any]) -> None:
        with tf.init_scope():
            graph = tf.compat.v1.get_default_graph()
            own, present = (
                getattr(holder, "_graph_key", None) for holder in (self.iterations, graph)
            )
            if own != present and hosts.in_v1_graph():
                raise RuntimeError(
                    f"This {type(self).__name__} has its state in another graph. Make one for each."
                )
            self._create_hypers()
        with self._distribution_strategy_scope():
            self._parts.loader.build(list(var_list))
        self._restore_in_graph()

    @property
    def weights(self) -> list[Any]:
        """The state, in its saved order."""
        return self._listed()

    def variables(self) -> list[Any]:
        """The state, in its saved order."""
        return self.weights

    def get_slot(self, var: Any, slot_name: str) -> Any:
        """A variable's slot. Raises KeyError if there is none."""
        return self._slot_of(var, slot_name)

    def get_slot_names(self) -> list[str]:
        """The names of the slots made so far."""
        return self._names_of_slots()

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Base, method)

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
            pairs = self._transform_unaggregated_gradients(pairs) if aggregate else pairs
            has_hooks = (
                self.gradient_aggregator is not self._default_aggregator
                or self.gradient_transformers
            )
            if (
                has_hooks
                or self._overrides("_aggregate_gradients")
                or self._overrides("_transform_gradients")
            ):
                pairs, aggregate = self._aggregate_gradients(pairs) if aggregate else pairs, False
                pairs = self._transform_gradients(pairs)
            with tf.name_scope(name or self._name):
                result = self._apply(pairs, aggregate, decay_var_list)
        if tf.executing_eagerly():
            return self.iterations
        # LossScaleOptimizer needs every replica to return one and the same op.
        merged = private.find(tf, "__internal__.distribute.interim.maybe_merge_call")
        return merged(_one_op, tf.distribute.get_strategy(), result)

    _clipvalue = _clipnorm = _global_clipnorm = (
        None  # The step clips, so `_transform_gradients` must not.
    )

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
        pairs = HOST.gradients(self, loss, var_list, grad_loss, tape)
        return self.apply_gradients(
            pairs, name=name, **({"decay_var_list": decay_var_list} if decay_var_list else {})
        )


HOST.facade = Optimizer
