"""The host for Keras 2's optimizers: tf-keras, or TensorFlow 2.15's own."""

import importlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.hosts.positional import Positional
from tfa_optreg.hosts.runtime import path_of, unconverted
from tfa_optreg.hosts.settings import COMMON_OPTIONS, KERAS_OPTIONS
from tfa_optreg.hosts.tensorflow_runtime import TensorFlowRuntime, gradients_of, new_variable

library = hosts.keras2_library()
backend = importlib.import_module(library.backend.get_value.__module__)  # With its private functions.
Base = library.optimizers.Optimizer
PACKAGE = "tfa_optreg"

# `compile` looks here for any name that is not its own.
names = library.utils.get_custom_objects()


class Alias(str):
    """A name in `names`. Loading a model swaps any string for its entry there, so the entry is that string."""

    stand_in: Any

    def from_config(self, config: dict[str, Any]) -> Any:
        return self.stand_in.from_config(config)


def alias(name: str, cls: type) -> Alias:
    entry = Alias(name)
    entry.stand_in = cls
    return entry


def stock() -> dict[str, type]:
    return hosts.classes_in(library.optimizers, Base)


def build(optimizer: Any, variables: list[Any]) -> None:
    with tf.init_scope():
        optimizer.build(variables)


def apply(optimizer: Any, gradients: list[Any], variables: list[Any], aggregate: bool, **more: Any) -> Any:
    pairs = zip(gradients, variables, strict=True)
    return optimizer.apply_gradients(pairs, skip_gradients_aggregation=not aggregate, **more)


def head(optimizer: Any) -> list[Any]:
    """The state that a stock optimizer has before it is built."""
    return [optimizer.iterations]


def state(optimizer: Any) -> list[Any]:
    return list(optimizer.variables)


def rename(variable: Any, name: str) -> None:
    for copy in getattr(variable, "values", [variable]):
        copy._handle_name = f"{name}:0"


class Host(Positional, Base):  # type: ignore[misc, valid-type]
    _host = "keras2"
    _runtime = TensorFlowRuntime()
    _option_names = COMMON_OPTIONS + KERAS_OPTIONS
    _ema_copies_first = False

    def _start(self, given: dict[str, Any]) -> None:
        self._refuse_v1_graph()
        Base.__init__(self, given["name"], weight_decay=None, jit_compile=False)

    def _new_variable(self, name: str, initial: Any, shape: tuple[int, ...], dtype: str, owner: Any = None) -> Any:
        full_name = f"{self.name}/{name}" + ("" if owner is None else f"/{path_of(owner)}")
        with tf.name_scope(""):
            variable = new_variable(full_name, initial, shape, dtype, is_shared=owner is None)
        self._variables.append(variable)  # Checkpoints hold this list.
        return variable

    def _mark_built(self) -> None:
        self._built = True
        super()._mark_built()

    iterations = Base.iterations

    @property
    def _learning_rate(self) -> Any:
        """Where TensorBoard looks for a schedule."""
        return self._argument("learning_rate") if hasattr(self, "_rate_variable") else None

    def build(self, var_list: Iterable[Any]) -> None:
        """Makes the state for these variables."""
        self._build(var_list)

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
        if pairs := list(grads_and_vars):
            with tf.name_scope(name or self.name):
                self._apply(pairs, experimental_aggregate_gradients and not skip_gradients_aggregation, decay_var_list)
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
        return self.apply_gradients(gradients_of(loss, var_list, grad_loss, tape), name, decay_var_list=decay_var_list)
