"""The calls of `fit` and `train_on_batch` that are in progress.

They count for all threads, because each replica has its own.
"""

import contextlib
import threading
from collections.abc import Iterator

_calls: list[object] = []

# While `watched_step` is in force in a thread, `is_watched` is True.
_step = threading.local()


@contextlib.contextmanager
def in_progress(call: object = None) -> Iterator[None]:
    """The scope of one call. Meanwhile `calls` lists the given object."""
    _calls.append(call)
    try:
        yield
    finally:
        _calls.remove(call)


def is_in_progress() -> bool:
    return bool(_calls)


def calls() -> list[object]:
    return list(_calls)


@contextlib.contextmanager
def watched_step() -> Iterator[None]:
    """The scope of a `train_step` whose skips the loop around it watches."""
    was_watched = is_in_watched_step()
    _step.is_watched = True
    try:
        yield
    finally:
        _step.is_watched = was_watched


def is_in_watched_step() -> bool:
    return getattr(_step, "is_watched", False)
