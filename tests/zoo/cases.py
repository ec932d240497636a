"""Seeded pairs of options, each with a rule and a share of the zoo."""

import itertools
import random
from typing import NamedTuple

from tests import support
from tests.zoo import exhibits
from tfa_optreg import transforms

MAIN = support.HOSTS[0]
KERAS = support.library(MAIN)
FIRST_PARTS = "bias|beta|part0"  # A pattern that chooses some variables of most layers.
_FIRST_PARTS_IF_ANY = (FIRST_PARTS, "@biases")  # With a role in it, a list may choose nothing.
# Outside `jit`, JAX compiles each operation for each shape. These exhibits have three shapes
# between them.
FEW_SHAPES = [
    "Dense",
    "SimpleRNN",
    "BatchNormalization",
    "shared",
    "constrained",
    "Embedding",
    "tied",
]

# A rate at which each step shows, and epsilons that are large enough to matter.
_ADAM = {"learning_rate": 0.05, "beta_1": 0.7, "beta_2": 0.8, "epsilon": 1e-3}
RULES = {
    "Adam": _ADAM,
    "AdamW": {**_ADAM, "weight_decay": 0.0},
    "LazyAdam": _ADAM,
    "LAMB": _ADAM,
    "Adamax": _ADAM,
    "Nadam": _ADAM,
    "AdaBelief": _ADAM,
    "NovoGrad": _ADAM,
    "Lion": {"learning_rate": 0.05, "beta_1": 0.7, "beta_2": 0.8},
    "Adadelta": {"learning_rate": 1.0, "rho": 0.8, "epsilon": 1e-3},
    "RMSprop": {"learning_rate": 0.05, "rho": 0.8, "momentum": 0.6, "epsilon": 1e-3},
    "SGDW": {"learning_rate": 0.05, "momentum": 0.6, "weight_decay": 0.0},
    "Ftrl": {"learning_rate": 0.05, "l1_regularization_strength": 0.01, "beta": 0.1},
    "ProximalAdagrad": {
        "learning_rate": 0.05,
        "l1_regularization_strength": 0.01,
        "l2_regularization_strength": 0.2,
    },
    # A centralized gradient has a direction of rounding alone, which a small epsilon blows up.
    "SOAP": {"learning_rate": 0.05, "epsilon": 1e-2},
    "COCOB": {"alpha": 20},
    "Prodigy": {"d0": 0.01},
}
_OTHERWISE = {"learning_rate": 0.05}

# The arguments that change a rule's own code.
OWN_OPTIONS = {
    "cautious": {"cautious": True},
    "amsgrad": {"amsgrad": True},
    "momentum": {"momentum": 0.6},
    "nesterov": {"momentum": 0.6, "nesterov": True},
    "centered": {"centered": True},
    "no_momentum": {"momentum": 0.0},
    "grad_averaging": {"grad_averaging": True},
    "paper": {"variant": "paper"},
    "unadapted": {"exclude_from_layer_adaptation": FIRST_PARTS},
    "small_start": {"initial_accumulator_value": 1e-3, "epsilon": 1e-2},
    "period": {"period": 2},
}
OWN_OPTIONS_OF = {
    "Adam": ["cautious", "amsgrad"],
    "AdamW": ["cautious", "amsgrad"],
    "LazyAdam": ["cautious", "amsgrad"],
    "LAMB": ["cautious", "unadapted"],
    "SGD": ["momentum", "nesterov"],
    "SGDW": ["nesterov"],
    "RMSprop": ["centered", "no_momentum"],
    "NovoGrad": ["amsgrad", "grad_averaging", "paper"],
    "Adagrad": ["small_start"],
}


def shared_options(keras, layers):
    """The options of every rule. `layers` are those that will be trained."""
    schedules = keras.optimizers.schedules
    return {
        "schedule": {"learning_rate": schedules.ExponentialDecay(0.08, 1, 0.7)},
        "weight_decay": {"weight_decay": 0.1},
        "late_decay": {"weight_decay": schedules.PiecewiseConstantDecay([0], [0.0, 0.1])},
        "exclusions": {
            "weight_decay": 0.1,
            "exclude_from_weight_decay": [FIRST_PARTS, *layers[:1]],
        },
        "lr_multipliers": {
            "lr_multipliers": {_FIRST_PARTS_IF_ANY: 2.0, **dict.fromkeys(layers[-1:], 0.3)}
        },
        "overrides": {
            "overrides": [
                (_FIRST_PARTS_IF_ANY, {"clipvalue": 0.1, "weight_decay": 0.3}),
                ("@matrices", {"lr_multiplier": 0.5, "clipnorm": 0.4}),
            ]
        },
        "clipvalue": {"clipvalue": 0.2},
        "clipnorm": {"clipnorm": 0.5},
        "global_clipnorm": {"global_clipnorm": 0.7},
        "accumulation": {"gradient_accumulation_steps": 2},
        "use_ema": {"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": 2},
        "skip_nonfinite": {"skip_nonfinite": True},
        "skip_spikes": {"skip_spikes": True},
        "bfloat16": {"state_dtype": "bfloat16"},
        "int8": {"state_dtype": "int8"},
        "decay": {"decay": 0.4},
        "lazy": {"lazy_update": True},
        # None masks by a sign, which rounding could turn.
        "transforms": {
            "transforms": [
                transforms.AdaptiveClip(0.5, only=["@matrices", "@biases"]),
                transforms.Centralize(),
                transforms.KeepNorm(only="@matrices"),
            ]
        },
        "not_lazy": {"lazy_update": False},
    }


SHARED_OPTIONS = list(shared_options(KERAS, []))
_RIVALS = [
    {"weight_decay", "late_decay", "exclusions"},
    {"clipnorm", "global_clipnorm"},
    {"bfloat16", "int8"},
    {"lazy", "not_lazy"},
]
# The exhibits without which an option would change nothing.
_NEEDS = {
    "bfloat16": "stored_table",
    "int8": "stored_table",
    "lazy": "Embedding",
    "not_lazy": "Embedding",
}


class Case(NamedTuple):
    rule: str
    options: tuple
    exhibits: tuple
    host: str = MAIN
    more: tuple = ()  # Further arguments, as pairs.

    @property
    def name(self):
        return "-".join([self.host, self.rule, *self.options, "+".join(self.exhibits[:4])])

    def arguments(self, layers):
        known = OWN_OPTIONS | shared_options(support.library(self.host), layers)
        arguments = dict(RULES.get(self.rule, _OTHERWISE))
        for option in self.options:
            arguments |= known[option]
        return arguments | dict(self.more)


def shared_pairs(seed, options=SHARED_OPTIONS):
    """Every pair that can be given together, in rounds of a tournament.

    Each round has each option once.
    """
    players = random.Random(seed).sample(options, len(options))
    players += [None] * (len(players) % 2)
    half, pairs = len(players) // 2, []
    for _ in players[1:]:
        pairs += zip(players[:half], reversed(players[half:]), strict=True)
        players.insert(1, players.pop())
    return [
        pair
        for pair in pairs
        if None not in pair and not any(set(pair) <= rivals for rivals in _RIVALS)
    ]


def with_shared_pairs(rules, seed, count=None, options=SHARED_OPTIONS):
    """Pairs of a rule and two options. The rules take turns."""
    turns = itertools.cycle(random.Random(seed).sample(rules, len(rules)))
    return [(next(turns), pair) for pair in shared_pairs(seed, options)[:count]]


def with_own_options(rules, seed):
    """Each option of each rule's own, beside a shared one."""
    turns = itertools.cycle(random.Random(seed).sample(SHARED_OPTIONS, len(SHARED_OPTIONS)))
    return [(rule, (own, next(turns))) for rule in rules for own in OWN_OPTIONS_OF.get(rule, ())]


def dealt(plans, seed, share, among=None, always=(), host=MAIN):
    """A case for each rule and its options, with `share` exhibits.

    None comes twice before all have come once.
    """
    names = list(among or exhibits.layer_kinds(support.library(host)))
    deck = itertools.cycle(random.Random(seed).sample(names, len(names)))
    cases = []
    for rule, options in plans:
        needed = [_NEEDS[option] for option in options if option in _NEEDS]
        hand = [*itertools.islice(deck, share), *always, *needed]
        cases.append(Case(rule, tuple(options), tuple(dict.fromkeys(hand)), host))
    return cases
