"""Where names come from: users' registrations, the package itself, folders and plug-ins."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, overload

from tfa_optreg import hosts, rules
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost
from tfa_optreg.protocols import Value, Varying
from tfa_optreg.registry import calling, names
from tfa_optreg.registry.calling import Constructor
from tfa_optreg.registry.classes import optimizer_class, prose_of
from tfa_optreg.registry.names import Entry, stock_class
from tfa_optreg.rules.base import Rule
from tfa_optreg.text import fold

Registered = TypeVar("Registered")


# Users' own optimizers


@overload
def register_optimizer(
    name: str | None = None, *, override: bool = False
) -> Callable[[Registered], Registered]: ...
@overload
def register_optimizer(name: Registered, *, override: bool = False) -> Registered: ...
def register_optimizer(name: Any = None, *, override: bool = False) -> Any:
    """Gives a name to a `Rule`, an optimizer class, or a factory `(learning_rate, hparams)`.

    Use it as `@register_optimizer`, `@register_optimizer()` or `@register_optimizer("name")`.
    It returns what it decorates.

    Args:
        name: Defaults to that of the class or function.
        override: Whether it may take a name that something else has.
    """
    if name is not None and not isinstance(name, str):
        return register_optimizer(override=override)(name)

    def register(thing: Registered) -> Registered:
        chosen = (getattr(thing, "__name__", "") if name is None else name).strip()
        entry = _entry_for(thing, chosen)
        _check_name(chosen)
        if _add(entry, override):
            _warn_if_shadowed(chosen)
        return thing

    return register


def _entry_for(thing: Any, name: str) -> Entry:
    """Raises unless `thing` can be registered."""
    if isinstance(thing, type) and issubclass(thing, Rule):
        _check_rule(thing)
        return _entry_for_rule(thing, name)
    if isinstance(thing, type) and hosts.of_class(thing):
        on_host = functools.partial(_on_own_host, thing)
        return Entry(name, "class", thing, on_host, _description_of(thing))
    if not callable(thing):
        raise TypeError(
            f"Register a Rule class, an optimizer class or a factory. Received: {thing!r}"
        )
    if not calling.is_factory(thing):
        raise TypeError(
            "A factory must take (learning_rate, hparams), "
            f"but {name} takes {inspect.signature(thing)}."
        )
    return Entry(name, "factory", thing, lambda host: thing, _description_of(thing))


def _entry_for_rule(rule: type[Rule], name: str) -> Entry:
    """Its classes are made when they are first asked for."""
    return Entry(name, "rule", rule, functools.partial(optimizer_class, rule), prose_of(rule))


def _on_own_host(cls: type, host: str) -> type | None:
    return cls if hosts.name_of_class(cls) == host else None


def _description_of(thing: Any) -> str:
    documented = thing.func if isinstance(thing, functools.partial) else thing
    return inspect.cleandoc(documented.__doc__ or "")


def _check_rule(rule: type[Rule]) -> None:
    if inspect.get_annotations(rule) and "__dataclass_fields__" not in vars(rule):
        raise TypeError(
            f"Put @dataclass(frozen=True) on {rule.__name__}, below @register_optimizer."
        )
    if rule.update is Rule.update:
        raise TypeError(f"{rule.__name__} must define update(self, weight, gradient, state, step).")


def _check_name(name: str) -> None:
    if not fold(name) or set(name) & set("<>/"):
        raise ValueError(
            f'Give a name without < > or /, as in register_optimizer("name"). Received: {name!r}'
        )


def _add(entry: Entry, override: bool) -> bool:
    """False if the very same thing has that name already."""
    with names.table.lock:
        holder = names.table.get(entry.name)
        if holder is not None and holder.registered is entry.registered:
            return False
        if holder is not None and not override and not _is_redefinition(holder, entry):
            raise ValueError(
                f"The name {entry.name!r} is taken by {_described(holder)}. "
                "Choose another, or pass override=True."
            )
        names.table.add(entry)
    return True


def _is_redefinition(old: Entry, new: Entry) -> bool:
    """Whether running one definition again has made the new one, as in a notebook."""
    return not old.is_built_in and _origin(old.registered) == _origin(new.registered)


def _origin(thing: Any) -> Hashable:
    if isinstance(thing, functools.partial):
        return _origin(thing.func), repr(thing.args), repr(thing.keywords)
    if not hasattr(thing, "__qualname__"):  # It is a callable object.
        return _origin(type(thing)), repr(getattr(thing, "__dict__", None))
    place = (thing.__module__, thing.__qualname__)
    if thing.__name__ != "<lambda>":
        return place
    code = thing.__code__  # All lambdas of a module have one name.
    return place, code.co_code, code.co_consts, code.co_names


def _described(entry: Entry) -> str:
    if entry.is_built_in:
        return f"tfa_optreg's {entry.name}"
    if hasattr(entry.registered, "__qualname__"):
        return f"{entry.registered.__module__}.{entry.registered.__qualname__}"
    return repr(entry.registered)


def _warn_if_shadowed(name: str) -> None:
    shadowing = [host.name for host in hosts.imported() if stock_class(name, host.name)]
    if shadowing:
        warnings.warn(
            f"{name!r} stays the host's own optimizer in {shadowing}. "
            f"Yours is {names.PREFIX + name!r}.",
            stacklevel=3,
        )


# The names that the package comes with

_ALIASES = {
    "Adam": ("true_adam",),
    "RectifiedAdam": ("radam",),
    "SGD": ("gradient_descent", "ccsgd"),
}

_ESTIMATOR_SPELLINGS = {"RMSprop": "RMSProp"}


def register_built_in() -> None:
    for rule in rules.BUILT_IN:
        name = _ESTIMATOR_SPELLINGS.get(rule.__name__, rule.__name__)
        aliases = _ALIASES.get(rule.__name__, ())
        entry = _entry_for_rule(rule, name)
        names.table.add(dataclasses.replace(entry, aliases=aliases, is_built_in=True))
    _add_preset("Momentum", _momentum, "The host's own SGD, with momentum 0.9.", momentum=0.9)
    _add_preset("Ranger", _ranger, "Lookahead over RectifiedAdam.")


def _add_preset(
    name: str, on_host: Callable[[str], Constructor | None], description: str, **defaults: Value
) -> None:
    entry = Entry(
        name, "preset", on_host, on_host, description, defaults=defaults, is_built_in=True
    )
    names.table.add(entry)


@functools.cache
def _momentum(host_name: str) -> Constructor:
    """A subclass, so that a tool that keeps only the class keeps the momentum too.

    It has its base's name and module, and so is saved as the host's own.
    """
    host = hosts.load(host_name)
    base: Any = host.momentum_class()
    if not isinstance(host, KerasHost):
        return base

    def __init__(
        self: Any, learning_rate: Varying = 0.01, momentum: float = 0.9, *args: Any, **kwargs: Any
    ) -> None:
        base.__init__(self, learning_rate, momentum, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__init__": __init__, "__module__": base.__module__})


def _ranger(host_name: str) -> Constructor | None:
    if not isinstance(hosts.load(host_name), KerasHost):
        return None
    inner_class: Constructor = optimizer_class(rules.RectifiedAdam, host_name)
    outer_class: Constructor = optimizer_class(rules.Lookahead, host_name)
    outer_parameters = inspect.signature(outer_class).parameters
    own = [outer_parameters["sync_period"], outer_parameters["slow_step_size"]]

    def ranger(name: str = "Ranger", **arguments: Value) -> ApiOptimizer:
        for_outer = {each.name: arguments.pop(each.name, each.default) for each in own}
        return outer_class(inner_class(**arguments), name=name, **for_outer)

    inner_parameters = inspect.signature(inner_class).parameters
    vars(ranger)["__signature__"] = inspect.Signature([*own, *inner_parameters.values()])
    return ranger


# Users' folders and installed packages

_ENTRY_POINT_GROUP = "tfa_optreg.optimizers"


def import_usr_dir(path: str | os.PathLike[str]) -> ModuleType:
    """Imports a folder as a package, so that its registrations take effect, and returns it.

    Args:
        path: The folder. Its `__init__.py` must import the modules with your optimizers.
    """
    folder = _folder_at(os.fspath(path))
    init_file = folder / "__init__.py"
    if not init_file.is_file():
        raise FileNotFoundError(
            f"{folder} needs an __init__.py that imports the modules with your optimizers."
        )
    name = folder.name.replace(".", "_")
    loaded = sys.modules.get(name)
    if loaded is None:
        return _import_package(name, init_file)
    loaded_from = Path(getattr(loaded, "__file__", None) or "")
    if loaded_from.resolve() != init_file.resolve():
        raise ImportError(f"Rename {folder}: a module {name!r} is already imported, {loaded!r}.")
    return loaded


def _folder_at(typed: str) -> Path:
    # Spaces around the path are taken to be stray, unless a folder really has them.
    folder = Path(typed if os.path.isdir(typed) else typed.strip()).expanduser().resolve()
    if not typed.strip() or not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {typed!r}.")
    return folder


def _import_package(name: str, init_file: Path) -> ModuleType:
    """If the import fails, it leaves neither modules nor registrations behind."""
    spec = importlib.util.spec_from_file_location(name, init_file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    search_path = list(sys.path)
    try:
        with names.table.undone_on_error():
            spec.loader.exec_module(module)
    except BaseException:
        for imported in [key for key in sys.modules if key.partition(".")[0] == name]:
            del sys.modules[imported]
        raise
    finally:
        sys.path[:] = search_path
    return module


def load_entry_points() -> None:
    """Imports each installed plug-in. A broken one only warns."""
    for point in importlib.metadata.entry_points(group=_ENTRY_POINT_GROUP):
        try:
            with names.table.undone_on_error():
                _load_entry_point(point)
        except Exception as error:
            message = f"The optimizer plug-in {point.name!r} ({point.value}) failed: {error!r}"
            warnings.warn(message, stacklevel=2)


def _load_entry_point(point: importlib.metadata.EntryPoint) -> None:
    """An entry point that names an object has it registered under the entry point's own name."""
    is_importing_us = point.module in sys.modules
    module = importlib.import_module(point.module)
    if not point.attr:
        return
    if is_importing_us and not hasattr(module, point.attr):
        return  # It has defined nothing yet. Its decorators will register it.
    register_optimizer(point.name)(point.load())
