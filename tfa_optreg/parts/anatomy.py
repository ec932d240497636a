"""`Anatomy`: what a variable is. `reading.py` reads it from a model."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

Role: TypeAlias = Literal["matrix", "embedding", "norm", "bias", "adapter", "other"]


class Axes(NamedTuple):
    """How a variable is a matrix of inputs by outputs, or several.

    Args:
        inputs: The axes that the layer sums over, or that an embedding looks up.
        outputs: The axes of its result.
        batch: The axes along which separate matrices are stacked, as experts are.
        groups: Into how many separate matrices of equal size the outputs divide.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    batch: tuple[int, ...] = ()
    groups: int = 1


def with_inputs(inputs: tuple[int, ...], rank: int, batch: tuple[int, ...] = ()) -> Axes:
    """The axes of a variable, of which all others are outputs."""
    outputs = tuple(axis for axis in range(rank) if axis not in inputs + batch)
    return Axes(inputs, outputs, batch)


# A stack of kernels, one for each expert.
OF_EXPERTS = Axes(inputs=(1,), outputs=(2,), batch=(0,))


def of_kernel(rank: int) -> Axes:
    """That of a dense layer or a convolution."""
    return with_inputs(tuple(range(rank - 1)), rank)


def of_depthwise_kernel(rank: int) -> Axes:
    """Each channel's filter is one column."""
    return with_inputs(tuple(range(rank - 2)), rank)


def of_transposed_kernel(rank: int) -> Axes:
    """Its last two axes are the output channels and then the input channels."""
    return with_inputs((*range(rank - 2), rank - 1), rank)


class Position(NamedTuple):
    """Where in its model a variable is used."""

    is_in_head: bool
    depth: int | None


def _refuse_without_model() -> Position:
    """Raises, for a variable that is in no known model."""
    raise ValueError(
        "Only a model can tell its head and its blocks, and this optimizer knows none. Compile "
        'the model with it before it is built, or give the layer itself in place of "@head".'
    )


@dataclasses.dataclass(frozen=True)
class Anatomy:
    """What a variable is. `tfa.anatomy_of(model)` gives these, and a rule has `path.anatomy`.

    Args:
        role: "matrix", "embedding", "norm", "bias", "adapter" (a LoRA factor) or "other".
        axes: Its `inputs`, `outputs`, `batch` and `groups`. None if it counts as a vector, as a
            bias does however many axes it has.
        layers: The classes of the layers that hold it, from the model to its own. It is empty if
            the variable is in no known model.
        locate: Gives `is_in_head` and `depth`. That may trace the model, so it waits for a caller.
        is_learned_input: Whether it is an "embedding" only by its use, its shape or a word such as
            "tokens". State that was saved under the former defaults took it for a matrix.
    """

    role: Role
    axes: Axes | None = None
    layers: tuple[type, ...] = dataclasses.field(default=(), repr=False)
    locate: Callable[[], Position] = dataclasses.field(default=_refuse_without_model, repr=False)
    is_learned_input: bool = dataclasses.field(default=False, repr=False)

    @property
    def is_in_head(self) -> bool:
        """Whether its layer is the last with a matrix before an output. Raises without a model."""
        return self.locate().is_in_head

    @property
    def depth(self) -> int | None:
        """Its level, from 0 for the stem. None if no output needs it. Raises without a model."""
        return self.locate().depth


def as_learned_input(record: Anatomy) -> Anatomy:
    """For what looks like a matrix, but holds vectors that the model takes in as it does data."""
    return dataclasses.replace(record, role="embedding", is_learned_input=True)


def as_formerly_taken(record: Anatomy) -> Anatomy:
    """Undoes `as_learned_input`."""
    return dataclasses.replace(record, role="matrix") if record.is_learned_input else record


def role_in_words(record: Anatomy, knows_model: bool = True) -> str:
    is_in_head = knows_model and record.is_in_head
    return f"{record.role}, head" if is_in_head else record.role


def _nowhere() -> Position:
    return Position(is_in_head=False, depth=None)


def outside_model(guess: Anatomy) -> Anatomy:
    """For a variable that is trained beside a known model, and so is not in its head."""
    return dataclasses.replace(guess, locate=_nowhere)


# Guessing from a name, a shape and the layer's name, where no layer tells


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
        return as_learned_input(record)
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
        return OF_EXPERTS
    if rank > 2:
        if "depthwise" in name or (name == "kernel" and re.search("depthwise|dwconv", layer)):
            return of_depthwise_kernel(rank)
        if name == "kernel" and re.search(r"conv\dd_?transpose", layer):
            return of_transposed_kernel(rank)
        # Keras's attention layers give these names to their projections.
        if layer in ("query", "key", "value"):
            return with_inputs((0,), rank)
        if layer == "attention_output":
            return with_inputs((0, 1), rank)
    return of_kernel(rank)
