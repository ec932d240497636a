"""Learning-rate schedules, for the Keras that `tf.keras` means in this process. They serve v1 optimizers too.

`schedules.keras3` and `schedules.keras2` hold the same classes for one Keras each.
"""

import types as _types
from typing import Any as _Any

from tfa_optreg import hosts as _hosts
from tfa_optreg.registry import schedules as _schedules

__all__ = [maths.__name__ for maths in _schedules.SCHEDULES]


def __getattr__(name: str) -> _Any:
    if name not in ("keras3", "keras2", *__all__):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    host = _hosts.default() if name in __all__ else name
    classes = {
        maths.__name__: _schedules.schedule_class(maths, host) for maths in _schedules.SCHEDULES
    }
    return classes.get(name) or _types.SimpleNamespace(**classes)


def __dir__() -> list[str]:
    return __all__
