"""The keywords that Addons' classes took from their base class, and did nothing with."""

import warnings

from tfa_optreg import rules
from tfa_optreg.protocols import Config
from tfa_optreg.rules.averages import AveragedOptimizerWrapper
from tfa_optreg.rules.base import Rule

_OF_WRAPPER = (("decay",), "Give it to the inner optimizer, to decay the rate.")

# By the rule: the keywords, and what to do instead.
_IGNORED: dict[type[Rule], tuple[tuple[str, ...], str]] = {
    rules.COCOB: (("lr", "decay"), "It has no learning rate."),
    rules.Lookahead: _OF_WRAPPER,
    rules.SWA: _OF_WRAPPER,
    AveragedOptimizerWrapper: _OF_WRAPPER,
    rules.MovingAverage: (("decay",), "The decay of the average is average_decay."),
    rules.MultiOptimizer: (
        ("lr", "decay", "clipnorm", "clipvalue", "gradient_aggregator", "gradient_transformers"),
        "Give it to each group's optimizer.",
    ),
}


def _ignored_by(rule: type[Rule]) -> tuple[str, ...]:
    names, _ = _IGNORED.get(rule, ((), ""))
    return names


def without_effect(rule: type[Rule], given: Config) -> list[str]:
    """Those that are given, other than as None or 0."""
    return [name for name in _ignored_by(rule) if given.get(name) not in (None, 0)]


def explanation(rule: type[Rule], name: str) -> str:
    _, advice = _IGNORED[rule]
    return f"{name} has no effect on {rule.__name__}. {advice}"


def dropped(rule: type[Rule], given: Config) -> Config:
    """A constructor's keywords without these. It warns, since the program must run as it did."""
    for name in without_effect(rule, given):
        warnings.warn(f"As in Addons, {explanation(rule, name)}", stacklevel=3)
    return {name: value for name, value in given.items() if name not in _ignored_by(rule)}
