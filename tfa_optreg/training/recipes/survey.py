"""What a recipe may know of a model: no names, and of its values only what is trained."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tfa_optreg import hosts, ops
from tfa_optreg.backends.base import Backend
from tfa_optreg.checks import clean
from tfa_optreg.parts.layers import Branch, tree_of
from tfa_optreg.parts.selectors import Selector, Selectors, VariablePath, matches
from tfa_optreg.protocols import Model, Value
from tfa_optreg.step import doubts
from tfa_optreg.step.surroundings import Surroundings
from tfa_optreg.training.parts import anatomy_of
from tfa_optreg.training.recipes.choices import Part
from tfa_optreg.training.recipes.trained import trained_parts

# A head with this many outputs predicts words, and was most likely trained with its model.
_OUTPUTS_OF_A_VOCABULARY = 10_000

# Frozen trained matrices with less than this share of all matrices' weights are no backbone.
_SHARE_OF_A_BACKBONE = 0.1

_ASSUMED_LENGTH = 32  # Of an axis that the model leaves open.


def survey(model: Model, pretrained: Value, excluded_by: Sequence[Selector]) -> list[Part]:
    """Frozen variables are among the parts, because they may be thawed later.

    Args:
        model: A built model.
        pretrained: As `tfa.recipe` was given it.
        excluded_by: The user's `exclude_layers`.
    """
    paths = _paths(model, excluded_by)  # First, because it says what to do with an unbuilt model.
    host = hosts.of_model(model)
    key = host.backend.key
    trainable = set(map(key, model.trainable_variables))
    batch_norm = host.library.layers.BatchNormalization
    lines = {key: line for line in tree_of(host, model).descent() for key in line[-1].own}
    parts = []
    for path in paths:
        variable, record = path.variable, path.anatomy
        shape = ops.shape(variable)
        inputs, outputs = record.axes[:2] if record.axes else ((), range(len(shape)))
        fan_in = math.prod(shape[axis] for axis in inputs)
        part = Part(
            variable,
            record.role,
            size=math.prod(shape),
            fan_in=fan_in,
            fan_out=math.prod(shape[axis] for axis in outputs),
            depth=record.depth,
            is_in_head=record.is_in_head,
            is_in_batch_norm=any(issubclass(cls, batch_norm) for cls in record.layers),
            is_trainable=key(variable) in trainable,
            is_excluded=matches(excluded_by, path),
            positions=_positions(lines.get(key(variable), ()), fan_in),
        )
        parts.append(part)
    if not trainable:
        raise ValueError("All of the model's weights are frozen. Thaw some before the recipe.")
    flags = _pretrained_flags(model, parts, pretrained)
    pairs = zip(parts, flags, strict=True)
    return [_as_pretrained(host.backend, part) if flag else part for part, flag in pairs]


def _as_pretrained(backend: Backend, part: Part) -> Part:
    has_spread = part.role == "matrix" and part.size and "float" in ops.dtype(part.variable)
    values = backend.numpy(backend.readable(part.variable)) if has_spread else 0.0
    spread = float(np.std(np.asarray(values, "float32")))
    return dataclasses.replace(part, is_pretrained=True, spread=spread)


def _paths(model: Model, chosen_by: Sequence[Selector]) -> list[VariablePath]:
    surroundings = Surroundings(hosts.of_model(model))
    surroundings.attach(model)
    return surroundings.paths(list(anatomy_of(model)), chosen_by, reads_model=True)


def _positions(line: Sequence[Branch], fan_in: int) -> int:
    """From the shape that a layer was built for. `line` leads from the model down to the layer."""
    layers = [branch.layer for branch in line]
    recurrent = [layer for layer in layers if hasattr(layer, "cell")]
    if not layers or not fan_in:
        return 1
    layer = (recurrent or layers)[-1]
    shape = (layer.get_build_config() or {}).get("input_shape") or ()
    if not all(isinstance(size, int | None) for size in shape):
        return 1
    sizes = [size or _ASSUMED_LENGTH for size in shape[1:]]
    if recurrent:
        return math.prod(sizes[:1])
    # A convolution reads each input once for every tap of its kernel.
    taps = np.prod(getattr(layer, "kernel_size", 1)) / np.prod(getattr(layer, "strides", 1))
    return max(int(math.prod(sizes) * taps / fan_in), 1)


# Which parts are pretrained


def _pretrained_flags(model: Model, parts: Sequence[Part], given: Value) -> list[bool]:
    if given is None:
        return _told_by_values(model, parts)
    is_flag = isinstance(given, int | np.bool_)
    if not is_flag:
        return _chosen_as_pretrained(model, clean("pretrained", given, Selectors))
    is_pretrained = clean("pretrained", given, bool)
    has_new_head = _has_new_head(parts)
    return [is_pretrained and not (part.is_in_head and has_new_head) for part in parts]


def _chosen_as_pretrained(model: Model, selectors: Sequence[Selector]) -> list[bool]:
    """A useless selector raises, or pretrained weights would get rates that destroy them."""
    paths = _paths(model, selectors)
    problems = list(doubts.unmatched("pretrained", selectors, paths))
    if not selectors:
        problems.append("pretrained is empty.")
    if problems:
        raise ValueError(f"{problems[0]} Give True, False, or this model's pretrained layers.")
    return [matches(selectors, path) for path in paths]


def _told_by_values(model: Model, parts: Sequence[Part]) -> list[bool]:
    trained = trained_parts(model, parts)
    if _is_fine_tuning(parts, trained):
        return [part in trained for part in parts]
    # LoRA on fresh weights is of use only if trained ones are still to be loaded.
    has_lora = any(part.role == "adapter" for part in parts)
    return _pretrained_flags(model, parts, has_lora)


def _is_fine_tuning(parts: Sequence[Part], trained: set[Part]) -> bool:
    """A frozen table or filter, or a norm that was set from data, leaves a new model new."""
    learners = [part for part in parts if part.role in ("matrix", "embedding")] or parts
    if any(part in trained and part.is_trainable for part in learners):
        return True
    matrices = [part for part in parts if part.role == "matrix"]
    trained_size = sum(part.size for part in matrices if part in trained)
    return trained_size > _SHARE_OF_A_BACKBONE * sum(part.size for part in matrices)


def _has_new_head(parts: Sequence[Part]) -> bool:
    """A backbone without a head ends inside its last block, and a language model keeps its own."""
    head = [part for part in parts if part.is_in_head and part.role == "matrix"]
    hidden_depths = {part.depth for part in parts if part.is_hidden_matrix}
    is_inside_a_block = any(part.depth in hidden_depths for part in head)
    predicts_words = any(part.fan_out >= _OUTPUTS_OF_A_VOCABULARY for part in head)
    return not is_inside_a_block and not predicts_words
