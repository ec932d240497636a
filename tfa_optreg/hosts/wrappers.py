"""The kinds of optimizer that let another one step, and then apply a rule of their own."""

import inspect
from collections.abc import Iterable
from typing import Any, ClassVar

from tfa_optreg import hosts
from tfa_optreg.hosts import evaluation
from tfa_optreg.hosts.base import Hosted
from tfa_optreg.hosts.runtime import path_of
from tfa_optreg.hosts.serialization import library_of
from tfa_optreg.rules.arguments import Rate, clean
from tfa_optreg.step import tasks
from tfa_optreg.step.step import Step

# Arguments and attributes of a wrapper that are its inner optimizer's.
FORWARDED_ARGUMENTS = ("learning_rate", "clipnorm", "clipvalue", "global_clipnorm")


def host_of(optimizer: Any) -> Any:
    """The module of the host that any Keras optimizer belongs to."""
    return hosts.load(hosts.of_class(type(optimizer)) or "")


def _split_state(optimizer: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(optimizer, Hosted):
        return optimizer._head(), optimizer._tail()
    head = host_of(optimizer).head(optimizer)
    return head, host_of(optimizer).state(optimizer)[len(head) :]


class Driver(Hosted):
    """An optimizer that hands its gradients to others. Their state is saved as part of its own."""

    _track_trackable: Any

    def _accept(self, optimizer: Any) -> Any:
        """An inner optimizer, given as an instance or a name."""
        if isinstance(optimizer, str):
            return hosts.create_by_name(optimizer, host=self._host)
        host = hosts.of_class(type(optimizer))
        if host in (None, "v1") or library_of(str(host)) is not library_of(self._host):
            remedy = f" Use tfa_optreg.optimizers.{host}.{type(self).__name__}." if host in hosts.KERAS_NAMES else ""
            raise TypeError(f"optimizer must be a name or a {self._host} optimizer.{remedy} Received: {optimizer!r}")
        if hosts.unwrap(optimizer) is not optimizer:
            raise TypeError(f"Put the LossScaleOptimizer around the {type(self).__name__}, not inside it.")
        return optimizer

    def _shares(self, variables: list[Any]) -> list[tuple[Any, list[Any]]]:
        """Each inner optimizer with the variables that it trains."""
        return [(inner, variables) for inner in self._ledger.inners]

    def _build_inners(self, variables: list[Any]) -> None:
        for inner, share in self._shares(variables):
            if isinstance(inner, Hosted) and inner._host != "legacy":
                inner._build(share)
            elif share:
                host_of(inner).build(inner, share)

    def _inner_step(self, inner: Any, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any) -> Any:
        more = {"decay_var_list": decayed} if decayed else {}
        return host_of(inner).apply(inner, gradients, variables, aggregate, **more)

    def _mark_built(self) -> None:
        seen: set[str] = set()
        for index, variable in enumerate(self._head() + self._tail()):
            if path_of(variable) in seen:  # `.h5` files store state by name.
                hosts.load(self._host).rename(variable, f"{path_of(variable)}_{index}")
            seen.add(path_of(variable))
        super()._mark_built()

    def _head(self) -> list[Any]:
        return [variable for inner in self._ledger.inners for variable in _split_state(inner)[0]]

    def _tail(self) -> list[Any]:
        if not self._ledger.items:
            return []
        return self._slot_variables() + [v for inner in self._ledger.inners for v in _split_state(inner)[1]]

    def _initial_values(self) -> Iterable[tuple[Any, Any]]:
        yield from super()._initial_values()
        for inner in self._ledger.inners:
            if isinstance(inner, Hosted):
                yield from inner._initial_values()

    def _assign_averages(self, variables: list[Any]) -> Any:
        items = self._items_of(variables)
        if self._has("for_evaluation"):
            return self._run(tasks.to_evaluation, items)
        for inner, share in self._shares([item.variable for item in items]):
            evaluation.assign_averages(inner, share)

    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """Lets the inner optimizers end training."""
        for inner, share in self._shares([item.variable for item in self._items_of(var_list)]):
            if share and hasattr(inner, "finalize_variable_values"):
                inner.finalize_variable_values(share)

    def _serialized(self, inner: Any) -> Any:
        return library_of(self._host).utils.serialize_keras_object(inner)


def _forwarded(name: str) -> property:
    def read(self: "Wrapper") -> Any:
        return getattr(self._ledger.inners[0], name) if self._has_ledger() else None

    def write(self: "Wrapper", value: Any) -> None:
        if self._has_ledger():  # Before that, the host's constructor is setting its defaults.
            setattr(self._ledger.inners[0], name, value)

    return property(read, write, doc=f"The inner optimizer's `{name}`.")


class Wrapper(Driver):
    """Applies a rule after each step of one inner optimizer, whose rate and count are its own."""

    _first_parameters = (inspect.Parameter("optimizer", inspect.Parameter.POSITIONAL_OR_KEYWORD),)
    _passed_on = FORWARDED_ARGUMENTS
    _checkpoint_edge: ClassVar[str] = "lh_base_optimizer"  # Addons' name for the inner optimizer.

    def _inner_optimizers(self, given: dict[str, Any]) -> list[Any]:
        inner = self._accept(given["optimizer"])
        for name in FORWARDED_ARGUMENTS:
            if (value := given[name]) is not None:
                setattr(inner, name, clean(name, value, Rate))
        return [inner]

    def _hold_values(self) -> None:
        if hasattr(self, "_track_trackable"):
            self._track_trackable(self._ledger.inners[0], self._checkpoint_edge)

    learning_rate = lr = _forwarded("learning_rate")
    iterations = _forwarded("iterations")
    clipnorm, clipvalue, global_clipnorm = map(_forwarded, FORWARDED_ARGUMENTS[1:])
    weight_decay, use_ema, loss_scale_factor = map(_forwarded, ("weight_decay", "use_ema", "loss_scale_factor"))
    ema_momentum, ema_overwrite_frequency = map(_forwarded, ("ema_momentum", "ema_overwrite_frequency"))
    gradient_accumulation_steps, jit_compile = map(_forwarded, ("gradient_accumulation_steps", "jit_compile"))
    exclude_from_weight_decay, skipped_steps = map(_forwarded, ("exclude_from_weight_decay", "skipped_steps"))
    _learning_rate = _forwarded("_learning_rate")  # Where Keras 2's TensorBoard looks for a schedule.
    _model_variables_moving_average = _forwarded("_model_variables_moving_average")

    def __getattr__(self, name: str) -> Any:
        # These are no properties, because Keras would find the inner optimizer there and save it twice.
        if self._has_ledger() and name in ("optimizer", "_optimizer"):
            return self._ledger.inners[0]
        if self._has_ledger() and name in self._inner_arguments():
            return getattr(self._ledger.inners[0], name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._has_ledger() and not hasattr(type(self), name) and name in self._inner_arguments():
            setattr(self._ledger.inners[0], name, value)
        else:
            super().__setattr__(name, value)

    def _inner_arguments(self) -> set[str]:
        inner = self._ledger.inners[0]
        deeper = inner._inner_arguments() if isinstance(inner, Wrapper) else set()
        return (set(inspect.signature(type(inner).__init__).parameters) | deeper) - {"self", "name", "kwargs"}

    def _take_step(self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any) -> Any:
        inner, items = self._ledger.inners[0], self._with_gradients(gradients, variables).values()
        before = self._runtime.engine(self._ledger.settings.options).read(inner.iterations)
        with self._runtime.after(before):
            seeded = self._on_steps(items, lambda local, _: local.seed(before))
        with self._runtime.after(seeded):
            stepped = self._inner_step(inner, gradients, variables, aggregate, decayed)
        with self._runtime.after(stepped):
            return self._on_steps(
                items, lambda local, _: self._follow(local, before, local.engine.read(inner.iterations))
            )

    def _follow(self, local: Step, before: Any, after: Any) -> None:
        local.follow(before, after)

    def get_config(self) -> dict[str, Any]:
        own = {name: value for name, value in super().get_config().items() if name not in FORWARDED_ARGUMENTS}
        return {**own, "optimizer": self._serialized(self._ledger.inners[0])}


class Averaging(Wrapper):
    """A wrapper that keeps an average of each weight, in the slot "average"."""

    _checkpoint_edge = "awg_optimizer"

    def average_op(self, var: Any, average_var: Any, local_apply_state: dict[str, Any]) -> Any:
        """Override this to assign a variable's new average. `local_apply_state["iterations"]` counts earlier steps."""
        raise NotImplementedError(f"{type(self).__name__} must define average_op(var, average_var, local_apply_state).")

    def _follow(self, local: Step, before: Any, after: Any) -> None:
        if self._has("update") and type(self).average_op is Averaging.average_op:
            return local.follow(before, after)

        def average() -> None:
            for item in local.items:
                if item.gradient is not None:
                    self.average_op(item.variable, item.slots["average"], {"iterations": before})

        local.engine.when(after > before, average)

    def assign_average_vars(self, var_list: Iterable[Any]) -> Any:
        """Overwrites the variables with their averages. Those that this optimizer does not train are left alone."""
        return self._assign_averages(list(var_list))


class Swapping(Averaging):
    """An averaging wrapper with the extra methods of Addons' MovingAverage."""

    @property
    def has_shadow_copy(self) -> bool:
        """Whether there are averages to swap with."""
        return bool(self._ledger.items)

    def shadow_copy(self, model_weights: Iterable[Any]) -> None:
        """Makes the averages of the trainable weights now, rather than at the first step."""
        self._build(weight for weight in model_weights if weight.trainable)

    def swap_weights(self) -> Any:
        """Exchanges the weights and their averages. Calling it again undoes that, bit for bit."""
        if not self.has_shadow_copy:
            raise ValueError("There are no averages yet. Take a step, or call shadow_copy, first.")
        return self._run(tasks.swap, self._items_of(None))
