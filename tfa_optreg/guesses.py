"""A variable's `Anatomy` from its name, its shape, and the name of its layer or that layer's class.

Keras's own classes name their weights in known ways. For any other, this is a guess.
"""

import math
import re

from tfa_optreg import anatomy
from tfa_optreg.anatomy import Anatomy, Axes, Role

_BIAS = re.compile(r"(^|_)(bias(es)?|b)(_\d+)?$")
_GAIN_OR_OFFSET = re.compile(r"(gamma|beta|scale)(_\d+)?$")
_STATISTIC = re.compile(r"^(moving_\w+|mean|variance|count|vector_u)$")
_TABLE = re.compile(r"embed|(^|_)pos(ition(s|al)?)?(_|$)|^w[tp]e$")  # GPT-2 has wte and wpe.
_NORM_LAYER = re.compile(r"(norm(alization)?(layer|\dd)?|(^|_)(bn|ln))(_?\d+)?$")
_TOKENS = re.compile(r"(token|register|latent|prompt|probe|table|codebook)s?|queries|prefix|cls|pe")
_PRODUCT = re.compile(r"w|weights?|matrix|filters?|conv\w*|proj\w*|linear|dense|fc|to|router|gate")


def from_names(name: str, layer: str, shape: tuple[int, ...]) -> Anatomy:
    """A guess. `name` is the variable's own, and `layer` its layer's or that layer's class's."""
    name, layer = name.lower(), layer.lower()
    role = _role(name, layer, shape)
    is_vector = role in ("norm", "bias", "other") or len(shape) < 2
    record = Anatomy(role, None if is_vector else _axes(name, layer, len(shape)))
    if is_in_doubt(name, record) and _looks_like_tokens(name, shape):
        return anatomy.as_learned_input(record)
    return record


def is_in_doubt(name: str, record: Anatomy) -> bool:
    """Whether it counts as a matrix only because nothing in its names says what it is."""
    is_single_matrix = record.role == "matrix" and record.axes is not None and not record.axes.batch
    return is_single_matrix and "kernel" not in name and name != "reverse_embeddings"


def _looks_like_tokens(name: str, shape: tuple[int, ...]) -> bool:
    words = re.findall(r"[a-z]+", name)
    if any(map(_PRODUCT.fullmatch, words)):
        return False
    is_named_so = bool(words and _TOKENS.fullmatch(words[-1]))
    is_spread_over_batch = len(shape) > 2 and shape[0] == 1 and shape[1] > 1
    return is_named_so or is_spread_over_batch


def from_path(path: str, shape: tuple[int, ...]) -> Anatomy:
    """Only the variable's and its layer's names count, not the model's."""
    *folders, name = path.split("/")
    return from_names(name, folders[-1] if folders else "", shape)


def _role(name: str, layer: str, shape: tuple[int, ...]) -> Role:
    is_kernel = "kernel" in name
    has_one_long_axis = math.prod(shape) == max(shape, default=1)
    if name.startswith("lora_"):
        return "adapter"
    if _STATISTIC.search(name):
        return "other"
    if _GAIN_OR_OFFSET.match(name):
        return "norm"
    if _GAIN_OR_OFFSET.match(_last_word(name)) and has_one_long_axis:
        return "norm"
    if _NORM_LAYER.search(layer) and has_one_long_axis and not is_kernel:
        return "norm"
    if _BIAS.search(name) and ("bias" in name or has_one_long_axis):
        return "bias"
    if len(shape) < 2:
        return "other"
    if is_kernel or name == "reverse_embeddings":  # The second is an untied model's last matrix.
        return "matrix"
    if _TABLE.search(name) or "embedding" in layer:
        return "embedding"
    is_broadcast_vector = len(shape) > 2 and has_one_long_axis  # A class token, for one.
    return "other" if is_broadcast_vector else "matrix"


def _last_word(name: str) -> str:
    """That of "layer_gamma_1" is "gamma"."""
    return re.sub(r"_\d+$", "", name).rpartition("_")[2]


def _axes(name: str, layer: str, rank: int) -> Axes:
    if rank == 3 and ("expert" in name or "expert" in layer):
        return anatomy.OF_EXPERTS
    if rank > 2:
        if "depthwise" in name or (name == "kernel" and re.search("depthwise|dwconv", layer)):
            return anatomy.of_depthwise_kernel(rank)
        if name == "kernel" and re.search(r"conv\dd_?transpose", layer):
            return anatomy.of_transposed_kernel(rank)
        # Keras's attention layers give these names to their projections.
        if layer in ("query", "key", "value"):
            return anatomy.with_inputs((0,), rank)
        if layer == "attention_output":
            return anatomy.with_inputs((0, 1), rank)
    return anatomy.of_kernel(rank)
