"""Giving names to users' own optimizers."""

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, overload

from tfa_optreg import hosts
from tfa_optreg.registry import calling, names
from tfa_optreg.registry.entries import ClassEntry, Entry, FactoryEntry, stock_class
from tfa_optreg.registry.rule_entry import RuleEntry
from tfa_optreg.rules.base import Rule
from tfa_optreg.spelling import fold

Registered = TypeVar("Registered")


@overload
def register_optimizer(
    name: str | None = None, *, override: bool = False
) -> Callable[[Registered], Registered]: ...
@overload
def register_optimizer(name: Registered, *, override: bool = False) -> Registered: ...
def register_optimizer(name: Any = None, *, override: bool = False) -> Any:
    """Gives a name to a `Rule`, an optimizer class, or a factory `(learning_rate, hparams)`.

    Use it as `@register_optimizer`, `@register_optimizer()` or `@register_optimizer("name")`.
    It returns what it decorates.

    Args:
        name: Defaults to that of the class or function.
        override: Whether it may take a name that something else has.
    """
    if name is not None and not isinstance(name, str):
        return register_optimizer(override=override)(name)

    def register(thing: Registered) -> Registered:
        chosen = (getattr(thing, "__name__", "") if name is None else name).strip()
        entry = _entry_for(thing, chosen)
        _check_name(chosen)
        if _add(entry, override):
            _warn_if_shadowed(chosen)
        return thing

    return register


def _entry_for(thing: Any, name: str) -> Entry:
    """Raises unless `thing` can be registered."""
    if isinstance(thing, type) and issubclass(thing, Rule):
        _check_rule(thing)
        return RuleEntry(name, thing)
    if isinstance(thing, type) and hosts.of_class(thing):
        return ClassEntry(name, thing)
    if not callable(thing):
        raise TypeError(
            f"Register a Rule class, an optimizer class or a factory. Received: {thing!r}"
        )
    if not calling.is_factory(thing):
        raise TypeError(
            "A factory must take (learning_rate, hparams), "
            f"but {name} takes {inspect.signature(thing)}."
        )
    return FactoryEntry(name, thing)


def _check_rule(rule: type[Rule]) -> None:
    if inspect.get_annotations(rule) and "__dataclass_fields__" not in vars(rule):
        raise TypeError(
            f"Put @dataclass(frozen=True) on {rule.__name__}, below @register_optimizer."
        )
    if rule.update is Rule.update:
        raise TypeError(f"{rule.__name__} must define update(self, weight, gradient, state, step).")


def _check_name(name: str) -> None:
    if not fold(name) or set(name) & set("<>/"):
        raise ValueError(
            f'Give a name without < > or /, as in register_optimizer("name"). Received: {name!r}'
        )


def _add(entry: Entry, override: bool) -> bool:
    """False if the very same thing has that name already."""
    with names.table.lock:
        holder = names.table.get(entry.name)
        if holder is not None and holder.registered is entry.registered:
            return False
        if holder is not None and not override and not _is_redefinition(holder, entry):
            raise ValueError(
                f"The name {entry.name!r} is taken by {_described(holder)}. "
                "Choose another, or pass override=True."
            )
        names.table.set([entry.name], entry)
    return True


def _is_redefinition(old: Entry, new: Entry) -> bool:
    """Whether running one definition again has made the new one, as in a notebook."""
    return not old.is_built_in and _origin(old.registered) == _origin(new.registered)


def _origin(thing: Any) -> Hashable:
    if isinstance(thing, functools.partial):
        return _origin(thing.func), repr(thing.args), repr(thing.keywords)
    if not hasattr(thing, "__qualname__"):  # It is a callable object.
        return _origin(type(thing)), repr(getattr(thing, "__dict__", None))
    place = (thing.__module__, thing.__qualname__)
    if thing.__name__ != "<lambda>":
        return place
    code = thing.__code__  # All lambdas of a module have one name.
    return place, code.co_code, code.co_consts, code.co_names


def _described(entry: Entry) -> str:
    if entry.is_built_in:
        return f"tfa_optreg's {entry.name}"
    if hasattr(entry.registered, "__qualname__"):
        return f"{entry.registered.__module__}.{entry.registered.__qualname__}"
    return repr(entry.registered)


def _warn_if_shadowed(name: str) -> None:
    shadowing = [host.name for host in hosts.imported() if stock_class(name, host.name)]
    if shadowing:
        warnings.warn(
            f"{name!r} stays the host's own optimizer in {shadowing}. "
            f"Yours is {names.PREFIX + name!r}.",
            stacklevel=3,
        )
