"""The four optimizer APIs that rules run in. Every use of a private Keras or TensorFlow name is in this package."""

import importlib
import os
import sys
from typing import Any

from tfa_optreg.hosts.host import Host, KerasHost

NAMES = ("keras3", "keras2", "legacy", "v1")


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


def load(name: str) -> Host:
    """Raises ImportError, with the remedy, if the host's library is missing."""
    # The library goes first, because importing it runs our hook, which loads this same module.
    if name == "keras3":
        library = importlib.import_module("keras")
        if not is_keras3(library):
            raise ImportError(
                f"The keras3 classes need Keras 3, but this is Keras {library.__version__}."
            )
    elif name == "v1":
        importlib.import_module("tensorflow")
    else:
        keras2_library()
    host: Host = importlib.import_module(f"{__name__}.{name}").HOST
    return host


def keras(name: str) -> KerasHost:
    """The host of that name, or for v1, which has no Keras, the one that `tf.keras` means."""
    host = load(name)
    return host if isinstance(host, KerasHost) else keras(default())


def default() -> str:
    """The host that `tf.keras` means in this process."""
    return (
        "keras2"
        if _wants_tf_keras() or not is_keras3(importlib.import_module("keras"))
        else "keras3"
    )


def in_v1_graph() -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and not tf.compat.v1.executing_eagerly_outside_functions()


def imported_keras_names() -> list[str]:
    names: list[str] = []
    for library in map(sys.modules.get, ("keras", "tf_keras")):
        if hasattr(library, "__version__"):
            names += (
                ["keras3"]
                if is_keras3(library)
                else ["keras2", "legacy"] * (library is keras2_library())
            )
    return names


def imported_keras() -> list[KerasHost]:
    """The Keras hosts whose library is already imported."""
    return list(map(keras, imported_keras_names()))


def imported() -> list[Host]:
    return [*imported_keras(), *([load("v1")] if "tensorflow" in sys.modules else [])]


def of_class(cls: type) -> Host | None:
    """The host whose optimizer class this is, if any."""
    return next((host for host in imported() if issubclass(cls, host.base)), None)


def name_of_class(cls: type) -> str | None:
    return getattr(of_class(cls), "name", None)


def of_library(library: Any) -> KerasHost:
    """The first host of a Keras, which has two if it is Keras 2."""
    return keras("keras3" if is_keras3(library) else "keras2")


def find_of_model(model: Any) -> KerasHost | None:
    return next((host for host in imported_keras() if isinstance(model, host.library.Model)), None)


def of_model(model: Any) -> KerasHost:
    if (host := find_of_model(model)) is None:
        raise TypeError(f"model must be a Keras model. Received: {model!r}")
    return host
