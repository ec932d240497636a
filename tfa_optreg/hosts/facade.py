"""`Facade`: the methods that our optimizers have on every host. Each hands its work downward.

Each host's file adds the methods of its own API, and `registry/classes.py` the constructor.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tfa_optreg.hosts import copies, keras_training, serialization
from tfa_optreg.hosts.internals import Ours, arguments_for, synced_stepper_of
from tfa_optreg.interfaces.host import StepRequest
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Config, Gradient, Op, Value, Variable, is_variable
from tfa_optreg.saving import weight_lists
from tfa_optreg.state.listing import Purpose
from tfa_optreg.step import varying
from tfa_optreg.steppers import measuring, outside_changes, summary

# Pickles refer to these two by their names in this module, so those are part of the saved format.
_Blank = copies.Blank
_unpickled = copies.unpickled

# The methods by which the APIs' own base classes let a subclass shape a step.
_NEVER_CALLED = {
    "update_step",
    "_backend_update_step",
    "_resource_apply_dense",
    "_resource_apply_sparse",
    "_apply_dense",
    "_apply_sparse",
    "_create_slots",
    "_prepare_local",
    "_clip_gradients",
}


def request_for(
    pairs: Sequence[tuple[Gradient, Variable]],
    aggregates: bool = True,
    only_decayed: Sequence[Variable] | None = None,
) -> StepRequest:
    gradients = [gradient for gradient, _ in pairs]
    variables = [variable for _, variable in pairs]
    return StepRequest(gradients, variables, aggregates, only_decayed)


def _is_of_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("keras", "tf_keras", "tensorflow", "tfa_optreg")


class Facade(Ours):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A mixin's method would be lost too. Those of the API's own base classes are meant to be.
        added = [each for each in cls.__mro__ if not _is_of_library(each)]
        lost = sorted({method for each in added for method in vars(each).keys() & _NEVER_CALLED})
        if lost:
            raise TypeError(
                f"{cls.__name__}.{lost[0]} would never be called, because tfa_optreg takes the "
                "whole step itself. To change the maths, write a tfa_optreg.Rule. To accumulate "
                "gradients, pass gradient_accumulation_steps."
            )

    def __repr__(self) -> str:
        """Keras prints this when it refuses an optimizer of another API."""
        name = type(self).__name__
        other_hosts = [host for host in ("keras3", "keras2") if host != self._host.name]
        others = " or ".join(f"tfa_optreg.optimizers.{host}.{name}" for host in other_hosts)
        description = self._host.description
        return f"<{name} for {description} at {id(self):#x}; the other Keras needs {others}>"

    def _take_step(self, request: StepRequest) -> Op:
        if self._internals.recipe is not None and not self._internals.stepper.has_stepped:
            self._internals.recipe.before_first_step(request.variables)
        # Any new variable gets its slots here, and any load that has waited for it is applied.
        self._internals.loader.build(request.variables)
        stepper = self._internals.stepper
        if keras_training.is_in_progress():  # Its loop looks at the weights, and less often.
            return stepper.apply(request)
        with outside_changes.stepping(stepper):
            return stepper.apply(request)

    # Attributes for which the class has no property

    def __getattr__(self, name: str) -> Value:
        # An inner optimizer has none, because Keras would find it there and save it twice.
        if not name.startswith("__") and self._is_started():
            stepper = self._internals.stepper
            if name in stepper.extra_attributes() or self._passes_on(name):
                return stepper.get(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Value) -> None:
        if isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)  # The API's base class would wrap or keep it.
        elif self._passes_on(name):
            self._internals.stepper.set(name, value)
        else:
            super().__setattr__(name, value)

    def _passes_on(self, name: str) -> bool:
        """Whether this is an argument of a wrapper's inner optimizer alone."""
        if hasattr(type(self), name) or not self._is_started():
            return False
        return name in self._internals.stepper.passed_on_arguments()

    def _decayed_lr(self, var_dtype: Any) -> Array:
        """The rate of the next step, under the name that programs written for Addons log it by."""
        stepper = self._internals.stepper
        backend = stepper.runtime.backend()
        rate = backend.read(stepper.next_rate(), getattr(var_dtype, "name", var_dtype))
        return varying.decayed_rate(rate, stepper.rate_decay(), backend.read(stepper.iterations))

    # State

    def _state_variables(self) -> list[Variable]:
        """What the API's `variables` gives."""
        self._internals.loader.apply_waiting_checkpoint()
        root = self._internals.stepper
        state = [listed for _, listed in root.tree_state() if listed.purpose is not Purpose.HYPER]
        variables = [listed.variable for listed in state]
        if (
            root.runtime.needs_listed_state
        ):  # There, a step sees no variable that is not listed here.
            steppers = root.steppers()
            variables += [total for stepper in steppers for total in stepper.metric_totals.values()]
            values = [value for stepper in steppers for value in stepper.settings.every_value()]
            variables += {id(value): value for value in values if is_variable(value)}.values()
        return variables

    def get_slot(self, var: Variable, slot_name: str) -> Array:
        """A slot's variable or, if `state_dtype` has packed it, its values.

        Args:
            var: The variable that the slot belongs to.
            slot_name: One of `get_slot_names()`.

        Raises:
            KeyError: If the variable has no such slot.
        """
        self._internals.loader.apply_waiting_load()
        return self._internals.stepper.state.slot(var, slot_name)

    def get_slot_names(self) -> list[str]:
        """The names of the slots that have been made so far."""
        self._internals.loader.apply_waiting_checkpoint()
        return self._internals.stepper.state.slot_names()

    def get_weights(self) -> list[np.ndarray]:
        """The state, followed by two arrays that say whose it is."""
        return weight_lists.with_checksums(list(self._internals.loader.arrays()))

    def set_weights(self, weights: Sequence[Array]) -> None:
        """Loads the state. If the variables are not known yet, the slots wait until they are.

        Args:
            weights: A list that `get_weights` gave.
        """
        loader = self._internals.loader
        loader.load(loader.read_list(weight_lists.mended(weights)))

    def reset_state(self) -> None:
        """Starts the step count and all slots afresh, in inner optimizers too. Arguments stay."""
        self._internals.loader.reset()

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """Ends training: with `use_ema` or a schedule-free rule, variables take their averages.

        Args:
            var_list: The variables to overwrite.
        """
        self._internals.loader.apply_waiting_load()
        self._internals.stepper.finalize(list(var_list))

    # Seeing what it does

    def summary(self, print_fn: Callable[[str], object] = print, expand: bool = False) -> None:
        """Prints the rate, the clipping, what is done with each variable, and useless selectors.

        Args:
            print_fn: Is called once, with the whole text.
            expand: Gives each variable its own row. Otherwise those treated alike share one.
        """
        stepper = synced_stepper_of(self)
        loader = self._internals.loader
        loader.apply_waiting_load()
        loader.build(loader.model_variables())
        if stepper.state.is_empty():
            raise ValueError(
                "The variables are not known yet. "
                "Compile a built model with this optimizer, or build it."
            )
        print_fn(summary.text(stepper, expand))

    def track_metrics(self, is_on: bool = True) -> None:
        """Measures every step that is traced from now on. See `read_metrics`.

        Args:
            is_on: False stops that.
        """
        steppers = measuring.measurable(synced_stepper_of(self))
        if not steppers:
            raise TypeError(
                "Only tfa_optreg's own rules can be measured, "
                f"and this {type(self).__name__} holds none."
            )
        switch = measuring.start if is_on else measuring.stop
        for stepper in steppers:
            switch(stepper)

    def read_metrics(self) -> dict[str, float]:
        """What `callbacks.OptimizerMetrics` logs, over the steps since the last call."""
        return measuring.read(measuring.measurable(synced_stepper_of(self)))

    # Configs and copies

    def get_config(self) -> Config:
        """The arguments, as `from_config` takes them."""
        arguments = arguments_for(type(self), self._internals.stepper)
        return serialization.encode_all(self._host, arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Ours:
        self._internals.loader.apply_waiting_checkpoint()
        return copies.deep_copy(self, self.get_weights(), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return copies.for_pickle(self, self.get_weights())
