"""The first recipe. docs/recipe.md has its rates as a table, and the experiments behind them.

Each constant is the value for a run of 250 steps. A longer run gets lower rates and more momentum.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfa_optreg.protocols import Config
from tfa_optreg.training.recipes.choices import Choices, Schedule, rounded
from tfa_optreg.training.recipes.survey import Part

_REFERENCE_STEPS = 250
_FEWEST_STEPS = 50  # A shorter run gets the rates of this one.
_RISING_SHARE = 0.04
_ROWS_OF_A_LARGE_TABLE = 100_000


def choose(parts: Sequence[Part], steps: int) -> Choices:
    length = max(steps, _FEWEST_STEPS) / _REFERENCE_STEPS
    if any(part.is_pretrained for part in parts):
        return _for_fine_tuning(parts, length)
    shape = _shape_of(parts)
    if shape.is_mostly_tables or not shape.has_hidden_matrices:
        return _for_tables(parts, shape, length)
    return _for_matrices(parts, shape, length)


def _momentum(length: float) -> float:
    """A short run cannot wait for a long average."""
    return 1 - 0.17 / math.sqrt(length)


def _overrides(
    parts: Sequence[Part],
    peak: float,
    rate_of: Callable[[Part], float],
    arguments_of: Callable[[Part], Config],
) -> dict[Part, Config]:
    """`peak` and `rate_of` are on one scale, so the run's length cancels out."""
    overrides = {}
    for part in parts:
        overrides[part] = {"lr_multiplier": rounded(rate_of(part) / peak), **arguments_of(part)}
    return overrides


# From scratch


class _Shape(NamedTuple):
    """What kind of model the parts make."""

    has_hidden_matrices: bool
    has_layer_norms: bool
    ends_in_a_table: bool
    is_mostly_tables: bool

    @property
    def has_tied_table(self) -> bool:
        """Whether a table also gives the logits, as in many language models."""
        return self.has_layer_norms and self.ends_in_a_table


def _shape_of(parts: Sequence[Part]) -> _Shape:
    trained = [part for part in parts if part.is_trainable]
    has_layer_norms = any(part.role == "norm" and not part.is_in_batch_norm for part in parts)
    weights = sum(part.size for part in trained)
    weights_in_tables = sum(part.size for part in trained if part.is_table)
    return _Shape(
        has_hidden_matrices=any(part.is_hidden_matrix for part in trained),
        has_layer_norms=has_layer_norms,
        ends_in_a_table=not any(part.is_in_head for part in parts),
        # A small transformer with a large vocabulary still learns most in its matrices.
        is_mostly_tables=weights_in_tables > 0.9 * weights and not has_layer_norms,
    )


def _is_lazy(part: Part, shape: _Shape) -> bool:
    """Lazy steps learn a little less, so they are for tables that take long to pass over."""
    return part.is_table and part.fan_in >= _ROWS_OF_A_LARGE_TABLE and not shape.has_tied_table


def _adams_rate(part: Part, shape: _Shape) -> float:
    """Adam moves every weight alike, so a matrix's effect grows with its inputs."""
    if part.is_table:
        return _rate_of_table(part, shape)
    if part.role != "matrix":
        return 0.012
    fan_in = max(part.fan_in, 16)
    if not part.is_in_head:
        return 0.15 / fan_in
    if shape.has_hidden_matrices:
        return 0.6 / fan_in
    return 0.3 / math.sqrt(fan_in)  # In a linear model, the head has all the work.


def _rate_of_table(part: Part, shape: _Shape) -> float:
    if _is_lazy(part, shape):
        return 0.007
    if shape.has_tied_table:
        return min(3 / part.fan_out, 0.2)
    # Behind a layer norm, rows may grow without harm, and soon outweigh their random start.
    return 0.2 if shape.has_layer_norms else 0.028


def _for_matrices(parts: Sequence[Part], shape: _Shape, length: float) -> Choices:
    """Muon. Its step already shrinks with the root of the fan-in, so one rate serves all widths."""
    peak = 0.045

    def rate_of(part: Part) -> float:
        takes_muons_step = part.is_hidden_matrix and not part.is_excluded
        return peak if takes_muons_step else _adams_rate(part, shape)

    def arguments_of(part: Part) -> Config:
        if _is_lazy(part, shape):
            return {"lazy_update": True, "adam_beta_1": 0.0, "adam_beta_2": 0.999}
        return {}

    is_present = {
        "@embeddings": any(part.is_table for part in parts),
        "@adapters": any(part.role == "adapter" for part in parts),
        "@head": any(part.is_in_head for part in parts),
    }
    arguments = {
        "momentum": rounded(min(_momentum(length), 0.95)),
        "weight_decay": rounded(0.1 / math.sqrt(length)),
        "adam_beta_1": 0.9,
        "adam_beta_2": 0.99,
        "global_clipnorm": 1.0,
        "exclude_embeddings": False,  # That would also go by the layers' names.
        "exclude_layers": [role for role in is_present if is_present[role]],
    }
    schedule = Schedule(peak / length**0.25, _RISING_SHARE, falling_share=0.6)
    return Choices("Muon", schedule, arguments, _overrides(parts, peak, rate_of, arguments_of))


def _for_tables(parts: Sequence[Part], shape: _Shape, length: float) -> Choices:
    """AdamW, for recommenders and linear models. Muon gains nothing there."""
    peak = 0.028

    def rate_of(part: Part) -> float:
        return _adams_rate(part, shape)

    def arguments_of(part: Part) -> Config:
        if _is_lazy(part, shape):
            # Without momentum and with a long memory, Adam on a row is nearly Adagrad.
            return {"lazy_update": True, "beta_1": 0.0, "beta_2": 0.999, "weight_decay": 0.0}
        is_decayed = part.is_table or part.is_hidden_matrix
        return {} if is_decayed else {"weight_decay": 0.0}

    arguments = {
        "beta_1": 0.9,
        "beta_2": 0.99,
        # It rises as the rate falls: a longer run sees the same rows again, and overfits them.
        "weight_decay": rounded(0.056 * length**0.25),
        "global_clipnorm": 1.0,
    }
    schedule = Schedule(peak / length**0.25, _RISING_SHARE, falling_share=1.0)
    return Choices("Adam", schedule, arguments, _overrides(parts, peak, rate_of, arguments_of))


# Fine-tuning

_NARROWEST = 256  # A narrower layer gets the rate of one this wide.
_SHARE_AT_THE_STEM = 0.6


def _for_fine_tuning(parts: Sequence[Part], length: float) -> Choices:
    """AdamW with layer-wise decay. Muon saves few steps here, and each takes far longer."""
    pretrained = [part for part in parts if part.is_pretrained]
    fan_ins = [part.fan_in for part in pretrained if part.role == "matrix"]
    width = max(statistics.median_low(fan_ins or [0]), _NARROWEST)
    peak = 0.075 / width
    last_depth = max(part.depth or 0 for part in pretrained)

    def rate_of(part: Part) -> float:
        if part.role == "adapter":
            return 1.0 / width
        if not part.is_pretrained:
            return _rate_of_new_part(part)
        levels_below_last = last_depth - (part.depth or 0)
        return peak * _SHARE_AT_THE_STEM ** (levels_below_last / max(last_depth, 1))

    def arguments_of(part: Part) -> Config:
        arguments: Config = {} if part.is_hidden_matrix else {"weight_decay": 0.0}
        if part.is_table and part.fan_in >= _ROWS_OF_A_LARGE_TABLE:
            arguments["lazy_update"] = True
        return arguments

    arguments = {
        "beta_1": rounded(min(_momentum(length), 0.9)),
        "beta_2": 0.99,
        "weight_decay": 0.01,
        "global_clipnorm": 1.0,
    }
    schedule = Schedule(peak / math.sqrt(length), _RISING_SHARE, falling_share=0.6)
    return Choices("Adam", schedule, arguments, _overrides(parts, peak, rate_of, arguments_of))


def _rate_of_new_part(part: Part) -> float:
    if part.role != "matrix":
        return 1.0 / _NARROWEST
    fan_in = max(part.fan_in, _NARROWEST)
    return 3.0 / fan_in if part.is_in_head else 1.0 / fan_in
