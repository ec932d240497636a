"""A small table of named things."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Table(Generic[Value]):
    """Values under one or more names each.

    Args:
        key: Gives the form in which names are compared.
        validate: Called as `validate(name, old, new)` before a name changes hands. It raises to refuse.
        on_change: Called after every change.
    """

    def __init__(
        self,
        key: Callable[[str], str],
        validate: Callable[[str, Value, Value], None],
        on_change: Callable[[], None],
    ) -> None:
        self.lock = threading.RLock()
        self._key, self._validate, self._on_change = key, validate, on_change
        self._values: dict[
            str, Value
        ] = {}  # Replaced whole on each change, so that reading needs no lock.

    def get(self, name: str) -> Value | None:
        return self._values.get(self._key(name))

    def values(self) -> list[Value]:
        return list({id(value): value for value in self._values.values()}.values())

    def set(self, names: Iterable[str], value: Value, override: bool = False) -> None:
        with self.lock, self.undone(only_on_error=True):
            names = list(names)
            for name in names:
                if (old := self.get(name)) is not None and not override:
                    self._validate(name, old, value)
            self._values = self._values | dict.fromkeys(map(self._key, names), value)
            self._on_change()

    @contextlib.contextmanager
    def undone(self, only_on_error: bool = False) -> Iterator[None]:
        """Puts the table back as it was."""
        before, keep = self._values, False
        try:
            yield
            keep = only_on_error
        finally:
            if not keep and self._values is not before:
                with self.lock:
                    self._values = before
                    self._on_change()
