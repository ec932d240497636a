"""Whether a `fit` or a `train_on_batch` is in progress, in any thread: replicas have their own."""

import contextlib
from collections.abc import Iterator

_calls: list[None] = []


@contextlib.contextmanager
def in_progress() -> Iterator[None]:
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()


def is_in_progress() -> bool:
    return bool(_calls)
