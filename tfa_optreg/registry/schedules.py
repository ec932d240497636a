"""Makes a Keras schedule class from the maths of a rate."""

import inspect
from types import ModuleType
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.base import KerasHost
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Config, Value
from tfa_optreg.registry import classes, configs
from tfa_optreg.rules import cyclical, fields, rates

SCHEDULES: tuple[type, ...] = (
    cyclical.CyclicalLearningRate,
    cyclical.ExponentialCyclicalLearningRate,
    cyclical.Triangular2CyclicalLearningRate,
    cyclical.TriangularCyclicalLearningRate,
    rates.InverseSqrtDecay,
    rates.OneCycle,
    rates.Scaled,
    rates.WarmUp,
    rates.WarmupStableDecay,
)


def schedule_class(maths: type, host: str) -> type:
    """The same class at every call, and for all hosts of one library."""
    return _schedule_class(maths, hosts.of_library(hosts.keras(host).library))


@fields.cached
def _schedule_class(maths: type, host: KerasHost) -> type:
    signature = classes.signature_of(maths)

    # The arguments are plain attributes, which users may set.
    def arguments_of(schedule: object) -> Config:
        return {name: getattr(schedule, name) for name in fields.annotations(maths)}

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = classes.bind(maths, signature, args, kwargs)
        self.name = given.pop("name")
        vars(self).update(vars(maths(**given)))

    def __call__(self: Any, step: Array) -> Array:
        """The rate after `step` steps."""
        return maths(**arguments_of(self)).rate(host.backend.read(step, "float32"))

    def get_config(self: Any) -> Config:
        """The arguments, as `from_config` takes them."""
        config = arguments_of(self) | {"name": self.name}
        # Only these may be schedules in turn. Keras itself serializes a function like `scale_fn`.
        for name in fields.varying(maths):
            config[name] = serialization.encode(host, name, config[name])
        return config

    def from_config(cls: type, config: Config) -> object:
        """A schedule with the arguments in `config`, which `get_config` gave."""
        arguments = configs.read_arguments(cls, config, host.name)
        if isinstance(arguments.get("scale_fn"), dict | str):
            arguments["scale_fn"] = _saved_function(host.library, arguments["scale_fn"])
        return cls(**arguments)

    classes.show_signature(__init__, signature)
    members = {
        "__init__": __init__,
        "__call__": __call__,
        "get_config": get_config,
        "from_config": classmethod(from_config),
        "__doc__": _docstring(maths, signature),
        "__module__": classes.module_name(host.name),
    }
    base = _base(maths, host)
    return type(base)(maths.__name__, (base,), members)


def _base(maths: type, host: KerasHost) -> Any:
    """As in Addons, the special cyclical rates are subclasses of the general one."""
    general = cyclical.CyclicalLearningRate
    if issubclass(maths, cyclical.Cyclical) and maths is not general:
        return _schedule_class(general, host)
    return host.library.optimizers.schedules.LearningRateSchedule


def _docstring(maths: type, signature: inspect.Signature) -> str:
    prose = classes.prose_of(maths)
    if issubclass(maths, cyclical.Cyclical):
        prose += f"\n\n{classes.prose_of(cyclical.Cyclical)}"
    descriptions = {"name": "Goes into its config."} | classes.descriptions_of(maths)
    return classes.compose_docstring(prose, signature.parameters, descriptions)


def _saved_function(library: ModuleType, saved: Config | str) -> Value:
    """A registered function, or a lambda if the user has turned Keras's safe mode off."""
    if isinstance(saved, str):
        names = [saved]
    elif saved.get("class_name") == "__lambda__":
        return library.utils.deserialize_keras_object(saved)
    else:
        names = [str(saved.get("config")), str(saved.get("registered_name"))]
    for name in names:
        function = library.utils.get_registered_object(name)
        if function is not None:
            return function
    raise ValueError(
        f"The schedule's scale_fn, {names[0]!r}, is unknown. "
        "Register it with keras.utils.register_keras_serializable, or pass it in custom_objects."
    )
