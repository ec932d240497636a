"""What the package uses and changes of Estimator, which exists up to TensorFlow 2.15."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from tfa_optreg import backends, private
from tfa_optreg.hosts.base import ApiOptimizer

MODULE = "tensorflow_estimator.python.estimator.canned.optimizers"


def name_tables() -> dict[str, dict[str, Any]]:
    """Where canned Estimators look names up, by the host. Empty until their module is imported."""
    module: Any = sys.modules.get(MODULE)
    if not hasattr(module, "get_optimizer_instance_v2"):
        return {}
    return {"v1": module._OPTIMIZER_CLS_NAMES, "legacy": module._OPTIMIZER_CLS_NAMES_V2}


def convert_optimizers(module: ModuleType, as_legacy: Callable[[Any], Any]) -> None:
    """Canned Estimators need a legacy optimizer, and would refuse one made in eager code."""

    def resolve(original: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer, *rest = args or (kwargs.pop("opt"),)
        return original(as_legacy(optimizer), *rest, **kwargs)

    wrapt.wrap_function_wrapper(module, "get_optimizer_instance_v2", resolve)


def stock_legacy_twin(optimizer: ApiOptimizer) -> ApiOptimizer:
    """The legacy equal of one of Keras 2's own optimizers."""
    import tensorflow as tf

    convert = private.find(backends.keras2_library(), "optimizers.convert_to_legacy_optimizer")
    eager_mode = private.find(tf, "python.eager.context.eager_mode")
    with eager_mode():  # Its rate can be read only there.
        return convert(optimizer)
