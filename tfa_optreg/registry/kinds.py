"""The three kinds of optimizer: a rule's, a wrapper, and groups. Each turns constructor arguments into a stepper."""

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.core import format1, selections
from tfa_optreg.core.groups import GroupStepper
from tfa_optreg.core.node import Inner
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.settings import Settings
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.core.steppers import RuleStepper, WrapperStepper
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.facade import Facade
from tfa_optreg.hosts.host import Host, KerasHost
from tfa_optreg.hosts.stock import Stock
from tfa_optreg.rules.arguments import Chosen, Rate, clean, selector
from tfa_optreg.rules.averages import AveragedOptimizerWrapper, MovingAverage
from tfa_optreg.rules.base import Follower, Rule
from tfa_optreg.rules.groups import MultiOptimizer
from tfa_optreg.step import tasks
from tfa_optreg.step.options import Options

# Arguments of a wrapper that are its inner optimizer's.
_FORWARDED = ("learning_rate", "clipnorm", "clipvalue", "global_clipnorm")


def _parameter(name: str, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)


def _named(name: str, host: Host) -> Any:
    from tfa_optreg.registry.create import (
        create_optimizer,
    )  # That module makes classes through this one.

    return create_optimizer(name, host=host.name)


def _methods(holder: type) -> dict[str, Any]:
    return {name: member for name, member in vars(holder).items() if not name.startswith("__")}


class Kind:
    """A rule's optimizer."""

    documents: tuple[type, ...] = (Options,)

    def first_parameters(self, rule: type[Rule]) -> list[inspect.Parameter]:
        return []

    def options(self, host: Host) -> tuple[str, ...]:
        return host.options

    def members(self, rule: type[Rule]) -> dict[str, Any]:
        """The class's further methods."""
        return {"from_config": classmethod(_from_config_or_name)}

    def prepare(
        self, optimizer: Facade, rule: type[Rule], given: dict[str, Any]
    ) -> Callable[[], Stepper]:
        """Checks the arguments, and returns what makes the stepper."""
        values = {name: selections.loaded(value) for name, value in given.items()}
        undecayed = tuple(values.get(selections.UNDECAYED, ()))
        follows_rate = getattr(optimizer, "_decay_follows_rate", True)
        settings = Settings.of(rule, values, undecayed=undecayed, decay_follows_rate=follows_rate)
        for name in settings.values():
            settings.warn_about(name, optimizer._host.saves_configs)
        return lambda: _with_paths(RuleStepper(settings, optimizer._host, given["name"]), given)


def _with_paths(stepper: Stepper, given: dict[str, Any]) -> Stepper:
    stepper.saved_listing = selections.Listing.of(given)
    return stepper


def _from_config_or_name(
    cls: Any, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
) -> Any:
    """A new optimizer with the arguments that `get_config` gave."""
    if config == {} and cls._host.lists_rate() and "_rule_class" in vars(cls):
        # This is how Keras 2 and early Keras 3 make an optimizer from a name like "tfa_optreg>AdamW".
        return _named(cls._host.library.utils.get_registered_name(cls), cls._host)
    return cls(**serialization.decode_all(cls._host, config, custom_objects))


def _inner(given: Any, outer: Facade) -> Inner:
    """An inner optimizer, given as an instance or a name."""
    optimizer = _named(given, outer._host) if isinstance(given, str) else given
    host, name = hosts.of_class(type(optimizer)), type(outer).__name__
    if not isinstance(host, KerasHost) or host.library is not hosts.keras(outer._host.name).library:
        remedy = (
            f" Use tfa_optreg.optimizers.{host.name}.{name}." if isinstance(host, KerasHost) else ""
        )
        raise TypeError(
            f"optimizer must be a name or a {outer._host.name} optimizer.{remedy} Received: {optimizer!r}"
        )
    if hasattr(optimizer, "inner_optimizer"):
        raise TypeError(f"Put the LossScaleOptimizer around the {name}, not inside it.")

    def apply(gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any) -> Any:
        return host.apply(
            optimizer,
            gradients,
            variables,
            aggregate,
            **({"decay_var_list": decayed} if decayed else {}),
        )

    return Inner(
        optimizer,
        optimizer._parts.stepper if isinstance(optimizer, Facade) else Stock(optimizer, host),
        apply,
    )


class Wrapper(Kind):
    documents = ()

    def first_parameters(self, rule: type[Rule]) -> list[inspect.Parameter]:
        return [_parameter("optimizer", getattr(rule, "default_inner", inspect.Parameter.empty))]

    def options(self, host: Host) -> tuple[str, ...]:
        return _FORWARDED

    def members(self, rule: type[Rule]) -> dict[str, Any]:
        holders: dict[type, type] = {AveragedOptimizerWrapper: _Averaging, MovingAverage: _Swapping}
        return _methods(holders[rule]) if rule in holders else {}

    def prepare(
        self, optimizer: Facade, rule: type[Rule], given: dict[str, Any]
    ) -> Callable[[], Stepper]:
        settings = Settings.of(
            rule, {name: value for name, value in given.items() if name not in _FORWARDED}
        )
        inner, outer = _inner(given["optimizer"], optimizer), weakref.ref(optimizer)
        for name in _FORWARDED:
            if given[name] is not None:
                setattr(inner.optimizer, name, clean(name, given[name], Rate))

        def make() -> Stepper:
            stepper = WrapperStepper(settings, optimizer._host, given["name"], [inner])
            average_op = getattr(type(optimizer), "average_op", None)
            if average_op not in (None, _Averaging.average_op) or not stepper.has("update"):
                stepper.average_op = lambda *args: outer().average_op(*args)  # type: ignore[union-attr]
            return stepper

        return make


class _Averaging:
    _parts: Any

    def average_op(self, var: Any, average_var: Any, local_apply_state: dict[str, Any]) -> Any:
        """Override this to assign a variable's new average. `local_apply_state["iterations"]` counts earlier steps."""
        raise NotImplementedError(
            f"{type(self).__name__} must define average_op(var, average_var, local_apply_state)."
        )

    def assign_average_vars(self, var_list: Iterable[Any]) -> Any:
        """Overwrites the variables with their averages. Those that this optimizer does not train are left alone."""
        variables = list(var_list)
        self._parts.loader.hurry(
            [variable for variable in variables if getattr(variable, "trainable", False)]
        )
        return self._parts.stepper.assign_averages(variables)


class _Swapping:
    """The further methods of Addons' MovingAverage."""

    _parts: Any

    @property
    def has_shadow_copy(self) -> bool:
        """Whether there are averages to swap with."""
        return bool(self._parts.stepper.state.items)

    def shadow_copy(self, model_weights: Iterable[Any]) -> None:
        """Makes the averages of the trainable weights now, rather than at the first step."""
        self._parts.loader.build([weight for weight in model_weights if weight.trainable])

    def swap_weights(self) -> Any:
        """Exchanges the weights and their averages. Calling it again undoes that, bit for bit."""
        self._parts.loader.hurry()
        if not self.has_shadow_copy:
            raise ValueError("There are no averages yet. Take a step, or call shadow_copy, first.")
        return self._parts.stepper.run(tasks.swap, self._parts.stepper.trained())


class Groups(Kind):
    documents = ()

    def first_parameters(self, rule: type[Rule]) -> list[inspect.Parameter]:
        return [_parameter("optimizers_and_layers", None), _parameter("optimizer_specs", None)]

    def options(self, host: Host) -> tuple[str, ...]:
        return ("default", "global_clipnorm")

    def members(self, rule: type[Rule]) -> dict[str, Any]:
        return _methods(_Specs)

    def prepare(
        self, optimizer: Facade, rule: type[Rule], given: dict[str, Any]
    ) -> Callable[[], Stepper]:
        pairs, specs = given["optimizers_and_layers"], given["optimizer_specs"]
        if (pairs is None) == (specs is None):
            raise RuntimeError("Give exactly one of optimizers_and_layers and optimizer_specs.")
        specs = (
            [{"optimizer": inner, "layers": layers} for inner, layers in pairs]
            if specs is None
            else specs
        )
        if given["default"] is not None:
            specs = [*specs, {"optimizer": given["default"], "is_default": True}]
        if not specs:
            raise ValueError("MultiOptimizer needs at least one optimizer.")
        groups, inners = (
            list(map(_selectors, specs)),
            [_inner(spec["optimizer"], optimizer) for spec in specs],
        )
        if len({id(inner.optimizer) for inner in inners}) < len(inners):
            raise ValueError(
                "Each group needs an optimizer of its own. List the layers that share one together."
            )
        if any(getattr(inner.optimizer, "loss_scale_factor", None) for inner in inners):
            raise ValueError(
                "Groups share one loss, so none can have a loss_scale_factor. Use a LossScaleOptimizer."
            )
        settings = Settings.of(rule, given)

        def make() -> Stepper:
            stepper = GroupStepper(settings, optimizer._host, given["name"], inners, groups)
            stepper.default = next(
                (index for index, spec in enumerate(specs) if spec.get("is_default")), None
            )
            stepper.old_order = format1.group_order(specs)
            return _with_paths(stepper, given)

        return make


def _selectors(spec: dict[str, Any]) -> list[str | Chosen]:
    if "selectors" in spec:
        return [selector("selectors", part) for part in selections.loaded(list(spec["selectors"]))]
    layers = spec.get("layers", [])
    chosen = [
        selector("layers", part)
        for part in (layers if isinstance(layers, list | tuple) else [layers])
    ]
    return chosen + list(map(selections.exactly, spec.get("weights", ())))


class _Specs:
    """The further methods of Addons' MultiOptimizer."""

    _host: Host

    @classmethod
    def create_optimizer_spec(cls, optimizer: Any, layers_or_model: Any) -> dict[str, Any]:
        """An entry for `optimizer_specs`, from built layers."""
        layers = layers_or_model if isinstance(layers_or_model, list | tuple) else [layers_or_model]
        return {
            "optimizer": optimizer,
            "weights": list(map(path_of, Chosen(tuple(layers)).variables())),
        }

    @classmethod
    def maybe_initialize_optimizer_spec(cls, optimizer_spec: dict[str, Any]) -> dict[str, Any]:
        """The entry with its optimizer made, if it was still a config."""
        return serialization.decode_all(cls._host, optimizer_spec, None)


def of(rule: type[Rule]) -> Kind:
    return (
        Groups()
        if issubclass(rule, MultiOptimizer)
        else Wrapper()
        if issubclass(rule, Follower)
        else Kind()
    )
