"""The host for Keras 3, on any backend."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras.src.optimizers import ALL_OBJECTS_DICT

from tfa_optreg import hosts, ops
from tfa_optreg.hosts.positional import Positional, Variables
from tfa_optreg.hosts.runtime import Runtime, path_of, unconverted
from tfa_optreg.hosts.settings import COMMON_OPTIONS, KERAS3_OPTIONS

library = keras
Base = keras.optimizers.Optimizer
PACKAGE = "tfa_optreg"

# `compile` looks names up here and nowhere else.
names = ALL_OBJECTS_DICT

_no_gradients: Any = contextlib.nullcontext
if keras.backend.backend() == "tensorflow":
    from tfa_optreg.hosts.tensorflow_runtime import TensorFlowRuntime

    runtime: Runtime = TensorFlowRuntime()
elif keras.backend.backend() == "torch":
    import torch

    _no_gradients = torch.no_grad
    # PyTorch assigns in place, which would change a value that was read before.
    runtime = Runtime(lambda value, dtype=None: keras.ops.convert_to_tensor(value, dtype).detach().clone())
else:
    runtime = Runtime(keras.ops.convert_to_tensor)


def stock() -> dict[str, type]:
    return hosts.classes_in(keras.optimizers, Base)


def build(optimizer: Any, variables: list[Any]) -> None:
    if not optimizer.built:
        optimizer.build(variables)


def apply(optimizer: Any, gradients: list[Any], variables: list[Any], aggregate: bool, **more: Any) -> Any:
    return optimizer.apply(gradients, variables, **more)


def head(optimizer: Any) -> list[Any]:
    """The state that a stock optimizer has before it is built."""
    return list(optimizer.variables[: 1 if callable(optimizer._learning_rate) else 2])


def state(optimizer: Any) -> list[Any]:
    return list(optimizer.variables)


def rename(variable: Any, name: str) -> None:
    setattr(variable, "_path" if hasattr(variable, "_path") else "path", name)


class Host(Positional, Base):  # type: ignore[misc, valid-type]
    _host = "keras3"
    _runtime = runtime
    _option_names = COMMON_OPTIONS + KERAS3_OPTIONS

    def _start(self, given: dict[str, Any]) -> None:
        self._refuse_v1_graph()
        # A callable keeps Keras from making a rate variable, which it would give the model's precision.
        Base.__init__(self, learning_rate=float, name=given["name"])

    def _new_variable(self, name: str, initial: Any, shape: tuple[int, ...], dtype: str, owner: Any = None) -> Any:
        def initializer(shape: tuple[int, ...], dtype: str) -> Any:
            if isinstance(initial, int | float):
                return keras.ops.full(shape, int(initial) if "int" in dtype else initial, dtype)
            return runtime.engine(self._ledger.settings.options).read(initial, dtype) * 1

        layout = getattr(owner, "_layout", None)
        placement = {"layout": layout} if layout is not None and shape == ops.shape(owner) else {}
        if owner is None:
            return self.add_variable(shape, initializer, dtype, aggregation="only_first_replica", name=name)
        return self.add_variable(
            shape, initializer, dtype, name=f"{path_of(owner).replace('/', '_')}_{name}", **placement
        )

    def _mark_built(self) -> None:
        self.built = True
        super()._mark_built()

    @property
    def iterations(self) -> Any:
        """The number of updates so far."""
        return self._iterations

    @iterations.setter
    def iterations(self, variable: Any) -> None:
        if self._has_ledger():
            raise AttributeError("iterations cannot be replaced. Use iterations.assign.")
        self._iterations = variable  # Keras 3.3's constructor sets it by this name.

    @property
    def variables(self) -> list[Any]:
        """The state, in its saved order."""
        # The `.h5` saver reads this, so state that waits for a build must show here too.
        waiting = [keras.Variable(value, name=f"waiting_{i}") for i, value in enumerate(self._ledger.waiting)]
        return Variables(self.weights + waiting)

    @property
    def _trainable_variables(self) -> list[Any]:
        return [item.variable for item in self._ledger.items.values()] if self._has_ledger() else []

    @_trainable_variables.setter
    def _trainable_variables(self, _: Any) -> None:
        """Keras's constructor starts this as an empty list, as the ledger does."""

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        # Keras 3's `.h5` loader drops the key "jit_compile".
        return config if config.get("jit_compile", True) else {**config, "without_xla": True}

    def build(self, variables: Iterable[Any]) -> None:
        """Makes the state for these variables."""
        self._build(variables)

    @unconverted
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None, *, decay_var_list: Any = None) -> None:
        """Takes a step. The variables default to those that the optimizer was built with."""
        self._refuse_v1_graph()
        variables = list(self._trainable_variables if trainable_variables is None else trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
        pairs = []
        with _no_gradients():
            for gradient, variable in zip(grads, variables, strict=True):
                # float8 layers pass their new scales in place of gradients.
                if gradient is not None and getattr(variable, "overwrite_with_gradient", False):
                    variable.assign(gradient)
                    gradient = None
                pairs.append((gradient, variable))
            if pairs:
                self._apply(pairs, decayed=decay_var_list)

    @unconverted
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], name: str | None = None, decay_var_list: Any = None
    ) -> Any:
        """Takes a step. `decay_var_list`, if given, lists the only variables to decay in it."""
        pairs = list(grads_and_vars)
        self.apply([pair[0] for pair in pairs], [pair[1] for pair in pairs], decay_var_list=decay_var_list)
        return self.iterations

    @unconverted
    def minimize(
        self,
        loss: Any,
        var_list: Any,
        grad_loss: Any = None,
        name: str | None = None,
        decay_var_list: Any = None,
        tape: Any = None,
    ) -> Any:
        """Takes a step down `loss`: a function, or a tensor that `tape` recorded. Needs TensorFlow."""
        from tfa_optreg.hosts.tensorflow_runtime import gradients_of

        return self.apply_gradients(
            gradients_of(loss, var_list, grad_loss, tape, self.scale_loss), name, decay_var_list
        )
