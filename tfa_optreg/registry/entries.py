"""What a name can stand for: a rule, a class, a factory, or a host's own optimizer."""

import functools
import inspect
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.rules.base import Rule


def fold(name: str) -> str:
    """The form in which names are compared."""
    return re.sub(r"[_-]", "", name.strip().lower())


def stock_class(name: str, host: str) -> type | None:
    """The host's own class of that name."""
    return next(
        (cls for own, cls in hosts.load(host).stock().items() if fold(own) == fold(name)), None
    )


@dataclass(frozen=True, eq=False)
class Entry:
    """A registered name.

    Attributes:
        source: What was registered.
        defaults: Arguments that apply when the optimizer is made by this name.
        summary: One line, where the source's docstring has none.
    """

    name: str
    source: Any = None
    aliases: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    summary: str = ""

    def own_target(self, host: str) -> Callable[..., Any] | None:
        """What to call for an instance, or None if the host is not supported."""
        raise NotImplementedError

    def target(self, host: str) -> Callable[..., Any] | None:
        """The same, except that a host's own class keeps its name."""
        return stock_class(self.name, host) or self.own_target(host)

    def supports(self, host: str) -> bool:
        try:
            return self.target(host) is not None
        except ImportError:
            return False

    def description(self) -> str:
        source = self.source.func if isinstance(self.source, functools.partial) else self.source
        return self.summary or inspect.cleandoc(source.__doc__ or "")


class RuleEntry(Entry):
    def own_target(self, host: str) -> Any:
        return optimizer_class(self.source, host)


class ClassEntry(Entry):
    def own_target(self, host: str) -> Any:
        return self.source if hosts.name_of_class(self.source) == host else None


class FactoryEntry(Entry):
    """A function of `(learning_rate, hparams)`. Its host shows only when it is called."""

    def own_target(self, host: str) -> Any:
        return self.source


class PresetEntry(Entry):
    """`source` is a function from a host's name to what to call, or to None."""

    def own_target(self, host: str) -> Any:
        return self.source(host) if self.source else None


def is_factory(source: Any) -> bool:
    try:
        inspect.signature(source).bind("learning_rate", "hparams")
    except (TypeError, ValueError):
        return False
    return True


def entry_for(source: Any, name: str) -> Entry:
    """Raises unless `source` can be registered."""
    if isinstance(source, type) and issubclass(source, Rule):
        if "__dataclass_fields__" not in vars(source) and inspect.get_annotations(source):
            raise TypeError(
                f"Put @dataclass(frozen=True) on {source.__name__}, below @register_optimizer."
            )
        if source.update is Rule.update:
            raise TypeError(
                f"{source.__name__} must define update(self, weight, gradient, state, step)."
            )
        return RuleEntry(name, source)
    if isinstance(source, type) and hosts.of_class(source):
        return ClassEntry(name, source)
    if not callable(source):
        raise TypeError(
            f"Register a Rule class, an optimizer class or a factory. Received: {source!r}"
        )
    if not is_factory(source):
        raise TypeError(
            f"A factory must take (learning_rate, hparams), but {name} takes {inspect.signature(source)}."
        )
    return FactoryEntry(name, source)


def origin(source: Any) -> Hashable:
    """Equal for two objects if running the same definition again made the second."""
    if isinstance(source, functools.partial):
        return origin(source.func), repr(source.args), repr(source.keywords)
    if not hasattr(source, "__qualname__"):
        return origin(type(source)), repr(getattr(source, "__dict__", None))
    code = source.__code__ if source.__name__ == "<lambda>" else None
    return (
        source.__module__,
        source.__qualname__,
        code and (code.co_code, code.co_consts, code.co_names),
    )
