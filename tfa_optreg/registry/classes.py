"""Makes a real optimizer class from a rule and a host."""

import inspect
from collections.abc import Iterable
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.core import signatures
from tfa_optreg.hosts.facade import Facade
from tfa_optreg.registry import kinds as optimizer_kinds
from tfa_optreg.rules.arguments import Chosen, Patterns, kinds
from tfa_optreg.rules.averages import AveragedOptimizerWrapper
from tfa_optreg.rules.base import Follower, Rule
from tfa_optreg.rules.pieces import Decoupled
from tfa_optreg.step.options import Options
from tfa_optreg.training import fitting

_made: dict[tuple[type[Rule], str], Any] = {}


def module_name(host: str) -> str:
    return f"tfa_optreg.optimizers.{host}"


def optimizer_class(rule: type[Rule], host: str) -> Any:
    # `setdefault` gives threads that race the same class, which `functools.cache` does not promise.
    return _made.get((rule, host)) or _made.setdefault((rule, host), _make(rule, host))


def with_signature(function: Any, signature: inspect.Signature) -> Any:
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    function.__signature__ = signature.replace(parameters=[this, *signature.parameters.values()])
    return function


def _make(rule: type[Rule], host_name: str) -> Any:
    host, kind = hosts.load(host_name), optimizer_kinds.of(rule)
    is_average = issubclass(rule, AveragedOptimizerWrapper) and rule is not AveragedOptimizerWrapper
    base = optimizer_class(AveragedOptimizerWrapper, host_name) if is_average else host.facade
    signature = signatures.signature(rule, kind.options(host), kind.first_parameters(rule))

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signatures.bind(rule, signature, args, kwargs)
        if issubclass(rule, Decoupled):
            signatures.doubt_lone_decay(rule.__name__, args, kwargs)
        fitting.install_patches(host)
        self._start(given["name"], given, kind.prepare(self, rule, given))

    # A wrapper passes on whatever option its inner optimizer has.
    options = [
        name for name in kinds(Options) if name in host.options or issubclass(rule, Follower)
    ]
    arguments = [*kinds(rule), *options, "learning_rate"]
    members = {
        "__init__": with_signature(__init__, signature),
        "__doc__": "\n\n".join(
            inspect.cleandoc(cls.__doc__ or "") for cls in (rule, *kind.documents)
        ),
        "__module__": module_name(host_name),
        "_construct": __init__,
        "_rule_class": rule,
        "_signature": signature,
        **{name: _attribute(name) for name in (*arguments, "skipped_steps")},
        **{
            former: _attribute(name)
            for former, name in (("lr", "learning_rate"), *rule._attribute_names)
        },
        "exclude_from_weight_decay": property(
            _Exclusions.of, _attribute("exclude_from_weight_decay").fset
        ),
        **kind.members(rule),
    }
    return type(base)(rule.__name__, (base,), members)


def _attribute(name: str) -> property:
    """Before an optimizer has its parts, it is the API's own constructor that reads and sets its defaults."""

    def read(self: Facade) -> Any:
        if not self._is_started():
            if name == "learning_rate":
                raise AttributeError(name)
            return None
        value = self._synced().get(name)
        return (
            {_as_given(selector): factor for selector, factor in value}
            if name == "lr_multipliers"
            else value
        )

    def write(self: Facade, value: Any) -> None:
        if self._is_started():
            self._synced().set(name, value)

    return property(read, write, doc=f"The argument `{name}`.")


def _as_given(selector: Any) -> Any:
    """A layer as itself, since that can be a key of a dict."""
    is_layer = (
        isinstance(selector, Chosen)
        and len(selector.holders) == 1
        and not hasattr(selector.holders[0], "assign")
    )
    return selector.holders[0] if is_layer else selector


class _Exclusions(tuple[Any, ...]):
    """`exclude_from_weight_decay` is both an argument, which reads back as patterns, and a method of Keras's."""

    stepper: Any

    @classmethod
    def of(cls, optimizer: Facade) -> "_Exclusions":
        """The patterns. Call it, with `var_list` or `var_names`, to exclude more before the first step."""
        patterns = optimizer._parts.stepper.get("exclude_from_weight_decay")
        exclusions = cls(patterns if isinstance(patterns, tuple | list) else ())
        exclusions.stepper = optimizer._parts.stepper
        return exclusions

    def __call__(self, var_list: Iterable[Any] | None = None, var_names: Patterns = None) -> None:
        self.stepper.exclude(var_list, var_names)
