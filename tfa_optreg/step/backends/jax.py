"""The backend for JAX, and for any other framework whose arrays cannot change."""

import functools
from collections.abc import Callable
from importlib import import_module

from tfa_optreg import ops
from tfa_optreg.arrays.libraries import is_traced_by_jax
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.step.backends.base import Backend, sound_alarm


class JaxBackend(Backend):
    """A traced branch cannot assign. So `when` always runs its action, and `assign` chooses.

    Args:
        convert: See `Backend`.
        raises_when_traced: Whether a traced step may call Python to raise. That slows every step.
    """

    name = "jax"

    def __init__(self, convert: Callable[..., Array], raises_when_traced: bool) -> None:
        super().__init__(convert)
        self._raises_when_traced = raises_when_traced
        self._condition: Array = None  # That of all the calls of `when` in progress.

    def assign(self, variable: Variable, value: Array) -> None:
        if self._condition is not None:
            value = ops.where(self._condition, value, self.read(variable))
        variable.assign(value)

    def when(self, condition: Array, action: Callable[[], object]) -> None:
        if not is_traced_by_jax(condition):
            super().when(condition, action)
            return
        outer = self._condition
        self._condition = condition if outer is None else outer & condition
        action()
        self._condition = outer

    def alarm(self, condition: Array, message: str, is_error: bool) -> None:
        if not is_traced_by_jax(condition):
            super().alarm(condition, message, is_error)
        elif is_error and self._raises_when_traced:
            sound = functools.partial(sound_alarm, message, is_error)
            ops.cond(condition, lambda: import_module("jax").debug.callback(sound), lambda: None)
