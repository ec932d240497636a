"""The loss of all samples at once, as a sum over batches.

Keras divides a compiled loss by something that depends on the batch: its rows, its unmasked steps
or its sample weights. So a batch's compiled loss counts by its share of that divisor. All that is
in `model.losses` counts by its share of the rows, so a weight's regularizer counts once in all.
"""

import functools

import numpy as np

from tfa_optreg import ops
from tfa_optreg.hosts.gradients.base import LossAndGradients
from tfa_optreg.ops import Array
from tfa_optreg.training.lbfgs.model_loss import ModelLoss
from tfa_optreg.training.lbfgs.objective import ROUNDING, Evaluation, Objective
from tfa_optreg.training.lbfgs.samples import Samples, leaves
from tfa_optreg.training.lbfgs.weights import Vector, Weights

_WEIGHTED_MEAN = "mean_with_sample_weight"


def objective_for(
    loss: ModelLoss, weights: Weights, samples: Samples, batch_size: int | None
) -> Objective:
    """Raises if the batches would not sum to the loss of all samples."""
    is_one_batch = batch_size is None or batch_size >= samples.size
    loss.check_stateful_layers(samples, is_one_batch)
    if batch_size is None or is_one_batch:
        function = weights.differentiator.with_gradients(loss.of)
        tensors = loss.as_tensors(samples, weights.widest_dtype)
        return Objective(weights, function, [(tensors,)], loss.present_state())
    sums = _Sums(loss, weights, _reduction_of(loss, samples))
    objective = sums.over(samples.in_batches(batch_size))

    # What a layer or compute_loss does with its batch cannot be read, so it is tried out.
    shuffled = samples.rows(np.random.default_rng(0).permutation(samples.size))
    other_size = 2 if batch_size == 1 else batch_size // 2
    other_objective = sums.over(shuffled.in_batches(other_size))
    _check_agreement(objective, other_objective, is_mixed=bool(loss.narrow_layers()))
    return objective


def _reduction_of(loss: ModelLoss, samples: Samples) -> str:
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

    def __init__(self, loss: ModelLoss, weights: Weights, reduction: str) -> None:
        self._loss = loss
        self._weights = weights
        self._reduction = reduction
        self._state = loss.present_state()
        self._function = weights.differentiator.with_gradients(self._part_of_the_whole)

    def over(self, batches: list[Samples]) -> Objective:
        sizes = np.array([batch.size for batch in batches])
        row_shares = sizes / sizes.sum()
        tensors = self._loss.as_tensors(batches, self._weights.widest_dtype)
        loss_shares = self._loss_shares(tensors, row_shares)
        shares = list(np.stack([loss_shares, row_shares], axis=1))
        share_tensors = self._loss.as_tensors(shares, self._weights.widest_dtype)
        terms = list(zip(tensors, share_tensors, strict=True))
        return Objective(self._weights, self._function, terms, self._state)

    def _part_of_the_whole(self, batch: Samples, shares: Array) -> Array:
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

    def _loss_shares(self, batches: list[Samples], row_shares: np.ndarray) -> np.ndarray:
        if self._reduction == "sum":
            return np.ones_like(row_shares)
        if not self._loss.compiled_losses:
            return row_shares
        to_numpy = self._weights.differentiator.runtime.numpy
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

        def divisor(batch: Samples) -> Array:
            output = leaves(self._loss.model(batch.x, training=False))[0]
            is_weighted = self._reduction == _WEIGHTED_MEAN
            return count(output, output, leaves(batch.sample_weight)[0] if is_weighted else None)

        return self._weights.differentiator.with_gradients(divisor)


def _check_agreement(objective: Objective, other_objective: Objective, is_mixed: bool) -> None:
    original = objective.weights.read()
    try:
        one = objective.at(_nearby(original))
        if not one.is_finite:
            one = objective.at(original)
        other = other_objective.at(one.position)
    finally:
        objective.weights.write(original)
    if _differ(one, other, ROUNDING["mixed" if is_mixed else one.dtype]):
        raise ValueError(
            "This model's loss depends on how the samples are divided, so batches would not sum "
            f"to the loss of them all: two divisions gave {one.loss:.8g} and {other.loss:.8g}, "
            "or different gradients. Pass batch_size=None. The cause may be an add_loss, "
            "activity regularizer or compute_loss that is no mean over samples, outputs with "
            "different masks or sample weights, a wholly masked batch, ignore_class, a loss that "
            "compares samples, or a random layer."
        )


def _nearby(position: Vector) -> Vector:
    """At a minimum the gradient is all rounding, and at zero weights a faulty term may vanish."""
    noise = np.random.default_rng(0).uniform(-0.1, 0.1, position.shape)
    return np.where(position == 0, np.abs(noise), position * (1 + noise))


def _differ(one: Evaluation, other: Evaluation, rounding: float) -> bool:
    if not (one.is_finite and other.is_finite):
        return one.is_finite != other.is_finite  # If neither is, the search reports that.
    gradient_gap = np.linalg.norm(one.gradient - other.gradient)
    gradients_differ = gradient_gap > rounding * np.linalg.norm(one.gradient)
    losses_differ = abs(one.loss - other.loss) > rounding * abs(one.loss)
    return bool(gradients_differ or losses_differ)
