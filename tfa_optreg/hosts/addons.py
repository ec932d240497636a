"""Opens models that TensorFlow Addons saved. Its names are for loading only."""

import functools
from typing import Any

import numpy as np

from tfa_optreg import rules
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.base import Hosted
from tfa_optreg.hosts.classes import WRAPPERS, optimizer_class
from tfa_optreg.hosts.schedules import SCHEDULES, schedule_class
from tfa_optreg.rules.base import Rule

_NAMES = "AdaBelief AdamW COCOB ConditionalGradient LAMB LazyAdam NovoGrad ProximalAdagrad RectifiedAdam SGDW Yogi"
_RULES = [rule for rule in rules.BUILT_IN if rule.__name__ in _NAMES.split()] + list(WRAPPERS)

# Whose slots are listed variable by variable, not slot by slot as ours are.
_BY_VARIABLE = ("Yogi", "COCOB")
_KERAS3_BY_VARIABLE = ("Adadelta", "Adagrad", "Adamax", "Ftrl")


@functools.cache
def loaders(host: str) -> dict[str, type]:
    """The classes to find under Addons' serialized names."""
    schedules = {f"Addons>{maths.__name__}": schedule_class(maths, host) for maths in SCHEDULES}
    return schedules | {f"Addons>{rule.__name__}": _loader(rule, host) for rule in _RULES}


def _loader(rule: type[Rule], host: str) -> type:
    def from_config(_: type, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Any:
        config = dict(config)
        if rule in WRAPPERS:  # Copies of the inner optimizer's.
            config = {name: value for name, value in config.items() if name not in ("learning_rate", "decay")}
        if host == "keras3":
            for holder in [config, *(config.get("optimizer_specs") or ())]:
                if "optimizer" in holder:
                    holder["optimizer"] = _for_keras3(holder["optimizer"])
        optimizer = optimizer_class(rule, host).from_config(config, custom_objects)
        optimizer._ledger.convert = _converted
        return optimizer

    return type(rule.__name__, (serialization.StandIn,), {"from_config": classmethod(from_config)})


def _for_keras3(saved: dict[str, Any]) -> dict[str, Any]:
    """The config of a wrapper's inner optimizer, with a stock legacy one replaced by its equal."""
    name, config = saved["class_name"], dict(saved["config"])
    if name in ("Adam", "SGD"):  # Ours take `decay`, and treat sparse gradients as the legacy ones do.
        name, more = ("Adam", {}) if name == "Adam" else ("SGDW", {"weight_decay": 0.0})
        return {"class_name": name, "registered_name": f"tfa_optreg>{name}", "config": config | more}
    if name in (*_KERAS3_BY_VARIABLE, "RMSprop", "Nadam"):
        if config.pop("decay", 0) or name == "Nadam":
            raise ValueError(f"Keras 3 has no equal of this legacy {name}. Load with tf-keras, or compile=False.")
        return {"class_name": name, "config": config}
    return saved


def _slot_count(optimizer: Any) -> int:
    """How many slots each variable has."""
    if isinstance(optimizer, Hosted):
        return len(optimizer._ledger.settings.rule.slots())
    config = optimizer.get_config()
    if type(optimizer).__name__ == "RMSprop":
        return 1 + bool(config["momentum"]) + bool(config["centered"])
    return 1 if type(optimizer).__name__ == "Adagrad" else 2


def _converted(optimizer: Hosted, values: list[np.ndarray]) -> list[np.ndarray]:
    """Addons' list of weights in our order."""
    chain = [optimizer]
    while isinstance(chain[-1], Hosted) and len(chain[-1]._ledger.inners) == 1:
        chain.append(chain[-1]._ledger.inners[0])
    *wrappers, core = chain
    head = [values[0]] + [serialization.as_numpy(variable) for variable in optimizer._head()[1:]]
    slots = values[1:]
    if not slots or (optimizer._host == "legacy" and not isinstance(core, Hosted)):
        return head + slots
    name = type(core).__name__
    if name == "NovoGrad":
        _restore_amsgrad(core, slots, len(wrappers))
    count = len(slots) // (len(wrappers) + _slot_count(core))
    outer, inner = slots[: count * len(wrappers)], slots[count * len(wrappers) :]
    if isinstance(core, Hosted):
        if name in _BY_VARIABLE:
            inner = _transposed(inner, _slot_count(core))
        # Addons stores some scalars as a whole variable filled with that number.
        is_scalar = [slot.shape == () for slot in core._ledger.settings.rule.slots() for _ in range(count)]
        inner = [np.max(value) if scalar else value for value, scalar in zip(inner, is_scalar, strict=False)]
    elif name in _KERAS3_BY_VARIABLE:
        inner = _transposed(inner, count)
    return head + outer + inner


def _transposed(values: list[np.ndarray], width: int) -> list[np.ndarray]:
    return [value for column in range(width) for value in values[column::width]]


def _restore_amsgrad(novograd: Hosted, slots: list[np.ndarray], wrappers: int) -> None:
    """Addons leaves `amsgrad` out of the config. Without it, the list ends with v, which is all scalars."""
    if not any(np.ndim(value) for value in slots[-(len(slots) // (wrappers + 3)) :]):
        return
    ledger = novograd._ledger
    variables = [item.variable for item in ledger.items.values()]
    ledger.items, ledger.settings = {}, ledger.settings.replaced("amsgrad", True)
    novograd._build(variables)
