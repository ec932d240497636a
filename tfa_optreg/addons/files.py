"""Opens models that TensorFlow Addons saved. Its names are for loading only."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tfa_optreg import hosts, rules
from tfa_optreg.core.node import Node, Role
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.hosts import serialization
from tfa_optreg.rules.arguments import cached
from tfa_optreg.rules.base import Rule

_NAMES = "AdaBelief AdamW COCOB ConditionalGradient LAMB LazyAdam NovoGrad ProximalAdagrad RectifiedAdam SGDW Yogi"
_RULES = [rule for rule in rules.BUILT_IN if rule.__name__ in _NAMES.split()] + list(
    rules.AROUND_OTHERS
)

# Whose slots are listed variable by variable, not slot by slot as ours are.
_BY_VARIABLE = ("Yogi", "COCOB")
_KERAS3_BY_VARIABLE = ("Adadelta", "Adagrad", "Adamax", "Ftrl")


def loaders(host: str, make_class: Callable[[type[Rule], str], Any]) -> dict[str, type]:
    """The classes to find under Addons' serialized names."""
    return {f"Addons>{rule.__name__}": _loader(rule, make_class(rule, host)) for rule in _RULES}


@cached
def _loader(rule: type[Rule], cls: Any) -> type:
    def from_config(
        _: type, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Any:
        config = dict(config)
        if rule in rules.AROUND_OTHERS:  # Copies of the inner optimizer's.
            config = {
                name: value
                for name, value in config.items()
                if name not in ("learning_rate", "decay")
            }
        if hosts.is_keras3(cls._host.library):
            for holder in [config, *(config.get("optimizer_specs") or ())]:
                if "optimizer" in holder:
                    holder["optimizer"] = _for_keras3(holder["optimizer"])
        optimizer = cls.from_config(config, custom_objects)
        optimizer._parts.loader.convert = functools.partial(_converted, optimizer._parts.stepper)
        return optimizer

    return type(rule.__name__, (serialization.StandIn,), {"from_config": classmethod(from_config)})


def _for_keras3(saved: dict[str, Any]) -> dict[str, Any]:
    """The config of a wrapper's inner optimizer, with a stock legacy one replaced by its equal."""
    name, config = saved["class_name"], dict(saved["config"])
    if name in (
        "Adam",
        "SGD",
    ):  # Ours take `decay`, and treat sparse gradients as the legacy ones do.
        name, more = ("Adam", {}) if name == "Adam" else ("SGDW", {"weight_decay": 0.0})
        return {
            "class_name": name,
            "registered_name": f"tfa_optreg>{name}",
            "config": config | more,
        }
    if name in (*_KERAS3_BY_VARIABLE, "RMSprop", "Nadam"):
        if config.pop("decay", 0) or name == "Nadam":
            raise ValueError(
                f"Keras 3 has no equal of this legacy {name}. Load with tf-keras, or compile=False."
            )
        return {"class_name": name, "config": config}
    return saved


def _slot_count(node: Node, optimizer: Any) -> int:
    """How many slots each variable has."""
    if isinstance(node, Stepper):
        return len(node.settings.rule.slots())
    config = optimizer.get_config()
    if type(optimizer).__name__ == "RMSprop":
        return 1 + bool(config["momentum"]) + bool(config["centered"])
    return 1 if type(optimizer).__name__ == "Adagrad" else 2


def _converted(root: Stepper, values: list[np.ndarray]) -> list[np.ndarray]:
    """Addons' list of weights in the order of format 1."""
    core: Node = root
    wrappers, optimizer = 0, None
    while len(core.inners) == 1:
        wrappers, (optimizer, core, _) = wrappers + 1, core.inners[0]
    heads = [entry for _, entry in root.all_entries() if entry.role in (Role.COUNT, Role.RATE)]
    head, slots = (
        [values[0], *(root.runtime.numpy(entry.variable) for entry in heads[1:])],
        values[1:],
    )
    if not slots or not (root.platform.lists_rate() or isinstance(core, Stepper)):
        return head + slots
    if isinstance(core, Stepper) and core.kind == "NovoGrad":
        _restore_amsgrad(core, slots, wrappers)
    count = len(slots) // (wrappers + _slot_count(core, optimizer))
    outer, inner = slots[: count * wrappers], slots[count * wrappers :]
    if isinstance(core, Stepper):
        if core.kind in _BY_VARIABLE:
            inner = _transposed(inner, _slot_count(core, optimizer))
        # Addons stores some scalars as a whole variable filled with that number.
        is_scalar = [slot.shape == () for slot in core.settings.rule.slots() for _ in range(count)]
        inner = [
            np.max(value) if scalar else value
            for value, scalar in zip(inner, is_scalar, strict=False)
        ]
    elif type(optimizer).__name__ in _KERAS3_BY_VARIABLE:
        inner = _transposed(inner, count)
    return head + outer + inner


def _transposed(values: list[np.ndarray], width: int) -> list[np.ndarray]:
    return [value for column in range(width) for value in values[column::width]]


def _restore_amsgrad(novograd: Stepper, slots: list[np.ndarray], wrappers: int) -> None:
    """Addons leaves `amsgrad` out of the config. Without it, the list ends with v, which is all scalars."""
    if not any(np.ndim(value) for value in slots[-(len(slots) // (wrappers + 3)) :]):
        return
    variables = [item.variable for item in novograd.state.items.values()]
    novograd.state.items.clear()
    novograd.set("amsgrad", True)
    novograd.build(variables)
