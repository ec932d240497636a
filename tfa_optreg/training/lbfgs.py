"""Full-batch minimization by SciPy's L-BFGS-B: `minimize` and `fit_lbfgs`.

A search drives SciPy on an objective, which is a loss and its gradient as a function of one vector.
For a model, the objective is a sum with one term for each batch.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from tfa_optreg import backends, hosts, ops
from tfa_optreg.backends.base import LossAndGradients, LossFunction
from tfa_optreg.checks import Count, NonNegative, Period, clean
from tfa_optreg.hosts import holders
from tfa_optreg.hosts.facade import is_ours, stepper_of
from tfa_optreg.hosts.stock import StockNode
from tfa_optreg.ops import Array
from tfa_optreg.ops.libraries import library_of
from tfa_optreg.parts.paths import path_of
from tfa_optreg.protocols import Model, Variable, is_function, is_variable, metric_variables
from tfa_optreg.step import outside_changes
from tfa_optreg.step.param import widest
from tfa_optreg.step.state import Purpose
from tfa_optreg.training import forward

# An array or None, or lists, tuples and dicts of them, as Keras takes inputs and losses.
Nested: TypeAlias = Any


Reason: TypeAlias = Literal["converged", "max_iterations", "stalled", "not_finite", "interrupted"]


@dataclasses.dataclass(frozen=True)
class LbfgsResult:
    """What `minimize` and `fit_lbfgs` return.

    Attributes:
        loss: The loss of the weights that are now in place, which is the lowest that was seen.
        losses: The loss at the start, and the lowest so far after each iteration. It is empty,
            and `loss` is NaN, if an interrupt came before the first loss was known.
        iterations: How many iterations were completed.
        evaluations: How often the search computed the whole loss and its gradient.
        reason: Why it stopped: "converged", "max_iterations", "stalled", "not_finite" or
            "interrupted".
    """

    loss: float
    losses: np.ndarray = dataclasses.field(repr=False)
    iterations: int
    evaluations: int
    reason: Reason


def minimize(
    loss: Callable[[], Array],
    variables: Variable | Iterable[Variable],
    *,
    max_iterations: int = 1000,
    tolerance: float = 1e-9,
    history_size: int = 20,
    run_eagerly: bool = False,
    verbose: int = 1,
) -> LbfgsResult:
    """Minimizes a function of some variables by L-BFGS. It needs SciPy.

    The best values are left in the variables, also after a NaN, an interrupt or an exception.

    Args:
        loss: A function without arguments, which computes one number from the variables. It may
            take derivatives itself. It must give the same number for the same values, or it is
            refused.
        variables: The trainable float32 or float64 variables to move, of Keras or TensorFlow.
        max_iterations: The most iterations to take. Each evaluates the loss at least once.
        tolerance: It stops once ten iterations have lowered the loss by no more than this
            fraction of it. With 0 it goes on for as long as the loss falls.
        history_size: How many past steps estimate the curvature. Each takes 16 bytes a weight.
        run_eagerly: Whether to call `loss` as it is, without `tf.function` or `jax.jit`.
        verbose: 0 prints nothing, 1 a line now and then, and 2 a line for each iteration.

    Returns:
        An `LbfgsResult`, with the best `loss`, all `losses` and the `reason` for stopping.

    Example:
        result = tfa.minimize(lambda: keras.ops.mean((model(x) - y) ** 2), model.trainable_weights)
    """
    search = _Search(_SearchOptions.checked(max_iterations, tolerance, history_size, verbose))
    if not is_function(loss):
        raise TypeError(f"loss must be a function without arguments. Received: loss={loss!r}")
    weights = _Weights(variables, clean("run_eagerly", run_eagerly, bool))
    function = weights.with_gradients(loss, must_depend=True)
    try:
        reason = search.run(_Objective(weights, function, terms=[()]))
    except KeyboardInterrupt:
        reason = "interrupted"
    return search.finish(reason)


def fit_lbfgs(
    model: Model,
    x: Nested,
    y: Nested = None,
    *,
    sample_weight: Nested = None,
    batch_size: int | None = None,
    max_iterations: int = 1000,
    tolerance: float = 1e-9,
    history_size: int = 20,
    run_eagerly: bool = False,
    verbose: int = 1,
) -> LbfgsResult:
    """Trains a compiled model by L-BFGS, on the loss of all samples at once. It needs SciPy.

    The loss is that of `evaluate`, so dropout and batch normalization run in inference mode. The
    best weights are left in place, also after a NaN, an interrupt or an exception. The model's
    optimizer takes no step, and any averages that it keeps go on from the new weights.

    Args:
        model: A compiled Keras model.
        x: The inputs: an array, or a list or dict of arrays.
        y: The targets, likewise. None if `add_loss` or `compute_loss` needs none.
        sample_weight: The samples' weights, as for `fit`.
        batch_size: How many samples go through the model at a time. It saves memory, and does
            not change the loss. None means all at once.
        max_iterations: The most iterations to take. Each goes through the samples at least once.
        tolerance: As for `minimize`.
        history_size: As for `minimize`.
        run_eagerly: True turns compiling off, as does the model's own `run_eagerly`.
        verbose: As for `minimize`.

    Returns:
        An `LbfgsResult`, with the best `loss`, all `losses` and the `reason` for stopping.

    Example:
        result = tfa.fit_lbfgs(model, x, y, batch_size=4096, max_iterations=500)
    """
    search = _Search(_SearchOptions.checked(max_iterations, tolerance, history_size, verbose))
    batch_size = clean("batch_size", batch_size, Period | None)
    loss = _ModelLoss(model)
    run_eagerly = clean("run_eagerly", run_eagerly, bool) or loss.runs_eagerly
    samples = _clean_samples(_Samples(x, y, sample_weight), loss.host.backend.numpy)
    loss.check_targets(samples)
    loss.host.sync(model)
    try:
        with loss.keeping_state():
            loss.build(samples)
        with loss.keeping_state(), loss.without_mixed_precision():
            weights = _Weights(model.trainable_variables, run_eagerly)
            loss.check_precision()
            loss.warn_of_lost_precision()
            objective = _objective_for(loss, weights, samples, batch_size)
            with _restarting_stock_averages(model, weights):
                reason = search.run(objective)
    except KeyboardInterrupt:
        reason = "interrupted"
    return search.finish(reason)


@contextlib.contextmanager
def _restarting_stock_averages(model: Model, weights: _Weights) -> Iterator[None]:
    """Keras's own `use_ema` would pull the weights back. Ours notices their change by itself."""
    at_start = weights.read()
    try:
        yield
    finally:
        if not np.array_equal(weights.read(), at_start):
            for node in _stock_nodes_with_averages(model):
                for average in node.ema_averages():
                    if average.owner is not None and average.owner.trainable:
                        node.backend.fill(average.variable, average.owner)


def _stock_nodes_with_averages(model: Model) -> Iterator[StockNode]:
    for optimizer in holders.optimizers_of(model):
        if is_ours(optimizer):
            tree = stepper_of(optimizer).tree()
            yield from (node for node in tree if isinstance(node, StockNode))
        elif getattr(optimizer, "use_ema", False):
            node = StockNode(optimizer, hosts.of_model(model))
            is_built = any(each.purpose is Purpose.SLOT for each in node.state_variables())
            if is_built:
                node.build(model.trainable_variables)  # This only tells whose averages they are.
                yield node


# The search


# The tolerance is for the fall over this many iterations, since a single one may gain very little.
_WINDOW = 10

# The highest limit that SciPy takes, and the most numbers that it can index in its workspace.
_NO_LIMIT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class _SearchOptions:
    max_iterations: int
    tolerance: float
    history_size: int
    verbose: int

    @classmethod
    def checked(
        cls, max_iterations: int, tolerance: float, history_size: int, verbose: int
    ) -> _SearchOptions:
        level = int(verbose) if isinstance(verbose, bool) else verbose
        return cls(
            max_iterations=clean("max_iterations", max_iterations, Count),
            tolerance=clean("tolerance", tolerance, NonNegative),
            history_size=clean("history_size", history_size, Period),
            verbose=clean("verbose", level, Literal[0, 1, 2]),
        )


class _Finished(Exception):
    """Ends SciPy's loop from inside."""


class _Search:
    """One run of SciPy. It keeps the best position, and decides when and why to stop."""

    _objective: _Objective
    _first: _Evaluation
    _best: _Evaluation

    def __init__(self, options: _SearchOptions) -> None:
        self._scipy = _import_scipy()
        self._options = options
        self._progress = _Progress(options.verbose, options.max_iterations)
        self._losses: list[float] = []
        self._evaluations = 0
        self._last_non_finite_iteration = -math.inf

    def run(self, objective: _Objective) -> Reason:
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

    def _descend(self, original: _Vector) -> None:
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
        if again.is_finite and gap > _ROUNDING[first.dtype] * abs(first.loss):
            self._losses.clear()  # So the variables go back to where they were.
            raise ValueError(
                f"L-BFGS needs one loss for the same weights, but got {first.loss:.8g} and then "
                f"{again.loss:.8g}. Draw any random numbers outside the loss, call layers with "
                "training=False, and reset a stateful RNN at the start of the loss."
            )

    def _run_scipy(self, lower: _Vector | None, history_size: int) -> None:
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

    def _evaluate(self, position: _Vector) -> _Evaluation:
        evaluation = self._objective.at(position)
        self._evaluations += 1
        return evaluation

    # What SciPy calls

    def _answer(self, position: _Vector) -> tuple[float, _Vector]:
        is_known = np.array_equal(position, self._best.position)
        evaluation = self._best if is_known else self._evaluate(position)
        if not evaluation.is_finite:
            self._last_non_finite_iteration = self._iterations()
            evaluation = _uphill_from(self._best, position)
        elif evaluation.loss < self._best.loss:
            self._best = evaluation
        return self._scaled(evaluation)

    def _scaled(self, evaluation: _Evaluation) -> tuple[float, _Vector]:
        """SciPy's first direction is (x - gradient) - x, which would be 0 for a tiny gradient."""
        # Scaling by a power of two rounds nothing.
        _, exponent = math.frexp(np.abs(self._first.gradient).max())
        return np.ldexp(evaluation.loss, -exponent), np.ldexp(evaluation.gradient, -exponent)

    def _end_iteration(self, _: _Vector) -> None:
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


def _history_that_fits(options: _SearchOptions, weight_count: int) -> int:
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


def _uphill_from(best: _Evaluation, position: _Vector) -> _Evaluation:
    """Stands in for a NaN, on which SciPy's line search fails. From this it steps back."""
    rise = abs(float(best.gradient @ (position - best.position)))
    return _Evaluation(position, best.loss + rise, -best.gradient, best.dtype)


def _import_scipy() -> ModuleType:
    try:
        return import_module("scipy.optimize")
    except ImportError as error:
        raise ImportError("L-BFGS needs SciPy. Run: pip install scipy") from error


_LONGEST_SILENCE = 100


class _Progress:
    """What `verbose` prints."""

    def __init__(self, verbose: int, max_iterations: int) -> None:
        self._verbose = verbose
        self._max_iterations = max_iterations
        a_tenth = max(max_iterations // 10, 1)
        self._interval = 1 if verbose == 2 else min(a_tenth, _LONGEST_SILENCE)

    def show_iteration(self, iteration: int, loss: float) -> None:
        if iteration % self._interval == 0:
            self._show(f"Iteration {iteration}/{self._max_iterations} - loss: {loss:.6e}")

    def show_end(self, result: LbfgsResult) -> None:
        self._show(
            f"Stopped ({result.reason}) after {result.iterations} iterations "
            f"and {result.evaluations} evaluations - loss: {result.loss:.6e}"
        )

    def _show(self, line: str) -> None:
        if self._verbose:
            print(line, flush=True)


# The objective


# What the loss function is given for one term of a sum.
_Term: TypeAlias = tuple[Array, ...]

# The relative difference between two sums that rounding may explain.
_ROUNDING = {"float64": 1e-6, "float32": 1e-4, "mixed": 3e-2}


class _Evaluation(NamedTuple):
    """The loss and the gradient at a position.

    Attributes:
        dtype: The narrowest type among the loss and the variables.
    """

    position: _Vector
    loss: float
    gradient: _Vector
    dtype: str

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss) and np.isfinite(self.gradient).all())


class _Objective:
    """The sum of a function over some terms. It is summed in float64.

    Each evaluation starts from `state`, which holds whatever else the function may write.
    """

    def __init__(
        self,
        weights: _Weights,
        function: LossAndGradients,
        terms: Sequence[_Term],
        state: forward.Snapshot | None = None,
    ) -> None:
        self.weights = weights
        self._function = function
        self._terms = terms
        self._state = state

    def at(self, position: _Vector) -> _Evaluation:
        """It leaves the variables at that position."""
        if self._state is not None:
            self._state.restore()
        self.weights.write(position)
        total_loss = 0.0
        total_gradient = np.zeros_like(position)
        for term in self._terms:
            loss, gradients = self._function(*term)
            total_loss += float(self.weights.backend.numpy(loss))
            with np.errstate(invalid="ignore"):  # The search deals with inf - inf.
                total_gradient += self.weights.joined(gradients)
        dtypes = self.weights.dtypes | {ops.dtype(loss)}
        dtype = "float64" if dtypes == {"float64"} else "float32"
        return _Evaluation(position.copy(), total_loss, total_gradient, dtype)

    def warn_of_a_poor_start(self, start: _Evaluation) -> None:
        if self.weights.dtypes == {"float64"} and start.dtype != "float64":
            warnings.warn(
                "The variables are float64, but the loss is not, so it has float32's precision at "
                'best. Call keras.backend.set_floatx("float64") before making the model.',
                stacklevel=2,
            )
        if start.loss != 0 and not start.gradient.any():
            warnings.warn(
                "The gradient is zero at the start, so nothing will move. Unless this is the "
                "minimum, start from other weights.",
                stacklevel=2,
            )


# The variables, as the one vector that SciPy moves


# One float64 for each element of each variable.
_Vector: TypeAlias = np.ndarray


class _Weights:
    """The variables to be moved.

    Attributes:
        backend: That of these variables.
        dtypes: The names of their types.
    """

    def __init__(self, variables: Variable | Iterable[Variable], run_eagerly: bool) -> None:
        self.variables = _clean_variables(variables)
        self.backend = backends.of_variables(self.variables)
        self.backend.check_can_differentiate(self.variables)
        self._run_eagerly = run_eagerly
        self.dtypes = {ops.dtype(variable) for variable in self.variables}
        self._sizes = [math.prod(ops.shape(variable)) for variable in self.variables]

    def with_gradients(self, loss: LossFunction, must_depend: bool = False) -> LossAndGradients:
        """See `Backend.with_gradients`."""
        return self.backend.with_gradients(loss, self.variables, self._run_eagerly, must_depend)

    @property
    def widest_dtype(self) -> str:
        return widest(self.dtypes)

    def joined(self, arrays: Sequence[Array]) -> _Vector:
        """One array for each variable, such as its gradient, as a vector."""
        parts = [self.backend.numpy(array).ravel() for array in arrays]
        return np.concatenate(parts, dtype=np.float64)

    def read(self) -> _Vector:
        return self.joined(self.variables)

    def write(self, vector: _Vector) -> None:
        parts = np.split(vector, np.cumsum(self._sizes)[:-1])
        for variable, part in zip(self.variables, parts, strict=True):
            variable.assign(part.reshape(ops.shape(variable)).astype(ops.dtype(variable)))

    def lower_bounds(self) -> _Vector | None:
        """Zero where a variable has the constraint `NonNeg`. None if no variable has it."""
        bounds = [0.0 if _is_non_negative(variable) else -np.inf for variable in self.variables]
        return np.repeat(bounds, self._sizes) if 0.0 in bounds else None


def _clean_variables(variables: Variable | Iterable[Variable]) -> list[Variable]:
    """Each variable once, since the copies of a repeated one would move apart."""
    given: Array = variables
    is_collection = isinstance(given, Iterable) and not is_variable(given)
    listed = list(given) if is_collection else [given]
    if not listed:
        raise ValueError("There are no variables to train. Is the model built, and not frozen?")
    for variable in listed:
        _check_variable(variable)
    return list({id(variable): variable for variable in listed}.values())


def _check_variable(variable: Variable) -> None:
    if not is_variable(variable):
        raise TypeError(
            f"variables must be a list of Keras or TensorFlow variables. Received: {variable!r}"
        )
    path = path_of(variable)
    if not variable.trainable:
        raise ValueError(
            f"The variable {path} is not trainable. Pass only those that are, "
            "such as model.trainable_variables."
        )
    if ops.dtype(variable) not in ("float32", "float64"):
        raise ValueError(
            f"L-BFGS needs float32 or float64 variables. Received: {path} in {ops.dtype(variable)}"
        )
    constraint = getattr(variable, "constraint", None)
    if constraint is not None and not _is_non_negative(variable):
        raise ValueError(
            f"L-BFGS can keep no constraint but NonNeg, and {path} has {constraint!r}. "
            "Replace it with a penalty, or freeze the variable."
        )


def _is_non_negative(variable: Variable) -> bool:
    cls = type(getattr(variable, "constraint", None))
    return cls.__name__ == "NonNeg" and cls.__module__.startswith(("keras.", "tf_keras."))


# A compiled model's loss


class _CompiledModel(Model, Protocol):
    dtype: str
    loss: Nested
    losses: list[Array]
    run_eagerly: bool

    def __call__(self, inputs: Nested, /, *, training: bool) -> Nested: ...

    def compute_loss(self, *args: Any, **kwargs: Any) -> Array: ...

    def reset_metrics(self) -> None: ...


class _ModelLoss:
    """The loss that `evaluate` reports for one batch.

    Attributes:
        compiled_losses: The names, functions and objects that `compile` was given as `loss`.
    """

    def __init__(self, model: Model) -> None:
        self.host = hosts.of_model(model)
        is_compiled = getattr(model, "compiled", getattr(model, "optimizer", None) is not None)
        if not is_compiled:
            raise ValueError("Compile the model first.")
        strategy = getattr(model, "distribute_strategy", None)
        if strategy is not None and strategy.num_replicas_in_sync > 1:
            raise ValueError(
                "fit_lbfgs runs on one device. Copy the weights to a model that is made and "
                "trained outside the strategy's scope."
            )
        self.model = cast(_CompiledModel, model)
        self.compiled_losses = _leaves(getattr(model, "loss", None))
        self._is_custom = not self.host.is_stock(self.model.compute_loss)
        takes_training = "training" in inspect.signature(self.model.compute_loss).parameters
        self._mode = {"training": False} if takes_training else {}
        self._check_train_step()

    def of(self, batch: _Samples) -> Array:
        batch = _mapped(lambda array: array, batch)  # A model may take entries out of its dicts.
        predictions = self.model(batch.x, training=False)
        if not (self.compiled_losses or self._is_custom or self.model.losses):
            raise ValueError("The model has no loss. Pass one to compile, or use add_loss.")
        return self.model.compute_loss(
            batch.x, batch.y, predictions, batch.sample_weight, **self._mode
        )

    def build(self, samples: _Samples) -> None:
        """Makes any missing weights, also of layers that only `compute_loss` calls."""
        if forward.is_built(self.host, self.model):
            return
        layers = self.host.layers(self.model)
        # A stateful RNN takes its number of states from this batch, and then advances them.
        is_stateful = any(getattr(layer, "stateful", False) for layer in layers)
        rows = samples if is_stateful else samples.rows(slice(2))
        known = set(map(id, forward.carried_states(self.host, self.model)))
        state = self.present_state()
        self.of(self.as_tensors(rows, self.model.dtype))
        state.restore()
        for variable in forward.carried_states(self.host, self.model):
            if id(variable) not in known:
                self.host.backend.fill(variable, 0)

    def present_state(self) -> forward.Snapshot:
        """Of what a pass may write, as a stateful RNN does even in inference."""
        return forward.Snapshot(self.host.backend, forward.written(self.host, self.model))

    def as_tensors(self, arrays: Nested, float_dtype: str) -> Nested:
        """Floats take the given type, where `fit` would round them to Keras's `floatx`."""
        library = self.host.library
        is_keras3 = hosts.is_keras3(library)
        convert = library.ops.convert_to_tensor if is_keras3 else library.backend.constant

        def as_tensor(array: np.ndarray) -> Array:
            if array.dtype.kind == "f":
                return convert(array.astype(float_dtype), float_dtype)
            return convert(array.copy(), None if is_keras3 else array.dtype)

        return _mapped(as_tensor, arrays)

    # Settings

    @property
    def runs_eagerly(self) -> bool:
        # On JAX, Keras compiles only what has jit_compile.
        is_on_jax = self.host.library.backend.backend() == "jax"
        return bool(self.model.run_eagerly or (is_on_jax and not self.model.jit_compile))

    def narrow_layers(self) -> list[Any]:
        """Those that compute in 16 bits."""
        layers: list[Any] = self.host.layers(self.model)
        return [layer for layer in layers if layer.compute_dtype in ("float16", "bfloat16")]

    @contextlib.contextmanager
    def without_mixed_precision(self) -> Iterator[None]:
        """A scope in which Keras 3's mixed layers compute in float32. Keras 2's cannot change."""
        narrow = self.narrow_layers() if hosts.is_keras3(self.host.library) else []
        mixed = [layer for layer in narrow if layer.dtype_policy.name.startswith("mixed_")]
        policies = [layer.dtype_policy for layer in mixed]
        try:
            for layer in mixed:
                layer.dtype_policy = "float32"
            yield
        finally:
            for layer, policy in zip(mixed, policies, strict=True):
                layer.dtype_policy = policy

    # Checks

    def _check_train_step(self) -> None:
        if self.host.is_stock(self.model.train_step):
            return
        raise ValueError(
            f"{type(self.model).__name__} has its own train_step, which fit_lbfgs cannot run, so "
            "its loss is unknown. Pass the loss to minimize as a function, or put it into "
            "compute_loss in place of that train_step."
        )

    def check_stateful_layers(self, samples: _Samples, is_one_batch: bool) -> None:
        for state in forward.carried_states(self.host, self.model):
            sequences = ops.shape(state)[0]
            if samples.size != sequences or not is_one_batch:
                raise ValueError(
                    "No gradient passes through the states that a stateful RNN carries from batch "
                    f"to batch, so fit_lbfgs needs exactly one batch of {sequences} samples, and "
                    "batch_size=None. Join each sequence's parts along the time axis. "
                    f"Received {samples.size} samples."
                )

    def check_precision(self) -> None:
        """L-BFGS would stop early on so rough a loss, and it scales no loss."""
        trained = [layer.name for layer in self.narrow_layers() if layer.trainable_weights]
        if trained:
            raise ValueError(
                f"The layer {trained[-1]} computes in 16 bits, which is too rough for L-BFGS. "
                "Copy the weights to a model that is made with the policy float32."
            )

    def check_targets(self, samples: _Samples) -> None:
        if self._is_custom:
            return
        if self.compiled_losses and samples.y is None:
            raise ValueError("The model was compiled with a loss, which needs y. Received: y=None")
        if not self.compiled_losses and _leaves([samples.y, samples.sample_weight]):
            raise ValueError(
                "The model was compiled without a loss, so y and sample_weight would be ignored."
            )

    def warn_of_lost_precision(self) -> None:
        is_wide = {ops.dtype(each) for each in self.model.trainable_variables} == {"float64"}
        for loss in self.compiled_losses:
            if is_wide and getattr(loss, "dtype", "float64") != "float64":
                warnings.warn(
                    f"The variables are float64, but the loss {loss.name} computes in "
                    f'{loss.dtype}. Call keras.backend.set_floatx("float64") before making it.',
                    stacklevel=3,
                )

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        """A scope at whose end the metrics and the untrained variables are as they were."""
        of_metrics = metric_variables(self.model)
        seeds = forward.seeds(self.host, self.model)
        variables = forward.written(self.host, self.model) + seeds + of_metrics
        values = [self.host.backend.numpy(variable) for variable in variables]
        try:
            yield
        finally:
            self.model.reset_metrics()  # For those that the first loss has made.
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)


# The loss of all samples at once, as a sum over batches
#
# Keras divides a compiled loss by something that depends on the batch: its rows, its unmasked steps
# or its sample weights. So a batch's compiled loss counts by its share of that divisor. All that is
# in `model.losses` counts by its share of the rows, so a weight's regularizer counts once in all.


_WEIGHTED_MEAN = "mean_with_sample_weight"


def _objective_for(
    loss: _ModelLoss, weights: _Weights, samples: _Samples, batch_size: int | None
) -> _Objective:
    """Raises if the batches would not sum to the loss of all samples."""
    is_one_batch = batch_size is None or batch_size >= samples.size
    loss.check_stateful_layers(samples, is_one_batch)
    if batch_size is None or is_one_batch:
        function = weights.with_gradients(loss.of)
        tensors = loss.as_tensors(samples, weights.widest_dtype)
        return _Objective(weights, function, [(tensors,)], loss.present_state())
    sums = _Sums(loss, weights, _reduction_of(loss, samples))
    objective = sums.over(samples.in_batches(batch_size))

    # What a layer or compute_loss does with its batch cannot be read, so it is tried out.
    shuffled = samples.rows(np.random.default_rng(0).permutation(samples.size))
    other_size = 2 if batch_size == 1 else batch_size // 2
    other_objective = sums.over(shuffled.in_batches(other_size))
    _check_agreement(objective, other_objective, is_mixed=bool(loss.narrow_layers()))
    return objective


def _reduction_of(loss: _ModelLoss, samples: _Samples) -> str:
    reductions = set()
    for compiled in loss.compiled_losses:
        reduction = getattr(compiled, "reduction", "mean")
        is_weighted = reduction == _WEIGHTED_MEAN and samples.sample_weight is not None
        is_plain_mean = reduction != "sum" and not is_weighted
        reductions.add("mean" if is_plain_mean else reduction)
    if len(reductions) > 1:
        raise ValueError(
            "Losses with different reductions cannot be summed over batches. "
            f"Pass batch_size=None. Received the reductions {sorted(reductions)}"
        )
    return reductions.pop() if reductions else "mean"


class _Sums:
    """Makes the objective for any division of the samples. All share their compiled functions."""

    def __init__(self, loss: _ModelLoss, weights: _Weights, reduction: str) -> None:
        self._loss = loss
        self._weights = weights
        self._reduction = reduction
        self._state = loss.present_state()
        self._function = weights.with_gradients(self._part_of_the_whole)

    def over(self, batches: list[_Samples]) -> _Objective:
        sizes = np.array([batch.size for batch in batches])
        row_shares = sizes / sizes.sum()
        tensors = self._loss.as_tensors(batches, self._weights.widest_dtype)
        loss_shares = self._loss_shares(tensors, row_shares)
        shares = list(np.stack([loss_shares, row_shares], axis=1))
        share_tensors = self._loss.as_tensors(shares, self._weights.widest_dtype)
        terms = list(zip(tensors, share_tensors, strict=True))
        return _Objective(self._weights, self._function, terms, self._state)

    def _part_of_the_whole(self, batch: _Samples, shares: Array) -> Array:
        batch_loss = self._loss.of(batch)
        dtype = ops.dtype(batch_loss)
        shares = ops.cast(shares, dtype)
        loss_share, row_share = shares[0], shares[1]
        part = loss_share * batch_loss
        for added in self._loss.model.losses:
            penalty = ops.cast(ops.sum(added), dtype)
            # The batch's loss holds the penalty too, so `part` already has `loss_share` of it.
            part = part + (row_share - loss_share) * penalty
        return part

    def _loss_shares(self, batches: list[_Samples], row_shares: np.ndarray) -> np.ndarray:
        if self._reduction == "sum":
            return np.ones_like(row_shares)
        if not self._loss.compiled_losses:
            return row_shares
        to_numpy = self._weights.backend.numpy
        divisors = np.array([float(to_numpy(self._divisor(batch)[0])) for batch in batches])
        return divisors / divisors.sum() if divisors.sum() else row_shares

    @functools.cached_property
    def _divisor(self) -> LossAndGradients:
        """A loss of 1 everywhere, summed by Keras, which alone can read an output's mask.

        Its gradients go unused. `with_gradients` is what runs a model on every backend.
        """

        class Ones(self._loss.host.library.losses.Loss):  # type: ignore[name-defined]
            def call(self, _: Array, output: Array) -> Array:
                has_features = len(ops.shape(output)) > 1
                return ops.ones_like(output[..., 0] if has_features else output)

        count = Ones(name="ones", reduction="sum")

        def divisor(batch: _Samples) -> Array:
            output = _leaves(self._loss.model(batch.x, training=False))[0]
            is_weighted = self._reduction == _WEIGHTED_MEAN
            return count(output, output, _leaves(batch.sample_weight)[0] if is_weighted else None)

        return self._weights.with_gradients(divisor)


def _check_agreement(objective: _Objective, other_objective: _Objective, is_mixed: bool) -> None:
    original = objective.weights.read()
    try:
        one = objective.at(_nearby(original))
        if not one.is_finite:
            one = objective.at(original)
        other = other_objective.at(one.position)
    finally:
        objective.weights.write(original)
    if _differ(one, other, _ROUNDING["mixed" if is_mixed else one.dtype]):
        raise ValueError(
            "This model's loss depends on how the samples are divided, so batches would not sum "
            f"to the loss of them all: two divisions gave {one.loss:.8g} and {other.loss:.8g}, "
            "or different gradients. Pass batch_size=None. The cause may be an add_loss, "
            "activity regularizer or compute_loss that is no mean over samples, outputs with "
            "different masks or sample weights, a wholly masked batch, ignore_class, a loss that "
            "compares samples, or a random layer."
        )


def _nearby(position: _Vector) -> _Vector:
    """At a minimum the gradient is all rounding, and at zero weights a faulty term may vanish."""
    noise = np.random.default_rng(0).uniform(-0.1, 0.1, position.shape)
    return np.where(position == 0, np.abs(noise), position * (1 + noise))


def _differ(one: _Evaluation, other: _Evaluation, rounding: float) -> bool:
    if not (one.is_finite and other.is_finite):
        return one.is_finite != other.is_finite  # If neither is, the search reports that.
    gradient_gap = np.linalg.norm(one.gradient - other.gradient)
    gradients_differ = gradient_gap > rounding * np.linalg.norm(one.gradient)
    losses_differ = abs(one.loss - other.loss) > rounding * abs(one.loss)
    return bool(gradients_differ or losses_differ)


# The samples


def _leaves(nested: Nested) -> list[Array]:
    """All that is in it, but for None."""
    if isinstance(nested, Mapping):
        return _leaves([nested[key] for key in sorted(nested)])
    if isinstance(nested, list | tuple):
        return [leaf for part in nested for leaf in _leaves(part)]
    return [] if nested is None else [nested]


def _mapped(function: Callable[[Array], Array], nested: Nested) -> Nested:
    if isinstance(nested, Mapping):
        return {key: _mapped(function, part) for key, part in nested.items()}
    if isinstance(nested, list | tuple):
        parts = [_mapped(function, part) for part in nested]
        is_named_tuple = hasattr(nested, "_fields")
        return type(nested)(*parts) if is_named_tuple else type(nested)(parts)
    return None if nested is None else function(nested)


class _Samples(NamedTuple):
    """Each array has one row for each sample."""

    x: Nested
    y: Nested
    sample_weight: Nested

    @property
    def size(self) -> int:
        return len(_leaves(self.x)[0])

    def rows(self, chosen: slice | np.ndarray) -> _Samples:
        return _mapped(lambda array: array[chosen], self)

    def in_batches(self, batch_size: int) -> list[_Samples]:
        starts = range(0, self.size, batch_size)
        return [self.rows(slice(start, start + batch_size)) for start in starts]


def _clean_samples(given: _Samples, to_numpy: Callable[[Array], np.ndarray]) -> _Samples:
    """The same as NumPy arrays. Raises unless all have one and the same number of rows."""
    for name, nested in zip(given._fields, given, strict=True):
        for leaf in _leaves(nested):
            if not hasattr(leaf, "__array__") or not getattr(leaf, "shape", ()):
                raise TypeError(
                    f"{name} must be a dense array with a row for each sample, or a list or dict "
                    f"of such arrays. Received a {type(leaf).__name__} in {name}"
                )
    samples = _mapped(lambda leaf: _as_numpy(leaf, to_numpy), given)
    sizes = _mapped(len, samples)
    if not any(_leaves(sizes.x)) or len(set(_leaves(sizes))) != 1:
        raise ValueError(
            "All arrays must have the same number of rows, and at least one. "
            f"Received these numbers: x={sizes.x}, y={sizes.y}, sample_weight={sizes.sample_weight}"
        )
    return samples


def _as_numpy(array: Array, to_numpy: Callable[[Array], np.ndarray]) -> np.ndarray:
    return np.asarray(array) if library_of(array) is np else to_numpy(array)
