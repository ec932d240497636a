"""Keeps version 1's choices true to a model that changes after they were made.

Weights may be loaded later, or LoRA enabled. Until its first step, the optimizer then becomes the
one that the recipe would choose now. A load of this very run's state is a resume, and gets the
choices that the run had.
"""

import contextlib
import dataclasses
import json
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.hosts import facade, holders
from tfa_optreg.hosts.base import ApiOptimizer, FileSection
from tfa_optreg.hosts.facade import loader_of, recipe_of, stepper_of
from tfa_optreg.parts.paths import path_of
from tfa_optreg.parts.selectors import Selector
from tfa_optreg.protocols import Config, Model, Value, Variable
from tfa_optreg.saving import manifest
from tfa_optreg.saving.manifest import SavedArray
from tfa_optreg.step import measuring, schedules, surroundings
from tfa_optreg.step.state import fingerprint
from tfa_optreg.step.stepper import Stepper
from tfa_optreg.training.recipes.choices import Part
from tfa_optreg.training.recipes.survey import survey
from tfa_optreg.training.recipes.trained import WHAT_TO_PASS, trained_parts

_KEY_IN_FILES = "recipe"


class Run(NamedTuple):
    steps: int
    version: int
    rate_factor: float


class Order(NamedTuple):
    """What `tfa.recipe` was asked for.

    Attributes:
        excluded_by: The user's `exclude_layers`.
        make: Gives the optimizer for some parts of a model, with the user's other arguments.
    """

    run: Run
    pretrained: Value
    excluded_by: Sequence[Selector]
    make: Callable[[Run, Model, Sequence[Part]], ApiOptimizer]

    def survey(self, model: Model) -> list[Part]:
        return survey(model, self.pretrained, self.excluded_by)


# Those of the optimizers that have neither stepped nor been looked at for a step.
_pending: weakref.WeakSet["Review"] = weakref.WeakSet()


class Review:
    """What one optimizer's choices rest on."""

    def __init__(
        self, optimizer: ApiOptimizer, order: Order, model: Model, parts: Sequence[Part]
    ) -> None:
        self._optimizer = weakref.ref(optimizer)  # Weak, because it holds us.
        self._model = weakref.ref(model)
        self._order = order
        self._host = hosts.of_model(model)
        self._settings = stepper_of(optimizer).settings
        self._loaded_record: Config | None = None  # The latest file's, which may be empty.
        self._note(parts)
        self._fingerprints = self._present_fingerprints()

    @classmethod
    def attach(
        cls, optimizer: ApiOptimizer, order: Order, model: Model, parts: Sequence[Part]
    ) -> None:
        review = cls(optimizer, order, model, parts)
        stepper_of(optimizer).recipe = review
        _pending.add(review)

    def _note(self, parts: Sequence[Part]) -> None:
        self._parts = {self._host.backend.key(part.variable): part for part in parts}

    @property
    def _stepper(self) -> Stepper:
        optimizer: ApiOptimizer = self._optimizer()
        return stepper_of(optimizer)

    @property
    def _goes_by_values(self) -> bool:
        return self._order.pretrained is None

    # What has changed

    def _present_fingerprints(self) -> dict[Hashable, bytes]:
        backend = self._host.backend
        found = {}
        with backend.creating():
            for key, part in self._parts.items():
                if self._goes_by_values and (part.is_trainable or part.role != "other"):
                    sample = fingerprint(backend.readable(part.variable))
                    found[key] = backend.numpy(sample).tobytes()
        return found

    def _is_resumed(self) -> bool:
        """Whether a load has put the optimizer in the middle of its schedule."""
        if self._host.backend.in_v1_graph():
            return False
        if self._loaded_record:
            return self._is_of_unfinished_run(self._loaded_record)
        taken = schedules.position(self._stepper)
        is_over = self._loaded_record is not None and taken >= self._order.run.steps
        return taken > 0 and not is_over

    def _is_of_unfinished_run(self, record: Config) -> bool:
        return record.get("run") == list(self._order.run) and "pretrained" in record

    def _has_other_values(self, with_frozen: bool = False) -> bool:
        present = self._present_fingerprints()
        changed = {key for key in present if present[key] != self._fingerprints.get(key)}
        return bool(changed if with_frozen else changed & self.trained_keys())

    def _unseen(self, variables: Sequence[Variable]) -> list[Variable]:
        return [each for each in variables if self._host.backend.key(each) not in self._parts]

    def _thawed(self, model: Model) -> list[Part]:
        """Those that would get the rates for new weights."""
        trainable = set(map(self._host.backend.key, model.trainable_variables))
        parts = [part for key, part in self._parts.items() if key in trainable]
        thawed = [part for part in parts if not part.is_trainable and not part.is_pretrained]
        return thawed if self._goes_by_values else []

    def is_alive(self) -> bool:
        return self._optimizer() is not None

    def trained_keys(self) -> set[Hashable]:
        return {key for key, part in self._parts.items() if part.is_trainable}

    # Before training

    def before_training(self, fitted: Model | None, with_frozen: bool = False) -> None:
        """Chooses again if need be, or raises.

        Args:
            fitted: The model whose `fit` or `train_on_batch` is about to trace a step.
            with_frozen: Whether to look at the frozen weights too. Outside `fit`, another
                optimizer may be training those, as in a GAN.
        """
        for other in self._leave_pending():
            other.before_training(None)
        model = fitted if fitted is not None and self._trains_all_of(fitted) else self._model()
        if model is None or not model.built:
            return
        unseen = self._unseen(model.trainable_variables)
        thawed = self._thawed(model) if with_frozen else []
        if self._stepper.has_stepped or self._is_resumed():
            self._refuse_unseen(unseen)
            self._refuse_if_trained(model, thawed)
        elif unseen or thawed or self._has_other_values(with_frozen):
            self._choose(model, self._order.survey(model))
        if not self._stepper.has_stepped:
            self._fingerprints = self._present_fingerprints()

    def before_first_step(self, variables: Sequence[Variable]) -> Stepper:
        """For a loop of the user's own, and for a `train_step` that trains what it likes."""
        backend = self._host.backend
        is_stateless = backend.has_stateless_steps and not backend.is_eager()
        is_confined = is_stateless or len(backend.replica_views(variables)) > 1
        if self in _pending and is_confined:
            self._refuse_other_values()
        elif self in _pending:
            with backend.creating():
                self.before_training(None)
        compiled = self._stepper.surroundings.built_model()
        if compiled is not None:
            in_model = set(map(backend.key, compiled.trainable_variables))
            self._refuse_unseen([v for v in self._unseen(variables) if backend.key(v) in in_model])
        return self._stepper

    def _trains_all_of(self, model: Model) -> bool:
        """A `train_step` of the user's own may train only a part, such as a student."""
        unscaled = holders.without_loss_scale(model.optimizer)
        is_compiled_with = facade.is_ours(unscaled) and stepper_of(unscaled) is self._stepper
        return is_compiled_with and self._host.is_stock(type(model).train_step)

    def _leave_pending(self) -> list["Review"]:
        """With the other recipes for the same weights, which would take our steps for a load."""
        if self not in _pending:
            return []
        _pending.discard(self)
        own_keys = self.trained_keys()
        alive = [other for other in _pending if other.is_alive()]
        sharers = [other for other in alive if own_keys & other.trained_keys()]
        _pending.difference_update(sharers)
        return sharers

    def _refuse_unseen(self, unseen: Sequence[Variable]) -> None:
        if unseen:
            raise ValueError(
                f"The recipe has not seen {list(map(path_of, unseen[:5]))}, and has no rates for "
                "them. Call tfa.recipe again, on the model that holds them."
            )

    def _refuse_if_trained(self, model: Model, thawed: Sequence[Part]) -> None:
        if not thawed:
            return
        trained = trained_parts(model, list(self._parts.values()))
        paths = [path_of(part.variable) for part in thawed if part in trained]
        if paths:
            raise ValueError(
                f"{paths[:5]} were frozen when the recipe chose its rates, which would destroy "
                "what they have learned. Call tfa.recipe again after thawing them."
            )
        for part in thawed:  # They are about to be trained, and must not raise at the next fit.
            key = self._host.backend.key(part.variable)
            self._parts[key] = dataclasses.replace(part, is_trainable=True)

    def _refuse_other_values(self) -> None:
        """Inside a stateless step on JAX or on a replica, no optimizer can be made."""
        is_on_jax = self._host.backend.has_stateless_steps
        # In an empty scope, a variable has its own value, and not the one that is being traced.
        with self._host.library.StatelessScope() if is_on_jax else contextlib.nullcontext():
            is_stale = not self._is_resumed() and self._has_other_values()
        if is_stale:
            raise _too_late("A step of your own loop has already begun")
        self._leave_pending()

    # Choosing again

    def _choose(self, model: Model, parts: Sequence[Part]) -> None:
        if list(map(self._facts_of, parts)) == list(map(self._facts_of, self._parts.values())):
            self._note(parts)
            return
        optimizer: ApiOptimizer = self._optimizer()
        old = self._stepper
        if old.is_inner:
            raise _too_late("Its optimizer is inside another")
        if self._is_edited():
            raise _too_late("Its optimizer's arguments have been set since")
        with holders.strategy_scope(model):
            new = self._order.make(self._order.run, model, parts)
            _set_up_like(new, optimizer, model)
        facade.become(optimizer, new)
        self._model = weakref.ref(model)
        self._settings = self._stepper.settings
        self._note(parts)

    def _facts_of(self, part: Part) -> tuple[Hashable, bool]:
        return self._host.backend.key(part.variable), part.is_pretrained

    def _is_edited(self) -> bool:
        settings = self._stepper.settings
        then, now = self._settings.values(), settings.values()
        edited = {name for name in now if now[name] is not then[name] and now[name] != then[name]}
        return bool(edited - {"jit_compile"}) or settings.undecayed != self._settings.undecayed

    # Files

    def save(self, section: FileSection) -> None:
        """A resumed run cannot tell from its weights which of them were trained when it began."""
        record: Config = {"run": self._order.run}
        is_unfinished = 0 < schedules.position(self._stepper) < self._order.run.steps
        if is_unfinished:
            record["pretrained"] = [part.is_pretrained for part in self._parts.values()]
        section[_KEY_IN_FILES] = np.frombuffer(json.dumps(record).encode(), "uint8")

    def before_load(self, section: FileSection, arrays: Sequence[SavedArray]) -> None:
        """Takes up the choices of the file's run, if that is this one and is not over."""
        model = self._model()
        if model is None or not self._goes_by_values or self._stepper.has_stepped:
            return
        record = {}
        if _KEY_IN_FILES in set(section.keys()):
            record = json.loads(np.asarray(section[_KEY_IN_FILES], "uint8").tobytes())
        self._loaded_record = record
        flags = record.get("pretrained", [])
        if self._is_of_unfinished_run(record) and len(flags) == len(self._parts):
            pairs = zip(self._parts.values(), flags, strict=True)
            self._choose(model, [dataclasses.replace(part, is_pretrained=f) for part, f in pairs])


class Migration:
    """Lets `tfa.recipe` without a version resume a run that it began as version 1, in format 3.

    At such a load its Auto becomes the optimizer that the same call gave then.
    """

    def __init__(self, optimizer: ApiOptimizer, order: Order, model: Model) -> None:
        self._optimizer = weakref.ref(optimizer)  # Weak, because it holds us.
        self._model = weakref.ref(model)
        self._order = order

    def before_first_step(self, variables: Sequence[Variable]) -> Stepper:
        optimizer: ApiOptimizer = self._optimizer()
        return stepper_of(optimizer)

    def save(self, section: FileSection) -> None:
        """An Auto's choices are in its manifest."""

    def before_load(self, section: FileSection, arrays: Sequence[SavedArray]) -> None:
        optimizer: ApiOptimizer = self._optimizer()
        model, order = self._model(), self._order
        if model is None or not manifest.ends_list(arrays):
            return
        saved = manifest.read(arrays)
        counts = [array for key, array in saved.arrays_of(None).items() if key.family == "count"]
        is_unfinished = any(0 < count.read() < order.run.steps for count in counts)
        if saved.signatures is not None or not is_unfinished:  # Format 4 brought the signatures.
            return
        with holders.strategy_scope(model):
            former = order.make(order.run, model, self._former_parts(model))
            if not saved.is_foreign_to(stepper_of(former).kinds()):
                _set_up_like(former, optimizer, model)
                facade.become(optimizer, former)

    def _former_parts(self, model: Model) -> list[Part]:
        """Then only LoRA and frozen layers told that a model is pretrained."""
        order = self._order
        if order.pretrained is not None:
            return order.survey(model)
        parts = survey(model, False, order.excluded_by)
        has_lora = any(part.role == "adapter" for part in parts)
        frozen = [part for part in parts if not part.is_trainable]
        has_frozen_layers = any(
            part.is_hidden_matrix or (part.role == "norm" and part.is_in_batch_norm)
            for part in frozen
        )
        return survey(model, has_lora or has_frozen_layers, order.excluded_by)


def _too_late(reason: str) -> ValueError:
    return ValueError(
        f"The model's weights have changed since the recipe chose its rates. {reason}, so it "
        f"cannot choose again. Call tfa.recipe after loading the weights. {WHAT_TO_PASS}"
    )


def _set_up_like(new: ApiOptimizer, old: ApiOptimizer, model: Model) -> None:
    """Repeats what `compile`, a build and a callback have done."""
    stepper, old_stepper = stepper_of(new), stepper_of(old)
    surroundings.attach_model(stepper, old_stepper.surroundings.model() or model)
    surroundings.follow_jit_compile(stepper, old_stepper.surroundings.model_refused_xla)
    loader_of(new).note_model(is_all_it_trains=bool(loader_of(old).model_variables()))
    if not old_stepper.state.is_empty():
        stepper.build(model.trainable_variables)
    if old_stepper.metric_totals:
        measuring.start(stepper)


def _reviews_of(model: Model) -> list[Review]:
    outermost = holders.ours(holders.optimizers_of(model))
    inner = [each for optimizer in outermost for each in holders.inner_optimizers(optimizer)]
    recipes = map(recipe_of, outermost + holders.ours(inner))
    return [recipe for recipe in recipes if isinstance(recipe, Review)]


def review(model: Model) -> None:
    """Before a `fit`, and again after its callbacks have begun, since one may load weights."""
    for each in _reviews_of(model):
        each.before_training(model, with_frozen=True)


def review_before_batch(model: Model) -> None:
    """Before a `train_on_batch`. Only an optimizer's first one looks at the weights."""
    if not _pending:
        return
    for each in _reviews_of(model):
        if each in _pending:
            each.before_training(model)
