"""The table of optimizers: registering, finding and listing."""

import contextlib
import fnmatch
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, overload

from tfa_optreg import hosts
from tfa_optreg.core.signatures import suggestion
from tfa_optreg.registry import built_in
from tfa_optreg.registry.entries import Entry, entry_for, fold, origin, stock_class
from tfa_optreg.registry.table import Table

Source = TypeVar("Source")

PREFIX = "tfa_optreg>"

listeners: list[Callable[[], None]] = []


def _refuse_other_owner(name: str, old: Entry, new: Entry) -> None:
    if old in built_in.ENTRIES and old.source is not new.source:
        owner = f"tfa_optreg's {old.name}"
    elif origin(old.source) != origin(new.source):
        owner = (
            f"{old.source.__module__}.{old.source.__qualname__}"
            if hasattr(old.source, "__qualname__")
            else repr(old.source)
        )
    else:
        return
    raise ValueError(
        f"The name {name!r} is taken by {owner}. Choose another, or pass override=True."
    )


def _notify() -> None:
    for listener in listeners:
        listener()


table: Table[Entry] = Table(fold, _refuse_other_owner, _notify)
for _entry in built_in.ENTRIES:
    table.set((_entry.name, *_entry.aliases), _entry)


@overload
def register_optimizer(
    name: str | None = None, *, override: bool = False
) -> Callable[[Source], Source]: ...
@overload
def register_optimizer(name: Source, *, override: bool = False) -> Source: ...
def register_optimizer(name: Any = None, *, override: bool = False) -> Any:
    """Gives a name to a `Rule`, an optimizer class, or a factory `(learning_rate, hparams)`.

    Use it as `@register_optimizer`, `@register_optimizer()` or `@register_optimizer("name")`.
    It returns what it is given. With `override=True` it may take a name from something else.
    """
    if name is not None and not isinstance(name, str):
        return register_optimizer(override=override)(name)

    def register(source: Source) -> Source:
        chosen = (getattr(source, "__name__", "") if name is None else name).strip()
        entry = entry_for(source, chosen)
        if not fold(chosen) or set(chosen) & set("<>/"):
            raise ValueError(
                f'Give a name without < > or /, as in register_optimizer("name"). Received: {chosen!r}'
            )
        if getattr(table.get(chosen), "source", None) is not source:
            table.set([chosen], entry, override)
            if shadowed := [
                host.name for host in hosts.imported() if stock_class(chosen, host.name)
            ]:
                message = f"{chosen!r} stays the host's own optimizer in {shadowed}. Yours is {PREFIX + chosen!r}."
                warnings.warn(message, stacklevel=2)
        return source

    return register


def temporary_registrations() -> contextlib.AbstractContextManager[None]:
    """A context whose registrations are undone at its end, in Keras's tables too."""
    return table.undone()


def names_of(entry: Entry) -> list[str]:
    """An entry's name and aliases, less any that something else has taken over."""
    return [name for name in (entry.name, *entry.aliases) if table.get(name) is entry]


def entries(pattern: str = "*") -> list[Entry]:
    """The entries with a name or alias that matches a glob, in alphabetical order."""
    glob = pattern.strip().lower()
    globs = (glob, glob if "[" in glob else fold(glob))

    def matches(entry: Entry) -> bool:
        return any(
            fnmatch.fnmatchcase(fold(name), glob) for name in names_of(entry) for glob in globs
        )

    return sorted(filter(matches, table.values()), key=lambda entry: entry.name.lower())


def list_optimizers(pattern: str = "*", host: str | None = None) -> list[str]:
    """The registered names that match a glob, or have an alias that does, and that work on `host`."""
    host = host and hosts.clean_name(host)
    return [names_of(entry)[0] for entry in entries(pattern) if not host or entry.supports(host)]


def find(name: str, host: str | None = None) -> tuple[Entry, bool]:
    """A name's entry, and whether the name insists on our own class."""
    ours = fold(name).startswith(fold(PREFIX))
    if entry := table.get(name.partition(">")[2] if ours else name):
        return entry, ours
    nearest = suggestion(
        name.strip(), [known for entry in table.values() for known in names_of(entry)]
    )
    supported = ", ".join(list_optimizers(host=host))
    raise ValueError(
        f"Unsupported optimizer name: {name}.{nearest} Supported names are: {supported}"
    )
