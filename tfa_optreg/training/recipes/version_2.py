"""The second recipe, which chooses for `rules/auto.py`. docs/recipe.md has it as a table."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tfa_optreg.protocols import Config
from tfa_optreg.rules.auto import DEFAULT_RATE, Auto
from tfa_optreg.training.recipes import version_1
from tfa_optreg.training.recipes.balance import Balance
from tfa_optreg.training.recipes.choices import Part, rounded

_ASSUMED_BATCH_SIZE = 32
_ASSUMED_STEPS = 1000
_NOT_IN_A_GAME = ("beta_1", "weight_decay")


class Facts(NamedTuple):
    """What is known of a run before its first step. None stands for unknown.

    Attributes:
        input_size: The root mean square of the inputs that are not 0.
    """

    batch_size: int | None = None
    steps: int | None = None
    input_size: float | None = None
    is_adversarial: bool = False
    balance: Balance = Balance()


class Plan(NamedTuple):
    """What the recipe has chosen.

    Attributes:
        rate: The optimizer's, unless the user has given one.
        arguments: Those of `Auto` that differ for each part.
        findings: Sentences for `summary`.
    """

    rate: float
    arguments: dict[Part, Config]
    findings: list[str]


def choose(parts: Sequence[Part], run: Facts, given: Auto) -> Plan:
    """`given` has the user's arguments."""
    if run.is_adversarial:
        return _for_a_game(parts, given)
    batch_size, steps = run.batch_size or _ASSUMED_BATCH_SIZE, run.steps or _ASSUMED_STEPS
    kind = version_1.kind_of(parts)
    is_fine_tuning = any(part.is_pretrained for part in parts)
    matrices = [part for part in parts if part.is_hidden_matrix and not part.is_excluded]
    matrices = [part for part in matrices if not is_fine_tuning and not kind.is_shallow]
    if given.period is None:
        matrices, period = _affordable(matrices, parts, batch_size, steps)
    else:
        period = given.period

    if is_fine_tuning:
        rate, rates = _fine_tuning_rates(parts, steps)
    else:
        rate = DEFAULT_RATE
        rates = {part: _adams_rate(part, kind) for part in parts}
        rates |= {part: _muons_rate(part, batch_size) for part in matrices}

    may_grow = not is_fine_tuning or _has_new_task(parts)
    targets = _targets(parts, batch_size * run.balance.share)
    weights = sum(part.size for part in parts if part.is_trainable)
    weights_per_target = given.weights_per_target or rounded(weights / targets)
    holds_back = not is_fine_tuning and not kind.is_shallow
    counted_targets = rounded(targets / 12) if _is_dense_with_norms(parts) else targets
    if given.targets != Auto.targets:
        counted_targets = given.targets
    momentum = rounded(min(version_1.momentum(version_1.length_of(steps)), Auto.beta_1))
    arguments = {}
    for part in parts:
        own: Config = {
            "relative_rate": rounded(rates[part] / rate),
            "period": period if part in matrices else None,
            "is_head": part.is_in_head and may_grow,
        }
        if given.beta_1 == Auto.beta_1:
            own["beta_1"] = momentum
        if run.balance.heaviest > 1 and given.longest_gradient == Auto.longest_gradient:
            own["longest_gradient"] = rounded(run.balance.heaviest)
        if version_1.is_lazy(part, kind):
            own |= {"lazy_update": True, "weight_decay": 0.0}
            own |= {} if part.is_pretrained else {"beta_1": 0.0, "beta_2": 0.999}
        elif part.role not in ("matrix", "embedding"):
            own["weight_decay"] = 0.0
        elif not part.is_pretrained:
            own["weights_per_target"] = weights_per_target
        power = _holding_back(part, part in matrices) if holds_back else 0.0
        own["holding_back"] = given.holding_back * power
        if own["holding_back"]:
            own |= {"targets": counted_targets, "weights_per_target": weights_per_target}
        arguments[part] = own

    findings = [_of_weights(parts), _of_run(run), _of_rules(parts, kind, matrices, period)]
    if run.balance.share < 0.9:
        findings.append(
            "Rare classes or uneven weights make a batch worth only "
            f"{batch_size * run.balance.share:.3g} examples."
        )
    first, input_size = parts[0], _small_size(run.input_size)
    if input_size < 1 and first.role == "matrix" and not first.is_pretrained:
        arguments[first]["input_size"] = input_size
        findings.append(
            f"The inputs are small, so the first matrix steps {1 / input_size:g} times as far."
        )
    return Plan(rounded(rate), arguments, findings)


def _for_a_game(parts: Sequence[Part], given: Auto) -> Plan:
    """Each net's gradient turns as the other learns, so momentum and bold steps overshoot."""
    unset = [name for name in _NOT_IN_A_GAME if getattr(given, name) == getattr(Auto, name)]
    arguments: dict[Part, Config] = {part: dict.fromkeys(unset, 0.0) for part in parts}
    finding = "It is one of a GAN's nets, which take Adam's step without momentum or decay."
    return Plan(0.0015, arguments, [finding])


def _is_dense_with_norms(parts: Sequence[Part]) -> bool:
    """Norms undo the decay for repeats, so such a net must be held back sooner."""
    is_dense = all(part.positions == 1 for part in parts if part.is_hidden_matrix)
    return is_dense and any(part.role == "norm" for part in parts)


def _holding_back(part: Part, takes_muons_step: bool) -> float:
    """Muon learns noise the soonest, and the head must still reach its targets."""
    if takes_muons_step:
        # A matrix that serves many pixels or time steps cannot fit one example as easily.
        return 1.0 if part.positions == 1 else 0.7
    if part.is_in_head:
        return 0.125 if part.role == "matrix" else 0.0
    return 0.25


def _small_size(input_size: float | None) -> float:
    """A power of 2, which is 1 for inputs above a quarter.

    On small inputs the first matrix must grow large, or biases drown them and decay ends the rest.
    """
    if not input_size or input_size > 0.25:
        return 1.0
    return 2.0 ** math.floor(math.log2(input_size))


def _targets(parts: Sequence[Part], batch_size: float) -> float:
    """An output counts less than an example, since classes are one target and pixels are alike."""
    heads = [part for part in parts if part.is_in_head and part.role == "matrix"]
    targets = sum(part.positions * math.sqrt(part.fan_out) for part in heads)
    targets = targets or max(part.positions for part in parts)
    return rounded(batch_size * targets)


# Rates

_MUONS_RATE = 0.045
_ASSUMED_MATRICES = 20  # Where only tables are pretrained.
_SHARE_AT_THE_STEM = 0.6


def _muons_rate(part: Part, batch_size: int) -> float:
    """A gradient from many examples, tokens or pixels bears a longer step."""
    rows = min(max(batch_size * part.positions, 256), 2048)
    boldness: float = (rows / 256) ** 0.25
    return _MUONS_RATE * boldness


def _adams_rate(part: Part, kind: version_1.Kind) -> float:
    is_plain_table = part.is_table and not kind.is_transformer and not version_1.is_lazy(part, kind)
    return 0.014 if is_plain_table else version_1.adams_rate(part, kind)


def _fine_tuning_rates(parts: Sequence[Part], steps: int) -> tuple[float, dict[Part, float]]:
    """That of the last trained block, and each part's."""
    pretrained = [part for part in parts if part.is_pretrained]
    matrices = [part for part in pretrained if part.role == "matrix"]
    width = _median([min(part.fan_in, part.fan_out) for part in matrices], otherwise=256)
    spread = _median([part.spread for part in matrices], otherwise=width**-0.5)
    count = len(matrices) or _ASSUMED_MATRICES
    # A step should change the output little. Its parts add up within a matrix, and over them all.
    highest = 0.008 if _has_new_task(parts) else 0.002
    peak = min(8.5 * spread / (width * math.sqrt(count)), 0.04 / count, highest)
    shrinking = version_1.length_of(steps) ** -0.25
    last_depth = max(part.depth or 0 for part in pretrained)

    def rate_of(part: Part) -> float:
        if part.role == "adapter":
            return 1.0 / max(width, 256)
        if not part.is_pretrained:
            return version_1.rate_of_new_part(part)
        levels_below_last = last_depth - (part.depth or 0)
        return peak * _SHARE_AT_THE_STEM ** (levels_below_last / max(last_depth, 1))

    return shrinking * peak, {part: shrinking * rate_of(part) for part in parts}


def _has_new_task(parts: Sequence[Part]) -> bool:
    return any(part.is_in_head and not part.is_pretrained for part in parts)


def _median(values: Sequence[float], otherwise: float) -> float:
    return statistics.median_low([value for value in values if value] or [otherwise])


# What Muon costs, in multiplications

_OVERHEAD_OF_A_STEP = 15e6  # What Keras itself spends, as if it were arithmetic.
_OVERHEAD_OF_A_TURN = 1.5e6
_COST_OF_ADAM = 100  # For each weight. It waits for memory.
_AFFORDABLE_SHARE = 0.16  # Of a step with Adam.
_LONGEST_PERIOD = 32
_FEWEST_TURNS = 25


def _affordable(
    matrices: Sequence[Part], parts: Sequence[Part], batch_size: int, steps: int
) -> tuple[list[Part], int]:
    """The matrices that take Muon's step, and their period. The costliest are left to Adam."""
    trained = [part for part in parts if part.is_trainable]
    products = sum(3 * batch_size * p.positions * p.size for p in trained if p.role == "matrix")
    step_cost = _OVERHEAD_OF_A_STEP + products + _COST_OF_ADAM * sum(p.size for p in trained)
    longest = min(max(steps // _FEWEST_TURNS, 1), _LONGEST_PERIOD)
    kept = sorted((part for part in matrices if part.is_trainable), key=_cost_of_turn)
    while kept:
        period = math.ceil(sum(map(_cost_of_turn, kept)) / (_AFFORDABLE_SHARE * step_cost))
        if period <= longest:
            return kept, period
        kept.pop()
    return [], 1


def _cost_of_turn(part: Part) -> float:
    """Of five Newton-Schulz steps, on the matrix or else on its Gram matrix."""
    side = min(part.fan_in, part.fan_out)
    cube = side**2 * part.size / max(part.fan_in, part.fan_out, 1)
    on_matrix = 5 * (2 * side * part.size + cube)
    on_gram = 4 * side * part.size + 14 * cube
    return min(on_matrix, on_gram) + _OVERHEAD_OF_A_TURN


# In words


def _of_weights(parts: Sequence[Part]) -> str:
    trained = sum(part.size for part in parts if part.is_pretrained)
    if not trained:
        return "The weights that it trains are new."
    total = sum(part.size for part in parts)
    return f"{trained:,} of the model's {total:,} weights are trained already, and get low rates."


def _of_run(run: Facts) -> str:
    batches = run.batch_size or f"{_ASSUMED_BATCH_SIZE} (assumed)"
    steps = f"{run.steps:,}" if run.steps else f"{_ASSUMED_STEPS:,} (assumed)"
    return f"The choices are for {steps} steps on batches of {batches}."


def _of_rules(
    parts: Sequence[Part], kind: version_1.Kind, matrices: Sequence[Part], period: int
) -> str:
    hidden = sum(part.is_hidden_matrix and part.is_trainable for part in parts)
    if matrices:
        how_often = "at every batch" if period == 1 else f"once in {period} batches, to save time"
        return (
            f"{len(matrices)} of {hidden} hidden matrices take Muon's step {how_often}. "
            "All other variables take Adam's."
        )
    if any(part.is_pretrained for part in parts):
        reason = "gains little on trained weights"
    elif kind.is_shallow:
        reason = "gains nothing on tables and linear models"
    else:
        reason = "would take too long for such matrices in so few or so small batches"
    return f"All takes Adam's step, because Muon {reason}."
