"""Lets canned Estimators find our names."""

from typing import Any

import wrapt

MODULE = "tensorflow_estimator.python.estimator.canned.optimizers"


def tables(module: Any) -> dict[str, dict[str, Any]]:
    """Where canned Estimators look names up, by host."""
    return {"v1": module._OPTIMIZER_CLS_NAMES, "legacy": module._OPTIMIZER_CLS_NAMES_V2}


def explain_refusals(module: Any) -> None:
    """Estimator's own message would send users of our keras2 classes to a Keras class that does not exist."""

    def resolve(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        optimizer = args[0] if args else kwargs["opt"]
        if getattr(optimizer, "_host", None) == "keras2" and not isinstance(optimizer, type):
            raise ValueError(f"Estimators need tfa_optreg.optimizers.legacy.{type(optimizer).__name__}.")
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(module, "get_optimizer_instance_v2", resolve)
