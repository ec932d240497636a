"""Makes a Keras schedule class from a rate's maths."""

import functools
import inspect
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.core import signatures
from tfa_optreg.hosts import serialization
from tfa_optreg.registry.classes import module_name, with_signature
from tfa_optreg.rules import cyclical, rates
from tfa_optreg.rules.arguments import kinds, varying

SCHEDULES: tuple[Any, ...] = (
    cyclical.CyclicalLearningRate,
    cyclical.ExponentialCyclicalLearningRate,
    cyclical.Triangular2CyclicalLearningRate,
    cyclical.TriangularCyclicalLearningRate,
    rates.InverseSqrtDecay,
    rates.OneCycle,
    rates.WarmUp,
    rates.WarmupStableDecay,
)


@functools.cache
def schedule_class(maths: Any, host: str) -> Any:
    first = hosts.of_library(hosts.keras(host).library).name
    if host != first:  # Hosts of one library share their schedules.
        return schedule_class(maths, first)
    module, signature = hosts.keras(host), signatures.signature(maths)
    library = module.library

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signatures.bind(maths, signature, args, kwargs)
        self.name = given.pop("name")
        vars(self).update(vars(maths(**given)))

    def __call__(self: Any, step: Any) -> Any:
        step = module.runtime.engine().read(step, "float32")
        return maths(**{name: getattr(self, name) for name in kinds(maths)}).rate(step)

    def get_config(self: Any) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in (*kinds(maths), "name")}
        # Keras serializes a plain function itself.
        return values | serialization.encode_all(
            module, {n: v for n, v in values.items() if n in varying(maths)}
        )

    def from_config(cls: type, config: dict[str, Any]) -> Any:
        if isinstance(config.get("scale_fn"), dict | str):
            config = {**config, "scale_fn": _function(library, config["scale_fn"])}
        inner = {name: value for name, value in config.items() if name in varying(maths)}
        return cls(**config | serialization.decode_all(module, inner, None))

    with_signature(__init__, signature)
    is_cyclical = issubclass(maths, cyclical.Cyclical)
    is_general = maths is cyclical.CyclicalLearningRate or not is_cyclical
    base = (
        library.optimizers.schedules.LearningRateSchedule
        if is_general
        else schedule_class(SCHEDULES[0], host)
    )
    members = {function.__name__: function for function in (__init__, __call__, get_config)}
    documents = map(inspect.getdoc, [maths, cyclical.Cyclical] if is_cyclical else [maths])
    described = {"__doc__": "\n\n".join(map(str, documents)), "__module__": module_name(host)}
    return type(base)(
        maths.__name__, (base,), {**members, **described, "from_config": classmethod(from_config)}
    )


def _function(library: Any, saved: Any) -> Any:
    """A registered function, or a lambda if the user has turned Keras's safe mode off."""
    if isinstance(saved, dict) and saved.get("class_name") == "__lambda__":
        return library.utils.deserialize_keras_object(saved)
    names = (
        [saved] if isinstance(saved, str) else [saved.get("config"), saved.get("registered_name")]
    )
    for name in names:
        if function := library.utils.get_registered_object(str(name)):
            return function
    raise ValueError(
        f"The schedule's scale_fn, {names[0]!r}, is unknown. "
        "Register it with keras.utils.register_keras_serializable, or pass it in custom_objects."
    )
