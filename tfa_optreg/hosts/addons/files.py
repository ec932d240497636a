"""Opens the models that TensorFlow Addons saved. Its names are for loading only."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfa_optreg import hosts, rules
from tfa_optreg.hosts.addons.api import keywords_without_effect
from tfa_optreg.hosts.facade import Ours, blueprint_of, host_of, loader_of
from tfa_optreg.hosts.serialization import CustomObjects, StandIn
from tfa_optreg.protocols import Config, Optimizer
from tfa_optreg.rules import fields
from tfa_optreg.saving.manifest import SavedArray
from tfa_optreg.step.node import Inner
from tfa_optreg.step.state import Purpose
from tfa_optreg.step.stepper import Stepper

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


# Configs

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
        for name in keywords_without_effect(blueprint_of(cls).rule, config):
            del config[name]
        if is_keras3:
            for holder in [config, *(config.get("optimizer_specs") or ())]:
                if "optimizer" in holder:
                    holder["optimizer"] = _inner_for_keras3(holder["optimizer"])
        optimizer = cls.from_config(config, custom_objects)
        loader_of(optimizer).expect_order(_AddonsOrder())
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


# The list of state in an `.h5` file


Arrays = list[np.ndarray]

# These listed their slots variable by variable in Addons. Ours list them slot by slot.
_BY_VARIABLE_IN_ADDONS = ("Yogi", "COCOB")

# These list them variable by variable in Keras 3. Their legacy classes did so slot by slot.
_BY_VARIABLE_IN_KERAS3 = ("Adadelta", "Adagrad", "Adamax", "Ftrl")


class _AddonsOrder:
    """An `OtherOrder`, which rearranges Addons' list into the order that we read.

    That list has the count, then each wrapper's slots, and then those of the innermost optimizer.
    """

    def rearranged(self, root: Stepper, arrays: Sequence[SavedArray]) -> list[SavedArray]:
        count, *slots = (array.read() for array in arrays)
        leading = [listed for _, listed in root.tree_state() if _is_count_or_rate(listed.purpose)]
        rates = [root.backend.numpy(listed.variable) for listed in leading[1:]]  # Addons had none.
        rearranged = [count, *rates, *(_rearranged_slots(root, slots) if slots else [])]
        return [SavedArray.of(array) for array in rearranged]


def _is_count_or_rate(purpose: Purpose) -> bool:
    return purpose in (Purpose.COUNT, Purpose.RATE)


def _rearranged_slots(root: Stepper, slots: Arrays) -> Arrays:
    chain = _wrapped_chain(root)
    wrappers = len(chain)  # Each has one slot for each variable.
    innermost = chain[-1].node if chain else root
    if isinstance(innermost, Stepper):
        return _for_our_rule(innermost, slots, wrappers)
    if not root.host.is_new_style:
        return slots  # The same legacy class has saved them.
    return _for_keras3_stock(chain[-1].optimizer, slots, wrappers)


def _wrapped_chain(root: Stepper) -> list[Inner]:
    """The optimizer inside the root, the one inside that, and so on."""
    chain: list[Inner] = []
    inners = root.inners
    while len(inners) == 1:
        chain.append(inners[0])
        inners = inners[0].node.inners
    return chain


def _for_our_rule(stepper: Stepper, slots: Arrays, wrappers: int) -> Arrays:
    if stepper.kind == "NovoGrad" and _has_amsgrad_slots(slots, wrappers):
        _rebuild_with_amsgrad(stepper)
    declared = stepper.settings.rule.slots()
    variables = len(slots) // (wrappers + len(declared))
    outer, inner = slots[: variables * wrappers], slots[variables * wrappers :]
    if stepper.kind in _BY_VARIABLE_IN_ADDONS:
        inner = _transposed(inner, row_length=len(declared))
    slot_of_each = [slot for slot in declared for _ in range(variables)]
    # Addons stores some scalars as a whole variable that is filled with the number.
    pairs = zip(inner, slot_of_each, strict=False)
    return outer + [np.max(array) if slot.shape == () else array for array, slot in pairs]


def _for_keras3_stock(optimizer: Optimizer, slots: Arrays, wrappers: int) -> Arrays:
    class_name = type(optimizer).__name__
    if class_name not in _BY_VARIABLE_IN_KERAS3:
        return slots
    slots_of_each = 1 if class_name == "Adagrad" else 2
    variables = len(slots) // (wrappers + slots_of_each)
    outer, inner = slots[: variables * wrappers], slots[variables * wrappers :]
    return outer + _transposed(inner, row_length=variables)


def _transposed(arrays: Arrays, row_length: int) -> Arrays:
    """A table that is listed row by row, column by column."""
    return [array for column in range(row_length) for array in arrays[column::row_length]]


def _has_amsgrad_slots(slots: Arrays, wrappers: int) -> bool:
    """Addons leaves NovoGrad's `amsgrad` out of the config.

    Without it, the list ends with v, which is all scalars. With it, whole arrays follow.
    """
    variables_if_so = len(slots) // (wrappers + 3)
    return any(np.ndim(array) for array in slots[-variables_if_so:])


def _rebuild_with_amsgrad(novograd: Stepper) -> None:
    variables = novograd.state.variables()
    novograd.state.forget_variables()
    novograd.set("amsgrad", True)
    novograd.build(variables)
