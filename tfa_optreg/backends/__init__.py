"""One backend each for TensorFlow, JAX and PyTorch. Importing one imports its framework.

`base.py` has the methods of a backend. This file finds backends and libraries.
"""

import importlib
import os
import re
import sys
from collections.abc import Sequence
from types import ModuleType

from tfa_optreg.backends.base import Backend
from tfa_optreg.ops import Array, libraries
from tfa_optreg.protocols import Variable

_NAMES = {libraries.TENSORFLOW: "tensorflow", libraries.JAX: "jax", libraries.TORCH: "torch"}


def named(name: str) -> Backend:
    """By the name that `keras.backend.backend()` gives. JAX's serves for any other framework."""
    folder = name if name in _NAMES.values() else "jax"
    backend: Backend = importlib.import_module(f"{__name__}.{folder}.backend").BACKEND
    return backend


def of_variables(variables: Sequence[Variable]) -> Backend:
    names = {_library_name(variable) for variable in variables}
    if len(names) != 1 or not names <= _NAMES.keys():
        raise ValueError(
            "The variables must all belong to one of TensorFlow, JAX and PyTorch. "
            f"Received variables of: {', '.join(sorted(names))}"
        )
    return named(_NAMES[names.pop()])


def _library_name(variable: Array) -> str:
    is_of_keras3 = hasattr(variable, "path")
    return libraries.library_of(variable.value if is_of_keras3 else variable).__name__


def in_v1_graph() -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and not tf.compat.v1.executing_eagerly_outside_functions()


def version_of(library: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", library.__version__)))


def keras2_library() -> ModuleType:
    """tf-keras, or on TensorFlow 2.15 its own Keras."""
    import tensorflow as tf

    if tf.__version__.startswith("2.15.") and not wants_tf_keras():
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


def wants_tf_keras() -> bool:
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")
