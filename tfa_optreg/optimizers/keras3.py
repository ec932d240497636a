"""The optimizers for Keras 3 (`keras.optimizers.Optimizer`), on any backend."""

from tfa_optreg.optimizers import _namespace

_namespace.fill(globals(), "keras3")
