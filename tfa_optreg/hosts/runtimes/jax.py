"""The runtime on JAX, and on any other backend of Keras 3 whose arrays cannot change."""

from collections.abc import Callable, Sequence
from importlib import import_module

import keras
import numpy as np

from tfa_optreg.arrays.libraries import is_traced_by_jax
from tfa_optreg.hosts import callers, private
from tfa_optreg.interfaces.runtime import Runtime, Sampler
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient
from tfa_optreg.step.backends.jax import JaxBackend


class JaxRuntime(Runtime):
    alarms_when_compiled = False
    needs_listed_state = True

    def backend(self, has_skip_limit: bool = False) -> JaxBackend:
        # Keras's own loops are watched from outside. A user's loop can be stopped only from inside.
        raises_when_traced = has_skip_limit and not _is_in_keras_loop()
        return JaxBackend(keras.ops.convert_to_tensor, raises_when_traced)

    def is_eager(self) -> bool:
        is_stateless = private.find(keras, private.IN_STATELESS_SCOPE)()
        return not is_stateless and not is_traced_by_jax(keras.ops.zeros(()) + 1)

    def numpy(self, value: Array) -> np.ndarray:
        array = value.value if isinstance(value, keras.Variable) else value
        is_all_here = getattr(array, "is_fully_addressable", True)
        if is_all_here or getattr(array, "is_fully_replicated", True):
            return super().numpy(value)
        # Other processes hold parts of it. They run the same program, and so make this call too.
        multihost = import_module("jax.experimental.multihost_utils")
        return np.array(multihost.process_allgather(array, tiled=True))

    def sampler(
        self, variables: Sequence[keras.Variable], sample: Callable[[Array], Array]
    ) -> Sampler | None:
        jax = import_module("jax")
        if jax.device_count() > 1:  # One program might gather all sharded weights at once.
            return None
        rows = jax.jit(lambda values: jax.numpy.stack([sample(value) for value in values]))
        return lambda: np.array(rows([variable.value for variable in variables]))

    def is_sparse(self, gradient: Gradient) -> bool:
        return hasattr(gradient, "todense")

    def for_backend(self, gradient: Gradient) -> Gradient:
        return gradient.todense() if self.is_sparse(gradient) else gradient


def _is_in_keras_loop() -> bool:
    return _is_running("train_step") and (_is_running("fit") or _is_running("train_on_batch"))


def _is_running(method: str) -> bool:
    return callers.running(method, keras.Model) is not None
