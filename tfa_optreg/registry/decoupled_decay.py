"""Addons' way to give any optimizer class a weight decay that is not multiplied by the rate."""

import abc
import contextvars
from collections.abc import Iterable, Sequence
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.checks import Rate, clean
from tfa_optreg.hosts import facade, hooks, serialization, stock
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost, Minimization
from tfa_optreg.hosts.facade import Ours, blueprint_of
from tfa_optreg.hosts.serialization import CustomObjects
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of
from tfa_optreg.parts.selectors import (
    HEAD,
    Selection,
    Selector,
    Selectors,
    flattened,
    in_words,
    is_chosen,
)
from tfa_optreg.private import unconverted
from tfa_optreg.protocols import Config, Gradient, Op, Value, Variable, Varying
from tfa_optreg.registry import configs
from tfa_optreg.rules import fields
from tfa_optreg.step import step
from tfa_optreg.step.saved_selectors import pattern_for

# The `decay_var_list` of the call in progress, which a stock optimizer cannot pass along.
_only_decayed: contextvars.ContextVar[Sequence[Variable] | None] = contextvars.ContextVar(
    "decay_var_list", default=None
)


class DecoupledWeightDecayExtension(metaclass=abc.ABCMeta):  # noqa: B024 - For `register`.
    """Does `w -= weight_decay * w` before each step of the optimizer class that follows it.

    List it first: `class AdamW(DecoupledWeightDecayExtension, Adam)`.

    Args:
        weight_decay: A number, a schedule or a callable. It is not multiplied by the rate.
        exclude_from_weight_decay: Selectors. A class of Keras's own does not know its model, so
            it takes patterns, layers, variables, and the roles that names can tell.
        *args: The optimizer class's own.
        **kwargs: The optimizer class's own.
    """

    # Our classes do this decay in their own step. For a stock class, this one does it.

    def __init__(
        self,
        weight_decay: Varying,
        exclude_from_weight_decay: Value = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if isinstance(self, Ours):
            _refuse_own_decay(self)
            kwargs["weight_decay"] = weight_decay
            kwargs["exclude_from_weight_decay"] = exclude_from_weight_decay
            super().__init__(*args, **kwargs)
            return
        weight_decay = clean("weight_decay", weight_decay, Rate)
        selectors = clean("exclude_from_weight_decay", exclude_from_weight_decay, Selectors)
        _refuse_what_needs_model(selectors)
        host = _host_of(type(self))
        if host.is_new_style:
            hooks.require_weight_decay_hook(host)
        super().__init__(*args, **kwargs)
        self._undecayed = frozenset(flattened(selectors))
        if not host.is_new_style and isinstance(weight_decay, float):
            hooks.set_legacy_hyperparameter(self, "weight_decay", weight_decay)
        else:
            self.weight_decay = weight_decay

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
        name: str | None = None,
        decay_var_list: Sequence[Variable] | None = None,
        **kwargs: Any,
    ) -> Op:
        """Decays the weights and takes a step.

        Args:
            grads_and_vars: Pairs of a gradient, or None, and its variable.
            name: The name scope of the step's ops.
            decay_var_list: If not empty, just these are decayed in this step, even if excluded.
            **kwargs: Passed to the optimizer class's own method.
        """
        base_method = super().apply_gradients  # type: ignore[misc]
        host = _host_of(type(self))
        if isinstance(self, Ours):
            return base_method(grads_and_vars, name, decay_var_list=decay_var_list, **kwargs)
        pairs = list(grads_and_vars)
        token = _only_decayed.set(decay_var_list)
        try:
            if host.is_new_style:
                return base_method(pairs, **kwargs)  # It calls `_decay` in place of its own decay.
            host.build_stock(self, [variable for _, variable in pairs])
            decayed = _decay(self, [each for gradient, each in pairs if gradient is not None])
            with host.backend.following(decayed):
                return base_method(pairs, name, **kwargs)
        finally:
            _only_decayed.reset(token)

    @unconverted
    def minimize(
        self,
        loss: Array,
        var_list: Any,
        grad_loss: Array = None,
        name: str | None = None,
        decay_var_list: Sequence[Variable] | None = None,
        tape: Any = None,
    ) -> Op:
        """Computes the gradients, decays the weights and takes a step.

        Args:
            loss: A function without arguments, or a tensor that `tape` has recorded.
            var_list: The variables, or a function that gives them.
            grad_loss: The gradient with respect to the loss, if that is not 1.
            name: The name scope of the step's ops.
            decay_var_list: If not empty, just these are decayed in this step, even if excluded.
            tape: A `tf.GradientTape`.
        """
        minimization = Minimization(loss, var_list, grad_loss, tape)
        pairs = _host_of(type(self)).gradients(self, minimization)
        return self.apply_gradients(pairs, name, decay_var_list)

    def get_config(self) -> Config:
        """The arguments, as `from_config` takes them."""
        config: Config = super().get_config()  # type: ignore[misc]
        if not isinstance(self, Ours):
            host = _host_of(type(self))
            config["weight_decay"] = serialization.encode(host, "weight_decay", self.weight_decay)
            config["exclude_from_weight_decay"] = _as_strings(self._undecayed)
        return config

    @classmethod
    def from_config(cls, config: Config, custom_objects: CustomObjects = None) -> ApiOptimizer:
        """A new optimizer, without state.

        Args:
            config: What `get_config` gave.
            custom_objects: Your own schedule classes that it names, by those names.
        """
        return cls(**configs.read_arguments(cls, config, _host_of(cls).name, custom_objects))


def _host_of(cls: type) -> KerasHost:
    host = hosts.of_class(cls)
    if not isinstance(host, KerasHost):
        raise TypeError(f"{cls.__name__} must also inherit from a Keras optimizer class.")
    return host


def _refuse_own_decay(optimizer: Ours) -> None:
    rule = blueprint_of(optimizer).rule
    if "weight_decay" in fields.annotations(rule):
        raise TypeError(f"{rule.__name__} has a weight_decay of its own.")


def _refuse_what_needs_model(selectors: Iterable[Selector]) -> None:
    for selector in flattened(selectors):
        if selector == HEAD or not isinstance(selector, str | Selection):
            raise ValueError(
                "An optimizer of Keras's own does not know its model, so it cannot exclude "
                f"{in_words(selector)}. Give the layers, or extend one of our classes."
            )


def _as_strings(selectors: Iterable[Selector]) -> list[str]:
    """For a config. A selection becomes a pattern for each of its variables."""
    found = []
    for selector in selectors:
        if isinstance(selector, Selection):
            found += [pattern_for(path_of(variable)) for variable in selector.variables()]
        else:
            found.append(str(selector))
    return sorted(found)


@unconverted
def _decay(optimizer: ApiOptimizer, variables: Iterable[Variable]) -> Op:
    """Decays those of a stock optimizer's variables that are not excluded."""
    backend = _host_of(type(optimizer)).backend
    only_decayed = _only_decayed.get()
    if only_decayed:
        keys = set(map(backend.key, only_decayed))
        chosen = [variable for variable in variables if backend.key(variable) in keys]
    else:
        chosen = [variable for variable in variables if not _is_excluded(optimizer, variable)]
    return step.decay_alone(backend, chosen, optimizer.weight_decay, optimizer.iterations)


def _is_excluded(optimizer: ApiOptimizer, variable: Variable) -> bool:
    undecayed = optimizer._undecayed  # noqa: SLF001 (the mixin adds no public names)
    return not stock.decays(optimizer, variable) or is_chosen(undecayed, variable)


hooks.override_weight_decay(DecoupledWeightDecayExtension, _decay)


def extend_with_decoupled_weight_decay(base_optimizer: type) -> type:
    """A subclass whose arguments are `weight_decay`, the base's, and `exclude_from_weight_decay`.

    Its saved models load in any process that has made the same call.

    Args:
        base_optimizer: An optimizer class of Keras or of this package.
    """
    host = hosts.of_class(base_optimizer) if isinstance(base_optimizer, type) else None
    if not isinstance(host, KerasHost):
        raise TypeError(
            f"base_optimizer must be a Keras optimizer class. Received: {base_optimizer!r}"
        )

    def __init__(
        self: Any,
        weight_decay: Varying,
        *args: Any,
        exclude_from_weight_decay: Value = None,
        **kwargs: Any,
    ) -> None:
        DecoupledWeightDecayExtension.__init__(
            self, weight_decay, exclude_from_weight_decay, *args, **kwargs
        )

    prefix = "Our" if issubclass(base_optimizer, Ours) else ""  # Keras may have that name too.
    name = f"{prefix}{base_optimizer.__name__}WithDecoupledWeightDecay"
    members = {"__init__": __init__, "__doc__": DecoupledWeightDecayExtension.__doc__}
    cls = type(base_optimizer)(name, (DecoupledWeightDecayExtension, base_optimizer), members)
    facade.pickle_by_name(cls, f"{host.package}>{name}")
    return host.library.utils.register_keras_serializable(host.package)(cls)
