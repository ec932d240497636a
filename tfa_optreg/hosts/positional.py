"""What the keras3 and keras2 hosts share: a rate variable, and state that is saved by position."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfa_optreg import hosts, ops
from tfa_optreg.hosts.base import Hosted
from tfa_optreg.hosts.serialization import as_numpy, is_schedule, library_of
from tfa_optreg.rules.arguments import kinds
from tfa_optreg.step import step


def check_fit(owner: Any, variables: Sequence[Any], values: Sequence[Any]) -> None:
    """Raises unless saved values fit the variables. Not a ValueError, which the `.h5` loaders swallow."""
    wanted, saved = [ops.shape(variable) for variable in variables], [tuple(np.shape(value)) for value in values]
    if wanted != saved:
        differences = [f"{b} where {a} belongs" for a, b in zip(wanted, saved, strict=False) if a != b]
        raise RuntimeError(
            f"The saved state does not fit this {type(owner).__name__}, which has {len(wanted)} variables: "
            f"it has {len(saved)}{', with ' + differences[0] if differences else ''}. "
            "To take the weights alone, load with compile=False, or load them before compiling."
        )


class Variables(list[Any]):
    """Keras 2 and Addons read `variables` both as a list and as a method."""

    def __call__(self) -> list[Any]:
        return self


class Positional(Hosted):
    built: bool
    name: str
    _iterations: Any
    _rate_variable: Any

    def _name_in_config(self) -> str:
        return self.name

    def _refuse_v1_graph(self) -> None:
        if hosts.in_v1_graph():
            raise RuntimeError(
                f"{self._host} optimizers do not work in a v1 graph or an Estimator. "
                f"Use tfa_optreg.optimizers.legacy.{type(self).__name__}."
            )

    def _create_or_restore_slot_variable(self, **_: Any) -> None:
        raise ValueError(
            "This checkpoint is from TensorFlow Addons or another legacy optimizer. "
            f"Restore it into tfa_optreg.optimizers.legacy.{type(self).__name__}."
        )

    def _hold_values(self) -> None:
        if "learning_rate" not in kinds(self._rule_class):
            return
        if not hasattr(self, "_rate_variable"):
            dtype = max(library_of(self._host).backend.floatx(), "float32")
            with self._runtime.creating():
                self._rate_variable = self._new_variable("learning_rate", 0.0, (), dtype)
        if self._held("learning_rate") is not None:
            with self._runtime.creating():
                self._rate_variable.assign(self._ledger.settings.values()["learning_rate"])

    def _held(self, name: str) -> Any:
        is_rate = name == "learning_rate" and isinstance(self._ledger.settings.values()[name], float)
        return self._rate_variable if is_rate else None

    def _head(self) -> list[Any]:
        has_rate = hasattr(self, "_rate_variable") and not is_schedule(self._argument("learning_rate"))
        return [self._iterations, self._rate_variable] if has_rate else [self._iterations]

    def _mark_built(self) -> None:
        values, self._ledger.waiting = self._ledger.waiting, []
        if values:
            with self._runtime.creating():
                self._assign(self._tail(), values)

    @property
    def _model_variables_moving_average(self) -> list[Any]:
        """Where Keras's SwapEMAWeights looks."""
        items = self._ledger.items.values() if self._has_ledger() else ()
        return [item.option_slots[step.EMA] for item in items if step.EMA in item.option_slots]

    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """Ends training: with `use_ema` or a schedule-free rule, the variables take their averages."""
        if self._ledger.settings.options.use_ema or self._has("for_training"):
            self._assign_averages(list(var_list))

    @property
    def variables(self) -> Any:
        """The state, in its saved order."""
        return Variables(self._head() + self._tail())

    @property
    def weights(self) -> list[Any]:
        """Addons' name for `variables`."""
        return self._head() + self._tail()

    def get_slot(self, var: Any, slot_name: str) -> Any:
        """A variable's slot. Raises KeyError if there is none."""
        return self._slot(var, slot_name)

    def get_weights(self) -> list[np.ndarray]:
        """The state, as `set_weights` takes it."""
        return [as_numpy(variable) for variable in self._head() + self._tail()] + self._ledger.waiting

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Loads the state. If the optimizer is not built yet, the slots wait until it is."""
        values, head = self._in_our_order(weights), self._head()
        if not self._ledger.items:
            self._assign(head, values[: len(head)])
            self._ledger.waiting = values[len(head) :]
        elif len(values) == len(head) and not np.any(values[0]):  # Saved before the first step.
            self._assign(head, values)
            for slot, value in self._initial_values():
                slot.assign(value.astype(ops.dtype(slot)))
        else:
            self._assign(head + self._tail(), values)

    def _assign(self, variables: Sequence[Any], values: Sequence[np.ndarray]) -> None:
        check_fit(self, variables, values)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value.astype(ops.dtype(variable)))

    def save_own_variables(self, store: Any) -> None:
        for index, value in enumerate(self.get_weights()):
            store[str(index)] = value

    def load_own_variables(self, store: Any) -> None:
        if count := len(store.keys()):  # The file of a model that was never compiled has no state.
            self.set_weights([store[str(index)] for index in range(count)])
