"""`Store`: the one owner of an optimizer's count, its records and its shared slots."""

import dataclasses
from collections.abc import Container, Hashable, Iterable

from tfa_optreg.interfaces.host import Host
from tfa_optreg.ops import Array
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Variable, is_variable
from tfa_optreg.rules.base import Rule
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.state.layout import PlannedArray, layout_of
from tfa_optreg.state.listing import Purpose, StateVariable
from tfa_optreg.state.maker import Maker
from tfa_optreg.state.record import Record
from tfa_optreg.step.operand import Treatment, widest
from tfa_optreg.step.options import Options
from tfa_optreg.step.slots import SKIPS_IN_A_ROW, TALLIES, option_counters
from tfa_optreg.step.storage import codec


class Store:
    """A variable keeps its record for good. While its model does not train it, it is retired."""

    def __init__(self, host: Host, optimizer_name: str) -> None:
        self._runtime = host.runtime
        self._maker = Maker(host, optimizer_name)
        self._count: Variable | None = None
        self._records: dict[Hashable, Record] = {}
        self._retired: set[Hashable] = set()
        self._shared: dict[str, Variable] = {}

    def rename(self, optimizer_name: str) -> None:
        """For the variables that are made from now on."""
        self._maker.optimizer_name = optimizer_name

    # The step count

    def count(self) -> Variable:
        """Made at the first call."""
        if self._count is None:
            self._count = self._maker.count()
        return self._count

    def count_if_made(self) -> Variable | None:
        return self._count

    def use_count(self, variable: Variable) -> None:
        self._count = variable

    # Records

    def is_empty(self) -> bool:
        return not self._records

    def has(self, variable: Variable) -> bool:
        return self._runtime.key(variable) in self._records

    def record_of(self, variable: Variable) -> Record:
        """Raises KeyError if there is none."""
        return self._records[self._runtime.key(variable)]

    def records(self) -> list[Record]:
        return list(self._records.values())

    def records_with_keys(self, keys: Container[Hashable]) -> list[Record]:
        """In the store's order."""
        return [record for key, record in self._records.items() if key in keys]

    def variables(self) -> list[Variable]:
        return [record.variable for record in self._records.values()]

    def indices(self) -> dict[Hashable, int]:
        """Each variable's index in `variables`, by its key."""
        return {key: index for index, key in enumerate(self._records)}

    def unretired_variables(self) -> list[Variable]:
        return [record.variable for record in self._unretired()]

    def trained(self, among: Iterable[Variable] | None = None) -> list[Record]:
        """The records of the variables that are neither retired nor frozen."""
        records = [r for r in self._unretired() if getattr(r.variable, "trainable", True)]
        if among is None:
            return records
        keys = {self._runtime.key(variable) for variable in among if is_variable(variable)}
        return [record for record in records if self._runtime.key(record.variable) in keys]

    def _unretired(self) -> list[Record]:
        return [record for key, record in self._records.items() if key not in self._retired]

    def add(self, variable: Variable, path: str, treatment: Treatment) -> None:
        """Makes the slots of a new variable."""
        layout = layout_of(variable, treatment)
        record = self._maker.record(variable, path, treatment, layout)
        self._records[self._runtime.key(variable)] = record

    def has_slots_for(self, variable: Variable, treatment: Treatment) -> bool:
        return layout_of(variable, treatment).has_arrays_of(self.record_of(variable).layout)

    def set_treatment(self, variable: Variable, treatment: Treatment) -> None:
        """The new one must need the same slots."""
        key = self._runtime.key(variable)
        self._records[key] = dataclasses.replace(self._records[key], treatment=treatment)

    def retire_all_but(self, variables: Iterable[Variable]) -> None:
        self._retired = self._records.keys() - set(map(self._runtime.key, variables))

    def unretire(self, variables: Iterable[Variable]) -> None:
        if self._retired:
            self._retired -= set(map(self._runtime.key, variables))

    def put_first(self, variables: Iterable[Variable]) -> None:
        first = {key: self._records[key] for key in map(self._runtime.key, variables)}
        self._records = first | self._records

    def forget_variables(self) -> None:
        """Drops all records, so that they can be made anew with other slots."""
        self._records.clear()

    def widest_dtype(self) -> str:
        return widest(record.layout.dtype for record in self._records.values())

    # Shared slots

    def shared(self) -> dict[str, Variable]:
        return dict(self._shared)

    def make_shared(self, rule: Rule, options: Options) -> None:
        """Makes those that are missing. They need a record, to tell their type and device."""
        in_v1_graph = self._runtime.in_v1_graph()
        # A v1 Saver refuses another type than it saved.
        counter_dtype = "int32" if in_v1_graph else self._runtime.counter_dtype
        counters = option_counters(options, in_v1_graph)
        dtype = self.widest_dtype()
        wanted = {slot.name: PlannedArray((), dtype, slot.initial) for slot in rule.shared_slots()}
        wanted |= dict.fromkeys(counters, PlannedArray((), counter_dtype, 0))
        for name, planned in wanted.items():
            if name not in self._shared:
                self._shared[name] = self._maker.shared(name, planned, beside=self.variables()[0])

    # Slots, as users and checkpoints ask for them

    def slot(self, variable: Variable, name: str) -> Array:
        """A slot's variable or, if it is packed, its values. Raises KeyError if there is none."""
        record = self.record_of(variable)
        name = _present_name(record, name)
        for packing in record.treatment.formula.packings:
            if name in packing.slot_names:
                backend = self._runtime.backend()
                arrays = {part: backend.read(record.slots[part]) for part in packing.array_names}
                return codec.unpack([packing], arrays)[name]
        return self.stored_array(variable, name)

    def stored_array(self, variable: Variable, name: str) -> Variable:
        """One of the variables that hold a rule's slots. Raises KeyError if there is none."""
        record = self.record_of(variable)
        name = _present_name(record, name)
        if name in TALLIES or name not in record.slots:
            raise KeyError(f"{path_of(variable)} has no slot {name!r}.")
        return record.slots[name]

    def slot_names(self) -> list[str]:
        records = [record for record in self.records() if not record.layout.is_float8_scale]
        formulas = [record.treatment.formula for record in records]
        slots = [slot for each in formulas for slot in each.rule.slots() + each.transform_slots()]
        return list(dict.fromkeys(slot.name for slot in slots))

    def stored_array_names(self) -> list[str]:
        names = [name for record in self.records() for name in record.layout.rule_arrays]
        return list(dict.fromkeys(names))

    # The whole state

    def listed_slots(self) -> list[StateVariable]:
        """Each name for all variables in turn, the rule's before the options', then the shared."""
        records = self.records()
        all_slots = [(record, record.slots) for record in records]
        all_slots += [(record, record.option_slots) for record in records]
        by_name: dict[str, list[StateVariable]] = {}
        for record, slots in all_slots:
            for name, slot in slots.items():
                purpose = Purpose.TALLY if name in TALLIES else Purpose.SLOT
                listed = StateVariable(purpose, name, slot, record.variable)
                if is_variable(slot):  # In a v1 graph, a random stream may be a constant.
                    by_name.setdefault(name, []).append(listed)
        found = [listed for of_one_name in by_name.values() for listed in of_one_name]
        for name, variable in self._shared.items():
            purpose = Purpose.TALLY if name == SKIPS_IN_A_ROW else Purpose.SLOT
            found.append(StateVariable(purpose, name, variable))
        return found

    def slots_by_age(self) -> list[tuple[Variable, Variable | None]]:
        """Each slot and tally with its owner, oldest first."""
        return self._maker.made()

    def reset(self, variable: Variable) -> None:
        """Gives the count, a slot or a tally the value that it starts from."""
        self._runtime.fill(variable, self._maker.initial_value(variable))


def _present_name(record: Record, name: str) -> str:
    legacy_names = dict(traits_of(record.treatment.formula.rule).legacy_slot_names)
    return legacy_names.get(name, name)
