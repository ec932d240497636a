"""The optimizers for Keras 2's legacy API: for Estimators, v1 graphs and Addons' checkpoints."""

from tfa_optreg.optimizers import _namespace

_namespace.fill(globals(), "legacy")
