"""Decides what a load does, as a pure function of plain data, and says what it leaves out.

docs/saving.md has the table of outcomes.
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfa_optreg.ops.libraries import Shape
from tfa_optreg.parts.paths import Pairs
from tfa_optreg.saving import identity
from tfa_optreg.saving.identity import Description
from tfa_optreg.saving.manifest import ArrayKey, SavedState
from tfa_optreg.step import packing
from tfa_optreg.step.options import TALLIES

_IF_NOTHING_WAS_UNFROZEN = (
    "If you unfroze nothing, check model.trainable_weights: Keras 3's load_model thaws attention "
    "layers and drops their LoRA. To keep those, build the model, compile it, and call "
    "load_weights."
)


# What the optimizer has now


class PresentArray(NamedTuple):
    """A variable of the state. Its key has no owner, since owners are indices of saved variables.

    Attributes:
        is_optional: Whether the rest can be restored without it.
    """

    key: ArrayKey
    shape: tuple[int, ...]
    is_optional: bool = False


@dataclasses.dataclass(frozen=True)
class PresentVariable:
    """A weight, and the state that it has.

    Attributes:
        link: The index of the saved variable that it is, if the file itself says so.
        fingerprint: In the weight's own type. None where it is not needed.
        is_trained: False for one that has state, but is frozen.
    """

    path: str
    description: Description
    link: int | None = None
    fingerprint: np.ndarray | None = None
    arrays: Sequence[PresentArray] = ()
    is_trained: bool = True


@dataclasses.dataclass(frozen=True)
class PresentState:
    """A tree of optimizers.

    Attributes:
        variables: Those that have state.
        others: The model's other variables. They are listed so that their saved slots are not
            matched by name to a variable that looks like them.
        shared: The slots that are common to all variables.
    """

    kinds: Sequence[str]
    variables: Sequence[PresentVariable]
    others: Sequence[PresentVariable] = ()
    shared: Sequence[PresentArray] = ()
    knows_model: bool = True


# The plan


class Fit(enum.Enum):
    """How a saved state compares with the present variables."""

    SAME = enum.auto()
    LAYERS_FROZEN_SINCE = enum.auto()
    LAYERS_UNFROZEN_SINCE = enum.auto()
    NO_SLOTS_FIT = enum.auto()
    ANOTHER_OPTIMIZER = enum.auto()


class Match(NamedTuple):
    """A present variable and the saved one whose state it gets, by their indices."""

    present: int
    saved: int


@dataclasses.dataclass(frozen=True)
class LoadPlan:
    """What to restore. All other slots start fresh.

    Attributes:
        shared: The shared slots to restore.
        changed: Present variables that were saved, but whose weights have changed on the way.
        dropped_variables: How many saved variables are not trained here.
        dropped_slots: Saved slots of matched variables that this optimizer does not have.
        rests_on_names: Whether some matches have only their names and order to speak for them.
    """

    fit: Fit
    matches: Sequence[Match] = ()
    shared: Sequence[ArrayKey] = ()
    changed: Sequence[int] = ()
    dropped_variables: int = 0
    dropped_slots: Sequence[str] = ()
    rests_on_names: bool = False

    @property
    def restores_step_count(self) -> bool:
        return self.fit in (Fit.SAME, Fit.LAYERS_FROZEN_SINCE)

    @property
    def restores_arguments(self) -> bool:
        return self.fit is Fit.SAME


def plan_load(saved: SavedState, present: PresentState, with_weights: bool) -> LoadPlan:
    """`with_weights` says that the weights have just been loaded from the same file."""
    if saved.is_foreign_to(present.kinds):
        return LoadPlan(Fit.ANOTHER_OPTIMIZER)
    if not saved.variables:  # It was saved before the first step.
        return LoadPlan(Fit.SAME, shared=_fitting_shared_slots(saved, present))

    certain, by_name = _identify(saved, present)
    # After a load of the weights, other values mean that the weight was changed on the way, and
    # its slots are stale. Without one, the weights may simply be still to come.
    changed = by_name if with_weights else {}
    pairs = certain if with_weights else certain | by_name
    matches = _with_fitting_slots(saved, present, pairs)

    found = certain | by_name
    trained = [index for index, variable in enumerate(present.variables) if variable.is_trained]
    dropped = 0 if saved.awaits_variables else len(saved.variables) - len(found)
    if any(index not in found for index in trained):
        fit = Fit.LAYERS_UNFROZEN_SINCE
    elif not matches and not changed:
        fit = Fit.NO_SLOTS_FIT
    elif dropped:
        fit = Fit.LAYERS_FROZEN_SINCE
    else:
        fit = Fit.SAME
    return LoadPlan(
        fit,
        matches,
        shared=_fitting_shared_slots(saved, present) if matches else (),
        changed=sorted(changed),
        dropped_variables=dropped,
        dropped_slots=_dropped_slots(saved, present, matches),
        rests_on_names=bool(by_name) and not with_weights,
    )


def linked_matches(saved: SavedState, present: PresentState) -> list[Match]:
    """The matches that the file's own links give, for variables that are made after a load."""
    if saved.is_foreign_to(present.kinds):
        return []
    return _with_fitting_slots(saved, present, _links(present.variables))


# Which variable is which


def recognize(saved: SavedState, variables: Sequence[PresentVariable], in_model: bool) -> Pairs:
    """The pairs that are certain, by the file's links or by the weights' values."""
    links = _links(variables)
    if saved.fingerprints is None:
        return links
    prints = {
        index: variable.fingerprint
        for index, variable in enumerate(variables)
        if variable.fingerprint is not None and index not in links
    }
    all_saved = dict(enumerate(saved.variables))
    return identity.pair_by_value(
        all_saved, saved.fingerprints, _descriptions(variables), prints, links, in_model
    )


def _identify(saved: SavedState, present: PresentState) -> tuple[Pairs, Pairs]:
    """The certain pairs, and further ones by names and order.

    Names count only if they leave nothing over on either side. Otherwise a layer that was unfrozen
    since could take the state of one like it that was frozen since.
    """
    recognized = recognize(saved, [*present.variables, *present.others], present.knows_model)
    certain = {
        index: found for index, found in recognized.items() if index < len(present.variables)
    }
    if saved.fingerprints is None or certain != recognized:
        return certain, {}
    all_saved = dict(enumerate(saved.variables))
    all_present = _descriptions(present.variables)
    order = identity.trusted_order(all_saved, all_present, certain, present.knows_model)
    taken = set(certain.values())
    rest_of_saved = {index: each for index, each in all_saved.items() if index not in taken}
    rest_of_present = {index: each for index, each in all_present.items() if index not in certain}
    by_name = identity.pair_by_name(rest_of_saved, rest_of_present, order)
    leaves_nothing_over = len(by_name) == len(rest_of_saved) == len(rest_of_present)
    return certain, by_name if leaves_nothing_over else {}


def _links(variables: Sequence[PresentVariable]) -> Pairs:
    return {index: each.link for index, each in enumerate(variables) if each.link is not None}


def _descriptions(variables: Sequence[PresentVariable]) -> identity.Descriptions:
    return {index: variable.description for index, variable in enumerate(variables)}


# Which arrays fit


def _with_fitting_slots(saved: SavedState, present: PresentState, pairs: Pairs) -> list[Match]:
    """A variable gets all of its slots, or none."""
    matches = []
    for index, owner in pairs.items():
        needed = [array for array in present.variables[index].arrays if not array.is_optional]
        if all(_can_be_restored(array, present.variables[index], saved, owner) for array in needed):
            matches.append(Match(index, owner))
    return matches


def _can_be_restored(
    array: PresentArray, variable: PresentVariable, saved: SavedState, owner: int
) -> bool:
    as_it_is = saved.arrays.get(array.key.owned_by(owner))
    if as_it_is is not None:
        return as_it_is.shape == array.shape
    # It may have been saved under another `state_dtype`.
    place = array.key.place
    stored = {key: each.shape for key, each in saved.arrays_of(owner).items()}
    saved_shapes = _slot_shapes(stored, place)
    present_shapes = _slot_shapes({each.key: each.shape for each in variable.arrays}, place)
    names = packing.slots_in(array.key.name)
    return all(saved_shapes.get(name) == present_shapes[name] for name in names)


def _slot_shapes(arrays: Mapping[ArrayKey, Shape], place: int) -> dict[str, Shape]:
    """The shapes that one optimizer's slots for a variable have once they are unpacked."""
    shapes = {key.name: shape for key, shape in arrays.items() if key.place == place}
    for each in packing.from_names(list(shapes)):
        shapes |= dict.fromkeys(each.slot_names, shapes[each.name])
    return shapes


def _fitting_shared_slots(saved: SavedState, present: PresentState) -> list[ArrayKey]:
    saved_too = [array for array in present.shared if array.key in saved.arrays]
    return [array.key for array in saved_too if saved.arrays[array.key].shape == array.shape]


def _dropped_slots(saved: SavedState, present: PresentState, matches: Sequence[Match]) -> list[str]:
    dropped: set[str] = set()
    for match in matches:
        present_keys = [array.key for array in present.variables[match.present].arrays]
        dropped |= _slot_names(list(saved.arrays_of(match.saved))) - _slot_names(present_keys)
    return sorted(dropped - set(TALLIES))


def _slot_names(keys: Sequence[ArrayKey]) -> set[str]:
    return {name for key in keys for name in packing.slots_in(key.name)}


# What the plan does not restore, in words


def warning_for(plan: LoadPlan, saved: SavedState, present: PresentState) -> str | None:
    """None if there is nothing to warn about."""
    findings = _findings(plan, saved, present)
    if not findings:
        return None
    sentences = [f"Loading the state of {present.kinds[0]}: {'; '.join(findings)}."]
    if not plan.restores_step_count:
        sentences.append("The step count and rate are as configured.")
    elif not plan.restores_arguments:
        sentences.append("The rate is as configured.")
    if plan.fit is Fit.LAYERS_UNFROZEN_SINCE:
        sentences.append(_IF_NOTHING_WAS_UNFROZEN)
    return " ".join(sentences)


def _findings(plan: LoadPlan, saved: SavedState, present: PresentState) -> list[str]:
    if plan.fit is Fit.ANOTHER_OPTIMIZER:
        saver = " over ".join(saved.kinds or ["another optimizer, or for other variables"])
        return [f"it was saved by {saver}, so all state starts fresh"]
    findings = []
    if plan.rests_on_names and not present.knows_model:
        findings.append(
            "the weights are not those that it was saved with, so their names and order identify it"
        )
    if saved.variables:
        for reason, paths in _fresh_paths(plan, present).items():
            findings.append(f"{len(paths)} variables {reason}, and start fresh: {paths[:5]}")
    if plan.dropped_variables:
        findings.append(
            f"the state of {plan.dropped_variables} variables that are not trained here is dropped"
        )
    if plan.dropped_slots:
        findings.append(f"the slots {list(plan.dropped_slots)} are not used here, and are dropped")
    return findings


def _fresh_paths(plan: LoadPlan, present: PresentState) -> dict[str, list[str]]:
    """The trained variables that get no saved slots, by the reason."""
    restored = {match.present for match in plan.matches}
    by_reason: dict[str, list[str]] = {}
    for index, variable in enumerate(present.variables):
        if variable.is_trained and index not in restored:
            reason = "have changed since" if index in plan.changed else "have none that fits"
            by_reason.setdefault(reason, []).append(variable.path)
    return by_reason
