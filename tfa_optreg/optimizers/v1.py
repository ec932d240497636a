"""The optimizers for `tf.compat.v1.train`."""

from tfa_optreg.optimizers import _namespace

_namespace.fill(globals(), "v1")
