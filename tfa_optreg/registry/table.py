"""A table of named things, whose changes can be undone."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

Thing = TypeVar("Thing")


class Table(Generic[Thing]):
    """Things under one or more names each.

    Attributes:
        listeners: Each is called after every change.
    """

    def __init__(self, fold: Callable[[str], str]) -> None:
        """`fold` gives the form in which names are compared."""
        self.lock = threading.RLock()
        self.listeners: list[Callable[[], None]] = []
        self._fold = fold
        self._things: dict[str, Thing] = {}  # Replaced whole, so that reading needs no lock.

    def get(self, name: str) -> Thing | None:
        return self._things.get(self._fold(name))

    def values(self) -> list[Thing]:
        """Each thing once."""
        return list({id(thing): thing for thing in self._things.values()}.values())

    def set(self, names: Iterable[str], thing: Thing) -> None:
        with self.lock, self.undone_on_error():
            self._replace(self._things | dict.fromkeys(map(self._fold, names), thing))

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """A scope at whose end the table is as it was."""
        before = self._things
        try:
            yield
        finally:
            self._replace(before)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        before = self._things
        try:
            yield
        except BaseException:
            self._replace(before)
            raise

    def _replace(self, things: dict[str, Thing]) -> None:
        if things is self._things:
            return
        with self.lock:
            self._things = things
            for listener in self.listeners:
                listener()
