"""Whether a saved run was configured like this one. Only then does a load restore an argument.

A manifest holds three signatures for each argument that may vary: of the value that the run began
with, of the one that the saving optimizer was given, and of the one that it had come to.
"""

import dataclasses
import inspect
import numbers
import warnings
import zlib
from collections.abc import Iterator, Mapping

from tfa_optreg.protocols import Value, is_step_function, is_variable
from tfa_optreg.saving.manifest import ArgumentKey, ArrayKey, SavedArray, SavedState
from tfa_optreg.step import schedules
from tfa_optreg.step.arguments import RATE_SCALE, SCHEDULE_START, STEERING, as_typed
from tfa_optreg.step.node import Node
from tfa_optreg.step.settings import RATE
from tfa_optreg.step.stepper import RuleStepper, Stepper


class Configuration:
    """That of one tree of optimizers. It is made together with the tree."""

    def __init__(self, root: Stepper) -> None:
        self._root = root
        self._as_made = self._present()
        self._as_run_began = dict(self._as_made)

    def signatures(self) -> dict[ArgumentKey, list[str]]:
        present = self._present()
        return {
            key: [self._as_run_began.get(key, given), given, present.get(key, given)]
            for key, given in self._given().items()
        }

    def restorable(self, saved: SavedState, with_weights: bool) -> SavedState:
        """The state without the arguments that were configured otherwise, and so must stay."""
        differing = self._differing(saved)
        if with_weights:
            differing |= self._rates_just_set()
        if with_weights and saved.signatures is None:
            differing |= self._lowered_rates(saved)
        arrays = {
            key: array for key, array in saved.arrays.items() if _argument_of(key) not in differing
        }
        for place, node in enumerate(self._root.tree()):
            start = ArrayKey(place, "change", SCHEDULE_START)
            count = ArrayKey(place, "count", "iterations")
            if (place, RATE) not in differing:
                arrays.setdefault(start, SavedArray.of(0.0))
                arrays.setdefault(ArrayKey(place, "change", RATE_SCALE), SavedArray.of(0.0))
            elif count in arrays and isinstance(node, Stepper):
                arrays[start] = arrays[count]  # Another schedule runs from its beginning.
            elif count in arrays and schedules.has_schedule(node):
                arrays[count] = SavedArray.of(0)  # A stock optimizer's follows nothing else.
        return dataclasses.replace(saved, arrays=arrays)

    def with_another_rate(self, saved: SavedState) -> list[Stepper]:
        """Those of our optimizers whose saved run had another."""
        differing = self._differing(saved)
        nodes = [node for place, node in enumerate(self._root.tree()) if (place, RATE) in differing]
        return [node for node in nodes if isinstance(node, Stepper)]

    def continue_run(self, saved: SavedState) -> None:
        """Notes that the saved run goes on here, so that its own program can resume it later."""
        differing = self._differing(saved)
        for key, (as_run_began, *_) in (saved.signatures or {}).items():
            if key not in differing:
                self._as_run_began[key] = as_run_began

    def _differing(self, saved: SavedState) -> set[ArgumentKey]:
        theirs = saved.signatures or {}
        return {key for key, own in self._given().items() if own not in theirs.get(key, [own])}

    def _rates_just_set(self) -> set[ArgumentKey]:
        """One that the user has set since the last step is meant for the weights to be loaded."""
        nodes = enumerate(self._root.tree())
        rules = [(place, node) for place, node in nodes if isinstance(node, RuleStepper)]
        return {(place, RATE) for place, rule in rules if rule.is_at(rule.count_at_new_rate)}

    def _lowered_rates(self, saved: SavedState) -> set[ArgumentKey]:
        """Without signatures: a run lowers its rate, so one above ours is another run's."""
        found = set()
        for place, node in enumerate(self._root.tree()):
            array = saved.arrays.get(ArrayKey(place, "argument", RATE))
            given = node.settings.values().get(RATE) if isinstance(node, Stepper) else None
            if array is not None and isinstance(given, float) and array.read() > 1.001 * given:
                found.add((place, RATE))
                warnings.warn(
                    f"The file's rate of {float(array.read()):g} is above the compiled {given:g}, "
                    "which is kept. To go on at the file's, set learning_rate.",
                    stacklevel=2,
                )
        return found

    def _given(self) -> dict[ArgumentKey, str]:
        """A stock optimizer forgets what it was given, so for it that is what it was made with."""
        found = dict(self._as_made)
        for place, node in enumerate(self._root.tree()):
            if isinstance(node, Stepper):
                values = node.settings.values()
                names = node.settings.varying()
                found |= {(place, name): _signature(node, name, values[name]) for name in names}
        return found

    def _present(self) -> dict[ArgumentKey, str]:
        found = {}
        for place, node in enumerate(self._root.tree()):
            if node.backend.in_v1_graph():  # No variable can be read there yet.
                continue
            if isinstance(node, Stepper):
                values = {name: node.arguments.present(name) for name in node.settings.varying()}
            else:
                values = {RATE: node.given_rate()}
            for name, value in values.items():
                number = node.backend.peek(value) if is_variable(value) else value
                found[place, name] = _signature(node, name, number)
        return found


def _argument_of(key: ArrayKey) -> ArgumentKey | None:
    if key.family not in ("argument", "change"):
        return None
    return key.place, RATE if key.name in STEERING else key.name


def _signature(node: Node, name: str, value: Value) -> str:
    """Always ten digits, so that the mean of several manifests is a manifest still."""
    facts = list(_facts("", value))
    if name == RATE and isinstance(node, Stepper):
        facts += _facts("total_steps", getattr(node.settings.rule, "total_steps", 0))
    text = " ".join(sorted(facts))
    return f"{zlib.crc32(text.encode()):010d}"


def _facts(path: str, value: Value) -> Iterator[str]:
    """Classes, and numbers other than 0. A later Keras may add a config key that is off."""
    if is_step_function(value):
        yield f"{path}={type(value).__name__}"
        value = _arguments_of(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _facts(f"{path}/{name}", part)
    elif isinstance(value, numbers.Real) and value:
        yield f"{path}={as_typed(value)}"


def _arguments_of(schedule: Value) -> Value:
    if inspect.isfunction(schedule):
        return schedule.__code__.co_consts
    try:
        return schedule.get_config()
    except (AttributeError, NotImplementedError):
        return getattr(schedule, "__dict__", {})
