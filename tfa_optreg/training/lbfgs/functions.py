"""`minimize` and `fit_lbfgs`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.checks import Period, clean
from tfa_optreg.hosts import holders
from tfa_optreg.hosts.internals import is_ours, stepper_of
from tfa_optreg.hosts.stock import StockNode
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Model, Variable, is_function
from tfa_optreg.state.listing import Purpose
from tfa_optreg.training.lbfgs import batches
from tfa_optreg.training.lbfgs.model_loss import ModelLoss
from tfa_optreg.training.lbfgs.objective import Objective
from tfa_optreg.training.lbfgs.result import LbfgsResult
from tfa_optreg.training.lbfgs.samples import Nested, Samples, clean_samples
from tfa_optreg.training.lbfgs.search import Search, SearchOptions
from tfa_optreg.training.lbfgs.weights import Weights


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
    search = Search(SearchOptions.checked(max_iterations, tolerance, history_size, verbose))
    if not is_function(loss):
        raise TypeError(f"loss must be a function without arguments. Received: loss={loss!r}")
    weights = Weights(variables, clean("run_eagerly", run_eagerly, bool))
    function = weights.differentiator.with_gradients(loss, must_depend=True)
    try:
        reason = search.run(Objective(weights, function, terms=[()]))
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
    search = Search(SearchOptions.checked(max_iterations, tolerance, history_size, verbose))
    batch_size = clean("batch_size", batch_size, Period | None)
    loss = ModelLoss(model)
    run_eagerly = clean("run_eagerly", run_eagerly, bool) or loss.runs_eagerly
    samples = clean_samples(Samples(x, y, sample_weight), loss.host.runtime.numpy)
    loss.check_targets(samples)
    loss.host.sync(model)
    try:
        with loss.keeping_state():
            loss.build(samples)
        with loss.keeping_state(), loss.without_mixed_precision():
            weights = Weights(model.trainable_variables, run_eagerly)
            loss.check_precision()
            loss.warn_of_lost_precision()
            objective = batches.objective_for(loss, weights, samples, batch_size)
            with _restarting_stock_averages(model, weights):
                reason = search.run(objective)
    except KeyboardInterrupt:
        reason = "interrupted"
    return search.finish(reason)


@contextlib.contextmanager
def _restarting_stock_averages(model: Model, weights: Weights) -> Iterator[None]:
    """Keras's own `use_ema` would pull the weights back. Ours notices their change by itself."""
    at_start = weights.read()
    try:
        yield
    finally:
        if not np.array_equal(weights.read(), at_start):
            for node in _stock_nodes_with_averages(model):
                for average in node.ema_averages():
                    if average.owner is not None and average.owner.trainable:
                        node.runtime.fill(average.variable, average.owner)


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
