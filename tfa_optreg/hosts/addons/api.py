"""What Addons' classes had beyond their maths: further methods, and keywords without effect."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any, cast

from tfa_optreg import rules
from tfa_optreg.hosts.facade import Ours, loaded_stepper_of, stepper_of
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Config, Op, Variable
from tfa_optreg.rules.averages import AveragedOptimizerWrapper
from tfa_optreg.rules.base import Rule
from tfa_optreg.step.settings import RATE
from tfa_optreg.step.wrappers import WrapperStepper

# The methods of its wrappers, which our classes take over


class AveragingMethods(Ours):
    def average_op(
        self, var: Variable, average_var: Variable, local_apply_state: dict[str, Array]
    ) -> Op:
        """Override this to assign a variable's new average after each step.

        Your method takes the place of the class's own averaging, which `super()` does not offer.

        Args:
            var: The variable.
            average_var: Its average.
            local_apply_state: Its key "iterations" has the number of earlier steps.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define average_op(var, average_var, local_apply_state)."
        )

    def assign_average_vars(self, var_list: Iterable[Variable]) -> Op:
        """Overwrites variables with their averages. In a v1 graph it returns the op that does.

        Args:
            var_list: The variables. Those that this optimizer does not train are left alone.
        """
        variables = list(var_list)
        trainable = [variable for variable in variables if getattr(variable, "trainable", False)]
        return loaded_stepper_of(self, trainable).assign_averages(variables)


def has_own_average_op(optimizer: Ours) -> bool:
    average_op = getattr(type(optimizer), "average_op", AveragingMethods.average_op)
    return average_op is not AveragingMethods.average_op


class MovingAverageMethods(Ours):
    @property
    def has_shadow_copy(self) -> bool:
        """Whether there are averages to swap with."""
        return not stepper_of(self).state.is_empty()

    def shadow_copy(self, model_weights: Iterable[Variable]) -> None:
        """Makes the averages now, rather than at the first step.

        Args:
            model_weights: A model's weights. Only the trainable ones get averages.
        """
        stepper_of(self).build([weight for weight in model_weights if weight.trainable])

    def swap_weights(self) -> Op:
        """Exchanges the weights and their averages. Calling it again undoes that, bit for bit."""
        stepper = cast(WrapperStepper, loaded_stepper_of(self))
        if not self.has_shadow_copy:
            raise ValueError("There are no averages yet. Take a step, or call shadow_copy, first.")
        return stepper.swap_with_averages()


# The keywords that its classes took from their base class, and did nothing with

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


def keywords_without_effect(rule: type[Rule], given: Config) -> list[str]:
    """Those that are given, other than as None or 0."""
    return [name for name in _ignored_by(rule) if given.get(name) not in (None, 0)]


def why_without_effect(rule: type[Rule], name: str) -> str:
    _, advice = _IGNORED[rule]
    return f"{name} has no effect on {rule.__name__}. {advice}"


def without_ignored_keywords(rule: type[Rule], given: Config) -> Config:
    """A constructor's keywords without these. It warns, since the program must run as it did."""
    for name in keywords_without_effect(rule, given):
        warnings.warn(f"As in Addons, {why_without_effect(rule, name)}", stacklevel=3)
    return {name: value for name, value in given.items() if name not in _ignored_by(rule)}


# The order of its arguments


def doubt_lone_decay(class_name: str, args: Sequence[Any], named: Collection[str]) -> None:
    """Addons' classes take the decay first, where every other optimizer takes the rate."""
    if len(args) != 1 or RATE in named or "lr" in named:
        return
    (first,) = args
    if isinstance(first, int | float) and first == 0:
        return
    warnings.warn(
        f"The first argument of {class_name} is weight_decay, as in Addons, so the rate stays at "
        f"its default. Write learning_rate={first!r} or weight_decay={first!r} to say which you "
        "mean.",
        stacklevel=3,
    )
