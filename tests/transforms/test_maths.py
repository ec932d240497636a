"""What each transform computes, on every rule."""

import inspect

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.oracles import problem
from tests.rules import test_oracles as oracles
from tests.support import HOSTS, RULES, assert_close, assert_same, make, values
from tfa_optreg import transforms

MAIN = HOSTS[0]
QUICK = ("Adam", "AdamW", "LAMB", "Muon", "NovoGrad", "ScheduleFreeAdamW")
EVERY_RULE = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in RULES]
NOT_PROJECTED = {
    "AdagradDA",
    "Auto",
    "ConditionalGradient",
    "Ftrl",
    "MADGRAD",
    "Prodigy",
    "ProximalAdagrad",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
}
pytestmark = pytest.mark.filterwarnings("ignore:This AdamW takes")


def normal(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape).astype("float32")


def rate_for(name, rate=0.1):
    has_rate = "learning_rate" in inspect.signature(RULES[name]).parameters
    return {"learning_rate": rate} if has_rate else {}


def after(steps, name, start=None, path="dense/kernel", host=MAIN, **arguments):
    """One matrix after steps whose gradients do not depend on it."""
    start = normal(6, 8) if start is None else start
    weight = support.variable(host, start, path)
    if name == "AdagradDA":  # No decay could reach it, so it refuses one.
        arguments.pop("weight_decay", None)
    optimizer = make(name, host, **rate_for(name) | arguments)
    for step in range(steps):
        support.step(optimizer, [normal(*start.shape, seed=step + 1)], [weight])
    return support.as_numpy(weight)


RECORDED = [pair for pair in problem.load("transforms") if pair[0]["class"] != "SAM"]


@pytest.mark.parametrize(
    ("host", "is_by_xla"),
    [
        *(pytest.param(host, False, id=host) for host in HOSTS),
        pytest.param(MAIN, True, id="xla", marks=[support.needs_tensorflow, pytest.mark.slow]),
    ],
)
@pytest.mark.parametrize(("case", "expected"), RECORDED, ids=map(str, range(len(RECORDED))))
def test_recorded_trajectory(host, is_by_xla, case, expected):
    (given,) = case["arguments"]["transforms"]
    if isinstance(given, dict) and given["name"] == "AdaptiveClip":  # The problem has no head.
        given = given | {"only": ".*"}
    optimizer = oracles.make(host, case["class"], case["arguments"] | {"transforms": [given]})
    with support.by_xla(is_by_xla):
        oracles.assert_follows(oracles.trajectory(host, optimizer), expected, 1e-3)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "AdaBelief"])
def test_cautious_equals_the_argument_that_has_an_oracle(name):
    flagged = after(6, name, cautious=True, weight_decay=0.05)
    assert_close([after(6, name, transforms="Cautious", weight_decay=0.05)], [flagged])
    assert abs(flagged - after(6, name, weight_decay=0.05)).max() > 0.01


def test_cautious_does_not_count_a_move_that_rounding_hides_as_uphill():
    gradient = np.float32([1.0] + [1e-5] * 999)
    weight = support.variable(MAIN, np.ones(1000, "float32"))
    support.step(make("SGD", MAIN, learning_rate=1e-3, transforms="Cautious"), [gradient], [weight])
    assert_close(values([weight]), [1 - 1e-3 * gradient], 1e-6)


def test_a_weight_hooks_slots_change_once_a_step_under_a_schedule_free_rule():
    class Counting(tfa.Transform):
        def slots(self):
            return [tfa.Slot("calls", ())]

        def on_weight(self, weight, context):
            return weight, {"calls": context.state["calls"] + 1}

    weight = support.variable(MAIN, normal(3))
    optimizer = make("ScheduleFreeSGD", MAIN, transforms=Counting)
    support.step(optimizer, [normal(3)], [weight])
    assert support.as_numpy(optimizer.get_slot(weight, "Counting_calls")) == 1


class Watching(tfa.Transform):
    """It has every method, so the step is taken in parts, but it changes nothing."""

    def on_gradient(self, value, context):
        return value, {}

    on_decay = on_move = on_weight = on_gradient


@pytest.mark.parametrize("name", EVERY_RULE)
@pytest.mark.grid
def test_a_step_in_parts_adds_up_to_the_plain_one(name):
    arguments = {"weight_decay": 0.2}
    if "l1_regularization_strength" in inspect.signature(RULES[name]).parameters:
        arguments["l1_regularization_strength"] = 2.0
    assert_close([after(5, name, transforms=Watching, **arguments)], [after(5, name, **arguments)])


def test_a_subclass_that_decays_in_its_own_way_keeps_it_in_parts():
    class TwiceDecayed(RULES["Muon"]):
        def update(self, weight, gradient, state, step):
            moved, slots = super().update(weight, gradient, state, step)
            return moved - self.weight_decay * weight, slots

    tfa.register_optimizer(TwiceDecayed)

    def stepped(**arguments):
        optimizer = tfa.create_optimizer("TwiceDecayed", host=MAIN, weight_decay=0.1, **arguments)
        weight = support.variable(MAIN, normal(6, 8), "dense/kernel")
        support.step(optimizer, [normal(6, 8, seed=1)], [weight])
        return values([weight])

    assert_close(stepped(transforms=Watching), stepped())


@pytest.mark.parametrize("name", EVERY_RULE)
@pytest.mark.grid
@pytest.mark.filterwarnings("ignore:CautiousDecay has no effect")
def test_cautious_decay_spares_just_the_weights_that_move_outward(name):
    def last_step(decay, **arguments):
        """The weight before and after a third step, in which alone there is this decay."""
        late = support.library(MAIN).optimizers.schedules.PiecewiseConstantDecay([1], [0.0, decay])
        return after(2, name, weight_decay=0.0), after(3, name, weight_decay=late, **arguments)

    before, undecayed = last_step(0.0)
    _, cautious = last_step(0.5, transforms="CautiousDecay")
    _, decayed = last_step(0.5, transforms=Watching)
    outward = (undecayed - before) * before > 0
    assert outward.any() and not outward.all()
    if name in ("LAMB", "Adafactor"):  # Their step's length depends on the decay of all elements.
        ratios = (cautious - before)[outward] / (undecayed - before)[outward]
        np.testing.assert_allclose(ratios, ratios[0], rtol=2e-3)
        assert abs(cautious - decayed).max() > 0.01
    else:
        assert (decayed != undecayed).any() or name == "AdagradDA"  # No decay reaches that one.
        assert_close([cautious], [np.where(outward, undecayed, decayed)], 1e-6)


@pytest.mark.parametrize("name", EVERY_RULE)
@pytest.mark.grid
def test_keep_norm_holds_under_any_rule_and_decay(name):
    kept = after(4, name, weight_decay=0.1, transforms=[transforms.KeepNorm(only="."), "Cautious"])
    np.testing.assert_allclose(np.linalg.norm(kept), np.linalg.norm(normal(6, 8)), rtol=1e-5)
    assert (kept != normal(6, 8)).any()


def test_keep_norm_keeps_each_experts_and_frees_a_matrix_of_zeros():
    start = normal(3, 4, 5) * np.float32([1, 5, 0])[:, None, None]
    kept = after(3, "Adam", start, "experts/kernel", transforms=transforms.KeepNorm(only="."))
    free = after(3, "Adam", start, "experts/kernel")
    expected = np.linalg.norm([start[0], start[1], free[2]], axis=(1, 2))
    np.testing.assert_allclose(np.linalg.norm(kept, axis=(1, 2)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("path", "shape", "inputs"),
    [
        ("query/kernel", (6, 2, 3), (0,)),
        ("attention_output/kernel", (2, 3, 6), (0, 1)),
        ("conv2d_transpose/kernel", (2, 2, 3, 4), (0, 1, 3)),
        ("depthwise/kernel", (3, 3, 4, 2), (0, 1)),
    ],
)
def test_an_outputs_inputs_are_its_layers(path, shape, inputs):
    start, gradient = normal(*shape), normal(*shape, seed=1)
    centered = gradient - gradient.mean(inputs, keepdims=True)
    assert_close([after(1, "SGD", start, path, transforms="Centralize")], [start - 0.1 * centered])
    clip = transforms.AdaptiveClip(0.1, only=".")
    move = after(1, "SGD", start, path, transforms=clip) - start
    assert_close([np.square(move).sum(inputs)], [0.01**2 * np.square(start).sum(inputs)], 1e-6)


def test_centralize_leaves_a_single_input_its_gradient():
    with pytest.warns(UserWarning, match="Centralize acts on no variable"):
        centralized = after(2, "SGD", normal(1, 5), transforms="Centralize")
    assert_same([centralized], [after(2, "SGD", normal(1, 5))])


def test_prodigy_measures_the_transformed_gradient():
    weight = support.variable(MAIN, normal(6, 8), "dense/kernel")
    by_hand = make("Prodigy", MAIN, learning_rate=0.1, d0=0.01)
    for step in range(8):
        gradient = normal(6, 8, seed=step + 1)
        support.step(by_hand, [gradient - gradient.mean(0)], [weight])
    assert_close([after(8, "Prodigy", d0=0.01, transforms="Centralize")], values([weight]), 1e-6)


# LowRank


def low_rank(**arguments):
    return transforms.LowRank(**{"rank": 2, "only": "."} | arguments)


@pytest.mark.parametrize("name", EVERY_RULE)
@pytest.mark.grid
def test_low_rank_moves_within_its_basis_or_refuses_the_rule(name):
    if name in NOT_PROJECTED:
        with pytest.raises(ValueError, match=f"LowRank cannot serve {name}"):
            make(name, MAIN, transforms=low_rank())
        return
    move = after(4, name, weight_decay=0.0, transforms=low_rank()) - normal(6, 8)
    basis = np.linalg.svd(normal(6, 8, seed=1))[0][:, :2]
    assert np.linalg.norm(move - basis @ basis.T @ move) < 1e-3 * np.linalg.norm(move)


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("NovoGrad", "weight_decay"),
        ("LARS", "weight_decay"),
        ("Yogi", "l1_regularization_strength"),
        ("Yogi", "l2_regularization_strength"),
    ],
)
def test_low_rank_refuses_a_penalty_that_would_stay_in_its_basis(name, argument):
    refused = f"{argument} would act only within the basis"
    with pytest.raises(ValueError, match=refused):
        make(name, MAIN, transforms=low_rank(), **{argument: 0.1})
    with pytest.raises(ValueError, match=refused):
        after(1, name, transforms=low_rank(), overrides={"kernel": {argument: 0.1}})
    optimizer = make(name, MAIN, transforms=low_rank())
    with pytest.raises(ValueError, match=refused):
        setattr(optimizer, argument, 0.1)


@pytest.mark.parametrize(
    ("name", "fraction"), [("Adam", 0.02), ("AdamW", 0.2), ("Muon", 0.02), ("AdaBelief", 0.02)]
)
def test_low_rank_decays_the_whole_matrix_whatever_its_scale(name, fraction):
    decayed, undecayed = (
        after(1, name, weight_decay=decay, transforms=low_rank(scale=0.25)) for decay in (0.2, 0.0)
    )
    assert_close([undecayed - decayed], [fraction * normal(6, 8)])


def test_a_new_basis_keeps_the_momentums_direction():
    """The gradient's singular vectors turn slowly, through a whole circle."""
    weight = support.variable(MAIN, np.zeros((2, 3), "float32"), "dense/kernel")
    optimizer = make("SGD", MAIN, momentum=0.9, transforms=low_rank(rank=1, period=1))
    for angle in np.linspace(0, 6.3, 30):
        gradient = np.outer([np.cos(angle), np.sin(angle)], [1, 2, 3]).astype("float32")
        before = support.as_numpy(weight)
        support.step(optimizer, [gradient], [weight])
        assert np.sum((support.as_numpy(weight) - before) * gradient) < -0.139


def test_low_rank_finds_directions_that_are_far_weaker_than_the_first():
    left, right = (np.linalg.qr(normal(16, 16, seed=seed))[0] for seed in (0, 1))
    strengths = np.float32([1, 1e-2, 1e-4] + [1e-6] * 13)
    weight = support.variable(MAIN, np.zeros((16, 16), "float32"), "dense/kernel")
    optimizer = make("SGD", MAIN, transforms=low_rank(rank=3))
    support.step(optimizer, [(left * strengths) @ right.T], [weight])
    basis = support.as_numpy(optimizer.get_slot(weight, "LowRank_basis"))
    # Saved slots have the strongest direction last.
    assert_close([abs(left[:, :3].T @ basis)], [np.eye(3)[::-1]], 0.01)


def test_a_zero_gradient_fixes_no_basis():
    weight = support.variable(MAIN, np.zeros((6, 8), "float32"), "dense/kernel")
    optimizer = make("SGD", MAIN, learning_rate=1.0, transforms=low_rank(rank=1))
    gradient = np.outer(normal(6), normal(8))
    for given in (0 * gradient, gradient):
        support.step(optimizer, [given], [weight])
    assert_close(values([weight]), [-gradient])


def test_each_expert_has_a_basis_of_its_own():
    stacked = after(1, "SGD", normal(3, 8, 5), "experts/kernel", transforms=low_rank())
    u, s, vt = np.linalg.svd(normal(3, 8, 5, seed=1))
    assert_close([stacked], [normal(3, 8, 5) - 0.1 * (u[..., :2] * s[:, None, :2]) @ vt[:, :2]])
