"""Seeded rules of random arithmetic, whose results are kept within a sane range."""

import dataclasses
import random

import tfa_optreg as tfa
from tfa_optreg import ops

# No operation here jumps, so a last bit of a sum or an exp cannot grow into a large difference.
UNARY = [
    ops.abs,
    ops.square,
    ops.tanh,
    ops.cos,
    lambda x: -x,
    lambda x: ops.sqrt(ops.abs(x) + 0.5),
    lambda x: ops.exp(-ops.abs(x)),
    lambda x: ops.log(1.5 + ops.abs(x)),
    lambda x: (1 + ops.abs(x)) ** -0.7,
    lambda x: 0.8**x,
    lambda x: ops.where(x > 0, x, 0.25 * x),
    lambda x: ops.ones_like(x) - x,
]
BINARY = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: x / (1 + y**2),
    ops.maximum,
    ops.minimum,
    lambda x, y: ops.where((x <= y) & ~(x > 9), x, y),
]
REDUCTIONS = [ops.mean, ops.max, ops.min, lambda x, *args: ops.tanh(ops.norm(x, *args) / 30)]


@dataclasses.dataclass(frozen=True)
class RandomRule(tfa.Rule):
    """It has a slot of each extent, and reduces over the whole, each row and each column."""

    learning_rate: tfa.Rate = 0.1
    recipe: str = ""

    def slots(self):
        rank = len(self.variable_shape)
        slots = [tfa.Slot("element", initial=0.5), tfa.Slot("whole", (), initial=-0.25)]
        if rank > 1:
            slots += [tfa.Slot("row", axes=range(rank - 1)), tfa.Slot("column", axes=(rank - 1,))]
        return slots

    def update(self, weight, gradient, state, step):
        choose = random.Random(self.recipe)
        rank = len(weight.shape)
        axes = {"whole": None, "row": (rank - 1,), "column": tuple(range(rank - 1))}
        axes = {name: axis for name, axis in axes.items() if name in state}
        terms = [weight, gradient, 1 / step, self.learning_rate, *state.values()]

        def full():
            return choose.choice(terms[-6:]) + choose.choice([weight, gradient, state["element"]])

        def reduced(name):
            return choose.choice(REDUCTIONS)(full(), axes[name], name != "whole")

        for _ in range(12):
            kind = choose.random()
            if kind < 0.3:
                term = choose.choice(UNARY)(choose.choice(terms))
            elif kind < 0.8:
                term = choose.choice(BINARY)(choose.choice(terms), choose.choice(terms[-4:]))
            else:
                term = reduced(choose.choice(sorted(axes)))
            terms.append(ops.clip(term, -2.0, 2.0))
        slots = {name: 0.5 * state[name] + 0.1 * reduced(name) for name in axes}
        slots["element"] = ops.tanh(full())
        return weight - self.learning_rate * full(), slots
