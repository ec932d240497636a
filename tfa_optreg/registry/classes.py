"""The class factory: makes a real optimizer class from a rule and a host.

The rule's fields give the class its signature, its attributes and its docstring. Its constructor
makes the stepper for a plain rule, for a wrapper, for SAM or for groups.
"""

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from tfa_optreg import hosts, rules
from tfa_optreg.checks import NonNegative, Rate, clean, plain
from tfa_optreg.hosts import facade
from tfa_optreg.hosts.addons import api as addons
from tfa_optreg.hosts.base import ApiOptimizer, Host, KerasHost
from tfa_optreg.hosts.facade import (
    Blueprint,
    Ours,
    blueprint_of,
    host_of,
    is_ours,
    is_users_subclass,
    stepper_of,
    synced_stepper_of,
)
from tfa_optreg.hosts.serialization import CustomObjects
from tfa_optreg.hosts.stock import StockNode
from tfa_optreg.parts.paths import path_of
from tfa_optreg.parts.selectors import LayerClass, Predicate, Selection, Selector, as_selector
from tfa_optreg.protocols import Config, Optimizer, Value, Variable, is_variable
from tfa_optreg.registry import calling, configs, names
from tfa_optreg.registry.decoupled_decay import DecoupledWeightDecayExtension
from tfa_optreg.rules import fields
from tfa_optreg.rules.auto import Auto
from tfa_optreg.rules.averages import AveragedOptimizerWrapper, MovingAverage
from tfa_optreg.rules.base import Rule, WrapperRule, defines
from tfa_optreg.rules.groups import MultiOptimizer
from tfa_optreg.rules.pieces import Decoupled
from tfa_optreg.rules.sam import SAM
from tfa_optreg.rules.traits import is_built_in, traits_of
from tfa_optreg.saving.positional import groups as positional_groups
from tfa_optreg.step import doubts, editing, saved_selectors, schedules
from tfa_optreg.step.groups import GroupStepper, Membership
from tfa_optreg.step.node import Inner
from tfa_optreg.step.options import Options
from tfa_optreg.step.saved_selectors import REFERENCE_RATE
from tfa_optreg.step.settings import EXCLUSIONS, RATE, Settings
from tfa_optreg.step.stepper import RuleStepper, Stepper
from tfa_optreg.step.wrappers import WrapperStepper
from tfa_optreg.training import fitting, sam
from tfa_optreg.training.recipes.planner import Planner
from tfa_optreg.training.sam import SamMethods, SamStepper, StatelessSamMethods, sam_in

_made: dict[tuple[type[Rule], str], type[Ours]] = {}


def optimizer_class(rule: type[Rule], host: str) -> type[Ours]:
    """The same class at every call."""
    if (rule, host) not in _made:
        # `setdefault` gives threads that race one class, which `functools.cache` does not promise.
        _made.setdefault((rule, host), _new_class(rule, hosts.load(host)))
    return _made[rule, host]


def module_name(host: str) -> str:
    return f"tfa_optreg.optimizers.{host}"


def _new_class(rule: type[Rule], host: Host) -> type[Ours]:
    new_stepper: Callable[[type[Rule], Host, Ours, Config], Stepper]
    if issubclass(rule, MultiOptimizer):
        signature = _groups_signature(rule)
        descriptions = _GROUPS_DESCRIPTIONS
        new_stepper = _groups_stepper
    elif issubclass(rule, WrapperRule):
        signature = _wrapper_signature(rule, host)
        descriptions = _WRAPPER_DESCRIPTIONS
        new_stepper = _wrapper_stepper
    else:
        signature = signature_of(rule, host.options)
        descriptions = {}
        new_stepper = _rule_stepper

    def __init__(self: Ours, *args: Any, **kwargs: Any) -> None:
        hosts.refuse_old_keras(host)
        given = bind(rule, signature, args, addons.without_ignored_keywords(rule, kwargs))
        given |= saved_selectors.origin_of(kwargs)
        if issubclass(rule, Decoupled):
            addons.doubt_lone_decay(rule.__name__, args, kwargs)
        fitting.install_patches(host)
        facade.start(self, new_stepper(rule, host, self, given), given)

    show_signature(__init__, signature)
    members = {
        "__init__": __init__,
        "__doc__": _docstring(rule, signature, descriptions),
        "__module__": module_name(host.name),
        "from_config": classmethod(from_config),
        **_attributes(rule, host),
        **_further_methods(rule, host),
    }
    cls = facade.new_class(_base(rule, host), Blueprint(rule, signature, __init__), members)
    if issubclass(rule, Decoupled):  # Addons' AdamW and SGDW inherit from it.
        DecoupledWeightDecayExtension.register(cls)
    return cls


def _base(rule: type[Rule], host: Host) -> type:
    """As in Addons, MovingAverage and SWA are subclasses of AveragedOptimizerWrapper."""
    if issubclass(rule, AveragedOptimizerWrapper) and rule is not AveragedOptimizerWrapper:
        return optimizer_class(AveragedOptimizerWrapper, host.name)
    return host.facade


def _further_methods(rule: type[Rule], host: Host) -> dict[str, Any]:
    holders: list[type] = []
    if issubclass(rule, MultiOptimizer):
        holders = [_GroupsMethods]
    elif issubclass(rule, SAM):
        holders = [SamMethods, StatelessSamMethods] if host.name == "keras3" else [SamMethods]
    elif rule is AveragedOptimizerWrapper:
        holders = [addons.AveragingMethods]
    elif rule is MovingAverage:
        holders = [addons.MovingAverageMethods]
    members = [pair for holder in holders for pair in vars(holder).items()]
    return {name: member for name, member in members if not name.startswith("__")}


def from_config(cls: type[Ours], config: Config, custom_objects: CustomObjects = None) -> Ours:
    """A new optimizer, without state.

    Args:
        config: What `get_config` gave.
        custom_objects: Your own schedule or optimizer classes that it names, by those names.
    """
    host = host_of(cls)
    has_plain_name = (
        not is_users_subclass(cls) and blueprint_of(cls).rule not in rules.AROUND_OTHERS
    )
    if config == {} and host.is_new_style and has_plain_name:
        # This is how Keras 2 and early Keras 3 make an optimizer from a name like
        # "tfa_optreg>AdamW", which a user may have taken over.
        name = hosts.keras(host.name).library.utils.get_registered_name(cls)
        return names.make(name, host.name)
    arguments = configs.read_arguments(cls, config, host.name, custom_objects)
    calling.refuse_ignored(cls, arguments)
    return cls(**arguments)


# Plain rules


def _rule_stepper(rule: type[Rule], host: Host, optimizer: Ours, given: Config) -> RuleStepper:
    arguments = {name: saved_selectors.from_config(value) for name, value in given.items()}
    arguments["transforms"] = _transforms_from(optimizer, arguments["transforms"])
    settings = Settings.of(rule, arguments)
    # Not `isinstance`, which also counts AdamW and SGDW, whose rules do their own decay.
    is_extended = DecoupledWeightDecayExtension in type(optimizer).__mro__
    settings = dataclasses.replace(
        settings,
        reference_rate=_reference_rate(host, settings, arguments),
        undecayed=tuple(arguments.get(saved_selectors.UNDECAYED, ())),
        decay_follows_rate=not is_extended,
    )
    for name in settings.values():
        doubts.warn_about(settings, name, host.saves_configs, given[saved_selectors.WAS_SAVED])
    stepper = RuleStepper(settings, host, given["name"])
    stepper.surroundings.note_config(given)
    if issubclass(rule, Auto):
        stepper.planner = Planner(stepper)
    return stepper


def _transforms_from(optimizer: Ours, given: Value) -> Value:
    if "transforms" in fields.annotations(blueprint_of(optimizer).rule):
        return given  # A user's rule has an argument of that name.
    return configs.read_transforms(given, host_of(optimizer).name)


def _reference_rate(host: Host, settings: Settings, arguments: Config) -> float:
    if REFERENCE_RATE in arguments:
        return float(clean(REFERENCE_RATE, arguments[REFERENCE_RATE], NonNegative))
    return schedules.reference_rate(host.backend, settings, settings.values().get(RATE))


# Wrappers

# A wrapper's constructor takes these too, as Addons' did, and sets them on the inner optimizer.
_INNER_ARGUMENTS = ("learning_rate", "clipnorm", "clipvalue", "global_clipnorm")

_WRAPPER_DESCRIPTIONS = {
    **dict.fromkeys(
        (*_INNER_ARGUMENTS, "shard_state"), "If given, it is set on the inner optimizer."
    ),
    "overrides": "Other arguments for some variables: this class's, or the inner optimizer's.",
}


def _wrapper_signature(rule: type[Rule], host: Host) -> inspect.Signature:
    inner = _positional("optimizer", getattr(rule, "default_inner", Parameter.empty))
    return signature_of(rule, _wrapper_options(host), first=[inner])


def _wrapper_options(host: Host) -> tuple[str, ...]:
    # The legacy API's functions that change the gradients.
    hooks = [name for name in host.options if name not in fields.annotations(Options)]
    return (*_INNER_ARGUMENTS, "overrides", "shard_state", *hooks)


def _wrapper_stepper(
    rule: type[Rule], host: Host, optimizer: Ours, given: Config
) -> WrapperStepper:
    options = _wrapper_options(host)
    own = {name: value for name, value in given.items() if name not in options}
    settings = Settings.of(rule, own)
    inner = _inner_from(given["optimizer"], optimizer, given)
    for name in _INNER_ARGUMENTS:
        if given[name] is not None:
            setattr(inner.optimizer, name, clean(name, given[name], Rate))

    stepper: WrapperStepper
    if issubclass(rule, SAM):
        sam.install(hosts.keras(host.name))
        stepper = SamStepper(settings, host, given["name"], inner)
    else:
        has_maths = defines(settings.rule, "update")
        uses_average_op = addons.has_own_average_op(optimizer) or not has_maths
        stepper = WrapperStepper(settings, host, given["name"], inner, uses_average_op)
    stepper.surroundings.note_config(given)
    _hand_inward(stepper, given)
    return stepper


def _inner_from(given: ApiOptimizer | str, outer: Ours, arguments: Config) -> Inner:
    """Raises unless it is an optimizer, or the name of one, that `outer` can hold.

    `arguments` are those of `outer`. They may call for our class of that name.
    """
    outer_host = host_of(outer).name
    outer_class = type(outer).__name__
    optimizer: ApiOptimizer = given
    if isinstance(given, str):
        optimizer = names.make(given, outer_host, to_come=names.passed_inward(arguments))
    host = hosts.of_class(type(optimizer))
    if not isinstance(host, KerasHost):
        raise _wrong_optimizer(optimizer, outer_host, remedy="")
    if host.library is not hosts.keras(outer_host).library:
        remedy = f" Use tfa_optreg.optimizers.{host.name}.{outer_class}."
        raise _wrong_optimizer(optimizer, outer_host, remedy)
    if hasattr(optimizer, "inner_optimizer"):
        raise TypeError(f"Put the LossScaleOptimizer around the {outer_class}, not inside it.")
    node = stepper_of(optimizer) if is_ours(optimizer) else StockNode(optimizer, host)
    return Inner(optimizer, node)


def _hand_inward(stepper: Stepper, given: Config) -> None:
    if given["shard_state"] is not None:
        editing.set_sharding(stepper, given["shard_state"])
    editing.add_overrides(stepper, given["overrides"])


def _wrong_optimizer(given: object, host: str, remedy: str) -> TypeError:
    return TypeError(f"optimizer must be a name or a {host} optimizer.{remedy} Received: {given!r}")


# Groups

_GROUPS_DESCRIPTIONS = {
    "overrides": "Other arguments for some variables. Every group's optimizer gets them.",
    "shard_state": "If given, it is set on every group's optimizer.",
}


def _groups_signature(rule: type[Rule]) -> inspect.Signature:
    first = [_positional("optimizers_and_layers", None), _positional("optimizer_specs", None)]
    return signature_of(rule, ("default", "global_clipnorm", "overrides", "shard_state"), first)


def _groups_stepper(rule: type[Rule], host: Host, optimizer: Ours, given: Config) -> GroupStepper:
    specs = _specs_from(given)
    membership = _membership(host, specs)
    inners = [_inner_from(spec["optimizer"], optimizer, given) for spec in specs]
    _check_together(inners)
    settings = Settings.of(rule, {"global_clipnorm": given["global_clipnorm"]})
    shares = [clean("rate_share", spec.get("rate_share", 1.0), NonNegative) for spec in specs]
    stepper = GroupStepper(settings, host, given["name"], inners, membership, shares)
    stepper.surroundings.note_config(given)
    _hand_inward(stepper, given)
    return stepper


def _specs_from(given: Config) -> list[Config]:
    """Each group as a dict, however the constructor was given them."""
    pairs = given["optimizers_and_layers"]
    if (pairs is None) == (given["optimizer_specs"] is None):
        raise RuntimeError("Give exactly one of optimizers_and_layers and optimizer_specs.")
    if pairs is None:
        specs = list(given["optimizer_specs"])
    else:
        specs = [{"optimizer": optimizer, "layers": layers} for optimizer, layers in pairs]
    if given["default"] is not None:
        specs.append({"optimizer": given["default"], "is_default": True})
    if not specs:
        raise ValueError("MultiOptimizer needs at least one optimizer.")
    return specs


def _membership(host: Host, specs: Sequence[Config]) -> Membership:
    selectors = [_selectors_of(spec) for spec in specs]
    default = next((group for group, spec in enumerate(specs) if spec.get("is_default")), None)
    if positional_groups.has_positions(specs):
        return positional_groups.MembershipByPosition(host.backend, selectors, default, specs)
    membership = Membership(host.backend, selectors, default)
    membership.saved_members = [spec.get("weights", ()) for spec in specs]
    return membership


def _selectors_of(spec: Config) -> list[Selector]:
    """A spec has "selectors" in our configs, "weights" in Addons', and "layers" from a pair."""
    if "selectors" in spec:
        saved = saved_selectors.from_config(list(spec["selectors"]))
        return [as_selector("selectors", part) for part in saved]
    layers = saved_selectors.from_config(spec.get("layers", []))
    parts = layers if isinstance(layers, list | tuple) else [layers]
    selectors = [as_selector("layers", part) for part in parts]
    return selectors + [saved_selectors.pattern_for(path) for path in spec.get("weights", ())]


def _check_together(inners: Sequence[Inner]) -> None:
    if len({id(inner.optimizer) for inner in inners}) < len(inners):
        raise ValueError(
            "Each group needs an optimizer of its own. List the layers that share one together."
        )
    if any(sam_in(inner.node) for inner in inners):
        raise TypeError(
            "Groups share one pass, so put the SAM around the MultiOptimizer. To leave some "
            'variables unperturbed, give it overrides={selector: {"rho": 0}}.'
        )
    if any(getattr(inner.optimizer, "loss_scale_factor", None) for inner in inners):
        raise ValueError(
            "Groups share one loss, so none can have a loss_scale_factor. Use a LossScaleOptimizer."
        )


class _GroupsMethods(Ours):
    """Those of Addons' MultiOptimizer."""

    @classmethod
    def create_optimizer_spec(cls, optimizer: Optimizer, layers_or_model: Any) -> Config:
        """One group for the argument `optimizer_specs`.

        Args:
            optimizer: Trains the group.
            layers_or_model: A built layer or model, or a list of them.
        """
        is_list = isinstance(layers_or_model, list | tuple)
        selection = Selection(tuple(layers_or_model) if is_list else (layers_or_model,))
        return {"optimizer": optimizer, "weights": list(map(path_of, selection.variables()))}

    @classmethod
    def maybe_initialize_optimizer_spec(cls, optimizer_spec: Config) -> Config:
        """One group with its optimizer made, if that was still a config.

        Args:
            optimizer_spec: The group.
        """
        saved = optimizer_spec.get("optimizer")
        if not isinstance(saved, Mapping):
            return dict(optimizer_spec)
        return optimizer_spec | configs.read_arguments(cls, {"optimizer": saved}, host_of(cls).name)


# The arguments as attributes, which can be read and set


def _attributes(rule: type[Rule], host: Host) -> dict[str, property]:
    # A wrapper passes on whatever option its inner optimizer has, which may be of another host.
    is_wrapper = issubclass(rule, WrapperRule)
    options = [name for name in fields.annotations(Options) if is_wrapper or name in host.options]
    arguments = [*fields.annotations(rule), *options, RATE, "skipped_steps"]
    aliases = [("lr", RATE), *traits_of(rule).attribute_aliases]
    found = {name: _attribute(name) for name in arguments}
    return found | {alias: _attribute(name) for alias, name in aliases}


def _attribute(name: str) -> property:
    """Before an optimizer is started, it is the API's own constructor that reads and sets these."""

    def read(optimizer: Ours) -> Value:
        if not facade.is_started(optimizer):
            if name == RATE:
                raise AttributeError(name)
            return None
        value = synced_stepper_of(optimizer).get(name)
        if name == "lr_multipliers":
            return {_as_given(selector): factor for selector, factor in value}
        if name == "overrides":
            return [(_as_given(selector), dict(arguments)) for selector, arguments in value]
        return value

    def write(optimizer: Ours, value: Value) -> None:
        if not facade.is_started(optimizer):
            return
        if name == "transforms":
            value = _transforms_from(optimizer, value)
        synced_stepper_of(optimizer).set(name, value)

    getter = _Exclusions.of if name == EXCLUSIONS else read
    return property(getter, write, doc=getter.__doc__ or f"The argument `{name}`.")


def _as_given(selector: Selector) -> object:
    """A layer, a class or a function as itself. Whatever this gives can be a key of a dict."""
    if isinstance(selector, Predicate):
        return selector.function
    if isinstance(selector, LayerClass):
        return selector.cls or selector
    if not isinstance(selector, Selection) or len(selector.holders) != 1:
        return selector
    (holder,) = selector.holders
    return selector if is_variable(holder) else holder


class _Exclusions(tuple[Selector, ...]):
    """`exclude_from_weight_decay` is an argument that reads as its patterns, and also a method."""

    _stepper: Stepper

    @classmethod
    def of(cls, optimizer: Ours) -> "_Exclusions":
        """The patterns. Call it, with `var_list` or `var_names`, to exclude more before a step."""
        stepper = stepper_of(optimizer)
        patterns = stepper.get(EXCLUSIONS)
        # A stock optimizer inside a wrapper has only the method.
        exclusions = cls(patterns if isinstance(patterns, tuple | list) else ())
        exclusions._stepper = stepper
        return exclusions

    def __call__(self, var_list: Iterable[Variable] | None = None, var_names: Value = None) -> None:
        """Excludes more variables from weight decay, as Keras's method does.

        Args:
            var_list: The variables themselves.
            var_names: Patterns that are searched in the variables' paths.
        """
        self._stepper.exclude_from_decay(list(var_list or ()), var_names)


# Signatures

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


def signature_of(
    maths: type, options: Iterable[str] = (), first: Iterable[Parameter] = ()
) -> inspect.Signature:
    """`first`, the fields of a rule or schedule, `name`, and then all that is keyword-only."""
    declared = inspect.signature(maths).parameters.values()
    own = [parameter.replace(annotation=Parameter.empty) for parameter in declared]
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    defaults["lazy_update"] = getattr(maths, "lazy_by_default", False)
    if issubclass(maths, WrapperRule | MultiOptimizer):
        defaults["shard_state"] = None  # False would overrule the optimizers inside.
    defaults |= traits_of(maths).option_defaults
    added = [name for name in options if name not in fields.annotations(maths)]
    if traits_of(maths).has_keras_signature:
        own += [_positional(name, defaults[name]) for name in _KERAS_ORDER if name in added]
        added = [name for name in added if name not in _KERAS_ORDER]
    keywords = [Parameter(n, Parameter.KEYWORD_ONLY, default=defaults.get(n)) for n in added]
    parameters = [*first, *own, _positional("name", maths.__name__), *keywords]
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def _positional(name: str, default: Value = Parameter.empty) -> Parameter:
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)


def show_signature(constructor: Callable[..., None], signature: inspect.Signature) -> None:
    """Makes `help` and other tools see this signature on an `__init__`."""
    with_self = [_positional("self"), *signature.parameters.values()]
    vars(constructor)["__signature__"] = signature.replace(parameters=with_self)


def bind(
    maths: type, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Config:
    """Every argument by its present name, defaults included, and a config's further keys."""
    keywords = _with_present_names(maths, signature, kwargs)
    further = {key: keywords.pop(key) for key in saved_selectors.CONFIG_KEYS if key in keywords}
    calling.refuse_unknown_arguments(maths.__name__, keywords, signature.parameters)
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


# Docstrings, which are put together so that each argument is described only once

# The arguments that mean the same in most of our rules. A rule's own docstring may say otherwise.
_COMMON_ARGUMENTS = {
    "learning_rate": "The size of a step: a number, a schedule, a callable or a variable.",
    "beta_1": "The share of the gradients' running mean that each step keeps.",
    "beta_2": "The share of the squared gradients' running mean that each step keeps.",
    "epsilon": "A small number that keeps a division from being by zero.",
    "amsgrad": "Whether to divide by the highest second moment so far.",
    "momentum": "The share of the momentum that each step keeps.",
    "nesterov": "Whether the momentum looks one step ahead.",
    "name": "Begins the names of its variables and ops.",
    "gradient_aggregator": "Sums the gradients over replicas, as in Keras's legacy classes.",
    "gradient_transformers": "Functions that change the summed gradients, as there.",
}

# The heading, and the indented lines under it.
_SECTION = re.compile(r"^Args:\n((?:(?: +.*)?(?:\n|$))*)", re.MULTILINE)

# The start of an entry at the section's own indentation: "name: " or "name (type): ".
_ENTRY = re.compile(r"^(\w+)(?: \(.*?\))?:", re.MULTILINE)


def _docstring(rule: type[Rule], signature: inspect.Signature, of_options: dict[str, str]) -> str:
    """`of_options` describes those that mean something else than usual in this class."""
    usual = _usual_descriptions()
    if not is_built_in(rule):  # A user's field may mean anything, whatever it is called.
        usual = {name: text for name, text in usual.items() if name not in fields.annotations(rule)}
    descriptions = usual | of_options | descriptions_of(rule)
    return compose_docstring(prose_of(rule), signature.parameters, descriptions)


@functools.cache
def _usual_descriptions() -> dict[str, str]:
    return _COMMON_ARGUMENTS | descriptions_of(Options)


def prose_of(cls: type) -> str:
    """A class's own docstring, without its arguments."""
    return _SECTION.sub("", _docstring_of(cls)).strip()


def descriptions_of(cls: type) -> dict[str, str]:
    """What the `Args:` sections of a class and of its bases say, by the arguments' names."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        for section in _SECTION.findall(_docstring_of(base)):
            _, *names_and_texts = _ENTRY.split(textwrap.dedent(section))
            for name, text in zip(names_and_texts[::2], names_and_texts[1::2], strict=True):
                found[name] = " ".join(text.split())
    return found


def _docstring_of(cls: type) -> str:
    docstring = inspect.cleandoc(vars(cls).get("__doc__") or "")
    is_made_up_by_dataclass = docstring.startswith(f"{cls.__name__}(")
    return "" if is_made_up_by_dataclass else docstring


def compose_docstring(
    prose: str, parameters: Iterable[str], descriptions: Mapping[str, str]
) -> str:
    """The prose, and an `Args:` section for those of the parameters that have a description."""
    lines = [_described(name, descriptions[name]) for name in parameters if name in descriptions]
    return "\n".join([prose, "", "Args:", *lines]).lstrip()


@functools.cache  # Most entries are in every class, and importing the package makes 40 classes.
def _described(name: str, text: str) -> str:
    return textwrap.fill(f"{name}: {text}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
