"""What a skipped step cannot do itself: undo its forward pass, sound alarms, and tell the user."""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from tfa_optreg import backends, hosts, ops
from tfa_optreg.backends.base import sound_alarm
from tfa_optreg.hosts import holders, patches
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost
from tfa_optreg.hosts.facade import is_ours, stepper_of
from tfa_optreg.ops import Array
from tfa_optreg.parts import losses
from tfa_optreg.private import unconverted
from tfa_optreg.protocols import Config, Model, Value, Variable, metric_variables
from tfa_optreg.step import fits, skipping
from tfa_optreg.step.options import FIRST_SKIP, SKIPPED_STEPS, SKIPS_IN_A_ROW, TAKEN_BATCHES
from tfa_optreg.step.stepper import RuleStepper, Stepper, rule_steppers, steps_for
from tfa_optreg.training import forward, outliers
from tfa_optreg.training.recipes.fits import KERAS_BATCH_SIZE
from tfa_optreg.training.sam import sam_in

Method: TypeAlias = Callable[..., Any]

# The patches act on these alone: the models that skip, and each one's `optimizer`.
_models: weakref.WeakSet[Model] = weakref.WeakSet()
_optimizers: weakref.WeakKeyDictionary[ApiOptimizer, weakref.ref[Model]] = (
    weakref.WeakKeyDictionary()
)


# Undoing the forward pass


def guard(model: Model, roots: Sequence[Stepper]) -> None:
    """Has a skipped batch leave the model as it was. It also watches the passes for a SAM.

    `roots` are the steppers of all our optimizers that the model holds.
    """
    skips = bool(_skipping_in(roots))
    has_sam = any(map(sam_in, roots))
    if not skips:
        _models.discard(model)
    if not (skips or has_sam):
        forward.forget(model)
        return
    host = hosts.of_model(model)
    is_stateless = host.backend.has_stateless_steps
    if not is_stateless:
        forward.watch(host, model, rejects_nonfinite=skips)
    if not skips:
        return

    _models.add(model)
    if is_stateless:
        patches.replace_method(type(model), "train_step", _stateless_train_step)
        patches.replace_method(type(model), "stateless_call", _stateless_call)
        return
    # One that is a tf.function must stay so. It is served as a user's own loop is.
    if inspect.isfunction(type(model).train_step):
        patches.replace_method(type(model), "train_step", _train_step)
    optimizer = getattr(model, "optimizer", None)
    if holders.ours(holders.optimizers_in(optimizer)):
        _optimizers[optimizer] = weakref.ref(model)
        method = "apply" if hosts.is_keras3(host.library) else "apply_gradients"
        patches.replace_method(type(optimizer), method, _apply)


# AutoGraph must convert these two, or it would not reach a user's own method behind them.


def _train_step(original: Method, model: Model, *args: Value, **kwargs: Value) -> Value:
    if model not in _models:
        return original(model, *args, **kwargs)
    with _around_train_step(model):
        return original(model, *args, **kwargs)


def _apply(original: Method, optimizer: ApiOptimizer, *args: Value, **kwargs: Value) -> Value:
    if optimizer not in _optimizers:
        return original(optimizer, *args, **kwargs)
    with _around_apply(optimizer):
        return original(optimizer, *args, **kwargs)


@unconverted
@contextlib.contextmanager
def _around_train_step(model: Model) -> Iterator[None]:
    if forward.is_unwatched():  # This is the `super().train_step` of a step that is guarded.
        yield
        return
    host = hosts.of_model(model)
    untraced = host.backend.call_untraced
    was_built = untraced(lambda: forward.is_built(host, model))
    before = untraced(lambda: forward.remember(host, model))
    metrics = untraced(lambda: _snapshot_of_metrics(host, model))
    counts = untraced(lambda: _Counts(host, model))

    with forward.unwatched():
        yield

    is_skipped = untraced(counts.settle)
    untraced(lambda: before.restore_if(is_skipped))
    untraced(lambda: metrics.restore_if(is_skipped))
    untraced(lambda: forward.recall(host, model, is_last_use=True))
    if not was_built:
        untraced(lambda: forward.after_building(host, model, before))
    is_traced_once = not hosts.is_keras3(host.library) and host.backend.present_graph() is not None
    if is_traced_once and len(_snapshot_of_metrics(host, model)) != len(metrics):
        host.backend.ask_for_second_trace()


def _snapshot_of_metrics(host: KerasHost, model: Model) -> forward.Snapshot:
    """A skipped batch's NaN would otherwise stay in the logs for the rest of the epoch."""
    return forward.Snapshot(host.backend, metric_variables(model))


@unconverted
@contextlib.contextmanager
def _around_apply(optimizer: ApiOptimizer) -> Iterator[None]:
    """In a user's own loop, the pass to undo is the model's latest."""
    model = _optimizers[optimizer]()
    if model is None or model not in _models or forward.is_unwatched() or backends.in_v1_graph():
        yield
        return
    host = hosts.of_model(model)
    untraced = host.backend.call_untraced
    before = untraced(lambda: forward.recall(host, model, is_last_use=True))
    counts = untraced(lambda: _Counts(host, model))

    with forward.unwatched():
        yield

    is_skipped = untraced(counts.settle)
    if before is not None:
        untraced(lambda: before.restore_if(is_skipped))


def _stateless_train_step(original: Method, model: Model, *args: Value, **kwargs: Value) -> Value:
    # Only Keras's own loops settle what the arguments and the results are.
    is_called_by_keras = fits.is_in_progress() and not forward.is_unwatched()
    if model not in _models or not is_called_by_keras:
        return original(model, *args, **kwargs)
    with fits.watched_step(), forward.unwatched():
        logs, new_state = original(model, *args, **kwargs)

    host = hosts.of_model(model)
    optimizer: ApiOptimizer = model.optimizer
    variables = optimizer.variables
    _, others, optimizer_state, metrics = args[0]
    weights, new_others, new_optimizer_state, new_metrics = new_state
    scope_with = host.library.StatelessScope
    with scope_with(list(zip(variables, optimizer_state, strict=True))):
        counts = _Counts(host, model)
    stepped = list(zip(variables, new_optimizer_state, strict=True))
    with fits.watched_step(), scope_with(stepped) as scope:
        is_skipped = counts.settle()
    settled_state = list(map(scope.get_current_value, variables))
    kept = _undone_if(is_skipped, model, others, new_others)
    pairs = zip(metrics, new_metrics, strict=True)
    kept_metrics = [ops.where(is_skipped, old, new) for old, new in pairs]
    return logs, (weights, kept, settled_state, kept_metrics)


def _stateless_call(original: Method, model: Model, *args: Value, **kwargs: Value) -> Value:
    """A user's own loop holds the statistics itself, so only a pass that spoils them is undone."""
    results = original(model, *args, **kwargs)
    if model not in _models or forward.is_unwatched() or kwargs.get("training") is not True:
        return results
    given = args[1] if len(args) > 1 else kwargs["non_trainable_variables"]
    others = list(map(hosts.of_model(model).backend.read, given))
    outputs, new_others, *losses = results
    is_spoiled = forward.are_spoiled(others, new_others)
    return outputs, _undone_if(is_spoiled, model, others, new_others), *losses


def _undone_if(
    condition: Array, model: Model, earlier: Sequence[Array], later: Sequence[Array]
) -> list[Array]:
    """The values for `non_trainable_variables`. Seeds move on, or a bad draw would recur."""
    written = set(map(id, forward.written(hosts.of_model(model), model)))
    triples = zip(model.non_trainable_variables, earlier, later, strict=True)
    return [
        ops.where(condition, old, new) if id(variable) in written else new
        for variable, old, new in triples
    ]


class _Counts:
    """What tells afterwards whether any of a model's optimizers has skipped since this was made."""

    def __init__(self, host: KerasHost, model: Model) -> None:
        self._backend = host.backend
        self._skips = {}
        for stepper in _skipping_in(holders.steppers_of(model)):
            counter = stepper.state.shared().get(SKIPPED_STEPS)
            self._skips[stepper] = None if counter is None else self._read(counter)
        self._scales = {scaler: self._scale_and_run(scaler)[0] for scaler in _loss_scalers(model)}

    def settle(self) -> Array:
        """Gives whether a batch was skipped, and counts those that only a loss scaler has seen."""
        found: Array = False
        for stepper, skips in self._skips.items():
            counters = stepper.state.shared()
            if skips is not None:
                found = (self._read(counters[SKIPPED_STEPS]) > skips) | found
            elif SKIPS_IN_A_ROW in counters:  # This step has made them.
                found = (self._read(counters[SKIPS_IN_A_ROW]) > 0) | found
        for scaler, old_scale in self._scales.items():
            scale, good_steps = self._scale_and_run(scaler)
            if good_steps is None:
                continue
            # Dropping a batch lowers the scale, but Keras 2 stops at 1, and Keras 3 at 0.
            # Above 1 the scale itself may be the cause, which is no reason for an alarm.
            is_hopeless = (scale <= old_scale) & (old_scale <= 1) & (good_steps < 1)
            for stepper in _skipping_inside(scaler):
                _count_skip_if(is_hopeless, stepper)
                self._keep_scale_unless_lasting(is_hopeless, scaler, stepper)
            found = (scale < old_scale) | is_hopeless | found
        return found

    def _keep_scale_unless_lasting(
        self, is_hopeless: Array, scaler: ApiOptimizer, stepper: RuleStepper
    ) -> None:
        """In Keras 3, a bad batch now and then would halve the scale until all gradients are 0."""
        in_a_row = stepper.state.shared().get(SKIPS_IN_A_ROW)
        if in_a_row is None or not hasattr(scaler, "dynamic_scale"):
            return
        is_passing = is_hopeless & (self._read(in_a_row) <= skipping.LASTING)
        scale = self._own_copy(scaler.dynamic_scale)
        kept = ops.where(is_passing, self._scales[scaler], self._backend.read(scale))
        self._backend.assign(scale, kept)

    def _scale_and_run(self, scaler: ApiOptimizer) -> tuple[Array, Array]:
        """A loss scale and, if it varies, the good steps since it changed or a batch was lost."""
        if hasattr(scaler, "dynamic_scale"):  # Keras 3, once it is built.
            return self._read(scaler.dynamic_scale), self._read(scaler.step_counter)
        if getattr(scaler, "dynamic", False):  # Keras 2.
            return scaler.loss_scale, self._read(scaler.dynamic_counter)
        return scaler.initial_scale, None

    def _read(self, variable: Variable) -> Array:
        return self._backend.read_to_keep(self._own_copy(variable))

    def _own_copy(self, variable: Variable) -> Variable:
        views = self._backend.replica_views([variable])
        return views[0].copy_of(variable) if views else self._backend.copies(variable)[0]


def _count_skip_if(condition: Array, stepper: RuleStepper) -> None:
    if stepper.state.is_empty():
        return
    for step in steps_for(stepper, stepper.state.params()[:1]):
        step.backend.when(condition, functools.partial(skipping.count_skip, step, condition))


def _loss_scalers(model: Model) -> list[ApiOptimizer]:
    """Those around an optimizer that skips. They drop a bad batch before that one sees it."""
    attributes = [getattr(model, "optimizer", None), *vars(model).values()]
    holding = [value for value in attributes if holders.optimizers_in(value, depth=0)]
    return list(filter(_skipping_inside, holding))


def _skipping_inside(scaler: ApiOptimizer) -> list[RuleStepper]:
    inner = getattr(scaler, "inner_optimizer", None)
    return _skipping_in([stepper_of(inner)]) if is_ours(inner) else []


# Alarms


class SkipWatch:
    """Warns of a compiled step's skips, and stops at their limit.

    It looks at the count only when an alarm could be due, because each look waits for the device.
    """

    def __init__(self, model: Model, steppers: list[RuleStepper]) -> None:
        self._model = model
        self._steppers = steppers
        self._steps_since_look = 0
        self._steps_until_look = 1

    @classmethod
    def of(cls, model: Model, roots: Sequence[Stepper]) -> "SkipWatch | None":
        """None if the model's steps need no watching."""
        if not roots or not model.jit_compile:
            return None
        silent = [each for each in _skipping_in(roots) if not each.backend.alarms_when_compiled]
        return cls(model, silent) if silent else None

    def count(self, steps: int) -> None:
        """Notes that the model has taken this many more steps."""
        self._steps_since_look += steps
        if self._steps_since_look >= self._steps_until_look:
            self._look()

    def _look(self) -> None:
        hosts.of_model(self._model).sync(self._model)
        distances = []
        for stepper in self._steppers:
            options = stepper.settings.options
            counts = _counts_of(stepper)
            for alarm in skipping.alarms(options, counts, self._steps_since_look):
                if alarm.is_due:
                    sound_alarm(alarm.message, alarm.is_error)
            in_a_row = counts[SKIPS_IN_A_ROW]
            if options.skip_spikes:  # `SkipTally` tells of the skips, so only an error is awaited.
                lead = counts[SKIPPED_STEPS] - counts[TAKEN_BATCHES]
                distances.append(skipping.lead_that_raises() - lead)
            else:
                distances.append(_steps_to_reach(skipping.SKIPS_THAT_WARN, in_a_row))
            if options.max_consecutive_skips:
                distances.append(_steps_to_reach(options.max_consecutive_skips, in_a_row))
        self._steps_since_look = 0
        self._steps_until_look = min(distances)


def _steps_to_reach(mark: int, in_a_row: int) -> int:
    """The fewest steps after which the skips in a row can newly reach a mark."""
    return mark - in_a_row if in_a_row < mark else mark  # Past it, they must begin again from 0.


def _counts_of(stepper: RuleStepper) -> dict[str, int]:
    return {name: stepper.count_of(name) for name in (SKIPPED_STEPS, SKIPS_IN_A_ROW, TAKEN_BATCHES)}


# Telling of the skips


class SkipTally:
    """Says at the end of a `fit` what one optimizer with `skip_spikes` has skipped in it."""

    def __init__(self, stepper: RuleStepper) -> None:
        self._stepper = stepper
        self._at_start = _counts_of(stepper)
        self._batches_before_epoch = _batches_of(self._stepper)
        self._first: str | None = None
        self._earlier_first = stepper.count_of(FIRST_SKIP)
        if self._earlier_first:
            self._set_first(0)

    @classmethod
    def all_of(cls, roots: Sequence[Stepper]) -> list["SkipTally"]:
        return list(map(cls, _skipping_spikes_in(roots)))

    def after_epoch(self, epoch: int) -> None:
        """Raises if most batches were bad. The step's own alarm goes by the whole run."""
        first = self._stepper.count_of(FIRST_SKIP)
        if first and self._first is None:
            batch = max(first - self._batches_before_epoch, 1)  # A rescue takes the counts back.
            self._first = f"batch {batch:,} of epoch {epoch + 1:,}"
        self._batches_before_epoch = _batches_of(self._stepper)
        skipped, taken = self._in_this_fit()
        if skipped - taken >= skipping.LEAD_THAT_RAISES:
            raise RuntimeError(self._message())

    def after_fit(self) -> None:
        if self._earlier_first:
            self._set_first(self._earlier_first)
        counts = _counts_of(self._stepper)
        skipped, taken = self._in_this_fit()
        is_most_of_run = counts[SKIPPED_STEPS] > counts[TAKEN_BATCHES]
        if skipped > taken and (is_most_of_run or skipped > skipping.LASTING):
            raise RuntimeError(self._message())
        if skipped > 0:
            warnings.warn(self._message(), stacklevel=2)

    def _message(self) -> str:
        skipped, taken = self._in_this_fit()
        most = ", which is most of them" if skipped > taken else ""
        return (
            f"{self._stepper.kind} skipped {skipped:,} of this fit's {skipped + taken:,} batches"
            f"{most}. The first was {self._first}. Their gradients held NaN or infinity, or were "
            "far longer than usual. Look for NaN and wild values in the data."
        )

    def _in_this_fit(self) -> tuple[int, int]:
        """The batches that were skipped, and those that were taken."""
        now, at_start = _counts_of(self._stepper), self._at_start
        skipped = now[SKIPPED_STEPS] - at_start[SKIPPED_STEPS]
        return skipped, now[TAKEN_BATCHES] - at_start[TAKEN_BATCHES]

    def _set_first(self, batch: int) -> None:
        self._stepper.backend.fill(self._stepper.state.shared()[FIRST_SKIP], batch)


def refuse_mostly_wild_targets(model: Model, roots: Sequence[Stepper], given: Config) -> None:
    """Where most batches have one, their gradients are the usual ones. `given` is to `fit`."""
    may_be_masked = given.get("sample_weight") is not None
    if may_be_masked or not (_skipping_spikes_in(roots) and losses.is_squared_error(model)):
        return
    is_wild = outliers.wild_rows(given.get("y"))
    if not is_wild.any():
        return
    batch_size = min(given.get("batch_size") or KERAS_BATCH_SIZE, len(is_wild))
    share_of_sound_batches = (1 - is_wild.mean()) ** batch_size
    if share_of_sound_batches < 0.5:
        raise RuntimeError(
            f"Most batches would be bad: {is_wild.sum():,} of the {len(is_wild):,} targets are "
            f"wild, first that in row {is_wild.argmax():,} (from 0). Drop or mend those rows. If "
            "they are true, train on their logarithm, or give the optimizer skip_spikes=False."
        )


def tell_after_batch(roots: Sequence[Stepper]) -> None:
    """For `train_on_batch`, which has no end at which to give the count."""
    for stepper in _skipping_spikes_in(roots):
        if not stepper.count_of(SKIPS_IN_A_ROW):
            continue
        for alarm in skipping.alarms(stepper.settings.options, _counts_of(stepper)):
            if alarm.is_due and alarm.is_error:
                raise RuntimeError(alarm.message)
        stepper.warn_once(
            "first skip",
            f"{stepper.kind} has skipped batch {_batches_of(stepper):,}, whose gradient held NaN "
            "or infinity, or was far longer than usual. summary() counts any further ones.",
        )


def _skipping_spikes_in(roots: Sequence[Stepper]) -> list[RuleStepper]:
    steppers = [each for each in _skipping_in(roots) if each.settings.options.skip_spikes]
    return [each for each in steppers if not each.backend.in_v1_graph()]


def _batches_of(stepper: RuleStepper) -> int:
    return stepper.count_of(SKIPPED_STEPS) + stepper.count_of(TAKEN_BATCHES)


def _skipping_in(roots: Sequence[Stepper]) -> list[RuleStepper]:
    steppers = [stepper for root in roots for stepper in rule_steppers(root)]
    return [stepper for stepper in steppers if stepper.settings.options.skips]
