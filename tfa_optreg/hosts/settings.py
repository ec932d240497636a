"""An optimizer's arguments: its signature, and what the values mean for each variable."""

import dataclasses
import difflib
import inspect
import re
import warnings
from collections.abc import Collection, Iterable
from inspect import Parameter
from typing import Any

from tfa_optreg.rules.arguments import kinds, matches, patterns_of, varying
from tfa_optreg.rules.base import Rule
from tfa_optreg.step.options import Options
from tfa_optreg.step.tasks import Recipe

KERAS_OPTIONS = ("gradient_accumulation_steps", "use_ema", "ema_momentum", "ema_overwrite_frequency")
KERAS3_OPTIONS = (*KERAS_OPTIONS, "loss_scale_factor")
COMMON_OPTIONS = tuple(name for name in kinds(Options) if name not in KERAS3_OPTIONS)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def refuse_unknown(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            hint = " Only the keras3 or keras2 classes do." if name in KERAS3_OPTIONS else suggestion(name, known)
            raise TypeError(f"{owner} takes no argument {name!r}.{hint} Its arguments are: {', '.join(known)}.")


def signature(cls: type, options: Iterable[str] = (), first: Iterable[Parameter] = ()) -> inspect.Signature:
    """The fields of an `Arguments` class, then `name`, then the keyword-only fields and `options`."""
    own = [p.replace(annotation=Parameter.empty) for p in inspect.signature(cls).parameters.values()]
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    defaults["lazy_update"] = getattr(cls, "lazy_by_default", False)
    added = [Parameter(n, Parameter.KEYWORD_ONLY, default=defaults.get(n)) for n in options if n not in kinds(cls)]
    name = Parameter("name", Parameter.POSITIONAL_OR_KEYWORD, default=cls.__name__)
    return inspect.Signature(sorted([*first, *own, name, *added], key=lambda parameter: parameter.kind))


def bind(cls: type, expected: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by its present name, defaults included."""
    kwargs = dict(kwargs)
    for former, present in (("lr", "learning_rate"), *getattr(cls, "_former_names", ())):
        if former in kwargs and present in expected.parameters:
            if present in kwargs:
                raise TypeError(f"{former} is another name for {present}; give only one of them.")
            kwargs[present] = kwargs.pop(former)
    refuse_unknown(cls.__name__, kwargs, expected.parameters)
    try:
        bound = expected.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{cls.__name__}: {error}") from None
    bound.apply_defaults()
    name = bound.arguments["name"]
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string. Received: name={name!r}")
    return {**bound.arguments, "name": (name or "").strip() or cls.__name__}


@dataclasses.dataclass(frozen=True)
class Settings:
    """A rule and the options. An argument that both declare has the same value in both."""

    rule: Rule
    options: Options

    @classmethod
    def of(cls, rule_class: type[Rule], values: dict[str, Any]) -> "Settings":
        rule = rule_class(**{name: values[name] for name in kinds(rule_class)})
        options = Options(**{name: values[name] for name in kinds(Options) if name in values})
        if options.lazy_update and not rule.supports_lazy:
            raise ValueError(f"{rule_class.__name__} needs whole variables, so lazy_update must be False.")
        if options.decay and "learning_rate" not in kinds(rule_class):
            raise ValueError(f"{rule_class.__name__} has no learning rate to decay. Received: decay={options.decay}")
        return cls(rule, options)

    def values(self) -> dict[str, Any]:
        return {name: getattr(part, name) for part in (self.options, self.rule) for name in kinds(type(part))}

    def replaced(self, name: str, value: Any) -> "Settings":
        return self.of(type(self.rule), {**self.values(), name: value})

    def varying(self) -> list[str]:
        """The arguments that are given and may change from step to step."""
        values = self.values()
        return [name for name in dict.fromkeys(varying(type(self.rule)) + varying(Options)) if values[name] is not None]

    def recipe(self, path: str, shape: tuple[int, ...]) -> Recipe:
        factors = (factor for pattern, factor in self.options.lr_multipliers if re.search(pattern, path))
        return Recipe(
            self.rule.for_variable(path, shape),
            decays=not matches(self.options.exclude_from_weight_decay, path),
            rate_factor=next(factors, 1.0),
            clipvalue=self.options.clipvalue,
            clipnorm=self.options.clipnorm,
        )

    def warn_of_unmatched_patterns(self, paths: list[str]) -> None:
        for name, pattern in dict.fromkeys(patterns_of(self.rule) + patterns_of(self.options)):
            if not any(re.search(pattern, path) for path in paths):
                message = f"The pattern {pattern!r} in {name} matches no variable. Paths look like: {paths[:5]}"
                warnings.warn(message, stacklevel=2)
