"""From a record to sentences. Each threshold lies far outside what healthy runs show."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tfa_optreg.training.report.probe import Probe, are_finite
from tfa_optreg.training.report.record import FirstNaN, Record

_INPUTS = (0.01, 50.0)
_TARGETS = (0.01, 300.0)

_FEWEST_LAYERS_FOR_A_TREND = 5
_STEEP = 300.0  # The ratio of the gradients at the two ends of a model.
_FAINT = 1e-5  # The share by which the loss would change if a layer's weights doubled.
_HUGE = 1e6

_LONG_STEP = 0.25
_HARMFUL_STEP = 0.05  # It is too long only if the loss has exploded.
_USUAL_STEP = 0.005
_SHORT_STEP = 1e-4
_FEWEST_BATCHES = 20  # A shorter run cannot show that it is stuck.

_INITIALIZE = 'Use an initializer that suits the activation, as "he_normal" does ReLU, or add norms'
_SKIP = '"auto" and skip_nonfinite=True skip such batches'


def of(record: Record, probe: Probe) -> list[str]:
    """The causes come first. What only follows from one of them is left out."""
    of_targets = list(_of_targets(record, probe))
    of_scale = [*_of_inputs(probe), *of_targets]
    of_outliers = list(_of_outliers(probe))
    of_high_rate = list(_of_high_rate(record, is_data_plain=not of_outliers))
    of_layers = list(_of_missing_gradients(record, probe))
    of_layers += _of_exploding(record, is_data_plain=not (of_scale or of_outliers))
    # While all errors have one sign, no gradient passes a batch norm.
    if not (of_targets or of_high_rate):
        of_layers += _of_vanishing(record)
    of_rate = of_high_rate or ([] if of_layers else list(_of_low_rate(record)))
    of_nan = [] if record.first_nan is None else list(_of_nan(record, record.first_nan, probe))
    others = of_outliers + of_nan + of_rate + of_layers
    has_gone_well = not (of_rate or of_layers) and _fall_of_loss(record) > 0.5
    return others if record.is_auto and has_gone_well else of_scale + others


def _table(record: Record, figure: str) -> np.ndarray:
    """Samples by layers, as long as the weights were finite."""
    sound = [sample for sample in record.samples if np.isfinite(sample.weights).all()]
    rows = [getattr(sample, figure) for sample in sound]
    return np.array(rows, "float64").reshape(len(rows), len(record.layers))


def _losses(record: Record) -> list[float]:
    return [stretch.loss for stretch in record.stretches if math.isfinite(stretch.loss)]


def _fall_of_loss(record: Record) -> float:
    """As a share of the first losses."""
    losses = _losses(record)
    if not losses:
        return 0.0
    first, last = np.mean(losses[:3]), np.median(losses[-3:])
    return float((first - last) / abs(first)) if first else 0.0


def _is_long_enough(record: Record) -> bool:
    stretches = record.stretches
    return bool(stretches) and stretches[-1].position - stretches[0].position >= _FEWEST_BATCHES


def _layers_where(record: Record, flags: np.ndarray) -> list[str]:
    return list(itertools.compress(record.layers, flags))


def _listed(names: Sequence[str]) -> str:
    if len(names) > 3:
        return f"the {len(names)} layers from {names[0]!r} to {names[-1]!r}"
    return f"layer{'s' * (len(names) > 1)} {' and '.join(map(repr, names))}"


# The data's scale


def _of_inputs(probe: Probe) -> Iterator[str]:
    if (found := probe.inputs_outside(*_INPUTS)) is not None:
        layer, size = found
        yield (
            f"The inputs are far from unit scale: layer {layer!r} gets values of about {size:.2g}. "
            "Standardize them, as with a Normalization or Rescaling layer."
        )


def _of_targets(record: Record, probe: Probe) -> Iterator[str]:
    size = probe.size_of_targets() or math.nan
    if record.layers and (size < _TARGETS[0] or size > _TARGETS[1]):
        yield (
            f"The targets are far from unit scale: layer {record.layers[-1]!r} must give values of "
            f"about {size:.2g}. Standardize them, and scale the predictions back."
        )


def _of_outliers(probe: Probe) -> Iterator[str]:
    for part, rows in probe.wild_rows().items():
        yield (
            f"The {part} hold wild values in {len(rows):,} of their rows, first in row {rows[0]:,} "
            "(from 0): over 1,000 times as far from their column's median as is usual. Drop or "
            "mend those rows, or take a logarithm."
        )


# Gradients


def _of_missing_gradients(record: Record, probe: Probe) -> Iterator[str]:
    gradients = _table(record, "gradients")
    seen = gradients if np.isfinite(gradients).any() else _table(record, "moves")
    seen = seen[np.isfinite(seen).any(axis=1)]
    if len(seen) < 3:  # A layer of zeros holds the first gradients back from those before it.
        return
    never: np.ndarray = ~np.any(seen, axis=0)
    latest = seen[-max(len(seen) // 4, 3) :]
    no_more: np.ndarray = ~np.any(latest, axis=0) & ~never
    has_learned_all = _fall_of_loss(record) > 0.9 and no_more[-1]
    if never.any():
        cause = (
            "Look for an output that the loss does not use, a stop_gradient, round or argmax after "
            "it, or weights that all start at zero."
        )
        if (dead := probe.first_dead_layer()) is not None:
            cause = (
                f"Layer {dead!r} gives 0 for every example, so its units are dead or its weights "
                "all zero. Check its initializers, or use a leaky activation."
            )
        yield f"No gradient reaches {_listed(_layers_where(record, never))}. {cause}"
    if no_more.any() and not has_learned_all:
        dead = probe.first_dead_layer()
        where = "there" if dead is None else f"of layer {dead!r}"
        yield (
            f"No gradient reaches {_listed(_layers_where(record, no_more))} any more, because the "
            f"units {where} have died or saturated. Lower the rate, or use a leaky activation."
        )


def _of_vanishing(record: Record) -> Iterator[str]:
    reached = _reached(record)
    names = _layers_where(record, reached)
    if len(names) < _FEWEST_LAYERS_FOR_A_TREND:
        return
    gradients, weights = (_table(record, each)[:, reached] for each in ("gradients", "weights"))
    ratio = _first_over_last(gradients)
    influence = np.median(np.max(gradients * weights, axis=1)) / (abs(record.first_loss) or 1.0)
    if ratio < 1 / _STEEP or (influence < _FAINT and _fall_of_loss(record) < 0.1):
        how = f"{1 / ratio:.2g} times smaller than" if ratio < 0.1 else "as faint as"
        yield (
            f"The gradients vanish with depth: that of layer {names[0]!r} is {how} that of "
            f"{names[-1]!r}. Avoid sigmoids in hidden layers. {_INITIALIZE} or skip connections."
        )


def _of_exploding(record: Record, is_data_plain: bool) -> Iterator[str]:
    reached = _reached(record)
    names = _layers_where(record, reached)
    if not names:
        return
    gradients = _table(record, "gradients")[:, reached]
    # Where the forward pass grows as the backward pass does, only biases show a trend.
    of_vectors = _table(record, "of_vectors")[:1, reached]
    is_deep = len(names) >= _FEWEST_LAYERS_FOR_A_TREND
    is_steep = is_deep and max(map(_first_over_last, (gradients, of_vectors))) > _STEEP
    if is_steep or (is_data_plain and gradients[0, 0] > _HUGE):
        yield (
            f"The gradients explode with depth, on the way back from layer {names[-1]!r} to "
            f"{names[0]!r}, whose first had a norm of {gradients[0, 0]:.2g}. {_INITIALIZE}. In a "
            "recurrent layer, use tanh or gates."
        )


def _reached(record: Record) -> np.ndarray:
    return np.any(_table(record, "gradients") > 0, axis=0)


def _first_over_last(gradients: np.ndarray) -> float:
    """The largest in the first fifth of the layers, over that in the last, in the median sample.

    Some are near 0 in a healthy model, as that of a bias before batch norm is.
    """
    fifth = max(gradients.shape[1] // 5, 2)
    known = np.nan_to_num(gradients, nan=0.0, posinf=0.0)
    first, last = known[:, :fifth].max(axis=1), known[:, -fifth:].max(axis=1)
    ratios = [one / other for one, other in zip(first, last, strict=True) if one and other]
    return float(np.median(ratios)) if ratios else 1.0


# The rate


def _of_high_rate(record: Record, is_data_plain: bool) -> Iterator[str]:
    moves = np.nan_to_num(_table(record, "moves"), nan=0.0, posinf=0.0)
    if not moves.size:
        return
    typical = np.median(moves, axis=1)
    longest = int(np.minimum(typical, 2 * _LONG_STEP).argmax())  # Of wild ones, the first.
    high = [loss for loss in _losses(record) if loss > 10 * abs(record.first_loss)]
    has_exploded = len(high) > 2 and _fall_of_loss(record) < 0.5  # Fewer may be bad batches.
    has_overflowed = record.first_nan is not None and record.first_nan.has_risen
    has_done_harm = is_data_plain and (has_exploded or has_overflowed)
    if typical[longest] > (_HARMFUL_STEP if has_done_harm else _LONG_STEP):
        layer = int(moves[longest].argmax())
        yield (
            f"The learning rate is far too high: one step moved layer {record.layers[layer]!r} by "
            f"{moves[longest, layer]:.2g} times the size of its weights, where 0.001 to 0.05 is "
            "usual. Divide it by 10 or more, or ask find_learning_rate."
        )


def _of_low_rate(record: Record) -> Iterator[str]:
    moves = np.nan_to_num(_table(record, "moves"), nan=0.0)
    if not moves.size or not _is_long_enough(record) or record.first_nan is not None:
        return
    usual = np.quantile(moves, 0.9, axis=0)
    layer = int(usual.argmax())
    if usual[layer] < _SHORT_STEP and _fall_of_loss(record) < 0.5:
        factor = 10 ** round(math.log10(_USUAL_STEP / (usual[layer] or _SHORT_STEP)))
        yield (
            "The learning rate is far too low: the loss has hardly fallen, and even layer "
            f"{record.layers[layer]!r} moves by only {usual[layer]:.2g} of its weights in a step, "
            f"where 0.001 to 0.05 is usual. Multiply it by {factor:,}, or ask find_learning_rate."
        )


# NaN


def _of_nan(record: Record, nan: FirstNaN, probe: Probe) -> Iterator[str]:
    began = f"A NaN or infinity began {'at' if nan.is_exact else 'before'} {nan.place}"
    if nan.has_risen:
        sizes = np.nan_to_num(_table(record, "weights"))
        or_rescue = "" if record.rescues else ", or pass tfa_optreg.callbacks.Rescue() to fit"
        largest = record.layers[int(sizes[-1].argmax()) if sizes.size else -1]
        yield (
            f"{began}, after the loss had exploded and the weights had grown, most in layer "
            f"{largest!r}. Lower the rate{or_rescue}."
        )
        began = "A NaN or infinity also comes in with the data"
    if (bad := probe.bad_data()) is not None:
        where = "" if bad.row is None else f", first in row {bad.row:,} (from 0)"
        layer = bad.layer or record.layers[0 if bad.part == "inputs" else -1]
        side = "before" if bad.part == "inputs" else "after"
        yield (
            f"{began}, {side} layer {layer!r}: the {bad.part} hold such values{where}. Drop or "
            f"fill those rows. {_SKIP}."
        )
    elif not nan.has_risen:
        yield _of_nan_in_the_model(record, nan, probe, began)


def _of_nan_in_the_model(record: Record, nan: FirstNaN, probe: Probe, began: str) -> str:
    norms = np.full(len(record.layers), np.nan) if nan.norms is None else nan.norms
    spoiled = _layers_where(record, ~np.isfinite(norms))
    guard = "Keep any log, root, power, exp or division there away from values that it cannot take."
    if (call := probe.first_bad_call()) is not None:
        if hasattr(call.layer, "embeddings"):
            guard = "Keep its ids from 0 to below its input_dim."
        side = "in" if are_finite(call.inputs) else "in an operation just before"
        return f"{began}, in the forward pass, {side} layer {call.layer.name!r}. {guard}"
    if spoiled and record.layers[-1] not in spoiled:
        following = record.layers[record.layers.index(spoiled[-1]) + 1]
        return (
            f"{began}, in the backward pass, in layer {spoiled[-1]!r} or between it and "
            f"{following!r}. A root or a norm of 0 has no finite gradient, so add a small number."
        )
    return (
        f"{began}, and came back from the loss through layer {record.layers[-1]!r}. Check that "
        f"batch's data, the labels' range, and the loss. {guard}"
    )
