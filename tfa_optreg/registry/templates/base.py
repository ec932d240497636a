"""`Template`: what making a class needs to know, beyond the rule and the host."""

import abc
from inspect import Parameter
from typing import Any

from tfa_optreg.hosts.internals import Ours
from tfa_optreg.interfaces.host import Host
from tfa_optreg.protocols import Config
from tfa_optreg.rules.base import Rule
from tfa_optreg.steppers.base import Stepper


class Template(abc.ABC):
    def __init__(self, rule: type[Rule], host: Host) -> None:
        self.rule = rule
        self.host = host

    def first_parameters(self) -> list[Parameter]:
        """Those of the constructor that come before the rule's fields."""
        return []

    @abc.abstractmethod
    def options(self) -> tuple[str, ...]:
        """The constructor's keyword arguments that are no fields of the rule."""

    def option_descriptions(self) -> dict[str, str]:
        """For its docstring, where they mean something else than usual."""
        return {}

    def members(self) -> dict[str, Any]:
        """The class's further methods."""
        return {}

    @abc.abstractmethod
    def stepper(self, optimizer: Ours, given: Config) -> Stepper:
        """Checks the constructor's arguments, and makes the stepper for a new optimizer."""


def members_of(holder: type) -> dict[str, Any]:
    """The methods and properties that a class defines, to be put into another."""
    return {name: member for name, member in vars(holder).items() if not name.startswith("__")}
