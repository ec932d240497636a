"""What a constructor's parameters tell about the keys and the strings in its config."""

import re
from collections.abc import Iterable, Mapping
from typing import get_args

from tfa_optreg import fields
from tfa_optreg.checks import clean
from tfa_optreg.hosts.internals import Ours, blueprint_of
from tfa_optreg.protocols import Config, Value
from tfa_optreg.registry import calling
from tfa_optreg.registry.entries import Constructor
from tfa_optreg.rules.matrices import OnMatrices
from tfa_optreg.settings.overrides import MULTIPLIER
from tfa_optreg.settings.saved_selectors import CONFIG_KEYS
from tfa_optreg.settings.settings import RATE
from tfa_optreg.spelling import fold
from tfa_optreg.step.options import Options

_WHOLE_NUMBER = re.compile(r"[+-]?\d+")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_FLAG_WORDS = {"yes": True, "on": True, "no": False, "off": False}

_OPTIMIZERS = ("optimizer", "inner_optimizer", "default")

# A transform has "only", and Keras's Muon has "exclude_layers" too.
_ALWAYS_TEXT = ("name", *CONFIG_KEYS, *fields.selecting(Options), "only", "exclude_layers")

# The arguments that hold pairs of a selector and a value.
BY_SELECTOR = fields.by_selector(Options) + fields.by_selector(OnMatrices)


class Parameters:
    """Those of one or more constructors, any of which may come to take a config."""

    def __init__(self, constructors: Iterable[Constructor]) -> None:
        self._defaults: Config = {}
        self._never_converted = set(_ALWAYS_TEXT)
        self._optimizers = set(_OPTIMIZERS)
        self._flags_or_words: set[str] = set()
        for constructor in constructors:
            for parameter in calling.parameters_of(constructor):
                self._defaults.setdefault(parameter.name, parameter.default)
                if isinstance(parameter.default, str) or _is_text(parameter.annotation):
                    self._never_converted.add(parameter.name)
            if isinstance(constructor, type) and issubclass(constructor, Ours):
                self._flags_or_words.add("jit_compile")
                rule = blueprint_of(constructor).rule
                annotations = fields.annotations(rule)
                self._never_converted.update(
                    name for name in annotations if _is_text(annotations[name])
                )
                self._never_converted.update(fields.selecting(rule))
                self._optimizers -= annotations.keys()  # A user's rule may have any names.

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
        value = spelled_by(given)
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


def spelled_by(given: Value) -> Value:
    """The number, flag or None that a string spells, also inside a list. Anything else stays."""
    if type(given) is list:
        return list(map(spelled_by, given))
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
