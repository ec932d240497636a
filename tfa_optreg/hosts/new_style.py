"""What keras3 and keras2 have in common, as hosts and as facades."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tfa_optreg import hosts
from tfa_optreg.hosts import keras_files
from tfa_optreg.hosts.facade import Facade
from tfa_optreg.hosts.internals import Internals, synced_stepper_of
from tfa_optreg.hosts.keras_host import ApiOptimizer, FileSection, KerasHost
from tfa_optreg.interfaces.host import NewVariable
from tfa_optreg.protocols import Variable
from tfa_optreg.settings.settings import RATE
from tfa_optreg.steppers import averages
from tfa_optreg.steppers.base import Stepper


class NewStyleHost(KerasHost):
    base: Any
    is_new_style = True
    rate_is_state = True

    def held_arguments(self, varying: Sequence[str]) -> list[str]:
        return [RATE] if RATE in varying else []

    def new_held_argument(self, optimizer_name: str, name: str, value: float) -> Variable:
        dtype = "float64" if self.library.backend.floatx() == "float64" else "float32"
        with self.runtime.creating():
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
        if hosts.in_v1_graph():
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
        stepper = synced_stepper_of(self)
        stepper.check_can_finish_accumulation()
        self._internals.loader.apply_waiting_load()
        stepper.finish_accumulation()

    def save_own_variables(self, store: FileSection) -> None:
        """Keras calls this to write the state.

        Args:
            store: The optimizer's part of a `.keras` or `.weights.h5` file.
        """
        keras_files.save(self._host, self._internals, store)
        if self._internals.recipe is not None:
            self._internals.recipe.save(store)

    def load_own_variables(self, store: FileSection) -> None:
        """Keras calls this to read the state.

        Args:
            store: The optimizer's part of a `.keras` or `.weights.h5` file.
        """
        if self._internals.recipe is not None:
            self._internals.recipe.before_load(store)  # It may give this optimizer other internals.
        keras_files.load(self._host, self._internals, store)
