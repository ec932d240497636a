"""The gradients for `minimize`, from a `tf.GradientTape`."""

from collections.abc import Callable

import tensorflow as tf

from tfa_optreg.hosts.keras_host import GradientPairs, Minimization
from tfa_optreg.hosts.runtimes.tensorflow_variables import unwrapped
from tfa_optreg.ops import Array


def gradients_of(
    minimization: Minimization, scale_loss: Callable[[Array], Array] = lambda loss: loss
) -> GradientPairs:
    loss, variables, grad_loss, tape = minimization
    if tape is None:
        if not callable(loss):
            raise ValueError(
                f"`tape` is required when the loss is a tensor. Received: loss={loss!r}"
            )
        tape = tf.GradientTape()
    with tape:
        if not callable(variables):
            tape.watch([unwrapped(variable) for variable in tf.nest.flatten(variables)])
        loss = scale_loss(loss() if callable(loss) else loss)
    # Only now, because computing the loss may be what makes the variables.
    variables = tf.nest.flatten(variables() if callable(variables) else variables)
    gradients = tape.gradient(loss, variables, grad_loss)
    return list(zip(gradients, variables, strict=True))
