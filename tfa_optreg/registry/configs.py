"""The one reader of configs, as Keras saves them and as people write them.

A config names a class in either of two forms, and so does each optimizer, schedule or transform
inside it:

    {"name": "novograd", "weight_decay": "1e-2"}
    {"class_name": "NovoGrad", "config": {"weight_decay": 0.01}}

Names are only looked up. Nothing is evaluated or imported.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

from tfa_optreg import hosts
from tfa_optreg.checks import clean, plain
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost, classes_in
from tfa_optreg.hosts.facade import Ours, blueprint_of
from tfa_optreg.hosts.serialization import CustomObjects, StandIn
from tfa_optreg.parts.selectors import is_pair
from tfa_optreg.protocols import Config, Value
from tfa_optreg.registry import calling, names
from tfa_optreg.registry.calling import Constructor
from tfa_optreg.rules import fields
from tfa_optreg.rules.matrices import OnMatrices
from tfa_optreg.step import saved_selectors
from tfa_optreg.step.options import Options
from tfa_optreg.step.saved_selectors import CONFIG_KEYS
from tfa_optreg.step.settings import MULTIPLIER, RATE
from tfa_optreg.text import fold, suggestion
from tfa_optreg.transforms.base import Transform, transform_named


def read_optimizer(config: Config, host: str, further: Config, hparams: Value) -> ApiOptimizer:
    """`further` has arguments that take the place of the config's."""
    return _Reader(host).optimizer(config, further, hparams)


def read_arguments(
    cls: type, config: Config, host: str, custom_objects: CustomObjects = None
) -> Config:
    """What a class's `from_config` must give its constructor."""
    scope: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    # In Keras 3 an empty scope would replace the one in which `load_model` has its custom objects.
    if custom_objects:
        scope = hosts.keras(host).library.utils.custom_object_scope(custom_objects)
    with scope:
        return _Reader(host, is_loading=True).arguments(_Parameters([cls]), plain(config))


def read_transforms(given: Value, host: str) -> Value:
    """The option `transforms` of a constructor or a setter, with its names and dicts made."""
    with _without_path():
        return _Reader(host).transforms(plain(given))


# The two forms

_KERAS_KEYS = (
    "class_name",
    "config",
    "module",
    "registered_name",
    "build_config",
    "shared_object_id",
    "__passive_serialization__",
)


class _Named(NamedTuple):
    """A class's name and its arguments.

    Attributes:
        key: The key that has the name: "name", or "class_name" in Keras's form.
        registered_name: What Keras has added when it saved the config, or None.
        module: The same. It is never imported.
    """

    key: str
    name: str
    arguments: Config
    registered_name: str | None = None
    module: str | None = None

    @property
    def is_in_keras_form(self) -> bool:
        return self.key == "class_name"

    @property
    def looks_saved(self) -> bool:
        """Keras's older formats have no module, but a `get_config` gives the object's name."""
        return self.is_in_keras_form and (self.module is not None or "name" in self.arguments)


def _names_a_class(value: object) -> bool:
    return isinstance(value, Mapping) and any(
        fold(str(key)) in ("name", "classname") for key in value
    )


def _named_in(given: Mapping[str, Value]) -> _Named:
    """Raises if the config is in neither form."""
    keys: dict[str, str] = {}
    for key in given:
        first = keys.setdefault(fold(str(key)), key)
        if first != key and fold(str(key)) in map(fold, ("name", *_KERAS_KEYS)):
            raise TypeError(f"{first} is given twice. Received: {list(given)}")
    if "classname" in keys:
        return _in_keras_form(given, keys)
    if "name" not in keys:
        hints = {key: suggestion(str(key), ["name", "class_name"]) for key in given}
        hint = next((f" It has {key!r}.{hint}" for key, hint in hints.items() if hint), "")
        raise ValueError(
            f"A config needs the key 'name', or the keys 'class_name' and 'config'.{hint} "
            f"Received: {list(given)}"
        )
    arguments = {key: value for key, value in given.items() if key != keys["name"]}
    return _Named("name", _as_name(given[keys["name"]]), arguments)


def _in_keras_form(given: Mapping[str, Value], keys: Mapping[str, str]) -> _Named:
    stray = [key for folded, key in keys.items() if folded not in map(fold, _KERAS_KEYS)]
    if stray:
        raise TypeError(
            f"The keys {stray} cannot stand beside 'class_name'. Put arguments under 'config', or "
            "write 'name' for 'class_name'."
        )
    arguments = given.get(keys.get("config", "config")) or {}
    if not isinstance(arguments, Mapping):
        raise TypeError(f"A config must be a dict. Received: {arguments!r}")
    name = _as_name(given[keys["classname"]])
    registered_name, module = given.get("registered_name"), given.get("module")
    return _Named("class_name", name, dict(arguments), registered_name, module)


def _as_name(value: Value) -> str:
    if not isinstance(value, str):
        raise TypeError(
            f"The name of an optimizer or schedule must be a string. Received: {value!r}"
        )
    return value.strip()


# Walking a config

# Keras 2 marks its configs with this, and no constructor takes it.
_LEGACY_MARK = "is_legacy_optimizer"

# A group has one of these keys if it was saved, or made by `create_optimizer_spec`.
_OF_SAVED_GROUPS = frozenset(["weights", "selectors", "positions"])


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Makes all that a config names, inner ones first. What is an object already stays as it is.

    An optimizer's name is looked up in this order:

    1. In Keras's form, among the classes that are registered with Keras under exactly that name.
    2. In our table of names, where it may mean the host's own class.
    3. Folded, among all classes that Keras knows. Wrappers and groups are found here.

    Attributes:
        host: The name of the host.
        to_come: The arguments that an outer optimizer will hand to those that it makes.
        is_loading: Whether the config may come from a model's file. What Keras has saved of its
            own classes is then made again just as it was.
    """

    host: str
    to_come: tuple[str, ...] = ()
    is_loading: bool = False

    # Optimizers

    def optimizer(
        self, given: Mapping[str, Value], further: Config, hparams: Value = None
    ) -> ApiOptimizer:
        named = _named_in(given)
        named.arguments.pop(_LEGACY_MARK, None)
        if named.is_in_keras_form and self.host != "v1":
            cls = _registered_optimizer(named, hosts.keras(self.host))
            if cls is not None:
                calling.refuse_hparams(cls.__name__, hparams)
                return self._by_its_own_method(cls, named, further)
        return self._by_name(named, further, hparams)

    def _by_its_own_method(self, cls: Any, named: _Named, further: Config) -> Value:
        """Inner configs are left for the class's `from_config`. In ours, that reads them."""
        parameters = _Parameters([cls])
        with at("config"):
            arguments = parameters.with_true_names(named.arguments)
            if named.module is None:  # A person has written it.
                arguments = {name: parameters.value(name, arguments[name]) for name in arguments}
            with _blaming(arguments):
                return cls.from_config(arguments | further)

    def _by_name(self, named: _Named, further: Config, hparams: Value) -> ApiOptimizer:
        host = self.host
        if host == "v1" or names.is_known(named.name):
            with at(named.key):
                constructors = names.constructors(named.name, host)
            construct = functools.partial(
                names.make,
                named.name,
                host,
                hparams,
                to_come=self.to_come,
                is_saved=self._is_saved(named),
            )
        else:
            constructors = classes_outside_table(named.name, hosts.keras(host))
            if not constructors:
                with at(named.key):
                    raise _unknown_optimizer(named.name, hosts.keras(host))
            calling.refuse_hparams(named.name, hparams)
            construct = functools.partial(self._best_fit, constructors, named)
        return self._made(construct, _Parameters(constructors), named, further)

    def _best_fit(self, classes: list[Any], named: _Named, arguments: Config) -> ApiOptimizer:
        """Calls the first of the classes that know the most of these arguments."""
        cls = max(classes, key=lambda each: len(arguments.keys() & calling.parameter_names(each)))
        if hosts.keras(self.host).is_stock(cls) and not self._is_saved(named):
            arguments = calling.clean_for_optimizer(cls, arguments)
        with calling.naming_unknown_arguments(cls, arguments):
            return cls(**arguments)

    def _is_saved(self, named: _Named) -> bool:
        return self.is_loading and named.looks_saved

    def _made(
        self,
        construct: Callable[[Config], Value],
        parameters: "_Parameters",
        named: _Named,
        further: Config,
    ) -> Value:
        with at("config" if named.is_in_keras_form else ""):
            arguments = self.arguments(parameters, named.arguments)
            with _blaming(arguments):
                return construct(arguments | further)

    def _inner_optimizer(self, given: Value) -> ApiOptimizer:
        if isinstance(given, str):
            given = {"name": given}
        if not isinstance(given, Mapping):
            return given
        named = _named_in(given)
        its_host = self._host_of_saved(named) if named.is_in_keras_form else self.host
        return dataclasses.replace(self, host=its_host).optimizer(given, further={})

    def _host_of_saved(self, named: _Named) -> str:
        """In Keras 2, a stock optimizer inside one of ours may be of the other host."""
        keras = hosts.keras(self.host)
        if _registered_optimizer(named, keras) is not None:
            return self.host
        _refuse_if_not_registered(named)
        stock = getattr(keras.stock_namespace(named.arguments), named.name, None)
        its_host = hosts.name_of_class(stock) if isinstance(stock, type) else None
        return its_host or self.host

    # Schedules

    def _schedule(self, given: Mapping[str, Value]) -> Value:
        named = _named_in(given)
        keras = hosts.keras(self.host)
        with at(named.key):
            cls = _schedule_class(named, keras)
        is_users = not keras.is_stock(cls) and not cls.__module__.startswith("tfa_optreg.")
        if is_users and named.is_in_keras_form:
            return self._by_its_own_method(cls, named, further={})

        def construct(arguments: Config) -> Value:
            if is_users:
                arguments = calling.with_float_rates(arguments)
            elif keras.is_stock(cls) and not self._is_saved(named):
                arguments = calling.clean_for_schedule(arguments)
            with calling.naming_unknown_arguments(cls, arguments):
                return cls(**arguments) if is_users else cls.from_config(arguments)

        return self._made(construct, _Parameters([cls]), named, further={})

    # Transforms

    def transforms(self, given: Value) -> Value:
        """`Options` checks what comes of it."""
        listed = [given] if isinstance(given, str | Mapping) else given
        return _each(listed, self._transform)

    def _transform(self, given: Value) -> Value:
        if isinstance(given, str):
            given = {"name": given}
        if not isinstance(given, Mapping):
            return given
        named = _named_in(given)
        with at(named.key):
            cls = transform_named(named.name)

        def construct(arguments: Config) -> Value:
            with calling.naming_unknown_arguments(cls, arguments):
                return cls(**saved_selectors.from_config(arguments))

        return self._made(construct, _Parameters([cls]), named, further={})

    # Arguments

    def arguments(self, parameters: "_Parameters", given: Mapping[str, Value]) -> Config:
        """A config's arguments as their constructor takes them."""
        arguments = parameters.with_true_names(serialization.with_jit_compile(given))
        inner = dataclasses.replace(self, to_come=self.to_come + names.passed_inward(arguments))
        for name, value in arguments.items():
            with at(name):
                arguments[name] = inner.argument(parameters, name, value)
        return arguments

    def argument(self, parameters: "_Parameters", name: str, value: Value) -> Value:
        if parameters.takes_optimizer(name):
            return self._inner_optimizer(value)
        if name == "optimizers_and_layers":
            return _each(value, self._group)
        if name == "optimizer_specs":
            return _each(value, self._spec)
        if name == "overrides":
            return _by_selector(value, lambda own: self._overridden(parameters, own))
        if name == "transforms":
            return self.transforms(value)
        if name in BY_SELECTOR:
            return _by_selector(value, lambda part: self._schedule_or(_spelled_by(part)))
        if name == "scale_fn":  # Keras saves a function in the form of a class.
            return value
        if name == RATE and isinstance(value, Mapping):
            return self._schedule(value)
        return self._schedule_or(parameters.value(name, value))

    def _schedule_or(self, value: Value) -> Value:
        return self._schedule(value) if _names_a_class(value) else value

    def _overridden(self, parameters: "_Parameters", given: Value) -> Value:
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
    calling.refuse_unknown_arguments("A group", spec, by_folded.values())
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


# Keys and strings

_WHOLE_NUMBER = re.compile(r"[+-]?\d+")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_FLAG_WORDS = {"yes": True, "on": True, "no": False, "off": False}

_OPTIMIZERS = ("optimizer", "inner_optimizer", "default")

# A transform has "only", and Keras's Muon has "exclude_layers" too.
_ALWAYS_TEXT = ("name", *CONFIG_KEYS, *fields.selecting(Options), "only", "exclude_layers")

# The arguments that hold pairs of a selector and a value.
BY_SELECTOR = fields.by_selector(Options) + fields.by_selector(OnMatrices)


class _Parameters:
    """What the constructors that may come to take a config tell about its keys and strings."""

    def __init__(self, constructors: list[Constructor]) -> None:
        self._defaults = calling.defaults_of(*constructors)
        self._never_converted = set(_ALWAYS_TEXT)
        self._optimizers = set(_OPTIMIZERS)
        self._flags_or_words: set[str] = set()
        for constructor in constructors:
            for parameter in calling.parameters_of(constructor):
                if isinstance(parameter.default, str) or _is_text(parameter.annotation):
                    self._never_converted.add(parameter.name)
            if isinstance(constructor, type) and issubclass(constructor, Ours):
                self._flags_or_words.add("jit_compile")
                self._note_fields(blueprint_of(constructor).rule)
            elif isinstance(constructor, type) and issubclass(constructor, Transform):
                self._note_fields(constructor)

    def _note_fields(self, maths: type) -> None:
        annotations = fields.annotations(maths)
        self._never_converted.update(name for name in annotations if _is_text(annotations[name]))
        self._never_converted.update(fields.selecting(maths))
        self._optimizers -= annotations.keys()  # A user's rule or transform may have any names.

    def takes_optimizer(self, name: str) -> bool:
        return name in self._optimizers

    def with_true_names(self, given: Mapping[str, Value]) -> Config:
        """Each key as its parameter is spelled. Any other stays, for the constructor to refuse."""
        by_folded = {fold(name): name for name in (*self._defaults, MULTIPLIER)}
        if RATE in self._defaults:
            by_folded.setdefault("lr", RATE)
        renamed: Config = {}
        for key, value in given.items():
            name = key if key in self._defaults else by_folded.get(fold(str(key)), str(key))
            if name in renamed:
                raise TypeError(f"{name} is given twice. Received: {list(given)}")
            renamed[name] = value
        return renamed

    def value(self, name: str, given: Value) -> Value:
        """A string stands for the number or flag that it spells."""
        if name in self._never_converted:
            return given
        value = _spelled_by(given)
        default = self._defaults.get(name)
        if isinstance(value, str) and type(default) is bool:
            value = _FLAG_WORDS.get(value.strip().lower(), value)
        if name == RATE and type(value) is int:
            return clean(name, value, float)  # Keras refuses a whole number there.
        # Keras would fail much later on such a number, and would take any such flag for True.
        if isinstance(value, str) and type(default) in (int, float):
            raise TypeError(f"{name} must be a number. Received: {name}={given!r}")
        if isinstance(value, str) and type(default) is bool and name not in self._flags_or_words:
            raise TypeError(f"{name} must be true or false. Received: {name}={given!r}")
        return value


def _spelled_by(given: Value) -> Value:
    """The number, flag or None that a string spells, also inside a list. Anything else stays."""
    if type(given) is list:
        return list(map(_spelled_by, given))
    if not isinstance(given, str):
        return given
    text = given.strip().lower()
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    if _NUMBER.fullmatch(text):
        return float(text)
    return _WORDS.get(text, given)


def _is_text(annotation: object) -> bool:
    return annotation is str or str in get_args(annotation)


# Finding a class: by its exact name as Keras would, or by a folded one

_HOW_TO_REGISTER = (
    "Register your own with keras.utils.register_keras_serializable, or pass it in custom_objects."
)


def _registered_optimizer(named: _Named, host: KerasHost) -> Any:
    """The class that Keras has under exactly this name, unless that is a stock one. Or None."""
    bases = tuple(each.base for each in hosts.imported_keras() if each.library is host.library)
    is_stock_name = named.name in host.stock_classes()
    for name in (named.registered_name, None if is_stock_name else named.name):
        cls = host.library.utils.get_registered_object(str(name))
        if isinstance(cls, type) and issubclass(cls, (*bases, StandIn)):
            return cls
    return None


def classes_outside_table(name: str, host: KerasHost) -> list[Any]:
    """The wrappers, groups and other classes of this name that Keras knows. Its own comes first."""
    found = [_by_folded_name(name, _registered(host, host.base))]
    if not names.has_prefix(name):
        found.insert(0, _by_folded_name(name, _stock_optimizers(host)))
    return [cls for cls in found if cls is not None]


def _unknown_optimizer(name: str, host: KerasHost) -> ValueError:
    in_registry = names.list_optimizers(host=host.name)
    every_name = [*_stock_optimizers(host), *_registered(host, host.base), *in_registry]
    known = sorted({fold(each): each for each in every_name}.values(), key=fold)
    return ValueError(
        f"Unsupported optimizer name: {name}.{suggestion(name, known)} It is no known optimizer. "
        f"{_HOW_TO_REGISTER} Supported names are: {', '.join(known)}"
    )


def _stock_optimizers(host: KerasHost) -> dict[str, type]:
    loss_scaler = host.library.mixed_precision.LossScaleOptimizer
    return host.stock_classes() | {"LossScaleOptimizer": loss_scaler}


def _schedule_class(named: _Named, host: KerasHost) -> Any:
    """Keras's own, ours, or a user's."""
    namespace = host.library.optimizers.schedules
    base = namespace.LearningRateSchedule
    stock = classes_in(namespace, base)
    registered_object = host.library.utils.get_registered_object
    candidates = [
        registered_object(str(named.registered_name)),
        stock.get(named.name),
        registered_object(named.name),
    ]
    classes = _registered(host, base) | stock
    if not _is_another_packages(named):
        candidates.append(_by_folded_name(named.name, classes))
    for cls in candidates:
        if isinstance(cls, type) and issubclass(cls, base):
            return cls
    raise ValueError(
        f"{named.registered_name or named.name!r} is no known schedule."
        f"{suggestion(named.name, classes)} {_HOW_TO_REGISTER} These are known: "
        f"{', '.join(sorted(classes))}"
    )


def _refuse_if_not_registered(named: _Named) -> None:
    """A saved class of a user's must not be taken for another that has the same plain name."""
    if _is_another_packages(named):
        raise ValueError(
            f"The config names the class {named.registered_name or named.name!r}, which is no "
            f"known optimizer. {_HOW_TO_REGISTER}"
        )


def _is_another_packages(named: _Named) -> bool:
    """Whether Keras has saved it with a module that is neither its own nor ours."""
    package = (named.module or "keras").partition(".")[0]
    return package not in ("keras", "tf_keras", "tensorflow", "tfa_optreg")


def _registered(host: KerasHost, base: type) -> dict[str, type]:
    """By their names without a package. Ours come last, and so win."""
    found = host.library.utils.get_custom_objects().items()
    ours_last = sorted(found, key=lambda pair: pair[0].startswith("tfa_optreg"))
    classes = {
        name: cls for name, cls in ours_last if isinstance(cls, type) and issubclass(cls, base)
    }
    return {name.rpartition(">")[2]: cls for name, cls in classes.items()}


def _by_folded_name(name: str, classes: Mapping[str, type]) -> type | None:
    wanted = fold(name).removeprefix(fold(names.PREFIX))
    return {fold(known): cls for known, cls in classes.items()}.get(wanted)


# The path of the bad key, such as "optimizer.learning_rate.peak", in an error

_LOCATED = re.compile(r"In the config, at (.+?): (.*)", re.DOTALL)

_LONGEST_MESSAGE = 1500


@contextlib.contextmanager
def at(key: str | int) -> Iterator[None]:
    """A scope for reading one key or index of a config. Such scopes nest, and "" adds nothing."""
    try:
        yield
    except (TypeError, ValueError) as error:
        _add_to_path(error, key)
        raise


@contextlib.contextmanager
def _blaming(keys: Iterable[str]) -> Iterator[None]:
    """A scope for a constructor. Its error is put down to the first of the keys that it names."""
    try:
        yield
    except (TypeError, ValueError) as error:
        words = [] if _LOCATED.match(str(error)) else re.findall(r"\w+", str(error))
        blamed = next((word for word in words if word in keys), None)
        if blamed is not None:
            _add_to_path(error, blamed)
        raise


@contextlib.contextmanager
def _without_path() -> Iterator[None]:
    """A scope for reading what a program has passed, and so is in no config."""
    try:
        yield
    except (TypeError, ValueError) as error:
        located = _LOCATED.match(str(error))
        if located:
            _, problem = located.groups()
            error.args = (problem,)
        raise


def shortened(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    """A message may quote a value of any size."""
    return text if len(text) <= longest else f"{text[:longest]}..."


def _add_to_path(error: Exception, key: str | int) -> None:
    if key == "":
        return
    located = _LOCATED.match(str(error))
    inner_path, problem = located.groups() if located else ("", str(error))
    path = f"[{key}]" if isinstance(key, int) else shortened(key, 60)
    if inner_path:
        path += inner_path if inner_path.startswith("[") else f".{inner_path}"
    error.args = (f"In the config, at {shortened(path, 200)}: {shortened(problem)}",)
