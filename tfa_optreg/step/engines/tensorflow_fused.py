"""The engine that calls TensorFlow's fused kernels, and one function for each of those.

Such a function takes a bound rule, operands with clipped gradients, and each operand's step number.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.rules.pieces import highest, running_mean
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step.backends import tensorflow_rows as sparse
from tfa_optreg.step.backends.tensorflow import TensorFlowBackend, device_of
from tfa_optreg.step.engines import fused_table
from tfa_optreg.step.engines.base import Engine, Job
from tfa_optreg.step.formula import BoundRule, Formula
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.slots import OWN_COUNT
from tfa_optreg.step.tasks import Inputs, Result, Sums

# Below this, a shared compiled call is faster to trace and to run than a kernel for each variable.
FEWEST_WEIGHTS = 2**15

Operands: TypeAlias = Sequence[Operand]

raw = tf.raw_ops


class TensorFlowFusedEngine(Engine):
    """Takes the updates of the rules in `fused_table.py`.

    Args:
        backend: The step's.
        xla: Is left the updates that it does faster.
        otherwise: Runs what turns out, in the running step, to be beyond a kernel.
    """

    def __init__(self, backend: TensorFlowBackend, xla: Engine, otherwise: Engine) -> None:
        self._backend = backend
        self._xla = xla
        self._otherwise = otherwise

    def accepts(self, job: Job, operand: Operand) -> bool:
        if self._backend.inside_xla or not self._backend.devices.has_fused_kernels():
            return False
        kernels = fused_table.kernels_for(job, operand)
        if kernels is None or kernels.tensorflow is None:
            return False
        if sparse.is_sparse(operand.gradient):
            return kernels.takes_rows
        return not (_suits_xla(job, operand) and self._xla.accepts(job, operand))

    def run(self, job: Job, operands: Operands) -> list[Sums]:
        alike = collections.defaultdict(list)
        for operand in operands:
            if sparse.is_sparse(operand.gradient):
                self._update_rows(job, operand)
            else:
                alike[operand.formula.decays, device_of(operand.variable)].append(operand)
        for group in alike.values():
            with self._backend.beside(group[0]):
                self._update(job, group)
        return []

    def _update_rows(self, job: Job, operand: Operand) -> None:
        with self._backend.beside(operand):
            rows = sparse.rows_after_forward_pass(operand.gradient)
            gradient = tf.IndexedSlices(operand.gradient.values, rows)
            self._update(job, [operand.with_gradient(gradient)])
            sparse.allow_plain_reads(operand.variable)

    def _update(self, job: Job, operands: Operands) -> None:
        formula = operands[0].formula
        rule = formula.bind(job.arrays)
        by_kernel = functools.partial(self._call_kernel, job, rule, operands)

        def by_rule() -> None:
            self._otherwise.run(job, operands)

        if formula.decays and "weight_decay" in job.numbers:
            # No kernel takes a weight decay, and a callback may set one at any step.
            tf.cond(job.arrays["weight_decay"] > 0, by_rule, by_kernel)
        else:
            by_kernel()

    def _call_kernel(self, job: Job, rule: BoundRule, operands: Operands) -> None:
        backend = self._backend
        done = [operand.slots.get(OWN_COUNT, job.arrays["done"]) for operand in operands]
        steps = tf.cast(backend.stack(done), job.dtype) + 1
        clipped = [self._clipped(job, operand) for operand in operands]
        kernel = KERNELS[fused_table.TABLE[type(rule)].tensorflow]
        may_have_overflowed = kernel(rule, clipped, steps)

        one = tf.constant(1, tf.int64)
        for operand in operands:
            if OWN_COUNT in operand.slots:
                backend.increment(operand.slots[OWN_COUNT], one)
        if may_have_overflowed is not None:
            mending = Job(_mend_overflow, job.arrays, job.dtype, backend)
            whole = [operand.with_gradient(None) for operand in operands]
            backend.when(may_have_overflowed, lambda: self._otherwise.run(mending, whole))

    def _clipped(self, job: Job, operand: Operand) -> Operand:
        values = operand.formula.prepared_gradient(
            self._backend.values_of(operand.gradient), job.arrays
        )
        if sparse.is_sparse(operand.gradient):
            return operand.with_gradient(tf.IndexedSlices(values, operand.gradient.indices))
        return operand.with_gradient(values)


def _suits_xla(job: Job, operand: Operand) -> bool:
    """Clipping or capping a gradient takes a pass of its own here, but none in compiled code."""
    formula = operand.formula
    changes_gradient = formula.clips(job.numbers) or not traits_of(formula.rule).survives_overflow
    return changes_gradient or math.prod(ops.shape(operand.variable)) < FEWEST_WEIGHTS


def _handle(variable: tf.Variable) -> tf.Tensor:
    return variable.handle


def _inputs(operand: Operand, **slot_names: str) -> dict[str, tf.Tensor]:
    """A kernel's variables and gradient. `slot_names` maps the kernel's names to ours."""
    inputs = {"var": _handle(operand.variable)}
    for theirs, ours in slot_names.items():
        inputs[theirs] = _handle(operand.slots[ours])
    if _has_rows(operand):
        return inputs | {"grad": operand.gradient.values, "indices": operand.gradient.indices}
    return inputs | {"grad": operand.gradient}


def _has_rows(operand: Operand) -> bool:
    return sparse.is_sparse(operand.gradient)


def adam(rule: BoundRule, operands: Operands, steps: tf.Tensor) -> tf.Tensor:
    """Gives whether a square may have overflowed. See `_mend_overflow`."""
    # The bias is corrected here, for all variables at once, so the kernel is given powers of 0.
    rates = rule.learning_rate * tf.sqrt(1 - rule.beta_2**steps) / (1 - rule.beta_1**steps)
    zero = tf.zeros((), steps.dtype)
    numbers = {"beta1_power": zero, "beta2_power": zero, "beta1": rule.beta_1, "beta2": rule.beta_2}
    kernel = raw.ResourceApplyAdamWithAmsgrad if rule.amsgrad else raw.ResourceApplyAdam
    slot_names = {"m": "m", "v": "v"} | ({"vhat": "vhat"} if rule.amsgrad else {})
    norms = []
    for operand, rate in zip(operands, tf.unstack(rates), strict=True):
        update = kernel(**_inputs(operand, **slot_names), **numbers, lr=rate, epsilon=rule.epsilon)
        with tf.control_dependencies([update]):  # The gradient is then still in the CPU's cache.
            norms.append(raw.L2Loss(t=operand.gradient))
    return ~tf.math.is_finite(tf.add_n(norms))


def _mend_overflow(formula: Formula, inputs: Inputs) -> Result:
    """Where v is infinite the rule stands still, but Adam's kernel would next compute inf - inf."""
    m, v = inputs.state["m"], inputs.state["v"]
    largest = float(v.dtype.max)
    return Result(slots={"m": ops.where(tf.math.is_inf(v), 0.0, m), "v": ops.minimum(v, largest)})


def adamax(rule: BoundRule, operands: Operands, steps: tf.Tensor) -> None:
    for operand, power in zip(operands, tf.unstack(rule.beta_1**steps), strict=True):
        raw.ResourceApplyAdaMax(
            **_inputs(operand, m="m", v="u"),
            lr=rule.learning_rate,
            beta1=rule.beta_1,
            beta2=rule.beta_2,
            epsilon=rule.epsilon,
            beta1_power=power,
        )


def sgd(rule: BoundRule, operands: Operands, steps: tf.Tensor) -> None:
    rate = rule.learning_rate
    for operand in operands:
        gradient = operand.gradient
        if "momentum" in operand.slots:
            _with_momentum(operand, "momentum", rate, rule.momentum, rule.nesterov)
        elif _has_rows(operand):
            sparse.add_to_rows(operand.variable, gradient.indices, -rate * gradient.values)
        else:
            raw.ResourceApplyGradientDescent(
                var=_handle(operand.variable), alpha=rate, delta=gradient
            )


def _with_momentum(
    operand: Operand, slot_name: str, rate: tf.Tensor, momentum: tf.Tensor, nesterov: bool = False
) -> None:
    has_rows = _has_rows(operand)
    kernel = raw.ResourceSparseApplyKerasMomentum if has_rows else raw.ResourceApplyKerasMomentum
    kernel(**_inputs(operand, accum=slot_name), lr=rate, momentum=momentum, use_nesterov=nesterov)


def adagrad(rule: BoundRule, operands: Operands, steps: tf.Tensor) -> None:
    for operand in operands:
        kernel = raw.ResourceSparseApplyAdagrad if _has_rows(operand) else raw.ResourceApplyAdagrad
        kernel(**_inputs(operand, accum="accumulator"), lr=rule.learning_rate)


def proximal_adagrad(rule: BoundRule, operands: Operands, steps: tf.Tensor) -> None:
    l1 = tf.cast(rule.l1_regularization_strength, steps.dtype)
    l2 = tf.cast(rule.l2_regularization_strength, steps.dtype)
    rate = tf.maximum(rule.learning_rate, 1e-30)  # The kernel refuses 0.
    for operand in operands:
        if _has_rows(operand):
            kernel = raw.ResourceSparseApplyProximalAdagrad
        else:
            kernel = raw.ResourceApplyProximalAdagrad
        kernel(**_inputs(operand, accum="accumulator"), lr=rate, l1=l1, l2=l2)


def adadelta(rule: BoundRule, operands: Operands, steps: tf.Tensor) -> None:
    for operand in operands:
        inputs = _inputs(operand, accum="accumulated_grad", accum_update="accumulated_delta_var")
        raw.ResourceApplyAdadelta(
            **inputs, lr=rule.learning_rate, rho=rule.rho, epsilon=rule.epsilon
        )


def rmsprop(rule: BoundRule, operands: Operands, steps: tf.Tensor) -> None:
    for operand in operands:
        raw.ResourceApplyRMSProp(
            **_inputs(operand, ms="velocity", mom="momentum"),
            lr=rule.learning_rate,
            rho=rule.rho,
            momentum=rule.momentum,
            epsilon=rule.epsilon,
        )


def novograd(rule: BoundRule, operands: Operands, steps: tf.Tensor) -> None:
    """The kernel for momentum, with the gradient's norm folded into the rate.

    NovoGrad's v is one number for each variable, so all variables' are updated as one vector.
    """
    gradients = [getattr(operand.gradient, "values", operand.gradient) for operand in operands]
    squared_norms = 2 * tf.stack([raw.L2Loss(t=gradient) for gradient in gradients])
    names = ("v", "vhat") if rule.amsgrad else ("v",)
    slots: dict[str, list[tf.Variable]] = {
        name: [operand.slots[name] for operand in operands] for name in names
    }
    state = {name: tf.stack(variables) for name, variables in slots.items()}
    averaged = running_mean(state["v"], squared_norms, rule.beta_2)
    v, changed = highest(tf.where(state["v"] > 0, averaged, squared_norms), state)
    for name, values in changed.items():
        for variable, value in zip(slots[name], tf.unstack(values), strict=True):
            variable.assign(value, read_value=False)

    share = tf.where(steps > 1, 1 - rule.beta_1, 1.0) if rule.grad_averaging else 1.0
    rates = rule.learning_rate * share / (tf.sqrt(v) + rule.epsilon)
    for operand, rate in zip(operands, tf.unstack(rates), strict=True):
        _with_momentum(operand, "m", rate, rule.beta_1)


# By their names in `fused_table.py`.
KERNELS: dict[str | None, Callable[[BoundRule, Operands, tf.Tensor], tf.Tensor | None]] = {
    "adadelta": adadelta,
    "adagrad": adagrad,
    "adam": adam,
    "adamax": adamax,
    "novograd": novograd,
    "proximal_adagrad": proximal_adagrad,
    "rmsprop": rmsprop,
    "sgd": sgd,
}
