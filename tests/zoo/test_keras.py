"""Our rules against Keras 3's own optimizers."""

import pytest

from tests import support
from tests.zoo import cases, exhibits, specimens, ways
from tests.zoo.cases import FIRST_PARTS, Case
from tests.zoo.exhibits import BACKEND
from tests.zoo.outcomes import assert_moved_alike, copies, outcome, steps_for
from tfa_optreg.rules.traits import traits_of

pytestmark = support.needs_keras3

# Our AdamW follows Addons, whose decay ignores the rate. Keras's Muon and ScheduleFreeAdamW have
# other arguments.
KERAS_NAMES = {
    name: name
    for name in ("Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Nadam", "Lion")
}
KERAS_NAMES |= {"Ftrl": "Ftrl", "Adafactor": "Adafactor", "LAMB": "Lamb"}
CLIPS = ["clipvalue", "clipnorm", "global_clipnorm"]
OTHERS = ["weight_decay", "schedule", "exclusions", "use_ema"]
OWN = [("Adam", "amsgrad"), ("SGD", "nesterov"), ("RMSprop", "centered")]


def slow_cases():
    """Each rule with a way of clipping and one more option.

    Keras takes only one way of clipping at a time.
    """
    plans = [
        (rule, (CLIPS[i % len(CLIPS)], OTHERS[i % len(OTHERS)]))
        for i, rule in enumerate(KERAS_NAMES)
    ]
    # Keras decays before LAMB's step, where the paper's decay is part of it.
    plans = [(rule, options[:1] if rule == "LAMB" else options) for rule, options in plans]
    plans += [(rule, (own, "weight_decay")) for rule, own in OWN]
    plans = plans[::2] if BACKEND == "jax" else plans
    names = (
        ["Dense", "SimpleRNN", "BatchNormalization"]
        if BACKEND == "jax"
        else exhibits.layer_kinds(cases.KERAS)
    )
    # Keras takes its average before a constraint, and we take ours after it.
    among = [name for name in names if name != "constrained"]
    found = cases.dealt(plans, seed=8, share=4 if BACKEND == "torch" else 2, among=among)
    return [case._replace(more=(("lazy_update", False),)) for case in found]


def weights_by_keras(case):
    sample = specimens.gathered(cases.KERAS, case.exhibits)
    arguments = case._replace(more=()).arguments(sample.layer)
    has_exclusions = arguments.pop("exclude_from_weight_decay", None)
    optimizer = getattr(cases.KERAS.optimizers, KERAS_NAMES[case.rule])(**arguments)
    if has_exclusions:
        optimizer.exclude_from_weight_decay(sample.layer[0].trainable_variables, [FIRST_PARTS])
    # Keras is wrong where a row comes twice in a sparse gradient.
    ways.eagerly(optimizer, sample.variables, specimens.as_dense(steps_for(sample, arguments)))
    return copies(sample.variables)


@pytest.mark.parametrize(
    "case",
    [
        Case("Adam", ("clipnorm", "weight_decay"), ("SimpleRNN", "Embedding")),
        *(pytest.param(case, marks=pytest.mark.slow) for case in slow_cases()),
    ],
    ids=lambda case: case.name,
)
def test_a_rule_is_keras_s(case):
    found = outcome(case, ways.eagerly)
    assert_moved_alike(found.sample, found.weights, weights_by_keras(case))


def test_every_rule_with_keras_s_signature_is_compared():
    ours = {rule.__name__ for rule in support.RULES.values() if traits_of(rule).has_keras_signature}
    assert {name for name in ours if hasattr(cases.KERAS.optimizers, name)} - {"AdamW"} <= set(
        KERAS_NAMES
    )
