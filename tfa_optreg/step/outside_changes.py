"""Notices weights that something else has changed, and starts their copies from the new values.

Lookahead's slow weights, an average or a schedule-free rule's z would otherwise pull them back.

A compiled step pays nothing for this. Wherever Python has control, `mark` notes where the optimizer
has left each weight, and `notice` compares. A mark holds until the optimizer's next step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import weakref
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable, is_variable
from tfa_optreg.step.node import Node
from tfa_optreg.step.options import RANDOM_STREAM
from tfa_optreg.step.param import Param
from tfa_optreg.step.state import Purpose, StateVariable, fingerprint
from tfa_optreg.transforms.applied import kept_norms

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend, Sampler
    from tfa_optreg.step.stepper import Stepper

# Clipping or normalizing the weights at each step is a part of training, which an average must
# outlast. Such a change is smaller than this share of the weight.
_SMALL_CHANGE = 0.1

# Fetching this many elements takes less time than the operations that pick a few on the device.
_CHEAP_TO_FETCH = 2**16


class _Point(NamedTuple):
    """One value of a weight. Its checksum, where that was worth taking, covers every element."""

    fingerprint: Array
    checksum: int | None = None


@dataclasses.dataclass
class _Mark:
    """What is known of one weight since the optimizer's latest step.

    Attributes:
        points: The values that its copies belong to, such as the trained and the averaged one.
        of_copy: The fingerprint of one copy. If that has changed too, all the state was replaced.
        earlier: The mark from before an outside change, for a program that puts the weight back.
        earlier_state: The variables that the change has restarted, with their values until then.
    """

    count: Array
    points: list[_Point]
    of_copy: Array
    writes: int | None
    earlier: _Mark | None = None
    earlier_state: Sequence[tuple[Variable, np.ndarray]] = ()


class _Sampled(NamedTuple):
    """The fingerprints of all weights, and then of their copies, that one call has taken."""

    keys: list[Hashable]
    sampler: Sampler
    fingerprints: np.ndarray


@dataclasses.dataclass
class _Marks:
    by_key: dict[Hashable, _Mark] = dataclasses.field(default_factory=dict)
    counts_at_changes: set[int] = dataclasses.field(default_factory=set)  # The latest two.
    after_step: _Sampled | None = None


class _Copied(NamedTuple):
    """A weight, its copies, and the other state that starts afresh together with those."""

    weight: Variable
    copies: list[Variable]
    dependent: list[tuple[Node, StateVariable]]

    @property
    def first_copy(self) -> Variable:
        """KeepNorm keeps only a norm, which then stands for a copy."""
        return self.copies[0] if self.copies else self.dependent[0][1].variable


# By the outermost stepper of each tree that keeps copies.
_marks: weakref.WeakKeyDictionary[Stepper, _Marks] = weakref.WeakKeyDictionary()


def watch(root: Stepper) -> None:
    """Makes a tree known to `changing`, if it keeps copies that eager code can read."""
    if not root.is_inner and not root.backend.in_v1_graph() and _copied(root):
        _marks.setdefault(root, _Marks())


def mark(root: Stepper, also: Mapping[Hashable, np.ndarray] | None = None) -> None:
    """Notes that the copies belong to the present weights, and `also` to these fingerprints."""
    if not _can_look(root):
        return
    count = root.present_count()
    for key, copied in _copied(root).items():
        _marks[root].by_key[key] = new = _new_mark(root.backend, copied, count)
        if also and key in also:
            new.points.append(_Point(also[key].astype(ops.dtype(copied.weight)).astype("float32")))


def notice(root: Stepper, is_between_steps: bool = False) -> None:
    """Restarts the copies of any weight that has changed since its mark, and marks all."""
    if _can_look(root) and _has_run(root):
        written = {key: each for key, each in _copied(root).items() if _is_written(root, key, each)}
        _compare(root, written, spares_small=is_between_steps, is_thorough=False)


@contextlib.contextmanager
def stepping(root: Stepper) -> Iterator[None]:
    """A scope for one step of a loop of the user's."""
    if not _is_as_the_step_left_it(root):
        notice(root, is_between_steps=True)
    yield
    if _can_look(root):
        _mark_after_step(root)


@contextlib.contextmanager
def own_move(root: Stepper) -> Iterator[None]:
    """A scope in which the optimizer itself puts other values into the weights, as averages."""
    if not _can_look(root):
        yield
        return
    copied = _copied(root)
    _compare(root, copied, spares_small=False, is_thorough=False)
    yield
    for key, each in copied.items():
        known = _marks[root].by_key[key]
        new = _new_mark(root.backend, each, known.count)
        # The first is the trained value. The latest few cover any nesting of swaps.
        known.points = [known.points[0], *known.points[1:][-2:], *new.points]
        known.of_copy = new.of_copy


@contextlib.contextmanager
def changing(variables: Iterable[Variable] | None) -> Iterator[None]:
    """A scope in which something else may change these variables, or with None any variable."""
    roots = [root for root in _marks if _can_look(root) and _has_run(root)]
    changed = None if variables is None else list(filter(is_variable, variables))

    def compare_all() -> None:
        for root in roots:
            root.host.sync(root.surroundings.model())
            copied = _copied(root)
            if changed is not None:
                keys = set(map(root.backend.key, changed))
                copied = {key: each for key, each in copied.items() if key in keys}
            _compare(root, copied, spares_small=False, is_thorough=True)

    compare_all()
    try:
        yield
    finally:
        compare_all()


def _can_look(root: Stepper) -> bool:
    return root in _marks and not root.is_inner and root.backend.is_eager()


def _has_run(root: Stepper) -> bool:
    """If not, a program may have assigned its `variables`, and the weights for those come next."""
    return root.has_stepped or bool(_marks[root].by_key)


def _is_written(root: Stepper, key: Hashable, copied: _Copied) -> bool:
    """False only where the framework can tell. Then a step need not wait for its device."""
    known = _marks[root].by_key.get(key)
    writes = root.backend.writes_to(copied.weight)
    return known is None or writes is None or writes != known.writes


# All weights in one call, since a loop of the user's pays for a look at each step


def _is_as_the_step_left_it(root: Stepper) -> bool:
    left = _marks[root].after_step if _can_look(root) else None
    return left is not None and np.array_equal(left.sampler(), left.fingerprints)


def _mark_after_step(root: Stepper) -> None:
    backend, marks, copied = root.backend, _marks[root], _copied(root)
    weights = [each.weight for each in copied.values()]
    copies = [each.first_copy for each in copied.values()]
    keys = [*copied, *map(id, copies)]
    if marks.after_step is not None and marks.after_step.keys == keys:
        sampler: Sampler | None = marks.after_step.sampler
    else:
        sampler = backend.sampler([*weights, *copies], fingerprint) if copied else None
    if sampler is None:
        mark(root)
        return
    marks.after_step = _Sampled(keys, sampler, sampler())
    of_weights, of_copies = np.split(marks.after_step.fingerprints, 2)
    count = backend.numpy(root.iterations)
    for key, of_weight, of_copy in zip(copied, of_weights, of_copies, strict=True):
        marks.by_key[key] = _Mark(count, [_Point(of_weight)], of_copy, writes=None)


# Comparing


def _compare(
    root: Stepper, copied: Mapping[Hashable, _Copied], spares_small: bool, is_thorough: bool
) -> None:
    """Afterwards each of these weights has a mark that holds, and copies that belong to it."""
    if not copied:
        return
    backend, marks = root.backend, _marks[root]
    count = int(backend.numpy(root.iterations))
    follows_every_step = count - 1 in marks.counts_at_changes
    changed = {}
    for key, each in copied.items():
        point = _point(backend, each.weight, is_thorough)
        known = marks.by_key.get(key)
        if known is None or int(backend.numpy(known.count)) != count:  # It has stepped since.
            marks.by_key[key] = _new_mark(backend, each, count, point)
        elif _has_point(backend, known, point):
            continue
        elif known.earlier is not None and _has_point(backend, known.earlier, point):
            _undo_restart(backend, known)
            marks.by_key[key] = known.earlier
        elif _is_replaced_with_its_state(backend, known, each):
            marks.by_key[key] = _new_mark(backend, each, count, point)
        else:
            marks.counts_at_changes = {count - 1, count} if follows_every_step else {count}
            may_be_training = spares_small or follows_every_step
            if may_be_training and _is_near(backend, known.points[-1], point):
                known.points = [known.points[0], point]
            else:
                changed[key] = point
    if changed:
        _restart(root, changed)


def _is_replaced_with_its_state(backend: Backend, known: _Mark, copied: _Copied) -> bool:
    return not _are_equal(backend, known.of_copy, _fingerprint(backend, copied.first_copy))


def _has_point(backend: Backend, known: _Mark, point: _Point) -> bool:
    """A point that matches gains the checksum, if it had none."""
    for index, own in enumerate(known.points):
        checksums = {own.checksum, point.checksum} - {None}
        if len(checksums) < 2 and _are_equal(backend, own.fingerprint, point.fingerprint):
            known.points[index] = _Point(own.fingerprint, next(iter(checksums), None))
            return True
    return False


def _are_equal(backend: Backend, one: Array, other: Array) -> bool:
    return np.array_equal(backend.numpy(one), backend.numpy(other), equal_nan=True)


def _is_near(backend: Backend, old: _Point, new: _Point) -> bool:
    before, after = backend.numpy(old.fingerprint), backend.numpy(new.fingerprint)
    return bool(np.linalg.norm(after - before) <= _SMALL_CHANGE * np.linalg.norm(before))


def _fingerprint(backend: Backend, variable: Variable) -> Array:
    """It stays on the device, where that can spare a wait."""
    is_small = math.prod(ops.shape(variable)) <= _CHEAP_TO_FETCH
    if is_small and backend.writes_to(variable) is None:
        return fingerprint(backend.numpy(variable))
    return fingerprint(backend.read(backend.copies(variable)[0]))


def _point(backend: Backend, weight: Variable, is_thorough: bool) -> _Point:
    checksum = zlib.crc32(backend.numpy(weight).tobytes()) if is_thorough else None
    return _Point(_fingerprint(backend, weight), checksum)


def _new_mark(
    backend: Backend, copied: _Copied, count: Array, point: _Point | None = None
) -> _Mark:
    points = [point or _point(backend, copied.weight, is_thorough=False)]
    of_copy = _fingerprint(backend, copied.first_copy)
    return _Mark(count, points, of_copy, backend.writes_to(copied.weight))


# Restarting


def _restart(root: Stepper, changed: Mapping[Hashable, _Point]) -> None:
    backend, by_key, all_copied = root.backend, _marks[root].by_key, _copied(root)
    # What the copies share, such as the weights of a schedule-free mean, serves any that remain.
    shared = _shared_state(root) if len(changed) == len(all_copied) else []
    for key, point in changed.items():
        copied, known = all_copied[key], by_key[key]
        dependent = copied.dependent + shared
        shared = []  # The first weight's mark keeps their earlier values.
        variables = [*copied.copies, *(listed.variable for _, listed in dependent)]
        state = known.earlier_state or [(each, backend.numpy(each)) for each in variables]
        for node, listed in dependent:
            node.reset([listed])
        for copy in copied.copies:
            backend.fill(copy, copied.weight)
        by_key[key] = _new_mark(backend, copied, known.count, point)
        by_key[key].earlier = known.earlier or known
        by_key[key].earlier_state = state


def restart_rule(stepper: Stepper) -> None:
    """Starts a rule that keeps copies afresh, from the present weights."""
    copied = [param for param in stepper.state.params() if _has_copies(param)]
    if stepper.inners or not copied or stepper not in _pulling_back(stepper):
        return
    slots = [slot for each in copied for name, slot in each.slots.items() if name != RANDOM_STREAM]
    for variable in [*slots, *(listed.variable for _, listed in _shared_state(stepper))]:
        stepper.state.reset(variable)


def _has_copies(param: Param) -> bool:
    return not param.slots.keys().isdisjoint(param.weight_copies)


def _undo_restart(backend: Backend, known: _Mark) -> None:
    for variable, value in known.earlier_state:
        backend.set_value(variable, value)


# Finding the copies


def _copied(root: Stepper) -> dict[Hashable, _Copied]:
    """The weights of which any optimizer in the tree keeps a copy, by their keys."""
    found: dict[Hashable, _Copied] = {}

    def entry_for(weight: Variable) -> _Copied:
        return found.setdefault(root.backend.key(weight), _Copied(weight, [], []))

    for stepper in _pulling_back(root):
        for param in stepper.state.params():
            copies = [name for name in param.weight_copies if name in param.slots]
            others = [name for name in param.slots if name not in (*copies, RANDOM_STREAM)]
            if copies:
                entry = entry_for(param.variable)
                entry.copies.extend(param.slots[name] for name in copies)
                entry.dependent.extend((stepper, _slot(n, param.slots[n])) for n in others)
    for stepper in root.steppers():
        for param in stepper.state.params():
            for name in kept_norms(param.formula.transforms):
                entry_for(param.variable).dependent.append(
                    (stepper, _slot(name, param.slots[name]))
                )
    for node in root.tree():
        for listed in node.ema_averages() if node.has_averages() else ():
            if listed.owner is not None:
                entry_for(listed.owner).copies.append(listed.variable)
    return found


def _pulling_back(root: Stepper) -> list[Stepper]:
    """A rule that measures, as Prodigy does, keeps a copy only to tell how far it has come."""
    return [stepper for stepper in root.steppers() if not stepper.rule_defines("measure")]


def _shared_state(root: Stepper) -> list[tuple[Node, StateVariable]]:
    found: list[tuple[Node, StateVariable]] = []
    for stepper in _pulling_back(root):
        variables = stepper.state.shared()
        names = [slot.name for slot in stepper.settings.rule.shared_slots()]
        found += [(stepper, _slot(name, variables[name])) for name in names if name in variables]
    return found


def _slot(name: str, variable: Variable) -> StateVariable:
    return StateVariable(Purpose.SLOT, name, variable)
