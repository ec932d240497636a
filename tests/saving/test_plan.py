"""The plan for a load, against the table of outcomes in docs/saving.md. It needs no Keras."""

import dataclasses
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from tfa_optreg.saving import identity, manifest
from tfa_optreg.saving.manifest import ArrayKey, SavedArray, SavedState
from tfa_optreg.saving.plan import (
    Fit,
    Match,
    PresentArray,
    PresentState,
    PresentVariable,
    linked_matches,
    plan_load,
    warning_for,
)
from tfa_optreg.step.state import FINGERPRINT_SIZE

pytestmark = pytest.mark.once

SHAPE = (32, 64)
ADAM = {"m": SHAPE, "v": SHAPE}
D = ArrayKey(0, "slot", "d")


def fingerprint(values):
    """Each text stands for a weight with values of its own."""
    random = np.random.RandomState(zlib.crc32(values.encode()))
    return random.normal(size=FINGERPRINT_SIZE).astype("float32")


def described(layers):
    return identity.describe([f"{layer}/kernel" for layer in layers], [SHAPE] * len(layers))


def unread(shape):
    return SavedArray(shape, read=lambda: pytest.fail("A plan needs no array's values."))


def saved(layers, kind="Adam", slots=ADAM):
    """`layers` maps each layer's name to the values of its kernel."""
    arrays = {D: unread(())}
    for owner in range(len(layers)):
        arrays |= {ArrayKey(0, "slot", name, owner): unread(shape) for name, shape in slots.items()}
    prints = np.array([fingerprint(values) for values in layers.values()])
    return SavedState(arrays, [kind], described(layers), prints)


def present(layers, frozen=(), slots=ADAM, **more):
    arrays = [PresentArray(ArrayKey(0, "slot", name), shape) for name, shape in slots.items()]
    arrays.append(PresentArray(ArrayKey(0, "slot", "own_steps"), (), is_optional=True))
    variables, others = [], []
    for (layer, values), description in zip(layers.items(), described(layers), strict=True):
        variable = PresentVariable(f"{layer}/kernel", description, fingerprint=fingerprint(values))
        if layer in frozen:
            others.append(variable)
        else:
            variables.append(dataclasses.replace(variable, arrays=arrays))
    return PresentState(["Adam"], variables, others, [PresentArray(D, ())], **more)


# A model, and the same one after its automatic names have shifted.
THEN = {"dense": "a", "dense_1": "b"}
NOW = {"dense_7": "a", "dense_8": "b"}

# For the first words of each row: what was saved, what is present, and the matches to expect.
ROWS = {
    "the same variables": (saved(THEN), present(NOW), [(0, 0), (1, 1)]),
    "more": (saved(THEN), present(NOW, frozen=["dense_7"]), [(0, 1)]),
    "fewer": (saved({"dense_1": "b"}), present(NOW), [(1, 0)]),
    "the same, but": (saved(THEN), present(NOW | {"dense_7": "merged"}), [(1, 1)]),
    "none has all": (saved(THEN, slots={"m": SHAPE}), present(NOW), []),
    "another optimizer's": (saved(THEN, kind="LAMB"), present(NOW), []),
}


def table():
    """The rows of the manual's table, as lists of cells."""
    page = (Path(__file__).parents[2] / "docs/saving.md").read_text(encoding="utf-8")
    lines = page.partition("## When the variables differ")[2].partition("\n## ")[0].splitlines()
    _, _, *rows = [line.strip("|").split("|") for line in lines if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows]


@pytest.mark.parametrize("row", table(), ids=lambda row: row[0][:20])
def test_the_table_of_outcomes(row):
    case, slots, step_count, rate = row
    if case == "damaged":  # Reading raises, so it never comes to a plan.
        with pytest.raises(RuntimeError, match="damaged"):
            manifest.read([SavedArray.of(np.frombuffer(b'{"kinds":', "uint8"))])
        return
    ((then, now, matches),) = [ROWS[start] for start in ROWS if case.startswith(start)]
    plan = plan_load(then, now, with_weights=True)
    assert sorted(plan.matches) == matches
    assert plan.restores_step_count == step_count.startswith("restored")
    assert plan.restores_arguments == rate.startswith("restored")
    assert (warning_for(plan, then, now) is not None) == ("with a warning" in slots)
    assert list(plan.shared) == ([D] if matches else [])


def test_values_count_before_names_and_order():
    swapped = present({"dense": "b", "dense_1": "a"})
    assert sorted(plan_load(saved(THEN), swapped, True).matches) == [(0, 1), (1, 0)]


@pytest.mark.parametrize("knows_model", [True, False])
def test_names_count_where_the_weights_are_still_to_come(knows_model):
    then, now = saved(THEN), present({"dense_7": "x", "dense_8": "y"}, knows_model=knows_model)
    plan = plan_load(then, now, with_weights=False)
    assert (plan.fit, sorted(plan.matches)) == (Fit.SAME, [(0, 0), (1, 1)])
    assert (warning_for(plan, then, now) is None) == knows_model


def test_an_unfrozen_layer_never_takes_the_state_of_a_frozen_one_like_it():
    plan = plan_load(saved({"dense": "a"}), present(NOW, frozen=["dense_7"]), with_weights=False)
    assert (plan.fit, list(plan.matches)) == (Fit.LAYERS_UNFROZEN_SINCE, [])


@pytest.mark.parametrize(
    ("then", "now", "fits"),
    [
        ({"v+m": SHAPE}, ADAM, True),
        (ADAM, {"m@int8": SHAPE, "m@range": (32, 1), "v@bfloat16": SHAPE}, True),
        ({"m@int8": SHAPE, "m@range": (32, 1), "v": SHAPE}, {"v+m": SHAPE}, True),
        ({"m": SHAPE}, {"v+m": SHAPE}, False),
        ({"m": SHAPE, "v": ()}, {"v+m": SHAPE}, False),
        ({"m": SHAPE, "v": ()}, ADAM, False),
    ],
)
def test_a_variable_gets_all_of_its_slots_in_any_packing_or_none(then, now, fits):
    plan = plan_load(saved(THEN, slots=then), present(NOW, slots=now), with_weights=True)
    assert (plan.fit, len(plan.matches)) == ((Fit.SAME, 2) if fits else (Fit.NO_SLOTS_FIT, 0))
    assert not plan.dropped_slots


def test_a_slot_that_is_not_used_here_is_named():
    then, now = saved(THEN, slots=ADAM | {"vhat": SHAPE}), present(NOW)
    plan = plan_load(then, now, with_weights=True)
    assert plan.fit is Fit.SAME
    assert "the slots ['vhat'] are not used here" in warning_for(plan, then, now)


def test_a_link_counts_before_values_but_not_for_another_optimizer():
    now = present({"dense": "a"})
    now = dataclasses.replace(now, variables=[dataclasses.replace(now.variables[0], link=1)])
    assert plan_load(saved(THEN), now, with_weights=False).matches == [Match(0, 1)]
    assert linked_matches(saved(THEN), now) == [Match(0, 1)]
    assert linked_matches(saved(THEN, kind="LAMB"), now) == []


def test_a_later_format_is_named_whatever_its_manifest_holds():
    later = manifest.as_array({"tfa_optreg_format": manifest.FORMAT + 1, "entries": {}})
    with pytest.raises(RuntimeError, match="needs a later tfa_optreg"):
        manifest.read([SavedArray.of(later)])


def test_planning_imports_no_framework():
    program = (
        "import sys, tests.saving.test_plan\n"
        "assert not {'keras', 'tf_keras', 'tensorflow', 'jax', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
