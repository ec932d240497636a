"""TensorFlow's own kernels. Each function takes a bound rule and the variables' steps, and gives one variable's update."""

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tfa_optreg.rules.pieces import highest, running_mean
from tfa_optreg.step.tasks import Item

raw = tf.raw_ops

# Called with a variable's place among the steps, its item and its gradient.
Update: TypeAlias = Callable[[int, Item, Any], Any]


def _handles(item: Item, **slots: str) -> dict[str, Any]:
    return {"var": item.variable.handle} | {argument: item.slots[name].handle for argument, name in slots.items()}


def adam(rule: Any, steps: tf.Tensor) -> Update:
    # With the bias corrected here, for all variables at once, the kernel's powers are 0.
    rates = tf.unstack(rule.learning_rate * tf.sqrt(1 - rule.beta_2**steps) / (1 - rule.beta_1**steps))
    zero = tf.zeros((), steps.dtype)
    numbers = {"beta1_power": zero, "beta2_power": zero, "beta1": rule.beta_1, "beta2": rule.beta_2}
    kernel = raw.ResourceApplyAdamWithAmsgrad if rule.amsgrad else raw.ResourceApplyAdam
    slots = {name: name for name in ("m", "v", "vhat")[: 2 + rule.amsgrad]}

    def update(index: int, item: Item, g: Any) -> tf.Tensor:
        """Gives the gradient's norm, for `mend_overflow`."""
        norm = tf.nn.l2_loss(g)
        with tf.control_dependencies([norm]):
            kernel(**_handles(item, **slots), **numbers, lr=rates[index], epsilon=rule.epsilon, grad=g)
        return norm

    return update


def mend_overflow(items: list[Item]) -> None:
    """Where a square has overflowed the rule stands still, but Adam's kernel would go on to infinity less infinity."""
    for item in items:
        m, v = item.slots["m"], item.slots["v"]
        has_overflowed = tf.math.is_inf(v)
        m.assign(tf.where(has_overflowed, tf.zeros((), m.dtype), m), read_value=False)
        v.assign(tf.minimum(v, v.dtype.max), read_value=False)


def adamax(rule: Any, steps: tf.Tensor) -> Update:
    powers = tf.unstack(rule.beta_1**steps)
    numbers = {"lr": rule.learning_rate, "beta1": rule.beta_1, "beta2": rule.beta_2, "epsilon": rule.epsilon}
    return lambda i, item, g: raw.ResourceApplyAdaMax(
        **_handles(item, m="m", v="u"), **numbers, beta1_power=powers[i], grad=g
    )


def sgd(rule: Any, steps: tf.Tensor) -> Update:
    def update(_: int, item: Item, g: Any) -> Any:
        has_rows = isinstance(g, tf.IndexedSlices)
        if "momentum" not in item.slots and has_rows:
            move = -rule.learning_rate * g.values
            return raw.ResourceScatterAdd(resource=item.variable.handle, indices=g.indices, updates=move)
        if "momentum" not in item.slots:
            return raw.ResourceApplyGradientDescent(**_handles(item), alpha=rule.learning_rate, delta=g)
        numbers = {"lr": rule.learning_rate, "momentum": rule.momentum, "use_nesterov": rule.nesterov}
        kernel = raw.ResourceSparseApplyKerasMomentum if has_rows else raw.ResourceApplyKerasMomentum
        return kernel(**_handles(item, accum="momentum"), **numbers, **_gradient(g))

    return update


def adagrad(rule: Any, steps: tf.Tensor) -> Update:
    def update(_: int, item: Item, g: Any) -> Any:
        kernel = raw.ResourceSparseApplyAdagrad if isinstance(g, tf.IndexedSlices) else raw.ResourceApplyAdagrad
        return kernel(**_handles(item, accum="accumulator"), lr=rule.learning_rate, **_gradient(g))

    return update


def proximal_adagrad(rule: Any, steps: tf.Tensor) -> Update:
    l1, l2 = (tf.cast(x, steps.dtype) for x in (rule.l1_regularization_strength, rule.l2_regularization_strength))
    rate = tf.maximum(rule.learning_rate, 1e-30)  # The kernel refuses 0.
    return lambda _, item, g: raw.ResourceApplyProximalAdagrad(
        **_handles(item, accum="accumulator"), lr=rate, l1=l1, l2=l2, grad=g
    )


def adadelta(rule: Any, steps: tf.Tensor) -> Update:
    slots = {"accum": "accumulated_grad", "accum_update": "accumulated_delta_var"}
    return lambda _, item, g: raw.ResourceApplyAdadelta(
        **_handles(item, **slots), lr=rule.learning_rate, rho=rule.rho, epsilon=rule.epsilon, grad=g
    )


def rmsprop(rule: Any, steps: tf.Tensor) -> Update:
    numbers = {"lr": rule.learning_rate, "rho": rule.rho, "momentum": rule.momentum, "epsilon": rule.epsilon}
    return lambda _, item, g: raw.ResourceApplyRMSProp(
        **_handles(item, ms="velocity", mom="momentum"), **numbers, grad=g
    )


def novograd(rule: Any, steps: tf.Tensor) -> Update:
    """Momentum, with the gradient's norm folded into the rate. The rule's own decay needs a second kernel."""
    shares = tf.where(steps > 1, 1 - rule.beta_1, 1.0) if rule.grad_averaging else tf.ones_like(steps)
    rates = tf.unstack(rule.learning_rate * shares)

    def update(index: int, item: Item, g: Any) -> Any:
        state: dict[str, Any] = {name: item.slots[name].read_value() for name in ("v", "vhat") if name in item.slots}
        squared_norm = 2 * tf.nn.l2_loss(g)
        v = tf.where(state["v"] > 0, running_mean(state["v"], squared_norm, rule.beta_2), squared_norm)
        v, slots = highest(v, state)
        for name, value in slots.items():
            item.slots[name].assign(value, read_value=False)
        rate = rates[index] / (tf.sqrt(v) + rule.epsilon)
        return raw.ResourceApplyKerasMomentum(**_handles(item, accum="m"), lr=rate, grad=g, momentum=rule.beta_1)

    return update


def _gradient(g: Any) -> dict[str, Any]:
    return {"grad": g.values, "indices": g.indices} if isinstance(g, tf.IndexedSlices) else {"grad": g}
