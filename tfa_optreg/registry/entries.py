"""`Entry`: what a name stands for. The entry for a rule is in `rule_entry.py`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from tfa_optreg import hosts
from tfa_optreg.protocols import Value
from tfa_optreg.spelling import fold

# What to call for an optimizer: a class or a function.
Constructor: TypeAlias = Callable[..., Any]


def stock_class(name: str, host: str) -> type | None:
    """The host's own class of that name."""
    classes = hosts.load(host).stock_classes()
    return next((cls for own, cls in classes.items() if fold(own) == fold(name)), None)


@dataclass(frozen=True, eq=False)
class Entry:
    """A registered name.

    Attributes:
        registered: The rule, class or function.
        defaults: Arguments that apply when the optimizer is made by this name.
        summary: One line, where the registered thing's docstring has none.
        is_built_in: Whether it comes with the package.
    """

    is_rule: ClassVar[bool] = False

    name: str
    registered: Any
    aliases: tuple[str, ...] = ()
    defaults: Mapping[str, Value] = field(default_factory=dict)
    summary: str = ""
    is_built_in: bool = False

    def own_constructor(self, host: str) -> Constructor | None:
        """The registered thing on a host, or None if it does not work there."""
        raise NotImplementedError

    def constructor(self, host: str) -> Constructor | None:
        """What the name means on a host, whose own class keeps its name."""
        return stock_class(self.name, host) or self.own_constructor(host)

    def supports(self, host: str) -> bool:
        try:
            return self.constructor(host) is not None
        except ImportError:
            return False

    def description(self) -> str:
        is_partial = isinstance(self.registered, functools.partial)
        documented = self.registered.func if is_partial else self.registered
        return self.summary or inspect.cleandoc(documented.__doc__ or "")


class ClassEntry(Entry):
    """An optimizer class of one host."""

    def own_constructor(self, host: str) -> Constructor | None:
        return self.registered if hosts.name_of_class(self.registered) == host else None


class FactoryEntry(Entry):
    """A function of `(learning_rate, hparams)`. Its host shows only when it is called."""

    def own_constructor(self, host: str) -> Constructor:
        return self.registered


class PresetEntry(Entry):
    """A function from a host's name to a constructor, or to None."""

    def own_constructor(self, host: str) -> Constructor | None:
        return self.registered(host)
