"""The runtime on JAX, and on any other backend of Keras 3 whose arrays cannot change."""

from importlib import import_module
from typing import Any

import keras
import numpy as np

from tfa_optreg.core.runtime import Runtime
from tfa_optreg.hosts import callers
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.options import Options


def _is_in_keras_loop() -> bool:
    def is_running(method: str) -> bool:
        return callers.running(method, keras.Model) is not None

    return is_running("train_step") and (is_running("fit") or is_running("train_on_batch"))


class JaxRuntime(Runtime):
    alarms_when_compiled = False
    is_stateless = True

    def engine(
        self, options: Options | None = None, compiles: bool = False, kernels: Any = None
    ) -> Engine:
        # Keras's own loops look at the count of skips from outside. A user's loop can be stopped only from inside.
        has_limit = options is not None and bool(options.max_consecutive_skips)
        raises = has_limit and not _is_in_keras_loop()
        return Engine(keras.ops.convert_to_tensor, raises_when_traced=raises)

    def numpy(self, value: Any) -> np.ndarray:
        array = value.value if isinstance(value, keras.Variable) else value
        if getattr(array, "is_fully_addressable", True) or getattr(
            array, "is_fully_replicated", True
        ):
            return super().numpy(value)
        # Other processes hold parts of it. They run the same program, and so make this call too.
        return np.array(
            import_module("jax.experimental.multihost_utils").process_allgather(array, tiled=True)
        )

    def is_sparse(self, gradient: Any) -> bool:
        return hasattr(gradient, "todense")

    def standard(self, gradient: Any) -> Any:
        return gradient.todense() if self.is_sparse(gradient) else gradient
