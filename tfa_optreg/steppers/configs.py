"""A stepper's own arguments as a config."""

from tfa_optreg.protocols import Config
from tfa_optreg.settings import saved_selectors
from tfa_optreg.steppers import editing
from tfa_optreg.steppers.base import Stepper


def of_arguments(stepper: Stepper) -> Config:
    """Their present values, with the list of paths that their selections refer to."""
    settings = stepper.settings
    lists_paths_anew = stepper.selectors() and not stepper.surroundings.saved_paths().paths
    known = stepper.known_variables() if lists_paths_anew else []
    values = {name: stepper.arguments.present(name) for name in settings.values()}
    if settings.undecayed:
        values[saved_selectors.UNDECAYED] = settings.undecayed
    if settings.overrides_rate() and settings.reference_rate != editing.present_number(stepper):
        values[saved_selectors.REFERENCE_RATE] = settings.reference_rate
    paths = stepper.paths(known) if known else []
    config = {name: saved_selectors.to_config(value, paths) for name, value in values.items()}
    return config | stepper.surroundings.paths_for_config(known).as_config()


def for_parameters(stepper: Stepper, parameters: frozenset[str]) -> Config:
    """The stepper's whole config, less the options that a class with these parameters lacks."""
    not_taken = stepper.settings.values().keys() - parameters
    return {name: value for name, value in stepper.config().items() if name not in not_taken}
