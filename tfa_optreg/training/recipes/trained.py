"""Tells which of a model's layers are trained, from the signs in their weights.

Each weight is compared with what its initializer gives. A test that speaks for training is set so
that a fresh weight passes it less than once in a million, so many a weight shows nothing.

A layer that shows nothing follows the others, since new layers are put on top of trained ones:
what comes before a trained layer is trained, and what comes after a fresh one is fresh.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfa_optreg import hosts, ops
from tfa_optreg.hosts.base import KerasHost
from tfa_optreg.parts.layers import Branch, tree_of
from tfa_optreg.parts.paths import path_of, split_number
from tfa_optreg.protocols import Config, Model, Variable
from tfa_optreg.training.recipes.choices import Part

WHAT_TO_PASS = (
    "Give the recipe pretrained=False for a new model, pretrained=model for a trained one, or the "
    "trained layers, as in pretrained=backbone."
)


class InDoubt(ValueError):
    """The weights do not show whether they are trained."""

    def __init__(self, finding: str) -> None:
        danger = "the rates for new weights would destroy trained ones"
        super().__init__(f"{finding}, and {danger}. {WHAT_TO_PASS}")
        self.finding = finding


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
    if host.backend.in_v1_graph():
        raise ValueError(f"In a v1 graph, a session may load the weights later. {WHAT_TO_PASS}")
    # A weight that is made inside a traced step has no value yet, and so is new.
    by_key = {host.backend.key(p.variable): p for p in parts if host.backend.has_value(p.variable)}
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
        values = _values_of(host, part.variable)
        if _is_quantized(part):
            matrix_signs.add(_sign_of_integers(values))
        else:
            matrix_signs.add(sign_of_matrix(values, _start_of(host, layer, part)))
    for part in vectors:
        values = _values_of(host, part.variable)
        vector_signs.add(_sign_of_vector(values, _start_of(host, layer, part)))
    return _Layer(layer.name, type(layer), parts, matrix_signs, vector_signs)


def _is_quantized(part: Part) -> bool:
    return "float" not in ops.dtype(part.variable)


def _start_of(host: KerasHost, layer: Any, part: Part) -> Start | None:
    """A variable does not keep its initializer, but a layer does, under a name like its own."""
    name, _ = split_number(path_of(part.variable).rpartition("/")[2])
    if name == "scale" and host.is_stock(type(layer)) and part.role == "norm":  # RMSNormalization.
        return _start_from(host, host.library.initializers.Ones(), part.variable, (1, 1))
    words = name.split("_")
    attributes = [f"{word}_initializer" for word in (name, words[0], words[-1])]
    if part.role in ("matrix", "embedding"):
        attributes += ["depthwise_initializer", "initializer"]
    for attribute in attributes:
        initializer = getattr(layer, attribute, None)
        if initializer is not None:
            return _start_from(host, initializer, part.variable, (part.fan_in, part.fan_out))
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
        raise InDoubt(f"The weights of {names} do not show whether they are trained")


def _are_most(some: Sequence[_Layer], layers: Sequence[_Layer]) -> bool:
    return 2 * sum(each.matrix_size for each in some) > sum(each.matrix_size for each in layers)


def _having(layers: Sequence[_Layer], *verdicts: _Verdict) -> list[_Layer]:
    return [layer for layer in layers if layer.verdict in verdicts]


# What one weight's values show of its past


class Sign(enum.Enum):
    DRAWN = "It is its initializer's own draw, perhaps rescaled."
    PLAIN = "It has a form that no step would leave: constant, set by hand, or orthogonal."
    UNWORN = "It fills a bounded distribution right up to the edge, which steps soon blur."
    NUDGED = "It has barely left its initializer's own draw, as after a trial step."
    TRAINED = "It has moved from its start, or has a structure that its initializer cannot give."
    STRAYED = "Its initializer cannot have drawn it, and it is no other usual noise."
    OTHER_DRAW = "It is not its initializer's own draw, but could be another."
    OTHER_NOISE = "It looks like the draw of another initializer than its own."
    SHAPED = "Its initializer is unknown, and it does not look like noise."
    NOISE = "Its initializer is unknown, and it shows nothing."


# In deviations. The tails of the statistic are heavier than normal ones.
_SURELY = 8
_LIKELY = 4

# A matrix that has moved by less than this share of its draw has only been nudged.
_NUDGE = 0.02

# The distributions of Keras's initializers

_TRUNCATED_DEVIATION = 0.87962566103423978  # That of a standard normal which is cut off at 2.


class _Family(NamedTuple):
    """A distribution with a mean of 0 and a deviation of 1.

    Attributes:
        reach: The largest size of a value.
        edge_density: The density of the values' sizes there, where they are shares of the reach.
    """

    reach: float
    edge_density: float

    def share_below(self, points: np.ndarray) -> np.ndarray:
        if self is _UNIFORM:
            return np.clip(0.5 + 0.5 * points / self.reach, 0, 1)
        if self is _TRUNCATED:
            lowest = 0.5 * math.erfc(math.sqrt(2))
            uncut = _NORMAL.share_below(_TRUNCATED_DEVIATION * points)
            return np.clip((uncut - lowest) / (1 - 2 * lowest), 0, 1)
        return np.array([0.5 * math.erfc(-point / math.sqrt(2)) for point in points])


_UNIFORM = _Family(reach=math.sqrt(3), edge_density=1.0)
_TRUNCATED = _Family(reach=2 / _TRUNCATED_DEVIATION, edge_density=0.226)
_NORMAL = _Family(reach=math.inf, edge_density=0.0)
_FAMILIES = {"uniform": _UNIFORM, "truncated_normal": _TRUNCATED, "untruncated_normal": _NORMAL}


class _Law(NamedTuple):
    family: _Family
    mean: float
    deviation: float


class Start(NamedTuple):
    """What is known of a weight's first value.

    Attributes:
        draw: What its initializer gives. After a load, the weight may have begun as another draw.
        laws: A draw follows one of these. There is none for a constant or an orthogonal one.
        is_random: Whether a draw depends on a seed.
    """

    draw: np.ndarray
    laws: Sequence[_Law]
    is_random: bool


def _values_of(host: KerasHost, variable: Variable) -> np.ndarray:
    return np.asarray(host.backend.numpy(variable), "float32")


def _start_from(
    host: KerasHost, initializer: Any, variable: Variable, fans: tuple[int, int]
) -> Start | None:
    """None unless the initializer is Keras's own, since any other might advance a random stream.

    `fans` are the weight's true numbers of inputs and outputs.
    """
    if not host.is_stock(type(initializer)):
        return None
    is_random = hasattr(initializer, "seed")
    # Keras 2 takes a seed from Python's stream at the first call, which it marks in this way.
    has_seed = hosts.is_keras3(host.library) or "_used" in vars(initializer)
    if is_random and not has_seed:
        return None
    twin = copy.copy(initializer)
    if not isinstance(getattr(twin, "seed", None), int | None):
        twin.seed = 0  # It was a generator, which must not advance.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The initializer .* is unseeded")  # Keras 2 says so.
        draw = _values_of(host, twin(ops.shape(variable), dtype=ops.dtype(variable)))
    return Start(draw, _laws_of(host, initializer, ops.shape(variable), fans), is_random)


def _laws_of(
    host: KerasHost, initializer: Any, shape: tuple[int, ...], fans: tuple[int, int]
) -> list[_Law]:
    classes = host.library.initializers
    if isinstance(initializer, classes.RandomUniform):
        half_width = (initializer.maxval - initializer.minval) / 2
        return [_Law(_UNIFORM, initializer.minval + half_width, half_width / _UNIFORM.reach)]
    if isinstance(initializer, classes.RandomNormal):
        return [_Law(_NORMAL, initializer.mean, initializer.stddev)]
    if isinstance(initializer, classes.TruncatedNormal):
        return [_Law(_TRUNCATED, initializer.mean, _TRUNCATED_DEVIATION * initializer.stddev)]
    if not isinstance(initializer, classes.VarianceScaling):
        return []
    laws = []
    # Newer versions of Keras give EinsumDense its true fans, and a file may be from either kind.
    for fan_in, fan_out in {_fans_by_shape(shape), fans}:
        by_mode: Config = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        deviation = math.sqrt(initializer.scale / by_mode[initializer.mode])
        laws.append(_Law(_FAMILIES[initializer.distribution], 0.0, deviation))
    return laws


def _fans_by_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    positions = math.prod(shape[:-2])
    return positions * shape[-2], positions * shape[-1]


# Signs


def _sign_of_vector(values: np.ndarray, start: Start | None) -> Sign:
    """For a bias or a norm's weight. Most begin as constants, which the first step ends."""
    if _has_few_values(values) or _has_round_values(values):
        return Sign.PLAIN
    if start is None:
        return Sign.NOISE
    if np.array_equal(values, start.draw):
        return Sign.PLAIN
    if not start.is_random or _is_related(values, start.draw):
        # An LSTM's bias is made of several draws, so a random one may differ without any step.
        return Sign.TRAINED
    return Sign.NOISE


def sign_of_matrix(values: np.ndarray, start: Start | None) -> Sign:
    """For a matrix or a table."""
    if start is not None and start.is_random and _is_rescaled(values, start.draw):
        return Sign.DRAWN
    if _has_few_values(values):
        return Sign.PLAIN
    if start is None:
        return _sign_without_initializer(values)
    if not start.is_random and np.array_equal(values, start.draw):  # An array in a `Constant`.
        return Sign.TRAINED if _unevenness(values) > _SURELY else Sign.OTHER_NOISE
    if start.is_random and _is_near(values, start.draw):
        return Sign.NUDGED
    if not start.is_random or _is_related(values, start.draw):
        return Sign.TRAINED
    if not start.laws and _is_orthogonal(values):
        return Sign.PLAIN
    unevenness = _unevenness(values)
    if unevenness > _SURELY:
        return Sign.TRAINED
    if not start.laws and unevenness < -_LIKELY:  # It was orthogonal, and nearly is so still.
        return Sign.STRAYED
    return _sign_by_distribution(_nonzero(values), start.laws)


def _sign_of_integers(values: np.ndarray) -> Sign:
    """For a quantized matrix, in which each row or column has lost its scale."""
    matrix = _block_of(values)
    for axis in (0, 1):
        matrix = matrix / (matrix.std(axis, keepdims=True) + 1e-9)
    return Sign.SHAPED if min(matrix.shape) >= 32 and _unevenness(matrix) > _SURELY else Sign.NOISE


def _sign_by_distribution(values: np.ndarray, laws: Sequence[_Law]) -> Sign:
    fitting = [law for law in laws if _fits(values, law)]
    possible = [law for law in fitting if _is_within_reach(values, law)]
    if any(_has_sharp_edge(values, law, fewest=100) for law in possible):
        return Sign.UNWORN
    if possible:
        return Sign.OTHER_DRAW
    mean, deviation = float(values.mean()), float(values.std())
    is_noise = any(_fits(values, _Law(family, mean, deviation)) for family in _FAMILIES.values())
    return Sign.OTHER_NOISE if is_noise and not fitting else Sign.STRAYED


def _sign_without_initializer(values: np.ndarray) -> Sign:
    if _is_orthogonal(values):
        return Sign.PLAIN
    if abs(_unevenness(values)) > _SURELY:
        return Sign.SHAPED
    # What `add_weight` takes by default, and most layers too.
    glorot = _Law(_UNIFORM, 0.0, math.sqrt(2 / sum(_fans_by_shape(values.shape))))
    values = _nonzero(values)
    if _sign_by_distribution(values, [glorot]) is Sign.UNWORN:
        return Sign.UNWORN
    largest = float(np.abs(values).max())
    uniform, truncated = (_Law(each, 0.0, largest / each.reach) for each in (_UNIFORM, _TRUNCATED))
    for law in (uniform, truncated):
        if _fits(values, law) and _has_sharp_edge(values, law, fewest=1000):
            return Sign.UNWORN
    is_blurred = values.size >= 256 and _count_at_edge(values, uniform, expected=30) < 8
    is_near_glorot = _fits(values, glorot) and 1 < uniform.deviation / glorot.deviation < 1.1
    return Sign.SHAPED if is_blurred and (is_near_glorot or _is_flat(values)) else Sign.NOISE


# Tests


def _nonzero(values: np.ndarray) -> np.ndarray:
    """A zero comes from a mask or a padding row, and not from a draw or a step."""
    return values[values != 0]


def _sample_of(values: np.ndarray) -> np.ndarray:
    flat = values.ravel()
    if flat.size > 2**16:
        flat = flat[np.random.default_rng(0).choice(flat.size, 2**16, replace=False)]
    return flat.astype("float64")


def _block_of(values: np.ndarray) -> np.ndarray:
    """A matrix of at most 512 by 512 of the values, without the rows of zeros."""
    matrix = values.reshape(-1, values.shape[-1])
    rows, columns = (math.ceil(size / 512) for size in matrix.shape)
    block = matrix[::rows, ::columns].astype("float64")
    return block[block.any(1)]


def _resolution(values: np.ndarray) -> float:
    """By the values and not their type, because a weight may have had 16 bits earlier."""
    sample = _sample_of(values).astype("float32")
    if not np.any(sample.view("uint32") & 0xFFFF):
        return 2**-7
    return 2**-10 if not np.any(sample.view("uint32") & 0x1FFF) else 2**-22


def _has_few_values(values: np.ndarray) -> bool:
    distinct = np.unique(values.ravel()[:1000])
    if len(distinct) > 2 or values.size < 2 * len(distinct):
        return False
    return len(np.unique(values)) <= 2


def _has_round_values(values: np.ndarray) -> bool:
    return all(np.float32(f"{value:.3g}") == value for value in values.ravel())


def _is_rescaled(values: np.ndarray, draw: np.ndarray) -> bool:
    """Spectral normalization and many a scheme of initialization only rescale a draw."""
    if np.array_equal(values, draw):
        return True
    is_kept = values != 0
    values, draw = values[is_kept], draw[is_kept]
    if values.size < 8 or not draw.any():
        return False
    largest = np.abs(draw).argmax()
    error = np.abs(values - values[largest] / draw[largest] * draw).max()
    return bool(error <= 2 * _resolution(values) * np.abs(values).max())


def _is_near(values: np.ndarray, draw: np.ndarray) -> bool:
    return bool(np.linalg.norm(values - draw) < _NUDGE * np.linalg.norm(draw))


def _is_related(values: np.ndarray, draw: np.ndarray) -> bool:
    """Whether they correlate more than two draws would."""
    ours, theirs = _sample_of(values), _sample_of(draw)
    if ours.size < 3 or not ours.std() or not theirs.std():
        return False
    correlation = np.corrcoef(ours, theirs)[0, 1]
    chance = max(1 - correlation**2, 0) ** ((ours.size - 2) / 2)
    return bool(correlation > 0 and chance < 1e-8)


def _is_orthogonal(values: np.ndarray) -> bool:
    matrix = values.reshape(-1, values.shape[-1])
    tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T
    columns = tall[:, :64].astype("float64")
    products = columns.T @ columns
    error = np.abs(products / products[0, 0] - np.eye(len(products))).max()
    return len(products) > 1 and bool(error < max(4 * _resolution(values), 1e-4))


def _unevenness(values: np.ndarray) -> float:
    """By how many deviations its singular values differ more than noise's: John's test."""
    block = _block_of(values)
    tall = block if block.shape[0] >= block.shape[1] else block.T
    rows, columns = tall.shape
    if columns < 2 or not tall.std():
        return 0.0
    centered = tall - tall.mean()
    products = centered.T @ centered
    spread = columns * np.sum(products**2) / np.trace(products) ** 2 - 1
    # For noise this follows a chi-squared distribution, whose cube root is nearly normal.
    statistic = rows * columns * spread / 2
    freedom = columns * (columns + 1) / 2 - 1
    variance = 2 / (9 * freedom)
    return float((np.cbrt(statistic / freedom) - 1 + variance) / math.sqrt(variance))


def _fits(values: np.ndarray, law: _Law) -> bool:
    """Kolmogorov's test, with room for the coarse draws of 16-bit types."""
    if not law.deviation:
        return False
    ordered = np.sort(_sample_of(values))
    ranks = np.arange(0, ordered.size, math.ceil(ordered.size / 256))
    expected = law.family.share_below((ordered[ranks] - law.mean) / law.deviation)
    distance = np.abs((ranks + 0.5) / ordered.size - expected).max()
    return bool(distance < 2.8 / math.sqrt(ordered.size) + 2 * _resolution(values))


def _is_within_reach(values: np.ndarray, law: _Law) -> bool:
    reach = law.family.reach * law.deviation
    rounding = 2 * _resolution(values) * (reach + abs(law.mean))
    return bool(np.abs(values - law.mean).max() <= reach + rounding)


def _has_sharp_edge(values: np.ndarray, law: _Law, fewest: int) -> bool:
    """Whether as many values lie just inside the law's reach as in a draw.

    A normal law has no edge, and with too few values near it, a blurred edge would pass.
    """
    if law.family.edge_density * values.size < fewest:
        return False
    return _count_at_edge(values, law, 16) >= 4 and _count_at_edge(values, law, 40) >= 20


def _count_at_edge(values: np.ndarray, law: _Law, expected: int) -> int:
    """The number of values in that margin of the law's reach in which a draw has `expected`."""
    sizes = np.abs(values - law.mean) / (law.family.reach * law.deviation)
    margin = expected / (law.family.edge_density * values.size) + 2 * _resolution(values)
    return int(np.count_nonzero(sizes > 1 - margin))


def _is_flat(values: np.ndarray) -> bool:
    """Whether it is spread about 0 more evenly than any normal noise, cut off or not."""
    sample = _sample_of(values)
    is_centered = abs(sample.mean()) < 0.2 * sample.std()
    kurtosis = np.mean(sample**4) / np.mean(sample**2) ** 2
    return sample.size >= 2000 and bool(is_centered and 1.6 < kurtosis < 2.1)
