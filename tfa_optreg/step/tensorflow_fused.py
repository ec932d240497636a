"""TensorFlow's own kernels. Each function takes a bound rule, items with their gradients, and each item's step."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.rules.pieces import highest, running_mean
from tfa_optreg.step.tasks import Item, Recipe, Result

raw = tf.raw_ops

Items: TypeAlias = Sequence[Item]


def _inputs(item: Item, **slots: str) -> dict[str, Any]:
    """A kernel's variables and gradient. `slots` maps the kernel's names to ours."""
    g = item.gradient
    gradient = {"grad": g.values, "indices": g.indices} if _has_rows(item) else {"grad": g}
    return (
        {"var": item.variable.handle}
        | {their: item.slots[ours].handle for their, ours in slots.items()}
        | gradient
    )


def _has_rows(item: Item) -> bool:
    return isinstance(item.gradient, tf.IndexedSlices)


def adam(rule: Any, items: Items, steps: tf.Tensor) -> tf.Tensor:
    """Gives whether a square may have overflowed. See `mend_overflow`."""
    # With the bias corrected here, for all variables at once, the kernel's powers are 0.
    rates = tf.unstack(
        rule.learning_rate * tf.sqrt(1 - rule.beta_2**steps) / (1 - rule.beta_1**steps)
    )
    zero = tf.zeros((), steps.dtype)
    numbers = {"beta1_power": zero, "beta2_power": zero, "beta1": rule.beta_1, "beta2": rule.beta_2}
    kernel = raw.ResourceApplyAdamWithAmsgrad if rule.amsgrad else raw.ResourceApplyAdam
    slots, norms = {name: name for name in ("m", "v", "vhat")[: 2 + rule.amsgrad]}, []
    for item, rate in zip(items, rates, strict=True):
        update = kernel(**_inputs(item, **slots), **numbers, lr=rate, epsilon=rule.epsilon)
        with tf.control_dependencies([update]):  # The gradient is then still in the cache.
            norms.append(raw.L2Loss(t=item.gradient))
    return ~tf.math.is_finite(tf.add_n(norms))


def mend_overflow(
    recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State
) -> Result:
    """Where a square has overflowed the rule stands still, but Adam's kernel would go on to infinity less infinity."""
    m, v = state["m"], state["v"]
    return Result(
        slots={"m": ops.where(tf.math.is_inf(v), 0.0, m), "v": ops.minimum(v, float(v.dtype.max))}
    )


def adamax(rule: Any, items: Items, steps: tf.Tensor) -> None:
    numbers = {
        "lr": rule.learning_rate,
        "beta1": rule.beta_1,
        "beta2": rule.beta_2,
        "epsilon": rule.epsilon,
    }
    for item, power in zip(items, tf.unstack(rule.beta_1**steps), strict=True):
        raw.ResourceApplyAdaMax(**_inputs(item, m="m", v="u"), **numbers, beta1_power=power)


def sgd(rule: Any, items: Items, steps: tf.Tensor) -> None:
    for item in items:
        handle, g, rate = item.variable.handle, item.gradient, rule.learning_rate
        if "momentum" in item.slots:
            kernel = (
                raw.ResourceSparseApplyKerasMomentum
                if _has_rows(item)
                else raw.ResourceApplyKerasMomentum
            )
            kernel(
                **_inputs(item, accum="momentum"),
                lr=rate,
                momentum=rule.momentum,
                use_nesterov=rule.nesterov,
            )
        elif _has_rows(item):
            raw.ResourceScatterAdd(resource=handle, indices=g.indices, updates=-rate * g.values)
        else:
            raw.ResourceApplyGradientDescent(var=handle, alpha=rate, delta=g)


def adagrad(rule: Any, items: Items, steps: tf.Tensor) -> None:
    for item in items:
        kernel = raw.ResourceSparseApplyAdagrad if _has_rows(item) else raw.ResourceApplyAdagrad
        kernel(**_inputs(item, accum="accumulator"), lr=rule.learning_rate)


def proximal_adagrad(rule: Any, items: Items, steps: tf.Tensor) -> None:
    l1, l2 = (
        tf.cast(x, items[0].dtype)
        for x in (rule.l1_regularization_strength, rule.l2_regularization_strength)
    )
    rate = tf.maximum(rule.learning_rate, 1e-30)  # The kernel refuses 0.
    for item in items:
        kernel = (
            raw.ResourceSparseApplyProximalAdagrad
            if _has_rows(item)
            else raw.ResourceApplyProximalAdagrad
        )
        kernel(**_inputs(item, accum="accumulator"), lr=rate, l1=l1, l2=l2)


def adadelta(rule: Any, items: Items, steps: tf.Tensor) -> None:
    slots = {"accum": "accumulated_grad", "accum_update": "accumulated_delta_var"}
    for item in items:
        raw.ResourceApplyAdadelta(
            **_inputs(item, **slots), lr=rule.learning_rate, rho=rule.rho, epsilon=rule.epsilon
        )


def rmsprop(rule: Any, items: Items, steps: tf.Tensor) -> None:
    numbers = {
        "lr": rule.learning_rate,
        "rho": rule.rho,
        "momentum": rule.momentum,
        "epsilon": rule.epsilon,
    }
    for item in items:
        raw.ResourceApplyRMSProp(**_inputs(item, ms="velocity", mom="momentum"), **numbers)


def novograd(rule: Any, items: Items, steps: tf.Tensor) -> None:
    """Momentum, with the gradient's norm folded into the rate. The scalars of all variables are one vector."""
    squared_norms = 2 * tf.stack(
        [raw.L2Loss(t=getattr(item.gradient, "values", item.gradient)) for item in items]
    )
    state = {
        name: tf.stack([item.slots[name] for item in items])
        for name in ("v", "vhat")[: 1 + rule.amsgrad]
    }
    v = tf.where(
        state["v"] > 0, running_mean(state["v"], squared_norms, rule.beta_2), squared_norms
    )
    v, slots = highest(v, state)
    for name, values in slots.items():
        for item, value in zip(items, tf.unstack(values), strict=True):
            item.slots[name].assign(value, read_value=False)
    share = tf.where(steps > 1, 1 - rule.beta_1, 1.0) if rule.grad_averaging else 1.0
    for item, rate in zip(
        items, tf.unstack(rule.learning_rate * share / (tf.sqrt(v) + rule.epsilon)), strict=True
    ):
        kernel = (
            raw.ResourceSparseApplyKerasMomentum
            if _has_rows(item)
            else raw.ResourceApplyKerasMomentum
        )
        kernel(**_inputs(item, accum="m"), lr=rate, momentum=rule.beta_1)
