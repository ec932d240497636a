"""The signature of a class that we make, and the matching of a call to it."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from tfa_optreg import fields
from tfa_optreg.checks import plain
from tfa_optreg.protocols import Config, Value
from tfa_optreg.registry.messages import refuse_unknown_arguments
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.settings import saved_selectors
from tfa_optreg.step.options import Options

# The options that Keras's own classes take by position, before the name.
_KERAS_ORDER = (
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "loss_scale_factor",
    "gradient_accumulation_steps",
)


def positional(name: str, default: Value = Parameter.empty) -> Parameter:
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)


def signature_of(
    maths: type, options: Iterable[str] = (), first: Iterable[Parameter] = ()
) -> inspect.Signature:
    """`first`, the fields of a rule or schedule, `name`, and then all that is keyword-only."""
    declared = inspect.signature(maths).parameters.values()
    own = [parameter.replace(annotation=Parameter.empty) for parameter in declared]
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    defaults["lazy_update"] = getattr(maths, "lazy_by_default", False)
    added = [name for name in options if name not in fields.annotations(maths)]
    if traits_of(maths).has_keras_signature:
        own += [positional(name, defaults[name]) for name in _KERAS_ORDER if name in added]
        added = [name for name in added if name not in _KERAS_ORDER]
    keywords = [Parameter(n, Parameter.KEYWORD_ONLY, default=defaults.get(n)) for n in added]
    parameters = [*first, *own, positional("name", maths.__name__), *keywords]
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def show_as(constructor: Callable[..., None], signature: inspect.Signature) -> None:
    """Makes `help` and other tools see this signature on an `__init__`."""
    with_self = [positional("self"), *signature.parameters.values()]
    vars(constructor)["__signature__"] = signature.replace(parameters=with_self)


def bind(
    maths: type, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Config:
    """Every argument by its present name, defaults included, and a config's further keys."""
    keywords = _with_present_names(maths, signature, kwargs)
    further = {key: keywords.pop(key) for key in saved_selectors.CONFIG_KEYS if key in keywords}
    refuse_unknown_arguments(maths.__name__, keywords, signature.parameters)
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as error:
        raise TypeError(f"{maths.__name__}: {error}") from None
    bound.apply_defaults()
    name = bound.arguments["name"]
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string. Received: name={name!r}")
    arguments = plain({**bound.arguments, **further})
    return arguments | {"name": (name or "").strip() or maths.__name__}


def _with_present_names(
    maths: type, signature: inspect.Signature, kwargs: Mapping[str, Any]
) -> Config:
    renamed = dict(kwargs)
    for former, present in (("lr", "learning_rate"), *traits_of(maths).former_argument_names):
        if former not in renamed or present not in signature.parameters:
            continue
        if present in renamed:
            raise TypeError(f"{former} is another name for {present}; give only one of them.")
        renamed[present] = renamed.pop(former)
    return renamed
