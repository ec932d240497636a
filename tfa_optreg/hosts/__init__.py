"""The four optimizer APIs that our classes are made for. This file finds the host for each."""

import importlib
import sys
from types import ModuleType

from tfa_optreg.backends import keras2_library, version_of, wants_tf_keras
from tfa_optreg.hosts.base import Host, KerasHost

NAMES = ("keras3", "keras2", "legacy", "v1")

# Before it, a variable of Keras 3 takes no `aggregation`.
OLDEST_KERAS3 = (3, 2)


def clean_name(host: object) -> str:
    name = str(host).strip().lower().replace("_", "").replace(" ", "")
    if name not in NAMES:
        raise ValueError(f"host must be one of {', '.join(NAMES)}. Received: host={host!r}")
    return name


def load(name: str) -> Host:
    """Raises ImportError, with the remedy, if the host's library is missing."""
    # The library goes first, because importing it runs our hook, which loads the host's module.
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
    if wants_tf_keras() or not is_keras3(importlib.import_module("keras")):
        return "keras2"
    return "keras3"


# The libraries


def is_keras3(library: ModuleType) -> bool:
    return not library.__version__.startswith("2.")


def refuse_old_keras(host: Host) -> None:
    """For when an optimizer is made, since an import must not break a program that makes none."""
    if host.name != "keras3":
        return
    library = keras(host.name).library
    if version_of(library) < OLDEST_KERAS3:
        oldest = ".".join(map(str, OLDEST_KERAS3))
        raise RuntimeError(
            f"tfa_optreg's optimizers need Keras {oldest} or later, but this is Keras "
            f'{library.__version__}. Run: pip install "keras>={oldest}"'
        )


def of_library(library: ModuleType) -> KerasHost:
    """The first host of a Keras, which has two if it is Keras 2."""
    return keras("keras3" if is_keras3(library) else "keras2")


# Finding a host without importing a library


def imported_keras_names() -> list[str]:
    """The Keras hosts whose library something has imported."""
    names = []
    for module_name in ("keras", "tf_keras"):
        library = sys.modules.get(module_name)
        if library is None or not hasattr(library, "__version__"):  # Or it is being imported.
            continue
        if is_keras3(library):
            names.append("keras3")
        elif library is keras2_library():
            names += ["keras2", "legacy"]
    return names


def imported_keras() -> list[KerasHost]:
    return [keras(name) for name in imported_keras_names()]


def imported() -> list[Host]:
    found: list[Host] = list(imported_keras())
    if "tensorflow" in sys.modules:
        found.append(load("v1"))
    return found


def of_class(cls: type) -> Host | None:
    """The host whose optimizer class this is, if any."""
    return next((host for host in imported() if issubclass(cls, host.base)), None)


def name_of_class(cls: type) -> str | None:
    host = of_class(cls)
    return None if host is None else host.name


def of_model_if_any(model: object) -> KerasHost | None:
    return next((host for host in imported_keras() if isinstance(model, host.library.Model)), None)


def of_model(model: object) -> KerasHost:
    host = of_model_if_any(model)
    if host is None:
        raise TypeError(f"model must be a Keras model. Received: {model!r}")
    return host
