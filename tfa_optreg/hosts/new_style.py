"""What keras3 and keras2 have in common, as hosts and as facades, and their `.keras` files."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tfa_optreg import backends, private
from tfa_optreg.hosts import lora
from tfa_optreg.hosts.base import ApiOptimizer, FileSection, KerasHost
from tfa_optreg.hosts.facade import (
    Facade,
    Internals,
    loaded_stepper_of,
    loader_of,
    recipe_of,
    stepper_of,
    synced_stepper_of,
)
from tfa_optreg.protocols import Variable
from tfa_optreg.saving.manifest import FOREIGN, SavedArray, check_numeric, damaged
from tfa_optreg.saving.positional import lists as positional_lists
from tfa_optreg.step import averages
from tfa_optreg.step.settings import RATE
from tfa_optreg.step.state import NewVariable
from tfa_optreg.step.stepper import Stepper

# The key of the list's length. A section without it holds a list and nothing else.
_LENGTH = "count"


class NewStyleHost(KerasHost):
    base: Any
    is_new_style = True
    rate_is_state = True

    def held_arguments(self, varying: Sequence[str]) -> list[str]:
        return [RATE] if RATE in varying else []

    def new_held_argument(self, optimizer_name: str, name: str, value: float) -> Variable:
        dtype = "float64" if self.library.backend.floatx() == "float64" else "float32"
        with self.backend.creating():
            return self.new_variable(NewVariable(optimizer_name, name, value, (), dtype))

    def tracked_variables(self, optimizer: ApiOptimizer) -> list[Variable]:
        """Those that the API's base class keeps for an optimizer, whatever its subclass lists."""
        return list(self.base.variables.fget(optimizer))

    def subclass_variables(self, optimizer: ApiOptimizer) -> list[Variable]:
        return self.tracked_variables(optimizer)[optimizer._base_variable_count :]


class _CallableList(list[Variable]):
    """Keras 2 and Addons read `variables` both as a list and as a method."""

    def __call__(self) -> list[Variable]:
        return self


class NewStyleFacade(Facade):
    _host: ClassVar[NewStyleHost]

    def _refuse_v1_graph(self) -> None:
        if backends.in_v1_graph():
            raise RuntimeError(
                f"{self._host.name} optimizers do not work in a v1 graph or an Estimator. "
                f"Use tfa_optreg.optimizers.legacy.{type(self).__name__}."
            )

    def _adopt(self, stepper: Stepper) -> None:
        """Gives the stepper the count that the API's constructor has just made."""
        made_by_base = self._host.tracked_variables(self)
        self._base_variable_count = len(made_by_base)
        if stepper.has_own_count:
            stepper.state.use_count(made_by_base[0])
        self._internals = Internals.of(stepper)
        stepper.build_scalars()

    def _has_slots(self) -> bool:
        return self._is_started() and not self._internals.stepper.state.is_empty()

    @property
    def variables(self) -> list[Variable]:
        """The state, in its saved order."""
        return _CallableList(self._state_variables())

    @property
    def weights(self) -> list[Variable]:
        """Addons' name for `variables`."""
        return self._state_variables()

    @property
    def _model_variables_moving_average(self) -> list[Variable]:
        """Where Keras's SwapEMAWeights looks. Without averages it is missing, and that raises."""
        return averages.ema_in_order(self._internals.stepper)

    def finish_accumulation(self) -> None:
        """Steps on the mean of the batches that `gradient_accumulation_steps` holds, if any.

        The next batch then begins a new cycle.
        """
        synced_stepper_of(self).check_can_finish_accumulation()
        loaded_stepper_of(self).finish_accumulation()

    # Its part of a `.keras` or `.weights.h5` file, which has each array under its index

    def save_own_variables(self, store: FileSection) -> None:
        """Keras calls this to write the state.

        Args:
            store: The optimizer's part of a `.keras` or `.weights.h5` file.
        """
        stepper = stepper_of(self)
        length = 0
        for array in loader_of(self).arrays():
            store[str(length)] = array
            length += 1
        store[_LENGTH] = np.array(length)
        lora.save(self._host, stepper.surroundings.model(), store)
        if stepper.recipe is not None:
            stepper.recipe.save(store)

    def load_own_variables(self, store: FileSection) -> None:
        """Keras calls this to read the state.

        Args:
            store: The optimizer's part of a `.keras` or `.weights.h5` file.
        """
        keys = set(store.keys())
        arrays = _arrays_in(store, keys)
        recipe = recipe_of(self)
        if recipe is not None:
            recipe.before_load(store, arrays)  # It may give us another stepper and loader.
        if not keys:  # The model was never compiled.
            return
        # This raises if Keras's loader could not be patched. Our state would precede its weights.
        private.find(self._host.library, private.LOAD_STATE)
        stepper, loader = stepper_of(self), loader_of(self)
        saved_name = self._host.saved_name(store)
        if _LENGTH not in keys and _is_of_stock_optimizer(self._host, saved_name, stepper.name):
            arrays = positional_lists.as_ours(str(saved_name), stepper, arrays)
            if not arrays:
                loader.load(FOREIGN, with_weights=True)
                return
        saved = loader.read_list(arrays)
        # The factors come first, because their values identify their slots.
        lora.restore(self._host, stepper.surroundings.model(), store)
        loader.load(saved, with_weights=True)


def _arrays_in(section: FileSection, keys: set[str]) -> list[SavedArray]:
    length = int(np.asarray(section[_LENGTH])) if _LENGTH in keys else len(keys)
    wanted = [str(index) for index in range(length)]
    missing = set(wanted) - keys
    if missing:
        raise damaged(f"the arrays {sorted(missing)} are missing")
    return [_array_at(section, key) for key in wanted]


def _array_at(section: FileSection, key: str) -> SavedArray:
    check_numeric(section[key])
    return SavedArray(np.shape(section[key]), lambda: np.asarray(section[key]))


def _is_of_stock_optimizer(host: KerasHost, saved_name: str | None, own_name: str) -> bool:
    if saved_name is None:
        return False
    return positional_lists.is_of_stock_optimizer(saved_name, own_name, host.stock_classes())
