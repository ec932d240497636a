"""Each framework kernel against the rule that it stands in for."""

import numpy as np
import pytest

from tests import support
from tests.support import (
    HOSTS,
    ON_TENSORFLOW,
    assert_close,
    library,
    make,
    needs_tensorflow,
    state,
    step,
    values,
)
from tfa_optreg.step.engines import fused_table

MAIN = HOSTS[0]
CHANGED = {
    "Adam": {"beta_1": 0.7, "beta_2": 0.8, "epsilon": 0.1, "amsgrad": True},
    "SGD": {"momentum": 0.7, "nesterov": True},
    "SGDW": {"momentum": 0.7},
    "RMSprop": {"momentum": 0.5, "rho": 0.7, "epsilon": 0.1},
    "ProximalAdagrad": {"l1_regularization_strength": 0.1, "l2_regularization_strength": 0.2},
    "NovoGrad": {"grad_averaging": True, "amsgrad": True, "beta_2": 0.5},
}
OPTIONS = {
    "plain": {},
    "decay": {"weight_decay": 0.1, "exclude_from_weight_decay": "b$", "lr_multipliers": {"a$": 2}},
    "clipped": {"clipvalue": 1, "global_clipnorm": 2},
    "extreme": {},
}


def kernel_of(entry):
    return (
        entry.tensorflow
        if ON_TENSORFLOW
        else support.keras.backend.backend() == "torch" and entry.torch
    )


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(
    "name", [rule.__name__ for rule, entry in fused_table.TABLE.items() if kernel_of(entry)]
)
def test_a_kernel_is_its_rule(name, option, monkeypatch):
    used, find = [], fused_table.kernels_for

    def trained_by(entry):
        monkeypatch.setattr(fused_table, "kernels_for", entry)
        rate = library(MAIN).optimizers.schedules.PolynomialDecay(0.1, 5, 0.0)
        changed = CHANGED.get(name, {}) if option != "plain" or name == "RMSprop" else {}
        optimizer, random = (
            make(name, MAIN, lr=rate, **changed, **OPTIONS[option]),
            np.random.RandomState(0),
        )
        weights = support.variables(MAIN, random.normal(size=(3, 4, 3)).astype("float32"))
        for index, size in enumerate(
            [1e-30, 0, 1e30, 1, 1e25, 0, 1] if option == "extreme" else [1, 3, 0.1, 1, 2, 1, 1]
        ):
            gradients = list((size * random.normal(size=(3, 4, 3))).astype("float32"))
            gradients[1] = gradients[1] if index > 1 else None
            gradients[2] = (gradients[2], [0, 3, 0, 1]) if ON_TENSORFLOW else gradients[2]
            step(optimizer, gradients, weights)
        return values(weights), state(optimizer)

    (weights, slots), (expected, their_slots) = (
        trained_by(lambda *given: used.append(find(*given)) or used[-1]),
        trained_by(lambda *_: None),
    )
    assert any(used) and not any(np.isnan(value).any() for value in weights + slots)
    assert_close(weights, expected)
    if (
        option != "extreme"
    ):  # There, one side holds an infinity where the other holds the largest float.
        assert_close(slots, their_slots)


@needs_tensorflow
@pytest.mark.xla
def test_beside_xla_only_large_variables_are_fused_and_a_decay_may_start_later():
    shapes = [(256, 128), (4, 3)]

    def trained(is_traced):
        optimizer, random = (
            make("Adam", MAIN, lr=0.1, jit_compile=is_traced),
            np.random.RandomState(0),
        )
        weights = support.variables(
            MAIN, [random.normal(size=shape).astype("float32") for shape in shapes]
        )

        def apply(gradients):
            step(optimizer, gradients, weights)

        apply = support.tf.function(apply) if is_traced else apply
        for decay in (0.0, 0.0, 0.5, 0.0):
            optimizer.weight_decay = decay
            gradients = [
                support.tensor(random.normal(size=shape).astype("float32")) for shape in shapes
            ]
            apply(gradients)
        return values(weights), is_traced and apply.get_concrete_function(
            gradients
        ).graph.as_graph_def()

    weights, graph = trained(True)
    assert [node.op for f in graph.library.function for node in f.node_def].count(
        "ResourceApplyAdam"
    ) == 1
    assert_close(weights, trained(False)[0])
