"""Learning-rate schedules, for the Keras that `tf.keras` means in this process.

They serve v1 optimizers too. `schedules.keras3` and `schedules.keras2` hold the same classes
for one Keras each.
"""

import types as _types
from typing import Any as _Any

from tfa_optreg import hosts as _hosts
from tfa_optreg.registry import schedules as _schedules

__all__ = [maths.__name__ for maths in _schedules.SCHEDULES]


def __getattr__(name: str) -> _Any:
    if name in ("keras3", "keras2"):
        return _types.SimpleNamespace(**_classes(name))
    if name in __all__:
        return _classes(_hosts.default())[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _classes(host: str) -> dict[str, type]:
    classes = [_schedules.schedule_class(maths, host) for maths in _schedules.SCHEDULES]
    return {cls.__name__: cls for cls in classes}


def __dir__() -> list[str]:
    return __all__
