"""Warnings about arguments that are valid, but are probably not what the user meant."""

import warnings
from collections.abc import Iterator, Sequence

from tfa_optreg.protocols import Varying, is_function, takes_step
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.selectors import Selector, VariablePath, matches
from tfa_optreg.settings.settings import Settings


def warn_about(settings: Settings, name: str, host_saves_configs: bool) -> None:
    """Warns about one argument's value, if there is reason to."""
    value = settings.values()[name]
    traits = traits_of(settings.rule)
    messages = [traits.doubt(settings.rule, name)]
    is_off = value is None or (isinstance(value, float) and not value)
    if name in traits.options_without_effect and not is_off:
        rule_name = type(settings.rule).__name__
        messages.append(f"{name} has no effect on {rule_name}. Received: {value!r}")
    if host_saves_configs and name == "lr_multipliers":
        messages += [_saving_problem(name, factor) for _, factor in value]
    elif host_saves_configs and name in settings.varying():
        messages.append(_saving_problem(name, value))
    for message in messages:
        if message:
            warnings.warn(message, stacklevel=2)


def _saving_problem(name: str, value: Varying) -> str | None:
    if not is_function(value):
        return None
    if not takes_step(value):
        return f"{name} is a callable, so a saved model will hold only its value at that time."
    try:
        value.get_config()
    except (AttributeError, NotImplementedError):
        return (
            f"{name} has no get_config, so a model with this optimizer cannot be saved. "
            "Use a schedule class."
        )
    return None


def useless_selectors(
    settings: Settings, paths: Sequence[VariablePath], has_all_weights: bool
) -> Iterator[str]:
    """A message for each selector that chooses nothing, or nothing that is still free.

    Args:
        settings: Has the selectors.
        paths: Those of all known variables.
        has_all_weights: Whether those are a whole model's. If not, a layer may be elsewhere.
    """
    for name, selectors in settings.selectors().items():
        for index, selector in enumerate(selectors):
            subject = f"The pattern {selector!r}" if isinstance(selector, str) else f"Entry {index}"
            chosen = [path for path in paths if matches([selector], path)]
            if not chosen and _should_match(selector, has_all_weights):
                yield (
                    f"{subject} in {name} matches no variable. Paths look like: {list(paths[:5])}. "
                    "A layer or a nested model can be given as itself."
                )
            elif chosen and name == "lr_multipliers" and _are_taken(chosen, selectors[:index]):
                yield f"{subject} in {name} has no effect: earlier ones match all of its variables."


def _should_match(selector: Selector, has_all_weights: bool) -> bool:
    return isinstance(selector, str) or (has_all_weights and bool(selector.holders))


def _are_taken(paths: Sequence[VariablePath], earlier: Sequence[Selector]) -> bool:
    return all(matches(earlier, path) for path in paths)
