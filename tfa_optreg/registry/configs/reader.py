"""`Reader`: walks a config, and makes each optimizer and schedule in it, inner ones first."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.keras_host import ApiOptimizer
from tfa_optreg.protocols import Config, Value
from tfa_optreg.registry import by_name, calling, names, stock_arguments
from tfa_optreg.registry.configs import lookup
from tfa_optreg.registry.configs.errors import at, blaming
from tfa_optreg.registry.configs.forms import Named, named_in, names_a_class
from tfa_optreg.registry.configs.parameters import BY_SELECTOR, Parameters, spelled_by
from tfa_optreg.registry.messages import refuse_unknown_arguments
from tfa_optreg.selectors import is_pair
from tfa_optreg.settings import saved_selectors
from tfa_optreg.settings.settings import RATE
from tfa_optreg.spelling import fold
from tfa_optreg.transforms import naming

# Keras 2 marks its configs with this, and no constructor takes it.
_LEGACY_MARK = "is_legacy_optimizer"

# A group has one of these keys if it was saved, or made by `create_optimizer_spec`.
_OF_SAVED_GROUPS = frozenset(["weights", "selectors", "positions"])


@dataclasses.dataclass(frozen=True)
class Reader:
    """Makes a host's optimizers. Whatever is an object already stays as it is.

    An optimizer's name is looked up in this order:

    1. In Keras's form, among the classes that are registered with Keras under exactly that name.
    2. In our registry, where it may mean the host's own class.
    3. Folded, among all classes that Keras knows. Wrappers and groups are found here.

    Attributes:
        host: The name of the host.
        gets_overrides: Whether an outer optimizer will hand overrides to those that it makes.
        is_loading: Whether the config may come from a model's file. What Keras has saved of its
            own classes is then made again just as it was.
    """

    host: str
    gets_overrides: bool = False
    is_loading: bool = False

    # Optimizers

    def optimizer(
        self, given: Mapping[str, Value], further: Config, hparams: Value = None
    ) -> ApiOptimizer:
        """`further` has arguments that take the place of the config's."""
        named = named_in(given)
        named.arguments.pop(_LEGACY_MARK, None)
        if named.is_in_keras_form and self.host != "v1":
            cls = lookup.registered_optimizer(named, hosts.keras(self.host))
            if cls is not None:
                calling.refuse_hparams(cls.__name__, hparams)
                return self._by_its_own_method(cls, named, further)
        return self._by_name(named, further, hparams)

    def _by_its_own_method(self, cls: Any, named: Named, further: Config) -> Value:
        """Inner configs are left for the class's `from_config`. In ours, that uses a `Reader`."""
        parameters = Parameters([cls])
        with at("config"):
            arguments = parameters.with_true_names(named.arguments)
            if named.module is None:  # A person has written it.
                arguments = {name: parameters.value(name, arguments[name]) for name in arguments}
            with blaming(arguments):
                return cls.from_config(arguments | further)

    def _by_name(self, named: Named, further: Config, hparams: Value) -> ApiOptimizer:
        host = self.host
        if host == "v1" or names.is_known(named.name):
            with at(named.key):
                constructors = by_name.constructors(named.name, host)
            construct = functools.partial(
                by_name.make,
                named.name,
                host,
                hparams,
                gets_overrides=self.gets_overrides,
                is_saved=self._is_saved(named),
            )
        else:
            constructors = lookup.outside_registry(named.name, hosts.keras(host))
            if not constructors:
                with at(named.key):
                    raise lookup.unknown_optimizer(named.name, hosts.keras(host))
            calling.refuse_hparams(named.name, hparams)
            construct = functools.partial(self._best_fit, constructors, named)
        return self._made(construct, Parameters(constructors), named, further)

    def _best_fit(self, classes: list[Any], named: Named, arguments: Config) -> ApiOptimizer:
        """Calls the first of the classes that know the most of these arguments."""
        cls = max(classes, key=lambda each: len(arguments.keys() & calling.parameter_names(each)))
        if hosts.keras(self.host).is_stock(cls) and not self._is_saved(named):
            arguments = stock_arguments.of_optimizer(cls, arguments)
        with calling.naming_unknown_arguments(cls, arguments):
            return cls(**arguments)

    def _is_saved(self, named: Named) -> bool:
        return self.is_loading and named.looks_saved

    def _made(
        self,
        construct: Callable[[Config], Value],
        parameters: Parameters,
        named: Named,
        further: Config,
    ) -> Value:
        with at("config" if named.is_in_keras_form else ""):
            arguments = self.arguments(parameters, named.arguments)
            with blaming(arguments):
                return construct(arguments | further)

    def _inner_optimizer(self, given: Value) -> ApiOptimizer:
        if isinstance(given, str):
            given = {"name": given}
        if not isinstance(given, Mapping):
            return given
        named = named_in(given)
        its_host = self._host_of_saved(named) if named.is_in_keras_form else self.host
        return dataclasses.replace(self, host=its_host).optimizer(given, further={})

    def _host_of_saved(self, named: Named) -> str:
        """In Keras 2, a stock optimizer inside one of ours may be of the other host."""
        keras = hosts.keras(self.host)
        if lookup.registered_optimizer(named, keras) is not None:
            return self.host
        lookup.refuse_if_not_registered(named)
        stock = getattr(keras.stock_namespace(named.arguments), named.name, None)
        its_host = hosts.name_of_class(stock) if isinstance(stock, type) else None
        return its_host or self.host

    # Schedules

    def _schedule(self, given: Mapping[str, Value]) -> Value:
        named = named_in(given)
        keras = hosts.keras(self.host)
        with at(named.key):
            cls = lookup.schedule(named, keras)
        is_users = not keras.is_stock(cls) and not cls.__module__.startswith("tfa_optreg.")
        if is_users and named.is_in_keras_form:
            return self._by_its_own_method(cls, named, further={})

        def construct(arguments: Config) -> Value:
            if is_users:
                arguments = stock_arguments.with_float_rates(arguments)
            elif keras.is_stock(cls) and not self._is_saved(named):
                arguments = stock_arguments.of_schedule(arguments)
            with calling.naming_unknown_arguments(cls, arguments):
                return cls(**arguments) if is_users else cls.from_config(arguments)

        return self._made(construct, Parameters([cls]), named, further={})

    # Transforms

    def _transform(self, given: Value) -> Value:
        if isinstance(given, str):
            given = {"name": given}
        if not isinstance(given, Mapping):
            return given
        named = named_in(given)
        with at(named.key):
            cls = naming.class_named(named.name)

        def construct(arguments: Config) -> Value:
            with calling.naming_unknown_arguments(cls, arguments):
                return cls(**saved_selectors.from_config(arguments))

        return self._made(construct, Parameters([cls]), named, further={})

    # Arguments

    def arguments(self, parameters: Parameters, given: Mapping[str, Value]) -> Config:
        """A config's arguments as their constructor takes them."""
        arguments = parameters.with_true_names(serialization.with_jit_compile(given))
        gets_overrides = self.gets_overrides or bool(arguments.get("overrides"))
        inner = dataclasses.replace(self, gets_overrides=gets_overrides)
        for name, value in arguments.items():
            with at(name):
                arguments[name] = inner._argument(parameters, name, value)
        return arguments

    def _argument(self, parameters: Parameters, name: str, value: Value) -> Value:
        if parameters.takes_optimizer(name):
            return self._inner_optimizer(value)
        if name == "optimizers_and_layers":
            return _each(value, self._group)
        if name == "optimizer_specs":
            return _each(value, self._spec)
        if name == "overrides":
            return _by_selector(value, lambda own: self._overridden(parameters, own))
        if name == "transforms":
            return _each([value] if isinstance(value, Mapping) else value, self._transform)
        if name in BY_SELECTOR:
            return _by_selector(value, lambda part: self._schedule_or(spelled_by(part)))
        if name == "scale_fn":  # Keras saves a function in the form of a class.
            return value
        if name == RATE and isinstance(value, Mapping):
            return self._schedule(value)
        return self._schedule_or(parameters.value(name, value))

    def _schedule_or(self, value: Value) -> Value:
        return self._schedule(value) if names_a_class(value) else value

    def _overridden(self, parameters: Parameters, given: Value) -> Value:
        return self.arguments(parameters, given) if isinstance(given, Mapping) else given

    def _group(self, given: Value) -> Value:
        """A pair of an optimizer and its layers, or a dict with those two keys."""
        if isinstance(given, Mapping):
            spec = self._spec(given)
            if set(spec) == {"optimizer", "layers"}:
                return spec["optimizer"], spec["layers"]
        if not is_pair(given):
            raise TypeError(
                "A group must be a pair of an optimizer and its layers, or a dict with the keys "
                f"'optimizer' and 'layers'. Received: {given!r}"
            )
        optimizer, layers = given
        with at(0):
            return self._inner_optimizer(optimizer), layers

    def _spec(self, given: Value) -> Config:
        if isinstance(given, Mapping) and not _OF_SAVED_GROUPS & given.keys():
            given = _with_keys_of_group(given)
        if not isinstance(given, Mapping) or "optimizer" not in given:
            raise TypeError(f"A group must be a dict with the key 'optimizer'. Received: {given!r}")
        with at("optimizer"):
            return {**given, "optimizer": self._inner_optimizer(given["optimizer"])}


def _with_keys_of_group(given: Mapping[str, Value]) -> Config:
    """Spelled as MultiOptimizer reads them. It would pass over any other."""
    by_folded = {fold(key): key for key in ("optimizer", "layers", "is_default")}
    spec = {by_folded.get(fold(str(key)), str(key)): value for key, value in given.items()}
    if len(spec) < len(given):
        raise TypeError(f"A key is given twice. Received: {list(given)}")
    refuse_unknown_arguments("A group", spec, by_folded.values())
    return spec


def _each(given: Value, read: Callable[[Value], Value]) -> Value:
    """Anything but a list is left for the constructor to refuse."""
    if not isinstance(given, list | tuple):
        return given
    found = []
    for index, part in enumerate(given):
        with at(index):
            found.append(read(part))
    return found


def _by_selector(given: Value, read: Callable[[Value], Value]) -> Value:
    """A dict from selectors to values, or its pairs, with each value read."""

    def read_pair(pair: Value) -> Value:
        if isinstance(pair, Mapping) and len(pair) == 1:  # As in YAML's `- "@head": ...`.
            (pair,) = pair.items()
        return [pair[0], read(pair[1])] if is_pair(pair) else pair

    if not isinstance(given, Mapping):
        return _each(given, read_pair)
    pairs = []
    for pair in given.items():
        with at(str(pair[0])):
            pairs.append(read_pair(pair))
    return pairs
