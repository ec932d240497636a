"""An optimizer's counts and slots. State belongs to a variable, and not to a position."""

from __future__ import annotations

import collections
import enum
import functools
import math
import zlib
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of, stem_of
from tfa_optreg.protocols import Variable, is_variable
from tfa_optreg.rules.base import Rule
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step.options import (
    EARLY_SIZE,
    OWN_COUNT,
    RANDOM_STREAM,
    RECENT_SIZE,
    SKIPS_IN_A_ROW,
    TALLIES,
    WAIT,
    Options,
    option_scalars,
)
from tfa_optreg.step.packing import unpack
from tfa_optreg.step.param import Param, StoredArray, widest
from tfa_optreg.step.turns import Rota

if TYPE_CHECKING:
    from tfa_optreg.hosts.base import Host


class Purpose(enum.Enum):
    """What a variable of the state is for. The values are part of the saved format."""

    COUNT = "count"  # The optimizer's steps.
    RATE = "rate"  # The rate, where the host lists it among `variables`.
    SLOT = "slot"  # A weight's, or shared by all.
    TALLY = "tally"  # A count, a wait or a random stream, which a load can do without.
    CHANGE = "change"  # A change to an `Adjustable` argument.
    HYPER = "hyper"  # A held argument that the host does not list among `variables`.
    ADDED = "added"  # Made by a user's subclass.


class StateVariable(NamedTuple):
    """One variable of an optimizer's state.

    Attributes:
        owner: The weight that it belongs to, or None if it is common to all.
    """

    purpose: Purpose
    name: str
    variable: Variable
    owner: Variable | None = None


class NewVariable(NamedTuple):
    """What a host needs in order to make a variable of an optimizer's state.

    Attributes:
        initial: A number for every element, or the variable whose value it copies.
        owner: The weight that it belongs to, or None if it is common to all.
        shards_state: Whether to divide it among the owner's devices.
    """

    optimizer_name: str
    name: str
    initial: float | Variable
    shape: tuple[int, ...]
    dtype: str
    owner: Variable | None = None
    shards_state: bool = False


class PaddedSlot:
    """A variable that stands for a larger one, which the devices can divide evenly."""

    stored: Variable


def stored(slot: Variable) -> Variable:
    """The host's variable for any part of the state."""
    return slot.stored if isinstance(slot, PaddedSlot) else slot


class Store:
    """A variable keeps its param for good. While its model does not train it, it is retired."""

    def __init__(self, host: Host, optimizer_name: str) -> None:
        self._backend = host.backend
        self._maker = _Maker(host, optimizer_name)
        self._count: Variable | None = None
        self._params: dict[Hashable, Param] = {}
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

    # Params

    def is_empty(self) -> bool:
        return not self._params

    def has(self, variable: Variable) -> bool:
        return self._backend.key(variable) in self._params

    def param_of(self, variable: Variable) -> Param:
        """Raises KeyError if there is none."""
        return self._params[self._backend.key(variable)]

    def params(self) -> list[Param]:
        return list(self._params.values())

    def params_with_keys(self, keys: Container[Hashable]) -> list[Param]:
        """In the store's order."""
        return [param for key, param in self._params.items() if key in keys]

    def variables(self) -> list[Variable]:
        return [param.variable for param in self._params.values()]

    def indices(self) -> dict[Hashable, int]:
        """Each variable's index in `variables`, by its key."""
        return {key: index for index, key in enumerate(self._params)}

    def unretired_variables(self) -> list[Variable]:
        return [param.variable for param in self._unretired()]

    def trained(self, among: Iterable[Variable] | None = None) -> list[Param]:
        """The params of the variables that are neither retired nor frozen."""
        params = [each for each in self._unretired() if getattr(each.variable, "trainable", True)]
        if among is None:
            return params
        keys = {self._backend.key(variable) for variable in among if is_variable(variable)}
        return [param for param in params if self._backend.key(param.variable) in keys]

    def _unretired(self) -> list[Param]:
        return [param for key, param in self._params.items() if key not in self._retired]

    def add(self, param: Param) -> None:
        """Makes its slots, in place of any that its variable had."""
        if self.has(param.variable):
            self._maker.forget_slots_of(param.variable)
            param = param._replace(shards_state=self.param_of(param.variable).shards_state)
        self._params[self._backend.key(param.variable)] = self._maker.with_slots(param)

    def has_slots_for(self, param: Param) -> bool:
        return param.has_arrays_of(self.param_of(param.variable))

    def renew(self, param: Param) -> None:
        """Takes a param under other settings, which must need the same slots as before."""
        key = self._backend.key(param.variable)
        old = self._params[key]
        self._params[key] = param._replace(
            slots=old.slots,
            option_slots=old.option_slots,
            shards_state=old.shards_state,
            phase=old.phase,
        )

    def note_phases(self) -> None:
        """After a load, whose waits may differ from those that the params were made with."""
        for key, param in self._params.items():
            if WAIT in param.slots:
                phase = int(self._backend.numpy(param.slots[WAIT]))
                self._params[key] = param._replace(phase=phase)

    def retire_all_but(self, variables: Iterable[Variable]) -> None:
        self._retired = self._params.keys() - set(map(self._backend.key, variables))

    def unretire(self, variables: Iterable[Variable]) -> None:
        if self._retired:
            self._retired -= set(map(self._backend.key, variables))

    def put_first(self, variables: Iterable[Variable]) -> None:
        first = {key: self._params[key] for key in map(self._backend.key, variables)}
        self._params = first | self._params

    def forget_variables(self) -> None:
        """Drops all params, so that they can be made anew with other slots."""
        self._params.clear()

    def widest_dtype(self) -> str:
        return widest(param.dtype for param in self._params.values())

    # Shared slots

    def shared(self) -> dict[str, Variable]:
        return dict(self._shared)

    def make_shared(self, rule: Rule, options: Options) -> None:
        """Makes those that are missing. They need a param, to tell their type and device."""
        in_v1_graph = self._backend.in_v1_graph()
        # A v1 Saver refuses another type than it saved.
        counter_dtype = "int32" if in_v1_graph else self._backend.counter_dtype
        dtype = self.widest_dtype()
        wanted = {slot.name: StoredArray((), dtype, slot.initial) for slot in rule.shared_slots()}
        for name in option_scalars(options, in_v1_graph):
            is_size = name in (RECENT_SIZE, EARLY_SIZE)
            wanted[name] = StoredArray((), dtype if is_size else counter_dtype, 0)
        for name, array in wanted.items():
            if name not in self._shared:
                self._shared[name] = self._maker.shared(name, array, beside=self.variables()[0])

    # Slots, as users and checkpoints ask for them

    def slot(self, variable: Variable, name: str) -> Array:
        """A slot's variable or, if it is packed, its values. Raises KeyError if there is none."""
        param = self.param_of(variable)
        name = _present_name(param, name)
        for packing in param.formula.packings:
            if name in packing.slot_names:
                backend = self._backend
                arrays = {part: backend.read(param.slots[part]) for part in packing.array_names}
                return unpack([packing], arrays)[name]
        return self.stored_array(variable, name)

    def stored_array(self, variable: Variable, name: str) -> Variable:
        """One of the variables that hold a rule's slots. Raises KeyError if there is none."""
        param = self.param_of(variable)
        name = _present_name(param, name)
        if name in TALLIES or name not in param.slots:
            raise KeyError(f"{path_of(variable)} has no slot {name!r}.")
        return param.slots[name]

    def slot_names(self) -> list[str]:
        params = [param for param in self.params() if not param.is_float8_scale]
        formulas = [param.formula for param in params]
        slots = [slot for each in formulas for slot in each.rule.slots() + each.transform_slots()]
        return list(dict.fromkeys(slot.name for slot in slots))

    def stored_array_names(self) -> list[str]:
        names = [name for param in self.params() for name in param.rule_arrays]
        return list(dict.fromkeys(names))

    # The whole state

    def listed_slots(self) -> list[StateVariable]:
        """Each name for all variables in turn, the rule's before the options', then the shared."""
        params = self.params()
        all_slots = [(param, param.slots) for param in params]
        all_slots += [(param, param.option_slots) for param in params]
        by_name: dict[str, list[StateVariable]] = {}
        for param, slots in all_slots:
            for name, slot in slots.items():
                purpose = Purpose.TALLY if name in TALLIES else Purpose.SLOT
                listed = StateVariable(purpose, name, slot, param.variable)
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
        self._backend.fill(variable, self._maker.initial_value(variable))


def _present_name(param: Param, name: str) -> str:
    legacy_names = dict(traits_of(param.formula.rule).legacy_slot_names)
    return legacy_names.get(name, name)


class _Maker:
    def __init__(self, host: Host, optimizer_name: str) -> None:
        self.optimizer_name = optimizer_name
        self._host = host
        self._backend = host.backend
        self._made: list[tuple[Variable, Variable | None]] = []
        self._initial_by_id: dict[int, float | Variable] = {}
        self._streams_by_stem: collections.Counter[str] = collections.Counter()
        self._rota = Rota()

    def count(self) -> Variable:
        wanted = NewVariable(self.optimizer_name, self._host.count_name, 0, (), "int64")
        with self._backend.creating():
            return self._host.new_variable(wanted)

    def shared(self, name: str, array: StoredArray, beside: Variable) -> Variable:
        assert array.initial != "weight"
        with self._backend.creating(beside):
            return self._make(name, array.initial, (), array.dtype, owner=None)

    def with_slots(self, param: Param) -> Param:
        variable, path = param.variable, param.path
        counter_dtype = self._backend.counter_dtype
        with self._backend.creating(beside=variable):
            slots = self._make_all(param.rule_arrays, param)
            option_slots = self._make_all(param.option_arrays, param)
            # A v1 Saver could not restore an older checkpoint into a graph with more variables.
            # No variable joins a graph late, so there the optimizer's count serves them all.
            if not self._backend.in_v1_graph():
                slots[OWN_COUNT] = self._make(OWN_COUNT, 0, (), counter_dtype, variable)
            only_rounds = param.is_random and not param.has_random_state
            if only_rounds and self._backend.in_v1_graph():  # A constant, for that reason.
                stream = self._new_stream(path)
                slots[RANDOM_STREAM] = self._backend.read(stream, counter_dtype)
            elif param.is_random:
                stream = self._new_stream(path)
                slots[RANDOM_STREAM] = self._make(
                    RANDOM_STREAM, stream, (), counter_dtype, variable
                )
            if param.formula.takes_turns:
                wait = self._rota.first_wait(param.formula)
                slots[WAIT] = self._make(WAIT, wait, (), counter_dtype, variable)
                param = param._replace(phase=wait)
        return param._replace(slots=slots, option_slots=option_slots)

    def made(self) -> list[tuple[Variable, Variable | None]]:
        """Each slot with its owner, oldest first."""
        return list(self._made)

    def forget_slots_of(self, variable: Variable) -> None:
        for slot, owner in self._made:
            if owner is variable:
                del self._initial_by_id[id(slot)]
        self._made = [(slot, owner) for slot, owner in self._made if owner is not variable]

    def initial_value(self, made: Variable) -> float | Variable:
        return self._initial_by_id.get(id(made), 0)

    def _make_all(self, arrays: Mapping[str, StoredArray], param: Param) -> dict[str, Variable]:
        made, owner = {}, param.variable
        for name, array in arrays.items():
            initial = owner if array.initial == "weight" else array.initial
            made[name] = self._make(
                name, initial, array.shape, array.dtype, owner, param.shards_state
            )
        return made

    def _make(
        self,
        name: str,
        initial: float | Variable,
        shape: tuple[int, ...],
        dtype: str,
        owner: Variable | None,
        shards_state: bool = False,
    ) -> Variable:
        # A weight that is made inside a traced step has no value yet. Its first step copies it.
        is_available = isinstance(initial, int | float) or self._backend.has_value(initial)
        start = initial if is_available else 0.0
        with self._backend.filling(start, shape, dtype):
            wanted = NewVariable(
                self.optimizer_name, name, start, shape, dtype, owner, shards_state
            )
            variable = self._host.new_variable(wanted)
        self._initial_by_id[id(variable)] = initial
        self._made.append((variable, owner))
        return variable

    def _new_stream(self, path: str) -> int:
        """A number that stays a variable's own in every run, whatever automatic name it gets."""
        stem = stem_of(path)
        self._streams_by_stem[stem] += 1
        return zlib.crc32(f"{stem} {self._streams_by_stem[stem]}".encode()) >> 1


# A few values by which to know a weight again


FINGERPRINT_SIZE = 16
_GOLDEN_RATIO = 0.6180339887  # Its multiples spread evenly, whatever the length of a row.


def fingerprint(weight: Array) -> Array:
    """A few of a weight's values, spread over all of its axes, as float32."""
    size = math.prod(ops.shape(weight))
    if not size:
        return np.zeros(FINGERPRINT_SIZE, "float32")
    flat = ops.reshape(weight, (-1,))
    return ops.cast(ops.take(flat, _positions(size), 0), "float32")


@functools.cache
def _positions(size: int) -> np.ndarray:
    return np.array([int(size * (index * _GOLDEN_RATIO % 1)) for index in range(FINGERPRINT_SIZE)])
