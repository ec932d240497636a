"""Makes a real optimizer class from a rule and a host."""

import inspect
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from tfa_optreg import fields, hosts
from tfa_optreg.addons import keywords
from tfa_optreg.addons.decoupled_decay import DecoupledWeightDecayExtension
from tfa_optreg.hosts import attributes, internals
from tfa_optreg.hosts.internals import Blueprint, Ours
from tfa_optreg.interfaces.host import Host
from tfa_optreg.registry import docstrings, signatures
from tfa_optreg.registry.configs.method import from_config
from tfa_optreg.registry.templates.base import Template
from tfa_optreg.registry.templates.groups import GroupsTemplate
from tfa_optreg.registry.templates.plain import PlainTemplate
from tfa_optreg.registry.templates.sam import SamTemplate
from tfa_optreg.registry.templates.wrapper import WrapperTemplate
from tfa_optreg.rules.averages import AveragedOptimizerWrapper
from tfa_optreg.rules.base import Rule, WrapperRule
from tfa_optreg.rules.groups import MultiOptimizer
from tfa_optreg.rules.pieces import Decoupled
from tfa_optreg.rules.sam import SAM
from tfa_optreg.rules.traits import is_built_in, traits_of
from tfa_optreg.settings.saved_selectors import origin_of
from tfa_optreg.settings.settings import RATE
from tfa_optreg.step.options import Options
from tfa_optreg.training import fitting

_USUAL_DESCRIPTIONS = docstrings.COMMON_ARGUMENTS | docstrings.arguments_of(Options)

_made: dict[tuple[type[Rule], str], type[Ours]] = {}


def module_name(host: str) -> str:
    return f"tfa_optreg.optimizers.{host}"


def optimizer_class(rule: type[Rule], host: str) -> type[Ours]:
    """The same class at every call."""
    if (rule, host) not in _made:
        # `setdefault` gives threads that race one class, which `functools.cache` does not promise.
        _made.setdefault((rule, host), _new_class(rule, hosts.load(host)))
    return _made[rule, host]


def _new_class(rule: type[Rule], host: Host) -> type[Ours]:
    template = _template_for(rule, host)
    signature = signatures.signature_of(rule, template.options(), template.first_parameters())

    def __init__(self: Ours, *args: Any, **kwargs: Any) -> None:
        hosts.refuse_old_keras(host)
        given = signatures.bind(rule, signature, args, keywords.dropped(rule, kwargs))
        given |= origin_of(kwargs)
        if issubclass(rule, Decoupled):
            _doubt_lone_decay(rule.__name__, args, kwargs)
        fitting.install_patches(host)
        internals.start(self, template.stepper(self, given), given)

    signatures.show_as(__init__, signature)
    members = {
        "__init__": __init__,
        "__doc__": _docstring(template, signature),
        "__module__": module_name(host.name),
        "from_config": classmethod(from_config),
        **_attributes(rule, host),
        **template.members(),
    }
    cls = internals.new_class(_base(rule, host), Blueprint(rule, signature, __init__), members)
    if issubclass(rule, Decoupled):  # Addons' AdamW and SGDW inherit from it.
        DecoupledWeightDecayExtension.register(cls)
    return cls


def _template_for(rule: type[Rule], host: Host) -> Template:
    if issubclass(rule, MultiOptimizer):
        return GroupsTemplate(rule, host)
    if issubclass(rule, SAM):
        return SamTemplate(rule, host)
    if issubclass(rule, WrapperRule):
        return WrapperTemplate(rule, host)
    return PlainTemplate(rule, host)


def _base(rule: type[Rule], host: Host) -> type:
    """As in Addons, MovingAverage and SWA are subclasses of AveragedOptimizerWrapper."""
    if issubclass(rule, AveragedOptimizerWrapper) and rule is not AveragedOptimizerWrapper:
        return optimizer_class(AveragedOptimizerWrapper, host.name)
    return host.facade


def _attributes(rule: type[Rule], host: Host) -> dict[str, property]:
    # A wrapper passes on whatever option its inner optimizer has, which may be of another host.
    is_wrapper = issubclass(rule, WrapperRule)
    options = [name for name in fields.annotations(Options) if is_wrapper or name in host.options]
    names = [*fields.annotations(rule), *options, RATE, "skipped_steps"]
    aliases = [("lr", RATE), *traits_of(rule).attribute_aliases]
    found = {name: attributes.for_argument(name) for name in names}
    return found | {alias: attributes.for_argument(name) for alias, name in aliases}


def _docstring(template: Template, signature: inspect.Signature) -> str:
    rule = template.rule
    usual = _USUAL_DESCRIPTIONS
    if not is_built_in(rule):  # A user's field may mean anything, whatever it is called.
        usual = {name: text for name, text in usual.items() if name not in fields.annotations(rule)}
    descriptions = usual | template.option_descriptions() | docstrings.arguments_of(rule)
    return docstrings.compose(docstrings.prose_of(rule), signature.parameters, descriptions)


def _doubt_lone_decay(class_name: str, args: Sequence[Any], named: Collection[str]) -> None:
    """Addons' classes take the decay first, where every other optimizer takes the rate."""
    if len(args) != 1 or RATE in named or "lr" in named:
        return
    (first,) = args
    if isinstance(first, int | float) and first == 0:
        return
    warnings.warn(
        f"The first argument of {class_name} is weight_decay, as in Addons, so the rate stays at "
        f"its default. Write learning_rate={first!r} or weight_decay={first!r} to say which you "
        "mean.",
        stacklevel=3,
    )
