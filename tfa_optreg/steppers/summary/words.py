"""Values, as a summary shows them."""

import math
from collections.abc import Mapping

from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.protocols import Value, is_function


def of_value(value: Value, runtime: Runtime) -> str:
    if is_function(value):
        return type(value).__name__ if hasattr(value, "get_config") else "function"
    if hasattr(value, "dtype") and not isinstance(value, float):
        value = float(runtime.numpy(value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def of_arguments(arguments: Mapping[str, Value], runtime: Runtime) -> str:
    return ", ".join(f"{name}={of_value(value, runtime)}" for name, value in arguments.items())


def of_schedule(schedule: Value, runtime: Runtime) -> str:
    """With its arguments, if it tells them."""
    try:
        config = schedule.get_config()
    except (AttributeError, NotImplementedError):
        return of_value(schedule, runtime)
    return _of_config(type(schedule).__name__, config, runtime)


def _of_config(class_name: str, config: Mapping[str, Value], runtime: Runtime) -> str:
    shown = {}
    for name, value in config.items():
        if isinstance(value, Mapping) and isinstance(value.get("config"), Mapping):
            shown[name] = _of_config(value["class_name"], value["config"], runtime)
        elif name != "name" and value is not None:
            shown[name] = value
    return f"{class_name}({of_arguments(shown, runtime)})"


def of_bytes(count: int) -> str:
    units = ("B", "KB", "MB", "GB")
    power = min(int(math.log(max(count, 1), 1024)), len(units) - 1)
    return f"{count / 1024**power:.1f} {units[power]}" if power else f"{count} B"
