"""Makes a real optimizer class from a rule and a host."""

import inspect
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.hosts import settings
from tfa_optreg.hosts.base import Hosted
from tfa_optreg.hosts.configured import argument_property
from tfa_optreg.hosts.multi import Multi
from tfa_optreg.hosts.rule_optimizer import RuleOptimizer
from tfa_optreg.hosts.wrappers import FORWARDED_ARGUMENTS, Averaging, Swapping, Wrapper
from tfa_optreg.rules.arguments import kinds
from tfa_optreg.rules.averages import SWA, AveragedOptimizerWrapper, MovingAverage
from tfa_optreg.rules.base import Rule
from tfa_optreg.rules.groups import MultiOptimizer
from tfa_optreg.rules.lookahead import Lookahead
from tfa_optreg.step.options import Options

WRAPPERS: dict[type[Rule], type[Hosted]] = {
    AveragedOptimizerWrapper: Averaging,
    Lookahead: Wrapper,
    MovingAverage: Swapping,
    MultiOptimizer: Multi,
    SWA: Averaging,
}


def module_name(host: str) -> str:
    return f"tfa_optreg.optimizers.{host}"


_made: dict[tuple[type[Rule], str], Any] = {}


def optimizer_class(rule: type[Rule], host: str) -> Any:
    # `setdefault` gives threads that race the same class, which `functools.cache` does not promise.
    return _made.get((rule, host)) or _made.setdefault((rule, host), _make(rule, host))


def _make(rule: type[Rule], host: str) -> Any:
    kind, host_class = WRAPPERS.get(rule, RuleOptimizer), hosts.load(host).Host
    bases: tuple[type, ...] = (kind, host_class)
    if issubclass(kind, Averaging) and rule is not AveragedOptimizerWrapper:
        bases = (*[kind] * (kind is not Averaging), optimizer_class(AveragedOptimizerWrapper, host))
    options = {RuleOptimizer: host_class._option_names, Multi: ()}.get(kind, FORWARDED_ARGUMENTS)
    signature = settings.signature(rule, options, getattr(kind, "_first_parameters", ()))

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        kind.__init__(self, *args, **kwargs)

    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    __init__.__signature__ = signature.replace(parameters=[this, *signature.parameters.values()])  # type: ignore[attr-defined]
    arguments = [name for name in (*kinds(rule), *kinds(Options)) if name in signature.parameters]
    documents = [rule, Options] if kind is RuleOptimizer else [rule]
    members = {
        "__init__": __init__,
        "__doc__": "\n\n".join(inspect.cleandoc(cls.__doc__ or "") for cls in documents),
        "__module__": module_name(host),
        "_rule_class": rule,
        "_signature": signature,
        **{name: argument_property(name) for name in arguments if not hasattr(kind, name)},
    }
    return type(host_class)(rule.__name__, bases, members)
