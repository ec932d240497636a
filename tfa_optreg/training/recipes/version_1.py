"""The first recipe. docs/recipe-1.md has it as a table.

Each rate here is that for a run of 250 steps, and `length` is a run's steps over those. A longer
run gets lower rates and more momentum.
"""

import collections
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfa_optreg.protocols import Config
from tfa_optreg.training.recipes.choices import Choices, Part, Schedule, rounded

_REFERENCE_STEPS = 250
_FEWEST_STEPS = 50  # A shorter run gets the rates of this one.
_RISING_SHARE = 0.04
_ROWS_OF_A_LARGE_TABLE = 100_000


def choose(parts: Sequence[Part], steps: int) -> Choices:
    length = length_of(steps)
    if any(part.is_pretrained for part in parts):
        return _for_fine_tuning(parts, length)
    kind = kind_of(parts)
    if kind.is_shallow:
        return _for_shallow_models(parts, kind, length)
    return _for_deep_models(parts, kind, length)


def length_of(steps: int) -> float:
    return max(steps, _FEWEST_STEPS) / _REFERENCE_STEPS


def momentum(length: float) -> float:
    """A short run cannot wait for a long average."""
    return 1 - 0.17 / math.sqrt(length)


def _is_large_table(part: Part) -> bool:
    """Lazy steps learn a little less, so they are for tables that take long to pass over."""
    return part.is_table and part.fan_in >= _ROWS_OF_A_LARGE_TABLE


def _overrides(
    parts: Sequence[Part],
    peak: float,
    rate_of: Callable[[Part], float],
    arguments_of: Callable[[Part], Config],
) -> dict[Part, Config]:
    """`peak` and `rate_of` are on one scale, so the run's length cancels out."""
    overrides = {}
    for part in parts:
        multiplier = rounded(rate_of(part) / peak)
        own_rate = {} if multiplier == 1 else {"lr_multiplier": multiplier}
        overrides[part] = own_rate | arguments_of(part)
    return overrides


# From scratch

_RATE_OF_A_PLAIN_TABLE = 0.028


class Kind(NamedTuple):
    """What kind of model the parts make."""

    has_hidden_matrices: bool
    is_transformer: bool
    has_head: bool
    is_mostly_tables: bool

    @property
    def is_shallow(self) -> bool:
        """A small transformer with a large vocabulary still learns most in its matrices."""
        is_recommender = self.is_mostly_tables and not self.is_transformer
        return is_recommender or not self.has_hidden_matrices

    @property
    def has_tied_table(self) -> bool:
        """Whether a table also gives the logits, as in many language models."""
        return self.is_transformer and not self.has_head


def kind_of(parts: Sequence[Part]) -> Kind:
    trained = [part for part in parts if part.is_trainable]
    weights = sum(part.size for part in trained)
    weights_in_tables = sum(part.size for part in trained if part.is_table)
    return Kind(
        has_hidden_matrices=any(part.is_hidden_matrix for part in trained),
        is_transformer=_has_transformer_block(parts),
        has_head=any(part.is_in_head for part in parts),
        is_mostly_tables=weights_in_tables > 0.9 * weights,
    )


def _has_transformer_block(parts: Sequence[Part]) -> bool:
    """A level with a layer norm and as many matrices as a query, a key and a value have."""
    norms = [part for part in parts if part.role == "norm" and not part.is_in_batch_norm]
    matrices_at = collections.Counter(part.depth for part in parts if part.is_hidden_matrix)
    return any(matrices_at[norm.depth] >= 3 for norm in norms)


def is_lazy(part: Part, kind: Kind) -> bool:
    return _is_large_table(part) and not kind.has_tied_table  # Logits make its gradient dense.


def adams_rate(part: Part, kind: Kind) -> float:
    """Adam moves every weight alike, so a matrix's effect grows with its inputs."""
    if part.is_table:
        return _rate_of_table(part, kind)
    if part.role != "matrix":
        return 0.012
    fan_in = max(part.fan_in, 16)
    if not part.is_in_head:
        return 0.15 / fan_in
    if kind.has_hidden_matrices:
        return 0.6 / fan_in
    return 0.3 / math.sqrt(fan_in)  # In a linear model, the head has all the work.


def _rate_of_table(part: Part, kind: Kind) -> float:
    if is_lazy(part, kind):
        return 0.007
    if kind.has_tied_table:
        return min(3 / part.fan_out, 0.2)
    # Behind a transformer's norms, rows may grow without harm, and soon outweigh their start.
    return 0.2 if kind.is_transformer else _RATE_OF_A_PLAIN_TABLE


def _for_deep_models(parts: Sequence[Part], kind: Kind, length: float) -> Choices:
    """Muon. Its step already shrinks with the root of the fan-in, so one rate serves all widths."""
    peak = 0.045

    def rate_of(part: Part) -> float:
        takes_muons_step = part.is_hidden_matrix and not part.is_excluded
        return peak if takes_muons_step else adams_rate(part, kind)

    def arguments_of(part: Part) -> Config:
        if is_lazy(part, kind):
            return {"lazy_update": True, "adam_beta_1": 0.0, "adam_beta_2": 0.999}
        return {}

    is_present = {
        "@embeddings": any(part.is_table for part in parts),
        "@adapters": any(part.role == "adapter" for part in parts),
        "@head": kind.has_head,
    }
    arguments = {
        "momentum": rounded(min(momentum(length), 0.95)),
        "weight_decay": rounded(0.1 / math.sqrt(length)),
        "adam_beta_1": 0.9,
        "adam_beta_2": 0.99,
        "global_clipnorm": 1.0,
        "exclude_embeddings": False,  # That would also go by the layers' names.
        "exclude_layers": [role for role in is_present if is_present[role]],
    }
    schedule = Schedule(peak / length**0.25, _RISING_SHARE, falling_share=0.6)
    return Choices("Muon", schedule, arguments, _overrides(parts, peak, rate_of, arguments_of))


def _for_shallow_models(parts: Sequence[Part], kind: Kind, length: float) -> Choices:
    """AdamW, for recommenders and linear models. Muon gains nothing there."""
    peak = _RATE_OF_A_PLAIN_TABLE

    def rate_of(part: Part) -> float:
        return adams_rate(part, kind)

    def arguments_of(part: Part) -> Config:
        if is_lazy(part, kind):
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
            return rate_of_new_part(part)
        levels_below_last = last_depth - (part.depth or 0)
        return peak * _SHARE_AT_THE_STEM ** (levels_below_last / max(last_depth, 1))

    def arguments_of(part: Part) -> Config:
        arguments: Config = {} if part.is_hidden_matrix else {"weight_decay": 0.0}
        if _is_large_table(part):
            arguments["lazy_update"] = True
        return arguments

    arguments = {
        "beta_1": rounded(min(momentum(length), 0.9)),
        "beta_2": 0.99,
        "weight_decay": 0.01,
        "global_clipnorm": 1.0,
    }
    schedule = Schedule(peak / math.sqrt(length), _RISING_SHARE, falling_share=0.6)
    return Choices("Adam", schedule, arguments, _overrides(parts, peak, rate_of, arguments_of))


def rate_of_new_part(part: Part) -> float:
    if part.role != "matrix":
        return 1.0 / _NARROWEST
    fan_in = max(part.fan_in, _NARROWEST)
    return 3.0 / fan_in if part.is_in_head else 1.0 / fan_in
