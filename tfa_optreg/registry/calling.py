"""Calling what makes an optimizer, whether that is a class or a user's factory."""

import contextlib
import contextvars
import inspect
import re
from collections.abc import Iterator, Sequence
from inspect import Parameter

from tfa_optreg import hosts
from tfa_optreg.addons import keywords
from tfa_optreg.hosts.internals import Ours, blueprint_of
from tfa_optreg.hosts.keras_host import ApiOptimizer
from tfa_optreg.protocols import Config, Value
from tfa_optreg.registry.entries import Constructor
from tfa_optreg.registry.messages import refuse_unknown_arguments
from tfa_optreg.settings.settings import RATE

# For an optimizer that is given no rate and has no default, as in Estimator.
FALLBACK_RATE = 0.05

# While a factory runs, the host that has asked for it. `create_optimizer` inside it serves that.
asking_host: contextvars.ContextVar[str | None] = contextvars.ContextVar("host", default=None)

_BASE_CLASSES = {
    "keras3": "a keras.optimizers.Optimizer",
    "keras2": "a tf.keras.optimizers.Optimizer",
    "legacy": "a tf.keras.optimizers.legacy.Optimizer",
    "v1": "a tf.compat.v1.train.Optimizer",
}

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def construct(constructor: Constructor, hparams: Value, arguments: Config) -> ApiOptimizer:
    refuse_hparams(constructor.__name__, hparams)
    rate = rate_parameter(constructor)
    if rate is not None and rate.default is Parameter.empty:
        arguments = {RATE: FALLBACK_RATE, **arguments}
    with naming_unknown_arguments(constructor, arguments):
        return constructor(**arguments)


def refuse_hparams(owner: str, hparams: Value) -> None:
    if hparams is not None:
        raise TypeError(
            f"{owner} is no factory, so it does not read hparams. Give its arguments as keywords."
        )


def refuse_ignored(constructor: Constructor, arguments: Config) -> None:
    """Raises for the arguments that a class takes only so that older programs run."""
    if not isinstance(constructor, type):
        return
    if issubclass(constructor, Ours):
        rule = blueprint_of(constructor).rule
        for name in keywords.without_effect(rule, arguments):
            raise TypeError(keywords.explanation(rule, name))
    elif arguments.get("decay") and _is_stock_of_keras3(constructor):
        raise TypeError(
            f"Keras's {constructor.__name__} ignores decay. Give a schedule, or use our class."
        )


def _is_stock_of_keras3(cls: type) -> bool:
    return hosts.name_of_class(cls) == "keras3" and hosts.keras("keras3").is_stock(cls)


@contextlib.contextmanager
def naming_unknown_arguments(constructor: Constructor, arguments: Config) -> Iterator[None]:
    """A scope for a call, whose error about an unknown argument then names the nearest one."""
    refuse_ignored(constructor, arguments)
    try:
        yield
    except (TypeError, ValueError) as error:
        # Only now, because a class may take more from `**kwargs` than its signature shows.
        blamed = named_by(error, arguments)
        refuse_unknown_arguments(constructor.__name__, blamed, parameter_names(constructor))
        raise


def named_by(error: Exception, arguments: Config) -> list[str]:
    return [name for name in arguments if name in re.findall(r"\w+", str(error))]


def is_factory(thing: Value) -> bool:
    try:
        inspect.signature(thing).bind("learning_rate", "hparams")
    except (TypeError, ValueError):
        return False
    return True


def needs_no_arguments(function: Constructor) -> bool:
    """Such a function is called without any, unless it names `hparams`, and so is a factory."""
    parameters = inspect.signature(function).parameters
    if "hparams" in parameters:
        return False
    return all(p.default is not p.empty or p.kind in _VARIADIC for p in parameters.values())


def call_factory(
    factory: Constructor, host: str, hparams: Value, arguments: Config
) -> ApiOptimizer:
    parameters = list(inspect.signature(factory).parameters.values())
    own_default = parameters[0].default
    has_own_default = own_default is not Parameter.empty and own_default is not None
    further = dict(arguments)
    rate = further.pop(RATE, own_default if has_own_default else FALLBACK_RATE)
    if not _takes_any_keyword(parameters):
        refuse_unknown_arguments("The factory", further, [each.name for each in parameters])
    token = asking_host.set(host)
    try:
        return factory(rate, hparams, **further)
    finally:
        asking_host.reset(token)


def of_host(optimizer: object, allowed: Sequence[str]) -> ApiOptimizer:
    """The optimizer, if it is of one of these hosts. The error speaks of the first."""
    found = hosts.name_of_class(type(optimizer))
    if found in allowed:
        return optimizer
    remedy = ""
    if found is not None:
        module = f"tfa_optreg.optimizers.{allowed[0]}"
        remedy = f" It is a {found} optimizer; use a name, or a class from {module}."
    raise ValueError(
        f"The given object is not {_BASE_CLASSES[allowed[0]]} instance.{remedy} "
        f"Given: {optimizer!r}"
    )


def parameters_of(constructor: Constructor) -> Iterator[Parameter]:
    """A function's or class's parameters, then those that its `**kwargs` pass on to its bases."""
    functions = [constructor]
    if isinstance(constructor, type):
        classes = constructor.__mro__[:-1]
        functions = [vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls)]
    for function in functions:
        parameters = list(inspect.signature(function).parameters.values())
        yield from (p for p in parameters if p.name != "self" and p.kind not in _VARIADIC)
        if not _takes_any_keyword(parameters):
            return


def parameter_names(constructor: Constructor) -> list[str]:
    return list(dict.fromkeys(parameter.name for parameter in parameters_of(constructor)))


def rate_parameter(constructor: Constructor) -> Parameter | None:
    return next((each for each in parameters_of(constructor) if each.name == RATE), None)


def _takes_any_keyword(parameters: Sequence[Parameter]) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
