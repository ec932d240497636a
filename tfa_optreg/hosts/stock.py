"""A host's own optimizer inside one of our wrappers."""

from collections.abc import Sequence
from typing import Any

from tfa_optreg.core.node import Entry, Node, Role
from tfa_optreg.hosts import private
from tfa_optreg.hosts.host import KerasHost

_AVERAGES = "_model_variables_moving_average"


class Stock(Node):
    def __init__(self, optimizer: Any, host: KerasHost) -> None:
        self._optimizer, self._host, self.runtime = optimizer, host, host.runtime
        self.kind, self.name = (
            f"Keras's {type(optimizer).__name__}",
            getattr(optimizer, "name", None) or optimizer._name,
        )
        self._variables: dict[Any, Any] = {}
        is_keras_own = type(optimizer).__module__.startswith(f"{host.library.__name__}.")
        self.counts_every_call = is_keras_own and not getattr(
            optimizer, "gradient_accumulation_steps", None
        )

    @property
    def iterations(self) -> Any:
        return self._optimizer.iterations

    def build(self, variables: Sequence[Any]) -> None:
        self._variables |= {self.runtime.key(variable): variable for variable in variables}
        self._host.build_stock(self._optimizer, list(variables))

    def entries(self) -> list[Entry]:
        return self._entries_for(list(self._variables.values()))

    def _entries_for(self, variables: Sequence[Any]) -> list[Entry]:
        if variables:  # Some of these attributes come with the build.
            private.require(self._host.library, self._optimizer, *self._host.stock_needs)
        return self._host.stock_entries(self._optimizer, variables)

    def reset(self, entries: Sequence[Entry]) -> None:
        """Only a new optimizer of the same class knows what its state starts from."""
        fresh = Stock(type(self._optimizer).from_config(self._optimizer.get_config()), self._host)
        if self._variables:
            fresh.build(list(self._variables.values()))
        initial = {(entry.name, id(entry.owner)): entry.variable for entry in fresh.entries()}
        for entry in entries:
            if entry.role in (Role.COUNT, Role.SLOT):
                self.runtime.fill(entry.variable, initial.get((entry.name, id(entry.owner)), 0))

    def decay_of(self, variable: Any) -> Any:
        decays = getattr(self._optimizer, "_use_weight_decay", lambda _: True)(variable)
        return getattr(self._optimizer, "weight_decay", None) if decays else None

    def has_averages(self) -> bool:
        return bool(getattr(self._optimizer, "use_ema", False))

    def assign_averages(self, variables: Sequence[Any]) -> None:
        if self.has_averages() and self.runtime.numpy(self.iterations):
            private.require(self._host.library, self._optimizer, _AVERAGES)
            for entry in self._entries_for(variables):
                if entry.name == _AVERAGES and entry.owner is not None:
                    self.runtime.fill(entry.owner, entry.variable)

    def finalize(self, variables: Sequence[Any]) -> None:
        if self.has_averages():  # Keras 3's own would need the frozen variables too.
            self.assign_averages(variables)
        elif hasattr(self._optimizer, "finalize_variable_values"):
            self._optimizer.finalize_variable_values(list(variables))


def listed_slots(
    optimizer: Any, slots: Sequence[Any], variables: Sequence[Any], places: dict[Any, int]
) -> list[Entry]:
    """Keras 3 and 2 keep each kind of slot in a list, in the order of the variables that `places` indexes."""
    owners = {
        places[optimizer._var_key(v)]: v for v in variables if optimizer._var_key(v) in places
    }
    known = {
        id(slot): (name, owners.get(place))
        for name, listed in vars(optimizer).items()
        if isinstance(listed, list | tuple) and len(listed) == len(places) and name != "_variables"
        for place, slot in enumerate(listed)
    }
    others = (f"variable_{index}" for index in range(len(slots)))
    found = [known.get(id(slot)) or (next(others), None) for slot in slots]
    return [
        Entry(Role.SLOT, name, slot, owner)
        for slot, (name, owner) in zip(slots, found, strict=True)
    ]
