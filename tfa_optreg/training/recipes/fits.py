"""Reads the run from a call of `fit` or `train_on_batch`, and tells each Auto in the model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.backends.base import Backend
from tfa_optreg.hosts import holders, hooks
from tfa_optreg.protocols import Config, Model, Value
from tfa_optreg.step.stepper import RuleStepper
from tfa_optreg.training.recipes.balance import balance_of
from tfa_optreg.training.recipes.planner import Outlook, Planner, unstarted
from tfa_optreg.training.recipes.version_2 import Facts

KERAS_BATCH_SIZE = 32
_SAMPLED_NUMBERS = 100_000
_MOST_BATCHES_TO_OPEN = 1000  # A larger data set may take long to start, and is decayed little.
_KEEPING_SIZE = ("InputLayer", "Flatten", "Reshape", "Dropout", "Masking", "Concatenate")


class FitReader:
    """Follows one `fit`.

    Args:
        given: Its arguments, by their names.
        callbacks: The user's.
    """

    def __init__(self, model: Model, given: Config, callbacks: Sequence[Any]) -> None:
        self._model = model
        self._planners = _planners_of(model)
        self._given = given
        classes = hosts.of_model(model).library.callbacks
        self._may_stop = any(isinstance(each, classes.EarlyStopping) for each in callbacks)
        self._has_scheduler = any(isinstance(c, classes.LearningRateScheduler) for c in callbacks)
        self._params: Config = {}
        self._has_course = False
        self._counts_before_epoch: dict[Planner, int] = {}

    def before_training(self, params: Config) -> None:
        """Before the user's callbacks, one of which may load state that these choices made."""
        self._params = params
        if not self._planners:
            return
        data = self._given.get("x")
        is_arrays = _rows_of(self._model, data) is not None
        library = hosts.of_model(self._model).library
        batch_size = hooks.batch_size_of(library, data) or self._given.get("batch_size")
        batch_size = batch_size or (KERAS_BATCH_SIZE if is_arrays else None)
        outlook = self._outlook(epoch=0, epoch_batches=params.get("steps"))
        seen = Facts(batch_size)
        if any(not stepper.has_stepped for stepper in self._planners):
            seen = _facts_of(self._model, self._given, batch_size, outlook.epoch_batches)
        for planner in self._planners.values():
            planner.expect(seen, outlook)
        _note_rivals_inside(self._model)
        self.review()

    def review(self) -> None:
        """Again after the user's callbacks have begun, since one may have loaded weights."""
        _review(self._planners)

    def before_epoch(self, epoch: int) -> None:
        """The course is set once, as soon as an epoch's length is known."""
        if self._has_course:
            return
        for planner in self._planners.values():
            counted = planner.epoch_batches() if epoch else None
            epoch_batches = self._params.get("steps") or counted
            planner.steer(self._outlook(epoch, epoch_batches))
            self._has_course = epoch_batches is not None
            self._counts_before_epoch[planner] = planner.count()

    def after_epoch(self) -> None:
        """Before the user's callbacks, so that a checkpoint has the length."""
        if self._has_course:
            return
        for planner, count in self._counts_before_epoch.items():
            planner.note_epoch(planner.count() - count)

    def _outlook(self, epoch: int, epoch_batches: int | None) -> Outlook:
        epochs = (self._params.get("epochs") or 1) - epoch
        is_known = self._params.get("epochs") is not None  # A ready CallbackList may have none.
        return Outlook(epochs, epoch_batches, self._may_stop or not is_known, self._has_scheduler)


def before_batch(model: Model, given: Config) -> None:
    """Before a `train_on_batch`. Only an optimizer's first one looks at anything."""
    planners = {key: each for key, each in _planners_of(model).items() if not key.has_stepped}
    if not planners:
        return
    # One batch's labels and sample weights say little of the run's.
    telling = {name: given.get(name) for name in ("x", "class_weight")}
    seen = _facts_of(model, telling, _rows_of(model, telling["x"]), batches=1)
    for planner in planners.values():
        planner.expect(seen)
    _note_rivals_inside(model)
    _note_rivals_around(model)
    _review(planners)


def _planners_of(model: Model) -> dict[RuleStepper, Planner]:
    steppers = holders.rule_steppers_of(model)
    return {each: each.planner for each in steppers if isinstance(each.planner, Planner)}


def _review(planners: dict[RuleStepper, Planner]) -> None:
    """One that has no variables yet will choose when it gets them."""
    for stepper, planner in planners.items():
        planner.review(stepper.state.unretired_variables())


def _facts_of(model: Model, given: Config, batch_size: int | None, batches: int | None) -> Facts:
    """What the data shows. All processes must choose alike, and each may have other examples."""
    class_weight = given.get("class_weight")
    library = hosts.of_model(model).library
    if hooks.has_other_processes(library, model):
        processes = hooks.processes_with_batches(library, given.get("x"))
        joint_size = batch_size and batch_size * processes
        return Facts(joint_size, balance=balance_of(model, None, class_weight, None))
    input_size = _input_size(model, given.get("x"), batches)
    balance = balance_of(model, given.get("y"), class_weight, given.get("sample_weight"))
    return Facts(batch_size, input_size=input_size, balance=balance)


def _rows_of(model: Model, data: Value) -> int | None:
    return hooks.rows_of(hosts.of_model(model).library, data)


def _input_size(model: Model, data: Value, batches: int | None) -> float | None:
    """That of the largest input, or None if that does not show."""
    host = hosts.of_model(model)
    library = host.library
    if not _takes_inputs_as_they_are(model):
        return None
    if _rows_of(model, data) is None:
        is_quick = batches is not None and batches <= _MOST_BATCHES_TO_OPEN
        data = hooks.first_inputs_of(library, data) if is_quick else None
    arrays = hooks.nest_of(library).flatten(data)
    try:
        return max(_size_of(host.backend, array) for array in arrays)
    except (AttributeError, TypeError, ValueError):  # It is text, ragged, sparse or no array.
        return None


def _takes_inputs_as_they_are(model: Model) -> bool:
    """Whether no layer changes their size before one with a kernel gets them."""
    host = hosts.of_model(model)
    keeping = tuple(getattr(host.library.layers, name) for name in _KEEPING_SIZE)
    layers = [layer for layer in host.layers(model) if not host.inner_layers(layer)]
    first = next((layer for layer in layers if not isinstance(layer, keeping)), None)
    return hasattr(first, "kernel_initializer")


def _size_of(backend: Backend, array: Value) -> float:
    """The root mean square of some rows, without the zeros, of which one-hot inputs are full."""
    rows = _SAMPLED_NUMBERS // max(math.prod(array.shape[1:]), 1) + 1
    sample = backend.numpy(array[:rows]).astype("float64")
    counted = sample[np.isfinite(sample) & (sample != 0)]
    return float(np.sqrt(np.mean(counted**2))) if counted.size else 0.0


def _note_rivals_inside(model: Model) -> None:
    """A GAN has optimizers of its own for two nets. Keras adds one more, which is unused."""
    compiled = getattr(model, "optimizer", None)
    if sum(each is not compiled for each in holders.optimizers_of(model)) > 1:
        for planner in _planners_of(model).values():
            planner.has_rival = True


def _note_rivals_around(model: Model) -> None:
    """A discriminator is the end of another model, which will train the generator through it."""
    host = hosts.of_model(model)
    for stepper in unstarted():
        outer = stepper.surroundings.model()
        if outer is None or outer is model or hosts.of_model(outer) is not host:
            continue
        if host.inner_layers(outer)[-1:] == [model]:
            for planner in (_planners_of(model) | _planners_of(outer)).values():
                planner.has_rival = True
