"""The optimizers for Keras 2's `optimizers.legacy`, which Estimators, v1 graphs and Addons' checkpoints need."""

from tfa_optreg.optimizers import _namespace

_namespace.fill(globals(), "legacy")
