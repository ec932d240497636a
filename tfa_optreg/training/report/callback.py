"""Samples a run, one step in many: the weights before and after it, and its log of gradients."""

import collections
import contextlib
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.hosts import hooks
from tfa_optreg.parts.layers import ApiLayer, Branch, tree_of
from tfa_optreg.protocols import Variable
from tfa_optreg.step import measuring
from tfa_optreg.step.node import Node
from tfa_optreg.step.options import SKIPPED_STEPS
from tfa_optreg.step.stepper import RuleStepper
from tfa_optreg.training import forward
from tfa_optreg.training.report import findings, plot
from tfa_optreg.training.report.probe import Probe
from tfa_optreg.training.report.record import FirstNaN, Record, Sample
from tfa_optreg.training.rescue import Rescue
from tfa_optreg.training.watching import LAG, Logs, Place, Watcher, squared_norm

_RISEN = 100.0  # Times the first loss.


class _Opened(NamedTuple):
    """A sample whose step is still to come."""

    position: int
    iterations: int
    weights: dict[Hashable, np.ndarray]


class _Trained(NamedTuple):
    layer: ApiLayer
    path: str
    variables: list[Variable]


class TrainingReport(Watcher):
    """Records each layer's gradient and step through a run, and says what went wrong.

    It takes no arguments. If `fit` has a TensorBoard callback, the figures also go to its
    `log_dir`. A further `fit` of the same model adds to the record.
    """

    def __init__(self) -> None:
        super().__init__()
        self._record = Record()
        self._probe: Probe | None = None
        self._findings: list[str] | None = None

    @property
    def findings(self) -> list[str]:
        """Sentences that name a layer, the cause and what to do. A healthy run has none."""
        if self._findings is None:
            self._findings = findings.of(self._record, self._probe_of_run())
        return list(self._findings)

    def plot(self) -> Any:
        """A matplotlib figure: the loss and the rate, over maps of the layers by time."""
        self._probe_of_run()
        return plot.figure_of(self._record)

    def _probe_of_run(self) -> Probe:
        if self._probe is None:
            raise RuntimeError("Nothing is recorded yet. Pass this callback to fit first.")
        return self._probe

    # Keras's hooks

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self._probe is not None and self._probe.model is not self.model:
            self._record, self._position = Record(), 0
        super().on_train_begin(logs)
        others = [] if self._fit is None else self._fit.callbacks
        self._rescue = next((each for each in others if isinstance(each, Rescue)), None)
        self._seen_rescues = 0
        self._board = hooks.board_writer(self._host.library, others)
        self._opened: _Opened | None = None
        self._next_sample = self._position
        self._layers: list[list[Variable]] = []
        self._epoch_starts: collections.deque[Place] = collections.deque(maxlen=1000)

    def _before_first_batch(self) -> None:
        self._nodes: list[Node] = [node for _, node in self._trainers()]
        self._steppers = [node for node in self._nodes if isinstance(node, RuleStepper)]
        if not self._steppers:
            warnings.warn(
                f"TrainingReport sees the steps of {self._nodes[0].kind}, but not its gradients. "
                'For those, compile with one of tfa_optreg\'s, such as "tfa_optreg>Adam".',
                stacklevel=2,
            )
        self._host.sync(self._trained)
        for stepper in self._steppers:
            measuring.start_log(stepper)
        self._trace_step_again()
        self._cleared_at = self._position
        self._skipped = self._skipped_steps()
        self._record.is_auto = any(stepper.planner for stepper in self._steppers)
        earlier_probe = self._probe if self._record.first_nan else None
        data = (None, None) if self._fit is None else (self._fit.inputs, self._fit.targets)
        self._probe = earlier_probe or Probe(self._host, self._trained, *data)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._epoch_starts.append(Place(epoch, 0, self._position))

    def _between_batches(self) -> None:
        self._findings = None
        if self._rescue is not None and len(self._rescue.rescues) > self._seen_rescues:
            self._note_rescues()
        self._read_losses(LAG)
        if self._opened is not None:
            self._close_if_due()
        if self._opened is None and self._position >= self._next_sample:
            self._open()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._read_losses(lag=0, waits=False)
        self._note_rescues()
        if self._opened is not None:
            self._close_if_due()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self.after_fit()

    def after_fit(self) -> None:
        if not self._has_begun:
            return
        self._has_begun = False
        self._read_losses(lag=0, waits=False)
        with contextlib.suppress(RuntimeError):  # On JAX, an error in a step loses all state.
            self._note_rescues()
            self._read_logs()
            self._end_stretch()
        self._opened = self._findings = None
        for stepper in self._steppers:
            measuring.stop_log(stepper)
        self._trace_step_again()

    def _trace_step_again(self) -> None:
        if self._steppers:
            self._trained.make_train_function(force=True)

    # Losses, skips and rescues

    def _read_losses(self, lag: int, waits: bool = True) -> None:
        for place, loss in self._losses.take(lag, waits):
            if not math.isfinite(loss) and self._record.first_nan is None:
                self._read_logs()  # A gradient may have been NaN before the loss was.
                self._note_nan(place, norms=None)
            self._record.add_loss(place.position, loss)

    def _note_nan(self, place: Place, norms: np.ndarray | None, is_exact: bool = True) -> None:
        record = self._record
        if record.first_nan is None:
            has_risen = record.latest_loss() > _RISEN * abs(record.first_loss)
            record.first_nan = FirstNaN(place, norms, has_risen, is_exact)

    def _note_rescues(self) -> None:
        rescues = [] if self._rescue is None else self._rescue.rescues[self._seen_rescues :]
        if not rescues:
            return
        self._read_losses(lag=0)
        self._losses.restart()
        self._seen_rescues += len(rescues)
        self._record.rescues.append(self._position)
        self._opened = None
        self._end_stretch()

    def _end_stretch(self) -> None:
        earlier, self._skipped = self._skipped, self._skipped_steps()
        rate = measuring.effective_rate(self._nodes[0])
        self._record.end_stretch(has_skipped=self._skipped > earlier, rate=rate)

    def _skipped_steps(self) -> int:
        return sum(stepper.count_of(SKIPPED_STEPS) for stepper in self._steppers)

    # Samples

    def _open(self) -> None:
        self._read_losses(lag=0)
        self._read_logs()
        self._end_stretch()
        self._layers = self._layers or self._find_layers()
        if not self._layers:  # Only the first batch builds this model.
            return
        for stepper in self._steppers:
            measuring.clear_log(stepper)
        self._cleared_at = self._position
        weights = self._fetch([variable for layer in self._layers for variable in layer])
        self._opened = _Opened(self._position, self._count(), weights)
        self._next_sample = self._position + self._record.gap_after(self._position)

    def _close_if_due(self) -> None:
        """A sample lasts until each matrix has had its turn."""
        opened = self._opened
        assert opened is not None
        if self._position - opened.position < max(map(measuring.batches_in_a_round, self._nodes)):
            return
        self._opened = None
        squares = self._read_logs()
        steps = self._count() - opened.iterations
        if not steps:  # The batch was skipped.
            return
        later = self._fetch([variable for layer in self._layers for variable in layer])
        with np.errstate(all="ignore"):
            sizes = self._by_layer({key: squared_norm(old) for key, old in opened.weights.items()})
            moves = {key: squared_norm(later[key] - old) for key, old in opened.weights.items()}
            later_sizes = self._by_layer({key: squared_norm(new) for key, new in later.items()})
            whole = np.where(sizes > 0, sizes, np.maximum(later_sizes, 1e-30))
            relative_moves = self._by_layer(moves) / whole / steps
        gradients, of_vectors = self._by_layer(squares), self._by_layer(squares, only_vectors=True)
        sample = Sample(opened.position, sizes, gradients, of_vectors, relative_moves)
        self._record.add_sample(sample)
        if not np.isfinite(sizes).all():  # ReLU may hide a NaN from the loss.
            self._note_nan(self._place_of(opened.position), sizes, is_exact=False)
        self._keep_for_probe(opened.weights, sizes)
        if self._board is not None:
            self._board(self._figures_of(sample), opened.iterations)

    def _keep_for_probe(self, weights: dict[Hashable, np.ndarray], sizes: np.ndarray) -> None:
        """The last ones from before any NaN."""
        assert self._probe is not None
        first_nan = self._record.first_nan
        position = self._record.samples[-1].position
        if np.isfinite(sizes).all() and (first_nan is None or position <= first_nan.place.position):
            self._probe.weights = weights

    def _read_logs(self) -> dict[Hashable, float]:
        """The squared norms of the latest gradients, or of the first that were not finite."""
        self._host.sync(self._trained)
        squares: dict[Hashable, float] = {}
        for stepper in self._steppers:
            own, batches = measuring.read_log(stepper)
            squares |= {key: square + squares.get(key, 0.0) for key, square in own.items()}
            if not math.isfinite(sum(own.values())):
                self._layers = self._layers or self._find_layers()
                self._note_nan(self._place_of(self._cleared_at + batches - 1), self._by_layer(own))
        return squares

    def _place_of(self, position: int) -> Place:
        earlier = [start for start in self._epoch_starts if start.position <= position]
        start = earlier[-1] if earlier else self._epoch_starts[0]
        return Place(start.epoch, position - start.position, position)

    def _fetch(self, variables: Sequence[Variable]) -> dict[Hashable, np.ndarray]:
        backend = self._host.backend
        statistics = forward.written(self._host, self._trained)
        return {backend.key(each): backend.numpy(each) for each in [*variables, *statistics]}

    def _count(self) -> int:
        return int(self._host.backend.numpy(self._nodes[0].iterations))

    # Layers

    def _find_layers(self) -> list[list[Variable]]:
        """Each one's trainable variables. Layers that thaw or freeze begin a new record."""
        trainable = set(map(id, self._trainable()))
        found = _trained_layers(tree_of(self._host, self._trained), trainable, prefix="")
        layers = list({id(each.layer): each for each in found}.values())  # Some are shared.
        names = _shortest_names([each.path for each in layers])
        if self._record.layers not in ([], names):
            self._record = Record(is_auto=self._record.is_auto)
        self._record.layers = names
        assert self._probe is not None
        self._probe.trained = [each.layer for each in layers]
        return [each.variables for each in layers]

    def _by_layer(self, squares: dict[Hashable, float], only_vectors: bool = False) -> np.ndarray:
        """Norms, from each variable's square. NaN for a layer of which nothing is known."""
        key = self._host.backend.key
        norms = []
        for layer in self._layers:
            counted = [each for each in layer if not only_vectors or len(ops.shape(each)) < 2]
            known = [squares[key(each)] for each in counted if key(each) in squares]
            norms.append(math.sqrt(sum(known)) if known else math.nan)
        return np.array(norms, "float32")

    def _figures_of(self, sample: Sample) -> dict[str, float]:
        figures = {"layer_step": sample.moves}
        if self._steppers:
            figures["layer_gradient"] = sample.gradients
        return {
            f"{kind}/{name}": float(value)
            for kind, values in figures.items()
            for name, value in zip(self._record.layers, values, strict=True)
        }


def _trained_layers(branch: Branch, trainable: set[int], prefix: str) -> Iterator[_Trained]:
    """An attention or recurrent layer counts as one. `trainable` has ids of variables."""
    is_whole = branch.is_single_layer
    held = branch.variables if is_whole else branch.own
    variables = [each for each in held.values() if id(each) in trainable]
    if variables:
        yield _Trained(branch.layer, prefix + branch.layer.name, variables)
    for child in () if is_whole else branch.children:
        yield from _trained_layers(child, trainable, f"{prefix}{branch.layer.name}/")


def _shortest_names(paths: Sequence[str]) -> list[str]:
    """A layer's own name, unless another has it too."""
    own_names = [path.rpartition("/")[2] for path in paths]
    counts = collections.Counter(own_names)
    without_model = [path.partition("/")[2] or path for path in paths]
    return [
        own if counts[own] == 1 else path
        for own, path in zip(own_names, without_model, strict=True)
    ]
