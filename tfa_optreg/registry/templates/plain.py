"""The classes that apply a rule to gradients."""

import dataclasses

from tfa_optreg.addons.decoupled_decay import DecoupledWeightDecayExtension
from tfa_optreg.checks import NonNegative, clean
from tfa_optreg.hosts.internals import Ours
from tfa_optreg.protocols import Config
from tfa_optreg.registry.templates.base import Template
from tfa_optreg.settings import doubts, saved_selectors
from tfa_optreg.settings.saved_selectors import REFERENCE_RATE
from tfa_optreg.settings.settings import Settings
from tfa_optreg.steppers.rule import RuleStepper


class PlainTemplate(Template):
    def options(self) -> tuple[str, ...]:
        return self.host.options

    def stepper(self, optimizer: Ours, given: Config) -> RuleStepper:
        arguments = {name: saved_selectors.from_config(value) for name, value in given.items()}
        settings = Settings.of(self.rule, arguments)
        reference_rate = arguments.get(REFERENCE_RATE, settings.reference_rate)
        settings = dataclasses.replace(
            settings,
            reference_rate=clean(REFERENCE_RATE, reference_rate, NonNegative),
            undecayed=tuple(arguments.get(saved_selectors.UNDECAYED, ())),
            decay_follows_rate=not isinstance(optimizer, DecoupledWeightDecayExtension),
        )
        for name in settings.values():
            doubts.warn_about(settings, name, self.host.saves_configs)
        stepper = RuleStepper(settings, self.host, given["name"])
        stepper.surroundings.note_config(given)
        return stepper
