"""A stock optimizer, which is one of a host's own, as a node in a tree of ours."""

import itertools
from collections.abc import Hashable, Mapping, Sequence

from tfa_optreg import private
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost
from tfa_optreg.protocols import Config, Variable, Varying, is_function
from tfa_optreg.step.node import Node
from tfa_optreg.step.options import CLIPPING
from tfa_optreg.step.state import Purpose, StateVariable

_EMA_LIST = "_model_variables_moving_average"


class StockNode(Node):
    host: KerasHost

    def __init__(self, optimizer: ApiOptimizer, host: KerasHost) -> None:
        self.kind = f"Keras's {type(optimizer).__name__}"
        self.name = getattr(optimizer, "name", None) or optimizer._name
        self.host = host
        self.backend = host.backend
        accumulates = bool(getattr(optimizer, "gradient_accumulation_steps", None))
        self.counts_every_call = host.is_stock(type(optimizer)) and not accumulates
        self._optimizer = optimizer
        self._variables: dict[Hashable, Variable] = {}

    @property
    def iterations(self) -> Variable:
        return self._optimizer.iterations

    def build(self, variables: Sequence[Variable]) -> None:
        self._variables |= {self.backend.key(variable): variable for variable in variables}
        self.host.build_stock(self._optimizer, list(variables))

    def state_variables(self) -> list[StateVariable]:
        return self._state_for(list(self._variables.values()))

    def _state_for(self, variables: Sequence[Variable]) -> list[StateVariable]:
        if variables:  # Some of these attributes come only with the build.
            private.require(self.host.library, self._optimizer, *self.host.stock_needs)
        return self.host.stock_state(self._optimizer, variables)

    def reset(self, state_variables: Sequence[StateVariable]) -> None:
        """Only a new optimizer of the same class knows what its state starts from."""
        config = self._optimizer.get_config()
        fresh = StockNode(type(self._optimizer).from_config(config), self.host)
        if self._variables:
            fresh.build(list(self._variables.values()))
        initial = {(each.name, id(each.owner)): each.variable for each in fresh.state_variables()}
        for listed in state_variables:
            if listed.purpose in (Purpose.COUNT, Purpose.SLOT):
                self.backend.fill(listed.variable, initial.get((listed.name, id(listed.owner)), 0))

    def finish_accumulation(self) -> None:
        """It has no cycle, since `check_can_finish_accumulation` has passed."""

    def check_can_finish_accumulation(self) -> None:
        if getattr(self._optimizer, "gradient_accumulation_steps", None):
            raise TypeError(
                f"{self.kind} cannot finish a cycle early. Give gradient_accumulation_steps to a "
                "class from tfa_optreg.optimizers."
            )

    # Arguments

    def given_rate(self) -> Varying:
        of_legacy = getattr(self._optimizer, "_hyper", {}).get("learning_rate")
        return getattr(self._optimizer, "_learning_rate", of_legacy)

    def scale_rate(self, factor: float) -> None:
        rate = self.given_rate()
        if not is_function(rate):
            self._optimizer.learning_rate = factor * float(self.backend.numpy(rate))
            return
        scaled = self.host.library.utils.get_registered_object("tfa_optreg>Scaled")
        if isinstance(rate, scaled):
            rate, factor = rate.schedule, rate.factor * factor
        self._optimizer.learning_rate = scaled(rate, factor)

    def batches_in_a_step(self) -> int:
        return getattr(self._optimizer, "gradient_accumulation_steps", None) or 1

    def rate_decay(self) -> float:
        legacy_decay = getattr(self._optimizer, "_initial_decay", 0)
        return float(legacy_decay or getattr(self._optimizer, "decay", 0))

    def rate_schedule_arguments(self) -> Config:
        warmup_steps = getattr(self._optimizer, "warmup_steps", 0)
        arguments = {"decay": self.rate_decay(), "warmup_steps": warmup_steps}
        return {name: value for name, value in arguments.items() if value}

    def clipping_limits(self) -> Config:
        return {name: getattr(self._optimizer, name, None) for name in CLIPPING}

    def weight_decay_of(self, variable: Variable) -> Varying:
        if not decays(self._optimizer, variable):
            return None
        return getattr(self._optimizer, "weight_decay", None)

    # Averaged weights

    def has_averages(self) -> bool:
        return bool(getattr(self._optimizer, "use_ema", False))

    def ema_averages(self) -> list[StateVariable]:
        return [listed for listed in self.state_variables() if listed.name == _EMA_LIST]

    def assign_averages(self, variables: Sequence[Variable]) -> None:
        if not self.has_averages() or not self.backend.numpy(self.iterations):
            return
        private.require(self.host.library, self._optimizer, _EMA_LIST)
        for listed in self._state_for(variables):
            if listed.name == _EMA_LIST and listed.owner is not None:
                self.backend.fill(listed.owner, listed.variable)

    def finalize(self, variables: Sequence[Variable]) -> None:
        if self.has_averages():  # Keras 3's own method would need the frozen variables too.
            self.assign_averages(variables)
        elif hasattr(self._optimizer, "finalize_variable_values"):
            self._optimizer.finalize_variable_values(list(variables))


def decays(optimizer: ApiOptimizer, variable: Variable) -> bool:
    """False for a variable that was given to a stock optimizer's `exclude_from_weight_decay`."""
    return not hasattr(optimizer, "_use_weight_decay") or optimizer._use_weight_decay(variable)


def slots_in_lists(
    optimizer: ApiOptimizer,
    slots: Sequence[Variable],
    variables: Sequence[Variable],
    indices: Mapping[Hashable, int],
) -> list[StateVariable]:
    """Names a new-style optimizer's slots, and finds their owners.

    It keeps each kind of slot in an attribute that is a list, with one entry for each variable.

    Args:
        optimizer: The stock optimizer.
        slots: All of its slots, in their order.
        variables: The owners to look for.
        indices: Each variable's index in those lists, by the optimizer's own key for it.
    """
    owner_at = {}
    for variable in variables:
        if optimizer._var_key(variable) in indices:
            owner_at[indices[optimizer._var_key(variable)]] = variable
    in_lists = {}
    for name, value in vars(optimizer).items():
        is_slot_list = isinstance(value, list | tuple) and len(value) == len(indices)
        if is_slot_list and name != "_variables":
            for index, slot in enumerate(value):
                in_lists[id(slot)] = StateVariable(Purpose.SLOT, name, slot, owner_at.get(index))
    numbers = itertools.count()
    return [
        in_lists.get(id(slot)) or StateVariable(Purpose.SLOT, f"variable_{next(numbers)}", slot)
        for slot in slots
    ]
