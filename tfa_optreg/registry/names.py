"""The table of optimizers' names: finding and listing them."""

import contextlib
import fnmatch
from typing import NamedTuple

from tfa_optreg import hosts
from tfa_optreg.registry.entries import Entry
from tfa_optreg.registry.table import Table
from tfa_optreg.spelling import fold, suggestion

# Before a name, this insists on our class where the host has one of its own.
PREFIX = "tfa_optreg>"

table: Table[Entry] = Table(fold)


class Found(NamedTuple):
    entry: Entry
    has_prefix: bool


def find(name: str, host: str | None = None) -> Found:
    """Raises, with the names that work on `host`, if this one is not known."""
    found = _look_up(name)
    if found is not None:
        return found
    known = [known for each in table.values() for known in names_of(each)]
    nearest = suggestion(name.strip(), known)
    supported = ", ".join(list_optimizers(host=host))
    raise ValueError(
        f"Unsupported optimizer name: {name}.{nearest} Supported names are: {supported}"
    )


def is_known(name: str) -> bool:
    return _look_up(name) is not None


def _look_up(name: str) -> Found | None:
    has_prefix = fold(name).startswith(fold(PREFIX))
    entry = table.get(name.partition(">")[2] if has_prefix else name)
    return None if entry is None else Found(entry, has_prefix)


def names_of(entry: Entry) -> list[str]:
    """An entry's name and aliases, less any that something else has taken over."""
    return [name for name in (entry.name, *entry.aliases) if table.get(name) is entry]


def entries(pattern: str = "*") -> list[Entry]:
    """The entries with a name or alias that matches a glob, in alphabetical order."""
    glob = pattern.strip().lower()
    globs = [glob] if "[" in glob else [glob, fold(glob)]  # Folding would spoil a range, as [a-c].

    def matches(entry: Entry) -> bool:
        folded = [fold(name) for name in names_of(entry)]
        return any(fnmatch.fnmatchcase(name, each) for name in folded for each in globs)

    return sorted(filter(matches, table.values()), key=lambda entry: entry.name.lower())


def list_optimizers(pattern: str = "*", host: str | None = None) -> list[str]:
    """The registered names, in alphabetical order.

    Args:
        pattern: A glob, such as "*adam*", that the name or one of its aliases must match.
        host: If given, "keras3", "keras2", "legacy" or "v1", on which the optimizer must work.
    """
    host_name = hosts.clean_name(host) if host else None
    found = [entry for entry in entries(pattern) if not host_name or entry.supports(host_name)]
    return [names_of(entry)[0] for entry in found]


def temporary_registrations() -> contextlib.AbstractContextManager[None]:
    """A context whose registrations are undone at its end, in Keras's tables too."""
    return table.undone()
