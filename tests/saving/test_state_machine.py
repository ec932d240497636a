"""Whatever users do in sequence, against a NumPy model that keeps state in a dict by variable."""

import copy
import pickle
import tempfile
import warnings

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from tests import support
from tests.support import HOSTS, KERAS_HOSTS, ON_TENSORFLOW, assert_close, library, space, values

LAYERS = 3


def adam(w, g, s, t, a):
    s["m"] = a["beta"] * s.get("m", 0) + (1 - a["beta"]) * g
    s["v"] = 0.9 * s.get("v", 0) + 0.1 * g**2
    w = w - a["rate"] * a["decay"] * w
    return w - a["rate"] * np.sqrt(1 - 0.9**t) / (1 - a["beta"] ** t) * s["m"] / (
        np.sqrt(s["v"]) + 1e-7
    )


def novograd(w, g, s, t, a):
    s["v"] = 0.9 * s["v"] + 0.1 * np.sum(g**2) if "v" in s else np.sum(g**2)
    s["m"] = a["beta"] * s.get("m", 0) - a["rate"] * (g / (np.sqrt(s["v"]) + 1e-7) + a["decay"] * w)
    return w + s["m"]


def madgrad(w, g, s, t, a):
    start, size, g = s.setdefault("start", w), (a["rate"] + 1e-6) * np.sqrt(t), g + a["decay"] * w
    s["s"], s["v"] = s.get("s", 0) + size * g, s.get("v", 0) + size * g**2
    return a["beta"] * w + (1 - a["beta"]) * (start - s["s"] / (np.cbrt(s["v"]) + 1e-6))


def lookahead(w, g, s, t, a):
    slow, w = s.setdefault("slow", w), adam(w, g, s, t, a)
    if t % 2 == 0:
        w = s["slow"] = slow + 0.5 * (w - slow)
    return w


# The model, our optimizer, and our name for its momentum.
KINDS = {
    "Adam": (adam, lambda ours: ours.Adam(0.05, 0.8, 0.9), "beta_1"),
    "NovoGrad": (novograd, lambda ours: ours.NovoGrad(0.05, 0.8, 0.9), "beta_1"),
    "MADGRAD": (madgrad, lambda ours: ours.MADGRAD(0.05, 0.8), "momentum"),
    "Lookahead": (lookahead, lambda ours: ours.Lookahead(ours.Adam(0.05, 0.8, 0.9), 2), "beta_1"),
}
CONFIGURED = {"rate": 0.05, "beta": 0.8, "decay": 0.0}


class Machine(RuleBasedStateMachine):
    """Layers of one shape with automatic names.

    Neither shapes nor names can tell them apart.
    """

    def __init__(self, host, kind, folder):
        super().__init__()
        self.host, self.keras, self.folder = host, library(host), folder
        self.formula, self.make, self.beta = KINDS[kind]
        self.random, self.frozen = np.random.RandomState(0), set()
        self.weights = [self.random.normal(size=(2, 2)) for _ in range(LAYERS)]
        self.slots, self.counts, self.steps, self.arguments = {}, {}, 0, dict(CONFIGURED)
        self.rebuild(self.make(space(host)))
        self.model.set_weights(self.weights)
        self.step(list(range(LAYERS)))

    def rebuild(self, optimizer):
        layers = [
            self.keras.layers.Dense(2, use_bias=False, trainable=i not in self.frozen)
            for i in range(LAYERS)
        ]
        self.model = self.keras.Sequential([self.keras.Input((2,)), *layers])
        self.model.compile(optimizer, "mean_squared_error")

    def configured(self):
        optimizer = self.make(space(self.host))
        for name, value in self.arguments.items():
            setattr(optimizer, self.name_of(name), value)
        return optimizer

    def name_of(self, name):
        return {"rate": "learning_rate", "beta": self.beta, "decay": "weight_decay"}[name]

    @rule(order=st.permutations(range(LAYERS)))
    def step(self, order):
        order = [index for index in order if index not in self.frozen]
        gradients = [self.random.normal(size=(2, 2)).astype("float32") for _ in order]
        support.step(
            self.model.optimizer, gradients, [self.model.layers[index].kernel for index in order]
        )
        self.steps += 1
        for index, gradient in zip(order, gradients, strict=True):
            self.counts[index] = self.counts.get(index, 0) + 1
            slots = self.slots.setdefault(index, {})
            self.weights[index] = self.formula(
                self.weights[index], gradient, slots, self.counts[index], self.arguments
            )
        assert_close(self.model.get_weights(), self.weights, 1e-4)
        assert values([self.model.optimizer.iterations]) == [self.steps]

    @rule(index=st.integers(0, LAYERS - 1))
    def freeze_or_unfreeze(self, index):
        if len(self.frozen | {index}) < LAYERS or index in self.frozen:
            self.frozen ^= {index}
            self.model.layers[index].trainable = index not in self.frozen
            self.model.compile(self.model.optimizer, "mean_squared_error")
        self.step(range(LAYERS))

    @rule(
        name=st.sampled_from(list(CONFIGURED)),
        value=st.sampled_from([0.125, 0.25, 0.5]),
        assigns=st.booleans(),
    )
    def set_an_argument(self, name, value, assigns):
        present = getattr(self.model.optimizer, self.name_of(name))
        if assigns and present is not None:
            present.assign(value)
        else:
            setattr(self.model.optimizer, self.name_of(name), value)
        self.arguments[name] = value

    @rule()
    def deep_copy(self):
        self.model.compile(copy.deepcopy(self.model.optimizer), "mean_squared_error")
        self.step(range(LAYERS))

    @precondition(lambda self: self.steps)
    @rule(route=st.sampled_from([".keras", ".h5", ".weights.h5", "checkpoint", "list", "pickle"]))
    def save_and_load(self, route):
        if (self.host == "legacy" and route in (".keras", ".weights.h5")) or (
            route == "checkpoint" and not ON_TENSORFLOW
        ):
            return
        old, path = self.model, f"{self.folder}/{self.steps}{route}"
        if route in (".keras", ".h5"):
            old.save(path)
            self.model = self.keras.models.load_model(path)
        else:
            self.rebuild(
                pickle.loads(pickle.dumps(old.optimizer))
                if route == "pickle"
                else self.configured()
            )
            self.model.set_weights(old.get_weights())
        if route == ".weights.h5":
            old.save_weights(path)
            self.model.load_weights(path)
        elif route == "checkpoint":
            support.tf.train.Checkpoint(weights=old.weights, optimizer=old.optimizer).write(path)
            support.tf.train.Checkpoint(
                weights=self.model.weights, optimizer=self.model.optimizer
            ).read(path)
        elif route == "list":
            self.model.optimizer.set_weights(old.optimizer.get_weights())
        for index in self.frozen:
            self.slots.pop(index, None), self.counts.pop(index, None)
        self.step(range(LAYERS))


@pytest.mark.parametrize(
    ("host", "kind"),
    [
        pytest.param(
            host, kind, marks=[pytest.mark.slow] * ((host, kind) != (HOSTS[0], "Lookahead"))
        )
        for host in KERAS_HOSTS
        for kind in KINDS
    ],
)
@pytest.mark.grid
def test_any_sequence_follows_the_model(host, kind):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run_state_machine_as_test(
            lambda: Machine(host, kind, folder),
            settings=settings(max_examples=6, stateful_step_count=14),
        )
