"""`recipe`: joins what a version of the recipe chooses with the user's own arguments."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import cast

from tfa_optreg import backends, hosts
from tfa_optreg.checks import Period, Positive, clean
from tfa_optreg.hosts.base import ApiOptimizer
from tfa_optreg.hosts.facade import loader_of, stepper_of
from tfa_optreg.parts.selectors import Selection, Selectors
from tfa_optreg.protocols import Config, Model, Value, Variable
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.create import create_optimizer
from tfa_optreg.registry.schedules import schedule_class
from tfa_optreg.rules import fields
from tfa_optreg.rules.adam import Adam
from tfa_optreg.rules.auto import Auto
from tfa_optreg.rules.muon import Muon
from tfa_optreg.rules.rates import WarmupStableDecay
from tfa_optreg.step import editing, surroundings
from tfa_optreg.step.settings import MULTIPLIER, RATE, Override, overridden_at
from tfa_optreg.step.stepper import Stepper
from tfa_optreg.training.parts import anatomy_of
from tfa_optreg.training.recipes import version_1
from tfa_optreg.training.recipes.choices import Part
from tfa_optreg.training.recipes.planner import Planner
from tfa_optreg.training.recipes.staleness import Migration, Order, Review, Run

_EXCLUDED = "exclude_layers"
_FEWEST_PERIODS = 20
_VERSIONS = [1, 2]


def recipe(
    model: Model,
    steps: int | None = None,
    *,
    epochs: int | None = None,
    pretrained: Value = None,
    version: int | None = None,
    rate_factor: float = 1.0,
    **arguments: Value,
) -> ApiOptimizer:
    """`"auto"` for a loop of your own: an optimizer for this model, which needs no tuning.

        optimizer = tfa.recipe(model, steps=10_000, epochs=20)

    Its `summary()` shows what was chosen.

    Args:
        model: A built model of either Keras.
        steps: The number of steps in the whole run: epochs times batches, divided by any
            `gradient_accumulation_steps`. The rate falls to 0 by then. Version 1 needs it.
        epochs: How often the run passes through its data, which sets the weight decay.
        pretrained: By default, the weights' values tell which layers are trained, also if they are
            loaded after this call. To say it yourself, give False, True for all but a new head, or
            the trained layers, as in `pretrained=backbone`.
        version: 2 gives an `Auto`, and 1 an ordinary Muon or Adam with a schedule. The default is
            2, unless `arguments` has a `learning_rate` or something that only those classes take.
        rate_factor: Scales every rate, and keeps the schedule.
        **arguments: The optimizer's, such as `state_dtype="int8"`. Each replaces the recipe's
            choice. With a selector, as in `overrides`, it does so for the chosen variables.
    """
    host = hosts.of_model(model)
    rate_factor = clean("rate_factor", rate_factor, Positive)
    api = arguments.pop("host", None) or ("legacy" if backends.in_v1_graph() else host.name)
    given = _clean_arguments(arguments)
    if RATE in given and rate_factor != 1:
        raise TypeError("learning_rate replaces the rate that rate_factor scales. Give only one.")
    steps = steps if steps is None else clean("steps", steps, Period)
    run = Run(steps or 0, 1, rate_factor)
    order = Order(run, pretrained, given.get(_EXCLUDED, ()), functools.partial(_make, given, api))
    if _clean_version(version, given) == 2:
        run_arguments = {"steps": steps, "epochs": epochs, "pretrained": pretrained}
        auto = _auto(model, api, given | run_arguments | {"rate_factor": rate_factor})
        if version is None:
            stepper_of(auto).recipe = Migration(auto, order, model)
        return auto
    if steps is None or epochs is not None:
        raise TypeError(
            "Version 1 of the recipe, which a learning_rate or an argument of Muon or Adam asks "
            f"for, needs steps and takes no epochs. Received: steps={steps!r}, epochs={epochs!r}"
        )

    parts = order.survey(model)
    optimizer = order.make(run, model, parts)
    Review.attach(optimizer, order, model, parts)
    if "period" in given:
        _warn_if_few_periods(optimizer.period, run.steps)
    return optimizer


def _auto(model: Model, api: str, arguments: Config) -> ApiOptimizer:
    anatomy_of(model)  # It says what to do with a model that is not built.
    optimizer: ApiOptimizer = optimizer_class(Auto, hosts.clean_name(api))(**arguments)
    stepper = _attached(optimizer, model)
    cast(Planner, stepper.planner).review(model.trainable_variables)  # To raise now, if at all.
    if optimizer.period and optimizer.steps:
        _warn_if_few_periods(optimizer.period, optimizer.steps)
    return optimizer


def _attached(optimizer: ApiOptimizer, model: Model) -> Stepper:
    """So that `summary` and custom loops need no `compile`."""
    stepper = stepper_of(optimizer)
    surroundings.attach_model(stepper, model)
    loader_of(optimizer).note_model(is_all_it_trains=True)
    return stepper


def _make(given: Config, api: str, run: Run, model: Model, parts: Sequence[Part]) -> ApiOptimizer:
    choices = version_1.choose(parts, run.steps)
    scaled = choices.schedule._replace(peak=run.rate_factor * choices.schedule.peak)
    schedule = schedule_class(WarmupStableDecay, hosts.clean_name(api))
    chosen = {RATE: schedule(**scaled.arguments(run.steps)), **choices.arguments}
    optimizer = _make_optimizer(choices.rule, chosen, given, api)

    stepper = _attached(optimizer, model)
    users_overrides = editing.present_overrides(stepper)
    recipes_overrides = _grouped(_left_open(choices.overrides, stepper, given))
    editing.change(stepper, "overrides", [*users_overrides, *recipes_overrides])
    return optimizer


def _warn_if_few_periods(period: int, steps: int) -> None:
    if period > 1 and steps < _FEWEST_PERIODS * period:
        warnings.warn(
            f"With period={period}, a matrix moves only about {steps // period} times in {steps} "
            "steps, which is too few to learn well. Choose a period of at most steps / 100.",
            stacklevel=3,
        )


def _clean_version(given: Value, arguments: Config) -> int:
    if given is None:
        return 1 if _is_for_version_1(arguments) else 2
    version: int = clean("version", given, Period)
    if version not in _VERSIONS:
        raise ValueError(
            f"version must be one of {_VERSIONS} in this release. Received: version={given!r}"
        )
    return version


def _is_for_version_1(arguments: Config) -> bool:
    """Its `learning_rate` replaces the schedule, and in a v1 graph no weight can be read."""
    of_classes = fields.annotations(Muon).keys() | fields.annotations(Adam).keys()
    only_its = of_classes - fields.annotations(Auto).keys() | {RATE}
    return backends.in_v1_graph() or not only_its.isdisjoint(arguments)


def _clean_arguments(arguments: Config) -> Config:
    """A script may pass None for a flag that was not set. For these, that keeps the recipe's."""
    given = dict(arguments)
    for name in (RATE, "lr", "clipnorm", "clipvalue", _EXCLUDED):
        if given.get(name) is None:
            given.pop(name, None)
    if "lr" in given and RATE not in given:
        given[RATE] = given.pop("lr")
    if _EXCLUDED in given:
        given[_EXCLUDED] = clean(_EXCLUDED, given[_EXCLUDED], Selectors)
    return given


def _make_optimizer(rule: str, chosen: Config, given: Config, host: str) -> ApiOptimizer:
    """With the arguments that hold for all variables."""
    arguments = chosen | given
    if "clipnorm" in given or "clipvalue" in given:
        arguments["global_clipnorm"] = given.get("global_clipnorm")
    if _EXCLUDED in given:
        # Without the recipe's own, tables would take Muon's step at Adam's rate.
        arguments[_EXCLUDED] = [*chosen.get(_EXCLUDED, []), *given[_EXCLUDED]]
    try:
        return create_optimizer(f"tfa_optreg>{rule}", host=host, **arguments)
    except TypeError as error:
        raise TypeError(f"For this model, the recipe chooses {rule}. {error}") from None


def _left_open(
    overrides: Mapping[Part, Config], stepper: Stepper, given: Config
) -> dict[Part, Config]:
    """The recipe's overrides, without the arguments that the user has set for each part."""
    users_overrides = stepper.settings.all_overrides()
    paths = stepper.paths([part.variable for part in overrides])
    left = {}
    for (part, arguments), path in zip(overrides.items(), paths, strict=True):
        set_for_part = set(overridden_at(path, users_overrides))
        if RATE in set_for_part:  # That rate is meant as it stands.
            set_for_part.add(MULTIPLIER)
        taken = _reaching(part, given) | set_for_part
        left[part] = {name: value for name, value in arguments.items() if name not in taken}
    return left


def _reaching(part: Part, given: Config) -> set[str]:
    """The names of the arguments that replace the recipe's for this part.

    A `weight_decay` is not meant for the vectors and tables that the recipe spares.
    """
    is_like_a_matrix = part.role in ("matrix", "adapter")
    return set(given) if is_like_a_matrix else set(given) - {"weight_decay"}


def _grouped(overrides: Mapping[Part, Config]) -> list[Override]:
    """One override for all variables that are treated alike."""
    groups: dict[tuple[tuple[str, Value], ...], list[Variable]] = {}
    for part, arguments in overrides.items():
        if arguments:
            groups.setdefault(tuple(arguments.items()), []).append(part.variable)
    return [Override(Selection(tuple(group)), dict(pairs)) for pairs, group in groups.items()]
