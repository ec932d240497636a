"""How an optimizer takes, holds, changes and saves its arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.settings import Settings, bind
from tfa_optreg.rules.base import Rule
from tfa_optreg.step.tasks import Item


@dataclasses.dataclass
class Ledger:
    """An optimizer's arguments and state, in an object that Keras's attribute tracking leaves alone."""

    settings: Settings
    items: dict[Hashable, Item] = dataclasses.field(default_factory=dict)
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)
    undecayed: dict[Hashable, str] = dataclasses.field(default_factory=dict)  # Excluded by identity: their paths.
    inners: list[Any] = dataclasses.field(default_factory=list)
    waiting: list[Any] = dataclasses.field(default_factory=list)  # State loaded before the variables were known.
    convert: Callable[..., list[Any]] | None = None  # Reorders the state that another package saved.
    stepped: bool = False


class Configured:
    _host: ClassVar[str]
    _rule_class: ClassVar[type[Rule]]
    _signature: ClassVar[inspect.Signature]
    _option_names: ClassVar[tuple[str, ...]]
    _passed_on: ClassVar[tuple[str, ...]] = ()  # Arguments that are an inner optimizer's.

    _ledger: Ledger

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = bind(self._rule_class, self._signature, args, kwargs)
        settings = Settings.of(self._rule_class, {n: v for n, v in given.items() if n not in self._passed_on})
        inners = self._inner_optimizers(given)
        self._start(given)
        self._ledger = Ledger(settings, inners=inners)
        self._hold_values()

    def _start(self, given: dict[str, Any]) -> None:
        """Runs the host's own constructor."""
        raise NotImplementedError

    def _hold_values(self) -> None:
        """Puts into variables the arguments that this host keeps there."""

    def _held(self, name: str) -> Any:
        """The variable that holds an argument, if there is one."""

    def _assign_held(self, name: str, value: float) -> None:
        self._held(name).assign(value)

    def _name_in_config(self) -> str:
        raise NotImplementedError

    def _inner_optimizers(self, given: dict[str, Any]) -> list[Any]:
        return []

    def _state_fits(self, settings: Settings) -> bool:
        """Whether the state made so far is what these settings need."""
        raise NotImplementedError

    def _replan(self) -> None:
        """Works out again what the settings mean for each variable."""
        raise NotImplementedError

    def _argument(self, name: str) -> Any:
        held = self._held(name)
        return self._ledger.settings.values()[name] if held is None else held

    def _saved_argument(self, name: str) -> Any:
        return self._argument(name)

    def _set_argument(self, name: str, value: Any) -> None:
        if not self._has_ledger():
            return  # The host's constructor is setting its defaults.
        ledger = self._ledger
        settings = ledger.settings.replaced(name, value)
        old, new = ledger.settings.values()[name], settings.values()[name]
        in_variable = self._held(name) is not None and isinstance(new, float)
        if not in_variable and (old is new or (isinstance(new, float | int | str | tuple) and new == old)):
            return
        if ledger.stepped and not in_variable:
            raise AttributeError(
                f"{name} cannot be changed after the first step, because a traced step would keep the old value. "
                "Make a new optimizer, or pass a schedule or a variable for an argument that may vary."
            )
        if not self._state_fits(settings):
            raise AttributeError(f"{name}={value!r} needs other state than this optimizer was built with.")
        ledger.settings = settings
        if in_variable:
            return self._assign_held(name, new)
        self._hold_values()
        self._replan()

    def _has_ledger(self) -> bool:
        return "_ledger" in vars(self)

    def get_config(self) -> dict[str, Any]:
        """The arguments, as `from_config` takes them."""
        names = [name for name in self._ledger.settings.values() if name in self._signature.parameters]
        values = {name: serialization.encode(self._host, name, self._saved_argument(name)) for name in names}
        if self._ledger.undecayed:
            paths = [item.path for item in self._ledger.items.values()]
            values["exclude_from_weight_decay"] += serialization.exact_patterns(self._ledger.undecayed.values(), paths)
        return {"name": self._name_in_config(), **values}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Any:
        """A new optimizer with the arguments that `get_config` gave."""
        return cls(**serialization.decode_all(cls._host, config, custom_objects))


def argument_property(name: str) -> property:
    def read(self: Configured) -> Any:
        if not self._has_ledger():
            return None  # The host's constructor is reading its defaults.
        value = self._argument(name)
        return dict(value) if name == "lr_multipliers" else value

    return property(read, lambda self, value: self._set_argument(name, value), doc=f"The argument `{name}`.")
