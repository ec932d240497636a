"""The further methods of Addons' wrappers and MultiOptimizer, which our classes take over."""

from collections.abc import Iterable
from typing import Any, cast

from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.internals import Ours, host_of, loader_of, stepper_of
from tfa_optreg.ops import Array
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Config, Op, Optimizer, Variable
from tfa_optreg.selectors import Selection
from tfa_optreg.steppers.wrapper import WrapperStepper


class AveragingMethods(Ours):
    def average_op(
        self, var: Variable, average_var: Variable, local_apply_state: dict[str, Array]
    ) -> Op:
        """Override this to assign a variable's new average after each step.

        Your method takes the place of the class's own averaging, which `super()` does not offer.

        Args:
            var: The variable.
            average_var: Its average.
            local_apply_state: Its key "iterations" has the number of earlier steps.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define average_op(var, average_var, local_apply_state)."
        )

    def assign_average_vars(self, var_list: Iterable[Variable]) -> Op:
        """Overwrites variables with their averages. In a v1 graph it returns the op that does.

        Args:
            var_list: The variables. Those that this optimizer does not train are left alone.
        """
        variables = list(var_list)
        trainable = [variable for variable in variables if getattr(variable, "trainable", False)]
        loader_of(self).apply_waiting_load(trainable)
        return stepper_of(self).assign_averages(variables)


class MovingAverageMethods(Ours):
    @property
    def has_shadow_copy(self) -> bool:
        """Whether there are averages to swap with."""
        return not stepper_of(self).state.is_empty()

    def shadow_copy(self, model_weights: Iterable[Variable]) -> None:
        """Makes the averages now, rather than at the first step.

        Args:
            model_weights: A model's weights. Only the trainable ones get averages.
        """
        loader_of(self).build([weight for weight in model_weights if weight.trainable])

    def swap_weights(self) -> Op:
        """Exchanges the weights and their averages. Calling it again undoes that, bit for bit."""
        loader_of(self).apply_waiting_load()
        if not self.has_shadow_copy:
            raise ValueError("There are no averages yet. Take a step, or call shadow_copy, first.")
        return cast(WrapperStepper, stepper_of(self)).swap_with_averages()


class MultiOptimizerMethods(Ours):
    @classmethod
    def create_optimizer_spec(cls, optimizer: Optimizer, layers_or_model: Any) -> Config:
        """One group for the argument `optimizer_specs`.

        Args:
            optimizer: Trains the group.
            layers_or_model: A built layer or model, or a list of them.
        """
        is_list = isinstance(layers_or_model, list | tuple)
        selection = Selection(tuple(layers_or_model) if is_list else (layers_or_model,))
        return {"optimizer": optimizer, "weights": list(map(path_of, selection.variables()))}

    @classmethod
    def maybe_initialize_optimizer_spec(cls, optimizer_spec: Config) -> Config:
        """One group with its optimizer made, if that was still a config.

        Args:
            optimizer_spec: The group.
        """
        return serialization.decode_all(host_of(cls), optimizer_spec)
