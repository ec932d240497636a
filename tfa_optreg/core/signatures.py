"""An optimizer's signature, and the matching of a call to it."""

import dataclasses
import difflib
import inspect
import warnings
from collections.abc import Collection, Iterable
from inspect import Parameter
from typing import Any

from tfa_optreg.core import selections
from tfa_optreg.rules.arguments import kinds
from tfa_optreg.step.options import Options

KERAS_OPTIONS = (
    "gradient_accumulation_steps",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
)
KERAS3_OPTIONS = (*KERAS_OPTIONS, "loss_scale_factor")
COMMON_OPTIONS = tuple(name for name in kinds(Options) if name not in KERAS3_OPTIONS)
_KERAS_ORDER = (
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    *KERAS_OPTIONS[1:],
    "loss_scale_factor",
    "gradient_accumulation_steps",
)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def refuse_unknown(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            if name == "mesh":
                raise TypeError(
                    f"{owner} takes no mesh, because tfa_optreg does not support DTensor."
                )
            hint = (
                " Only the keras3 or keras2 classes do."
                if name in KERAS3_OPTIONS
                else suggestion(name, known)
            )
            raise TypeError(
                f"{owner} takes no argument {name!r}.{hint} Its arguments are: {', '.join(known)}."
            )


def doubt_lone_decay(owner: str, args: tuple[Any, ...], kwargs: Collection[str]) -> None:
    """Addons' classes take the decay first, where every other optimizer takes the rate."""
    is_zero = len(args) == 1 and isinstance(args[0], int | float) and not args[0]
    if len(args) == 1 and not is_zero and not {"learning_rate", "lr"} & set(kwargs):
        warnings.warn(
            f"The first argument of {owner} is weight_decay, as in Addons, so the rate stays at its default. "
            f"Write learning_rate={args[0]!r} or weight_decay={args[0]!r} to say which you mean.",
            stacklevel=3,
        )


def signature(
    cls: type, options: Iterable[str] = (), first: Iterable[Parameter] = ()
) -> inspect.Signature:
    """The fields of an `Arguments` class, then `name`, then the keyword-only fields and `options`."""
    own = [
        p.replace(annotation=Parameter.empty) for p in inspect.signature(cls).parameters.values()
    ]
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    defaults["lazy_update"] = getattr(cls, "lazy_by_default", False)
    added = [
        Parameter(n, Parameter.KEYWORD_ONLY, default=defaults.get(n))
        for n in options
        if n not in kinds(cls)
    ]
    name = Parameter("name", Parameter.POSITIONAL_OR_KEYWORD, default=cls.__name__)
    if getattr(cls, "_has_keras_signature", False):  # There, Keras's options come before the name.
        taken = {parameter.name: parameter for parameter in added}
        own += [taken.pop(n).replace(kind=name.kind) for n in _KERAS_ORDER if n in taken]
        added = list(taken.values())
    return inspect.Signature(
        sorted([*first, *own, name, *added], key=lambda parameter: parameter.kind)
    )


def bind(
    cls: type, expected: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Every argument by its present name, defaults included."""
    kwargs = dict(kwargs)
    for former, present in (("lr", "learning_rate"), *getattr(cls, "_former_names", ())):
        if former in kwargs and present in expected.parameters:
            if present in kwargs:
                raise TypeError(f"{former} is another name for {present}; give only one of them.")
            kwargs[present] = kwargs.pop(former)
    from_config = {name: kwargs.pop(name) for name in selections.CONFIG_KEYS if name in kwargs}
    refuse_unknown(cls.__name__, kwargs, expected.parameters)
    try:
        bound = expected.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{cls.__name__}: {error}") from None
    bound.apply_defaults()
    name = bound.arguments["name"]
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string. Received: name={name!r}")
    return {**bound.arguments, **from_config, "name": (name or "").strip() or cls.__name__}
