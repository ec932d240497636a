"""Keeps TensorFlow's AutoGraph away from our code, without importing TensorFlow."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """Rewriting the function, and all that it calls, would only cost time."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function
