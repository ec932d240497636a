"""The four optimizer APIs that rules run in. Every use of a private Keras or TensorFlow name is in this package.

Each host's module has `Base` (the API's own base class), `Host` (ours on top of it) and `stock()`.
The three Keras hosts also have `library` and the few functions that let a wrapper drive any optimizer.
"""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

NAMES = ("keras3", "keras2", "legacy", "v1")
KERAS_NAMES = NAMES[:3]

# Turns a name into an optimizer, given `host=`. The registry, which is a floor above, sets it.
create_by_name: Callable[..., Any]


def clean_name(host: Any) -> str:
    name = str(host).strip().lower().replace("_", "").replace(" ", "")
    if name not in NAMES:
        raise ValueError(f"host must be one of {', '.join(NAMES)}. Received: host={host!r}")
    return name


def is_keras3(library: Any) -> bool:
    return not library.__version__.startswith("2.")


def keras2_library() -> Any:
    """tf-keras, or on TensorFlow 2.15 its own Keras."""
    import tensorflow as tf

    if tf.__version__.startswith("2.15.") and not _wants_tf_keras():
        return importlib.import_module("keras")
    try:
        return importlib.import_module("tf_keras")
    except ModuleNotFoundError as error:
        if error.name != "tf_keras":
            raise
        minor = ".".join(tf.__version__.split(".")[:2])
        raise ImportError(
            f'The keras2 and legacy classes need tf-keras. Run: pip install "tf-keras=={minor}.*"'
        ) from None


def _wants_tf_keras() -> bool:
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")


def load(name: str) -> Any:
    """A host's module. Raises ImportError, with the remedy, if its library is missing."""
    # The library goes first, because importing it runs our hook, which loads this same module.
    if name == "keras3":
        library = importlib.import_module("keras")
        if not is_keras3(library):
            raise ImportError(f"The keras3 classes need Keras 3, but this is Keras {library.__version__}.")
    elif name == "v1":
        importlib.import_module("tensorflow")
    else:
        keras2_library()
    return importlib.import_module(f"{__name__}.{name}")


def default() -> str:
    """The host that `tf.keras` means in this process."""
    return "keras2" if _wants_tf_keras() or not is_keras3(importlib.import_module("keras")) else "keras3"


def in_v1_graph() -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and not tf.compat.v1.executing_eagerly_outside_functions()


def of_library(library: Any) -> tuple[str, ...]:
    """The hosts that an imported `keras` or `tf_keras` provides."""
    if is_keras3(library):
        return ("keras3",)
    return ("keras2", "legacy") if library is keras2_library() else ()


def imported() -> list[str]:
    """The hosts whose library is already imported."""
    libraries = [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]
    names = [host for library in libraries if hasattr(library, "__version__") for host in of_library(library)]
    return names + ["v1"] * ("tensorflow" in sys.modules)


def of_class(cls: type) -> str | None:
    """The host whose optimizer class this is, if any."""
    return next((name for name in imported() if issubclass(cls, load(name).Base)), None)


def classes_in(namespace: Any, base: type) -> dict[str, type]:
    members = vars(namespace).items()
    return {name: cls for name, cls in members if isinstance(cls, type) and issubclass(cls, base) and cls is not base}


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer, or the one given."""
    return getattr(optimizer, "inner_optimizer", optimizer)
