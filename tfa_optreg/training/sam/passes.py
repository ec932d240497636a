"""What `fit` and users' own loops need in order to take the second pass."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

from tfa_optreg import hosts
from tfa_optreg.hosts.internals import Ours, host_of, loader_of, stepper_of
from tfa_optreg.interfaces.host import StepRequest
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Model, Variable, metric_variables
from tfa_optreg.steppers.sharpness import SharpnessStepper, sharpness_in
from tfa_optreg.steppers.snapshots import Snapshot
from tfa_optreg.training import forward


@contextlib.contextmanager
def second_pass(
    ours: Ours, request: StepRequest, model: Model | None, at_start: Snapshot | None = None
) -> Iterator[Array]:
    """`SharpnessStepper.perturbed`, for a SAM or for a wrapper around one.

    `at_start` is what the first pass found in the model. The second pass finds the same.
    """
    if len(request.gradients) != len(request.variables):
        raise ValueError(
            f"Received {len(request.gradients)} gradients for {len(request.variables)} variables."
        )
    loader_of(ours).build(request.variables)
    stepper = cast(SharpnessStepper, sharpness_in(stepper_of(ours)))
    host = hosts.keras(host_of(ours).name)
    kept = []
    if model is not None:
        kept = forward.written(host, model) + forward.seeds(host, model) + metric_variables(model)
    with stepper.perturbed(request, kept, at_start) as norm, forward.unwatched():
        yield norm


def start_of_first_pass(model: Model) -> Snapshot | None:
    """For a user's own loop. Raises if the second pass needs it, and it is not known."""
    host = hosts.of_model(model)
    at_start = forward.recall(host, model)
    if at_start is None and forward.carried_states(host, model):
        raise RuntimeError(
            "SAM's second pass must start from the states that a stateful RNN had before the "
            "first, and those are not known. Compile the model with this optimizer, and take the "
            "first pass by model(x, training=True), in the same tf.function as the second if any."
        )
    return at_start


def perturbed_values(
    ours: Ours,
    state: Sequence[tuple[Variable, Array]],
    weights: Sequence[tuple[Variable, Array]],
    gradients: Sequence[Gradient],
) -> list[Array]:
    """The weights' values for the second pass, where no variable holds its own."""
    library = hosts.keras(host_of(ours).name).library
    variables = [variable for variable, _ in weights]
    request = StepRequest(list(gradients), variables)
    with library.StatelessScope([*state, *weights]) as scope, second_pass(ours, request, None):
        return [scope.get_current_value(variable) for variable in variables]
