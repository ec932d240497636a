"""`recipe`: joins what a version of the recipe chooses with the user's own arguments."""

import functools
import warnings
from collections.abc import Mapping, Sequence

from tfa_optreg import backends, hosts
from tfa_optreg.checks import Period, Positive, clean
from tfa_optreg.hosts.base import ApiOptimizer
from tfa_optreg.hosts.facade import loader_of, stepper_of
from tfa_optreg.parts.selectors import Selection, Selectors
from tfa_optreg.protocols import Config, Model, Value, Variable
from tfa_optreg.registry.create import create_optimizer
from tfa_optreg.registry.schedules import schedule_class
from tfa_optreg.rules.rates import WarmupStableDecay
from tfa_optreg.step import editing, surroundings
from tfa_optreg.step.settings import MULTIPLIER, RATE, Override, overridden_at
from tfa_optreg.step.stepper import Stepper
from tfa_optreg.training.recipes import VERSIONS
from tfa_optreg.training.recipes.choices import Part
from tfa_optreg.training.recipes.staleness import Order, Review, Run

_EXCLUDED = "exclude_layers"
_FEWEST_PERIODS = 20


def recipe(
    model: Model,
    steps: int,
    *,
    pretrained: Value = None,
    version: int | None = None,
    rate_factor: float = 1.0,
    **arguments: Value,
) -> ApiOptimizer:
    """An optimizer for this model and a run of this length, which needs no tuning.

        model.compile(tfa.recipe(model, steps=10_000), loss)

    It is an ordinary Muon or Adam with a schedule. Its `summary()` shows what was chosen.

    Args:
        model: A built model of either Keras.
        steps: The number of steps in the whole run: epochs times batches, divided by any
            `gradient_accumulation_steps`. The rate falls to nearly 0 by then.
        pretrained: By default, the weights' values tell which layers are trained, also if they are
            loaded after this call. To say it yourself, give False, True for all but a new head, or
            the trained layers, as in `pretrained=backbone`.
        version: Pins the choices, which a later release may improve. The default is the latest, 1.
        rate_factor: Scales every rate, and keeps the schedule.
        **arguments: The optimizer's, such as `state_dtype="int8"`. Each replaces the recipe's
            choice, so `learning_rate` replaces the schedule. With a selector, as in `overrides`,
            it does so for the chosen variables.
    """
    host = hosts.of_model(model)
    steps = clean("steps", steps, Period)
    rate_factor = clean("rate_factor", rate_factor, Positive)
    version = _clean_version(version)
    api = arguments.pop("host", None) or ("legacy" if backends.in_v1_graph() else host.name)
    given = _clean_arguments(arguments)
    if RATE in given and rate_factor != 1:
        raise TypeError("learning_rate replaces the rate that rate_factor scales. Give only one.")

    run = Run(steps, version, rate_factor)
    order = Order(run, pretrained, given.get(_EXCLUDED, ()), functools.partial(_make, given, api))
    parts = order.survey(model)
    optimizer = order.make(run, model, parts)
    Review.attach(optimizer, order, model, parts)
    if "period" in given:
        _warn_if_few_periods(optimizer.period, steps)
    return optimizer


def _make(given: Config, api: str, run: Run, model: Model, parts: Sequence[Part]) -> ApiOptimizer:
    choices = VERSIONS[run.version](parts, run.steps)
    scaled = choices.schedule._replace(peak=run.rate_factor * choices.schedule.peak)
    schedule = schedule_class(WarmupStableDecay, hosts.clean_name(api))
    chosen = {RATE: schedule(**scaled.arguments(run.steps)), **choices.arguments}
    optimizer = _make_optimizer(choices.rule, chosen, given, api)

    stepper = stepper_of(optimizer)
    surroundings.attach_model(stepper, model)  # So `summary` and custom loops need no `compile`.
    loader_of(optimizer).note_model(is_all_it_trains=True)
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


def _clean_version(given: Value) -> int:
    version: int = max(VERSIONS) if given is None else clean("version", given, Period)
    if version not in VERSIONS:
        raise ValueError(
            f"version must be one of {list(VERSIONS)} in this release. Received: version={given!r}"
        )
    return version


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
