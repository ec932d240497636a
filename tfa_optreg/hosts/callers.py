"""Which of a model's methods the present call comes from."""

import inspect
from collections.abc import Mapping
from typing import Any


def running(method: str, model_class: type) -> Mapping[str, Any] | None:
    """The local variables of the innermost call of a model's method that is in progress, or None if there is none."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), model_class):
            return frame.f_locals
        frame = frame.f_back
    return None
