"""What our optimizers look like from outside, on every host. Each host adds its API's own methods."""

import copy
import dataclasses
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.core import measuring, saved, summary, weight_lists
from tfa_optreg.core.loader import Loader
from tfa_optreg.core.node import Node, Role
from tfa_optreg.core.saved import Value
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.hosts import adapters, private, serialization
from tfa_optreg.hosts.host import LOAD_STATE, Host, KerasHost
from tfa_optreg.hosts.stock import Stock
from tfa_optreg.rules.base import Rule
from tfa_optreg.step import values

# From an optimizer and its arguments to the arguments for a new one.
Change: TypeAlias = Callable[[Any, dict[str, Any]], dict[str, Any]]


@dataclasses.dataclass
class Parts:
    """An optimizer's parts, in an object that Keras's attribute tracking leaves alone."""

    stepper: Stepper
    loader: Loader

    @classmethod
    def of(cls, stepper: Stepper) -> "Parts":
        return cls(stepper, Loader(stepper))


class Variables(list[Any]):
    """Keras 2 and Addons read `variables` both as a list and as a method."""

    def __call__(self) -> list[Any]:
        return self


class Facade:
    """Delegates to a stepper and a loader. `registry.classes` supplies the constructor, which calls `_start`."""

    _host: ClassVar[Host]
    _construct: ClassVar[
        Callable[..., None]
    ]  # The constructor, whatever a subclass makes of `__init__`.
    _rule_class: ClassVar[type[Rule]]
    _signature: ClassVar[inspect.Signature]
    _parts: Parts

    def _start(self, name: str, given: dict[str, Any], make_stepper: Callable[[], Stepper]) -> None:
        """Runs the API's own constructor, and then sets `_parts`."""
        raise NotImplementedError

    def _is_started(self) -> bool:
        return "_parts" in vars(self)

    def _synced(self) -> Stepper:
        self._host.sync(self._parts.stepper.model)
        return self._parts.stepper

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for method in vars(cls).keys() & _NEVER_CALLED:
            warnings.warn(
                f"{cls.__name__}.{method} is never called, because tfa_optreg takes the whole step itself. All that it "
                "does is lost: its maths, its clipping, or an accumulation of gradients such as TensorFlow Privacy's. "
                "To change the maths, write a tfa_optreg.Rule. To accumulate, pass gradient_accumulation_steps.",
                stacklevel=2,
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property):
            object.__setattr__(
                self, name, value
            )  # The base class would wrap or store it unchecked.
        elif (
            not hasattr(type(self), name)
            and self._is_started()
            and name in self._parts.stepper.inner_arguments()
        ):
            self._parts.stepper.set(name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        # These are no properties, because Keras would find inner optimizers there and save them twice.
        if not name.startswith("__") and self._is_started():
            stepper = self._parts.stepper
            if name in stepper.hidden or (
                name in stepper.inner_arguments() and not hasattr(type(self), name)
            ):
                return stepper.get(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __repr__(self) -> str:
        """Keras prints this when it refuses an optimizer of another API."""
        name = type(self).__name__
        others = " or ".join(
            f"tfa_optreg.optimizers.{host}.{name}"
            for host in ("keras3", "keras2")
            if host != self._host.name
        )
        return f"<{name} for {self._host.description} at {id(self):#x}; the other Keras needs {others}>"

    def _apply(
        self, pairs: Iterable[tuple[Any, Any]], aggregate: bool = True, decayed: Any = None
    ) -> Any:
        pairs = list(pairs)
        self._parts.loader.build([variable for _, variable in pairs])
        return self._parts.stepper.apply(pairs, aggregate, decayed)

    def _decayed_lr(self, var_dtype: Any) -> Any:
        """The rate of the next step, under the name that programs written for Addons log it by."""
        engine = self._host.runtime.engine()
        count = engine.read(self._parts.stepper.iterations)
        rate = values.current(
            self.learning_rate, count, engine, getattr(var_dtype, "name", var_dtype)
        )
        return values.decayed(rate, self._parts.stepper.rate_decay(), count)

    # State

    def _listed(self) -> list[Any]:
        self._parts.loader.hurry_if_located()
        stepper = self._parts.stepper
        listed = [
            entry.variable for _, entry in stepper.all_entries() if entry.role is not Role.HYPER
        ]
        if self._host.runtime.is_stateless:
            given = [value for node in stepper.ours() for value in node.settings.values().values()]
            listed += [total for node in stepper.ours() for total in node.totals.values()]
            listed += {id(value): value for value in given if values.is_variable(value)}.values()
        return listed

    def get_slot(self, var: Any, slot_name: str) -> Any:
        """A variable's slot. Raises KeyError if there is none."""
        self._parts.loader.hurry()
        return self._parts.stepper.state.slot(var, slot_name)

    def get_slot_names(self) -> list[str]:
        """The names of the slots made so far."""
        self._parts.loader.hurry_if_located()
        return self._parts.stepper.state.slot_names()

    def get_weights(self) -> list[np.ndarray]:
        """The state, followed by two arrays that say whose it is."""
        return weight_lists.sealed(list(self._parts.loader.arrays()))

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Loads what `get_weights` gave. If the variables are not known yet, the slots wait until they are."""
        self._parts.loader.load_arrays(weight_lists.as_values(weights))

    def reset_state(self) -> None:
        """Sets the step count and all slots back to their start, in inner optimizers too. Arguments are kept."""
        self._parts.loader.reset()

    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """Ends training: with `use_ema` or a schedule-free rule, the variables take their averages."""
        self._parts.loader.hurry()
        self._parts.stepper.finalize(list(var_list))

    # Seeing

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Prints each variable's path, rule, multiplier, decay and state size."""
        stepper = self._synced()
        self._parts.loader.hurry()
        self._parts.loader.build(self._parts.loader.model_variables())
        if not stepper.state.items:
            raise ValueError(
                "The variables are not known yet. Compile a built model with this optimizer, or build it."
            )
        print_fn(summary.table(stepper))

    def track_metrics(self, is_on: bool = True) -> None:
        """Measures every step that is traced from now on. See `read_metrics`."""
        if not (nodes := measuring.measurable(self._synced())):
            raise TypeError(
                f"Only tfa_optreg's own rules can be measured, and this {type(self).__name__} holds none."
            )
        for node in nodes:
            measuring.turn(node, is_on)

    def read_metrics(self) -> dict[str, float]:
        """What `callbacks.OptimizerMetrics` logs, over the steps since the last call."""
        return measuring.read(measuring.measurable(self._synced()))

    # Configs and copies

    def _uncopied(self) -> dict[str, Any]:
        """The arguments that a copy needs and that no config holds."""
        return {}

    def get_config(self) -> dict[str, Any]:
        """The arguments, as `from_config` takes them."""
        stepper = self._parts.stepper
        config = stepper.config_of(self._signature)
        return {"name": stepper.name} | serialization.encode_all(self._host, config)

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Any:
        """A new optimizer with the arguments that `get_config` gave."""
        return cls(**serialization.decode_all(cls._host, config, custom_objects))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy has state of its own, for the same variables or for copies of them."""
        twin = memo[id(self)] = _blank(self, keep_objects=True).make()
        vars(twin).update(copy.deepcopy(_own_attributes(self, twin), memo))
        self._parts.loader.hurry_if_located()
        twin.set_weights(self.get_weights())
        variables = [item.variable for item in self._parts.stepper.state.items.values()]
        twin._parts.loader.expect(
            lambda: [memo.get(id(variable), variable) for variable in variables]
        )
        return twin

    def __reduce__(self) -> Any:
        blank = _blank(self, keep_objects=False)
        return _unpickled, (blank, _own_attributes(self, blank.make()), self.get_weights())


def node_of(optimizer: Any, variables: Sequence[Any] = ()) -> Node:
    """An optimizer with all its loaded state in place. `variables` are those that it is taken to train."""
    if not isinstance(optimizer, Facade):
        return Stock(optimizer, hosts.keras(hosts.name_of_class(type(optimizer)) or ""))
    optimizer._parts.loader.hurry(variables)
    return optimizer._parts.stepper


_NEVER_CALLED = {
    "update_step",
    "_backend_update_step",
    "_resource_apply_dense",
    "_resource_apply_sparse",
    "_apply_dense",
    "_apply_sparse",
    "_create_slots",
    "_prepare_local",
    "_clip_gradients",
}


@dataclasses.dataclass
class _Blank:
    """How to make an optimizer of the same class and arguments, without state."""

    cls: Any
    host: str
    arguments: dict[str, Any]

    def make(self) -> Any:
        def made(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: made(part) for name, part in value.items()}
            return (
                value.make()
                if isinstance(value, _Blank)
                else list(map(made, value))
                if type(value) is list
                else value
            )

        cls = self.cls
        if isinstance(cls, str):
            cls = hosts.keras(self.host).library.utils.get_registered_object(cls)
        if not issubclass(cls, Facade):
            return cls.from_config(dict(self.arguments))
        optimizer = object.__new__(cls)
        cls._construct(optimizer, **made(self.arguments))
        return optimizer


def _unchanged(optimizer: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments


def remade(optimizer: Any, change: Change) -> Any:
    """A new optimizer without state. `change` gives the arguments for it, and for each one inside it."""
    if hasattr(optimizer, "inner_optimizer"):
        return type(optimizer)(remade(optimizer.inner_optimizer, change))
    return _blank(optimizer, keep_objects=True, change=change).make()


def _blank(optimizer: Any, keep_objects: bool, change: Change = _unchanged) -> _Blank:
    """With `keep_objects`, layers, variables and callables stay as they are, which a pickle cannot do."""
    cls, host = type(optimizer), hosts.name_of_class(type(optimizer)) or ""
    named = vars(cls).get(
        "_registered_name", cls
    )  # A class that a function made cannot be pickled itself.
    if not isinstance(optimizer, Facade):
        return _Blank(named, host, change(optimizer, optimizer.get_config()))

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(key, part) for key, part in value.items()}
        if isinstance(value, list):
            return [plain(name, part) for part in value]
        if name == "optimizer":
            return _blank(value, keep_objects, change)
        is_given = any(value is given for given in stepper.settings.values().values())
        if values.is_function(value) and (keep_objects or values.takes_step(value)):
            return value
        return (
            value
            if is_given and keep_objects
            else serialization.encode(optimizer._host, name, value)
        )

    stepper = optimizer._parts.stepper
    arguments = (
        {"name": stepper.name} | stepper.config_of(optimizer._signature) | optimizer._uncopied()
    )
    return _Blank(named, host, change(optimizer, plain("", arguments)))


def _own_attributes(optimizer: Facade, fresh: Facade) -> dict[str, Any]:
    """What a subclass or a user has put on an optimizer."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in vars(fresh) and name[:6] != "_self_"
    }


def _unpickled(blank: _Blank, attributes: dict[str, Any], arrays: list[np.ndarray]) -> Any:
    optimizer = blank.make()
    vars(optimizer).update(attributes)
    optimizer.set_weights(arrays)
    return optimizer


class StoredFacade(Facade):
    """What the keras3 and keras2 facades share."""

    _host: ClassVar[KerasHost]

    def _refuse_v1_graph(self) -> None:
        if hosts.in_v1_graph():
            raise RuntimeError(
                f"{self._host.name} optimizers do not work in a v1 graph or an Estimator. "
                f"Use tfa_optreg.optimizers.legacy.{type(self).__name__}."
            )

    def _adopt(self, stepper: Stepper) -> None:
        """Takes over the count that the API's constructor has made, and watches its list for a subclass's variables."""
        host, this = self._host, weakref.ref(self)
        made = host.tracked_variables(self)
        if stepper.has_own_count:
            stepper.state.count = made[0]
        stepper.added = lambda: (
            [] if this() is None else host.tracked_variables(this())[len(made) :]
        )
        self._parts = Parts.of(stepper)
        stepper.make_head()

    @property
    def weights(self) -> list[Any]:
        """Addons' name for `variables`."""
        return self._listed()

    @property
    def variables(self) -> Any:
        """The state, in its saved order."""
        return Variables(self._listed())

    @property
    def _model_variables_moving_average(self) -> list[Any]:
        """Where Keras's SwapEMAWeights looks. Without averages the attribute is missing, and the callback raises."""
        return self._parts.stepper.ema_slots()

    def save_own_variables(self, store: Any) -> None:
        count = 0
        for count, value in enumerate(self._parts.loader.arrays(), 1):
            store[str(count - 1)] = value
        store["count"] = np.array(count)
        adapters.save(self._host, self._parts.stepper.model, store)

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        if not keys:  # The file of a model that was never compiled.
            return
        private.find(
            self._host.library, LOAD_STATE
        )  # Unless that is patched, the weights may not be loaded yet.
        count = int(np.asarray(store["count"])) if "count" in keys else len(keys)
        if missing := {str(index) for index in range(count)} - keys:
            raise saved.damaged(f"the arrays {sorted(missing)} are missing")
        arrays = [
            Value(np.shape(store[str(i)]), lambda i=i: np.asarray(store[str(i)]))
            for i in range(count)
        ]  # type: ignore[misc]
        if "count" not in keys and self._is_stock_store(store):
            return self._parts.loader.load(saved.Saved.foreign(), with_weights=True)
        adapters.restore(self._host, self._parts.stepper.model, store)
        self._parts.loader.load_arrays(arrays, with_weights=True)

    def _is_stock_store(self, store: Any) -> bool:
        return False
