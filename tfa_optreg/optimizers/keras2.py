"""The optimizers for Keras 2: that of tf-keras, or on TensorFlow 2.15 its own `tf.keras`."""

from tfa_optreg.optimizers import _namespace

_namespace.fill(globals(), "keras2")
