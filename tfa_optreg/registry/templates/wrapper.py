"""The classes that wrap one inner optimizer."""

from inspect import Parameter
from typing import Any

from tfa_optreg import fields
from tfa_optreg.addons.methods import AveragingMethods, MovingAverageMethods
from tfa_optreg.checks import Rate, clean
from tfa_optreg.hosts.internals import Ours
from tfa_optreg.protocols import Config
from tfa_optreg.registry.signatures import positional
from tfa_optreg.registry.templates.base import Template, members_of
from tfa_optreg.registry.templates.inner import inner_from
from tfa_optreg.rules.averages import AveragedOptimizerWrapper, MovingAverage
from tfa_optreg.rules.base import defines
from tfa_optreg.settings.settings import Settings
from tfa_optreg.step.options import Options
from tfa_optreg.steppers import overriding
from tfa_optreg.steppers.node import Inner
from tfa_optreg.steppers.wrapper import WrapperStepper

# A wrapper's constructor takes these too, as Addons' did, and sets them on the inner optimizer.
_INNER_ARGUMENTS = ("learning_rate", "clipnorm", "clipvalue", "global_clipnorm")


class WrapperTemplate(Template):
    def first_parameters(self) -> list[Parameter]:
        return [positional("optimizer", getattr(self.rule, "default_inner", Parameter.empty))]

    def options(self) -> tuple[str, ...]:
        # The legacy API's functions that change the gradients.
        hooks = [name for name in self.host.options if name not in fields.annotations(Options)]
        return (*_INNER_ARGUMENTS, "overrides", *hooks)

    def option_descriptions(self) -> dict[str, str]:
        passed_on = dict.fromkeys(_INNER_ARGUMENTS, "If given, it is set on the inner optimizer.")
        overrides = "Other arguments for some variables: this class's, or the inner optimizer's."
        return passed_on | {"overrides": overrides}

    def members(self) -> dict[str, Any]:
        if self.rule is AveragedOptimizerWrapper:
            return members_of(AveragingMethods)
        return members_of(MovingAverageMethods) if self.rule is MovingAverage else {}

    def stepper(self, optimizer: Ours, given: Config) -> WrapperStepper:
        own = {name: value for name, value in given.items() if name not in self.options()}
        settings = Settings.of(self.rule, own)
        inner = inner_from(given["optimizer"], optimizer, gets_overrides=bool(given["overrides"]))
        for name in _INNER_ARGUMENTS:
            if given[name] is not None:
                setattr(inner.optimizer, name, clean(name, given[name], Rate))
        stepper = self._new_stepper(optimizer, settings, given, inner)
        stepper.surroundings.note_config(given)
        overriding.add(stepper, given["overrides"])
        return stepper

    def _new_stepper(
        self, optimizer: Ours, settings: Settings, given: Config, inner: Inner
    ) -> WrapperStepper:
        average_op = getattr(type(optimizer), "average_op", AveragingMethods.average_op)
        has_own_average_op = average_op is not AveragingMethods.average_op
        uses_average_op = has_own_average_op or not defines(settings.rule, "update")
        return WrapperStepper(settings, self.host, given["name"], inner, uses_average_op)
