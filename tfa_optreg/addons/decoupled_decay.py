"""Addons' way to give any optimizer class a weight decay that is not multiplied by the rate."""

import contextvars
from collections.abc import Iterable
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.core.runtime import Pick, path_of
from tfa_optreg.hosts import private, serialization
from tfa_optreg.hosts.facade import Facade
from tfa_optreg.hosts.host import KerasHost, unconverted
from tfa_optreg.rules.arguments import Patterns, Rate, clean, kinds, matches
from tfa_optreg.rules.base import Rule
from tfa_optreg.step import tasks, values

# The `decay_var_list` of the call in progress, which a stock optimizer cannot pass along.
_chosen: contextvars.ContextVar[Any] = contextvars.ContextVar("decay_var_list", default=None)


class DecoupledWeightDecayExtension:
    """Does `w -= weight_decay * w` before each step. List it first: `class X(DecoupledWeightDecayExtension, Base)`.

    Args:
        weight_decay: A number, a schedule or a callable. It is not multiplied by the learning rate.
        exclude_from_weight_decay: Patterns, searched in each variable's path.
    """

    _decay_follows_rate = False

    iterations: Any

    def __init__(
        self,
        weight_decay: Any,
        exclude_from_weight_decay: Patterns = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if isinstance(self, Facade):
            if "weight_decay" in kinds(self._rule_class):
                raise TypeError(f"{self._rule_class.__name__} has a weight_decay of its own.")
            kwargs |= {
                "weight_decay": weight_decay,
                "exclude_from_weight_decay": exclude_from_weight_decay,
            }
            super().__init__(*args, **kwargs)
            return
        weight_decay = clean("weight_decay", weight_decay, Rate)
        patterns = clean("exclude_from_weight_decay", exclude_from_weight_decay, Patterns)
        if self._keras().lists_rate():
            private.require(self._keras().library, self._keras().base, "_apply_weight_decay")
        super().__init__(*args, **kwargs)
        self._undecayed = frozenset(patterns)
        if not self._keras().lists_rate() and isinstance(weight_decay, float):
            self._set_hyper("weight_decay", weight_decay)  # type: ignore[attr-defined]
        else:
            self.weight_decay = weight_decay

    @classmethod
    def _keras(cls) -> KerasHost:
        host = hosts.of_class(cls)
        if not isinstance(host, KerasHost):
            raise TypeError(f"{cls.__name__} must also inherit from a Keras optimizer class.")
        return host

    @unconverted
    def _apply_weight_decay(self, variables: Iterable[Any]) -> Any:
        """Takes the place of a stock optimizer's own decay."""
        runtime, count, amount = self._keras().runtime, self.iterations, self.weight_decay
        if _chosen.get():
            keys = set(map(runtime.key, _chosen.get()))
            variables = [variable for variable in variables if runtime.key(variable) in keys]
        else:
            allowed = getattr(self, "_use_weight_decay", lambda _: True)
            variables = [
                v for v in variables if allowed(v) and not matches(self._undecayed, path_of(v))
            ]

        recipe = tasks.Recipe(Rule())
        items = [
            tasks.Item(recipe, variable, dtype=tasks.working_dtype(variable))
            for variable in variables
        ]
        dtype = tasks.widest(items)

        def decay(pick: Pick) -> None:
            engine = runtime.engine(compiles=True)
            numbers = {
                "weight_decay": values.current(amount, engine.read(count), engine, dtype),
                "step": 0,
                "done": 0,
            }
            engine.run(
                tasks.decay,
                [item._replace(variable=pick(item.variable)) for item in items],
                numbers,
            )

        return runtime.on_copies(variables, decay)

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Any,
        name: str | None = None,
        decay_var_list: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Takes a step. `decay_var_list`, if given, lists the only variables to decay in it."""
        parent, host = super().apply_gradients, self._keras()  # type: ignore[misc]
        if isinstance(self, Facade):
            return parent(grads_and_vars, name, decay_var_list=decay_var_list, **kwargs)
        pairs, token = list(grads_and_vars), _chosen.set(decay_var_list)
        try:
            if host.lists_rate():
                return parent(pairs, **kwargs)
            host.build_stock(self, [variable for _, variable in pairs])
            decayed = self._apply_weight_decay(
                [variable for gradient, variable in pairs if gradient is not None]
            )
            with host.runtime.after(decayed):
                return parent(pairs, name, **kwargs)
        finally:
            _chosen.reset(token)

    @unconverted
    def minimize(
        self,
        loss: Any,
        var_list: Any,
        grad_loss: Any = None,
        name: str | None = None,
        decay_var_list: Any = None,
        tape: Any = None,
    ) -> Any:
        """Takes a step down `loss`: a function, or a tensor that `tape` recorded."""
        pairs = self._keras().gradients(self, loss, var_list, grad_loss, tape)
        return self.apply_gradients(pairs, name, decay_var_list)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()  # type: ignore[misc]
        if not isinstance(self, Facade):
            config["weight_decay"] = serialization.encode(
                self._keras(), "weight_decay", self.weight_decay
            )
            config["exclude_from_weight_decay"] = sorted(self._undecayed)
        return config

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Any:
        return cls(**serialization.decode_all(cls._keras(), config, custom_objects))


def extend_with_decoupled_weight_decay(base_optimizer: type) -> type:
    """A subclass whose arguments are `weight_decay`, the base's own, and `exclude_from_weight_decay`.

    Its saved models load in any process that has made the same call.
    """
    host = hosts.of_class(base_optimizer) if isinstance(base_optimizer, type) else None
    if not isinstance(host, KerasHost):
        raise TypeError(
            f"base_optimizer must be a Keras optimizer class. Received: {base_optimizer!r}"
        )

    def __init__(
        self: Any,
        weight_decay: Any,
        *args: Any,
        exclude_from_weight_decay: Any = None,
        **kwargs: Any,
    ) -> None:
        DecoupledWeightDecayExtension.__init__(
            self, weight_decay, exclude_from_weight_decay, *args, **kwargs
        )

    owner = "Our" if issubclass(base_optimizer, Facade) else ""
    name = f"{owner}{base_optimizer.__name__}WithDecoupledWeightDecay"
    members = {"__init__": __init__, "__doc__": DecoupledWeightDecayExtension.__doc__}
    members["_registered_name"] = f"{host.package}>{name}"
    cls = type(base_optimizer)(name, (DecoupledWeightDecayExtension, base_optimizer), members)
    return host.library.utils.register_keras_serializable(host.package)(cls)
