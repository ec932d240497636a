"""What programs for Addons pass to its classes, and ask of them."""

import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, KERAS_HOSTS, space

Extension = tfa.optimizers.DecoupledWeightDecayExtension


def weight_after_three_steps(optimizer, host):
    weight = support.variable(host, [1.0])
    for _ in range(3):
        support.step(optimizer, [[1.0]], [weight])
    return support.values([weight])[0].item()


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_adamw_and_sgdw_have_the_decay_extension(host):
    ours = space(host)
    assert issubclass(ours.AdamW, Extension) and not issubclass(ours.Adam, Extension)
    optimizer = ours.SGDW(weight_decay=0.5, learning_rate=0.0)
    assert isinstance(optimizer, Extension)
    assert weight_after_three_steps(optimizer, host) == 0.125


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        *[(name, "decay") for name in ("Lookahead", "MovingAverage", "SWA", "COCOB")],
        ("COCOB", "lr"),
        *[("MultiOptimizer", name) for name in ("lr", "decay", "clipnorm", "clipvalue")],
    ],
)
def test_a_keyword_that_addons_ignored_warns_and_changes_nothing(name, keyword):
    host = HOSTS[0]

    def trained(**keywords):
        inner = space(host).SGD(0.1)
        first = {"COCOB": 100, "MultiOptimizer": [(inner, "w")]}.get(name, inner)
        return weight_after_three_steps(getattr(space(host), name)(first, **keywords), host)

    with pytest.warns(UserWarning, match=f"{keyword} has no effect on {name}"):
        assert trained(**{keyword: 0.5}) == trained()


@support.needs_tensorflow
@pytest.mark.parametrize("name", ["Lookahead", "MovingAverage", "SWA"])
def test_a_legacy_wrapper_takes_the_gradient_hooks(name):
    def doubled(pairs):
        return [(2 * gradient, variable) for gradient, variable in pairs]

    ours = space("legacy")
    for hooks in ({"gradient_transformers": [doubled]}, {"gradient_aggregator": doubled}):
        optimizer = getattr(ours, name)(ours.SGD(0.1), **hooks)
        assert weight_after_three_steps(optimizer, "legacy") == pytest.approx(0.4)
