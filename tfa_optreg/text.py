"""Names as people type them, and text in columns."""

import difflib
import re
from collections.abc import Iterable, Sequence

# What PyTorch, optax, Hydra, mmengine, timm and Hugging Face call our arguments and keys. Those
# that a class takes are suggested in place of the nearest spelling, which may mean something else.
_CALLED_ELSEWHERE = {
    "type _target_ class cls kind": "name",
    "betas adam_betas": "beta_1 beta_2 beta_3 beta1 beta2",
    "b1 adam_beta1": "beta_1 beta1",
    "b2 adam_beta2": "beta_2 beta2",
    "momentum": "beta_1 beta1",
    "eps adam_epsilon": "epsilon",
    "alpha": "rho slow_step_size",
    "k": "sync_period",
    "wd": "weight_decay",
    "lr_decay": "decay",
    "lr_mult lr_scale": "lr_multiplier lr_multipliers",
    "mask weight_decay_mask no_decay no_weight_decay": "exclude_from_weight_decay",
    "params param_groups paramwise_cfg": "overrides",
    "max_norm max_grad_norm clip_grad grad_clip gradient_clip_val": "global_clipnorm",
    "accumulate_grad_batches accumulative_counts every_k_schedule": "gradient_accumulation_steps",
    "mu_dtype": "state_dtype",
    "base_lr schedule scheduler lr_scheduler param_scheduler": "learning_rate",
    "lr init_value": "initial_learning_rate",
    "max_lr peak_value": "peak maximal_learning_rate warmup_target",
    "eta_min end_value": "end_learning_rate",
    "t_max step_size transition_steps": "decay_steps",
    "num_warmup_steps": "warmup_steps",
    "gamma": "decay_rate",
    "milestones": "boundaries",
}


def fold(name: str) -> str:
    """The form in which names are compared."""
    return re.sub(r"[_-]", "", name.strip().lower())


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A space and a sentence that names the choice that was likely meant, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    meant = [name for name in _our_names_for(word) if name in by_lower_case.values()]
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    suggested = meant or [by_lower_case[name] for name in nearest]
    return f" Did you mean {' and '.join(map(repr, suggested))}?" if suggested else ""


def _our_names_for(word: str) -> list[str]:
    for theirs, ours in _CALLED_ELSEWHERE.items():
        if fold(word) in map(fold, theirs.split()):
            return ours.split()
    return []


def aligned(rows: Sequence[Sequence[str]], ends_in_numbers: bool = True) -> list[str]:
    """Lines whose columns are flush left, but for a last one of numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=False)]
        if ends_in_numbers:
            last = last.rjust(widths[-1])
        lines.append("  ".join([*padded, last]))
    return lines
