"""Turns an optimizer that our resolver gave in eager code into one that an Estimator can use."""

from tfa_optreg import hosts
from tfa_optreg.hosts import estimators
from tfa_optreg.hosts.internals import arguments_for, is_ours, stepper_of
from tfa_optreg.hosts.keras_host import ApiOptimizer
from tfa_optreg.protocols import is_variable
from tfa_optreg.registry import create
from tfa_optreg.registry.classes import optimizer_class


def as_legacy(optimizer: ApiOptimizer) -> ApiOptimizer:
    """Anything but a keras2 optimizer from our resolver is left for Estimator to judge."""
    if hosts.name_of_class(type(optimizer)) != "keras2":
        return optimizer
    if create.was_resolved(optimizer):
        return _legacy_twin(optimizer)
    if is_ours(optimizer):  # Estimator's own message would name a Keras class that does not exist.
        raise ValueError(
            f"Estimators need tfa_optreg.optimizers.legacy.{type(optimizer).__name__}."
        )
    return optimizer


def _legacy_twin(optimizer: ApiOptimizer) -> ApiOptimizer:
    if not is_ours(optimizer):
        return estimators.stock_legacy_twin(optimizer)
    stepper = stepper_of(optimizer)
    if stepper.settings.options.use_ema or stepper.settings.options.accumulates:
        raise ValueError("Estimators cannot use use_ema or gradient_accumulation_steps.")
    cls = optimizer_class(type(stepper.settings.rule), "legacy")
    arguments = arguments_for(cls, stepper)
    for name, value in arguments.items():
        if name == "optimizer":
            arguments[name] = _legacy_twin(value)
        elif is_variable(value):
            arguments[name] = stepper.runtime.peek(value)
    return cls(**arguments)
