"""The self-test of native loops, which a process takes before it trusts them with a model."""

import numpy as np
import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.rules.base import Rule
from tfa_optreg.step.engines.loops import LoopOp
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.native import program
from tfa_optreg.step.native.lanes import LANES
from tfa_optreg.step.native.plans import Batch
from tfa_optreg.step.native.program import GRADIENT, WEIGHT, ArraySpec, Signature
from tfa_optreg.step.tasks import Inputs, Result

_LENGTH = LANES + 3  # Full lanes, and some elements more.


def check(op: LoopOp) -> None:
    """Raises unless a small step gives NumPy's result, and leaves an earlier read as it was."""
    start = np.arange(_LENGTH, dtype="float32")
    gradient = np.ones_like(start)
    numbers = {"step": 2.0, "done": 1.0}
    expected = _task(Formula(Rule()), Inputs(start, gradient, {}, numbers))

    arrays = tuple(ArraySpec(name, "float32", (_LENGTH,)) for name in (WEIGHT, GRADIENT))
    signature = Signature(_task, Formula(Rule()), tuple(numbers), "float32", (_LENGTH,), arrays)
    batch = Batch((program.trace(signature),), "float32", len(numbers), threads=1)
    with tf.device("CPU:0"):
        weight = tf.Variable(start)
        earlier_read = weight.read_value()
        sums = op(batch, [weight.handle], [tf.constant([*numbers.values()]), tf.constant(gradient)])

    is_right = np.array_equal(weight, expected.weight) and list(sums) == [expected.sums["total"]]
    if not is_right or not np.array_equal(earlier_read, start):
        raise RuntimeError("a small step gave wrong numbers")


def _task(formula: Formula, inputs: Inputs) -> Result:
    moved = inputs.weight - inputs.numbers["step"] * inputs.gradient
    return Result(moved, sums={"total": ops.sum(moved)})
