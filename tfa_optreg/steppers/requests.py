"""The checks that every kind of stepper makes before a step."""

from tfa_optreg.interfaces.host import StepRequest
from tfa_optreg.paths import path_of
from tfa_optreg.steppers.base import Stepper


def checked(stepper: Stepper, request: StepRequest) -> StepRequest:
    """The request without the variables that have no gradient. Raises if that leaves none."""
    runtime = stepper.runtime
    gradients, variables, missing = [], [], []
    for gradient, variable in zip(request.gradients, request.variables, strict=True):
        if gradient is None:
            missing.append(path_of(variable))
        else:
            gradients.append(gradient)
            variables.append(variable)
    if not variables:
        raise ValueError(f"No gradients provided for any variable: {missing}.")
    if len(set(map(runtime.key, variables))) < len(variables):
        raise ValueError("A variable is listed twice. Sum its gradients and list it once.")
    if missing:
        message = f"Gradients do not exist for {missing}. Does the loss depend on them?"
        stepper.warn_once(str(missing), message)
    if not runtime.has_lazy_steps and any(map(runtime.is_sparse, gradients)):
        _warn_if_meant_to_be_lazy(stepper)
    gradients = [runtime.for_backend(gradient) for gradient in gradients]
    return request._replace(gradients=gradients, variables=variables)


def _warn_if_meant_to_be_lazy(root: Stepper) -> None:
    records = [record for stepper in root.steppers() for record in stepper.state.records()]
    if any(record.treatment.options.lazy_update for record in records):
        root.warn_once(
            "lazy",
            "lazy_update needs the TensorFlow backend. Here a sparse gradient updates every row.",
        )


def warn_of_useless_selectors(stepper: Stepper) -> None:
    """For the first step, when the variables are known."""
    for message in stepper.useless_selectors():
        stepper.warn_once(message, message)
