"""What a TrainingReport keeps of a run. Its size is bounded, however long the run is."""

import collections
import dataclasses
import math
import statistics
from typing import NamedTuple

import numpy as np

from tfa_optreg.training.watching import Place

MOST_SAMPLES = 256
_WIDEST_FIRST_GAP = 160
_LOSSES_IN_A_MEDIAN = 160


class Sample(NamedTuple):
    """One step, with a number for each layer in each array. Gradients are NaN if not measured.

    Attributes:
        weights: Their norms.
        gradients: Their norms.
        of_vectors: The same for biases and norms alone, which shows what flows back to a layer.
        moves: The norm of a step over that of the weights.
    """

    position: int
    weights: np.ndarray
    gradients: np.ndarray
    of_vectors: np.ndarray
    moves: np.ndarray


class Stretch(NamedTuple):
    """The batches from one sample to the next.

    Attributes:
        position: That of its last batch.
        loss: The median of its latest finite ones.
        highest: Its highest finite loss.
        skip: The position of its worst batch, if the optimizer has skipped any.
        rate: That of the step after it.
    """

    position: int
    loss: float
    highest: float
    skip: int | None
    rate: float


class FirstNaN(NamedTuple):
    """Where a loss or a gradient first was not finite.

    Attributes:
        norms: Those of each layer's gradient in that batch, or else of its weights, if measured.
        has_risen: Whether the loss had exploded before.
        is_exact: False if only the weights have shown it, some time afterwards.
    """

    place: Place
    norms: np.ndarray | None
    has_risen: bool
    is_exact: bool


@dataclasses.dataclass
class Record:
    """The samples of a run, and its losses between them.

    Attributes:
        layers: The names of those that are trained, from the inputs onward.
        rescues: The positions of the latest ones.
        is_auto: Whether Auto trains the model.
    """

    layers: list[str] = dataclasses.field(default_factory=list)
    samples: list[Sample] = dataclasses.field(default_factory=list)
    stretches: list[Stretch] = dataclasses.field(default_factory=list)
    rescues: collections.deque[int] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=MOST_SAMPLES)
    )
    first_loss: float = math.nan
    first_nan: FirstNaN | None = None
    is_auto: bool = False
    _widest_gap: int = _WIDEST_FIRST_GAP
    _losses: collections.deque[float] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_LOSSES_IN_A_MEDIAN)
    )
    _highest: float = -math.inf
    _worst: tuple[float, int] | None = None
    _latest: int = 0

    def gap_after(self, position: int) -> int:
        """The batches until the next sample. Most goes wrong early, so there they are close."""
        return min(max(position // 3, 1), self._widest_gap)

    def add_sample(self, sample: Sample) -> None:
        self.samples.append(sample)
        if len(self.samples) > MOST_SAMPLES:
            self.samples = self.samples[::2]
            self._widest_gap *= 2

    def add_loss(self, position: int, loss: float) -> None:
        self._latest = position
        badness = (loss if math.isfinite(loss) else math.inf, position)
        if self._worst is None or badness[0] > self._worst[0]:
            self._worst = badness
        if math.isfinite(loss):
            self._losses.append(loss)
            self._highest = max(self._highest, loss)
            self.first_loss = loss if math.isnan(self.first_loss) else self.first_loss

    def latest_loss(self) -> float:
        """The last finite one."""
        if self._losses:
            return self._losses[-1]
        return next((s.highest for s in self.stretches[::-1] if math.isfinite(s.highest)), math.nan)

    def end_stretch(self, has_skipped: bool, rate: float) -> None:
        if self._worst is None:
            return
        loss, highest = math.nan, math.nan
        if self._losses:
            loss, highest = statistics.median(self._losses), self._highest
        skip = self._worst[1] if has_skipped else None
        self.stretches.append(Stretch(self._latest, loss, highest, skip, rate))
        self._losses.clear()
        self._highest, self._worst = -math.inf, None
        if len(self.stretches) >= 2 * MOST_SAMPLES:
            self.stretches = list(map(_merged, self.stretches[::2], self.stretches[1::2]))


def _merged(first: Stretch, second: Stretch) -> Stretch:
    highest = float(np.fmax(first.highest, second.highest))
    return second._replace(highest=highest, skip=second.skip if first.skip is None else first.skip)
