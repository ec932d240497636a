"""Which of a model's methods the present call comes from."""

import inspect
from collections.abc import Mapping
from typing import Any


def running(method: str, model_class: type) -> Mapping[str, Any] | None:
    """The local variables of the innermost call of that method, or None if none is in progress."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), model_class):
            return frame.f_locals
        frame = frame.f_back
    return None
