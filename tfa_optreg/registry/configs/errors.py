"""Puts the path of the bad key, such as "optimizer.learning_rate.peak", into an error."""

import contextlib
import re
from collections.abc import Iterable, Iterator

_LOCATED = re.compile(r"In the config, at (.+?): (.*)", re.DOTALL)

_LONGEST_MESSAGE = 1500


@contextlib.contextmanager
def at(key: str | int) -> Iterator[None]:
    """A scope for reading one key or index of a config. Such scopes nest, and "" adds nothing."""
    try:
        yield
    except (TypeError, ValueError) as error:
        _add_to_path(error, key)
        raise


@contextlib.contextmanager
def blaming(keys: Iterable[str]) -> Iterator[None]:
    """A scope for a constructor. Its error is put down to the first of the keys that it names."""
    try:
        yield
    except (TypeError, ValueError) as error:
        words = [] if _LOCATED.match(str(error)) else re.findall(r"\w+", str(error))
        blamed = next((word for word in words if word in keys), None)
        if blamed is not None:
            _add_to_path(error, blamed)
        raise


def shortened(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    """A message may quote a value of any size."""
    return text if len(text) <= longest else f"{text[:longest]}..."


def _add_to_path(error: Exception, key: str | int) -> None:
    if key == "":
        return
    located = _LOCATED.match(str(error))
    inner_path, problem = located.groups() if located else ("", str(error))
    path = f"[{key}]" if isinstance(key, int) else shortened(key, 60)
    if inner_path:
        path += inner_path if inner_path.startswith("[") else f".{inner_path}"
    error.args = (f"In the config, at {shortened(path, 200)}: {shortened(problem)}",)
