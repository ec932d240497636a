"""Opens the configs of models that TensorFlow Addons saved. Its names are for loading only."""

from typing import Any

from tfa_optreg import fields, hosts, rules
from tfa_optreg.addons import keywords
from tfa_optreg.addons.weight_order import AddonsOrder
from tfa_optreg.hosts.internals import Ours, blueprint_of, host_of, loader_of
from tfa_optreg.hosts.serialization import CustomObjects, StandIn
from tfa_optreg.protocols import Config

# Those that Addons had.
RULES: tuple[type[rules.Rule], ...] = (
    rules.AdaBelief,
    rules.AdamW,
    rules.COCOB,
    rules.ConditionalGradient,
    rules.LAMB,
    rules.LazyAdam,
    rules.NovoGrad,
    rules.ProximalAdagrad,
    rules.RectifiedAdam,
    rules.SGDW,
    rules.Yogi,
    *rules.AROUND_OTHERS,
)

_OTHER_LEGACY_CLASSES = ("Adadelta", "Adagrad", "Adamax", "Ftrl", "RMSprop", "Nadam")


@fields.cached
def opener(cls: Any) -> type:
    """What to find under Addons' serialized name for one of our classes."""
    is_outer = blueprint_of(cls).rule in rules.AROUND_OTHERS
    is_keras3 = hosts.is_keras3(hosts.keras(host_of(cls).name).library)

    def from_config(_: type, config: Config, custom_objects: CustomObjects = None) -> Ours:
        config = dict(config)
        if is_outer:  # Addons' wrappers saved copies of these two of their inner optimizer's.
            config.pop("learning_rate", None)
            config.pop("decay", None)
        for name in keywords.without_effect(blueprint_of(cls).rule, config):
            del config[name]
        if is_keras3:
            for holder in [config, *(config.get("optimizer_specs") or ())]:
                if "optimizer" in holder:
                    holder["optimizer"] = _inner_for_keras3(holder["optimizer"])
        optimizer = cls.from_config(config, custom_objects)
        loader_of(optimizer).expect_order(AddonsOrder())
        return optimizer

    return type(cls.__name__, (StandIn,), {"from_config": classmethod(from_config)})


def _inner_for_keras3(saved: Config) -> Config:
    """The config of an inner optimizer, with a stock legacy class replaced by its equal."""
    name = saved["class_name"]
    config = dict(saved["config"])
    # Ours of these two take `decay`, and treat sparse gradients as the legacy ones do.
    if name == "Adam":
        return _ours("Adam", config)
    if name == "SGD":
        return _ours("SGDW", config | {"weight_decay": 0.0})
    if name not in _OTHER_LEGACY_CLASSES:
        return saved
    if config.pop("decay", 0) or name == "Nadam":
        raise ValueError(
            f"Keras 3 has no equal of this legacy {name}. Load with tf-keras, or compile=False."
        )
    return {"class_name": name, "config": config}


def _ours(name: str, config: Config) -> Config:
    return {"class_name": name, "registered_name": f"tfa_optreg>{name}", "config": config}
