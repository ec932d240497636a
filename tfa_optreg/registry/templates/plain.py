"""The classes that apply a rule to gradients."""

import dataclasses

from tfa_optreg.addons.decoupled_decay import DecoupledWeightDecayExtension
from tfa_optreg.checks import NonNegative, clean
from tfa_optreg.hosts.internals import Ours
from tfa_optreg.protocols import Config
from tfa_optreg.registry.templates.base import Template
from tfa_optreg.settings import doubts, saved_selectors
from tfa_optreg.settings.saved_selectors import REFERENCE_RATE, WAS_SAVED
from tfa_optreg.settings.settings import RATE, Settings
from tfa_optreg.steppers import schedules
from tfa_optreg.steppers.rule import RuleStepper


class PlainTemplate(Template):
    def options(self) -> tuple[str, ...]:
        return self.host.options

    def stepper(self, optimizer: Ours, given: Config) -> RuleStepper:
        arguments = {name: saved_selectors.from_config(value) for name, value in given.items()}
        settings = Settings.of(self.rule, arguments)
        # Not `isinstance`, which also counts AdamW and SGDW, whose rules do their own decay.
        is_extended = DecoupledWeightDecayExtension in type(optimizer).__mro__
        settings = dataclasses.replace(
            settings,
            reference_rate=self._reference_rate(settings, arguments),
            undecayed=tuple(arguments.get(saved_selectors.UNDECAYED, ())),
            decay_follows_rate=not is_extended,
        )
        for name in settings.values():
            doubts.warn_about(settings, name, self.host.saves_configs, given[WAS_SAVED])
        stepper = RuleStepper(settings, self.host, given["name"])
        stepper.surroundings.note_config(given)
        return stepper

    def _reference_rate(self, settings: Settings, arguments: Config) -> float:
        if REFERENCE_RATE in arguments:
            return float(clean(REFERENCE_RATE, arguments[REFERENCE_RATE], NonNegative))
        return schedules.reference_rate(self.host.runtime, settings, settings.values().get(RATE))
