"""The classes that apply a rule to gradients."""

import dataclasses
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.addons.decoupled_decay import DecoupledWeightDecayExtension
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.internals import Ours, host_of, is_users_subclass
from tfa_optreg.hosts.serialization import CustomObjects
from tfa_optreg.protocols import Config
from tfa_optreg.registry import by_name
from tfa_optreg.registry.templates.base import Template
from tfa_optreg.settings import doubts, saved_selectors
from tfa_optreg.settings.settings import Settings
from tfa_optreg.steppers.rule import RuleStepper


class PlainTemplate(Template):
    def options(self) -> tuple[str, ...]:
        return self.host.options

    def members(self) -> dict[str, Any]:
        return {"from_config": classmethod(_from_config)}

    def stepper(self, optimizer: Ours, given: Config) -> RuleStepper:
        arguments = {name: saved_selectors.from_config(value) for name, value in given.items()}
        settings = dataclasses.replace(
            Settings.of(self.rule, arguments),
            undecayed=tuple(arguments.get(saved_selectors.UNDECAYED, ())),
            decay_follows_rate=not isinstance(optimizer, DecoupledWeightDecayExtension),
        )
        for name in settings.values():
            doubts.warn_about(settings, name, self.host.saves_configs)
        stepper = RuleStepper(settings, self.host, given["name"])
        stepper.surroundings.note_config(given)
        return stepper


def _from_config(cls: type[Ours], config: Config, custom_objects: CustomObjects = None) -> Ours:
    """A new optimizer, without state.

    Args:
        config: What `get_config` gave.
        custom_objects: Your own schedule classes that it names, by those names.
    """
    host = host_of(cls)
    if config == {} and host.is_new_style and not is_users_subclass(cls):
        # This is how Keras 2 and early Keras 3 make an optimizer from a name like
        # "tfa_optreg>AdamW", which a user may have taken over.
        name = hosts.keras(host.name).library.utils.get_registered_name(cls)
        return by_name.make(name, host.name)
    return cls(**serialization.decode_all(host, config, custom_objects))
