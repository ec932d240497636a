"""Tells which of a model's layers are trained, from the signs in their weights.

A layer that shows nothing follows the others, since new layers are put on top of trained ones:
what comes before a trained layer is trained, and what comes after a fresh one is fresh.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

from tfa_optreg import hosts, ops
from tfa_optreg.hosts.keras_host import KerasHost
from tfa_optreg.hosts.reading.tree import Branch, tree_of
from tfa_optreg.paths import path_of, split_number
from tfa_optreg.protocols import Model
from tfa_optreg.training.recipes import evidence
from tfa_optreg.training.recipes.choices import Part
from tfa_optreg.training.recipes.evidence import Sign, Start

WHAT_TO_PASS = (
    "Give the recipe pretrained=False for a new model, pretrained=model for a trained one, or the "
    "trained layers, as in pretrained=backbone."
)


class _Verdict(enum.Enum):
    FRESH = enum.auto()
    LIKELY_FRESH = enum.auto()  # Unless a later layer is trained.
    UNKNOWN = enum.auto()
    LIKELY_TRAINED = enum.auto()  # Unless an earlier layer is fresh.
    TRAINED = enum.auto()


@dataclasses.dataclass(eq=False)
class _Layer:
    """A layer's own weights, which are trained together.

    Attributes:
        matrix_signs: Those of its matrices and tables.
        vector_signs: Those of its biases and norms or, if it has no matrix, of all that it learns.
    """

    name: str
    cls: type
    parts: list[Part]
    matrix_signs: set[Sign]
    vector_signs: set[Sign]
    verdict: _Verdict = _Verdict.UNKNOWN

    @property
    def depth(self) -> int:
        """-1 if no output needs it."""
        return max(-1 if part.depth is None else part.depth for part in self.parts)

    @property
    def is_trainable(self) -> bool:
        return any(part.is_trainable and part.role != "adapter" for part in self.parts)

    @property
    def matrix_size(self) -> int:
        return sum(part.size for part in self.parts if part.role == "matrix")

    @property
    def is_assigned(self) -> bool:
        """Whether someone has put other values in place of its initializer's."""
        return bool(self.matrix_signs & {Sign.OTHER_DRAW, Sign.OTHER_NOISE, Sign.STRAYED})


def trained_parts(model: Model, parts: Sequence[Part]) -> set[Part]:
    """Raises if the values cannot tell. It changes no weight and no random stream."""
    host = hosts.of_model(model)
    if host.runtime.in_v1_graph():
        raise ValueError(f"In a v1 graph, a session may load the weights later. {WHAT_TO_PASS}")
    by_key = {host.runtime.key(part.variable): part for part in parts}
    held: dict[Branch, list[Part]] = {}
    for key, branch in tree_of(host, model).holders().items():
        if key in by_key and by_key[key].size:
            held.setdefault(branch, []).append(by_key[key])
    layers = [_read_layer(host, branch.layer, own) for branch, own in held.items()]
    # One without signs has only statistics, as Normalization does. Those come from no optimizer.
    layers = [layer for layer in layers if layer.matrix_signs or layer.vector_signs]
    signs = {sign for layer in layers for sign in layer.matrix_signs}
    if Sign.NUDGED in signs and signs <= {Sign.NUDGED, Sign.DRAWN, Sign.PLAIN}:
        return set()  # It has learned next to nothing, and fine-tuning's rates would keep it so.
    _judge(layers)
    return {part for layer in layers if layer.verdict is _Verdict.TRAINED for part in layer.parts}


# One layer


def _read_layer(host: KerasHost, layer: Any, parts: list[Part]) -> _Layer:
    matrices = [part for part in parts if part.role in ("matrix", "embedding")]
    vectors = [part for part in parts if part.role in ("bias", "norm")]
    if not matrices:
        vectors += [part for part in parts if part.role == "other" and part.is_trainable]
    matrix_signs, vector_signs = set(), set()
    for part in matrices:
        values = evidence.values_of(host, part.variable)
        if _is_quantized(part):
            matrix_signs.add(evidence.sign_of_integers(values))
        else:
            matrix_signs.add(evidence.sign_of_matrix(values, _start_of(host, layer, part)))
    for part in vectors:
        values = evidence.values_of(host, part.variable)
        vector_signs.add(evidence.sign_of_vector(values, _start_of(host, layer, part)))
    return _Layer(layer.name, type(layer), parts, matrix_signs, vector_signs)


def _is_quantized(part: Part) -> bool:
    return "float" not in ops.dtype(part.variable)


def _start_of(host: KerasHost, layer: Any, part: Part) -> Start | None:
    """A variable does not keep its initializer, but a layer does, under a name like its own."""
    name, _ = split_number(path_of(part.variable).rpartition("/")[2])
    if name == "scale" and host.is_stock(type(layer)) and part.role == "norm":  # RMSNormalization.
        return evidence.start_of(host, host.library.initializers.Ones(), part.variable, (1, 1))
    words = name.split("_")
    attributes = [f"{word}_initializer" for word in (name, words[0], words[-1])]
    if part.role in ("matrix", "embedding"):
        attributes += ["depthwise_initializer", "initializer"]
    for attribute in attributes:
        initializer = getattr(layer, attribute, None)
        if initializer is not None:
            return evidence.start_of(host, initializer, part.variable, (part.fan_in, part.fan_out))
    return None


def _own_verdict(layer: _Layer, has_other_noise: bool) -> _Verdict:
    """`has_other_noise` suggests that the model was initialized by hand, and not by its layers."""
    matrices, vectors = layer.matrix_signs, layer.vector_signs
    has_still_vectors = vectors == {Sign.PLAIN}
    if matrices & {Sign.TRAINED, Sign.NUDGED}:
        return _Verdict.TRAINED
    if matrices and matrices <= {Sign.DRAWN, Sign.PLAIN}:  # Any bias was then set by hand.
        return _Verdict.FRESH
    if Sign.TRAINED in vectors:
        may_be_priors = (
            any(part.is_in_head for part in layer.parts) and Sign.STRAYED not in matrices
        )
        if not may_be_priors:
            return _Verdict.TRAINED
        return _Verdict.LIKELY_FRESH if Sign.UNWORN in matrices else _Verdict.LIKELY_TRAINED
    if has_still_vectors:  # Yet the bias of attention's keys has no gradient.
        return _Verdict.LIKELY_FRESH if matrices & {Sign.STRAYED, Sign.SHAPED} else _Verdict.FRESH
    if Sign.STRAYED in matrices and not has_other_noise:
        return _Verdict.TRAINED
    if Sign.SHAPED in matrices:
        return _Verdict.LIKELY_TRAINED
    return _Verdict.LIKELY_FRESH if matrices & {Sign.UNWORN, Sign.DRAWN} else _Verdict.UNKNOWN


# The layers together


def _judge(layers: Sequence[_Layer]) -> None:
    """Leaves the verdict TRAINED on just those that are."""
    other_noise = [layer for layer in layers if Sign.OTHER_NOISE in layer.matrix_signs]
    has_other_noise = _are_most(other_noise, layers)
    is_partly_drawn = any(Sign.DRAWN in layer.matrix_signs for layer in layers)
    for layer in layers:
        layer.verdict = _own_verdict(layer, has_other_noise)
        is_given_table = layer.is_assigned and is_partly_drawn and not layer.matrix_size
        if is_given_table and layer.verdict is _Verdict.UNKNOWN:
            layer.verdict = _Verdict.TRAINED

    first_fresh = _first_fresh_depth(layers)
    for layer in _having(layers, _Verdict.LIKELY_TRAINED):
        if layer.depth < first_fresh:
            layer.verdict = _Verdict.TRAINED

    last_trained = max((layer.depth for layer in _having(layers, _Verdict.TRAINED)), default=-2)
    for layer in layers:
        if layer.verdict is not _Verdict.FRESH and layer.depth <= last_trained:
            layer.verdict = _Verdict.TRAINED

    first_fresh = _first_fresh_depth(layers)
    unknown = _having(layers, _Verdict.UNKNOWN)
    left_open = [each for each in unknown if each.is_trainable and 0 <= each.depth < first_fresh]
    _settle(left_open, layers, is_partly_drawn)


def _first_fresh_depth(layers: Sequence[_Layer]) -> float:
    """A frozen layer stays fresh however long the rest is trained, so it says nothing of them."""
    fresh = _having(layers, _Verdict.FRESH, _Verdict.LIKELY_FRESH)
    depths = [layer.depth for layer in fresh if layer.is_trainable and layer.depth >= 0]
    return min(depths, default=math.inf)


def _settle(left_open: Sequence[_Layer], layers: Sequence[_Layer], is_partly_drawn: bool) -> None:
    """For the layers after all trained ones and before all fresh ones. Raises if it matters."""
    with_matrices = [layer for layer in left_open if layer.matrix_size]
    trained = [layer for layer in _having(layers, _Verdict.TRAINED) if layer.matrix_size]
    if trained:
        trained_classes = {layer.cls for layer in trained}
        for layer in left_open:
            has_moved_alike = layer.cls in trained_classes and Sign.NOISE in layer.vector_signs
            if layer.is_assigned or has_moved_alike:
                layer.verdict = _Verdict.TRAINED
        doubtful = _having(with_matrices, _Verdict.UNKNOWN)
    elif len(left_open) == len(layers):
        doubtful = list(left_open)
    else:
        is_most = _are_most(with_matrices, layers)
        is_partly_loaded = is_partly_drawn and any(layer.is_assigned for layer in with_matrices)
        doubtful = with_matrices if is_most or is_partly_loaded else []
    if doubtful:
        names = [layer.name for layer in doubtful[:5]]
        raise ValueError(
            f"The weights of {names} do not show whether they are trained, and the rates for new "
            f"weights would destroy trained ones. {WHAT_TO_PASS}"
        )


def _are_most(some: Sequence[_Layer], layers: Sequence[_Layer]) -> bool:
    return 2 * sum(each.matrix_size for each in some) > sum(each.matrix_size for each in layers)


def _having(layers: Sequence[_Layer], *verdicts: _Verdict) -> list[_Layer]:
    return [layer for layer in layers if layer.verdict in verdicts]
