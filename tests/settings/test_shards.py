"""A sharded variable takes the step of the whole variable, or the step is refused."""

import dataclasses

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, make, space, step, values
from tfa_optreg import ops, rules, transforms
from tfa_optreg.hosts.addons import files
from tfa_optreg.rules.traits import was_in_addons

pytestmark = [support.needs_tensorflow, pytest.mark.filterwarnings("ignore::UserWarning")]
tf = pytest.importorskip("tensorflow")

from tensorflow.python.distribute.sharded_variable import ShardedVariable  # noqa: E402

START, *GRADIENTS = np.random.default_rng(0).normal(size=(3, 8, 5)).astype("float32")
NEED_WHOLE = ["Adafactor", "Auto", "LARS", "Muon", "NorMuon", "SM3", "SOAP", "Shampoo"]


def sharded(count=2):
    parts = enumerate(np.split(START, count))
    return ShardedVariable([tf.Variable(part, name=f"kernel/part_{i}") for i, part in parts])


def trained(optimizer, variable):
    parts = getattr(variable, "variables", [variable])
    for gradient in GRADIENTS:
        step(optimizer, np.split(gradient, len(parts)), parts)
    return np.concatenate(values(parts))


def assert_as_whole(make_optimizer, count=2):
    whole = trained(make_optimizer(), tf.Variable(START, name="kernel"))
    support.assert_close([trained(make_optimizer(), sharded(count))], [whole])


def assert_refused(optimizer, culprit):
    variable = sharded()
    for _ in range(2):
        with pytest.raises(ValueError, match=f"^{culprit} needs a whole variable.*shard"):
            trained(optimizer, variable)
    support.assert_same([np.concatenate(values(variable.variables))], [START])


@pytest.mark.parametrize("rule", [rule for rule in rules.BUILT_IN if not was_in_addons(rule)])
def test_each_rule(rule):
    name = rule.__name__
    if name in NEED_WHOLE:
        assert_refused(make(name, "keras2"), name)
    else:
        assert_as_whole(lambda: make(name, "keras2", global_clipnorm=1))


@pytest.mark.parametrize("host", HOSTS)
def test_options_and_transforms(host):
    adam = space(host).Adam
    assert_refused(adam(clipnorm=1), "clipnorm")
    assert_refused(adam(overrides={"kernel": {"clipnorm": 1}}), "clipnorm")
    assert_refused(space(host).LAMB(cautious=True), "cautious")
    for transform in [
        transforms.Cautious(),
        transforms.Centralize(),
        transforms.KeepNorm(only="kernel"),
        transforms.AdaptiveClip(0.1, only="kernel"),
        transforms.LowRank(4, only="kernel"),  # It would pass over a variable of a shard's size.
    ]:
        assert_refused(adam(transforms=transform), type(transform).__name__)


def test_what_needs_no_whole_variable():
    ours = space("keras2")
    assert_as_whole(lambda: ours.Adam(weight_decay=9, transforms="CautiousDecay", clipvalue=0.1))
    assert_as_whole(lambda: ours.Adam(clipnorm=1, overrides={"kernel": {"clipnorm": None}}))
    assert_as_whole(lambda: ours.SWA(ours.Lookahead(ours.Muon(exclude_layers="kernel"), 2)))
    assert_as_whole(ours.Muon, count=1)


def test_a_shard_has_its_variable_s_role():
    bias = ShardedVariable([tf.Variable([1.0], name=f"dense/bias/part_{i}") for i in range(2)])
    step(space("keras2").SGD(lr_multipliers={"@biases": 0}), [[1.0]] * 2, bias.variables)
    assert values(bias.variables) == [1, 1]


def test_no_group_steps_before_the_refusal():
    ours = space("keras2")
    assert_refused(ours.MultiOptimizer([(ours.SGD(), "part_0")], default=ours.LARS()), "LARS")


def test_addons_rules_take_each_shard_for_a_variable():
    in_addons = {rule for rule in rules.BUILT_IN if was_in_addons(rule)}
    assert in_addons == set(files.RULES) - set(rules.AROUND_OTHERS)
    apart = [tf.Variable(part) for part in np.split(START, 2)]
    optimizer = space("keras2").LAMB(0.1, clipnorm=1)
    for gradient in GRADIENTS:
        step(optimizer, np.split(gradient, 2), apart)
    result = trained(space("keras2").LAMB(0.1, clipnorm=1), sharded())
    support.assert_same([result], [np.concatenate(values(apart))])


@pytest.mark.parametrize(
    ("direction", "needs_whole"),
    [
        (lambda rule, g: g / ops.norm(g, 1, keepdims=True), False),
        (lambda rule, g: g / ops.maximum(ops.norm(g), 100.0), True),
        (lambda rule, g: g - tf.reduce_mean(g, 0), True),
        (lambda rule, g: g / rule.variable_shape[0], True),
    ],
    ids=["rows", "threshold", "tensorflow", "fan-in"],
)
def test_a_user_s_rule(direction, needs_whole):
    @dataclasses.dataclass(frozen=True)
    class Mine(tfa.Rule):
        def update(self, weight, gradient, state, step):
            return weight - direction(self, gradient), {}

    if needs_whole:
        assert_refused(tfa.create_optimizer(Mine, host="keras2"), "Mine")
    else:
        assert_as_whole(lambda: tfa.create_optimizer(Mine, host="keras2"))


def test_a_v1_partitioned_variable():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        partitioner = v1.fixed_size_partitioner(2)
        kernel = v1.get_variable("kernel", (8, 5), partitioner=partitioner, use_resource=True)
        with pytest.raises(ValueError, match="LARS needs a whole variable"):
            space("v1").LARS().minimize(tf.reduce_sum(kernel))
