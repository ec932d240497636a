"""The table of optimizers' names, and what a name gives on each host."""

import contextlib
import fnmatch
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from tfa_optreg import backends, hosts
from tfa_optreg.hosts.base import ApiOptimizer
from tfa_optreg.hosts.facade import Ours, blueprint_of
from tfa_optreg.protocols import Config, Value, is_schedule
from tfa_optreg.registry import calling
from tfa_optreg.registry.calling import EXCLUDED, Constructor
from tfa_optreg.rules import fields
from tfa_optreg.step.settings import RATE
from tfa_optreg.text import fold, suggestion

# Before a name, this insists on our class where the host has one of its own.
PREFIX = "tfa_optreg>"


# The table


@dataclass(frozen=True, eq=False)
class Entry:
    """What a name stands for.

    Attributes:
        kind: A "class" is an optimizer class of one host. A "factory" is a function of
            `(learning_rate, hparams)`, whose host shows only when it is called. A "preset" is a
            built-in name for other optimizers.
        registered: The rule, class or function.
        own_constructor: From a host's name to the registered thing there, or to None if it does
            not work there.
        defaults: Arguments that apply when the optimizer is made by this name.
        is_built_in: Whether it comes with the package.
    """

    name: str
    kind: Literal["rule", "class", "factory", "preset"]
    registered: Any
    own_constructor: Callable[[str], Constructor | None]
    description: str
    aliases: tuple[str, ...] = ()
    defaults: Mapping[str, Value] = field(default_factory=dict)
    is_built_in: bool = False

    @property
    def is_rule(self) -> bool:
        return self.kind == "rule"

    def constructor(self, host: str) -> Constructor | None:
        """What the name means on a host, whose own class keeps its name."""
        return stock_class(self.name, host) or self.own_constructor(host)

    def supports(self, host: str) -> bool:
        try:
            return self.constructor(host) is not None
        except ImportError:
            return False


class _Table:
    """Entries under one or more folded names each. Its changes can be undone.

    Attributes:
        listeners: Each is called after every change.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.listeners: list[Callable[[], None]] = []
        self._entries: dict[str, Entry] = {}  # Replaced whole, so that reading needs no lock.

    def get(self, name: str) -> Entry | None:
        return self._entries.get(fold(name))

    def values(self) -> list[Entry]:
        """Each entry once."""
        return list(dict.fromkeys(self._entries.values()))

    def add(self, entry: Entry) -> None:
        folded = map(fold, [entry.name, *entry.aliases])
        with self.lock, self.undone_on_error():
            self._replace(self._entries | dict.fromkeys(folded, entry))

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """A scope at whose end the table is as it was."""
        before = self._entries
        try:
            yield
        finally:
            self._replace(before)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        before = self._entries
        try:
            yield
        except BaseException:
            self._replace(before)
            raise

    def _replace(self, entries: dict[str, Entry]) -> None:
        if entries is self._entries:
            return
        with self.lock:
            self._entries = entries
            for listener in self.listeners:
                listener()


table = _Table()


def temporary_registrations() -> contextlib.AbstractContextManager[None]:
    """A context whose registrations are undone at its end, in Keras's tables too."""
    return table.undone()


# Finding names


def list_optimizers(pattern: str = "*", host: str | None = None) -> list[str]:
    """The registered names, in alphabetical order.

    Args:
        pattern: A glob, such as "*adam*", that the name or one of its aliases must match.
        host: If given, "keras3", "keras2", "legacy" or "v1", on which the optimizer must work.
    """
    host_name = hosts.clean_name(host) if host else None
    found = [entry for entry in entries(pattern) if not host_name or entry.supports(host_name)]
    return [names_of(entry)[0] for entry in found]


def entries(pattern: str = "*") -> list[Entry]:
    """The entries with a name or alias that matches a glob, in alphabetical order."""
    glob = pattern.strip().lower()
    globs = [glob] if "[" in glob else [glob, fold(glob)]  # Folding would spoil a range, as [a-c].

    def matches(entry: Entry) -> bool:
        folded = [fold(name) for name in names_of(entry)]
        return any(fnmatch.fnmatchcase(name, each) for name in folded for each in globs)

    return sorted(filter(matches, table.values()), key=lambda entry: entry.name.lower())


def names_of(entry: Entry) -> list[str]:
    """An entry's name and aliases, less any that something else has taken over."""
    return [name for name in (entry.name, *entry.aliases) if table.get(name) is entry]


def find(name: str, host: str | None = None) -> Entry:
    """Raises, with the names that work on `host`, if this one is not known."""
    entry = table.get(_without_prefix(name))
    if entry is not None:
        return entry
    known = [known for each in table.values() for known in names_of(each)]
    nearest = suggestion(name.strip(), known)
    supported = ", ".join(list_optimizers(host=host))
    raise ValueError(
        f"Unsupported optimizer name: {name}.{nearest} Supported names are: {supported}"
    )


def is_known(name: str) -> bool:
    return table.get(_without_prefix(name)) is not None


def has_prefix(name: str) -> bool:
    return fold(name).startswith(fold(PREFIX))


def _without_prefix(name: str) -> str:
    return name.partition(">")[2] if has_prefix(name) else name


def stock_class(name: str, host: str) -> type | None:
    """The host's own class of that name."""
    classes = hosts.load(host).stock_classes()
    return next((cls for own, cls in classes.items() if fold(own) == fold(name)), None)


# Making the optimizer that a name stands for

# Our rule and its arguments for what a name means to the host, where that is not our rule of the
# same name. Keras's AdamW multiplies its decay by the rate, as our Adam does.
_OUR_EQUALS: dict[str, tuple[str, Config]] = {
    "AdamW": ("Adam", {"weight_decay": 0.004}),
    "Momentum": ("SGD", {"momentum": 0.9}),
}
_DIFFERENT_FROM_KERAS = ("LAMB", "Muon")

# Keras 3's classes that we never choose for a user. Its ScheduleFreeAdamW has no weights for
# evaluation, and in `fit` on TensorFlow it zeroes the model. The others mistreat sparse gradients.
_BROKEN = ("ScheduleFreeAdamW",)
_BROKEN_ON_TENSORFLOW = (*_BROKEN, "Adagrad", "Ftrl", "RMSProp")

# What we call the arguments of v1's classes. `decay` is RMSProp's, and ours is another thing.
_FROM_V1 = {"beta1": "beta_1", "beta2": "beta_2", "decay": "rho", "use_nesterov": "nesterov"}


def passed_inward(arguments: Config) -> tuple[str, ...]:
    """Those arguments of a wrapper or of groups that only our own classes can be handed."""
    return tuple(name for name in ("overrides", "shard_state") if arguments.get(name))


def make(
    name: str,
    host: str,
    hparams: Value = None,
    arguments: Config | None = None,
    to_come: Sequence[str] = (),
    is_saved: bool = False,
) -> ApiOptimizer:
    """A name that the host has too means its class, unless it is broken or an argument needs ours.

    `to_come` names arguments of ours that a wrapper or groups will still hand it. With
    `is_saved`, a file names the host's class, and holds the state for that.
    """
    arguments = arguments or {}
    entry, constructor = _look_up(name, host)
    if entry.kind == "factory" and constructor is entry.registered:
        return _from_factory(name, constructor, host, hparams, arguments)
    defaults = entry.defaults if constructor is entry.own_constructor(host) else {}
    ours, our_defaults = _our_equal(entry, constructor, host)
    if ours is None:
        return calling.construct(constructor, hparams, {**defaults, **arguments})

    calling.refuse_hparams(entry.name, hparams)
    needed = _misread_by_stock(arguments, host)
    if not is_saved:
        needed += to_come
    if not needed and (is_saved or not is_broken(entry, host)):
        checked = arguments if is_saved else _for_stock(constructor, ours, arguments)
        try:
            return calling.construct(constructor, None, {**defaults, **checked})
        except (TypeError, ValueError) as error:
            known = calling.parameter_names(constructor)
            only_ours = sorted(set(calling.parameter_names(ours)) - set(known))
            needed = [each for each in only_ours if each in arguments]
            if not needed:  # The argument may be one of ours, mistyped.
                blamed = calling.named_by(error, arguments)
                calling.refuse_unknown_arguments(entry.name, blamed, [*known, *only_ours])
                raise
    if entry.name in _DIFFERENT_FROM_KERAS:
        cause = f"Setting {' and '.join(needed)}" if needed else "This Keras on TensorFlow"
        warnings.warn(
            f"{cause} needs tfa_optreg's {entry.name}, whose arguments and numbers are not "
            "Keras's.",
            stacklevel=3,
        )
    else:
        our_defaults = _stock_defaults(constructor) | our_defaults
    return calling.construct(ours, None, our_defaults | _for_ours(constructor, arguments))


def constructors(name: str, host: str) -> list[Constructor]:
    """Those that `make` may call."""
    entry, constructor = _look_up(name, host)
    ours, _ = _our_equal(entry, constructor, host)
    return [constructor] if ours is None else [constructor, ours]


def takes_rate(name: str, host: str) -> bool:
    entry, constructor = _look_up(name, host)
    return entry.kind == "factory" or RATE in calling.parameter_names(constructor)


def is_broken(entry: Entry, host: str) -> bool:
    """Whether the host's own class of this name is, so that `make` gives ours."""
    if host != "keras3":
        return False
    library = hosts.keras(host).library
    rounds_steps_away = "16" in library.mixed_precision.global_policy().variable_dtype
    if rounds_steps_away and entry.name not in _DIFFERENT_FROM_KERAS:
        return True
    if library.backend.backend() != "tensorflow":
        return entry.name in _BROKEN
    if entry.name == "Muon":  # It asks a `tf.Variable` for its path, and raises at the first step.
        return backends.version_of(library) < (3, 13)
    return entry.name in _BROKEN_ON_TENSORFLOW


def _look_up(name: str, host: str) -> tuple[Entry, Constructor]:
    entry = find(name, host)
    constructor = entry.own_constructor(host) if has_prefix(name) else entry.constructor(host)
    if constructor is None:
        others = [other for other in hosts.NAMES if other != host and entry.supports(other)]
        raise _not_on_host(name, host, works_on=", ".join(others) or "no host")
    return entry, constructor


def _from_factory(
    name: str, factory: Constructor, host: str, hparams: Value, arguments: Config
) -> ApiOptimizer:
    optimizer = calling.call_factory(factory, host, hparams, arguments)
    found = hosts.name_of_class(type(optimizer))
    if found is not None and found not in (host, *hosts.load(host).also_accepts):
        raise _not_on_host(name, host, works_on=found)
    return calling.of_host(optimizer, [host, "legacy"])


def _not_on_host(name: str, host: str, works_on: str) -> ValueError:
    return ValueError(f"Unsupported optimizer name: {name}. It works on {works_on}, not on {host}.")


def _our_equal(
    entry: Entry, constructor: Constructor, host: str
) -> tuple[type[Ours] | None, Config]:
    """None if the name gives one of our classes anyway."""
    name, defaults = _OUR_EQUALS.get(entry.name, (entry.name, {}))
    equal = table.get(name)
    is_ours = entry.is_rule and constructor is entry.own_constructor(host)
    if equal is None or not equal.is_rule or is_ours:
        return None, {}
    return cast(type[Ours], equal.own_constructor(host)), defaults


def _misread_by_stock(arguments: Config, host: str) -> list[str]:
    """The arguments that the host's class would take, and then ignore or stumble over."""
    found = [name for name, value in arguments.items() if name != RATE and is_schedule(value)]
    if arguments.get("jit_compile") == "native":
        found.append("jit_compile")
    if arguments.get("decay") and host == "keras3":
        found.append("decay")
    excluded = arguments.get(EXCLUDED) or []
    parts = excluded if isinstance(excluded, list | tuple) else [excluded]
    if not all(isinstance(part, str) and "@" not in part for part in parts):
        found.append(EXCLUDED)  # It would take a role for a pattern.
    return found


def _for_stock(stock: Constructor, ours: type[Ours], arguments: Config) -> Config:
    """The arguments, held to what our class would accept."""
    annotations = dict(fields.annotations(blueprint_of(ours).rule))
    for theirs, our_name in _renamed(stock).items():
        annotations[theirs] = annotations.get(our_name, float)
    checked = calling.clean_for_optimizer(stock, arguments, annotations)
    if isinstance(checked.get(EXCLUDED), str):  # Keras would take each letter for a pattern.
        checked[EXCLUDED] = [checked[EXCLUDED]]
    return checked


def _for_ours(stock: Constructor, arguments: Config) -> Config:
    """The arguments that were meant for the host's class, as ours takes them."""
    renamed = _renamed(stock)
    found = {renamed.get(name, name): value for name, value in arguments.items()}
    if len(found) < len(arguments):
        raise TypeError(f"An argument is given under two names. Received: {list(arguments)}")
    if found.get("weight_decay", 0) is None:  # A rule with a decay of its own needs a number.
        found["weight_decay"] = 0.0
    return found


def _renamed(stock: Constructor) -> dict[str, str]:
    return {name: _FROM_V1[name] for name in calling.parameter_names(stock) if name in _FROM_V1}


def _stock_defaults(stock: Constructor) -> Config:
    """Those that differ among the hosts, and must not change because an option is added."""
    defaults = calling.defaults_of(stock)
    differing = [name for name in (RATE, "epsilon") if isinstance(defaults.get(name), float)]
    return {name: defaults[name] for name in differing}
