"""The optimizers for Keras 2 (`tf_keras.optimizers.Optimizer`, or tf.keras's on TensorFlow 2.15)."""

from tfa_optreg.optimizers import _namespace

_namespace.fill(globals(), "keras2")
