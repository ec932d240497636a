"""Makes the variables of an optimizer's state, and remembers what each starts from."""

import collections
import zlib
from collections.abc import Mapping

from tfa_optreg.interfaces.host import Host, NewVariable
from tfa_optreg.paths import stem_of
from tfa_optreg.protocols import Variable
from tfa_optreg.state.layout import Layout, PlannedArray
from tfa_optreg.state.record import Record
from tfa_optreg.step.operand import Treatment
from tfa_optreg.step.slots import OWN_COUNT, RANDOM_STREAM


class Maker:
    def __init__(self, host: Host, optimizer_name: str) -> None:
        self.optimizer_name = optimizer_name
        self._host = host
        self._runtime = host.runtime
        self._made: list[tuple[Variable, Variable | None]] = []
        self._initial_by_id: dict[int, float | Variable] = {}
        self._streams_by_stem: collections.Counter[str] = collections.Counter()

    def count(self) -> Variable:
        wanted = NewVariable(self.optimizer_name, self._host.count_name, 0, (), "int64")
        with self._runtime.creating():
            return self._host.new_variable(wanted)

    def shared(self, name: str, planned: PlannedArray, beside: Variable) -> Variable:
        assert planned.initial != "weight"
        with self._runtime.creating(beside):
            return self._make(name, planned.initial, (), planned.dtype, owner=None)

    def record(self, variable: Variable, path: str, treatment: Treatment, layout: Layout) -> Record:
        counter_dtype = self._runtime.counter_dtype
        with self._runtime.creating(beside=variable):
            slots = self._make_all(layout.rule_arrays, variable)
            option_slots = self._make_all(layout.option_arrays, variable)
            # A v1 Saver could not restore an older checkpoint into a graph with more variables.
            # No variable joins a graph late, so there the optimizer's count serves them all.
            if not self._runtime.in_v1_graph():
                slots[OWN_COUNT] = self._make(OWN_COUNT, 0, (), counter_dtype, variable)
            if layout.only_rounds and self._runtime.in_v1_graph():  # A constant, for that reason.
                stream = self._new_stream(path)
                slots[RANDOM_STREAM] = self._runtime.backend().read(stream, counter_dtype)
            elif layout.is_random:
                stream = self._new_stream(path)
                slots[RANDOM_STREAM] = self._make(
                    RANDOM_STREAM, stream, (), counter_dtype, variable
                )
        return Record(variable, path, treatment, layout, slots, option_slots)

    def made(self) -> list[tuple[Variable, Variable | None]]:
        """Each slot with its owner, oldest first."""
        return list(self._made)

    def initial_value(self, made: Variable) -> float | Variable:
        return self._initial_by_id.get(id(made), 0)

    def _make_all(self, arrays: Mapping[str, PlannedArray], owner: Variable) -> dict[str, Variable]:
        made = {}
        for name, planned in arrays.items():
            initial = owner if planned.initial == "weight" else planned.initial
            made[name] = self._make(name, initial, planned.shape, planned.dtype, owner)
        return made

    def _make(
        self,
        name: str,
        initial: float | Variable,
        shape: tuple[int, ...],
        dtype: str,
        owner: Variable | None,
    ) -> Variable:
        # A weight that is made inside a traced step has no value yet. Its first step copies it.
        is_available = isinstance(initial, int | float) or self._runtime.has_value(initial)
        start = initial if is_available else 0.0
        with self._runtime.filling(start, shape, dtype):
            wanted = NewVariable(self.optimizer_name, name, start, shape, dtype, owner)
            variable = self._host.new_variable(wanted)
        self._initial_by_id[id(variable)] = initial
        self._made.append((variable, owner))
        return variable

    def _new_stream(self, path: str) -> int:
        """A number that stays a variable's own in every run, whatever automatic name it gets."""
        stem = stem_of(path)
        self._streams_by_stem[stem] += 1
        return zlib.crc32(f"{stem} {self._streams_by_stem[stem]}".encode()) >> 1
