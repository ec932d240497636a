"""Runs SciPy's L-BFGS-B, keeps the best position, and decides when and why to stop."""

import bisect
import contextlib
import dataclasses
import math
import warnings
from importlib import import_module
from types import ModuleType
from typing import Literal

import numpy as np

from tfa_optreg.checks import Count, NonNegative, Period, clean
from tfa_optreg.steppers import outside_changes
from tfa_optreg.training.lbfgs import progress
from tfa_optreg.training.lbfgs.objective import ROUNDING, Evaluation, Objective
from tfa_optreg.training.lbfgs.result import LbfgsResult, Reason
from tfa_optreg.training.lbfgs.weights import Vector

# The tolerance is for the fall over this many iterations, since a single one may gain very little.
_WINDOW = 10

# The highest limit that SciPy takes, and the most numbers that it can index in its workspace.
_NO_LIMIT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    max_iterations: int
    tolerance: float
    history_size: int
    verbose: int

    @classmethod
    def checked(
        cls, max_iterations: int, tolerance: float, history_size: int, verbose: int
    ) -> "SearchOptions":
        level = int(verbose) if isinstance(verbose, bool) else verbose
        return cls(
            max_iterations=clean("max_iterations", max_iterations, Count),
            tolerance=clean("tolerance", tolerance, NonNegative),
            history_size=clean("history_size", history_size, Period),
            verbose=clean("verbose", level, Literal[0, 1, 2]),
        )


class _Finished(Exception):
    """Ends SciPy's loop from inside."""


class Search:
    """One run."""

    _objective: Objective
    _first: Evaluation
    _best: Evaluation

    def __init__(self, options: SearchOptions) -> None:
        self._scipy = _import_scipy()
        self._options = options
        self._progress = progress.Progress(options.verbose, options.max_iterations)
        self._losses: list[float] = []
        self._evaluations = 0
        self._last_non_finite_iteration = -math.inf

    def run(self, objective: Objective) -> Reason:
        """However it ends, the variables are left at the best position."""
        self._objective = objective
        original = objective.weights.read()
        with outside_changes.changing(objective.weights.variables):
            try:
                self._descend(original)
            finally:
                best = self._best.position if self._has_finite_start() else original
                objective.weights.write(best)
        return self._reason()

    def finish(self, reason: Reason) -> LbfgsResult:
        loss = self._best.loss if self._losses else math.nan
        losses = np.array(self._losses)
        result = LbfgsResult(loss, losses, self._iterations(), self._evaluations, reason)
        self._progress.show_end(result)
        return result

    def _descend(self, original: Vector) -> None:
        history_size = _history_that_fits(self._options, original.size)
        lower = self._objective.weights.lower_bounds()
        start = original if lower is None else np.maximum(original, lower)
        self._first = self._best = self._evaluate(start)
        self._objective.warn_of_a_poor_start(self._first)
        with contextlib.suppress(_Finished):
            self._end_iteration(start)
            self._check_repeatable()
            # Curvature from a steep direction can stall a flat one, so restart while that gains.
            loss_before = math.inf
            while self._best.loss < loss_before:
                loss_before = self._best.loss
                self._run_scipy(lower, history_size)

    def _check_repeatable(self) -> None:
        first = self._first
        again = self._evaluate(first.position)
        gap = abs(again.loss - first.loss)
        if again.is_finite and gap > ROUNDING[first.dtype] * abs(first.loss):
            self._losses.clear()  # So the variables go back to where they were.
            raise ValueError(
                f"L-BFGS needs one loss for the same weights, but got {first.loss:.8g} and then "
                f"{again.loss:.8g}. Draw any random numbers outside the loss, call layers with "
                "training=False, and reset a stateful RNN at the start of the loss."
            )

    def _run_scipy(self, lower: Vector | None, history_size: int) -> None:
        self._scipy.minimize(
            self._answer,
            self._best.position,
            method="L-BFGS-B",
            jac=True,
            bounds=None if lower is None else self._scipy.Bounds(lower, np.inf),
            callback=self._end_iteration,
            # SciPy's own tests are absolute for a loss below 1, and so end a small one early.
            options={
                "maxcor": history_size,
                "ftol": 0,
                "gtol": 0,
                "maxiter": _NO_LIMIT,
                "maxfun": _NO_LIMIT,
            },
        )

    def _evaluate(self, position: Vector) -> Evaluation:
        evaluation = self._objective.at(position)
        self._evaluations += 1
        return evaluation

    # What SciPy calls

    def _answer(self, position: Vector) -> tuple[float, Vector]:
        is_known = np.array_equal(position, self._best.position)
        evaluation = self._best if is_known else self._evaluate(position)
        if not evaluation.is_finite:
            self._last_non_finite_iteration = self._iterations()
            evaluation = _uphill_from(self._best, position)
        elif evaluation.loss < self._best.loss:
            self._best = evaluation
        return self._scaled(evaluation)

    def _scaled(self, evaluation: Evaluation) -> tuple[float, Vector]:
        """SciPy's first direction is (x - gradient) - x, which would be 0 for a tiny gradient."""
        # Scaling by a power of two rounds nothing.
        _, exponent = math.frexp(np.abs(self._first.gradient).max())
        return np.ldexp(evaluation.loss, -exponent), np.ldexp(evaluation.gradient, -exponent)

    def _end_iteration(self, _: Vector) -> None:
        self._losses.append(self._best.loss)
        self._progress.show_iteration(self._iterations(), self._best.loss)
        if not self._best.is_finite or self._is_within_tolerance() or self._is_at_limit():
            raise _Finished

    # Why to stop

    def _reason(self) -> Reason:
        if not self._has_finite_start():
            return "not_finite"
        if self._is_at_limit() and not self._is_within_tolerance():
            return "max_iterations"
        if self._has_ended_at_non_finite():
            return "not_finite"
        if self._is_within_tolerance() or self._is_at_minimum():
            return "converged"
        return "stalled"

    def _iterations(self) -> int:
        return max(len(self._losses) - 1, 0)

    def _has_finite_start(self) -> bool:
        return bool(self._losses) and self._first.is_finite

    def _has_ended_at_non_finite(self) -> bool:
        # The line search that found no way round may itself have counted as an iteration.
        return self._iterations() - self._last_non_finite_iteration <= 1

    def _is_at_limit(self) -> bool:
        return self._iterations() >= self._options.max_iterations

    def _is_within_tolerance(self) -> bool:
        if self._iterations() < _WINDOW:
            return False
        fall = self._losses[-1 - _WINDOW] - self._losses[-1]
        return fall <= self._options.tolerance * abs(self._losses[-1])

    def _is_at_minimum(self) -> bool:
        """Tells a minimum, where rounding hides any further fall, from a search that is stuck."""
        gradient = self._best.gradient
        lower = self._objective.weights.lower_bounds()
        if lower is not None:
            is_held = (self._best.position <= lower) & (gradient > 0)
            gradient = np.where(is_held, 0.0, gradient)
        eps = np.finfo(self._best.dtype).eps
        # Rounding hides the fall once the gradient has shrunk by about sqrt(eps). Allow for more.
        small = np.cbrt(eps)
        has_shrunk = np.abs(gradient).max() <= small * np.abs(self._first.gradient).max()
        # After a very steep start that says little, so the slope must be small beside the loss too.
        # That is Dennis and Schnabel's relative gradient.
        sizes = np.maximum(np.abs(self._best.position), 1.0)
        is_flat = np.abs(gradient * sizes).max() <= small * abs(self._best.loss)
        has_loss_vanished = abs(self._best.loss) <= eps * abs(self._first.loss)
        return bool(has_shrunk and (is_flat or has_loss_vanished))


def _history_that_fits(options: SearchOptions, weight_count: int) -> int:
    """SciPy crashes if its workspace is too large for its 32-bit indices."""

    def workspace(history: int) -> int:
        return (2 * history + 5) * weight_count + 11 * history**2 + 8 * history

    # It can never remember more steps than it takes.
    wanted = min(options.history_size, max(options.max_iterations, 1))
    sizes = range(1, min(wanted, _NO_LIMIT) + 1)
    fitting = bisect.bisect_right(sizes, _NO_LIMIT, key=workspace)
    if not fitting:
        raise ValueError(
            f"SciPy's L-BFGS cannot move {weight_count:,} weights. Freeze all but 300 million."
        )
    if fitting < wanted:
        warnings.warn(
            f"For {weight_count:,} weights, SciPy can remember only {fitting} steps, and not the "
            f"{options.history_size} of history_size. It may need more iterations.",
            stacklevel=2,
        )
    return fitting


def _uphill_from(best: Evaluation, position: Vector) -> Evaluation:
    """Stands in for a NaN, on which SciPy's line search fails. From this it steps back."""
    rise = abs(float(best.gradient @ (position - best.position)))
    return Evaluation(position, best.loss + rise, -best.gradient, best.dtype)


def _import_scipy() -> ModuleType:
    try:
        return import_module("scipy.optimize")
    except ImportError as error:
        raise ImportError("L-BFGS needs SciPy. Run: pip install scipy") from error
